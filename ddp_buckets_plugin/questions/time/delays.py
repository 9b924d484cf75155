"""Delays that strike only some ranks or some steps, which every median hides."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.job.step_table import Choice, Gain, Ledger, is_holdup, is_own, of
from ddp_buckets_plugin.model.trace import Flags, Times
from ddp_buckets_plugin.rank.activity import BACKWARD, FORWARD
from ddp_buckets_plugin.schema.communication import CauseTime, Straggler

#: A delay counts from this share of the step, and a stall from that.
_DELAY_SHARE = 0.1
_STALL_SHARE = 0.5
#: The scheduler alone stops a rank on a busy CPU for tens of milliseconds, though not at one place each time.
_GPU_FLOOR_US, _CPU_FLOOR_US, _CPU_FLOOR_ANYWHERE_US = 500.0, 30_000.0, 100_000.0
_MOSTLY = 0.75
_LEAST_DELAYS = 3
_LONGER_INPUT = 1.2
#: The least share of a rank's excess that each pass has, if the rank is slow rather than pausing.
_SHARE_OF_EACH_PASS = 0.15
#: A pause of the script's own repeats within this share of its length, which a crowded core does not manage.
_LIKE_CLOCKWORK = 0.15


class Lag(Struct, frozen=True, kw_only=True):
    """What one rank spends beyond the others."""

    excess: CauseTime
    gain: Gain
    #: A slower device or a larger batch lengthens both passes, where a pause strikes one.
    in_both_passes: bool
    #: It is a little slower at the same work, here and there and now more and now less, as on a core that is shared.
    like_crowded_core: bool


class Delays(Struct, frozen=True, kw_only=True):
    kind: Literal["pause", "longer_input", "compute", "evaluation"]
    #: The numbers of the steps that are struck, and the ranks on which the time goes.
    steps: list[int]
    ranks: list[int]
    #: Their largest cause, with the length of one delay.
    excess: CauseTime
    cost_us_per_step: float
    gain: Gain


def with_cause(late: Straggler, ledger: Ledger, on_gpu: bool) -> Straggler:
    lag = lag_of(ledger, [late.rank]) if late.late_steps else None
    if lag is None:
        return late
    return replace(late, excess=lag.excess, consistent=late.consistent and (on_gpu or not lag.like_crowded_core))


def lag_of(ledger: Ledger, ranks: Sequence[int]) -> Lag | None:
    """The first of ``ranks`` is described. The gain is that of bringing them all level with the rest."""
    late = np.isin(ledger.ranks, ranks)
    if ranks[0] not in ledger.ranks or late.all():
        return None
    plane, choices = ledger.ranks.index(ranks[0]), (is_holdup, of("compute"))
    tables_us = np.array([table_us - _lower_median(table_us[~late]) for table_us in map(ledger.table, choices)])
    # A stall of the others hides a steady holdup in that step, and does not undo it.
    tables_us[0] = np.maximum(
        tables_us[0], np.minimum(np.median(tables_us[0], axis=1, keepdims=True), ledger.table(is_holdup))
    )
    # On a CPU, the ranks that wait also compute faster or slower, which no fix of the late one takes away.
    culprits = tables_us.sum(axis=(2, 3)).argmax(axis=0)
    removed_us = tables_us[culprits, np.arange(len(late))] * late[:, None, None]
    excess_us = removed_us[plane]
    cells = np.zeros(ledger.passes.shape, np.bool_)
    cells[plane] = excess_us.sum(axis=1) >= excess_us.sum(axis=1).mean() / 2
    if excess_us.sum() <= 0 or not (excess := _excess(ledger, choices[culprits[plane]], cells)):
        return None
    in_passes_us = excess_us.sum(axis=0)[[FORWARD, BACKWARD]]
    return Lag(
        excess=replace(excess, us=float(excess_us[cells[plane]].sum(axis=1).mean())),
        gain=ledger.replay(removed_us),
        in_both_passes=bool(in_passes_us.min() > _SHARE_OF_EACH_PASS * excess_us.sum()),
        like_crowded_core=_is_like_crowded_core(ledger, late, cells, excess),
    )


def _is_like_crowded_core(ledger: Ledger, late: Flags, cells: Flags, excess: CauseTime) -> bool:
    """``cells`` are the steps in which one rank lags."""
    plane, steps = int(cells.any(axis=1).argmax()), cells.any(axis=0)
    totals = (work.sum(axis=1) for work in (ledger.elements, ledger.layers))
    if excess.cause not in ("compute", "host") or any(own[plane] > _LONGER_INPUT * own[~late].min() for own in totals):
        return False
    own_us = ledger.table(is_own)
    usual_us = _lower_median(own_us[~late])
    excess_us = own_us[plane] - usual_us
    phase = int(excess_us.sum(axis=0).argmax())
    low_us, middle_us, high_us = np.percentile(excess_us[:, phase], (25, 50, 75))
    is_doubled = np.median(excess_us[steps, phase]) >= np.median(usual_us[:, phase])
    # The scheduler strikes anywhere, and a pause at one place. Compute has no places.
    place_us = ledger.by_step(lambda key: key == (excess.cause, excess.phase, excess.where))
    at_place_us = np.median((place_us[plane] - _lower_median(place_us[~late]))[steps])
    has_place = excess.cause == "host" and 2 * at_place_us >= np.median(excess_us[steps, phase])
    return not (is_doubled or has_place or high_us - low_us < _LIKE_CLOCKWORK * middle_us)


def shifting_delays(ledger: Ledger, step_us: float, on_gpu: bool) -> Delays | None:
    """Find that in most steps some rank is late, but not the same one, and for a reason that the trace shows."""
    wait_us = float(np.median(ledger.by_step(of("waiting")).mean(axis=1)))
    steps = np.arange(len(ledger.steps))
    for choice in (is_holdup, of("compute")) if len(ledger.ranks) > 1 else ():
        table_us = ledger.table(choice)
        # What holds a rank up in every step does not shift.
        table_us -= _least_common(table_us) if choice is is_holdup else 0
        excess_us = table_us - _lower_median(table_us)
        late = excess_us.sum(axis=2).argmax(axis=0)
        delay_us = excess_us[late, steps].sum(axis=1)
        struck = delay_us >= max(_DELAY_SHARE * step_us, _GPU_FLOOR_US if on_gpu else _CPU_FLOOR_US)
        count, cost_us = int(struck.sum()), float(delay_us[struck].sum()) / len(steps)
        if count < max(_LEAST_DELAYS, len(steps) / 2) or np.bincount(late[struck]).max() >= _MOSTLY * count:
            continue
        cells = np.zeros(ledger.passes.shape, np.bool_)
        cells[late[struck], steps[struck]] = True
        excess = _excess(ledger, choice, cells)
        # Where nobody waits, the ranks merely do the same work at other moments.
        if excess is None or 4 * wait_us < cost_us:
            continue
        longer = ledger.elements[late, steps] >= _LONGER_INPUT * _lower_median(ledger.elements)
        if choice is is_holdup:
            if not (on_gpu or _is_beyond_the_scheduler(ledger, cells, float(np.median(delay_us[struck])))):
                continue
            kind: Literal["pause", "longer_input", "compute"] = "pause"
        elif longer[struck].mean() >= _MOSTLY or on_gpu:
            kind = "longer_input" if longer[struck].mean() >= _MOSTLY else "compute"
        else:
            continue
        # Work cannot be removed, only shared out evenly.
        removed_us = excess_us * cells[:, :, None] if kind == "pause" else table_us - table_us.mean(axis=0)
        return _delays(ledger, kind, cells, replace(excess, us=cost_us * len(steps) / count), cost_us, removed_us)
    return None


def stalls(ledger: Ledger, on_gpu: bool) -> Delays | None:
    """Find the steps in which a rank stops, or runs the model more often than it trains it."""
    usual_us = float(np.quantile(ledger.by_step(lambda _: True), 0.25))
    least_us = max(_STALL_SHARE * usual_us, 10 * _GPU_FLOOR_US if on_gpu else 2 * _CPU_FLOOR_US)
    evaluates = ledger.layers > _least_common(ledger.layers)
    evaluates &= ledger.passes <= np.median(ledger.passes, axis=1, keepdims=True)
    found = []
    for choice, may_be in ((is_own, evaluates), (is_holdup, ~evaluates)):
        table_us = ledger.table(choice)
        excess_us = np.maximum(table_us - _least_common(table_us), 0.0)
        cells = may_be & (table_us.sum(axis=2) - _least_common(table_us.sum(axis=2)) >= least_us)
        count = int(cells.any(axis=0).sum())
        # The profiler starts up in the first step.
        if not count or count >= _MOSTLY * len(ledger.steps) or not cells[:, 1:].any():
            continue
        if excess := _excess(ledger, choice, cells):
            removed_us = excess_us * cells[:, :, None]
            total_us = float(removed_us.sum(axis=2).max(axis=0).sum())
            excess, cost_us = replace(excess, us=total_us / count), total_us / len(ledger.steps)
            found.append(
                _delays(ledger, "evaluation" if choice is is_own else "pause", cells, excess, cost_us, removed_us)
            )
    return max(found, key=lambda one: one.cost_us_per_step, default=None)


def _delays(
    ledger: Ledger,
    kind: Literal["pause", "longer_input", "compute", "evaluation"],
    cells: Flags,
    excess: CauseTime,
    cost_us: float,
    removed_us: Times,
) -> Delays:
    return Delays(
        kind=kind,
        steps=[ledger.steps[line] for line in np.flatnonzero(cells.any(axis=0))],
        ranks=[ledger.ranks[plane] for plane in np.flatnonzero(cells.any(axis=1))],
        excess=excess,
        cost_us_per_step=cost_us,
        gain=ledger.replay(removed_us),
    )


def _excess(ledger: Ledger, choice: Choice, cells: Flags) -> CauseTime | None:
    """Return the key on which these cells spend most beyond the others."""
    usual_us = {(one.cause, one.phase, one.where): one.us for one in ledger.largest(choice, ~cells)}
    own = ledger.largest(choice, cells)
    return max(own, key=lambda one: one.us - usual_us.get((one.cause, one.phase, one.where), 0.0), default=None)


def _is_beyond_the_scheduler(ledger: Ledger, cells: Flags, delay_us: float) -> bool:
    if delay_us >= _CPU_FLOOR_ANYWHERE_US:
        return True
    places: Counter[str | None] = Counter()
    for position in np.flatnonzero(cells):
        alone = (np.arange(cells.size) == position).reshape(cells.shape)
        places.update(one.where for one in ledger.largest(is_holdup, alone)[:1])
    return max(places.values(), default=0) >= _MOSTLY * int(cells.sum())


def _lower_median(table: Times) -> Times:
    """Over the ranks."""
    return np.asarray(np.sort(table, axis=0)[(len(table) - 1) // 2])


def _least_common(table: Times) -> Times:
    """The lower quartile over each rank's steps, which stalls in most of them do not move."""
    return np.asarray(np.quantile(table, 0.25, axis=1, keepdims=True, method="lower"))
