"""What a model's training state takes, from an allocator snapshot alone."""

import math
from collections import Counter

from msgspec import Struct

from ddp_buckets_plugin.model.crash import Activity, CrashedJob, Snapshot
from ddp_buckets_plugin.model.limits import SMALL_SHARE


class ModelState(Struct, frozen=True, kw_only=True):
    """Of the whole model, before any sharding, and whether or not all of it had been made yet."""

    parameter_bytes: int
    trained_bytes: int
    #: None if no optimizer had been made, or its kind is not known.
    optimizer_bytes: int | None
    #: A ``PlannedStrategy``, "fsdp" or "none".
    strategy: str
    bucket_views: bool = False
    ranks: int | None = None
    #: What a rank was found to hold of the parameters and of the trained ones, if that is less than all.
    shard_bytes: tuple[int, int] | None = None

    @property
    def is_sharded(self) -> bool:
        """Also where tensor parallelism splits what is trained."""
        is_split = self.shard_bytes is not None and self.shard_bytes[1] < self.trained_bytes
        return is_split or self.strategy in ("fsdp", "fsdp2")

    @property
    def bucket_bytes(self) -> int:
        return self._own_bytes[1] if self.strategy in ("ddp", "zero_redundancy") else 0

    def held_bytes(self) -> tuple[int, int, int, int | None]:
        """Return a rank's parameters, gradients, buckets and optimizer state."""
        parameter_bytes, trained_bytes = self._own_bytes
        owners = (self.ranks or 1) if self.strategy == "zero_redundancy" else 1
        optimizer_bytes = self.optimizer_bytes and self.optimizer_bytes * trained_bytes // (self.trained_bytes * owners)
        gradient_bytes = 0 if self.bucket_views and self.bucket_bytes else trained_bytes
        return parameter_bytes, gradient_bytes, self.bucket_bytes, optimizer_bytes

    @property
    def _own_bytes(self) -> tuple[int, int]:
        shards = (self.ranks or 1) if self.is_sharded else 1
        return self.shard_bytes or (self.parameter_bytes // shards, self.trained_bytes // shards)

    @property
    def total_bytes(self) -> int:
        return sum(filter(None, self.held_bytes()))


def state_of(snapshot: Snapshot) -> ModelState | None:
    return _recorded(snapshot.job) if snapshot.job else _by_stacks(snapshot)


def _recorded(job: CrashedJob) -> ModelState | None:
    if not job.parameters or job.held_bytes == 0 or job.strategy == "other":
        return None
    parameter_bytes = sum(one.tensor.size_bytes or 0 for one in job.parameters)
    is_whole = job.held_bytes == parameter_bytes and job.strategy not in ("fsdp", "fsdp2")
    trained_bytes = sum(one.tensor.size_bytes or 0 for one in job.parameters if one.trainable)
    return ModelState(
        parameter_bytes=parameter_bytes,
        trained_bytes=trained_bytes,
        optimizer_bytes=None if job.states_per_parameter is None else round(job.states_per_parameter * trained_bytes),
        strategy=job.strategy,
        bucket_views=job.bucket_views,
        ranks=job.world_size,
        shard_bytes=None if is_whole or job.held_bytes is None else (job.held_bytes, job.held_trained_bytes),
    )


def _by_stacks(snapshot: Snapshot) -> ModelState | None:
    """DDP's buckets are as large as what is trained. Without them, all of the model is taken to be."""
    sizes: Counter[Activity] = Counter()
    for held in snapshot.at_peak:
        sizes[held.activity] += held.size_bytes if held.lasting else 0
    trained_bytes = sizes["buckets"] or sizes["model"]
    if not trained_bytes:
        return None
    # An optimizer that failed had made only a part of its state. The whole is a multiple of the trained bytes,
    # apart from small tensors such as its step counts.
    optimizer_bytes = math.ceil(sizes["optimizer"] / trained_bytes - SMALL_SHARE) * trained_bytes
    is_whole = snapshot.failed_in != "optimizer"
    return ModelState(
        parameter_bytes=max(sizes["model"], trained_bytes),
        trained_bytes=trained_bytes,
        optimizer_bytes=(sizes["optimizer"] if is_whole else optimizer_bytes) or None,
        strategy="ddp" if sizes["buckets"] else "none",
    )
