"""One step on one rank, or on all ranks side by side."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.matching import Matching
from ddp_buckets_plugin.job.step_table import StepTable
from ddp_buckets_plugin.model.causes import PHASES
from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.reduction import BackwardPass
from ddp_buckets_plugin.model.statistics import known, rate_of
from ddp_buckets_plugin.model.trace import NO_INDEX, Trace
from ddp_buckets_plugin.questions.time.arrivals import outliers_and_sample
from ddp_buckets_plugin.rank.activity import RankActivity, divide_into_phases, rank_activity, trains, unshared_start_us
from ddp_buckets_plugin.rank.causes import holdups_in_step
from ddp_buckets_plugin.rank.summary import RankDetail, RankSummary
from ddp_buckets_plugin.schema.statistics import Span
from ddp_buckets_plugin.schema.timeline import PhaseSpan, RanksTimeline, Timeline, Transfer

_MOST_LANES = 16
_MOST_TRANSFERS = 500
#: Gaps shorter than the step over this number are closed: for one rank, which can be zoomed, and for a lane.
_RESOLUTION = 2000
_LANE_RESOLUTION = 400


class _Filling(Struct, frozen=True):
    """When a bucket got its first gradient and its last."""

    bucket: int
    first_us: float | None
    ready_us: float | None


class _View(Struct, frozen=True):
    """A step of a rank, and the time on that rank's clock that is drawn as 0."""

    rank: int
    position: int
    detail: RankDetail
    activity: RankActivity
    origin_us: float


def step_timeline(evidence: Evidence, rank: int, step: int | None) -> Timeline:
    own = evidence.run.ranks.get(rank)
    if own is None:
        raise UsageError(f"The run has no trace of rank {rank}.")
    if not evidence.timing.typical.get(rank) or step in own.untimed_steps:
        note = (Reason.NO_KERNELS if own.steps else Reason.NO_STEPS) if own.complete else Reason.TRUNCATED
        return Timeline(rank=rank, step=step, duration_us=0.0, phases=(), transfers=(), notes=(note,))
    position = _typical_position(evidence, rank) if step is None else _position(own, step)
    if position is None:
        raise UsageError(f"The trace of rank {rank} has no step {step}.")
    view = _view(evidence, rank, position, float(own.activity.start_us[position]))
    holdups = holdups_in_step(view.detail.trace, view.activity, position, view.origin_us)
    return replace(_draw(evidence, view, _RESOLUTION), holdups=holdups)


def ranks_timeline(evidence: Evidence, step: int | None) -> RanksTimeline:
    timed = {rank: own for rank, own in evidence.run.ranks.items() if evidence.timing.typical.get(rank)}
    if not timed:
        return RanksTimeline(step=step or 0, duration_us=0.0, lanes=(), rank_count=0, notes=(Reason.NO_TIMED_RANK,))
    if step is None:
        rank = evidence.reference_rank if evidence.reference_rank in timed else min(timed)
        step = timed[rank].steps[_typical_position(evidence, rank)].number
    positions = {rank: at for rank, own in timed.items() if (at := _position(own, step)) is not None}
    if not positions:
        if any(step in own.untimed_steps for own in timed.values()):
            return RanksTimeline(step=step, duration_us=0.0, lanes=(), rank_count=0, notes=(Reason.NO_KERNELS,))
        raise UsageError(f"The run has no step {step}.")
    matching = evidence.matching
    shown = _choose_lanes(evidence, list(positions), step)
    offsets_us = _offsets_in_step(matching, shown, step)
    origin_us = min(float(timed[rank].activity.start_us[positions[rank]]) - offsets_us[rank] for rank in shown)
    views = (_view(evidence, rank, positions[rank], origin_us + offsets_us[rank]) for rank in shown)
    lanes = tuple(_draw(evidence, view, _LANE_RESOLUTION) for view in views)
    notes = []
    if len(shown) < len(positions):
        notes.append(Reason.SAMPLE_OF_RANKS)
    if len(shown) > 1 and not evidence.matching.matched:
        notes.append(Reason.OWN_CLOCKS)
    duration_us = max(lane.duration_us for lane in lanes)
    return RanksTimeline(step=step, duration_us=duration_us, lanes=lanes, rank_count=len(positions), notes=tuple(notes))


