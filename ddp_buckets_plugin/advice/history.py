"""The history in a sentence or two."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.model.limits import SMALL_SHARE
from ddp_buckets_plugin.model.units import counted, format_time, listed
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.schema.findings import Finding
from ddp_buckets_plugin.schema.history import (
    STALL_NAMES,
    Chart,
    Difference,
    History,
    HistoryMark,
    HostGrowth,
    LateRank,
    Slowdown,
)
from ddp_buckets_plugin.schema.memory import MemoryGrowth


def describe_history(facts: Facts, findings: Sequence[Finding]) -> History | None:
    if (history := facts.history) is None:
        return None
    own = (one.title for one in findings if one.view == "history" or (one.id == "memory-growth" and history.on_gpu))
    calm = "The history is too short to show a change" if history.is_short else "No lasting change shows"
    first, last = history.first_step, history.last_step
    steps = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
    sentences = [f"It covers {steps} of {counted(history.rank_count, 'rank')}."]
    if step_us := history.mean_step_us:
        clock = " by the GPU's clock" if history.on_gpu else ""
        sentences.append(f"Outside the profiled windows, the mean step takes {format_time(step_us)}{clock}.")
        notable = (one for one in history.stalls if one.cost_us >= SMALL_SHARE * step_us)
        if shares := [f"{one.cost_us / step_us:.0%} to {STALL_NAMES[one.kind]}" for one in notable]:
            sentences.append(f"Of that, the job loses {listed(shares)}.")
    if history.allocator_retries:
        sentences.append(f"The allocator had to free its cache and retry {counted(history.allocator_retries, 'time')}.")
    marks = tuple(mark for mark in _marks(facts, history) if any(one.id == mark.finding for one in findings))
    return replace(history, summary=f"{next(own, calm)}.", detail=" ".join(sentences), marks=marks)


def _marks(facts: Facts, history: History) -> Iterator[HistoryMark]:
    if parting := facts.sync.parting:
        chart: Chart = "rates" if parting.first == "learning_rates" else "time"
        yield HistoryMark(step=parting.step, finding="unsynced-gradients", chart=chart)
    if history.stalls:
        yield HistoryMark(step=history.stalls[0].first_steps[0], finding="periodic-stall", chart="time")
    beginnings: dict[str, tuple[Chart, Difference | LateRank | Slowdown | HostGrowth | MemoryGrowth | None]] = {
        "straggler": ("ranks", history.late_rank),
        "slowing-down": ("time", history.slowdown),
        "memory-growth": ("memory", facts.memory.growth),
        "host-memory-growth": ("host", history.host_growth),
        "unsynced-buffers": ("time", history.unsynced_buffers),
        "same-data": ("time", history.same_data),
        "repeated-epoch": ("time", history.repeated_epoch),
        "local-clipping": ("time", history.local_clipping),
    }
    for finding, (chart, found) in beginnings.items():
        if found and found.first_step is not None:
            yield HistoryMark(step=found.first_step, finding=finding, chart=chart)
