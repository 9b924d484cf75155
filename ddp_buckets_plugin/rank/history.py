"""A rank's history in a bounded form, to which later steps can be added.

Steps are summed in stretches, whose length doubles as the job goes on. Slow steps are summed apart from the others.
"""

import enum
from functools import reduce
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.history import HistoryWords, Process, Series, Steps
from ddp_buckets_plugin.model.history_format import WHOLE_STEP, Part, Trait, Value
from ddp_buckets_plugin.model.limits import CROWDED_HOST_US, STALL_SHARE
from ddp_buckets_plugin.model.trace import Flags, Numbers, Times
from ddp_buckets_plugin.schema.history import StallKind

MOST_STRETCHES = 256
#: A step is slow if it stands out from this many on each side. So a lasting change is no stall.
_NEIGHBOURS = 4
_LISTED_STALLS = 16
_SLOWED = Trait.WRITES_TRACE | Trait.CUPTI_ATTACHED
#: A rank waits for no other in these parts, unless the script makes it.
_OWN_PARTS = [Part.BETWEEN, Part.LOADER]
#: Of these, only each stretch's least and greatest value are kept.
_LEVELS = (Value.ALLOCATED, Value.PEAK, Value.HOST, Value.RETRIES, Value.CORE_WAIT)


class Sum(enum.IntEnum):
    """The columns of ``RankHistory.sums`` after one for each ``Part`` of the usual steps."""

    USUAL_STEPS = len(Part)
    SLOW_STEPS = enum.auto()
    SLOW_US = enum.auto()
    #: Among the usual and the slow ones, those that our own work may have slowed.
    SLOWED_STEPS = enum.auto()


class Stalls(Struct, frozen=True):
    """The slow steps in which the rank itself stood still."""

    count: int
    #: By how much each ``Part`` exceeded that of a usual step, in all.
    excess_us: Times
    first_steps: list[int]


class RankHistory(Struct, frozen=True, kw_only=True):
    described: dict[str, Any] = {}
    first_step: int | None = None
    last_step: int = -1
    #: Row ``i`` of the tables is of the steps from ``i * span`` on.
    span: int = 1
    sums: Times = np.zeros((0, max(Sum) + 1))
    #: The least value, the step that had it, and the greatest value. NaN in a stretch without a sample.
    levels: dict[Value, Times] = {}
    series: dict[Value, Series] = {}
    stalls: dict[StallKind, Stalls] = {}
    #: The latest measured steps. The first ``summed`` are in the sums, and the others wait for their neighbours.
    tail: Steps = Steps(np.zeros(0, np.int64), np.zeros(0, np.uint64))
    summed: int = 0
    #: Set once the description is whole.
    process: Process | None = None


