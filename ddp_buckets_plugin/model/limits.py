"""How much input is read before a file is refused."""

from msgspec import Struct

from ddp_buckets_plugin.model.units import GIB, MIB


class Limits(Struct, frozen=True):
    #: JSON in one trace, after inflating.
    trace_bytes: int = 32 * GIB
    #: One event, or the keys before or after the events.
    event_bytes: int = 64 * MIB
    #: Arrays and objects inside each other.
    nesting: int = 64
    side_file_bytes: int = 16 * MIB
