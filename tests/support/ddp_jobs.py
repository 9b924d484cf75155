"""Small real DDP jobs for the recorder's tests, and what torch itself says about them. They run under run_ranks."""

import contextlib
import json
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile, schedule, tensorboard_trace_handler
from torch.utils.checkpoint import checkpoint

from ddp_buckets_plugin.records.codec import decode_record

WIDTH = 96
#: Of the model's 37 kB layers, this takes two to fill.
CAP_MB = 0.05


class Net(nn.Module):
    """The output layer is defined first, so that neither definition order nor its reverse is the ready order."""

    def __init__(self, width=WIDTH, reentrant=None):
        super().__init__()
        self.head = nn.Linear(width, 10)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(5))
        self.width, self.reentrant = width, reentrant

    def forward(self, x):
        if hasattr(self, "table"):
            x = x + self.table(torch.arange(len(x)))
        if hasattr(self, "phase"):
            x = (x * self.phase).abs()
        for index, layer in enumerate(self.layers):
            x = x.to(layer.weight.dtype)
            checkpointed = index > 0 and self.reentrant is not None
            x = (checkpoint(layer, x, use_reentrant=self.reentrant) if checkpointed else layer(x)).tanh()
        return self.head(x.to(self.head.weight.dtype))


def backward(model, batch_size=4, width=WIDTH):
    model(torch.randn(batch_size, width)).float().square().mean().backward()


def train_step(model, optimizer, batch_size=4):
    optimizer.zero_grad()
    backward(model, batch_size)
    optimizer.step()


def trace_steps(step, folder, skip, active=2, shapes=True, memory=False, with_stack=False):
    with profile(
        activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if torch.cuda.is_initialized() else [])],
        schedule=schedule(wait=0, warmup=skip, active=active, repeat=1),
        on_trace_ready=tensorboard_trace_handler(str(folder), f"rank{dist.get_rank()}"),
        record_shapes=shapes,
        profile_memory=memory,
        with_stack=with_stack,
    ) as profiler:
        for _ in range(skip + active):
            step()
            profiler.step()


def profile_steps(step, folder, skip=3, active=4):
    """As ``trace_steps``, with memory. All ranks' files are whole when it returns."""
    trace_steps(step, folder, skip, active, memory=True)
    dist.barrier()


def exported(profiler, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path), **options)
        return json.loads(path.read_text())


@contextlib.contextmanager
def window(**options):
    """Profile the block. The dict then holds the parsed trace, with the decoded record under ``record``."""
    trace = {}
    with profile(activities=[ProfilerActivity.CPU], **options) as profiler:
        yield trace
    trace.update(exported(profiler))
    trace["record"] = decode_record(trace["ddp_buckets"]) if "ddp_buckets" in trace else None


def tensor_bytes(tensors):
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def reducer_buckets(ddp):
    """Each live bucket's bytes and names, by a route that the recorder does not take: it copies all the buckets."""
    names = {id(parameter): name for name, parameter in ddp.module.named_parameters()}
    return [
        (tensor_bytes([bucket.buffer()]), [names[id(parameter)] for parameter in bucket.parameters()])
        for bucket in ddp.reducer._get_zeros_like_grad_buckets()
    ]
