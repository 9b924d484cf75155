"""A rank cut down to what the analyses across ranks need. The whole trace stays on disk until its rank is shown."""

import zlib
from collections import Counter
from collections.abc import Iterable

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.record import Record
from ddp_buckets_plugin.model.reduction import Axes, BucketContents, Reduction, Role
from ddp_buckets_plugin.model.trace import NO_INDEX, Amounts, Flags, Indices, Numbers, Step, Times, Trace, TraceHeader
from ddp_buckets_plugin.rank.activity import (
    RankActivity,
    on_device,
    phases_at,
    rank_activity,
    trains,
    unshared_start_us,
)
from ddp_buckets_plugin.rank.audit import Audit, audit_rank
from ddp_buckets_plugin.rank.causes import OwnCauses, own_causes
from ddp_buckets_plugin.rank.memory.usage import Usage, usage_of
from ddp_buckets_plugin.rank.passes import PassKey, PassTimes, pass_times, steady_passes
from ddp_buckets_plugin.rank.work import Work, batch_size_of, measure_work
from ddp_buckets_plugin.strategies.groups import with_axes
from ddp_buckets_plugin.strategies.registry import strategy_of
from ddp_buckets_plugin.strategies.strategy import Strategy

#: The last step is only the profiler stopping if it trains nothing and is this much shorter than the others.
_STUB_SHARE = 0.5
_ROW_BYTES = 32
#: A collective, or a gradient with what is recovered about it, is an object rather than a row.
_OBJECT_BYTES = 300


class RankDetail(Struct, frozen=True):
    """All that is known of a rank. It is unpacked only for the ranks on the screen."""

    trace: Trace
    reduction: Reduction


class CallKind(Struct, frozen=True, gc=False, kw_only=True):
    """What a call has in common with its repeats in other steps and on other ranks. See ``Collective``."""

    name: str
    operation: str
    elements: int | None
    #: Its input, from its bucket where the call does not say.
    size_bytes: int | None
    group: str | None
    group_size: int | None
    peer: int | None
    role: Role
    is_async: bool | None
    #: Whether it could be a later round of a comm hook on gloo. A future's callback runs on gloo's thread, where the
    #: profiler records nothing unless the future was done already.
    may_follow_bucket: bool

    @property
    def sends(self) -> bool:
        """Whether its input leaves the rank."""
        return self.operation not in ("recv", "barrier") and self.group_size != 1


class RankCalls(Struct, frozen=True, kw_only=True):
    """One row for each of ``Trace.collectives``. The calls of a truncated trace are untimed."""

    kinds: tuple[CallKind, ...]
    #: Into ``kinds``.
    kind: Indices
    sequence: Numbers
    launch_us: Times
    start_us: Times
    end_us: Times
    #: When the device had done the work that was launched before the call.
    ready_us: Times
    #: What no compute hides of the time after all earlier calls ended.
    exposed_us: Times
    #: For a bucket, its position in ``Reduction.passes`` and, if that pass is steady, in ``Reduction.buckets``.
    backward_pass: Indices
    bucket: Indices
    #: Whether it is a bucket that travels while the backward pass goes on.
    in_background: Flags
    #: Into ``PHASES``: where the program made the call.
    phase: Indices


class StepActivity(Struct, frozen=True, kw_only=True):
    """One row for each of ``Trace.steps``, on the device's clock."""

    start_us: Times
    end_us: Times
    compute_us: Times
    communication_us: Times
    exposed_us: Times
    #: The compute of an optimizer that gives each rank other parameters to update.
    own_update_us: Times
    causes: OwnCauses


class Weights(Struct, frozen=True, kw_only=True):
    """What the recorder saw of the trained parameters as the window closed. See ``Record``."""

    #: Equal on ranks that train parameters of the same names and shapes.
    model: int
    iteration: int
    optimizer_steps: int
    learning_rates: tuple[float, ...]
    #: One for each parameter; ``NO_INDEX`` where there is none.
    fingerprint: Numbers
    replica_group: Numbers


class RankSummary(Struct, frozen=True, kw_only=True):
    """The fields that ``Trace`` has too mean the same here."""

    file: str
    header: TraceHeader
    problems: tuple[Problem, ...]
    complete: bool
    has_shapes: bool
    has_step_marks: bool
    has_kernels: bool
    is_gpu_only: bool
    has_record: bool
    compiled: bool
    batch_size: int | None
    steps: tuple[Step, ...]
    untimed_steps: tuple[int, ...]
    stray_kernels: int
    strategy: str
    axes: Axes
    trains: bool
    #: The numbers of the first iterations and of the rebuild.
    warmup_steps: tuple[int, ...]
    #: Whether the last step is what remained between the last call of ``step()`` and the profiler's stop.
    ends_in_stub: bool
    #: The step number of each of ``Reduction.passes``.
    pass_steps: tuple[int, ...]
    bucket_count: int
    knows_parameters: bool
    calls: RankCalls
    activity: StepActivity
    work: Work
    #: Only the compute that runs beside a call.
    compute: Intervals
    overlap_pct: float | None
    steady_passes: dict[PassKey, PassTimes]
    usage: Usage
    #: Without its parameters, which are the same on many ranks.
    audit: Audit
    weights: Weights | None
    #: Roughly what its ``RankDetail`` takes in memory.
    detail_bytes: int


