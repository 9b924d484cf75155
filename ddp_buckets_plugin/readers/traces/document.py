"""Stream a trace's JSON as batches of events, in bounded memory.

The pending text always starts between two events. It is cut at its last ``}, {"`` and decoded as an array. That
cut is a guess, but a wrong one leaves a quote or a bracket open and cannot decode, so the decoder checks it for
free. Only text that fails is walked event by event, and mended where it has to be.
"""

import re
from collections.abc import Iterator

from ddp_buckets_plugin.errors import OverLimitError
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.model.units import MIB, format_bytes
from ddp_buckets_plugin.readers.traces.events import BAD_JSON, BETWEEN_EVENTS, Batch, decode_batch, decode_members
from ddp_buckets_plugin.readers.traces.repair import mend
from ddp_buckets_plugin.readers.traces.skim import Skimmer
from ddp_buckets_plugin.readers.traces.source import Damage
from ddp_buckets_plugin.readers.traces.syntax import check_nesting, open_depth, scan_value

_EVENTS_START = re.compile(rb'"traceEvents"\s*:\s*\[')
_SEPARATOR = re.compile(rb"[\s,]*")
#: Where a damaged event may end: before the next one, or (group 1) at the end of the array.
_AFTER_EVENT = re.compile(rb'\}(?=\s*,\s*\{\s*"(?:ph|name|cat|args|ts|dur|pid|tid|id|bp|s)"\s*:|\s*,?\s*(\]))')
_AFTER_STRAY = re.compile(rb",\s*\{|\]")
_KEY = re.compile(rb'"(\w+)"\s*:\s*')
#: Bounds the work on text that is full of false ends.
_MAX_TRIES = 16
#: A failed write or copy leaves zeros. They may hide any number of events, as may noise that is longer than one.
_HOLE = bytes(64)
_LONGEST_LOST_EVENT_BYTES = 16 << 10
#: Up to here every byte is checked, so that any fault in a small trace is reported.
SKIM_AFTER_BYTES = 3 * MIB // 4
_SKIMMED_BLOCKS = 6


