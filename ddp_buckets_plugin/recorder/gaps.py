"""Failures of ours, which never reach training. Each becomes a message, or a sentence in the record."""

import contextlib
import itertools
import logging
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial

_logger = logging.getLogger("ddp_buckets_plugin.recorder")
_speaker = "DDP Buckets"


def speak_as_rank(rank: int) -> None:
    global _speaker
    _speaker = f"DDP Buckets (rank {rank})"


def tell(message: str) -> None:
    """Write to the process's own stderr. ``sys.stderr`` and logging are the script's, and may lead to its files."""
    with contextlib.suppress(OSError, ValueError):  # The script may have closed the stream.
        if stream := sys.__stderr__:
            os.write(stream.fileno(), f"{_speaker}: {message}\n".encode(stream.encoding, "replace"))


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


class Guard:
    """A context that hands an error of ours to ``on_error``, and lets those of the job's signal handlers pass."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        if not isinstance(error, Exception) or _is_from_signal_handler(error):
            return False
        self._on_error(error)
        return True


#: For what only adds to a rank's state, and is not worth a message.
SILENT = Guard(lambda _: None)


def _is_from_signal_handler(error: Exception) -> bool:
    """Python runs a handler inside whatever code is running, and passes it that code's frame as an argument."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        argument is caller
        for caller, called in itertools.pairwise(frames)
        for value in called.f_locals.values()
        for argument in (value if type(value) is tuple else (value,))
    )


class Gaps:
    """What the record lacks, and why."""

    def __init__(self) -> None:
        self._sentences: dict[str, str] = {}

    @property
    def sentences(self) -> tuple[str, ...]:
        return tuple(self._sentences.values())

    def add(self, sentence: str) -> None:
        self._sentences[sentence] = sentence

    def attempt(self, subject: str) -> Guard:
        """Return a context that swallows an error, and tells of the first one for each subject."""
        return Guard(partial(self._note_failure, subject))

    def _note_failure(self, subject: str, error: Exception) -> None:
        if subject not in self._sentences:
            self._sentences[subject] = f"Could not record {subject}: {describe_error(error)}"
            # Not `warnings.warn`, which a filter can turn into an exception.
            _logger.warning("DDP Buckets: %s", self._sentences[subject])
