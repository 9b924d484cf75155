"""What each rank or device spends on its batch, and the split that evens that out."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.model.statistics import gain_noise_us
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.questions.memory.room import USABLE_SHARE, budget_bytes, largest_batch
from ddp_buckets_plugin.rank.memory.peak import PeakSummary
from ddp_buckets_plugin.rank.passes import device_compute_us
from ddp_buckets_plugin.schema.report import RankReport, RunReport

#: Stands in for unknown batch sizes, which are taken to be equal.
_NOMINAL_BATCH = 1000
#: Like cards differ by a few percent in their kernels. Like processes on a busy host differ by far more.
_LEAST_IMBALANCE = {"kernels": 1.08, "host": 1.25}
_LEAST_GAIN_OF_STEP = 0.02
_BISECTIONS = 64


class Workload(Struct, frozen=True, kw_only=True):
    #: The rank, or under ``nn.DataParallel`` the device.
    number: int
    batch_size: int | None
    device: str | None
    capacity_bytes: int | None
    max_batch_size: int | None
    #: Forward and backward passes without waiting, by the number of each steady step that has them.
    compute_us: dict[int, float]


class Shares(Struct, frozen=True, kw_only=True):
    """Each sequence has one entry for each workload."""

    #: False when the sizes only stand for proportions.
    sizes_known: bool
    current: list[int]
    suggested: list[int]
    #: The split if memory set no limit.
    by_speed: list[int]
    compute_us: list[float]
    #: The median over steps; 0 when the current split is kept.
    gain_us: float
    #: Whether the times differ by more than like devices' do, be it steadily or not.
    uneven: bool
    step_count: int

    @property
    def predicted_us(self) -> list[float]:
        return [t * new / old for t, new, old in zip(self.compute_us, self.suggested, self.current, strict=True)]

    @property
    def memory_binds(self) -> bool:
        return self.suggested != self.by_speed


def rank_workloads(evidence: Evidence, report: RunReport) -> list[Workload]:
    return [
        Workload(
            number=rank.rank,
            batch_size=rank.batch_size or None,
            device=rank.device_name,
            capacity_bytes=rank.memory.capacity_bytes,
            max_batch_size=_rank_max_batch(rank, evidence.run.ranks[rank.rank].usage.peak),
            compute_us=_steady(evidence.run.ranks[rank.rank].compute_us, report),
        )
        for rank in report.ranks
    ]


def device_workloads(trace: Trace, report: RunReport) -> list[Workload]:
    compute_us = device_compute_us(trace)
    # ROCm's kernels and its allocator number the devices differently.
    cards = {} if trace.header.rocm else {device.index: device for device in trace.header.devices}
    workloads = []
    for number, batch_size in zip(compute_us, _chunks(trace.batch_size, len(compute_us)), strict=True):
        card = cards.get(number)
        capacity_bytes = card.total_bytes if card else None
        workloads.append(
            Workload(
                number=number,
                batch_size=batch_size,
                device=card.name if card else None,
                capacity_bytes=capacity_bytes,
                max_batch_size=_device_max_batch(trace, number, batch_size, capacity_bytes),
                compute_us=_steady(compute_us[number], report),
            )
        )
    return workloads


def _steady(times_us: dict[int, float], report: RunReport) -> dict[int, float]:
    return {step.number: times_us[step.number] for step in report.steps if step.steady and step.number in times_us}


def _chunks(batch_size: int | None, count: int) -> list[int | None]:
    """``nn.DataParallel`` cuts a batch with ``torch.chunk``, which leaves the last device the remainder."""
    size = math.ceil(batch_size / count) if batch_size and count else 0
    rest = (batch_size or 0) - size * (count - 1)
    return [*[size] * (count - 1), rest] if size and rest > 0 else [None] * count


def _rank_max_batch(rank: RankReport, peak: PeakSummary | None) -> int | None:
    memory = rank.memory
    if peak and (replayed := largest_batch(peak.moments, rank.batch_size, budget_bytes(memory))):
        return replayed
    activation_bytes = sum(part.bytes for part in memory.parts if part.category == "activations")
    fixed_bytes = sum(part.bytes for part in memory.parts if part.category not in ("activations", "cache"))
    # The peak may come before the gradients exist, and then activations take their room too.
    growing_bytes = activation_bytes and activation_bytes + (memory.gradient_bytes or 0)
    return _max_batch(rank.batch_size, memory.capacity_bytes, fixed_bytes, growing_bytes)


def _device_max_batch(trace: Trace, device: int, batch_size: int | None, capacity_bytes: int | None) -> int | None:
    held = trace.allocations.allocated_bytes[trace.allocations.device == device]
    held = held[held >= 0]
    return _max_batch(batch_size, capacity_bytes, int(held.min()), int(np.ptp(held))) if len(held) else None


def _max_batch(batch_size: int | None, capacity_bytes: int | None, fixed_bytes: int, growing_bytes: int) -> int | None:
    if not batch_size or not capacity_bytes or growing_bytes <= 0:
        return None
    fitting = math.floor((USABLE_SHARE * capacity_bytes - fixed_bytes) / growing_bytes * batch_size)
    # The batch that ran did fit, however tightly.
    return max(batch_size, fitting)


def work_out_shares(workloads: Sequence[Workload], steps: Sequence[int], step_us: float, on_kernels: bool) -> Shares:
    sizes_known = all(workload.batch_size for workload in workloads)
    current = [(sizes_known and workload.batch_size) or _NOMINAL_BATCH for workload in workloads]
    total = sum(current)
    times_us = np.array([[workload.compute_us[step] for step in steps] for workload in workloads])
    compute_us = np.median(times_us, axis=1)
    speeds = (np.array(current) / compute_us).tolist()
    uneven = bool(compute_us.max() >= compute_us.min() * _LEAST_IMBALANCE["kernels" if on_kernels else "host"])

    def worthwhile(most: list[int]) -> tuple[list[int], float]:
        split = split_batch(total, speeds, most)
        # Tried on each step, so that ranks which take turns at being slow gain nothing.
        gains_us = times_us.max(axis=0) - (times_us * (np.array(split) / current)[:, None]).max(axis=0)
        gain_us = float(np.median(gains_us))
        noise_us = max(gain_noise_us(gains_us.tolist(), on_kernels), _LEAST_GAIN_OF_STEP * step_us)
        return (split, gain_us) if uneven and gain_us > noise_us else (current, 0.0)

    by_speed, _ = worthwhile([total] * len(workloads))
    fitting = [min(total, (sizes_known and workload.max_batch_size) or total) for workload in workloads]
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


def split_batch(total: int, speeds: Sequence[float], most: Sequence[int]) -> list[int]:
    """Share out ``total`` samples so that the last device finishes as early as it can.

    Each gets at least one and at most its ``most``, so ``total`` must lie between the two sums.
    """
    rates, bounds = np.asarray(speeds, np.float64), np.asarray(most, np.int64)

    def done_by(time: float) -> NDArray[np.int64]:
        return np.clip(np.floor(rates * time), 1, bounds).astype(np.int64)

    too_early, enough = 0.0, float((total + 1) / rates.min())
    for _ in range(_BISECTIONS):
        middle = (too_early + enough) / 2
        too_early, enough = (too_early, middle) if done_by(middle).sum() >= total else (middle, enough)
    shares = done_by(too_early)
    # The devices that finish one more sample at the very same moment: only some of them are needed.
    tied = np.flatnonzero(done_by(enough) > shares)
    shares[tied[: total - shares.sum()]] += 1
    return [int(share) for share in shares]


def loss_weights(batch_sizes: Sequence[int]) -> list[float]:
    """DDP averages ranks equally, so a rank's mean loss needs W × n / N to count each sample once."""
    total = sum(batch_sizes)
    return [len(batch_sizes) * size / total for size in batch_sizes]
