"""A faster way through the text that Kineto itself lays out, for traces large enough to need one.

Decoding JSON takes most of a trace's time, and most events are of no use, or of use only for their times. Kineto
prints every span by one template::

    {  "ph": "X", "cat": ..., "name": ..., "pid": ..., "tid": ..., "ts": 1234567.890, "dur": 12.345, "args": {...}  }
    |--------------------------- head ----------------------------------|

A trace has a few hundred different heads. Each is decoded once and then known by its hash, and the two numbers are
cut from their places, all with numpy. An event that departs from the template goes to the decoder.
"""

import re
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ddp_buckets_plugin.model.causes import LONG_US
from ddp_buckets_plugin.readers.traces.events import BAD_JSON, Batch, Event, SkimmedOperators, decode_batch
from ddp_buckets_plugin.readers.traces.vocabulary import CALL_ROLES, is_useless, kind_of

Array = NDArray[Any]

#: The line break in the lead proves that its brace lies outside any string.
_TEMPLATE = re.compile(
    rb'(?P<lead>\{\r?\n {4,16}"ph": ")X",[^{}]{1,200}?"ts": (?P<timestamp>\d{1,14}\.\d{3},\s{1,20}"dur": )'
    rb'\d+(?P<fraction>\.\d{3}\s{0,20},\s{1,20}"args": )\{[^{}]*(?P<ending>\}\s{1,20}\},\s{1,20})\{'
)
_ARGS_KEY = b'"args": '
_HEAD_BYTES = 192
_MAX_HEADS = 1 << 16
#: Whole microseconds of a duration: up to 100 s. One 64-bit word holds them.
_WHOLE_DIGITS = 8
_BYTE_SUM = np.uint64(0x0101010101010101)
#: Row n keeps the first n bytes of a head.
_HEAD_MASKS = (np.tri(_HEAD_BYTES + 1, _HEAD_BYTES, -1, np.uint8) * np.uint8(255)).view(np.uint64)
_HASH_WEIGHTS = np.array([pow(0x9E3779B97F4A7C15, n + 1, 1 << 64) for n in range(_HEAD_BYTES // 8)], np.uint64)
#: What to do with the events that have a given head.
_DECODE, _DROP, _OPERATOR = range(3)

_decode_numbers = msgspec.json.Decoder(list[float]).decode
#: Blanks what a short duration's window catches of its key, and makes a comma of the mark at its end.
_WITHOUT_KEY = bytes.maketrans(b',"dur:;', b"      ,")


class Skimmer:
    @classmethod
    def for_text(cls, text: bytes) -> "Skimmer | None":
        template = _TEMPLATE.search(text)
        return cls(**template.groupdict()) if template else None

    def __init__(self, lead: bytes, timestamp: bytes, fraction: bytes, ending: bytes) -> None:
        self._lead, self._timestamp, self._fraction, self._ending = lead, timestamp, fraction, ending
        self._heads = _Heads()

    def take(self, text: bytes) -> tuple[Batch, int] | None:
        """Return the leading events of ``text`` and their length in bytes, or None to leave it to the decoder."""
        # A stretch of zeros from one event's `args` into another's would pass for a single event.
        if b"\0" in text:
            return None
        data = np.frombuffer(text, np.uint8)
        braces = np.flatnonzero(data[:-_HEAD_BYTES] == ord("{"))
        if len(braces) < 2:
            return None
        leads = np.flatnonzero(_windows(text, braces, len(self._lead)).view(f"S{len(self._lead)}") == self._lead)
        if len(leads) < 2:
            return None
        # A stretch from one lead to the next is one event if it has no brace but its own and that of its `args`.
        bounds, brace_counts = braces[leads], leads[1:] - leads[:-1]
        phase = data.take(bounds[:-1] + len(self._lead))
        is_flow = ((phase == ord("s")) | (phase == ord("f"))) & (brace_counts == 1)
        spans = np.flatnonzero((phase == ord("X")) & (brace_counts == 2))
        args_starts = braces[leads[spans] + 1]
        head_ends = self._head_ends(text, args_starts)
        heads, uses = self._heads.look_up(text, bounds[spans], head_ends)

        wanted = ~is_flow
        is_long = args_starts - head_ends >= len(self._timestamp) + len(self._fraction) + len(str(LONG_US))
        wanted[spans] = (uses == _DECODE) | ((uses == _DROP) & is_long)
        batch = decode_batch(_joined(text, bounds, wanted))
        if batch and len(chosen := np.flatnonzero(uses == _OPERATOR)):
            places = (head_ends[chosen], args_starts[chosen], bounds[spans[chosen] + 1])
            batch.skimmed = self._operators(text, heads[chosen], *places)
            if batch.skimmed is None:
                return None
        return (batch, int(bounds[-1])) if batch else None

    def _head_ends(self, text: bytes, args_starts: Array) -> Array:
        """Work back from ``args``: only the duration's whole microseconds vary in length."""
        points = args_starts - len(self._fraction)
        is_digit = _windows(text, np.maximum(points - _WHOLE_DIGITS, 0), _WHOLE_DIGITS) - np.uint8(ord("0")) < 10
        digit_counts = is_digit.view(np.uint64)[:, 0] * _BYTE_SUM >> np.uint64(56)
        return np.asarray(points - digit_counts.astype(np.intp) - len(self._timestamp))

    def _operators(
        self, text: bytes, heads: Array, head_ends: Array, args_starts: Array, ends: Array
    ) -> SkimmedOperators | None:
        if _windows(text, args_starts - len(_ARGS_KEY), len(_ARGS_KEY)).tobytes() != _ARGS_KEY * len(ends):
            return None
        last_braces = ends - len(self._ending)
        if _windows(text, last_braces, len(self._ending)).tobytes() != self._ending * len(ends):
            return None
        # Each window ends with a comma, so that together they are a JSON list.
        starts = _windows(text, head_ends, self._timestamp.index(b",") + 1).tobytes()
        durations = _windows(text, args_starts - len(self._fraction) - _WHOLE_DIGITS, _WHOLE_DIGITS + len(b".000,"))
        durations[:, -1] = ord(";")
        try:
            start_us = _decode_numbers(b"[%b]" % starts[:-1])
            duration_us = _decode_numbers(b"[%b]" % durations.tobytes().translate(_WITHOUT_KEY)[:-1])
        except BAD_JSON:
            return None
        if not len(start_us) == len(duration_us) == len(heads):
            return None
        return SkimmedOperators(self._heads.events, heads, start_us, duration_us, text, args_starts, last_braces + 1)


class _Heads:
    """The heads met so far."""

    def __init__(self) -> None:
        self.events = [Event()]
        # Sorted, with each one's position in `events` and its use. The last entry stands for any that is not kept.
        self._hashes = np.array([np.iinfo(np.uint64).max], np.uint64)
        self._positions, self._uses = np.zeros(1, np.intp), np.full(1, _DECODE, np.uint8)

    def look_up(self, text: bytes, starts: Array, ends: Array) -> tuple[Array, Array]:
        """Return the position in ``events`` and the use of each head."""
        sizes = ends - starts
        sizes[(sizes < 0) | (sizes > _HEAD_BYTES)] = 0
        words = _windows(text, starts, _HEAD_BYTES).view(np.uint64)
        words &= _HEAD_MASKS.take(sizes, axis=0)
        # A product forgets most of a word's high bytes, so they are folded into the low ones first.
        words ^= words >> np.uint64(32)
        hashes = words @ _HASH_WEIGHTS
        places = self._hashes.searchsorted(hashes)
        new = np.flatnonzero(self._hashes[places] != hashes)
        if len(self.events) > _MAX_HEADS:
            places[new] = -1
        elif len(new):
            new_hashes, firsts = np.unique(hashes[new], return_index=True)
            self._learn(new_hashes, [text[starts[row] : starts[row] + sizes[row]] for row in new[firsts]])
            places = self._hashes.searchsorted(hashes)
        return self._positions[places], self._uses[places]

    def _learn(self, hashes: Array, texts: list[bytes]) -> None:
        events = [_decode_head(text) for text in texts]
        before = self._hashes.searchsorted(hashes)
        self._hashes = np.insert(self._hashes, before, hashes)
        self._positions = np.insert(self._positions, before, len(self.events) + np.arange(len(events)))
        self._uses = np.insert(self._uses, before, [_use_of(event) for event in events])
        self.events += events


def _windows(text: bytes, starts: Array, size: int) -> Array:
    """Return a row of ``size`` bytes for each start."""
    everywhere: Array = np.ndarray(len(text) - size + 1, f"V{size}", text, strides=(1,))
    return np.asarray(everywhere[starts].view(np.uint8).reshape(-1, size))


def _decode_head(text: bytes) -> Event:
    batch = decode_batch(b"[%b0}]" % text) if text.endswith(b'"ts": ') else None
    return batch.events[0] if batch else Event()


def _use_of(head: Event) -> int:
    if head.cat == "cpu_op" and kind_of(head.name) not in CALL_ROLES:
        return _OPERATOR
    return _DROP if is_useless(head.cat, head.name) else _DECODE


def _joined(text: bytes, bounds: Array, wanted: Array) -> bytes:
    """Return a JSON array of what precedes the first stretch, and of the wanted ones."""
    padded = np.concatenate(([True], wanted, [False]))
    edges = [0, *bounds[np.flatnonzero(padded[1:] != padded[:-1])].tolist()]
    pieces = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    # Each piece ends with a comma, so an empty event closes the list.
    return b"".join([b"[", *pieces, b"{}]"])
