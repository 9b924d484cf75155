"""A batch sampler that gives each rank its own batch size."""

import operator
from collections.abc import Iterator, Sequence, Sized

import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from ddp_buckets_plugin.whatif.split import loss_weights, split_batch


class UnevenSampler(Sampler[list[int]]):
    """Splits each global batch over the ranks as ``batch_sizes`` says, and gives the loss weight for it::

        sampler = UnevenSampler(dataset, batch_sizes=[43, 21])
        loader = DataLoader(dataset, batch_sampler=sampler)
        for epoch in range(epochs):
            sampler.set_epoch(epoch)
            for step, (inputs, targets) in enumerate(loader):
                loss = criterion(model(inputs), targets) * sampler.loss_weight(step)

    Each sample is used once per epoch, all ranks take the same number of steps, and no batch is empty.
    ``rank`` defaults to that of the default process group. ``seed`` must be the same on all ranks.
    ``drop_last`` leaves out the samples that do not fill a global batch.
    """

    def __init__(
        self,
        dataset: Sized,
        batch_sizes: Sequence[int],
        *,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        sizes = [operator.index(size) for size in batch_sizes]
        if not sizes or min(sizes) < 1:
            raise ValueError(f"batch_sizes needs a size of at least 1 for each rank, not {sizes}")
        self._rank = _own_rank(len(sizes)) if rank is None else rank
        if not 0 <= self._rank < len(sizes):
            raise ValueError(f"rank {rank} has no entry among the {len(sizes)} batch_sizes")
        self._sample_count = len(dataset)
        self._splits = _splits_of_epoch(self._sample_count, sizes, drop_last)
        self._shuffle, self._seed, self._epoch = shuffle, seed, 0

    def set_epoch(self, epoch: int) -> None:
        """Call it on every rank before each epoch, or all epochs have the same order."""
        self._epoch = epoch

    def loss_weight(self, step: int) -> float:
        """Return the factor for this rank's mean loss on the epoch's batch number ``step``, counted from 0.

        It takes the step because a DataLoader with workers draws batches ahead of the training loop.
        """
        if not 0 <= step < len(self):
            raise IndexError(f"step {step} is outside the epoch's {len(self)} steps; count from 0 in each epoch")
        return loss_weights(self._splits[step])[self._rank]

    def __len__(self) -> int:
        return len(self._splits)

    def __iter__(self) -> Iterator[list[int]]:
        generator = torch.Generator().manual_seed(self._seed + self._epoch)
        count = self._sample_count
        order = torch.randperm(count, generator=generator) if self._shuffle else torch.arange(count)
        step_start = 0
        for split in self._splits:
            start = step_start + sum(split[: self._rank])
            yield order[start : start + split[self._rank]].tolist()
            step_start += sum(split)


def _own_rank(size_count: int) -> int:
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError("UnevenSampler needs rank=, or a call of init_process_group before it")
    if dist.get_world_size() != size_count:
        raise ValueError(f"batch_sizes has {size_count} entries, but the job has {dist.get_world_size()} ranks")
    return dist.get_rank()


def _splits_of_epoch(sample_count: int, sizes: list[int], drop_last: bool) -> list[list[int]]:
    """Return each step's batch size by rank."""
    ranks, global_size = len(sizes), sum(sizes)
    full_steps, rest = divmod(sample_count, global_size)
    if drop_last or not rest:
        return [sizes] * full_steps
    if rest >= ranks:
        return [sizes] * full_steps + [split_batch(rest, sizes, sizes)]
    if not full_steps:
        raise ValueError(f"the dataset's {sample_count} samples cannot give each of {ranks} ranks a batch")
    # A rank without a batch would leave the others waiting in their all-reduce, so the last step borrows from the
    # one before. Where that has none to spare the two become one step, with one sample more on some ranks.
    last_two = global_size + rest
    if last_two >= 2 * ranks:
        ending = [split_batch(last_two - ranks, sizes, sizes), [1] * ranks]
    else:
        ending = [split_batch(last_two, sizes, [size + 1 for size in sizes])]
    return [sizes] * (full_steps - 1) + ending
