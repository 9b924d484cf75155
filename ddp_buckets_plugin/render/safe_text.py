"""JSON and terminal output that a trace's text cannot break or control."""

import io
import json
import os
import re
import sys
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from rich.console import Console

#: Control codes, line separators, overrides of the writing direction, and the lone surrogates of undecodable names.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPE_WIDTH = 120
#: What JSON leaves unescaped although a terminal acts on it: DEL, C1 codes, line separators, direction overrides.
_ACTIVE = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]|\xe2\x81[\xa6-\xa9]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def plain(text: str) -> str:
    """Spell out every character that would act rather than show."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def console() -> "Console":
    """Return a console on stdout that reads no markup or emoji codes in strings."""
    from rich.console import Console

    class PipeConsole(Console):
        def on_broken_pipe(self) -> None:
            # rich would exit with status 1, which here means a failed check.
            raise BrokenPipeError

    piped = not sys.stdout.isatty() and "COLUMNS" not in os.environ
    return PipeConsole(markup=False, emoji=False, highlight=False, width=_PIPE_WIDTH if piped else None)


def tolerate_narrow_encodings() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


def encode_json(value: object) -> bytes:
    try:
        body = msgspec.json.encode(value)
    except UnicodeEncodeError:
        # A file name that is not UTF-8 holds lone surrogates, which strict parsers refuse even when escaped.
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
        spelled = _SURROGATE.sub(lambda match: f"\\\\u{ord(match[0]):04x}", text)
        body = msgspec.json.encode(json.loads(spelled))
    return _ACTIVE.sub(lambda match: b"\\u%04x" % ord(match[0].decode()), body)
