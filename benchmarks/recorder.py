"""The cost of a step outside the window, under the launcher. Run as ``python -m benchmarks.recorder``.

One model takes steps in turn with our patches and with torch's own functions, then a second time without them to show
the noise. That is done before the launcher's window and again after it. The clock is the training thread's CPU time in
a job of one rank, as waiting for peers would only make our share smaller. The history's writing is added to it.

With ``--traceml``, the same job also takes steps in turn with and without TraceML's ``trace_step``. That leaves out its
other patches, its threads and its collector, so it is a lower bound.
"""

import argparse
import contextlib
import functools
import inspect
import itertools
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import HashStore
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW
from torch.utils.data import DataLoader, TensorDataset, dataloader

from benchmarks.launcher_job import JOBS
from ddp_buckets_plugin.recorder.clock import WATCHED_OPTIMIZERS, process_clock
from ddp_buckets_plugin.recorder.history.file import PAUSE_S, HistoryFile
from ddp_buckets_plugin.recorder.history.schedule import check_interval, sample_interval

TARGET_PCT = 1.0
#: The launcher does more in a job's first ten steps, which no window or timing uses.
SETTLING_STEPS = 12
#: The optimizers of a long round are timed in groups of this many, since a whole step is too long to pair well.
GROUP = 20
#: The steps of one turn. It is odd, so that each kind of step comes at each place in it.
BLOCK = 5


class Model(NamedTuple):
    device: str
    width: int
    layers: int
    batch_size: int
    rounds: int
    has_own_optimizers: bool = False
    #: In place of the stack of layers: one of the jobs of ``benchmarks.launcher``.
    launchers_job: str | None = None


#: The cost is fixed for each step and each optimizer, so short steps are the worst case.
MODELS = (
    Model("cpu", 64, 150, 176, 120),
    Model("cuda", 1024, 150, 256, 120),
    Model("cpu", 16, 1500, 4, 20, has_own_optimizers=True),
    *(Model(device, 1, 0, 1, 40, launchers_job=name) for device in ("cpu", "cuda") for name in JOBS),
)


class Job:
    def __init__(self, model: Model) -> None:
        self.model = model
        with torch.device(model.device):
            net, self._loss_of, self._passes = JOBS[model.launchers_job]() if model.launchers_job else self._stack()
        self.ddp = DistributedDataParallel(net)
        groups = [[each] for each in net.parameters()] if model.has_own_optimizers else []
        self.optimizers: list[Any] = [AdamW(group, lr=0) for group in groups]
        self.optimizers = self.optimizers or [SGD(net.parameters(), 0, 0.9)]
        loader = DataLoader(TensorDataset(torch.randn(32, model.batch_size, model.width)), batch_size=None)
        self._batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def _stack(self) -> tuple[nn.Module, Callable[[nn.Module], torch.Tensor], int]:
        width, device = self.model.width, self.model.device
        net = nn.Sequential(*(nn.Linear(width, width) for _ in range(self.model.layers)))
        return net, lambda ddp: ddp(next(self._batches)[0].to(device, non_blocking=True)).sum(), 1

    def passes(self) -> None:
        for _ in range(self._passes):
            torch.autograd.backward(self._loss_of(self.ddp))

    def step(self) -> None:
        self.passes()
        update(self.optimizers)

    def wall_s(self) -> float:
        """On a GPU the training thread's time is not the step's: the GPU sets the pace."""
        torch.cuda.synchronize()
        started_s = time.perf_counter()
        for _ in range(SETTLING_STEPS):
            self.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - started_s) / SETTLING_STEPS

    @contextlib.contextmanager
    def patched(self, is_ours: bool) -> Iterator[None]:
        """Both ways set the same attributes, which empties the interpreter's caches alike."""
        iterator, kind = dataloader._BaseDataLoaderIter, type(self.optimizers[0])
        places = [(DistributedDataParallel, "forward"), (kind, "step"), (torch.autograd, "_engine_run_backward")]
        places += [(iterator, "__next__"), (iterator, "_next_index")]
        ours = [getattr(owner, name) for owner, name in places]
        for (owner, name), function in zip(places, ours, strict=True):
            plain = inspect.unwrap(function, stop=lambda each: "ddp_buckets" not in each.__code__.co_filename)
            setattr(owner, name, function if is_ours else plain)
        yield
        for (owner, name), function in zip(places, ours, strict=True):
            setattr(owner, name, function)


def update(optimizers: list[Any]) -> None:
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def seconds(work: Callable[[], object]) -> float:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    started_s = time.thread_time()
    work()
    return time.thread_time() - started_s


def kind_of_step() -> Hashable:
    step = process_clock().steps
    return step % check_interval(step) == 0, step % sample_interval(step) == 0


