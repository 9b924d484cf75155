"""A split of the global batch over unequal GPUs."""

from typing import Literal

from msgspec import Struct


class RankShare(Struct, frozen=True, kw_only=True):
    #: For ``nn.DataParallel``, the device.
    rank: int
    batch_size: int | None
    suggested_batch_size: int | None
    loss_weight: float | None
    device: str | None = None
    compute_ms: float | None = None
    predicted_compute_ms: float | None = None
    #: The largest batch that fits its card.
    max_batch_size: int | None = None
    limit: Literal["speed", "memory"] | None = None


class Balance(Struct, frozen=True, kw_only=True):
    schema: int = 1
    ranks: tuple[RankShare, ...]
    global_batch_size: int | None = None
    #: True when no other split gains more than the noise; None without advice.
    keep: bool | None = None
    #: The steady steps that the times come from.
    step_count: int = 0
    step_ms: float | None = None
    step_change_ms: float | None = None
    limit: Literal["speed", "memory"] | None = None
    #: The advice as a sentence, and the lines that apply it.
    summary: str = ""
    code: str | None = None
    notes: tuple[str, ...] = ()
    unknown: dict[str, str] = {}
