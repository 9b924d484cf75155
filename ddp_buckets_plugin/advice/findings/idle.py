"""Findings about time in which the device waits for its own host, in most steps and on most ranks."""

import math
import re

from ddp_buckets_plugin.advice.causes import IN_PHASE, name_place
from ddp_buckets_plugin.advice.findings.rule import (
    STEPS_TO_RULE_OUT_CHANCE,
    Advice,
    Figures,
    finding,
    needs_causes,
    replayed,
    steady_count,
)
from ddp_buckets_plugin.advice.frameworks import framework_of, trainer_lines
from ddp_buckets_plugin.job.step_table import Choice, Ledger, of
from ddp_buckets_plugin.model.causes import Cause
from ddp_buckets_plugin.model.units import format_time
from ddp_buckets_plugin.rank.causes import ELSEWHERE, IN_GRAPH, Key
from ddp_buckets_plugin.schema.report import RunReport, Severity

#: Shares of the step.
_WORTH_SAYING = 0.05
_WORTH_WARNING = 0.10
#: Every job spends some time on launches and Python, and the profiler adds to both, so these need twice as much.
_OVERHEAD_FACTOR = 2
#: Below this the scheduler could be the cause.
_CPU_FLOOR_US = 10_000.0
_NAMED_PLACES = 2
_PAGE = "time.md#findings"
_READ_LESS_OFTEN = (
    "# With total = 0 before the loop:\ntotal += loss.detach()  # It stays on the GPU.\n"
    "if step % 100 == 99:\n    print(total.item() / 100)\n    total = 0"
)
_COLLECT_TOGETHER = "import gc\ngc.disable()\n# In every step, on all ranks:\nif step % 1000 == 999:\n    gc.collect()"
#: What the time is called, the action, the fix and its code.
HOST_WORK: dict[Cause, tuple[str, str, str, str | None]] = {
    "host": (
        "work on the host",
        "Take the host's work out of the step",
        "First find its line, by profiling with `with_stack=True`. If it is your code, run it less often, "
        "on the device, "
        "or in a DataLoader worker or another thread.",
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


def _cost_us(figures: Figures, choice: Choice, factor: float = 1) -> float:
    """Return the usual time, or 0 if it is not worth saying."""
    report = figures.report
    cost_us = figures.ledger.usual_us(choice) if figures.ledger else 0.0
    floor_us = 0.0 if report.communication.on_gpu else _CPU_FLOOR_US
    return cost_us if cost_us >= max(factor * _WORTH_SAYING * (report.summary.step_us or math.inf), floor_us) else 0.0


def _severity(report: RunReport, gain_us: float, factor: float = 1) -> Severity:
    return "warning" if gain_us >= factor * _WORTH_WARNING * (report.summary.step_us or math.inf) else "info"


def _of_step(report: RunReport, cost_us: float) -> str:
    return f"{format_time(cost_us)} of each {format_time(report.summary.step_us or 0)} step"


def _places(ledger: Ledger, choice: Choice, cost_us: float) -> str:
    """The places are means and the cost is a median, so they are scaled to fit within it."""
    by_place: dict[str, float] = {}
    parts = ledger.largest(choice)
    scale = min(cost_us / sum(one.us for one in parts), 1)
    for one in parts:
        if one.where and one.where != ELSEWHERE:
            by_place[one.where] = by_place.get(one.where, 0.0) + scale * one.us
    longest = sorted(by_place.items(), key=lambda pair: -pair[1])[:_NAMED_PLACES]
    return " and ".join(f"{format_time(us)} {name_place(where)}" for where, us in longest if 10 * us >= longest[0][1])


def _needs_kernels(report: RunReport) -> str | None:
    return needs_causes(report) or (None if report.communication.on_gpu else "Its traces have no GPU kernels.")


@finding("input-bound", "plan", "info", "warning", needs=needs_causes, page=_PAGE)
def input_bound(figures: Figures) -> Advice | None:
    """The ranks wait for their DataLoader."""
    report, ledger = figures.report, figures.ledger
    if not ledger or not (cost_us := _cost_us(figures, of("input"))):
        return None
    gain = ledger.gain_without(of("input"))
    has_workers = "_MultiProcessing" in (ledger.largest(of("input"))[0].where or "")
    # Each worker must make a batch in the time that the rest of a step takes, times the number of workers.
    factor = math.ceil(1.5 * cost_us / max((report.summary.step_us or 0) - cost_us, cost_us / 20)) + 1
    workers = f"{factor} * workers_until_now" if has_workers else str(factor)
    arguments = f"num_workers={workers}, persistent_workers=True" + ", pin_memory=True" * report.communication.on_gpu
    code = f"# Add to the DataLoader's arguments:\n{arguments}"
    if framework_of(report) == "transformers":
        workers = workers.replace("workers_until_now", "training_args.dataloader_num_workers")
        code = "\n".join(trainer_lines({"dataloader_num_workers": workers, "dataloader_persistent_workers": "True"}))
    return Advice(
        severity=_severity(report, gain.us),
        title=f"Waiting for the DataLoader takes {_of_step(report, cost_us)}",
        detail=(
            "Its workers make batches more slowly than the model uses them."
            if has_workers
            else "It has no workers, so each batch is loaded in the training process while the model stands still."
        ),
        fix=(
            f"Give the DataLoader {'more ' * has_workers}workers. If the host has no free cores, or the storage is the "
            "limit, make each sample cheaper to load instead."
        ),
        code=code,
        cost_us_per_step=cost_us,
        change=replayed(f"Load batches in {'more ' * has_workers}worker processes", gain, sure=not has_workers),
    )


def _is_launch(key: Key) -> bool:
    return key[0] == "launch" and key[2] != IN_GRAPH


@finding("launch-bound", "plan", "info", "warning", needs=_needs_kernels, page=_PAGE)
def launch_bound(figures: Figures) -> Advice | None:
    """The host launches kernels more slowly than the GPU runs them."""
    report, ledger, summary = figures.report, figures.ledger, figures.report.summary
    if not ledger or not (seen_us := _cost_us(figures, _is_launch, _OVERHEAD_FACTOR)):
        return None
    cost_us = seen_us
    caveat = "The profiler slows the host and so adds to this; a job started with `ddp-buckets run` shows by how much."
    if summary.unprofiled_step_us and summary.step_us:
        profiler_us = min(max(summary.step_us - summary.unprofiled_step_us, 0.0), seen_us)
        cost_us -= profiler_us
        caveat = f"The trace shows {format_time(seen_us)}, of which {format_time(profiler_us)} is the profiler's doing."
        if cost_us < _OVERHEAD_FACTOR * _WORTH_SAYING * summary.unprofiled_step_us:
            return None
    gain, worst = ledger.replay(ledger.table(_is_launch) * cost_us / seen_us), ledger.largest(_is_launch)[0]
    is_compiled = report.settings["compiled"].value == "True" if "compiled" in report.settings else False
    fix = (
        'Compile with `mode="reduce-overhead"`, which replays the kernels as CUDA graphs'
        if is_compiled
        else "Compile the model, which fuses and replays kernels"
    )
    return Advice(
        severity=_severity(report, gain.us, _OVERHEAD_FACTOR),
        title=f"The GPU waits for kernel launches for {_of_step(report, cost_us)}",
        detail=(
            f"The kernels are too short for the host to keep up, most of all {IN_PHASE[worst.phase]} "
            f"({format_time(worst.us)}). {caveat}"
        ),
        fix=f"{fix}, or raise the batch size, which costs little until the GPU is busy."
        + _fusing(report) * (worst.phase == "optimizer"),
        code=_compiling_line(report),
        cost_us_per_step=cost_us,
        change=replayed("Launch fewer, larger kernels", gain, sure=False),
    )


def _fusing(report: RunReport) -> str:
    """No other optimizer of torch's has fused kernels for a GPU."""
    names = re.findall(r"\w+", report.settings["optimizer"].value if "optimizer" in report.settings else "")
    name = next((name for name in names if name in ("Adam", "AdamW", "SGD")), None)
    return f" Pass `fused=True` to `torch.optim.{name}`{', from torch 2.3' * (name == 'SGD')}." if name else ""


def _compiling_line(report: RunReport) -> str:
    framework, line = framework_of(report), 'import torch\nmodel = torch.compile(model, mode="reduce-overhead")'
    if framework == "transformers":
        return '# Add to TrainingArguments:\ntorch_compile_mode="reduce-overhead"'
    if framework and "lightning" in framework:
        return f"{line}  # Before trainer.fit(model)."
    return line + "  # After wrapping it in DDP." * (report.kind == "ddp")


@finding("host-sync", "plan", "info", "warning", needs=_needs_kernels, page=_PAGE)
def host_sync(figures: Figures) -> Advice | None:
    """Calls such as `.item()` make the host wait for the GPU, which then runs out of work."""
    report, ledger = figures.report, figures.ledger
    if not ledger or not (cost_us := _cost_us(figures, of("host_sync"))):
        return None
    gain = ledger.gain_without(of("host_sync"))
    return Advice(
        severity=_severity(report, gain.us),
        title=f"Synchronising with the host idles the GPU for {_of_step(report, cost_us)}",
        detail=(
            "The host waits until the GPU has finished, and the GPU then waits for new launches. That costs "
            f"{_places(ledger, of('host_sync'), cost_us)}."
        ),
        fix="Keep values on the GPU and read them less often. `torch.cuda.set_sync_debug_mode(1)` shows the lines.",
        code=_READ_LESS_OFTEN,
        cost_us_per_step=cost_us,
        change=replayed("Read values from the GPU less often", gain),
    )


def _needs_host_steps(report: RunReport) -> str | None:
    if report.communication.on_gpu or steady_count(report) >= STEPS_TO_RULE_OUT_CHANCE:
        return needs_causes(report)
    return needs_causes(report) or "On the CPU, telling work on the host from a wait for a core takes three steps."


@finding("host-work", "plan", "info", "warning", needs=_needs_host_steps, page=_PAGE)
def host_work(figures: Figures) -> Advice | None:
    """The device waits while the host runs other code, copies, allocates, collects garbage or compiles."""
    report, ledger = figures.report, figures.ledger

    def choice_of(cause: Cause) -> Choice:
        # On the CPU, what the host does within the passes is the model's own work.
        anywhere = report.communication.on_gpu or cause != "host"
        return lambda key: key[0] == cause and (anywhere or key[1] in ("input", "optimizer"))

    factors = {cause: _OVERHEAD_FACTOR if cause == "host" else 1 for cause in HOST_WORK}
    cost_us, cause = max((_cost_us(figures, choice_of(cause), factors[cause]), cause) for cause in HOST_WORK)
    if not ledger or not cost_us or report.buckets.rebuilds.repeated or (cause == "host" and _needs_host_steps(report)):
        return None
    gain, (what, action, fix, code) = ledger.gain_without(choice_of(cause)), HOST_WORK[cause]
    return Advice(
        severity=_severity(report, gain.us, factors[cause]),
        title=f"{_of_step(report, cost_us)} goes to {what}",
        detail=(
            f"The model makes no progress during that time. It includes {_places(ledger, choice_of(cause), cost_us)}."
        ),
        fix=fix,
        code=code,
        cost_us_per_step=cost_us,
        change=replayed(action, gain, sure=cause != "host"),
    )


@finding("gaps-in-graphs", "plan", "info", needs=_needs_kernels, page=_PAGE)
def gaps_in_graphs(figures: Figures) -> Advice | None:
    """The trace shows nothing on the GPU for long stretches of a CUDA graph."""
    if not (cost_us := _cost_us(figures, lambda key: key[2] == IN_GRAPH)):
        return None
    return Advice(
        severity="info",
        title=f"The trace shows no kernel for {_of_step(figures.report, cost_us)}, inside CUDA graphs",
        detail=(
            "This is probably a gap in the recording and not wasted time: the graph had been launched, and the "
            "profiler can miss its kernels."
        ),
        fix='To see those kernels, profile once without CUDA graphs, which `mode="reduce-overhead"` turns on too.',
        cost_us_per_step=cost_us,
    )
