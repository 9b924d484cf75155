"""What a saved ``nvidia-smi`` output says about one host."""

from msgspec import Struct


class CapturedProcess(Struct, frozen=True, kw_only=True):
    pid: int
    name: str | None = None
    size_bytes: int | None = None
    graphics_only: bool = False
    #: True for a CSV row without header or units, whose pid and size could be the other way round.
    order_assumed: bool = False


class CapturedGpu(Struct, frozen=True, kw_only=True):
    index: int | None = None
    uuid: str | None = None
    bus_id: str | None = None
    name: str | None = None
    total_bytes: int | None = None
    used_bytes: int | None = None
    #: None when the processes were hidden, as in a container.
    processes: tuple[CapturedProcess, ...] | None = None


#: The GPUs as the tool printed them once.
Sample = tuple[CapturedGpu, ...]


class Capture(Struct, frozen=True, kw_only=True):
    file: str
    #: What the file's name gives as the host. It may be any other label, such as "after-warmup".
    host: str | None
    samples: tuple[Sample, ...]
