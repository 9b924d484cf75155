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
    #: A ``PlannedStrategy``, or "none".
    strategy: str
    bucket_views: bool = False
    ranks: int | None = None

    @property
    def bucket_bytes(self) -> int:
        return self.trained_bytes if self.strategy in ("ddp", "zero_redundancy") else 0

    def held_bytes(self) -> tuple[int, int, int, int | None]:
        """Return a rank's parameters, gradients, buckets and optimizer state."""
        ranks = self.ranks or 1
        of_model = ranks if self.strategy == "fsdp2" else 1
        of_state = ranks if self.strategy in ("fsdp2", "zero_redundancy") else 1
        gradient_bytes = 0 if self.bucket_views and self.bucket_bytes else self.trained_bytes // of_model
        optimizer_bytes = self.optimizer_bytes and self.optimizer_bytes // of_state
        return self.parameter_bytes // of_model, gradient_bytes, self.bucket_bytes, optimizer_bytes

    @property
    def total_bytes(self) -> int:
        return sum(filter(None, self.held_bytes()))


def state_of(snapshot: Snapshot) -> ModelState | None:
    return _recorded(snapshot.job) if snapshot.job else _by_stacks(snapshot)


def _recorded(job: CrashedJob) -> ModelState | None:
    if not job.parameters or job.strategy not in ("ddp", "zero_redundancy", "fsdp2", "none"):
        return None
    trained_bytes = sum(one.tensor.size_bytes or 0 for one in job.parameters if one.trainable)
    return ModelState(
        parameter_bytes=sum(one.tensor.size_bytes or 0 for one in job.parameters),
        trained_bytes=trained_bytes,
        optimizer_bytes=None if job.states_per_parameter is None else round(job.states_per_parameter * trained_bytes),
        strategy=job.strategy,
        bucket_views=job.bucket_views,
        ranks=job.world_size,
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
