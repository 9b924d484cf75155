"""Allocator snapshots as ranks, so that they are set side by side as traces are."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.model.crash import Activity, HeldByLine, Snapshot
from ddp_buckets_plugin.model.limits import DOMINANT_SHARE
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.trace import Device
from ddp_buckets_plugin.questions.memory.state import state_of
from ddp_buckets_plugin.rank.memory.blocks import Category
from ddp_buckets_plugin.rank.memory.peak import MOST_BLOCK_GROUPS, PeakSummary, category_name
from ddp_buckets_plugin.rank.memory.usage import Allocator, OtherGpuUse, Usage
from ddp_buckets_plugin.schema.memory import AtPeak, BlockGroup, MemoryCategory, PeakPart, PeakPhase, SnapshotTotals
from ddp_buckets_plugin.strategies.strategy import Figure, TensorMemory

#: By the code that made a block: its category if it lasts beyond that code, and if it does not.
_CATEGORIES: dict[Activity, tuple[MemoryCategory, MemoryCategory]] = {
    "model": ("parameters", "parameters"),
    "buckets": ("buckets", "buckets"),
    "optimizer": ("optimizer", "temporaries"),
    "input": ("inputs", "inputs"),
    "communication": ("communication", "communication"),
    "forward": ("activations", "temporaries"),
    "backward": ("gradients", "temporaries"),
    "unknown": ("before_window", "before_window"),
}
_PHASES: dict[Activity, PeakPhase] = {name: name for name in ("input", "forward", "backward", "optimizer")}
_UNKNOWN = Figure(None, Reason.SNAPSHOT_HAS_NO_KINDS)
_NO_TENSORS = TensorMemory(
    parameters=_UNKNOWN, gradients=_UNKNOWN, buckets=_UNKNOWN, optimizer=_UNKNOWN, duplicate_bytes=None
)


def snapshots_by_rank(snapshots: Sequence[Snapshot]) -> dict[int, Snapshot]:
    """A file's name gives its rank. Without one, files of different GPUs are taken for those GPUs' ranks."""
    by_gpu = len({snapshot.ordinal for snapshot in snapshots}) > 1
    chosen = {}
    for snapshot in sorted(snapshots, key=lambda each: (each.out_of_memory is not None, each.peak_allocated_bytes)):
        presumed_rank = snapshot.ordinal if by_gpu else 0
        chosen[presumed_rank if snapshot.rank is None else snapshot.rank] = snapshot
    return dict(sorted(chosen.items()))


def usage_from(snapshot: Snapshot, rank: int) -> Usage:
    others = {
        ordinal: OtherGpuUse(
            allocated_bytes=size, active=False, working=size >= DOMINANT_SHARE * snapshot.reserved_bytes
        )
        for ordinal, size in snapshot.other_gpus.items()
    }
    total_bytes = snapshot.out_of_memory.total_bytes if snapshot.out_of_memory else None
    bare = Usage(
        rank=rank,
        host=None,
        pid=None,
        on_gpu=True,
        ordinal=snapshot.ordinal,
        device=Device(snapshot.ordinal, None, total_bytes) if total_bytes else None,
        visible_gpus=0,
        data_parallel=False,
        allocator=None,
        other_gpus=others,
        tensors=_tensors(snapshot),
        peak=None,
        record=None,
    )
    return with_snapshot(bare, snapshot)


def _tensors(snapshot: Snapshot) -> TensorMemory:
    """Only the launcher's description of the job is exact."""
    if snapshot.job is None or (state := state_of(snapshot)) is None:
        return _NO_TENSORS
    parameters, gradients, buckets, optimizer = (
        Figure(size, Reason.STATE_NOT_DERIVED if size is None else Reason.STATE_AT_CRASH, "recorded")
        for size in state.held_bytes()
    )
    return TensorMemory(
        parameters=parameters, gradients=gradients, buckets=buckets, optimizer=optimizer, duplicate_bytes=None
    )


def with_snapshot(usage: Usage, snapshot: Snapshot | None) -> Usage:
    """A trace's own allocator figures come first, since its other figures are of the same moments."""
    if snapshot is None or usage.allocator or not usage.on_gpu:
        return usage
    sizes: Counter[MemoryCategory] = Counter()
    for held in _held_at_peak(snapshot):
        sizes[_category(held)] += held.size_bytes
    at_peak = AtPeak(
        step=None,
        phase=_PHASES.get(snapshot.peak_activity),
        bytes=snapshot.peak_allocated_bytes,
        parts=tuple(PeakPart(name, sizes[name]) for name in map(category_name, Category) if sizes[name]),
        blocks=_lines(snapshot),
        is_lower_bound=not snapshot.has_history,
    )
    allocator = Allocator(
        peak_allocated_bytes=snapshot.peak_allocated_bytes,
        peak_reserved_bytes=snapshot.peak_reserved_bytes,
        least_reserved_bytes=snapshot.reserved_bytes,
        source="measured",
        note=Reason.PEAK_OF_HISTORY if snapshot.has_history else Reason.SNAPSHOT_WITHOUT_HISTORY,
    )
    peak = PeakSummary(at_peak=at_peak, growing_bytes=0, view_saving_bytes=None, growth=None, cache=None)
    return replace(usage, allocator=allocator, peak=peak)


def snapshot_totals(snapshot: Snapshot) -> SnapshotTotals:
    return SnapshotTotals(
        file=snapshot.file,
        allocated_bytes=snapshot.allocated_bytes,
        reserved_bytes=snapshot.reserved_bytes,
        lines=_lines(snapshot),
    )


def _held_at_peak(snapshot: Snapshot) -> list[HeldByLine]:
    """A model that was made before the history began has no stack, but the launcher found its size."""
    state, held = state_of(snapshot) if snapshot.job else None, list(snapshot.at_peak)
    missing_bytes = (state.held_bytes()[0] if state else 0) - sum(h.size_bytes for h in held if h.activity == "model")
    older = next((one for one in held if one.activity == "unknown"), None)
    if older is None or not 0 < missing_bytes <= older.size_bytes:
        return held
    count = min(len(snapshot.job.parameters) if snapshot.job else 1, older.count)
    held.remove(older)
    held.append(replace(older, activity="model", size_bytes=missing_bytes, count=count))
    held.append(replace(older, size_bytes=older.size_bytes - missing_bytes, count=max(older.count - count, 1)))
    return sorted((one for one in held if one.size_bytes), key=lambda one: -one.size_bytes)


def _category(held: HeldByLine) -> MemoryCategory:
    return _CATEGORIES[held.activity][not held.lasting]


def _lines(snapshot: Snapshot) -> tuple[BlockGroup, ...]:
    return tuple(
        BlockGroup(
            category=_category(held), bytes=held.size_bytes, count=held.count, operator=held.function, line=held.line
        )
        for held in _held_at_peak(snapshot)[:MOST_BLOCK_GROUPS]
    )
