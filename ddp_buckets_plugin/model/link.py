"""A measurement of the link by nccl-tests or by our probe."""

from typing import Literal

from msgspec import Struct


class LinkSample(Struct, frozen=True):
    #: The whole message, as nccl-tests counts it.
    size_bytes: int
    time_us: float


class LinkTest(Struct, frozen=True, kw_only=True):
    file: str
    tool: Literal["nccl-tests", "probe"]
    #: As ``Collective.operation``, or ``send_recv``.
    operation: str | None
    world_size: int | None
    #: At least one; by rising size, each size once, and all figures above 0.
    samples: tuple[LinkSample, ...]
    #: What the probe's buffers held.
    contents: str | None = None
