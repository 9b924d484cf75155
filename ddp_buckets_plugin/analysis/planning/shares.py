"""The split that evens out the workers' times, if that is worth more than the noise."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.analysis.planning.split import split_batch
from ddp_buckets_plugin.analysis.planning.workload import Worker
from ddp_buckets_plugin.model.columns import Times

#: Stands in for unknown batch sizes, which are taken to be equal.
_NOMINAL_BATCH = 1000
#: Like cards differ by a few percent in their kernels. Like processes on a busy host differ by far more.
_LEAST_IMBALANCE = {"kernels": 1.08, "host": 1.25}
_LEAST_GAIN_OF_STEP = 0.02


class Shares(Struct, frozen=True, kw_only=True):
    """Each sequence has one entry for each worker."""

    #: False when the sizes only stand for proportions.
    sizes_known: bool
    current: list[int]
    suggested: list[int]
    #: The split if memory set no limit.
    by_speed: list[int]
    compute_us: list[float]
    #: The median over steps; 0 when the current split is kept.
    gain_us: float
    #: Whether the times differ by more than like workers' do, be it steadily or not.
    uneven: bool
    step_count: int

    @property
    def predicted_us(self) -> list[float]:
        return [t * new / old for t, new, old in zip(self.compute_us, self.suggested, self.current, strict=True)]

    @property
    def memory_binds(self) -> bool:
        return self.suggested != self.by_speed


def work_out_shares(workers: Sequence[Worker], steps: Sequence[int], step_us: float, on_kernels: bool) -> Shares:
    sizes_known = all(worker.batch_size for worker in workers)
    current = [(sizes_known and worker.batch_size) or _NOMINAL_BATCH for worker in workers]
    total = sum(current)
    times_us = np.array([[worker.compute_us[step] for step in steps] for worker in workers])
    compute_us = np.median(times_us, axis=1)
    speeds = (np.array(current) / compute_us).tolist()
    uneven = bool(compute_us.max() >= compute_us.min() * _LEAST_IMBALANCE["kernels" if on_kernels else "host"])

    def worthwhile(most: list[int]) -> tuple[list[int], float]:
        split = split_batch(total, speeds, most)
        # Tried on each step, so that ranks which take turns at being slow gain nothing.
        gains_us = times_us.max(axis=0) - (times_us * (np.array(split) / current)[:, None]).max(axis=0)
        gain_us = float(np.median(gains_us))
        noise_us = max(_noise_us(gains_us, on_kernels), _LEAST_GAIN_OF_STEP * step_us)
        return (split, gain_us) if uneven and gain_us > noise_us else (current, 0.0)

    by_speed, _ = worthwhile([total] * len(workers))
    fitting = [min(total, (sizes_known and worker.max_batch_size) or total) for worker in workers]
    suggested, gain_us = worthwhile(fitting) if by_speed != current else (current, 0.0)
    return Shares(
        sizes_known=sizes_known,
        current=current,
        suggested=suggested,
        by_speed=by_speed,
        compute_us=compute_us.tolist(),
        gain_us=gain_us,
        uneven=uneven,
        step_count=len(steps),
    )


def _noise_us(gains_us: Times, on_kernels: bool) -> float:
    """Return a 95% bound on the typical gain. Only steps that gain less count against it."""
    count = len(gains_us)
    if count == 1:
        # Kernels take the same time in each step, but one step on the host proves nothing.
        return 0.0 if on_kernels else math.inf
    shortfalls_us = np.maximum(np.median(gains_us) - gains_us, 0)
    deviation_us = math.sqrt(2 * float((shortfalls_us**2).sum()) / (count - 1))
    students_t = 2 + 10 / (count - 1) ** 2
    return students_t * deviation_us / math.sqrt(count)
