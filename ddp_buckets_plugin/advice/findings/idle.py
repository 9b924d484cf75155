"""Findings about time in which the device waits for its own host, in most steps and on most ranks."""

import math
from collections import defaultdict

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.advice.causes import IN_PHASE, name_place
from ddp_buckets_plugin.advice.evidence import lacks
from ddp_buckets_plugin.advice.findings.rule import Advice, finding, of_the_step, priced, stack_hint, warning_if
from ddp_buckets_plugin.advice.framework_lines import code_for
from ddp_buckets_plugin.advice.frameworks import family_of, trainer_lines
from ddp_buckets_plugin.job.step_table import StepTable, of, removable
from ddp_buckets_plugin.model.causes import BACKWARD, FORWARD, OPTIMIZER, PHASES, Cause, Place, PlaceKind
from ddp_buckets_plugin.model.limits import DOMINANT_SHARE, LARGE_SHARE, MOST, NOTABLE_SHARE, TIME_SLICE_US
from ddp_buckets_plugin.model.trace import Times
from ddp_buckets_plugin.model.units import format_time, listed
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.questions.time.steps import loader_has_workers
from ddp_buckets_plugin.whatif.analysis import Analysis

_NAMED_PLACES = 2
#: The advice takes a job to need at most this many DataLoader workers, and gives it this multiple of its need.
_MOST_WORKERS_NEEDED, _SPARE_WORKERS = 20, 1.5
_PAGE = "time.md#findings"
CORES_ACTION = "Give each rank a CPU core of its own"
CORES_FIX = "Give the job more CPU cores, or run fewer threads and DataLoader workers beside the ranks."
SHARED_GPU_FIX = "Check with `nvidia-smi` whether another process uses that GPU, since processes take turns on it."
_WORKERS = {
    True: "Its workers make batches more slowly than the model uses them.",
    False: "It has no workers, so each batch is loaded in the training process while the model stands still.",
    None: "The trace does not show whether it has workers.",
}
_READ_LESS_OFTEN = (
    "# With total = 0 before the loop:\ntotal += loss.detach()  # It stays on the GPU.\n"
    "if step % 100 == 99:\n    print(total.item() / 100)\n    total = 0"
)
_COLLECT_TOGETHER = """\
# Once, before training.
import gc
import itertools
from torch.optim.optimizer import register_optimizer_step_post_hook
gc.disable()
updates = itertools.count(1)
register_optimizer_step_post_hook(lambda *_: next(updates) % 1000 or gc.collect())"""
#: What the time is called, the action, the fix and its code.
HOST_WORK: dict[Cause, tuple[str, str, str, str | None]] = {
    "host": (
        "work on the host",
        "Take the host's work out of the step",
        "If it is your code, run it less often, on the device, or in a DataLoader worker or another thread.",
        None,
    ),
    "copy": (
        "blocking copies to the GPU",
        "Copy from pinned memory without blocking",
        "Pass `pin_memory=True` to the DataLoader, and `non_blocking=True` to `.to()`. "
        "Indexing with a CPU tensor copies too, so keep indices on the GPU.",
        "batch = batch.to(device, non_blocking=True)",
    ),
    "allocator": (
        "allocating and freeing GPU memory",
        "Let the allocator keep its cache",
        "Remove any `torch.cuda.empty_cache()` from the loop. If the card is nearly full or shapes vary, set "
        "`PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.",
        None,
    ),
    "gc": (
        "Python's garbage collection",
        "Collect garbage rarely, and on all ranks at once",
        "Turn the automatic collection off, and collect on all ranks at the same step. "
        "Do that more often if memory grows in between.",
        _COLLECT_TOGETHER,
    ),
    "compile": (
        "compiling",
        "Stop the recompilation",
        "Run with `TORCH_LOGS=recompiles` to see why. If shapes vary, pass `dynamic=True` to `torch.compile`, or pad "
        "them to a few sizes. If this is only the job's start, profile later steps.",
        None,
    ),
}


class _Cost(Struct, frozen=True):
    """What all ranks spend on one cause, apart from the delays that other findings report."""

    table: StepTable
    cause: Cause
    #: By rank, step and phase.
    time_us: Times
    mean_us: float
    #: The shares of the step from which it is worth a finding, and a warning.
    limit: float
    warning_limit: float

    def advice(
        self, title: str, detail: str, action: str, fix: str, code: str | None, sure: bool = True, share: float = 1.0
    ) -> Advice:
        """``share`` is the part of the cost that the fix can remove."""
        change = priced(action, self.table.replay(self.time_us * share), self.mean_us * share, sure)
        severity = warning_if(change.gain_us >= self.warning_limit * self.table.median_step_us)
        return Advice(
            severity=severity,
            title=title,
            detail=detail,
            fix=fix,
            code=code,
            cost_us_per_step=self.mean_us,
            change=change,
        )


