"""Memory that grows over the whole job, on the GPU and on the host."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ddp_buckets_plugin.job.history import JobHistory
from ddp_buckets_plugin.model.history_format import Value
from ddp_buckets_plugin.model.limits import LARGE_SHARE, LEAST_GROWTH_BYTES, STEPS_TO_RULE_OUT_CHANCE
from ddp_buckets_plugin.model.trace import Amounts
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.schema.history import HostGrowth
from ddp_buckets_plugin.schema.memory import MemoryGrowth, RankMemory

_QUARTERS = 4
#: A leak's rate differs by less than this factor between quarters. A single jump differs by far more.
_MOST_UNEVEN = 4
#: A process's size moves by less than this as its heap is rearranged.
_HEAP_NOISE_BYTES = 64 * MIB


class _Rise(NamedTuple):
    bytes_per_step: int
    first_step: int
    latest_bytes: int
    total_bytes: int


def find_host_growth(job: JobHistory) -> HostGrowth | None:
    rises = {rank: rise for rank, rise in _rises(job, Value.HOST).items() if rise.total_bytes >= _HEAP_NOISE_BYTES}
    if not rises:
        return None
    rate, first_step, latest_bytes, _ = next(iter(rises.values()))
    return HostGrowth(ranks=tuple(rises), first_step=first_step, bytes_per_step=rate, latest_bytes=latest_bytes)


def judge_growth(
    job: JobHistory, in_window: MemoryGrowth | None, window_end: int, ranks: Mapping[int, RankMemory]
) -> MemoryGrowth | None:
    """The history confirms what grows in the window, shows that it is freed again, or finds what began later."""
    kind = Value.ALLOCATED if job.on_gpu else Value.HOST
    if job.on_gpu and (rises := _rises(job, kind)):
        rank, rise = next(iter(rises.items()))
        grown_bytes = rise.bytes_per_step * (job.last_step - max(window_end, rise.first_step))
        return MemoryGrowth(
            rank=rank,
            ranks=tuple(sorted(rises)),
            bytes_per_step=rise.bytes_per_step,
            steps=job.last_step - rise.first_step + 1,
            source=in_window.source if in_window else None,
            steps_left=ranks[rank].steps_until_full(rise.bytes_per_step, grown_bytes) if rank in ranks else None,
            first_step=rise.first_step,
        )
    if in_window is None or in_window.rank not in job.ranks:
        return in_window
    least, steps, _ = _known(job.levels(kind)[job.ranks.index(in_window.rank)]).T
    later = steps > window_end
    if not later.any():
        return in_window
    # A list that is cleared now and then, or one that has reached its full length, stops growing at the window's rate.
    expected_bytes = in_window.bytes_per_step * (steps[later] - steps[later][0])
    grown_bytes = least[later] - least[later][0]
    # So drop the window's growth if memory falls short of half of that rate by more than the noise.
    noise_bytes = 2 * in_window.bytes_per_step if job.on_gpu else _HEAP_NOISE_BYTES / _QUARTERS
    return None if (expected_bytes / 2 - grown_bytes > noise_bytes).any() else in_window


def _rises(job: JobHistory, kind: Value) -> dict[int, _Rise]:
    """By rank, the fastest first."""
    rises = ((rank, _rise(_known(levels))) for rank, levels in zip(job.ranks, job.levels(kind), strict=True))
    return dict(sorted(((rank, rise) for rank, rise in rises if rise), key=lambda pair: -pair[1].bytes_per_step))


def _known(levels: Amounts) -> Amounts:
    return np.asarray(levels[~np.isnan(levels[:, 0])])


def _rise(levels: Amounts) -> _Rise | None:
    """Memory grows if its minimum rises evenly from quarter to quarter, and ends above all that it held before.

    Memory that is freed now and then has no such rise. The whole job is tried, then its last half, and so on.
    """
    least, steps, most = levels.T
    if most.max(initial=0) - least.min(initial=np.inf) < LEAST_GROWTH_BYTES:
        return None
    start = 0
    while (length := (len(levels) - start) // _QUARTERS) >= STEPS_TO_RULE_OUT_CHANCE:
        start = len(levels) - _QUARTERS * length
        # The position of each quarter's minimum.
        floors = start + length * np.arange(_QUARTERS) + least[start:].reshape(_QUARTERS, length).argmin(axis=1)
        rises_bytes = np.diff(least[floors])
        rates = rises_bytes / np.maximum(np.diff(steps[floors]), 1)
        rate, is_even = float(np.median(rates)), rates.min() > rates.max() / _MOST_UNEVEN
        if is_even and rate >= LEAST_GROWTH_BYTES and least[floors[-1]] > most[:start].max(initial=0):
            # Follow the slope back to where it leaves the level before it.
            above_bytes = least[:start] - (least[floors[0]] - rate * (steps[floors[0]] - steps[:start]))
            flat = np.flatnonzero(above_bytes > LARGE_SHARE * rises_bytes.sum())
            first_step = steps[flat[-1]] + above_bytes[flat[-1]] / rate if len(flat) else steps[0]
            first_step = min(first_step, steps[floors[1]])
            return _Rise(round(rate), round(first_step), round(most[-1]), round(rises_bytes.sum()))
        start += 2 * length
    return None
