"""A batch split in sentences, and the lines that apply it."""

from collections.abc import Sequence

from ddp_buckets_plugin.analysis.planning.shares import Shares
from ddp_buckets_plugin.analysis.planning.workload import USABLE_SHARE, Worker
from ddp_buckets_plugin.model.units import counted, format_bytes, format_time

_MOST_LISTED = 8
#: Cards of one model report slightly different totals.
_BIGGER_CARD = 1.05


def summarise_shares(workers: Sequence[Worker], shares: Shares, step_us: float, noun: str) -> str:
    names = [f"{noun} {worker.number}" for worker in workers]
    if shares.suggested == shares.current:
        sentences = [_why_keep(shares, names, noun)]
    else:
        new, old = _split_text(shares.suggested, shares), _split_text(shares.current, shares)
        sentences = [
            f"Split the batch as {new} instead of {old}: {_speed_text(shares, names)}.",
            f"The step would be about {format_time(shares.gain_us)} ({shares.gain_us / step_us:.0%}) shorter.",
        ]
    if shares.memory_binds:
        full = max(range(len(workers)), key=lambda index: shares.by_speed[index] - shares.suggested[index])
        sentences.append(
            f"Memory is the limit: by speed {names[full]} would take {shares.by_speed[full]:,}, but its card fits "
            f"{workers[full].max_batch_size:,}."
        )
    else:
        sentences.extend(_about_cards(workers, shares, names))
    if len(set(shares.suggested)) > 1:
        sentences.append(f"Multiply each {noun}'s mean loss by its weight, so that every sample counts the same.")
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


def _about_cards(workers: Sequence[Worker], shares: Shares, names: Sequence[str]) -> list[str]:
    capacities = [worker.capacity_bytes or 0 for worker in workers]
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
    if workers[big].max_batch_size and workers[small].max_batch_size:
        sentences.append(
            f"For a larger global batch, it has room for {workers[big].max_batch_size:,} samples and the smaller card "
            f"for {workers[small].max_batch_size:,}."
        )
    return sentences


def lines_to_apply(shares: Shares, data_parallel: bool) -> str | None:
    if not shares.sizes_known or (len(set(shares.suggested)) == 1 and shares.suggested == shares.current):
        return None
    per_process = [
        f"# One process per GPU: torchrun --nproc-per-node {len(shares.suggested)} train.py",
        'local_rank = int(os.environ["LOCAL_RANK"])',
        "torch.cuda.set_device(local_rank)",
        'torch.distributed.init_process_group("nccl")',
        "model = DistributedDataParallel(model.cuda(), device_ids=[local_rank])",
    ]
    return "\n".join(
        [
            "from ddp_buckets_plugin.recorder import UnevenSampler",
            *(per_process if data_parallel else []),
            f"sampler = UnevenSampler(dataset, batch_sizes={shares.suggested})",
            "loader = DataLoader(dataset, batch_sampler=sampler)",
            "sampler.set_epoch(epoch)  # before each epoch",
            "for step, (inputs, targets) in enumerate(loader):",
            "    loss = criterion(model(inputs), targets) * sampler.loss_weight(step)",
        ]
    )


def share_notes(workers: Sequence[Worker], shares: Shares, data_parallel: bool) -> tuple[str, ...]:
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
            changes and any(worker.max_batch_size is None for worker in workers),
            "Memory was not checked on every card, so make sure that the larger batches fit.",
        ),
        (
            any(worker.max_batch_size for worker in workers),
            f"The largest batch fills {USABLE_SHARE:.0%} of its card, with activations growing in proportion.",
        ),
        (
            len(set(shares.suggested)) > 1,
            "With the weights the gradient is that of one large batch, except under BatchNorm, whose statistics stay "
            "per rank. For a loss that is a mean over tokens, weight by tokens instead.",
        ),
    )
    return tuple(note for applies, note in notes if applies)
