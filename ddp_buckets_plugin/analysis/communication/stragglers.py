"""The ranks that keep the others waiting: how often, by how much, in which phase, and whether it could be noise."""

import math
from functools import cache

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.analysis.communication.activity import OPTIMIZER, PHASES
from ddp_buckets_plugin.analysis.communication.arrivals import measure_lateness
from ddp_buckets_plugin.analysis.communication.matching import Matching
from ddp_buckets_plugin.analysis.run import Run
from ddp_buckets_plugin.model.columns import Flags, Times
from ddp_buckets_plugin.schema.communication import Straggler

_LISTED = 8
#: The ranks whose phases stand for "the others".
_COMPARED_RANKS = 8
#: A delay matters from this share of the step. It must also exceed a floor, which on the CPU is a few time slices
#: of the scheduler.
_LATE_SHARE = 0.05
_GPU_FLOOR_US = 500.0
_CPU_FLOOR_US = 10_000.0
#: The share of the delay that the rank's own work must account for.
_EXPLAINED = 0.5
_RECURRING_SHARE = 0.75
#: The chance of blaming some rank of a run in which delays strike at random.
_FALSE_ALARM = 0.002


class _Suspect(Struct, frozen=True, kw_only=True):
    """A line for each step. The tables have a column for each of ``PHASES``, and NaN where a trace lacks the step."""

    rank: int
    last_count: int
    #: Without a backward pass, all of a step counts as one phase that has no name.
    has_phases: bool
    late_us: Times
    is_late: Flags
    own_us: Times
    usual_us: Times


