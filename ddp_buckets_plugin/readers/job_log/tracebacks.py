"""Python's tracebacks in a log, where other ranks may have written between their lines."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import msgspec

from ddp_buckets_plugin.model.crash import Speaker
from ddp_buckets_plugin.model.ending import Error
from ddp_buckets_plugin.readers.ending.errors import FRAME, describe_error, first_of_chain
from ddp_buckets_plugin.readers.ending.frames import Frame, Plain
from ddp_buckets_plugin.readers.job_log.lines import line_start, lines_from

OPENING = "Traceback (most recent call last)"
_MOST_BYTES = 1 << 16
_MOST_MESSAGE_LINES, _MOST_CHAINED = 60, 4
#: Other output can stand where the exception should, so its name must look like a class's, or like `zlib.error`.
_EXCEPTION = re.compile(
    r"((?:\w{1,40}\.){1,8}(?:_?[A-Z]\w{0,60}|\w{0,60}error|timeout)"
    r"|\w{0,60}(?:Error|Exception|Warning)|(?:[A-Z][a-z]{1,20}){2,6})(?:: ?(.*)|\s*)"
)
#: Under a rank's label no other process's output can stand there, so any name will do.
_LABELLED_EXCEPTION = re.compile(r"((?:[\w<>]{1,40}\.){0,8}[^\W\d]\w{0,60})(?:: (.*)|:?\s*)")
#: Exceptions whose message goes on in further lines.
_LONG_MESSAGE = re.compile(r"NCCL|Expected to|Caught \w+ in|CUDA error")
_CHAINED = re.compile(r"During handling of the above|The above exception was the direct")
_LOGGED = re.compile(r"\[?[EWI]\d* |(?:ERROR|WARNING|INFO):")
#: Where the traceback of an exception that nothing caught begins.
_ROOTS = ("<module>", "_run_module_as_main", "_wrap")
_HYDRA = "Set the environment variable HYDRA_FULL_ERROR"
#: What a process, a scheduler or our launcher prints on the way out.
_AFTERMATH = re.compile(
    r"\s|$|\[?[EWI]\d* |wandb|srun:|slurmstepd|DDP Buckets|Exception (?:ignored|raised)|frame #|.*Warning|.*NCCL "
    r"|terminate called|Aborted|Killed|.*exit (?:code|status)|Set the environment|" + re.escape(OPENING)
)
_LINES_AFTER = 40


class Traceback(NamedTuple):
    speaker: Speaker
    error: Error
    #: Whether it reaches back to the start of the program, and whether no ordinary output follows it.
    is_rooted: bool
    is_last: bool


def read_traceback(text: bytes, at: int) -> Traceback | None:
    """Read the one that opens at ``at``, with those that were raised while it was handled."""
    if text.endswith((b"Original ", b"traceback : "), 0, at):
        return None
    lines = lines_from(text, line_start(text, at), _MOST_BYTES)
    speaker, _ = next(lines)
    # The traceback of an `ExceptionGroup` has a bar in its margin.
    own = (line.removeprefix("  | ") for whose, line in lines if whose == speaker)
    last_line = _EXCEPTION if speaker.rank is None else _LABELLED_EXCEPTION
    chain: list[Plain] = []
    is_rooted, after = False, None
    while len(chain) < _MOST_CHAINED and (found := _exception(own, last_line)):
        frames, type_name, first_line = found
        message, after = _message(first_line, own)
        chain.insert(0, describe_error(type_name, message, frames[::-1]))
        is_rooted = frames[0][2] in _ROOTS or bool(after and after.startswith(_HYDRA))
        if not (after and _CHAINED.match(after)):
            break
    if not chain:
        return None
    is_last = after is None or all(map(_AFTERMATH.match, (after, *islice(own, _LINES_AFTER))))
    return Traceback(speaker, msgspec.convert(first_of_chain(chain), Error), is_rooted, is_last)


def _exception(lines: Iterator[str], last_line: re.Pattern[str]) -> tuple[list[Frame], str, str] | None:
    """Return the frames, the outermost first, the exception's type and the first line of its message."""
    frames: list[Frame] = []
    others = 0
    for line in lines:
        if frame := FRAME.search(line):
            frames.append((frame[1], int(frame[2]), frame[3]))
        elif frames and (exception := last_line.fullmatch(line)):
            return frames, exception[1], exception[2] or ""
        elif not line.startswith(" ") and (others := others + 1) > _MOST_MESSAGE_LINES:
            break
    return None


def _message(first_line: str, lines: Iterator[str]) -> tuple[str, str | None]:
    """Return it, and the next line that is not blank."""
    message, goes_on = [first_line], bool(_LONG_MESSAGE.search(first_line))
    for line in lines:
        goes_on &= bool(line.strip()) and len(message) < _MOST_MESSAGE_LINES and not _LOGGED.match(line)
        if goes_on and not line.startswith(OPENING):
            message.append(line)
        elif line.strip():
            return "\n".join(message), line
    return "\n".join(message), None