def _cost_of(facts: Facts, cause: Cause) -> _Cost | None:
    """Return None unless most ranks lose enough to the cause in most steps."""
    if not (facts.table and facts.delays):
        return None
    time_us, on_gpu = facts.delays.common_us(cause), facts.communication.on_gpu
    if cause == "host" and not on_gpu:
        # On the CPU, what the host does within the passes is the model's own work.
        time_us[:, :, [FORWARD, BACKWARD]] = 0
    by_step_us = time_us.sum(axis=2)
    # The median step of the median rank.
    usual_us = float(np.quantile(np.quantile(by_step_us, 0.5, axis=1, method="lower"), 0.5, method="lower"))
    # Every job spends some time on launches and Python, and the profiler adds to both.
    limits = (LARGE_SHARE, DOMINANT_SHARE) if cause in ("launch", "host") else (NOTABLE_SHARE, LARGE_SHARE)
    if facts.share_of_step(usual_us) < limits[0] or (not on_gpu and usual_us < TIME_SLICE_US):
        return None
    return _Cost(facts.table, cause, time_us, float(by_step_us.mean()), *limits)


def _places(cost: _Cost) -> str:
    by_place: dict[Place, float] = defaultdict(float)
    share = cost.mean_us / cost.table.mean_us(removable(cost.cause))
    for key, us in cost.table.largest(removable(cost.cause)):
        if key.place and not key.is_at("elsewhere"):
            by_place[key.place] += share * us
    longest = sorted(by_place.items(), key=lambda pair: -pair[1])[:_NAMED_PLACES]
    return listed([f"{format_time(us)} {name_place(at)}" for at, us in longest if us >= LARGE_SHARE * longest[0][1]])


def _most_is_at(cost: _Cost, kind: PlaceKind) -> bool:
    return 2 * cost.table.mean_us(lambda key: key.is_at(kind)) > cost.table.mean_us(removable(cost.cause))


def crowding(table: StepTable, least_us: float, rank: int | None = None) -> str | None:
    """Return a sentence if the recorder saw ``rank``, or the mean rank, wait ``least_us`` a step for a CPU core."""
    share = float(table.cpu_wait_share.mean() if rank is None else table.cpu_wait_share[table.ranks.index(rank)])
    sentence = f"{'The ranks' if rank is None else f'Rank {rank}'} waited for a CPU core {share:.0%} of the time."
    return sentence if share * table.mean_step_us >= least_us else None


def without_free_cores(facts: Facts) -> tuple[str, str, None] | None:
    """Return the action, the fix and its code, for a slow DataLoader on a host with no core for more workers."""
    if (table := facts.table) is None:
        return None
    # A rank needs no core while it waits for workers.
    awake_us = table.mean_step_us - table.mean_us(of("input")) * bool(loader_has_workers(table))
    if not (crowded := crowding(table, DOMINANT_SHARE * awake_us)):
        return None
    fix = f"{crowded} {CORES_FIX} Or make each sample cheaper to load. More workers help only against slow storage."
    return "Give the data loading more CPU cores", fix, None


def keeping_workers(facts: Facts) -> tuple[str, str, str | None]:
    """Return the action, the fix and its code, for a pause as an epoch begins."""
    code = code_for(facts, "workers", "# Add to the DataLoader's arguments:\npersistent_workers=True")
    fix = (
        "Pass `persistent_workers=True` to the DataLoader, and make it only once, so that its workers do not start "
        "again in each epoch. They then no longer see changes that the script makes to the dataset."
    )
    return "Keep the DataLoader's workers alive", fix, code


