"""The cost of a step outside the window, under the launcher. Run as ``python -m benchmarks.recorder``.

One model takes steps in turn with our patches and with torch's own functions, then a second time without them to show
the noise. That is done before the launcher's window and again after it. The clock is the training thread's CPU time in
a job of one rank, as waiting for peers would only make our share smaller. What we do only now and then is timed apart,
and added.

A whole step varies by more than we cost. So each step is also timed with the clock stopped inside torch's forward pass,
backward pass and update, which leaves nearly all of the noise out, and none of our patches.

Where the GPU sets the pace, that is only what the host pays. The step's own cost is then taken by the wall clock.
The host waits for the GPU after each step, as it does to log a loss, so whatever delays the next first kernel counts.

With ``--traceml``, the same job also takes steps in turn with and without TraceML's ``trace_step``. That leaves out its
other patches, its threads and its collector, so it is a lower bound.
"""

import argparse
import contextlib
import functools
import itertools
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import HashStore
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW
from torch.utils.data import DataLoader, TensorDataset, dataloader

from benchmarks.launcher_job import JOBS
from ddp_buckets_plugin.recorder.clock import WATCHED_OPTIMIZERS, process_clock
from ddp_buckets_plugin.recorder.history.file import HistoryFile
from ddp_buckets_plugin.recorder.history.keeper import Keeper
from ddp_buckets_plugin.recorder.history.part_timer import PartTimer
from ddp_buckets_plugin.recorder.history.schedule import check_interval, sample_interval

TARGET_PCT = 1.0
#: The launcher does more in a job's first ten steps, which no window or timing uses.
SETTLING_STEPS = 12
#: The optimizers of a long round are timed in groups of this many, since a whole step is too long to pair well.
GROUP = 20
#: The steps of one turn. It is odd, so that each kind of step comes at each place in it.
BLOCK = 5
#: For this long the job runs with our patches alone, while the work that is not due in every step is timed.
STRETCH_S = 4


class Model(NamedTuple):
    device: str
    width: int
    layers: int
    batch_size: int
    rounds: int
    has_own_optimizers: bool = False
    #: In place of the stack of layers: one of the jobs of ``benchmarks.launcher``.
    launchers_job: str | None = None
    is_gpu_bound: bool = False


#: The cost is fixed for each step and each optimizer, so short steps are the worst case.
MODELS = (
    Model("cpu", 64, 150, 176, 120),
    Model("cuda", 1024, 150, 256, 120, is_gpu_bound=True),
    Model("cpu", 16, 1500, 4, 20, has_own_optimizers=True),
    *(Model(device, 1, 0, 1, 40, launchers_job=name) for device in ("cpu", "cuda") for name in JOBS),
)


class Stopwatch:
    """Adds up the CPU time of the functions that it wraps."""

    def __init__(self) -> None:
        self.total_s = 0.0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            started_s, total_s = time.thread_time(), self.total_s
            result = function(*args, **kwargs)
            self.total_s = total_s + time.thread_time() - started_s  # A call inside this one counts once.
            return result

        return timed


IN_TORCH, OCCASIONAL = Stopwatch(), Stopwatch()


class Cost(NamedTuple):
    step_s: float
    #: By how much a watched step exceeds a plain one: without torch's own time, and whole.
    own_s: float
    whole_s: float
    #: By how much a second plain step does, whole.
    noise_s: float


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
            is_patch = "ddp_buckets_plugin" in function.__code__.co_filename
            setattr(owner, name, function.__wrapped__ if is_patch and not is_ours else function)
        yield
        for (owner, name), function in zip(places, ours, strict=True):
            setattr(owner, name, function)


