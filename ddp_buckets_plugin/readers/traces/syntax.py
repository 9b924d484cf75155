"""Questions about JSON text that are answered without building its values."""

import re

import msgspec
import numpy as np
from msgspec import Raw

from ddp_buckets_plugin.errors import OverLimitError

_skip_value = msgspec.json.Decoder(Raw).decode
_FAULT_POSITION = re.compile(r"\(byte (\d+)\)")
#: Counting brackets settles the depth of a usual event or header sooner than measuring it.
_SHORT_BYTES = 1 << 16
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'{}[]"'))
_DEPTH_STEPS = bytes.maketrans(b"{[}]", b"\x01\x01\xff\xff")


def scan_value(text: bytes, start: int) -> tuple[bool, int]:
    """Return whether a whole value begins at ``start``, and where it ends or first goes wrong.

    msgspec tells a position only in its messages. The standard decoder returns one, but it builds the value,
    which for one hostile event can take gigabytes.
    """
    try:
        _skip_value(memoryview(text)[start:])
    except RecursionError:
        raise OverLimitError("its JSON is nested too deeply to read") from None
    except msgspec.DecodeError as error:
        fault = _FAULT_POSITION.search(str(error))
        if fault is None:
            return False, len(text)
        whole = "trailing characters" in str(error)
        return whole, start + max(int(fault[1]) - 1, 0)
    return True, len(text)


def brackets(text: bytes) -> bytes:
    """Return the brackets that lie outside strings."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(text.translate(None, _NOT_STRUCTURE), np.uint8)
    found = (marks != ord('"')).nonzero()[0]
    quotes_before = found - np.arange(len(found))
    return bytes(marks[found[quotes_before & 1 == 0]])


def open_depth(text: bytes) -> int:
    marks = brackets(text)
    return 2 * (marks.count(b"{") + marks.count(b"[")) - len(marks)


def check_nesting(text: bytes, depth: int, limit: int) -> None:
    """Refuse text that, itself ``depth`` levels down, goes deeper than ``limit``."""
    if len(text) < _SHORT_BYTES and depth + text.count(b"{") + text.count(b"[") <= limit:
        return
    steps = np.frombuffer(brackets(text).translate(_DEPTH_STEPS), np.int8)
    if depth + steps.cumsum(dtype=np.int32).max(initial=0) > limit:
        raise OverLimitError(f"its JSON is nested deeper than the limit of {limit} levels (`--max-nesting`)")
