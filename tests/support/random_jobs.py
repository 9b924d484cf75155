"""Seeded random DDP jobs, profiled without the recorder, with the reducer's own buckets as the answer."""

import contextlib
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

WIDTH = 16
HOOKS = {"allreduce": default_hooks.allreduce_hook, "fp16": default_hooks.fp16_compress_hook}


class Detours(nn.Module):
    """Layers of many widths that run in another order than they were defined in, some of them never."""

    def __init__(self, rng, options):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, width), nn.Linear(width, WIDTH, bias=rng.random() < 0.7))
            for width in rng.choices([16, 100, 3000, 3000, 9000, 16384], k=rng.randint(3, 7))
        )
        if options["dtypes"]:
            rng.choice(self.layers).double()
        self.order = list(range(len(self.layers)))
        if options["shuffled"]:
            rng.shuffle(self.order)
        if options["unused"]:
            self.order.remove(rng.choice(self.order))

    def forward(self, values):
        for index in self.order:
            layer = self.layers[index]
            values = layer(values.to(layer[0].weight.dtype)).tanh()
        return values.float()


def choose_options(rng):
    mode = rng.choice(["plain", "plain", "find_unused_parameters", "static_graph"])
    return {
        "mode": mode,
        "unused": mode != "plain" and rng.random() < 0.6,
        "cap": rng.choice([None, None, 0.3, 1, 1.5, 25]),
        "views": rng.random() < 0.4,
        "set_to_none": rng.random() < 0.6,
        "hook": rng.choice([None, None, None, *HOOKS]),
        "dtypes": rng.random() < 0.25,
        "shuffled": rng.random() < 0.3,
        "wrappers": rng.choice([1, 1, 1, 2]),
        "accumulate": mode != "static_graph" and rng.random() < 0.25,
        "skipped_steps": rng.choice([0, 3]),
    }


def run_random_job(seed, folder):
    """Write this rank's trace into ``folder``. Return the options and each bucket's (bytes, parameter shapes)."""
    rng = random.Random(seed)
    options = choose_options(rng)
    wrappers = [_wrap(Detours(rng, options), options) for _ in range(options["wrappers"])]
    model = nn.Sequential(*wrappers)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad(set_to_none=options["set_to_none"])
        if options["accumulate"]:
            with contextlib.ExitStack() as stack:
                for wrapper in wrappers:
                    stack.enter_context(wrapper.no_sync())
                model(torch.ones(2, WIDTH)).sum().backward()
        loss = model(torch.ones(2, WIDTH)).sum()
        loss.backward()
        dist.all_reduce(loss.detach())
        optimizer.step()

    schedule = torch.profiler.schedule(wait=0, warmup=options["skipped_steps"], active=4 - options["skipped_steps"])
    handler = torch.profiler.tensorboard_trace_handler(str(folder), f"rank{dist.get_rank()}")
    with torch.profiler.profile(record_shapes=True, schedule=schedule, on_trace_ready=handler) as profiler:
        for number in range(4):
            if number:
                profiler.step()
            step()
    buckets = [bucket for wrapper in reversed(wrappers) for bucket in wrapper.reducer._get_zeros_like_grad_buckets()]
    return options, [
        (bucket.buffer().numel() * bucket.buffer().element_size(), sorted(tuple(p.shape) for p in bucket.parameters()))
        for bucket in buckets
    ]


def _wrap(module, options):
    arguments = {} if options["cap"] is None else {"bucket_cap_mb": options["cap"]}
    if options["mode"] != "plain":
        arguments[options["mode"]] = True
    wrapper = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=options["views"], **arguments)
    if options["hook"]:
        wrapper.register_comm_hook(None, HOOKS[options["hook"]])
    return wrapper
