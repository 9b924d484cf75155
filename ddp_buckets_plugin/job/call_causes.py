"""Complete a rank's causes with its collectives, now that transfer can be told from waiting."""

from collections.abc import Sequence

import numpy as np

from ddp_buckets_plugin.job.matching import Matching
from ddp_buckets_plugin.model.causes import CAUSES, Cause
from ddp_buckets_plugin.model.reduction import ROLE_LABELS
from ddp_buckets_plugin.model.trace import Times
from ddp_buckets_plugin.rank.activity import BACKWARD, PHASES, unshared_start_us
from ddp_buckets_plugin.rank.causes import Key
from ddp_buckets_plugin.rank.summary import RankSummary
from ddp_buckets_plugin.schema.communication import CauseTime

#: A smaller share of the step is added to the largest entry of its cause.
_NEGLIGIBLE = 0.002


def with_communication(
    matching: Matching, rank: int, own: RankSummary, exposed_us: Times, wait_us: Times
) -> tuple[list[Key], Times]:
    """Return all keys, and a line for each step. Where ``wait_us`` is unknown, all counts as transfer."""
    calls, rows = own.calls, matching.calls.rows[rank]
    timed = np.flatnonzero(~np.isnan(calls.end_us))
    start_us, end_us = unshared_start_us(calls.start_us[timed], calls.end_us[timed]), calls.end_us[timed]
    moving_us = np.clip(matching.transfer_start_us[rows][timed], start_us, end_us)
    roles = [kind.role for kind in calls.kinds]
    purposes: dict[tuple[int, str | None], int] = {}
    column = [
        purposes.setdefault((BACKWARD if roles[kind] == "bucket" else phase, ROLE_LABELS[roles[kind]]), len(purposes))
        for kind, phase in zip(calls.kind[timed].tolist(), calls.phase[timed].tolist(), strict=True)
    ]
    # The last column takes kernels that belong to no call.
    purposes[BACKWARD, None] = len(purposes)
    line = np.maximum(own.activity.start_us.searchsorted(start_us, "right") - 1, 0)
    keys, tables_us, wait_us = list(own.activity.causes.keys), [own.activity.causes.time_us], np.nan_to_num(wait_us)
    parts: list[tuple[Cause, Times, Times, Times]] = [
        ("transfer", moving_us, end_us, exposed_us - wait_us),
        ("waiting", start_us, moving_us, wait_us),
    ]
    for cause, from_us, to_us, total_us in parts if len(own.steps) else ():
        weights = np.zeros((len(own.steps), len(purposes)))
        np.add.at(weights, (line, np.array(column, np.int64)), own.compute.uncovered_us(from_us, to_us))
        weights[weights.sum(axis=1) == 0, -1] = 1
        tables_us.append(weights * (total_us / weights.sum(axis=1))[:, None])
        keys += [(cause, PHASES[phase] if own.trains else None, label) for phase, label in purposes]
    return keys, np.column_stack(tables_us)


def describe_causes(keys: Sequence[Key], times_us: Sequence[float]) -> tuple[CauseTime, ...]:
    """Return them in the order of ``CAUSES``, and within a cause the longest first."""
    least_us = _NEGLIGIBLE * sum(times_us)
    kept: dict[Key, float] = {}
    longest: dict[Cause, Key] = {}
    for key, time_us in sorted(zip(keys, times_us, strict=True), key=lambda pair: (CAUSES.index(pair[0][0]), -pair[1])):
        if time_us > 1e-3:
            first = longest.setdefault(key[0], key)
            own = key if time_us >= least_us else first
            kept[own] = kept.get(own, 0.0) + time_us
    return tuple(CauseTime(cause, phase, round(us, 3), where) for (cause, phase, where), us in kept.items())
