"""Load a pickle of plain data. Nothing in it can import a name or call anything.

The standard loader can be told to refuse classes, but a few crafted bytes still make it reserve gigabytes, hash for
hours or overflow its stack. So the opcodes are screened first. Only those of numbers, strings, lists, tuples and
dictionaries reach it, and each tuple is turned into a list, which cannot be a key.
"""

import io
import pickle
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from ddp_buckets_plugin.errors import OverLimitError

_NAMING = frozenset(b"cib\x81\x82\x83\x84\x92\x93oRPQ")
_TUPLES = frozenset(b")t\x85\x86\x87")
#: By opcode, the bytes that give the length of a text.
_TEXTS = {ord(pickle.BINUNICODE): 4, ord(pickle.BINBYTES): 4, ord(pickle.BINUNICODE8): 8}
_FRAME, _STOP, _LONG_PUT = b"\x95.r"
_FRAME_BYTES = 9
#: A pickler spends several bytes on each container. One for each byte would take 60 times the file's size.
_BYTES_PER_CONTAINER = 5
_SPARE_CONTAINERS = 1 << 16
_CUT_SHORT = "is cut short or damaged"


class NotPlainError(Exception):
    """Its message completes "The pickle ..."."""


class _Loader(pickle.Unpickler):
    persistent_load = list

    def find_class(self, module: str, name: str) -> Any:
        raise NotPlainError("names a class or a function")


def load_plain(data: bytes, most_nesting: int) -> Any:
    """Tuples come back as lists. Raises NotPlainError or OverLimitError."""
    if pickle.MARK * (most_nesting + 1) in data:
        raise OverLimitError(f"it is nested more than {most_nesting} deep (`--max-nesting`)")
    _count_containers(data, data.count(pickle.EMPTY_DICT) + data.count(pickle.EMPTY_LIST))
    screened = io.BytesIO()
    screened.writelines(_screen(data))
    screened.seek(0)
    try:
        # It reads ahead only from a stream that can peek.
        return _Loader(io.BufferedReader(screened, 1 << 20), errors="replace").load()
    except TypeError:
        raise NotPlainError("has a dictionary that is damaged, or has keys that torch never writes") from None
    except (pickle.UnpicklingError, EOFError, ValueError, LookupError, AttributeError):
        raise NotPlainError(_CUT_SHORT) from None


def _count_containers(data: bytes, count: int) -> None:
    if count > len(data) // _BYTES_PER_CONTAINER + _SPARE_CONTAINERS:
        raise OverLimitError("it has far more containers for its size than any that torch writes")


def _screen(data: bytes) -> Iterator[bytes | memoryview]:
    """Yield the pickle in pieces, without its frames and with a call of ``persistent_load`` after each tuple."""
    skip_harmless, view = _harmless((len(data) >> 17).bit_length()).match, memoryview(data)
    start = at = tuples = 0
    while at < len(data):
        run = skip_harmless(data, at)
        if run and (at := run.end()) >= len(data):
            break
        if (code := data[at]) in _TUPLES:
            yield view[start : at + 1]
            yield pickle.BINPERSID
            start = at = at + 1
            _count_containers(data, tuples := tuples + 1)
        elif code == _STOP:
            yield view[start : at + 1]
            return
        elif code == _FRAME:
            yield view[start:at]
            start = at = at + _FRAME_BYTES
        elif width := _TEXTS.get(code):
            at += 1 + width + int.from_bytes(data[at + 1 : at + 1 + width], "little")
        elif not run:
            raise NotPlainError(_why_refused(code, len(data) - at))
    raise NotPlainError(_CUT_SHORT)


def _why_refused(code: int, bytes_left: int) -> str:
    if code in _NAMING:
        return "names a class or a function, which torch's snapshots and dumps never do. Nothing in it was run"
    if code != _LONG_PUT and bytes_left <= 0xFF + 2:
        return _CUT_SHORT
    return "is damaged, or holds kinds of data that torch never writes"


@cache
def _harmless(memo_bits: int) -> re.Pattern[bytes]:
    """Match a run of the opcodes that need no more care, the commonest first.

    The loader reserves room for every place in its memo up to the highest, so a place may have ``16 + memo_bits`` bits.
    """

    def sized(most: int, gap: bytes = b"") -> bytes:
        return b"(?:%b)" % b"|".join(rb"\x%02x%b.{%d}" % (size, gap, size) for size in range(most + 1))

    third, fourth = (min((1 << max(bits, 0)) - 1, 0xFF) for bits in (memo_bits, memo_bits - 8))
    opcodes = (
        rb"[hKq].",  # Reading the memo, a small number, and writing to the memo.
        rb"[\x94(\]e}uasN\x88\x89]",  # Containers and constants.
        rb"r..[\x00-\x%02x][\x00-\x%02x]" % (third, fourth),
        *(rb"[jJ]....", rb"M..", rb"G........", rb"\x80[\x02-\x05]"),
        # Longer numbers could be made to collide as keys.
        rb"\x8a" + sized(9),
        rb"\x8c" + sized(0xFF),
        rb"X" + sized(0x7F, rb"\x00\x00\x00"),
        rb"C" + sized(0xFF),
    )
    return re.compile(b"(?:%b){1,4000}" % b"|".join(opcodes), re.DOTALL)