def summarise_rank(trace: Trace, strategy: Strategy | None = None) -> tuple[RankSummary, RankDetail]:
    strategy = strategy or strategy_of(trace)
    reduction, activity = with_axes(trace, strategy.recover(trace)), rank_activity(trace)
    calls = _tabulate(trace, reduction, activity)
    timed, communication_us = ~np.isnan(calls.end_us), activity.communication.length_us
    passes = {key: pass_times(trace, one) for key, one in steady_passes(trace, reduction).items()}
    rows = len(trace.compute.start_us) + len(trace.reducer.start_us) + len(trace.allocations.time_us)
    summary = RankSummary(
        file=trace.file,
        header=trace.header,
        problems=trace.problems,
        complete=trace.complete,
        has_shapes=trace.has_shapes,
        has_step_marks=trace.has_step_marks,
        is_gpu_only=trace.is_gpu_only,
        has_kernels=trace.has_kernels,
        has_record=trace.record is not None,
        compiled=trace.compiled,
        batch_size=batch_size_of(trace),
        steps=trace.steps,
        untimed_steps=trace.untimed_steps,
        stray_kernels=trace.stray_kernels,
        strategy=strategy.name,
        axes=reduction.axes,
        trains=trains(trace),
        warmup_steps=tuple(trace.steps[position].number for position in sorted(reduction.warmup_steps)),
        ends_in_stub=_ends_in_stub(trace),
        pass_steps=tuple(trace.steps[one.step].number for one in reduction.passes),
        bucket_count=len(reduction.buckets),
        knows_parameters=any(bucket.slots for bucket in reduction.buckets),
        calls=calls,
        activity=_step_activity(trace, activity),
        work=measure_work(trace, _sent_bytes(calls), reduction),
        compute=activity.compute.touching(Intervals.union(calls.start_us[timed], calls.end_us[timed])),
        overlap_pct=(
            100 * activity.compute.overlap_us(activity.communication) / communication_us if communication_us else None
        ),
        steady_passes={key: times for key, times in passes.items() if times},
        usage=usage_of(trace, reduction, strategy.holdings(trace, reduction)),
        audit=replace(audit_rank(trace, reduction), unsynced=()),
        weights=_weights(trace.record) if trace.record and trace.record.trained else None,
        detail_bytes=_ROW_BYTES * rows + _OBJECT_BYTES * (len(trace.collectives) + len(trace.gradients.start_us)),
    )
    return summary, RankDetail(trace, reduction)


def _sent_bytes(calls: RankCalls) -> Amounts:
    sizes = [kind.size_bytes if kind.sends else 0 for kind in calls.kinds]
    return np.array(sizes, np.float64)[calls.kind]


def _weights(record: Record) -> Weights:
    # Sums that are all 0 are equal whatever the ranks did, and so prove nothing.
    has_values = any(one.fingerprint for one in record.trained)

    def column(values: Iterable[int | None]) -> Numbers:
        return np.array([NO_INDEX if value is None else value for value in values], np.int64)

    return Weights(
        model=zlib.crc32(repr([(one.name, one.tensor) for one in record.trained]).encode()),
        iteration=record.iteration,
        optimizer_steps=record.optimizer_steps,
        learning_rates=record.learning_rates,
        fingerprint=column(one.fingerprint if has_values else None for one in record.trained),
        replica_group=column(one.replica_group for one in record.trained),
    )