def paired(
    work: Callable[[bool], object], context: Callable[[bool], AbstractContextManager[object]], rounds: int
) -> tuple[float, float, float]:
    """Return the plain time, and by how much watched work and more plain work exceed it.

    Some steps are due more than others, so that is the median of each kind of step, weighted by its frequency.
    """
    extras_s: dict[str, dict[Hashable, list[float]]] = {name: defaultdict(list) for name in ("watched", "again")}
    plain_s: list[float] = []
    for number in range(rounds):
        timed = defaultdict(list)
        for name in random.Random(number).sample(["plain", *extras_s], 3):
            with context(name == "watched"):
                for _ in range(BLOCK):
                    kind = kind_of_step() if name == "watched" else None
                    timed[name].append((kind, seconds(functools.partial(work, name == "watched"))))
        # As in a real job, a step that counts follows one like it.
        plain_s += [time_s for _, time_s in timed["plain"][1:]]
        for name, by_kind in extras_s.items():
            for (kind, time_s), (_, base_s) in zip(timed[name][1:], timed["plain"][1:], strict=True):
                by_kind[kind].append(time_s - base_s)
    watched_s, again_s = (
        sum(statistics.median(each) * len(each) for each in by_kind.values()) / len(plain_s)
        for by_kind in extras_s.values()
    )
    return statistics.median(plain_s), watched_s, again_s


def our_cost(job: Job) -> tuple[float, float, float]:
    for _ in range(SETTLING_STEPS):
        job.step()
    if not job.model.has_own_optimizers:
        return paired(lambda _: job.step(), job.patched, job.model.rounds)
    step_s = statistics.median(seconds(job.step) for _ in range(job.model.rounds))
    job.passes()
    middle = job.optimizers[WATCHED_OPTIMIZERS + 1 : -1]
    groups = itertools.cycle([middle[at : at + GROUP] for at in range(0, len(middle) - GROUP, GROUP)])
    _, watched_s, again_s = paired(lambda _: [each.step() for each in next(groups)], job.patched, 40 * job.model.rounds)
    return step_s, watched_s * len(job.optimizers) / GROUP, again_s * len(job.optimizers) / GROUP


def under_the_launcher(job: Job) -> bool:
    flush = HistoryFile.flush
    writing_s: list[float] = []

    def timed_flush(self: HistoryFile) -> None:
        writing_s.append(timeit.timeit(lambda: flush(self), number=1, timer=time.thread_time))

    HistoryFile.flush = timed_flush  # type: ignore[method-assign]
    (step_s, before_s, noise_s), (_, after_s, later_noise_s) = our_cost(job), our_cost(job)
    share = sum(writing_s) / len(writing_s) / PAUSE_S
    step_s = job.wall_s() if job.model.device == "cuda" else step_s
    costs_pct = [100 * (cost_s / step_s + share) for cost_s in (before_s, after_s)]
    print_row(job, "DDP Buckets", step_s, costs_pct, max(abs(noise_s), abs(later_noise_s)))
    return max(costs_pct) < TARGET_PCT


def under_traceml(job: Job, traceml: Any) -> None:
    def step(is_traced: bool) -> None:
        with traceml.trace_step(job.ddp) if is_traced else contextlib.nullcontext():
            job.step()

    for _ in range(SETTLING_STEPS):
        step(True)
    step_s, cost_s, noise_s = paired(step, contextlib.nullcontext, job.model.rounds)
    step_s = job.wall_s() if job.model.device == "cuda" else step_s
    print_row(job, "TraceML", step_s, [100 * cost_s / step_s] * 2, abs(noise_s))


def print_row(job: Job, tool: str, step_s: float, costs_pct: list[float], noise_s: float) -> None:
    where = "gloo" if job.model.device == "cpu" else torch.cuda.get_device_name()
    cells = [tool, where, f"{len([*job.ddp.parameters()]):,}", f"{len(job.optimizers):,}", f"{step_s * 1e3:.1f} ms"]
    cells += [*(f"{cost:+.2f}%" for cost in costs_pct), f"{100 * noise_s / step_s:.2f}%"]
    print(f"| {' | '.join(cells)} |", flush=True)


def run_job(model: Model, is_traceml: bool) -> int:
    torch.set_num_threads(1)
    dist.init_process_group("gloo" if model.device == "cpu" else "nccl", store=HashStore(), rank=0, world_size=1)
    if not is_traceml:
        return int(not under_the_launcher(Job(model)))
    traceml: Any = __import__("traceml_ai")
    traceml.init(mode="auto")
    under_traceml(Job(model), traceml)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traceml", metavar="COMMAND", help="the `traceml` command, from the package traceml-ai")
    parser.add_argument("--job", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job is not None:
        return run_job(MODELS[args.job], bool(args.traceml))
    print("| Tool | On | Parameter tensors | Optimizers | Step | Before the window | After it | Noise |")
    print("|---" * 8 + "|", flush=True)
    misses = 0
    for number, model in enumerate(MODELS):
        if model.device == "cuda" and not torch.cuda.is_available():
            continue
        with tempfile.TemporaryDirectory() as folder:
            # The window falls among the settling steps between the two measurements.
            flags = ["--logdir", folder, "--skip", str(SETTLING_STEPS + BLOCK * model.rounds + 2), "--steps", "1"]
            job = [sys.executable, "-m", "benchmarks.recorder", "--job", str(number)]
            misses += subprocess.call([sys.executable, "-m", "ddp_buckets_plugin", "run", *flags, "--", *job])
            if args.traceml and not (model.has_own_optimizers or model.launchers_job):
                words = [args.traceml, "run", __file__, "--args", "--job", str(number), "--traceml", args.traceml]
                output = subprocess.run(words, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
                print(*(line for line in output.splitlines() if line.startswith("| TraceML |")), flush=True)
    print(f"\nTarget: under {TARGET_PCT:g}%. {'Not met' if misses else 'Met'}.")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
