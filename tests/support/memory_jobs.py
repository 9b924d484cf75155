"""Real training on gloo under the memory profiler, and what its own tensors say was alive at the peak.

The oracle shares no code with the analysis. The job labels each real storage as it meets it, through
``saved_tensors_hooks`` and gradient hooks, and the raw events of that trace are replayed here.
"""

import json
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile, record_function, schedule

_MARK = "storage "


def _perceptron():
    layers = [nn.Linear(192, 640), nn.ReLU(), nn.Dropout(), nn.Linear(640, 640), nn.GELU(), nn.Linear(640, 10)]
    return nn.Sequential(*layers), lambda batch: torch.randn(batch, 24, 192)


def _convolutions():
    blocks = [
        (nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((3, 32), (32, 96))
    ]
    head = [nn.Flatten(), nn.Linear(96 * 36, 160), nn.ReLU(), nn.Linear(160, 10)]
    return nn.Sequential(*blocks[0], *blocks[1], *head), lambda batch: torch.randn(batch, 3, 24, 24)


def _transformer():
    layers = [nn.TransformerEncoderLayer(128, 4, 384, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(1000, 128), *layers, nn.Linear(128, 200)), lambda batch: torch.randint(
        1000, (batch, 24)
    )


NETS = {"perceptron": _perceptron, "convolutions": _convolutions, "transformer": _transformer}


@dataclass(frozen=True)
class Job:
    net: str = "perceptron"
    batch_size: int = 16
    steps: int = 1
    skipped_steps: int = 2
    optimizer: str = "AdamW"
    optimizer_options: tuple = ()
    autocast: bool = False
    bucket_views: bool = False
    with_stack: bool = False
    labelled: bool = False
    #: What each step adds to a list: nothing, the "output", the "loss" or the "latest" two outputs.
    keeps: str | None = None


def train_all(folder, jobs):
    """Run on each rank. Return what is really held by the parameters and by the optimizer, for each job."""
    return {name: _train(Path(folder, name), job) for name, job in jobs.items()}


def _label(kind, tensor):
    with record_function(f"{_MARK}{kind} {tensor.untyped_storage().data_ptr()}"):
        pass


def _pack(tensor):
    _label("activations", tensor)
    return tensor.detach()


def _train(folder, job):
    folder.mkdir(parents=True, exist_ok=True)
    net, draw = NETS[job.net]()
    model = DistributedDataParallel(net, gradient_as_bucket_view=job.bucket_views)
    optimizer = getattr(torch.optim, job.optimizer)(net.parameters(), lr=1e-3, **dict(job.optimizer_options))
    for parameter in net.parameters() if job.labelled else ():
        parameter.register_hook(lambda gradient: _label("gradients", gradient))
        parameter.register_post_accumulate_grad_hook(lambda own: _label("gradients", own.grad))
    saving = torch.autograd.graph.saved_tensors_hooks(_pack, lambda tensor: tensor) if job.labelled else nullcontext()
    kept, skipped = [], min(job.skipped_steps, 1)
    with profile(
        record_shapes=True,
        profile_memory=True,
        with_stack=job.with_stack or job.labelled,
        schedule=schedule(wait=job.skipped_steps - skipped, warmup=skipped, active=job.steps, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(folder / f"rank{dist.get_rank()}.pt.trace.json")),
    ) as profiler:
        for _ in range(job.skipped_steps + job.steps):
            batch = draw(job.batch_size)
            if job.labelled:
                _label("inputs", batch)
            with saving, torch.autocast("cpu", enabled=job.autocast):
                output = model(batch)
                loss = output.float().square().mean()
            kept += [output.detach()] if job.keeps in ("output", "latest") else [loss.detach()] * (job.keeps == "loss")
            del output, kept[: -2 if job.keeps == "latest" else 0]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            del batch
            profiler.step()
    state = [
        tensor
        for own in optimizer.state.values()
        for tensor in own.values()
        if torch.is_tensor(tensor) and tensor.dim()
    ]
    return {
        "parameters": sum(parameter.nbytes for parameter in net.parameters()),
        "buckets": sum(bucket.buffer().nbytes for bucket in model.reducer._get_zeros_like_grad_buckets()),
        "optimizer": sum(tensor.nbytes for tensor in state),
        "by_torch": _torch_categories(profiler) if job.labelled else None,
    }


def _torch_categories(profiler):
    """What torch's own memory profiler has alive at its peak."""
    memory = profiler._memory_profile()
    alive, level, most, at_peak = {}, 0, 0, {}
    for _, action, (key, version), size in memory.timeline:
        if action.name == "DESTROY":
            level -= alive.pop(key, (0, 0))[0]
        else:
            level += 0 if key in alive else size
            alive[key] = size, version + (action.name == "INCREMENT_VERSION")
        if level > most:
            most, at_peak = level, dict(alive)
    sizes = Counter()
    for key, (size, version) in at_peak.items():
        category = memory._categories.get(key, version) if hasattr(key, "storage") else None
        sizes[category.name if category else None] += size
    return dict(sizes)


def alive_at_peak(trace_file):
    """Return the bytes of the window's own blocks by their first label, or as temporaries if they never got one."""
    events = json.loads(Path(trace_file).read_text())["traceEvents"]
    alive, most, at_peak = {}, 0, []
    for event in sorted(
        (e for e in events if e["name"] == "[memory]" or e["name"].startswith(_MARK)), key=lambda e: e["ts"]
    ):
        if event["name"] != "[memory]":
            _, kind, address = event["name"].split()
            alive.get(int(address), {}).setdefault("kind", kind)
        elif event["args"]["Bytes"] < 0:
            alive.pop(event["args"]["Addr"], None)
        else:
            alive[event["args"]["Addr"]] = {"bytes": event["args"]["Bytes"]}
            if (level := sum(block["bytes"] for block in alive.values())) > most:
                most, at_peak = level, list(alive.values())
    sizes = Counter()
    for block in at_peak:
        sizes[block.get("kind", "temporaries")] += block["bytes"]
    return sizes