def _tabulate(trace: Trace, reduction: Reduction, activity: RankActivity) -> RankCalls:
    calls = trace.collectives
    launch_us = np.array([call.launch_us for call in calls], np.float64)
    start_us = np.array([call.start_us for call in calls], np.float64)
    end_us = np.array([call.end_us for call in calls], np.float64)
    untimed = ~(end_us >= start_us) | (not trace.complete)
    start_us[untimed] = end_us[untimed] = np.nan
    sizes = [call.size_bytes for call in calls]
    backward_pass, bucket = np.full((2, len(calls)), NO_INDEX, np.int32)
    position_of = {place: position for position, place in enumerate(_places(reduction.buckets))}
    has_units = reduction.shards is not None and not reduction.has_reducer
    for number, one in enumerate(reduction.passes):
        positions = one.positions if has_units else [position_of.get(at, NO_INDEX) for at in _places(one.buckets)]
        for contents, position, rows in zip(one.buckets, positions, one.sent_by, strict=True):
            for row in rows:
                backward_pass[row], bucket[row] = number, position if one.steady else NO_INDEX
                if sizes[row] is None and len(rows) == 1:
                    sizes[row] = contents.wire_bytes or contents.size_bytes
    # On the CPU nothing runs beside a unit's call unless it was made asynchronous.
    blocks = [has_units and not (trace.has_kernels or call.is_async) for call in calls]
    follows = _follows_call_of_same_pass(trace, launch_us).tolist()
    numbers: dict[CallKind, int] = {}
    kinds = (
        CallKind(
            name=call.name,
            operation=call.operation,
            elements=call.elements,
            size_bytes=size_bytes,
            group=call.group,
            group_size=call.group_size,
            peer=call.peer,
            role=role,
            is_async=call.is_async,
            may_follow_bucket=in_pass and call.caller is None and call.name.startswith("gloo"),
        )
        for call, size_bytes, role, in_pass in zip(calls, sizes, reduction.roles, follows, strict=True)
    )
    kind = np.array([numbers.setdefault(each, len(numbers)) for each in kinds], np.int32)
    return RankCalls(
        kinds=tuple(numbers),
        kind=kind,
        sequence=np.array([NO_INDEX if call.sequence is None else call.sequence for call in calls], np.int64),
        launch_us=launch_us,
        start_us=start_us,
        end_us=end_us,
        ready_us=on_device(trace, _ready_on_host_us(trace, reduction, launch_us), trace.compute),
        exposed_us=activity.compute.uncovered_us(unshared_start_us(start_us, end_us), end_us),
        backward_pass=backward_pass,
        bucket=bucket,
        in_background=(backward_pass != NO_INDEX) & ~np.array(blocks, np.bool_),
        phase=phases_at(trace, launch_us),
    )


def _ready_on_host_us(trace: Trace, reduction: Reduction, launch_us: Times) -> Times:
    """ZeRO's broadcasts count from the start of the update, since a rank with a larger share is not late."""
    if "parameter_broadcast" not in reduction.roles:
        return launch_us
    starts_us = np.array([update.start_us for update in trace.updates])
    began_us = starts_us[starts_us.searchsorted(launch_us, "right") - 1]
    return np.where(np.array(reduction.roles) == "parameter_broadcast", began_us, launch_us)


def _places(buckets: tuple[BucketContents, ...]) -> list[tuple[int, int]]:
    """Name each bucket by its wrapper and its place there, since a pass need not include every wrapper."""
    seen: Counter[int] = Counter()
    places = []
    for bucket in buckets:
        places.append((bucket.wrapper, seen[bucket.wrapper]))
        seen[bucket.wrapper] += 1
    return places


def _follows_call_of_same_pass(trace: Trace, launch_us: Times) -> Flags:
    passes = Intervals.of((phase.start_us, phase.end_us) for phase in trace.phases if phase.kind == "backward")
    number = passes.start_us.searchsorted(launch_us, "right") - 1
    number[launch_us > np.append(passes.end_us, np.inf)[number]] = NO_INDEX
    return np.asarray((number != NO_INDEX) & (number == np.concatenate(([NO_INDEX], number[:-1]))))


def _step_activity(trace: Trace, activity: RankActivity) -> StepActivity:
    steps_us = activity.step_start_us, activity.step_end_us
    spans = [(one.start_us, one.end_us) for one in trace.phases if one.label == "ZeroRedundancyOptimizer"]
    updates = Intervals.of(on_device(trace, spans, trace.compute).tolist() if spans else ())
    return StepActivity(
        own_update_us=updates.covered_us(*steps_us) - updates.apart_from_us(activity.compute, *steps_us),
        causes=own_causes(trace, activity),
        start_us=activity.step_start_us,
        end_us=activity.step_end_us,
        compute_us=activity.compute.covered_us(*steps_us),
        communication_us=activity.communication.covered_us(*steps_us),
        exposed_us=activity.communication.apart_from_us(activity.compute, *steps_us),
    )


def _ends_in_stub(trace: Trace) -> bool:
    if len(trace.steps) < 2:
        return False
    last, before = trace.steps[-1], trace.steps[-2]
    if len(trace.gradients.start_us) and trace.gradients.start_us[-1] >= last.start_us:
        return False
    return len(trace.gradients.start_us) > 0 or (
        last.end_us - last.start_us < _STUB_SHARE * (before.end_us - before.start_us)
        and not (trace.collectives and trace.collectives[-1].launch_us >= last.start_us)
    )
