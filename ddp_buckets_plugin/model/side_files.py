"""What the files beside the traces say: a host's GPUs as a tool listed them, and a measurement of the link."""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import force_setattr

#: A path to a Windows program may hold spaces. Any other command's program is its first word.
_PROGRAM = re.compile(
    r"(?:[A-Za-z]:\\.*?|\S*?)(?P<name>[\w.:+@-]+\.exe)(?:\s|$)|(?:[^\s=]*[/\\])?(?P<word>[\w.:+@-]+)(?:\s|$)"
)
#: ``nvidia-smi`` cuts a long command line from the left, so what remains may be a piece of an argument.
_CUT_PROGRAM = re.compile(r"\.\.\.[^\s=]*(?:/(?:s?bin|lib\w*)/[^\s=]+|\.exe)")


class CapturedProcess(Struct, frozen=True, kw_only=True):
    pid: int
    name: str | None = None
    size_bytes: int | None = None
    graphics_only: bool = False
    #: True for a CSV row without header or units, whose pid and size could be the other way round.
    order_assumed: bool = False

    def __post_init__(self) -> None:
        force_setattr(self, "name", self.name and program_name(self.name))


def program_name(command: str) -> str | None:
    """Return the program's base name. Its folders and arguments may hold secrets."""
    if command.startswith("...") and not _CUT_PROGRAM.fullmatch(command):
        return None
    found = _PROGRAM.match(command)
    return found and (found["name"] or found["word"]).lstrip(".")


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


class Capture(Struct, frozen=True, kw_only=True, tag=True):
    file: str
    #: What the file's name gives as the host. It may be any other label, such as "after-warmup".
    host: str | None
    samples: tuple[Sample, ...]
    #: Its first and last timestamp in seconds since 1970. They are in local time, and are read as if in UTC.
    span_s: tuple[float, float] | None = None
    #: What the tool left out, and how to get it.
    note: str | None = None


class LinkSample(Struct, frozen=True):
    #: The whole message, as nccl-tests counts it.
    size_bytes: int
    time_us: float


class LinkTest(Struct, frozen=True, kw_only=True, tag=True):
    file: str
    tool: Literal["nccl-tests", "probe"]
    #: As ``Collective.operation``, or ``send_recv``.
    operation: str | None
    world_size: int | None
    #: At least one; by rising size, each size once, and all figures above 0.
    samples: tuple[LinkSample, ...]
    #: Whether its ranks were on several hosts, where it says.
    spans_hosts: bool | None = None