@finding("input-bound", "time", "info", "warning", needs=("timed_steps",), since=10, page=_PAGE)
def input_bound(analysis: Analysis) -> Advice | None:
    """The ranks wait for their DataLoader."""
    facts = analysis.facts
    if not (cost := _cost_of(facts, "input")):
        return None
    title = f"Waiting for the DataLoader takes {of_the_step(facts, cost.mean_us)}"
    if _most_is_at(cost, "epoch_start"):
        if facts.delays and facts.delays.stall and facts.delays.stall.excess.key.is_at("epoch_start"):
            return None  # That is `periodic-stall`.
        detail = "Most of that is the wait for an epoch's first batch."
        return cost.advice(title, detail, *keeping_workers(facts), sure=False)
    has_workers = loader_has_workers(cost.table)
    # Enough workers to load a batch while the rest of the step runs.
    rest_us = max(cost.table.mean_step_us - cost.mean_us, cost.mean_us / _MOST_WORKERS_NEEDED)
    factor = math.ceil(_SPARE_WORKERS * cost.mean_us / rest_us) + 1
    workers, more = (f"{factor} * workers_until_now", "more ") if has_workers else (str(factor), "")
    pinning = ", pin_memory=True" if facts.communication.on_gpu else ""
    code = f"# Add to the DataLoader's arguments:\nnum_workers={workers}, persistent_workers=True{pinning}"
    if facts.framework == "transformers":
        workers = f"{factor} * training_args.dataloader_num_workers" if has_workers else workers
        code = "\n".join(trainer_lines({"dataloader_num_workers": workers, "dataloader_persistent_workers": "True"}))
    crowded = without_free_cores(facts)
    action, fix, lines = crowded or (
        f"Load batches in {more}worker processes",
        f"Give the DataLoader {more}workers. If the host has no free cores, or the storage is the limit, make each "
        "sample cheaper to load instead.",
        code,
    )
    return cost.advice(title, _WORKERS[has_workers], action, fix, lines, sure=has_workers is False and not crowded)


@finding("launch-bound", "time", "info", "warning", needs=("timed_steps", "kernels"), since=5, page=_PAGE)
def launch_bound(analysis: Analysis) -> Advice | None:
    """The host launches kernels more slowly than the GPU runs them."""
    facts = analysis.facts
    if not (cost := _cost_of(facts, "launch")):
        return None
    own_us = cost.mean_us
    better = "a longer job" if facts.evidence.reference.trace.record else "a job started with `ddp-buckets run`"
    caveat = f"The profiler slows the host and so adds to this; {better} shows by how much."
    if unprofiled_us := facts.pace.unprofiled_step_us:
        profiler_us = min(max(cost.table.median_step_us - unprofiled_us, 0.0), cost.mean_us)
        own_us, caveat = own_us - profiler_us, f"Of that, {format_time(profiler_us)} is the profiler's doing."
        if own_us < cost.limit * unprofiled_us:
            return None
    by_phase_us = cost.time_us.mean(axis=(0, 1))
    phase = PHASES[int(by_phase_us.argmax())] if facts.communication.trains else None
    fix, code = _compiling(facts)
    fusing = _fusing(facts) if facts.share_of_step(by_phase_us[OPTIMIZER]) >= cost.limit else ""
    return cost.advice(
        title=f"The GPU waits for kernel launches for {of_the_step(facts, cost.mean_us)}",
        detail=(
            f"The kernels are too short for the host to keep up, most of all {IN_PHASE[phase]} "
            f"({format_time(by_phase_us.max())}). {caveat}"
        ),
        action="Launch fewer, larger kernels",
        fix=f"{fix} the batch size, which costs little until the GPU is busy.{fusing}",
        code=code,
        sure=False,
        share=own_us / cost.mean_us,
    )


def _fusing(facts: Facts) -> str:
    """Adagrad is left out: only recent releases fuse it on a GPU, and never for its usual, sparse gradients."""
    names = {phase.label for phase in facts.evidence.reference.trace.phases if phase.kind == "optimizer"}
    since = {"Adam": "", "AdamW": "", "SGD": ", from torch 2.3"}
    return next((f" Pass `fused=True` to `torch.optim.{name}`{since[name]}." for name in since if name in names), "")


