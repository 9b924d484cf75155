"""Small real jobs for ``run_ranks``, whose communication is known by construction."""

import contextlib
import time


@contextlib.contextmanager
def profiled(folder, steps, skip=1):
    """Profile ``steps`` steps after ``skip`` others into ``folder``."""
    import torch.distributed as dist
    from torch.profiler import ProfilerActivity, profile, schedule, tensorboard_trace_handler

    with profile(
        activities=[ProfilerActivity.CPU],
        schedule=schedule(wait=skip - 1, warmup=1, active=steps, repeat=1),
        on_trace_ready=tensorboard_trace_handler(str(folder), f"rank{dist.get_rank()}", use_gzip=True),
        record_shapes=True,
    ) as profiler:
        yield profiler


def train_with_delay(folder, slow_rank, phase, delay_s, steps=5, batch_norm=False, width=256):
    """Train under DDP while ``slow_rank`` sleeps once a step in ``phase``. BatchNorm adds a broadcast to forward."""
    import torch
    import torch.distributed as dist
    from torch import nn

    def pause(here):
        if here == phase and dist.get_rank() == slow_rank:
            time.sleep(delay_s)

    middle = nn.BatchNorm1d(width) if batch_norm else nn.ReLU()
    module = nn.Sequential(nn.Linear(width, width), middle, nn.Linear(width, width))
    middle.register_forward_hook(lambda *_: pause("forward"))
    middle.register_full_backward_hook(lambda *_: pause("backward"))
    model = nn.parallel.DistributedDataParallel(module, bucket_cap_mb=width * width * 4 / 2**20)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    optimizer.register_step_post_hook(lambda *_: pause("optimizer"))
    with profiled(folder, steps, skip=3) as profiler:
        for _ in range(3 + steps):
            pause("input")
            model(torch.randn(8, width)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()
