"""A faster way through the text that Kineto itself lays out, for traces large enough to need one.

Decoding JSON takes most of a trace's time, and most events are of no use, or of use only for their times. Kineto
prints every span by one template::

    {  "ph": "X", "cat": ..., "name": ..., "pid": ..., "tid": ..., "ts": 1234567.890, "dur": 12.345, "args": {...}  }
    |--------------------------- head ----------------------------------|

A trace has a few hundred different heads. Each is decoded once and then known by its hash, and the two numbers are
cut from their places, all with numpy. So is the number that ties a call to its kernel. Of the rest only ``args`` is
decoded, where it is needed. An event that departs from the template goes to the decoder.
"""

import re
from functools import lru_cache
from itertools import count
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ddp_buckets_plugin.model.causes import LONG_US
from ddp_buckets_plugin.model.columns import distinct
from ddp_buckets_plugin.readers.traces import events as kineto
from ddp_buckets_plugin.readers.traces.events import Batch, Event, SkimmedSpans, decode_batch
from ddp_buckets_plugin.readers.traces.vocabulary import (
    CALL_ROLES,
    COPY_CATEGORIES,
    GRAPH_LAUNCH,
    LAUNCH_CATEGORIES,
    communication_library,
    is_launch,
    is_useless,
    kind_of,
    runtime_cause,
)

Array = NDArray[Any]