def update(optimizers: list[Any]) -> None:
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def seconds(work: Callable[[], object], by_the_wall: bool = False) -> tuple[float, float]:
    """Return its CPU time outside torch's three functions, and its time in all."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
    wall_s, started_s, IN_TORCH.total_s = time.perf_counter(), time.thread_time(), 0.0
    work()
    whole_s = time.thread_time() - started_s
    if by_the_wall:
        torch.cuda.synchronize()
    return whole_s - IN_TORCH.total_s, time.perf_counter() - wall_s if by_the_wall else whole_s


def kind_of_step() -> Hashable:
    step = process_clock().steps
    return step % check_interval(step) == 0, step % sample_interval(step) == 0


def paired(
    work: Callable[[bool], object], context: Callable[[bool], AbstractContextManager[object]], model: Model
) -> Cost:
    """Some steps are due more than others, so a cost is the median of each kind of step, weighted by its frequency."""
    extras_s: dict[str, dict[Hashable, list[Any]]] = {name: defaultdict(list) for name in ("watched", "again")}
    plain_s: list[float] = []
    for number in range(model.rounds):
        timed = defaultdict(list)
        for name in random.Random(number).sample(["plain", *extras_s], 3):
            with context(name == "watched"):
                for _ in range(BLOCK):
                    kind = kind_of_step() if name == "watched" else None
                    timed[name].append((kind, seconds(functools.partial(work, name == "watched"), model.is_gpu_bound)))
        # As in a real job, a step that counts follows one like it.
        plain_s += [whole_s for _, (_, whole_s) in timed["plain"][1:]]
        for name, by_kind in extras_s.items():
            for (kind, times_s), (_, base_s) in zip(timed[name][1:], timed["plain"][1:], strict=True):
                by_kind[kind].append(np.subtract(times_s, base_s))
    (own_s, whole_s), (_, noise_s) = (
        np.sum([np.median(each, axis=0) * len(each) for each in by_kind.values()], axis=0) / len(plain_s)
        for by_kind in extras_s.values()
    )
    return Cost(statistics.median(plain_s), own_s, whole_s, abs(noise_s))


def our_cost(job: Job) -> Cost:
    for _ in range(SETTLING_STEPS):
        job.step()
    if not job.model.has_own_optimizers:
        return paired(lambda _: job.step(), job.patched, job.model)
    step_s = statistics.median(seconds(job.step)[1] for _ in range(job.model.rounds))
    job.passes()
    middle = job.optimizers[WATCHED_OPTIMIZERS + 1 : -1]
    groups = itertools.cycle([middle[at : at + GROUP] for at in range(0, len(middle) - GROUP, GROUP)])
    many = job.model._replace(rounds=40 * job.model.rounds)
    cost = paired(lambda _: [each.step() for each in next(groups)], job.patched, many)
    return Cost(step_s, *(time_s * len(job.optimizers) / GROUP for time_s in cost[1:]))


def occasional_share(job: Job, step_s: float) -> float:
    """That of the history's work by the clock, of writing it, and of the listeners of due steps."""
    listeners = process_clock().on_due_step
    listeners[:], OCCASIONAL.total_s = map(OCCASIONAL.around, listeners), 0.0
    for _ in range(steps := round(STRETCH_S / step_s)):
        job.step()
    return OCCASIONAL.total_s / (steps * step_s)


def under_the_launcher(job: Job) -> bool:
    costs = our_cost(job), our_cost(job)
    step_s = job.wall_s() if job.model.device == "cuda" else costs[0].step_s
    share = occasional_share(job, step_s)
    own_pct = [100 * (cost.own_s / step_s + share) for cost in costs]
    whole_pct = [100 * (cost.whole_s / step_s + share) for cost in costs]
    print_row(job, "DDP Buckets", step_s, [*own_pct, *whole_pct], max(cost.noise_s for cost in costs))
    return max(whole_pct if job.model.is_gpu_bound else own_pct) < TARGET_PCT


def under_traceml(job: Job, traceml: Any) -> None:
    def step(is_traced: bool) -> None:
        with traceml.trace_step(job.ddp) if is_traced else contextlib.nullcontext():
            job.step()

    for _ in range(SETTLING_STEPS):
        step(True)
    cost = paired(step, contextlib.nullcontext, job.model)
    step_s = job.wall_s() if job.model.device == "cuda" else cost.step_s
    print_row(job, "TraceML", step_s, [None, None, 100 * cost.whole_s / step_s, None], cost.noise_s)


def print_row(job: Job, tool: str, step_s: float, costs_pct: list[float | None], noise_s: float) -> None:
    where = "gloo" if job.model.device == "cpu" else torch.cuda.get_device_name()
    cells = [tool, where, f"{len([*job.ddp.parameters()]):,}", f"{len(job.optimizers):,}", f"{step_s * 1e3:.1f} ms"]
    cells += [*("" if cost is None else f"{cost:+.2f}%" for cost in costs_pct), f"{100 * noise_s / step_s:.2f}%"]
    print(f"| {' | '.join(cells)} |", flush=True)


def run_job(model: Model, is_traceml: bool) -> int:
    torch.set_num_threads(1)
    dist.init_process_group("gloo" if model.device == "cpu" else "nccl", store=HashStore(), rank=0, world_size=1)
    if not is_traceml:
        # Ours go around these once training begins.
        for owner, name in (
            (DistributedDataParallel, "forward"),
            (torch.autograd, "_engine_run_backward"),
            (SGD, "step"),
            (AdamW, "step"),
        ):
            setattr(owner, name, IN_TORCH.around(getattr(owner, name)))
        in_keeper = [(Keeper, name) for name in ("_read_in_turn", "_follow_loss", "_gradients_are_ready")]
        for kind, name in (*in_keeper, (PartTimer, "_read"), (HistoryFile, "flush")):
            setattr(kind, name, OCCASIONAL.around(getattr(kind, name)))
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
    costs = "Before the window | After it | Whole steps: before | After | Their noise"
    print(f"| Tool | On | Parameter tensors | Optimizers | Step | {costs} |")
    print("|---" * 10 + "|", flush=True)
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
