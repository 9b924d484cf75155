"""What the demo scripts share: joining the job, the profiler, and one training step."""

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import profile, schedule, tensorboard_trace_handler


def argument_parser(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--logdir", default=f"logs/{name}", help="where the traces go (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=5, help="steps to profile (default: %(default)s)")
    return parser


def choose_accelerator() -> str:
    """Return "cuda" if each local rank can have a GPU, as NCCL needs, else "cpu". Call it before using CUDA."""
    if dist.is_nccl_available() and torch.cuda.device_count() >= local_ranks():
        return "cuda"
    # While a GPU is visible the profiler synchronises it, which would give every rank a context on GPU 0.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return "cpu"


def local_ranks() -> int:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise SystemExit("Start this script with torchrun, for example: torchrun --nproc-per-node 2 SCRIPT")
    return int(os.environ["LOCAL_WORLD_SIZE"])


@contextmanager
def process_group(timeout: timedelta | None = None) -> Iterator[torch.device]:
    """Join the job that torchrun started: on NCCL with GPUs, else on gloo."""
    if choose_accelerator() == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
    torch.manual_seed(dist.get_rank())
    yield device
    dist.barrier()
    dist.destroy_process_group()


def profiled_steps(
    args: argparse.Namespace, skip: int = 3, simulated: str | None = None, memory: bool = True
) -> Iterator[int]:
    """Count ``skip`` steps and then ``args.steps`` profiled ones. ``simulated`` tells readers what was injected."""
    # The profiler's own start-up falls into the last skipped step.
    warmup = min(skip, 1)
    profiler = profile(
        schedule=schedule(wait=skip - warmup, warmup=warmup, active=args.steps, repeat=1),
        on_trace_ready=tensorboard_trace_handler(args.logdir, f"rank{dist.get_rank()}", use_gzip=True),
        record_shapes=True,
        profile_memory=memory,
    )
    if simulated:
        profiler.preset_metadata_json("ddp_buckets_simulated", json.dumps(simulated))
    with profiler:
        for step in range(skip + args.steps):
            yield step
            profiler.step()


def train_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    inputs: torch.Tensor,
    labels: torch.Tensor,
    loss_weight: float = 1.0,
) -> None:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels) * loss_weight
    loss.backward()  # type: ignore[no-untyped-call]
    optimizer.step()


def random_batch(size: int, shape: tuple[int, ...], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(size, *shape, device=device), torch.randint(10, (size,), device=device)
