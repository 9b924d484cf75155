"""What each rank or device spends on its batch, the split that evens that out, and the advice in words and code."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.memory.peak import PeakSummary
from ddp_buckets_plugin.analysis.memory.room import USABLE_SHARE, budget_bytes, largest_batch
from ddp_buckets_plugin.analysis.planning.passes import device_compute_us
from ddp_buckets_plugin.analysis.statistics import gain_noise_us
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.model.units import counted, format_bytes, format_time
from ddp_buckets_plugin.schema.balance import Balance, RankShare
from ddp_buckets_plugin.schema.report import RankReport, RunReport

_NO_BATCH_SIZE = "The batch sizes are not known, and are taken to be equal."
_NO_MEMORY = "The largest batch that fits needs a GPU trace with `record_shapes=True` and `profile_memory=True`."
_MOST_LISTED = 8
#: Cards of one model report slightly different totals.
_BIGGER_CARD = 1.05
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


def make_balance(evidence: Evidence, report: RunReport) -> Balance:
    if evidence.strategy is None:
        return _without_advice([], "No trace of this run could be read.")
    trace = evidence.reference.trace
    data_parallel = evidence.strategy.splits_batch_over == "GPU"
    workloads = device_workloads(trace, report) if data_parallel else rank_workloads(evidence, report)
    if reason := _why_no_advice(evidence, report, workloads):
        return _without_advice(workloads, reason)
    steps = sorted(set.intersection(*(set(workload.compute_us) for workload in workloads)))
    step_us = report.summary.step_us
    if not steps or not step_us:
        return _without_advice(workloads, "No steady step was timed everywhere. Profile a few steps after the third.")
    shares = work_out_shares(workloads, steps, step_us, trace.has_kernels)
    remedy = "Add `record(ddp_model)`." if trace.has_shapes else "Profile with `record_shapes=True`."
    unknown = {} if shares.sizes_known else {"suggested_batch_size": f"{_NO_BATCH_SIZE} {remedy}"}
    if any(workload.max_batch_size is None for workload in workloads):
        unknown["max_batch_size"] = _NO_MEMORY
    return Balance(
        ranks=_rank_shares(workloads, shares),
        global_batch_size=sum(shares.current) if shares.sizes_known else None,
        keep=shares.suggested == shares.current,
        step_count=len(steps),
        step_ms=step_us / 1e3,
        step_change_ms=-shares.gain_us / 1e3 or 0.0,
        limit="memory" if shares.memory_binds else "speed",
        summary=_summarise_shares(workloads, shares, step_us, "GPU" if data_parallel else "rank"),
        code=_lines_to_apply(shares, data_parallel),
        notes=_share_notes(workloads, shares, data_parallel),
        unknown=unknown,
    )


def _why_no_advice(evidence: Evidence, report: RunReport, workloads: Sequence[Workload]) -> str | None:
    traces, split_over = evidence.run.ranks.values(), evidence.strategy and evidence.strategy.splits_batch_over
    if not all(trace.complete for trace in traces):
        return "A trace was cut short, so its times are incomplete. Profile the job again."
    if split_over is None:
        return "The run uses neither `DistributedDataParallel` nor `nn.DataParallel`, so it has no batch to split."
    if len(traces) < (report.world_size or 0):
        return (
            f"A split needs the speed of every rank. It has traces of {len(traces):,} of {report.world_size:,} ranks."
        )
    if any(not trace.has_kernels and (trace.header.backend == "nccl" or split_over == "GPU") for trace in traces):
        return "The trace has no GPU kernels to time. Add `ProfilerActivity.CUDA` to the profiler's activities."
    if len(workloads) < 2:
        return "The run has only one device, so there is nothing to split."
    if any(each.operation == "all_to_all" for each in evidence.reference.trace.collectives):
        return "The ranks exchange activations with all-to-all, so a rank's work does not follow its own batch size."
    return None


def _without_advice(workloads: Sequence[Workload], reason: str) -> Balance:
    ranks = tuple(
        RankShare(rank=w.number, batch_size=w.batch_size, suggested_batch_size=None, loss_weight=None, device=w.device)
        for w in workloads
    )
    return Balance(ranks=ranks, summary=reason, unknown={"suggested_batch_size": reason})


def _rank_shares(workloads: Sequence[Workload], shares: Shares) -> tuple[RankShare, ...]:
    weights, predicted_us = loss_weights(shares.suggested), shares.predicted_us
    return tuple(
        RankShare(
            rank=workload.number,
            batch_size=workload.batch_size,
            suggested_batch_size=shares.suggested[index] if shares.sizes_known else None,
            loss_weight=weights[index] if shares.sizes_known else None,
            device=workload.device,
            compute_ms=shares.compute_us[index] / 1e3,
            predicted_compute_ms=predicted_us[index] / 1e3,
            max_batch_size=workload.max_batch_size,
            limit="memory" if _held_back(workload, shares.by_speed[index]) else "speed",
        )
        for index, workload in enumerate(workloads)
    )


def _held_back(workload: Workload, by_speed: int) -> bool:
    return workload.max_batch_size is not None and by_speed > workload.max_batch_size


def _summarise_shares(workloads: Sequence[Workload], shares: Shares, step_us: float, noun: str) -> str:
    names = [f"{noun} {workload.number}" for workload in workloads]
    if shares.suggested == shares.current:
        sentences = [_why_keep(shares, names, noun)]
    else:
        new, old = _split_text(shares.suggested, shares), _split_text(shares.current, shares)
        sentences = [
            f"Split the batch as {new} instead of {old}, in {noun} order: {_speed_text(shares, names)}.",
            f"The step would be about {format_time(shares.gain_us)} ({shares.gain_us / step_us:.0%}) shorter.",
        ]
    if shares.memory_binds:
        full = max(range(len(workloads)), key=lambda index: shares.by_speed[index] - shares.suggested[index])
        sentences.append(
            f"Memory is the limit: by speed {names[full]} would take {shares.by_speed[full]:,}, but its card fits "
            f"{workloads[full].max_batch_size:,}."
        )
    else:
        sentences.extend(_about_cards(workloads, shares, names))
    if len(set(shares.suggested)) > 1:
        sentences.append(
            f"Multiply each {noun}'s mean loss by its share of the batch times the number of {noun}s, "
            "so that every sample counts the same."
        )
    return " ".join(sentences)


def _why_keep(shares: Shares, names: Sequence[str], noun: str) -> str:
    keep = f"Keep the split of {_split_text(shares.current, shares)}" if shares.sizes_known else "Keep the split"
    if shares.memory_binds:
        return f"{keep}, although {_speed_text(shares, names)}."
    extremes = dict.fromkeys(format_time(extreme(shares.compute_us)) for extreme in (min, max))
    times = f"{noun}s compute for {' to '.join(extremes)} a step"
    if shares.uneven:
        steps = counted(shares.step_count, "steady step")
        return f"{keep}: the {times}, but over {steps} no other split gains more than the noise."
    return f"{keep}: the {times}, which is even to within the noise."


def _speed_text(shares: Shares, names: Sequence[str]) -> str:
    slow, fast = (shares.compute_us.index(extreme(shares.compute_us)) for extreme in (max, min))
    samples = [
        f" on {counted(shares.current[index], 'sample')}" if shares.sizes_known else "" for index in (slow, fast)
    ]
    return (
        f"{names[slow]} computes for {format_time(shares.compute_us[slow])}{samples[0]} and {names[fast]} for "
        f"{format_time(shares.compute_us[fast])}{samples[1]}"
    )


def _split_text(sizes: Sequence[int], shares: Shares) -> str:
    def text(size: int) -> str:
        return f"{size:,}" if shares.sizes_known else f"{100 * size / sum(sizes):.{2 if len(sizes) > 8 else 3}g}%"

    if len(sizes) <= _MOST_LISTED:
        return " + ".join(map(text, sizes))
    return f"{text(sizes[0])} each" if len(set(sizes)) == 1 else f"{text(min(sizes))} to {text(max(sizes))} each"


def _about_cards(workloads: Sequence[Workload], shares: Shares, names: Sequence[str]) -> list[str]:
    capacities = [workload.capacity_bytes or 0 for workload in workloads]
    big, small = (capacities.index(extreme(capacities)) for extreme in (max, min))
    if not capacities[small] or capacities[big] < _BIGGER_CARD * capacities[small]:
        return []
    card, other = (f"{names[index]}'s {format_bytes(capacities[index])} card" for index in (big, small))
    if shares.by_speed[big] > shares.by_speed[small]:
        sentences = [f"Speed sets the shares, not the size of {card}."]
    else:
        sentences = [
            f"The step waits for the slowest, and {card} is no faster than {other}, so it gets no bigger share."
        ]
    if workloads[big].max_batch_size and workloads[small].max_batch_size:
        sentences.append(
            f"For a larger global batch, it has room for {workloads[big].max_batch_size:,} samples and the smaller "
            f"card for {workloads[small].max_batch_size:,}."
        )
    return sentences


def _lines_to_apply(shares: Shares, data_parallel: bool) -> str | None:
    if not shares.sizes_known or (len(set(shares.suggested)) == 1 and shares.suggested == shares.current):
        return None
    per_process = [
        f"# One process per GPU: torchrun --nproc-per-node {len(shares.suggested)} train.py",
        "import os",
        "import torch",
        "from torch.nn.parallel import DistributedDataParallel",
        'local_rank = int(os.environ["LOCAL_RANK"])',
        "torch.cuda.set_device(local_rank)",
        'torch.distributed.init_process_group("nccl")',
        "model = DistributedDataParallel(model.cuda(), device_ids=[local_rank])",
    ]
    return "\n".join(
        [
            "from torch.utils.data import DataLoader",
            "from ddp_buckets_plugin.recorder import UnevenSampler",
            *(per_process if data_parallel else []),
            f"sampler = UnevenSampler(dataset, batch_sizes={shares.suggested})",
            "loader = DataLoader(dataset, batch_sampler=sampler)",
            "# Before each epoch: sampler.set_epoch(epoch)",
            "# In each step of the epoch, counted from 0: loss = loss * sampler.loss_weight(step)",
        ]
    )


def _share_notes(workloads: Sequence[Workload], shares: Shares, data_parallel: bool) -> tuple[str, ...]:
    changes = shares.suggested != shares.current
    notes = (
        (
            data_parallel and len(set(shares.suggested)) > 1,
            "`nn.DataParallel` always splits evenly. To apply this split, run one process per GPU with "
            "`DistributedDataParallel`, whose step time also differs in other ways.",
        ),
        (
            changes,
            f"From {counted(shares.step_count, 'steady step')}, taking time to grow in proportion to the batch. "
            "Profile again after the change: a part that does not grow calls for a further shift.",
        ),
        (
            changes and any(each.max_batch_size is None for each in workloads),
            "Memory was not checked on every card, so make sure that the larger batches fit.",
        ),
        (
            any(workload.max_batch_size for workload in workloads),
            f"The largest batch fills {USABLE_SHARE:.0%} of its card, with activations growing in proportion.",
        ),
        (
            len(set(shares.suggested)) > 1,
            "With the weights the gradient is that of one large batch, except under BatchNorm, whose statistics stay "
            "per rank. For a loss that is a mean over tokens, weight by tokens instead.",
        ),
    )
    return tuple(note for applies, note in notes if applies)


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