def find_stragglers(run: Run, matching: Matching, steady: frozenset[int], step_us: float) -> tuple[Straggler, ...]:
    """Return those that are last most often or late by the most, the most frequent first."""
    lateness = measure_lateness(run, matching)
    if not lateness.steps:
        return ()
    columns = [i for i, number in enumerate(lateness.steps) if number in steady] or list(range(len(lateness.steps)))
    late_us = np.nan_to_num(lateness.late_us[:, columns])
    floor_us = _GPU_FLOOR_US if run.ranks[lateness.ranks[0]].has_kernels else _CPU_FLOOR_US
    is_late = late_us >= max(_LATE_SHARE * step_us, floor_us)
    by_delay = np.argsort(-late_us.sum(axis=1), kind="stable").tolist()
    by_count = np.argsort(-lateness.last_count, kind="stable").tolist()
    lines = dict.fromkeys(line for pair in zip(by_count, by_delay, strict=True) for line in pair)
    # Of many ranks only the punctual half are compared with, so that a whole slow host does not set the norm.
    others = by_delay[len(by_delay) // 2 :] if len(by_delay) > _COMPARED_RANKS else by_delay
    others = others[:: math.ceil(len(others) / _COMPARED_RANKS)]

    @cache
    def own_us(line: int) -> Times:
        own = run.ranks[lateness.ranks[line]]
        by_step = dict(zip((step.number for step in own.steps), own.activity.own_us, strict=True))
        return _leading_to(lateness.steps, dict(sorted(by_step.items())))[columns]

    found = []
    for line in [line for line in lines if lateness.last_count[line] or is_late[line].any()][:_LISTED]:
        suspect = _Suspect(
            rank=lateness.ranks[line],
            last_count=int(lateness.last_count[line]),
            has_phases=run.ranks[lateness.ranks[line]].trains,
            late_us=late_us[line],
            is_late=is_late[line],
            own_us=own_us(line),
            usual_us=_median_of_known(np.array([own_us(other) for other in others if other != line])),
        )
        found.append(_judge(suspect, floor_us, _beyond_chance(is_late, line)))
    return tuple(sorted(found, key=lambda one: (-one.last_count, -one.late_us_per_step, one.rank)))


def _leading_to(steps: list[int], own_us: dict[int, Times]) -> Times:
    """Return the work before each of ``steps``, with that of the steps in between, in which ranks do not meet."""
    table_us = np.zeros((len(steps) + 1, len(PHASES)))
    if own_us:
        lines_us = np.array(list(own_us.values()))
        # A slow optimizer delays the next step. The last one in the window stands in for the one before it.
        lines_us[:, OPTIMIZER] = np.roll(lines_us[:, OPTIMIZER], 1)
        np.add.at(table_us, np.searchsorted(steps, list(own_us)), lines_us)
    table_us[:-1][~np.isin(steps, list(own_us))] = np.nan
    return table_us[:-1]


def _median_of_known(tables_us: Times) -> Times:
    known = (~np.isnan(tables_us)).sum(axis=0, keepdims=True)
    ordered_us = np.sort(tables_us, axis=0)
    return np.take_along_axis(ordered_us, np.maximum(known - 1, 0) // 2, axis=0).squeeze(0)


def _judge(suspect: _Suspect, floor_us: float, beyond_chance: bool) -> Straggler:
    late_steps = int(suspect.is_late.sum())
    mostly = 2 * late_steps > len(suspect.is_late)
    excess_us = suspect.own_us - suspect.usual_us
    compared = ~np.isnan(excess_us).any(axis=1)
    when = compared & (suspect.is_late if late_steps else suspect.late_us > 0)
    typical_us = np.median(excess_us[when], axis=0) if when.any() else None
    phase, phase_excess_us, consistent = None, None, False
    if typical_us is not None and typical_us.sum() >= _EXPLAINED * np.median(suspect.late_us[when]):
        worst = int(typical_us.argmax())
        phase, phase_excess_us = PHASES[worst] if suspect.has_phases else None, float(typical_us[worst])
        usual_us = float(np.median(suspect.usual_us[compared, worst]))
        # What a step proves is the delay that both the phase and the others' waiting show.
        proven_us = np.minimum(excess_us[compared, worst], suspect.late_us[compared] / _EXPLAINED)
        recurs = late_steps >= _RECURRING_SHARE * len(suspect.is_late)
        consistent = beyond_chance or (
            recurs and (_is_regular(proven_us) or _is_many_times_slower(proven_us, usual_us, floor_us))
        )
    return Straggler(
        rank=suspect.rank,
        last_count=suspect.last_count,
        late_us_per_step=float(np.median(suspect.late_us) if mostly else suspect.late_us.mean()),
        phase=phase,
        phase_excess_us=phase_excess_us,
        late_steps=late_steps,
        consistent=consistent,
    )


def _is_regular(excess_us: Times) -> bool:
    """Whether the excess hardly varies. The limits are about those of a t-test at ``_FALSE_ALARM``."""
    low_us, middle_us, high_us = np.percentile(excess_us, (25, 50, 75))
    return len(excess_us) > 2 and bool(high_us - low_us < min(0.1 * (len(excess_us) - 2), 0.4) * middle_us)


def _is_many_times_slower(excess_us: Times, usual_us: float, floor_us: float) -> bool:
    """Whether the phase takes three times as long as usual, step after step. Fewer steps need a longer delay."""
    low_us, middle_us, high_us = np.percentile(excess_us, (25, 50, 75))
    least_us = max(2 * usual_us, floor_us * max(2, 9 / len(excess_us)))
    spread = min(0.5, 0.1 * len(excess_us))
    return len(excess_us) > 1 and bool(low_us >= least_us and high_us - low_us < spread * middle_us)


def _beyond_chance(is_late: Flags, line: int) -> bool:
    """Whether a rank has far more than its share of all delays, by the Chernoff bound on a binomial tail."""
    own, everyone, fair = int(is_late[line].sum()), int(is_late.sum()), 1 / len(is_late)
    if own < 3 or own < min(0.8, 3 * fair) * everyone:
        return False
    share = own / everyone
    divergence = share * math.log(share / fair)
    if share < 1:
        divergence += (1 - share) * math.log((1 - share) / (1 - fair))
    return len(is_late) * math.exp(-everyone * divergence) < _FALSE_ALARM
