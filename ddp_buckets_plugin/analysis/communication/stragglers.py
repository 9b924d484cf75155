"""The ranks that keep the others waiting: how often, by how much, in which phase, and whether it could be noise."""

import math
from collections.abc import Callable

import numpy as np

from ddp_buckets_plugin.analysis.communication.activity import RankActivity
from ddp_buckets_plugin.analysis.communication.arrivals import Lateness, measure_lateness
from ddp_buckets_plugin.analysis.communication.calls import Flags
from ddp_buckets_plugin.analysis.communication.phases import OPTIMIZER, PHASES, own_time_us
from ddp_buckets_plugin.analysis.communication.traffic import Traffic
from ddp_buckets_plugin.model.columns import Times
from ddp_buckets_plugin.model.run import Run
from ddp_buckets_plugin.schema.communication import Straggler

_LISTED = 8
#: The ranks whose phases stand for "the others".
_PEERS = 7
#: A delay matters from this share of the step. It must also exceed a floor, which on the CPU is a few time slices
#: of the scheduler.
_LATE_SHARE = 0.05
_GPU_FLOOR_US = 500.0
_CPU_FLOOR_US = 10_000.0
#: The share of the delay that the rank's own work must account for.
_EXPLAINED = 0.5
#: A delay in most steps is regular if its middle half lies within this share of its median.
_REGULAR = 0.25
_FEWEST_STEPS = 3
#: The chance of blaming some rank of a run in which delays strike at random.
_FALSE_ALARM = 0.002


def find_stragglers(
    run: Run, traffic: Traffic, activities: dict[int, RankActivity], steady: frozenset[int], step_us: float
) -> tuple[Straggler, ...]:
    """Return those that are last most often or late by the most, the most frequent first."""
    lateness = measure_lateness(run, traffic)
    if not lateness.steps:
        return ()
    columns = [i for i, number in enumerate(lateness.steps) if number in steady] or list(range(len(lateness.steps)))
    late_us = np.nan_to_num(lateness.late_us[:, columns])
    on_gpu = run.traces[lateness.ranks[0]].has_kernels
    is_late = late_us >= max(_LATE_SHARE * step_us, _GPU_FLOOR_US if on_gpu else _CPU_FLOOR_US)
    by_delay = np.argsort(-late_us.sum(axis=1), kind="stable").tolist()
    by_count = np.argsort(-lateness.last_count, kind="stable").tolist()
    lines = [line for pair in zip(by_count, by_delay, strict=True) for line in pair]
    lines = [line for line in dict.fromkeys(lines) if lateness.last_count[line] or is_late[line].any()][:_LISTED]
    own_times: dict[int, dict[int, Times]] = {}

    def own_time(line: int) -> dict[int, Times]:
        rank = lateness.ranks[line]
        if line not in own_times:
            own_times[line] = own_time_us(traffic, rank, run.traces[rank], activities[rank])
        return own_times[line]

    # Peers come from the punctual half, so that a whole slow host does not set the norm.
    punctual = by_delay[len(by_delay) // 2 :] if len(by_delay) > _PEERS + 1 else by_delay
    punctual = punctual[:: math.ceil(len(punctual) / (_PEERS + 1))]
    steps = [lateness.steps[column] for column in columns]
    found = [_describe(lateness, line, steps, late_us, is_late, punctual, own_time) for line in lines]
    return tuple(sorted(found, key=lambda one: (-one.last_count, -one.late_us_per_step, one.rank)))


def _describe(
    lateness: Lateness,
    line: int,
    steps: list[int],
    late_us: Times,
    is_late: Flags,
    punctual: list[int],
    own_time: Callable[[int], dict[int, Times]],
) -> Straggler:
    late_steps = int(is_late[line].sum())
    mostly = 2 * late_steps > len(steps)
    columns = np.flatnonzero(is_late[line] if late_steps else late_us[line] > 0)
    peers = [own_time(other) for other in punctual if other != line]
    excess_us = _excess_us(own_time(line), peers, [steps[column] for column in columns])
    phase, phase_excess_us, regular = None, None, False
    if len(excess_us):
        typical_us = np.median(excess_us, axis=0)
        if typical_us.sum() >= _EXPLAINED * np.median(late_us[line, columns]):
            worst = int(typical_us.argmax())
            phase, phase_excess_us = PHASES[worst], float(typical_us[worst])
            regular = mostly and _is_regular(late_us[line]) and _is_regular(excess_us[:, worst])
    return Straggler(
        rank=lateness.ranks[line],
        last_count=int(lateness.last_count[line]),
        late_us_per_step=float(np.median(late_us[line]) if mostly else late_us[line].mean()),
        phase=phase,
        phase_excess_us=phase_excess_us,
        late_steps=late_steps,
        consistent=phase is not None and late_steps >= _FEWEST_STEPS and (regular or _beyond_chance(is_late, line)),
    )


def _excess_us(own: dict[int, Times], peers: list[dict[int, Times]], steps: list[int]) -> Times:
    """Return a line for each step: how much longer than on the median peer each phase took on the way to it."""

    def leading_to(times: dict[int, Times]) -> Times:
        table_us = np.array([times[step] for step in steps])
        # A slow optimizer makes its rank late in the next step.
        table_us[:, OPTIMIZER] = [times.get(step - 1, times[step])[OPTIMIZER] for step in steps]
        return table_us

    steps = [step for step in steps if step in own]
    peers = [peer for peer in peers if any(step in peer for step in steps)]
    steps = [step for step in steps if all(step in peer for peer in peers)]
    if not steps or not peers:
        return np.empty((0, len(PHASES)))
    return np.asarray(leading_to(own) - np.median([leading_to(peer) for peer in peers], axis=0))


def _is_regular(values_us: Times) -> bool:
    low, middle, high = np.percentile(values_us, (25, 50, 75))
    return bool(high - low <= _REGULAR * middle)


def _beyond_chance(is_late: Flags, line: int) -> bool:
    """Whether a rank is late more often than its share of all delays, by the Chernoff bound on a binomial tail."""
    ranks = len(is_late)
    own, everyone = int(is_late[line].sum()), int(is_late.sum())
    share, fair = own / everyone, 1 / ranks
    if share <= fair:
        return False
    divergence = share * math.log(share / fair)
    if share < 1:
        divergence += (1 - share) * math.log((1 - share) / (1 - fair))
    return ranks * math.exp(-everyone * divergence) < _FALSE_ALARM