def _view(evidence: Evidence, rank: int, position: int, origin_us: float) -> _View:
    detail = evidence.run.detail(rank)
    return _View(rank, position, detail, rank_activity(detail.trace), origin_us)


def _position(own: RankSummary, number: int) -> int | None:
    timed = number not in own.untimed_steps
    return next((position for position, step in enumerate(own.steps) if timed and step.number == number), None)


def _typical_position(evidence: Evidence, rank: int) -> int:
    """Return the steady step of median length, among those that communicate if any do."""
    own, calls = evidence.run.ranks[rank], evidence.matching.calls
    numbers = set(evidence.timing.typical[rank])
    synced = {own.pass_steps[one] for one in own.calls.backward_pass.tolist() if one != NO_INDEX}
    numbers = numbers & synced or numbers.intersection(calls.step[calls.rows[rank]].tolist()) or numbers
    durations_us = own.activity.end_us - own.activity.start_us
    positions = [position for position, step in enumerate(own.steps) if step.number in numbers]
    return sorted(positions, key=durations_us.__getitem__)[(len(positions) - 1) // 2]


def _choose_lanes(evidence: Evidence, ranks: list[int], step: int) -> list[int]:
    if len(ranks) <= _MOST_LANES:
        return ranks
    table = StepTable({rank: evidence.timing.ranks[rank] for rank in ranks}, [step])
    return [ranks[at] for at in outliers_and_sample(table.excess_us()[:, 0], _MOST_LANES)]


def _offsets_in_step(matching: Matching, ranks: list[int], step: int) -> dict[int, float]:
    """Correct the window's offsets by this step's own collectives, since clocks drift over a long window."""
    calls = matching.calls
    common_end_us: dict[int, float] = {}
    offsets_us = {}
    for rank in ranks:
        own = calls.rows[rank]
        rows = own.start + np.flatnonzero(
            (calls.step[own] == step) & calls.symmetric[own] & (calls.end_us[own] > -np.inf)
        )
        ends_us = dict(zip(matching.label[rows].tolist(), calls.end_us[rows].tolist(), strict=True))
        apart_us = [end_us - common_end_us[label] for label, end_us in ends_us.items() if label in common_end_us]
        offsets_us[rank] = float(np.median(apart_us)) if apart_us else matching.offsets_us[rank]
        common_end_us = {label: end_us - offsets_us[rank] for label, end_us in ends_us.items()} | common_end_us
    return offsets_us


def _draw(evidence: Evidence, view: _View, resolution: int) -> Timeline:
    matching, calls, trace, activity = evidence.matching, evidence.matching.calls, view.detail.trace, view.activity
    number = trace.steps[view.position].number
    start_us, end_us = float(activity.step_start_us[view.position]), float(activity.step_end_us[view.position])
    passes = [one for one in view.detail.reduction.passes if one.step == view.position]
    own = calls.rows[view.rank]
    launched = own.start + np.flatnonzero(calls.step[own] == number)
    rows = launched[~np.isnan(calls.end_us[launched])]
    notes = []
    if len(rows) < len(launched):
        notes.append(Reason.CALLS_NOT_DRAWN)
    if len(rows) > _MOST_TRANSFERS:
        notes.append(Reason.LONGEST_CALLS_DRAWN)
        rows = np.sort(rows[np.lexsort((calls.duration_us[rows], matching.calls.is_bucket[rows]))[-_MOST_TRANSFERS:]])
    if len(rows) and not matching.whole[rows].any():
        notes.append(Reason.WAIT_NOT_DRAWN)
    gap_us = (end_us - start_us) / resolution
    shards = None if view.detail.reduction.has_reducer else view.detail.reduction.shards
    fillings = {own.start + at: _Filling(unit, None, None) for at, unit in (shards.gathers if shards else {}).items()}
    for one in passes:
        numbers = one.positions if shards else range(len(one.buckets))
        fillings |= {own.start + at: filling for at, filling in _fillings(trace, one, numbers).items()}
    alone_us = unshared_start_us(calls.start_us[rows], calls.end_us[rows]).tolist()
    transfers = tuple(
        _transfer(matching, view, row, fillings.get(row), from_us, gap_us)
        for row, from_us in zip(rows.tolist(), alone_us, strict=True)
    )
    rebuilds = Intervals.of((t.start_us, t.end_us) for t in transfers if t.role == "rebuild")
    return Timeline(
        rank=view.rank,
        step=number,
        duration_us=max([end_us - view.origin_us, *(transfer.end_us for transfer in transfers)]),
        phases=_phases(trace, view, number) if trains(trace) else (),
        transfers=transfers,
        compute=_spans(activity.compute.clipped(start_us, end_us), view.origin_us, gap_us),
        first_iteration=any(one.buckets and not one.steady for one in passes),
        rebuilds=_spans(rebuilds, 0.0, gap_us),
        notes=tuple(notes),
    )


def _fillings(trace: Trace, backward: BackwardPass, numbers: Sequence[int]) -> dict[int, _Filling]:
    """Return the bucket behind each of the pass's positions in ``Trace.collectives``."""
    gradients, own = trace.gradients, slice(backward.first_gradient, backward.end_gradient)
    ready_us = gradients.device_ready_us[own] if trace.has_kernels else gradients.start_us[own]
    fillings: dict[int, _Filling] = {}
    taken = 0
    for number, bucket, positions in zip(numbers, backward.buckets, backward.sent_by, strict=True):
        members = [slot.ready for slot in bucket.slots if slot.ready is not None]
        if positions:
            # Without shapes, a bucket's gradients are those since the previous one was sent.
            before = int(np.searchsorted(gradients.start_us[own], trace.collectives[positions[0]].launch_us, "right"))
            members, taken = members or list(range(taken, before)), before
        times_us = ready_us[members]
        times_us = times_us[~np.isnan(times_us)]
        span_us = (float(times_us.min()), float(times_us.max())) if len(times_us) else (None, None)
        fillings |= dict.fromkeys(positions, _Filling(number, *span_us))
    return fillings


def _transfer(
    matching: Matching, view: _View, row: int, filling: _Filling | None, alone_from_us: float, gap_us: float
) -> Transfer:
    calls = matching.calls
    start_us, end_us = float(calls.start_us[row]), float(calls.end_us[row])
    exposed = view.activity.compute.gaps(alone_from_us, end_us)
    size_bytes = known(matching.calls.size_bytes[row])

    def before_start(time_us: float | None) -> float | None:
        return None if time_us is None else min(time_us, start_us) - view.origin_us

    moving_us = min(max(float(matching.transfer_start_us[row]), start_us), end_us)
    visible = exposed.end_us - exposed.start_us >= gap_us / 4
    return Transfer(
        name=calls.kinds[row].name,
        role=matching.calls.kinds[row].role,
        bucket=filling.bucket if filling else None,
        bytes=None if size_bytes is None else int(size_bytes),
        first_gradient_us=before_start(filling.first_us) if filling else None,
        ready_us=before_start(filling.ready_us) if filling else None,
        start_us=start_us - view.origin_us,
        transfer_start_us=moving_us - view.origin_us if matching.whole[row] else None,
        end_us=end_us - view.origin_us,
        exposed=_spans(Intervals(exposed.start_us[visible], exposed.end_us[visible]), view.origin_us, gap_us / 4),
        exposed_us=exposed.length_us,
        algbw_bytes_per_s=rate_of(matching.message_bytes[row], matching.transfer_us[row]),
        call=row - calls.rows[view.rank].start,
    )


def _phases(trace: Trace, view: _View, number: int) -> tuple[PhaseSpan, ...]:
    stretches = divide_into_phases(trace, view.activity)
    spans: list[PhaseSpan] = []
    for at in np.flatnonzero((stretches.step == number) & (stretches.end_us > stretches.start_us)):
        kind, start_us = PHASES[stretches.phase[at]], float(stretches.start_us[at]) - view.origin_us
        if spans and spans[-1].kind == kind:
            start_us = spans.pop().start_us
        spans.append(PhaseSpan(kind, start_us, float(stretches.end_us[at]) - view.origin_us))
    return tuple(spans)


def _spans(intervals: Intervals, origin_us: float, gap_us: float) -> tuple[Span, ...]:
    merged = Intervals.union(intervals.start_us - origin_us, intervals.end_us - origin_us, gap_us)
    return tuple(map(Span, merged.start_us.round(1).tolist(), merged.end_us.round(1).tolist()))
