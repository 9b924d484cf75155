"""A run's profiling windows, what the user says about it, and how much of a file is read before it is refused."""

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.numbers import LARGEST_SETTING
from ddp_buckets_plugin.model.units import GIB, MIB

#: 1 kbit/s: far below any real link, and high enough that no time or share overflows.
SLOWEST_LINK_GBIT = 1e-6


class Window(Struct, frozen=True, kw_only=True):
    #: Counted from 0, oldest first.
    index: int
    #: Its first step and its time. Unlike the index, that stays when other windows come or go, so links use it.
    name: str = ""
    first_step: int | None
    last_step: int | None
    rank_count: int
    #: Whether every rank has a whole trace in it.
    complete: bool


class WindowChoice(Struct, frozen=True):
    #: An index or a name. None for the latest complete window.
    window: int | str | None = None
    #: Only the windows with a trace in this folder of the run count.
    folder: str = ""


class Assumptions(Struct, frozen=True, kw_only=True):
    """What the user says about a run that its files do not."""

    bucket_cap_mb: float | None = None
    link_gbit: float | None = None

    def __post_init__(self) -> None:
        if self.bucket_cap_mb is not None and not 0 <= self.bucket_cap_mb <= LARGEST_SETTING:
            raise UsageError(f"bucket_cap_mb must be from 0 to {LARGEST_SETTING:,.0f}, not {self.bucket_cap_mb}")
        if self.link_gbit is not None and not SLOWEST_LINK_GBIT <= self.link_gbit <= LARGEST_SETTING:
            raise UsageError(f"link_gbit must be from 1 kbit/s to {LARGEST_SETTING:,.0f} Gbit/s, not {self.link_gbit}")


class Limits(Struct, frozen=True):
    #: JSON in one trace, after inflating.
    trace_bytes: int = 32 * GIB
    #: One event, or the keys before or after the events.
    event_bytes: int = 64 * MIB
    #: Arrays and objects inside each other.
    nesting: int = 64
    #: A capture or a link test.
    side_file_bytes: int = 16 * MIB
    snapshot_bytes: int = 2 * GIB
    #: None for the limit of a trace.
    log_bytes: int | None = None

    def with_side_files(self, size_bytes: int | None) -> "Limits":
        """A limit that the user gives bounds every file that is no trace."""
        if size_bytes is None:
            return self
        return replace(self, side_file_bytes=size_bytes, snapshot_bytes=size_bytes, log_bytes=size_bytes)