def extend_history(history: RankHistory, words: HistoryWords) -> RankHistory:
    """The result does not depend on where the file was cut into pieces."""
    history = replace(history, described=history.described | words.described)
    if len(numbers := words.steps.numbers):
        first_step = int(numbers[0]) if history.first_step is None else history.first_step
        history = replace(history, first_step=first_step, last_step=int(numbers[-1]))
    history = with_span(history, span_for(history.last_step), history.last_step)
    levels, series = dict(history.levels), dict(history.series)
    for kind, new in words.series.items():
        if kind in _LEVELS:
            samples = np.column_stack((new.values, new.steps, new.values)).astype(np.float64)
            levels[kind] = _merge_levels(levels.get(kind), samples, new.steps // history.span, len(history.sums))
        else:
            series[kind] = series[kind] + new if kind in series else new
    steps = history.tail + words.steps[words.steps.traits & np.uint8(Trait.UNMEASURED) == 0]
    return _sum_steps(replace(history, levels=levels, series=series), steps, len(steps.numbers) - _NEIGHBOURS)


def finish_history(history: RankHistory) -> RankHistory:
    """Add the last steps, which have no later neighbours yet."""
    return _sum_steps(history, history.tail, len(history.tail.numbers))


def span_for(last_step: int) -> int:
    return 1 << (max(last_step, 0) // MOST_STRETCHES).bit_length()


def with_span(history: RankHistory, span: int, last_step: int) -> RankHistory:
    """Return it in stretches of at least its own length, up to this step."""
    rows, count = np.arange(len(history.sums)) * history.span // span, last_step // span + 1
    if span == history.span and count == len(rows):
        return history
    sums = np.zeros((count, history.sums.shape[1]))
    np.add.at(sums, rows, history.sums)
    levels = {kind: _merge_levels(None, table, rows, count) for kind, table in history.levels.items()}
    return replace(history, span=span, sums=sums, levels=levels)


def _merge_levels(table: Times | None, samples: Times, rows: Numbers, count: int) -> Times:
    if table is not None:
        samples, rows = np.concatenate((table, samples)), np.concatenate((np.arange(len(table)), rows))
    merged = np.full((count, 3), np.nan)
    # Of the samples that are assigned to one row, the last stays. NaN sorts last.
    order = np.argsort(samples[:, 0], kind="stable")[::-1]
    merged[rows[order], :2] = samples[order, :2]
    np.fmax.at(merged[:, 2], rows, samples[:, 2])
    return merged


def _sum_steps(history: RankHistory, steps: Steps, end: int) -> RankHistory:
    start = history.summed
    if end <= start:
        return replace(history, tail=steps)
    duration_us = steps.duration_us
    usual_us = _usual_around(duration_us)
    least_us = np.maximum(STALL_SHARE * usual_us, 0.0 if history.described.get("on_gpu") else CROWDED_HOST_US)
    is_slow = duration_us - usual_us >= least_us
    is_slow[:start] = is_slow[end:] = False

    new, new_us, is_usual = steps[start:end], duration_us[start:end], ~is_slow[start:end]
    rows = np.arange(new.numbers[0] // history.span, new.numbers[-1] // history.span + 1)
    firsts = new.numbers.searchsorted(rows * history.span)
    rows, firsts = (each[np.diff(firsts, append=len(new_us)) > 0] for each in (rows, firsts))

    def total(values: Times | Flags) -> Times:
        return np.asarray(np.add.reduceat(values, firsts), np.float64)

    kept_us = new_us * is_usual
    ends_us = [total(kept_us * ends) / WHOLE_STEP for ends in new.ends]
    parts_us = np.diff([*ends_us, total(kept_us)], axis=0, prepend=0).clip(0.0)
    usual_steps = total(is_usual)
    slow_steps = np.diff(firsts, append=len(new_us)) - usual_steps
    counts = usual_steps, slow_steps, total(new_us - kept_us), total(new.traits & np.uint8(_SLOWED) != 0)
    sums = history.sums.copy()
    sums[rows] += np.column_stack((*parts_us, *counts))
    kept = max(end - _NEIGHBOURS, 0)
    stalls = _add_stalls(history.stalls, steps, np.flatnonzero(is_slow), duration_us, least_us)
    return replace(history, sums=sums, stalls=stalls, tail=steps[np.arange(kept, len(duration_us))], summed=end - kept)


def _usual_around(values: Times) -> Times:
    """Return the greater of the least values before and after each one. A side without any neighbour does not count."""
    edge = np.full(_NEIGHBOURS, np.inf, values.dtype)
    padded = np.concatenate((edge, values, edge))
    least = reduce(np.minimum, (padded[at : at + len(values) + _NEIGHBOURS + 1] for at in range(_NEIGHBOURS)))
    usual = np.maximum(least[: len(values)], least[_NEIGHBOURS + 1 :])
    usual[0], usual[-1] = least[_NEIGHBOURS + 1], least[len(values) - 1]
    return np.asarray(usual)


def _add_stalls(
    stalls: dict[StallKind, Stalls], steps: Steps, slow: Numbers, duration_us: Times, least_us: Times
) -> dict[StallKind, Stalls]:
    if not len(slow):
        return stalls
    around = (slow[:, None] + np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1)).clip(0, len(duration_us) - 1)
    quickest = around[np.arange(len(slow)), duration_us[around].argmin(axis=1)]
    struck = steps[slow]
    excess_us = np.zeros((len(slow), len(Part)))
    excess_us[:, _OWN_PARTS] = (struck.parts_us - steps[quickest].parts_us)[:, _OWN_PARTS].clip(0.0)
    is_own = excess_us.sum(axis=1) >= least_us[slow]
    evaluates = struck.traits & Trait.EVALUATES != 0
    restarts = (struck.traits & Trait.STARTS_EPOCH != 0) & (excess_us.argmax(axis=1) == Part.LOADER) & ~evaluates
    pauses = ~evaluates & ~restarts & (struck.traits & Trait.WRITES_TRACE == 0)
    kinds: dict[StallKind, Flags] = {"evaluation": evaluates, "epoch_start": restarts, "pause": pauses}
    stalls = dict(stalls)
    for kind, is_kind in kinds.items():
        if (chosen := is_own & is_kind).any():
            old = stalls.get(kind, Stalls(0, np.zeros(len(Part)), []))
            first_steps = [*old.first_steps, *struck.numbers[chosen][:_LISTED_STALLS].tolist()][:_LISTED_STALLS]
            stalls[kind] = Stalls(old.count + int(chosen.sum()), old.excess_us + excess_us[chosen].sum(0), first_steps)
    return stalls
