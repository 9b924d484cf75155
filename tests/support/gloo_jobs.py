"""Small real jobs for ``run_ranks``, whose communication is known by construction."""

import contextlib
import time

PHASES = ("input", "forward", "backward", "optimizer")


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


def reduce_in_pairs(folder, delay_s, steps=4):
    """On four ranks: an all-reduce of the world, then one of the same size in each pair, with rank 3 late."""
    import torch
    import torch.distributed as dist

    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    with profiled(folder, steps) as profiler:
        for _ in range(1 + steps):
            dist.all_reduce(torch.ones(1000))
            if dist.get_rank() == 3:
                time.sleep(delay_s)
            dist.all_reduce(torch.ones(1000), group=pairs[dist.get_rank() // 2])
            profiler.step()


def send_to_early_receiver(folder, delay_s, steps=4):
    """Rank 0 sends 1 MiB to the last rank, which has been waiting for ``delay_s`` by then."""
    import torch
    import torch.distributed as dist

    message, receiver = torch.ones(2**18), dist.get_world_size() - 1
    with profiled(folder, steps) as profiler:
        for _ in range(1 + steps):
            if dist.get_rank() == 0:
                time.sleep(delay_s)
                dist.send(message, receiver)
            elif dist.get_rank() == receiver:
                dist.recv(message, 0)
            profiler.step()
