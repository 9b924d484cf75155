"""A measurement of the link by nccl-tests or by our probe."""

from typing import Literal

from msgspec import Struct


class LinkSample(Struct, frozen=True):
    size_bytes: int
    time_us: float


class LinkTest(Struct, frozen=True, kw_only=True):
    file: str
    tool: Literal["nccl-tests", "probe"]
    operation: str | None
    world_size: int | None
    samples: tuple[LinkSample, ...]
    #: What the probe's buffers held.
    contents: str | None = None
