"""Kineto's events as they are decoded. Each field costs time on every event, so these hold only what is used."""

import contextlib
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import islice
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct, field
from numpy.typing import NDArray

#: What a decoder raises on text that is not JSON of the expected form.
BAD_JSON = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

ABSENT = Raw(b"null")
#: It may also match inside an event, but text that is cut there does not decode.
BETWEEN_EVENTS = re.compile(rb'\}\s*,(?=\s*\{\s*["}])')


class Event(Struct, gc=False):
    cat: str | None = None
    name: str = ""
    tid: int | float | str | None = None
    ts: float | None = None
    dur: float | None = None
    #: A view that pins its whole block: copy what is to be kept.
    args: Raw = Raw(b"{}")


#: What ``skim.py`` does with an event, by its category and name. From ``OPERATOR`` on, it is read into columns.
DECODE, DROP, OPERATOR, LAUNCH, RUNTIME_CALL, COPY, KERNEL = range(7)


class SkimmedSpans(Struct):
    """Spans that were read as columns, without being decoded."""

    #: Names and threads. Later batches add to the same list.
    heads: list[Event]
    #: Into ``heads``.
    head: NDArray[np.intp]
    use: NDArray[np.uint8]
    start_us: NDArray[np.float64]
    duration_us: NDArray[np.float64]
    text: bytes
    args_start: NDArray[np.intp]
    args_end: NDArray[np.intp]
    #: The correlation and the device of each that is no operator.
    ids: NDArray[np.int64] | None = None

    def args(self, positions: NDArray[np.intp]) -> list[bytes]:
        text, starts, ends = self.text, self.args_start[positions].tolist(), self.args_end[positions].tolist()
        return [text[start:end] for start, end in zip(starts, ends, strict=True)]

    def args_contain(self, letter: bytes) -> NDArray[np.bool_]:
        """Say which operators' ``args`` hold a letter. It must be a rare one."""
        positions = [-1]
        while (position := self.text.find(letter, positions[-1] + 1)) >= 0:
            positions.append(position)
        found = np.array(positions)
        return np.asarray(found.searchsorted(self.args_start) < found.searchsorted(self.args_end))


class Batch(Struct):
    events: list[Event]
    #: The JSON array that they came from.
    text: bytes
    skimmed: SkimmedSpans | None = None

    def process_ids(self) -> list[bytes]:
        """Return the JSON of each event's ``pid``, which is needed too seldom to decode with the rest."""
        return [bytes(event.pid) for event in _decode_processes(self.text)]

    def process_id(self, position: int) -> bytes:
        """Return one of ``process_ids``, where possible without decoding the events after it."""
        if cut := next(islice(BETWEEN_EVENTS.finditer(self.text), position, None), None):
            with contextlib.suppress(*BAD_JSON, IndexError):
                return bytes(_decode_processes(self.text[: cut.start() + 1] + b"]")[position].pid)
        return self.process_ids()[position]

    def shift_exactly(self, by_us: int) -> None:
        """Subtract from each event's time as it was written, before a double rounds it."""
        for event, exact in zip(self.events, _decode_exact_times(self.text), strict=True):
            # A time of 0 stays the mark of a kernel without one.
            if event.ts and exact.ts and math.isfinite(event.ts):
                event.ts = float(exact.ts - by_us)


class _ExactTime(Struct, gc=False):
    ts: Decimal | None = None


class _Process(Struct, gc=False):
    pid: Raw = ABSENT


# One struct for each kind of event, because a key's type depends on the kind.
class LaunchArgs(Struct, gc=False):
    correlation: int = 0


class KernelArgs(Struct, gc=False):
    correlation: int = -1
    device: int = -1


class MemoryArgs(Struct, gc=False):
    size_bytes: int | None = field(default=None, name="Bytes")
    allocated_bytes: int | None = field(default=None, name="Total Allocated")
    reserved_bytes: int | None = field(default=None, name="Total Reserved")
    address: int | None = field(default=None, name="Addr")
    device_type: int | None = field(default=None, name="Device Type")
    device: int | None = field(default=None, name="Device Id")


class SequenceArgs(Struct, gc=False):
    number: int = field(default=-1, name="Sequence number")
    #: 0 on the operators of a forward pass.
    forward_thread: int = field(default=0, name="Fwd thread id")


class InputArgs(Struct, gc=False):
    dims: Raw = field(default=ABSENT, name="Input Dims")
    types: Raw = field(default=ABSENT, name="Input type")
    #: The spelling up to torch 1.8.
    old_dims: Raw = field(default=ABSENT, name="Input dims")
    sequence: Raw = field(default=ABSENT, name="Sequence number")


class CallArgs(Struct, gc=False, frozen=True):
    """What the events of a collective say about it. Any of them may say nothing."""

    collective: str | None = field(default=None, name="Collective name")
    elements: int | None = field(default=None, name="In msg nelems")
    output_elements: int | None = field(default=None, name="Out msg nelems")
    dtype: str | None = None
    group: str | int | None = field(default=None, name="Process Group Name")
    group_id: int | None = field(default=None, name="Process Group ID")
    group_size: int | None = field(default=None, name="Group size")
    sequence: int | None = field(default=None, name="Seq")
    source: int | None = field(default=None, name="Src Rank")
    destination: int | None = field(default=None, name="Dst Rank")
    values: tuple[str | int | float | None, ...] | None = field(default=None, name="Concrete Inputs")
    #: False on work that was still running when the profiler stopped.
    finished: bool | None = None


Args = TypeVar("Args", bound=Struct)


class ArgsDecoder(Generic[Args]):
    """Decodes the ``args`` of many events in one call. A value of the wrong type costs only itself."""

    def __init__(self, kind: type[Args]) -> None:
        self._kind = kind
        self._decode = msgspec.json.Decoder(list[kind], strict=False).decode  # type: ignore[valid-type]

    def __call__(self, texts: Sequence[Raw | bytes]) -> list[Args]:
        try:
            return self._decode(b"[%b]" % b",".join(texts))
        except BAD_JSON:
            return [decode_leniently(text, self._kind) for text in texts]


def decode_batch(array: bytes) -> Batch | None:
    try:
        return Batch(_decode_events(array), array)
    except BAD_JSON:
        return None


def decode_leniently(text: Raw | bytes, kind: type[Args]) -> Args:
    """Decode an object, if need be key by key, leaving the default wherever a value does not fit."""
    with contextlib.suppress(*BAD_JSON):
        return msgspec.json.decode(text, type=kind, strict=False)
    values: dict[str, Any] = {}
    with contextlib.suppress(*BAD_JSON):
        members = decode_members(text)
        for name, key in zip(kind.__struct_fields__, kind.__struct_encode_fields__, strict=True):
            with contextlib.suppress(*BAD_JSON, KeyError):
                alone = b'{"%b":%b}' % (key.encode(), members[key])
                values[name] = getattr(msgspec.json.decode(alone, type=kind, strict=False), name)
    return kind(**values)


# Not strict, so that numbers written as strings are read.
_decode_events = msgspec.json.Decoder(list[Event], strict=False).decode
decode_members = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_processes = msgspec.json.Decoder(list[_Process]).decode
_decode_exact_times = msgspec.json.Decoder(list[_ExactTime]).decode
