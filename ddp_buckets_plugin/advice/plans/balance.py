"""The advice on splitting a batch over unequal ranks or devices, in words and code."""

from collections.abc import Sequence

from ddp_buckets_plugin.advice.samplers import uneven_sampler_code
from ddp_buckets_plugin.model.limits import NOTABLE_SHARE
from ddp_buckets_plugin.model.units import counted, format_bytes, format_time
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.schema.balance import Balance, RankShare
from ddp_buckets_plugin.whatif.analysis import Analysis
from ddp_buckets_plugin.whatif.split import Shares, Workload, loss_weights

_NO_BATCH_SIZE = "The batch sizes are not known, and are taken to be equal."
_NO_MEMORY = "The largest batch that fits needs a GPU trace with `record_shapes=True` and `profile_memory=True`."
_MOST_LISTED = 8


def make_balance(analysis: Analysis) -> Balance:
    facts, workloads, shares = analysis.facts, analysis.split.workloads, analysis.split.shares
    if shares is None:
        return _without_advice(workloads, analysis.split.unknown or "")
    trace, data_parallel = facts.evidence.reference.trace, facts.strategy == "data_parallel"
    step_us = facts.pace.mean_step_us or 0.0
    remedy = "Add `record(model)`." if trace.has_shapes else "Profile with `record_shapes=True`."
    unknown = {} if shares.sizes_known else {"suggested_batch_size": f"{_NO_BATCH_SIZE} {remedy}"}
    if any(workload.max_batch_size is None for workload in workloads):
        unknown["max_batch_size"] = _NO_MEMORY
    return Balance(
        ranks=_rank_shares(workloads, shares),
        global_batch_size=sum(shares.current) if shares.sizes_known else None,
        keep=shares.suggested == shares.current,
        step_count=shares.step_count,
        step_ms=step_us / 1e3,
        step_change_ms=-shares.gain.gain_us / 1e3 or 0.0,
        limit="memory" if shares.memory_binds else "speed",
        summary=_summarise_shares(workloads, shares, step_us, "GPU" if data_parallel else "rank"),
        code=_lines_to_apply(facts, shares, data_parallel),
        notes=_share_notes(workloads, shares, data_parallel),
        unknown=unknown,
    )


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
        gain_us = shares.gain.gain_us
        new, old = _split_text(shares.suggested, shares), _split_text(shares.current, shares)
        sentences = [
            f"Split the batch as {new} instead of {old}, in {noun} order: {_speed_text(shares, names)}.",
            f"The step would be about {format_time(gain_us)} ({gain_us / step_us:.0%}) shorter.",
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
    steps = counted(shares.step_count, "steady step")
    return f"{keep}: the {times}, and over {steps} no other split gains more than the noise."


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
        digits = 3 if len(sizes) <= _MOST_LISTED else 2
        return f"{size:,}" if shares.sizes_known else f"{100 * size / sum(sizes):.{digits}g}%"

    if len(sizes) <= _MOST_LISTED:
        return " + ".join(map(text, sizes))
    return f"{text(sizes[0])} each" if len(set(sizes)) == 1 else f"{text(min(sizes))} to {text(max(sizes))} each"


def _about_cards(workloads: Sequence[Workload], shares: Shares, names: Sequence[str]) -> list[str]:
    capacities = [workload.capacity_bytes or 0 for workload in workloads]
    big, small = (capacities.index(extreme(capacities)) for extreme in (max, min))
    # Cards of one model report slightly different totals.
    if not capacities[small] or capacities[big] < (1 + NOTABLE_SHARE) * capacities[small]:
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


def _lines_to_apply(facts: Facts, shares: Shares, data_parallel: bool) -> str | None:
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
    return uneven_sampler_code(facts, shares.suggested, per_process if data_parallel else [])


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
            "The largest batch comes from a replay of the allocator, with activations growing in proportion.",
        ),
        (
            len(set(shares.suggested)) > 1,
            "With the weights the gradient is that of one large batch, except under BatchNorm, whose statistics stay "
            "per rank. For a loss that is a mean over tokens, weight by tokens instead.",
        ),
    )
    return tuple(note for applies, note in notes if applies)
