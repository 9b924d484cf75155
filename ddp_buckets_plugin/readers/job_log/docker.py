"""Docker's ``json-file`` log, in which each line that the job printed is an object of its own."""

import codecs
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

import msgspec

_OPENING = b'{"log":'
#: Docker splits what a job prints at 16 KiB.
_LONGEST_LINE = 1 << 20


class _Line(msgspec.Struct, gc=False):
    log: str = ""


_DECODER = msgspec.json.Decoder(_Line)


def plain_blocks(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield what the job printed. Any other log stays as it is."""
    blocks = iter(blocks)
    first, rest = next(blocks, b""), b""
    if not first.removeprefix(codecs.BOM_UTF8).startswith(_OPENING):
        yield from chain([first], blocks)
        return
    for block in chain([first], blocks, [b"\n"]):
        whole, _, rest = (rest[:_LONGEST_LINE] + block).rpartition(b"\n")
        yield "".join(line.log for line in _decode(whole)).encode()


def _decode(text: bytes) -> list[_Line]:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return _DECODER.decode_lines(text)
    lines = []
    for line in text.split(b"\n"):
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            lines.append(_DECODER.decode(line))
    return lines