#: The line break in the lead proves that its brace lies outside any string.
_TEMPLATE = re.compile(
    rb'(?P<lead>\{\r?\n {4,16}"ph": ")X",[^{}]{1,200}?"ts": (?P<timestamp>\d{1,14}\.\d{3},\s{1,20}"dur": )'
    rb'\d+(?P<fraction>\.\d{3}\s{0,20},\s{1,20}"args": )\{[^{}]*(?P<ending>\}\s{1,20}\},\s{1,20})\{'
)
#: Heads are hashed in rows of these widths. Most are short, but those of kernels are not.
_WIDTHS = (128, 384, 768, 2560)
_HEAD_BYTES = _WIDTHS[-1]
_MAX_HEADS = 1 << 16
#: Text is searched in pieces, whose flags stay in the processor's cache.
_SEARCHED_BYTES = 1 << 18
#: Of a correlation, or of a duration's whole microseconds: up to 100 s. One 64-bit word holds them.
_WHOLE_DIGITS = 8
_PLACE_VALUES = np.array([10**power for power in reversed(range(_WHOLE_DIGITS))], np.float64)
_BYTE_SUM = np.uint64(0x0101010101010101)
_HEAD_MASK = b"\xff" * _HEAD_BYTES + bytes(_HEAD_BYTES)
_HASH_WEIGHTS = np.full(_HEAD_BYTES // 8, 0x9E3779B97F4A7C15, np.uint64).cumprod()
_SLOT_BITS = 14
_CORRELATION = b'"correlation": '
_decode_ids = msgspec.json.Decoder(list[kineto.KernelArgs]).decode


class Skimmer:
    @classmethod
    def for_text(cls, text: bytes) -> "Skimmer | None":
        template = _TEMPLATE.search(text)
        return cls(**template.groupdict()) if template else None

    def __init__(self, lead: bytes, timestamp: bytes, fraction: bytes, ending: bytes) -> None:
        self._lead, self._ending, self._args_ending = lead, ending, lead[1 : lead.index(b'"')] + b"}"
        self._timestamp, self._fraction = _Field(timestamp), _Field(fraction)
        self._heads = _Heads(lead)

    def take(self, text: bytes) -> tuple[Batch, int] | None:
        """Return the leading events of ``text`` and their length in bytes, or None to leave it to the decoder."""
        # A stretch of zeros from one event's `args` into another's would pass for a single event.
        if b"\0" in text or len(text) <= _HEAD_BYTES:
            return None
        data = np.frombuffer(text, np.uint8)
        braces = _braces(data[:-_HEAD_BYTES])
        is_lead = (data[1:].take(braces) == self._lead[1]) & (data[self._lead.index(b"p") :].take(braces) == ord("p"))
        bounds = braces[leads := is_lead.nonzero()[0]]
        if len(leads) < 2 or not _all_start_with(text, bounds, self._lead):
            return None
        # A stretch from one lead to the next is one event if its head is, and then only `args` opens a brace.
        phase, brace_counts = data[len(self._lead) :].take(bounds[:-1]), leads[1:] - leads[:-1]
        is_flow = ((phase == ord("s")) | (phase == ord("f"))) & (brace_counts == 1)
        # Work back from `args`: only the duration's whole microseconds vary in length.
        points = braces[leads[1:] - 1] - self._fraction.size
        spans = ((phase == ord("X")) & (brace_counts > 1) & (data.take(points, mode="clip") == ord("."))).nonzero()[0]
        points = points[spans]
        wholes_us, digit_counts = _numbers_before(text, points)
        head_ends = points - digit_counts - self._timestamp.size
        heads, uses = self._heads.look_up(text, bounds[spans] + len(self._lead), head_ends)

        wanted = ~is_flow
        wanted[spans] = (uses == kineto.DECODE) | ((uses == kineto.DROP) & (digit_counts >= len(str(LONG_US))))
        batch = decode_batch(_joined(text, bounds, wanted))
        if batch and len(chosen := (uses >= kineto.OPERATOR).nonzero()[0]):
            last_braces = bounds[spans[chosen] + 1] - len(self._ending)
            starts, parts = self._timestamp.read(text, head_ends[chosen]), self._fraction.read(text, points[chosen])
            if starts is None or parts is None or not _all_start_with(text, last_braces, self._ending):
                return None
            duration_ns = 1000 * wholes_us[chosen] + parts[1]
            times_us = starts[0] + starts[1] / 1000, duration_ns / 1000
            args = points[chosen] + self._fraction.size, last_braces + 1
            batch.skimmed = SkimmedSpans(self._heads.events, heads[chosen], uses[chosen], *times_us, text, *args)
            if not self._read_ids(batch.skimmed):
                return None
        return (batch, int(bounds[-1])) if batch else None

    def _read_ids(self, spans: SkimmedSpans) -> bool:
        """Fail where the ``args`` need mending. Kineto often gets those of kernels and copies wrong."""
        spans.ids, is_open = np.empty((2, len(spans.use)), np.int64), spans.use != kineto.OPERATOR
        # CUDA's calls end with their correlation, and nothing else of theirs is used.
        if len(calls := (is_open & (spans.use < kineto.COPY)).nonzero()[0]):
            ends = spans.args_end[calls] - len(self._args_ending)
            spans.ids[0][calls], digit_counts = _numbers_before(spans.text, ends)
            is_keyed = _all_start_with(spans.text, ends - digit_counts - len(_CORRELATION), _CORRELATION)
            is_open[calls] = not (
                is_keyed and digit_counts.all() and _all_start_with(spans.text, ends, self._args_ending)
            )
        if len(rows := is_open.nonzero()[0]):
            try:
                found = _decode_ids(b"[%b]" % b",".join(spans.args(rows)))
                spans.ids[0][rows] = [one.correlation for one in found]
                spans.ids[1][rows] = [one.device for one in found]
            except (*kineto.BAD_JSON, OverflowError, ValueError):
                return False
        return True


def _braces(data: Array) -> Array:
    """`nonzero` is slow on sparse flags, so they are packed into words, which give up their lowest bit in turns."""
    pieces = (data[at : at + _SEARCHED_BYTES] == ord("{") for at in range(0, len(data), _SEARCHED_BYTES))
    packed = np.concatenate([np.packbits(flags, bitorder="little") for flags in pieces])
    words = packed[: len(packed) // 4 * 4].view("<u4")
    at = (words != 0).nonzero()[0]
    words, found = words[at], [at[:0]]
    while len(at):
        rest = words & (words - 1)
        # The exponent of a power of two, as a float stores it.
        found.append(32 * at + (((words - rest).astype(np.float32).view(np.int32) >> 23) - 127))
        more = (rest != 0).nonzero()[0]
        at, words = at[more], rest[more]
    return np.sort(np.concatenate(found), kind="stable")


def _numbers_before(text: bytes, ends: Array) -> tuple[Array, Array]:
    """Read the digits among the last bytes before each end as a whole number, and count them."""
    digits = _windows(text, np.maximum(ends - _WHOLE_DIGITS, 0), _WHOLE_DIGITS) - np.uint8(ord("0"))
    is_digit = digits < 10
    counts = (is_digit.view(np.uint64)[:, 0] * _BYTE_SUM >> np.uint64(56)).view(np.int64)
    return (digits * is_digit).astype(np.float64) @ _PLACE_VALUES, counts


class _Field:
    """Text of a fixed form that holds one time: any whole microseconds, a point and three decimals."""

    def __init__(self, sample: bytes) -> None:
        self.size, self._point = len(sample), sample.index(b".")
        self._lowest = re.sub(rb"\d", b"0", sample)
        self._spread = bytes(9 * (byte == ord("0")) for byte in self._lowest)
        #: What each byte is worth in whole microseconds, which a double holds exactly.
        self._values = np.array([10 ** (self._point - 1 - at) * (at < self._point) for at in range(self.size)], float)

    def read(self, text: bytes, starts: Array) -> tuple[Array, Array] | None:
        """Return the microseconds and the nanoseconds, or None if any text has another form."""
        digits = _windows(text, starts, self.size)
        # numpy is slow to repeat a short row.
        lowest, spread = (np.frombuffer(row * len(starts), np.uint8) for row in (self._lowest, self._spread))
        digits -= lowest.reshape(digits.shape)
        if np.count_nonzero(digits.ravel() > spread):
            return None
        hundreds, tens, ones = digits[:, self._point + 1 : self._point + 4].T
        wholes_us = digits.astype(np.float64) @ self._values if self._point else np.zeros(len(starts))
        return wholes_us, 100.0 * hundreds + (10 * tens + ones)


class _Heads:
    """The heads met so far."""

    def __init__(self, lead: bytes) -> None:
        self._lead, self.events = lead, [Event()]
        #: These follow ``events``, whose first stands for any head that is not kept.
        self._hashes, self._uses = np.zeros(1, np.uint64), np.full(1, kineto.DECODE, np.uint8)
        self._positions = {0: 0}
        #: By a hash's first bits, its likely position. That spares nearly all uses of the dictionary.
        self._guesses = np.zeros(1 << _SLOT_BITS, np.intp)

    def look_up(self, text: bytes, starts: Array, ends: Array) -> tuple[Array, Array]:
        """Return the position in ``events`` and the use of each head, given without its lead."""
        sizes = ends - starts
        sizes[(sizes < 0) | (sizes > _HEAD_BYTES)] = 0
        hashes = _hashes(text, starts, sizes, _WIDTHS[0])
        longer = (sizes > _WIDTHS[0]).nonzero()[0]
        for width in _WIDTHS[1:]:
            fits = sizes[longer] <= width
            if len(rows := longer[fits]):
                hashes[rows], longer = _hashes(text, starts[rows], sizes[rows], width), longer[~fits]
        slots = (hashes >> np.uint64(64 - _SLOT_BITS)).view(np.int64)
        positions = self._guesses[slots]
        if len(missed := (self._hashes[positions] != hashes).nonzero()[0]):
            firsts, kind = distinct(hashes[missed])
            first_rows = dict(zip(hashes[missed[firsts]].tolist(), missed[firsts].tolist(), strict=True))
            new = sorted(row for key, row in first_rows.items() if key not in self._positions)
            if new and len(self.events) <= _MAX_HEADS:
                self._learn(hashes[new], [text[starts[row] : starts[row] + sizes[row]] for row in new])
            found = np.array([self._positions.get(key, 0) for key in first_rows])
            self._guesses[slots[missed]] = positions[missed] = found[kind]
        return positions, self._uses[positions]

    def _learn(self, hashes: Array, texts: list[bytes]) -> None:
        events = [_decode_head(self._lead + text) for text in texts]
        self._positions.update(zip(hashes.tolist(), count(len(self.events))))
        self._hashes = np.append(self._hashes, hashes)
        self._uses = np.append(self._uses, np.array([_use_of(one.cat, one.name) for one in events], np.uint8))
        self.events += events


def _hashes(text: bytes, starts: Array, sizes: Array, width: int) -> Array:
    words = _windows(text, starts, width).view(np.uint64)
    words &= _windows(_HEAD_MASK, _HEAD_BYTES - sizes, width).view(np.uint64)
    # A product forgets most of a word's high bytes, so they are folded into the low ones first.
    words ^= words >> np.uint64(32)
    return np.asarray(np.einsum("ij,j", words, _HASH_WEIGHTS[: width // 8]))


def _windows(text: bytes, starts: Array, size: int) -> Array:
    """Return a row of ``size`` bytes for each start."""
    everywhere: Array = np.ndarray(len(text) - size + 1, f"V{size}", text, strides=(1,))
    return np.asarray(everywhere[starts].view(np.uint8).reshape(-1, size))


def _all_start_with(text: bytes, starts: Array, prefix: bytes) -> bool:
    return _windows(text, starts, len(prefix)).tobytes() == prefix * len(starts)


def _decode_head(text: bytes) -> Event:
    batch = decode_batch(b"[%b0}]" % text) if text.endswith(b'"ts": ') else None
    return batch.events[0] if batch and len(batch.events) == 1 else Event()


@lru_cache(maxsize=4096)
def _use_of(category: str | None, name: str) -> int:
    is_call = category in LAUNCH_CATEGORIES
    cause = is_call and runtime_cause(name)
    fits = {
        kineto.OPERATOR: category == "cpu_op" and kind_of(name) not in CALL_ROLES,
        kineto.LAUNCH: is_call and is_launch(name) and not (GRAPH_LAUNCH in name or cause),
        kineto.RUNTIME_CALL: is_call and not is_launch(name) and cause,
        kineto.COPY: category in COPY_CATEGORIES,
        kineto.KERNEL: category == "kernel" and not communication_library(name),
        kineto.DROP: is_useless(category, name),
    }
    return next((use for use in fits if fits[use]), kineto.DECODE)


def _joined(text: bytes, bounds: Array, wanted: Array) -> bytes:
    """Return a JSON array of what precedes the first stretch, and of the wanted ones."""
    padded = np.concatenate(([True], wanted, [False]))
    edges = [0, *bounds[np.flatnonzero(padded[1:] != padded[:-1])].tolist()]
    pieces = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    # Each piece ends with a comma, so an empty event closes the list.
    return b"".join([b"[", *pieces, b"{}]"])