class JsonDocument:
    def __init__(self, blocks: Iterator[bytes], limits: Limits, damage: Damage) -> None:
        #: The JSON of the top-level keys other than the events, as far as they have been read.
        self.members: dict[str, bytes] = {}
        self.is_empty = False
        #: Whether the text starts as a JSON object or array does.
        self.is_json = False
        self.is_bare_array = False
        #: Turned off by a reader that needs every event in ``Batch.text``, where skimmed ones are not.
        self.may_skim = True
        self.read_bytes = 0
        self._blocks = blocks
        self._limits = limits
        self._damage = damage
        self._pending = b""
        self._array_closed = False
        self._decoded_bytes = 0
        self._skimmer: Skimmer | None = None
        self._has_skimmed = False

    def open(self) -> bool:
        """Read up to the first event. Return False if there is no array of events."""
        while not self._pending.strip():
            if not self._read_more():
                self.is_empty = self._damage.truncated = True
                return False
        self._pending = self._pending.lstrip()
        self.is_json = self._pending.startswith((b"{", b"["))
        if self._pending.startswith(b"["):
            self.is_bare_array, self._pending = True, self._pending[1:]
            return self._pending.lstrip()[:1] in b"{"
        if not self.is_json:
            return False
        while not self._read_header():
            if not self._read_more():
                self._damage.truncated = not scan_value(self._pending, 0)[0]
                if self._damage.truncated:
                    self._salvage_members(self._pending)
                return False
        return True

    def batches(self) -> Iterator[Batch]:
        """Yield all events, then read the keys that follow them."""
        while not self._array_closed:
            batch = self._take_skimmed() or self._take_guessed()
            yield batch or self._take_walked()
            has_taken = batch is not None
            del batch  # It would hold its text while the next is read.
            if not (self._array_closed or self._read_more() or has_taken):
                break
        self._damage.truncated = not (self._array_closed and self._read_footer())

    def _read_more(self) -> bool:
        """Add a block. Long pending text is doubled instead, so that scanning it again stays linear."""
        held_bytes = len(self._pending)
        if held_bytes > self._limits.event_bytes:
            limit = format_bytes(self._limits.event_bytes)
            raise OverLimitError(f"an event or top-level key is longer than the limit of {limit} (`--max-event-mib`)")
        wanted_bytes = max(1, min(held_bytes, self._limits.event_bytes + 1 - held_bytes))
        pieces = [self._pending]
        # Skimming has a high cost for each batch, and a low one for each byte.
        least_blocks = _SKIMMED_BLOCKS if self._has_skimmed else 1
        while (wanted_bytes > 0 or len(pieces) <= least_blocks) and (block := next(self._blocks, None)) is not None:
            pieces.append(block)
            wanted_bytes -= len(block)
            self.read_bytes += len(block)
        self._pending = b"".join(pieces)
        return len(self._pending) > held_bytes

    def _read_header(self) -> bool:
        for _, start in zip(range(_MAX_TRIES), _EVENTS_START.finditer(self._pending), strict=False):
            header = self._pending[: start.start()] + b'"":0}'
            # An inner object may have a key of the same name.
            if scan_value(header, 0)[0] or open_depth(mend(header)) <= 0:
                self._add_members(header)
                self._pending = self._pending[start.end() :]
                return True
        return False

    def _read_footer(self) -> bool:
        """Read what follows the events, and return whether the document ends properly."""
        while self._read_more():
            pass
        if self.is_bare_array:
            return True
        footer = b'{"":0' + self._pending.rstrip(b"\0\x1a \t\r\n")
        whole, end = scan_value(footer, 0)
        if not whole and not (footer.endswith(b"}") and end < len(footer) and scan_value(mend(footer), 0)[0]):
            self._salvage_members(footer)
            return False
        self._add_members(footer[:end] if whole else footer)
        return True

    def _add_members(self, text: bytes) -> None:
        try:
            text.decode()
            members = decode_members(text)
        except BAD_JSON:
            text = mend(text)
            try:
                members = decode_members(text)
                self._damage.repairs += 1
            except BAD_JSON:
                self._damage.losses += 1
                self._salvage_members(text)
                return
        check_nesting(text, 0, self._limits.nesting)
        self.members.update((key, bytes(value)) for key, value in members.items() if key)

    def _salvage_members(self, text: bytes) -> None:
        """Take each key whose value is sound, so that a broken one does not cost the rank."""
        position = 0
        while key := _KEY.search(text, position):
            whole, position = scan_value(text, key.end())
            if whole and position < len(text):
                self.members.setdefault(key[1].decode(), text[key.end() : position])

    def _take_skimmed(self) -> Batch | None:
        if self._decoded_bytes < SKIM_AFTER_BYTES or not self.may_skim:
            return None
        self._skimmer = self._skimmer or Skimmer.for_text(self._pending[:4096])
        taken = self._skimmer.take(self._pending) if self._skimmer else None
        self._has_skimmed = taken is not None
        if taken is None:
            return None
        self._pending = self._pending[taken[1] :]
        return taken[0]

    def _take_guessed(self) -> Batch | None:
        cut = _last_cut(self._pending)
        batch = decode_batch(b"".join((b"[", memoryview(self._pending)[: cut.start() + 1], b"]"))) if cut else None
        if cut and batch:
            # Measuring all text would double the time, and the decoder itself stops at a depth that could do harm.
            if not self._decoded_bytes:
                check_nesting(batch.text, 1, self._limits.nesting)
            self._decoded_bytes += cut.end()
            self._pending = self._pending[cut.end() :]
        return batch

    def _take_walked(self) -> Batch:
        """Take every event that has arrived whole."""
        text, position, taken = self._pending, 0, []
        while True:
            separator = _SEPARATOR.match(text, position)
            start = separator.end() if separator else position
            if text.startswith(b"]", start):
                self._damage.repairs += b"," in text[position:start] and not self.is_bare_array
                self._array_closed, position = True, start + 1
                break
            found = self._next_event(start)
            if found is None:
                break
            event, position = found
            if _HOLE in text[start:position] or (not event and position - start > _LONGEST_LOST_EVENT_BYTES):
                self._damage.holes += 1
            if event:
                check_nesting(event, 2, self._limits.nesting)
                taken.append(event)
        self._pending = text[position:]
        return decode_batch(b"[%b]" % b",".join(taken)) or Batch([], b"[]")

    def _next_event(self, start: int) -> tuple[bytes, int] | None:
        """Return the event at ``start`` as sound JSON (empty if it is lost) and its end; None if more must come."""
        text = self._pending
        whole, stop = scan_value(text, start)
        if whole and text.startswith(b"{", start):
            end = text.rindex(b"}", start, stop) + 1
            event = text[start:end]
            if not decode_batch(b"[%b]" % event):
                event = self._mended(event)
                self._damage.losses += not event
            return event, end
        if whole and _AFTER_STRAY.match(text, stop):
            self._damage.losses += 1
            return b"", stop
        if stop == len(text):
            return None
        for tries, after in enumerate(_AFTER_EVENT.finditer(text, max(start, stop - 1))):
            event = self._mended(text[start : after.end()]) if tries < _MAX_TRIES else b""
            if event or not after[1]:
                self._damage.losses += not event
                return event, after.end()
        return None

    def _mended(self, event: bytes) -> bytes:
        event = mend(event)
        if not decode_batch(b"[%b]" % event):
            return b""
        self._damage.repairs += 1
        return event


def _last_cut(text: bytes) -> re.Match[bytes] | None:
    position = len(text)
    for _ in range(_MAX_TRIES):
        position = text.rfind(b"}", 0, position)
        if position < 0:
            break
        if cut := BETWEEN_EVENTS.match(text, position):
            return cut
    return None