def _compiling(facts: Facts) -> tuple[str, str | None]:
    """Return the start of the advice, and its lines.

    A CUDA graph overwrites its outputs when it is replayed, so it fails on gradients that accumulate. It also needs
    its parameters at fixed addresses, which sharding does not keep.
    """
    trace, family = facts.evidence.reference.trace, family_of(facts)
    passes = facts.evidence.run.ranks[facts.evidence.reference_rank].work.passes_per_update
    takes_graphs = passes in (1, None) and (facts.sharding is None or facts.uses_ddp)
    if trace.replays_graphs or (trace.compiled and not takes_graphs):
        return "Raise", None
    fix = "Compile the model, which fuses kernels, or raise"
    if trace.compiled:
        fix = 'Compile with `mode="reduce-overhead"`, which replays the kernels as CUDA graphs, or raise'
    if family == "transformers":
        argument = 'torch_compile_mode="reduce-overhead"' if takes_graphs else "torch_compile=True"
        line = f"training_args = dataclasses.replace(training_args, {argument})  # Before the Trainer is made."
        return fix, f"import dataclasses\n{line}"
    mode = 'mode="reduce-overhead"' if takes_graphs else ""
    if family == "lightning":
        return fix, f"import torch\nmodel = torch.compile(model{mode and ', '}{mode})  # Before trainer.fit(model)."
    # `torch.compile` renames a checkpoint's keys, and around DDP it skips a model that has only torch's own modules.
    model = 'getattr(model, "module", model)' if facts.uses_ddp else "model"
    return fix, f"{model}.compile({mode})" + ("  # In place of torch.compile." if trace.compiled else "")


@finding("host-sync", "time", "info", "warning", needs=("timed_steps", "kernels"), since=5, page=_PAGE)
def host_sync(analysis: Analysis) -> Advice | None:
    """Calls such as `.item()` make the host wait for the GPU, which then runs out of work."""
    if not (cost := _cost_of(analysis.facts, "host_sync")) or _most_is_at(cost, "ddp_timing"):
        return None
    action = "Read values from the GPU less often"
    fix = "Keep values on the GPU and read them less often. `torch.cuda.set_sync_debug_mode(1)` shows the lines."
    if by_scaler := _most_is_at(cost, "scaler"):
        action = "Spare GradScaler its read"
        fix = (
            "`GradScaler` reads whether the gradients are finite, unless the optimizer is fused."
            f"{_fusing(analysis.facts)} On a GPU that has bfloat16, autocast to that needs no scaler."
        )
    title = f"Synchronising with the host idles the GPU for {of_the_step(analysis.facts, cost.mean_us)}"
    detail = "The host waits until the GPU has finished, and the GPU then waits for new launches."
    detail += f" That costs {_places(cost)}."
    code = None if by_scaler else code_for(analysis.facts, cost.cause, _READ_LESS_OFTEN)
    return cost.advice(title, detail, action, fix, code)


@finding("host-work", "time", "info", "warning", needs=("timed_steps", "three_cpu_steps"), since=5, page=_PAGE)
def host_work(analysis: Analysis) -> Advice | None:
    """The device waits while the host runs other code, copies, allocates, collects garbage or compiles."""
    facts = analysis.facts
    costs = filter(None, (_cost_of(facts, cause) for cause in HOST_WORK))
    cost = max(costs, key=lambda cost: cost.mean_us, default=None)
    # Wrapping a model again and again is work on the host too, and has its own finding.
    if cost is None or facts.buckets.rebuilds.repeated or (cost.cause == "host" and lacks(facts, ["three_cpu_steps"])):
        return None
    what, action, fix, code = HOST_WORK[cost.cause]
    detail = f"The model makes no progress during that time. It includes {_places(cost)}."
    if cost.cause == "host" and (crowded := crowding(cost.table, MOST * cost.mean_us)):
        detail, action, fix = f"{crowded} That explains most of it.", CORES_ACTION, CORES_FIX
    elif cost.cause == "host":
        fix += stack_hint(facts)
    title = f"{of_the_step(facts, cost.mean_us)} goes to {what}"
    return cost.advice(title, detail, action, fix, code_for(facts, cost.cause, code), sure=cost.cause != "host")


@finding("gaps-in-graphs", "time", "info", needs=("timed_steps", "kernels"), since=3, page=_PAGE)
def gaps_in_graphs(analysis: Analysis) -> Advice | None:
    """The trace shows nothing on the GPU for long stretches of a CUDA graph."""
    facts = analysis.facts
    cost_us = facts.table.mean_us(lambda key: key.is_at("graph")) if facts.table else 0.0
    if facts.share_of_step(cost_us) < NOTABLE_SHARE:
        return None
    return Advice(
        severity="info",
        title=f"The trace shows no kernel for {of_the_step(facts, cost_us)}, inside CUDA graphs",
        detail=(
            "This is probably a gap in the recording and not wasted time: the graph had been launched, and the "
            "profiler can miss its kernels."
        ),
        fix='To see those kernels, profile once without CUDA graphs, which `mode="reduce-overhead"` turns on too.',
        cost_us_per_step=cost_us,
    )
