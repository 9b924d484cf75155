"""The job of ``benchmarks.launcher``: one rank, on a GPU if there is one. It prints its figures as it exits."""

import atexit
import itertools
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import HashStore
from torch.nn.parallel import DistributedDataParallel

STEPS = 36


def now_s() -> float:
    """Wall time, less the time for which this thread waited for a core. Waiting for a lock or a disk counts."""
    return time.perf_counter() - int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


def small_layers() -> tuple[nn.Module, Callable[[nn.Module], torch.Tensor], int]:
    inputs = torch.randn(4, 16)
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(400))), lambda model: model(inputs).sum(), 8


def llama() -> tuple[nn.Module, Callable[[nn.Module], torch.Tensor], int]:
    """Narrow, since a trace grows with the number of operators and not with their size."""
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = torch.zeros(2, 32, dtype=torch.long)
    net = LlamaForCausalLM(LlamaConfig(vocab_size=1000, num_hidden_layers=16, use_cache=False, **shape))
    return net, lambda model: model(tokens, labels=tokens).loss, 4


JOBS = {"small": small_layers, "llama": llama}


def report(marks_s: list[float]) -> None:
    """The job stands still for all that its steps take beyond the usual, and while it cannot exit."""
    usual_s = statistics.median(after - before for before, after in itertools.pairwise(marks_s))
    figures = {
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "lost_s": now_s() - marks_s[0] - usual_s * (len(marks_s) - 1),
    }
    print(json.dumps(figures))


def main() -> None:
    marks_s: list[float] = []
    atexit.register(report, marks_s)  # First, so that it runs after the launcher has finished its writing.
    torch.set_num_threads(1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=HashStore(), rank=0, world_size=1)
    with torch.device(device):
        net, loss_of, passes = JOBS[sys.argv[1]]()
    ddp, optimizer = DistributedDataParallel(net), torch.optim.AdamW(net.parameters())
    for _ in range(STEPS):
        for _ in range(passes):
            torch.autograd.backward(loss_of(ddp))
        optimizer.step()
        optimizer.zero_grad()
        marks_s.append(now_s())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
