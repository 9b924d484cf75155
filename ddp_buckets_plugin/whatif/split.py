"""What each rank or device spends on its batch, and the split that evens that out."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ddp_buckets_plugin.job.step_table import RankSteps, StepTable, is_own, of
from ddp_buckets_plugin.model.causes import INPUT, OPTIMIZER, Key
from ddp_buckets_plugin.model.limits import SMALL_SHARE, STALL_SHARE
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.statistics import Estimate
from ddp_buckets_plugin.model.trace import Times, Trace
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.questions.time.delays import Delays
from ddp_buckets_plugin.rank.passes import device_compute_us
from ddp_buckets_plugin.schema.figures import RankReport

#: Stands in for unknown batch sizes, which are taken to be equal.
_NOMINAL_BATCH = 1000


class Workload(Struct, frozen=True, kw_only=True):
    #: The rank, or under ``nn.DataParallel`` the device.
    number: int
    batch_size: int | None
    device: str | None
    capacity_bytes: int | None
    find_largest: Callable[[], int | None] = lambda: None

    @property
    def max_batch_size(self) -> int | None:
        """It takes a search, which an even split never needs."""
        return self.find_largest()


class Shares(Struct, frozen=True, kw_only=True):
    """Each sequence has one entry for each workload."""

    #: False when the sizes only stand for proportions.
    sizes_known: bool
    current: list[int]
    suggested: list[int]
    #: The split if memory set no limit.
    by_speed: list[int]
    #: The forward and backward passes of the mean step, without waiting.
    compute_us: list[float]
    gain: Estimate
    step_count: int

    @property
    def predicted_us(self) -> list[float]:
        return [t * new / old for t, new, old in zip(self.compute_us, self.suggested, self.current, strict=True)]

    @property
    def memory_binds(self) -> bool:
        return self.suggested != self.by_speed


class BatchSplit(Struct, frozen=True):
    workloads: list[Workload]
    #: None for the reason that follows.
    shares: Shares | None
    unknown: str | None = None


def split_by_speed(facts: Facts, largest_batch: Callable[[RankReport], int | None]) -> BatchSplit:
    if not facts.traced:
        return BatchSplit([], None, Reason.NO_READABLE_TRACE)
    table, delays = facts.table, facts.delays
    if facts.strategy == "data_parallel":
        by_device = device_compute_us(facts.evidence.reference.trace)
        workloads = _device_workloads(facts.evidence.reference.trace, list(by_device))
        table = _device_table(by_device, table) if table and by_device else None
        delays = Delays(table, on_gpu=True) if table else None
    else:
        workloads = [_rank_workload(rank, cache(partial(largest_batch, rank))) for rank in facts.ranks]
    if reason := _why_no_split(facts, workloads):
        return BatchSplit(workloads, None, reason)
    if not (table and delays and facts.communication.trains) or len(table.ranks) < len(workloads):
        return BatchSplit(workloads, None, Reason.NO_STEADY_STEP)
    # On the CPU, the model's own work includes the Python between its operators.
    passes_us = table.by_phase(of("compute") if facts.communication.on_gpu else is_own)
    passes_us[:, :, [INPUT, OPTIMIZER]] = 0
    if not passes_us.any(axis=(1, 2)).all():
        return BatchSplit(workloads, None, Reason.NO_STEADY_STEP)
    is_uneven = delays.steady is not None and delays.steady.in_both_passes
    return BatchSplit(workloads, _work_out_shares(workloads, table, passes_us, is_uneven))


def _why_no_split(facts: Facts, workloads: Sequence[Workload]) -> str | None:
    evidence = facts.evidence
    traces, split_over = evidence.run.ranks.values(), evidence.strategy and evidence.strategy.splits_batch_over
    if not all(trace.complete for trace in traces):
        return Reason.TIMES_INCOMPLETE
    if evidence.reference.reduction.axes.has_model_axis:
        return Reason.SHARED_SAMPLES
    if split_over is None and (facts.strategy != "none" or (facts.world_size or 1) > 1):
        return Reason.STRATEGY_HAS_NO_SPLIT
    if len(traces) < (facts.world_size or 0):
        return Reason.SPLIT_NEEDS_RANKS
    if any(not trace.has_kernels and (trace.header.backend == "nccl" or split_over == "GPU") for trace in traces):
        return Reason.HOST_TIMES_ONLY
    if len(workloads) < 2:
        return Reason.ONE_DEVICE
    if any(each.operation == "all_to_all" for each in evidence.reference.trace.collectives):
        return Reason.ALL_TO_ALL
    return None


def _rank_workload(rank: RankReport, find_largest: Callable[[], int | None]) -> Workload:
    return Workload(
        number=rank.rank,
        batch_size=rank.batch_size or None,
        device=rank.device_name,
        capacity_bytes=rank.memory.capacity_bytes,
        find_largest=find_largest,
    )


def _device_workloads(trace: Trace, devices: Sequence[int]) -> list[Workload]:
    # ROCm's kernels and its allocator number the devices differently.
    cards = {} if trace.header.rocm else {device.index: device for device in trace.header.devices}
    return [
        Workload(
            number=number,
            batch_size=batch_size,
            device=cards[number].name if number in cards else None,
            capacity_bytes=cards[number].total_bytes if number in cards else None,
        )
        for number, batch_size in zip(devices, _chunks(trace.batch_size, len(devices)), strict=True)
    ]


def _device_table(compute_us: dict[int, dict[int, float]], of_process: StepTable) -> StepTable:
    """Treat the devices of one process as ranks, which wait for the slowest. ``compute_us`` is by device and step."""
    steps = of_process.steps
    own_us = np.array([[by_step.get(step, 0.0) for step in steps] for by_step in compute_us.values()])
    rest_us, ones = (of_process.duration_us[0] - own_us.max(axis=0)).clip(0.0), np.ones(len(steps))
    keys = [Key("compute", "forward"), Key("compute", "backward"), Key("waiting", "backward"), Key("host", "optimizer")]
    devices = {
        device: RankSteps(
            numbers=steps,
            keys=keys,
            time_us=np.column_stack((passes_us / 2, passes_us / 2, wait_us, rest_us)),
            wait_us=wait_us,
            passes=ones,
            elements=ones,
            layers=ones,
        )
        for device, passes_us, wait_us in zip(compute_us, own_us, own_us.max(axis=0) - own_us, strict=True)
    }
    return StepTable(devices, steps)


def _work_out_shares(workloads: Sequence[Workload], table: StepTable, passes_us: Times, is_uneven: bool) -> Shares:
    sizes_known = all(workload.batch_size for workload in workloads)
    current = [(sizes_known and workload.batch_size) or _NOMINAL_BATCH for workload in workloads]
    # A hiccup in one step says nothing of a device's speed.
    usual_us = np.median(passes_us, axis=1, keepdims=True)
    passes_us = np.where(passes_us > (1 + STALL_SHARE) * usual_us, usual_us, passes_us)
    total, compute_us = sum(current), passes_us.sum(axis=2).mean(axis=1)
    kept = current, Estimate(0.0, 0.0)

    def worthwhile(most: list[int]) -> tuple[list[int], Estimate]:
        split = split_batch(total, (np.array(current) / compute_us).tolist(), most)
        gain = table.replay(passes_us * (1 - np.array(split) / current)[:, None, None])
        # ``is_uneven`` has already ruled out noise. The gain itself may well vary from step to step: a step that
        # waits for a checkpoint gains nothing, and under ``no_sync`` all of the gain comes in the step that reduces.
        return (split, gain) if gain.gain_us > SMALL_SHARE * table.median_step_us else kept

    by_speed, _ = worthwhile([total] * len(workloads)) if is_uneven else kept
    fitting = (min(total, (sizes_known and workload.max_batch_size) or total) for workload in workloads)
    suggested, gain = worthwhile(list(fitting)) if by_speed != current else kept
    return Shares(
        sizes_known=sizes_known,
        current=current,
        suggested=suggested,
        by_speed=by_speed,
        compute_us=compute_us.tolist(),
        gain=gain,
        step_count=len(table.steps),
    )


def _chunks(batch_size: int | None, count: int) -> list[int | None]:
    """``nn.DataParallel`` cuts a batch with ``torch.chunk``, which leaves the last device the remainder."""
    size = math.ceil(batch_size / count) if batch_size and count else 0
    rest = (batch_size or 0) - size * (count - 1)
    return [*[size] * (count - 1), rest] if size and rest > 0 else [None] * count


def split_batch(total: int, speeds: Sequence[float], most: Sequence[int]) -> list[int]:
    """Share out ``total`` samples so that the last device finishes as early as it can.

    Each gets at least one and at most its ``most``, so ``total`` must lie between the two sums.
    """
    rates, bounds = np.asarray(speeds, np.float64), np.asarray(most, np.int64)

    def done_by(time: float) -> NDArray[np.int64]:
        return np.clip(np.floor(rates * time), 1, bounds).astype(np.int64)

    too_early, enough = 0.0, float((total + 1) / rates.min())
    while too_early < (middle := (too_early + enough) / 2) < enough:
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
