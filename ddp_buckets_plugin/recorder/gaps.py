"""What could not be recorded. A failure of ours becomes a sentence in the record and never reaches training."""

import contextlib
import logging
import os
import sys

_logger = logging.getLogger("ddp_buckets_plugin.recorder")
#: A rank that a script spawns has no RANK in its environment.
_rank: str | None = None


def speak_as_rank(rank: int) -> None:
    global _rank
    _rank = str(rank)


def tell(message: str) -> None:
    """The launcher's own messages. They bypass logging, which belongs to the script."""
    rank = _rank or os.environ.get("RANK")
    with contextlib.suppress(AttributeError, OSError, ValueError):  # The script may have closed the stream.
        sys.stderr.write(f"DDP Buckets{f' (rank {rank})' if rank else ''}: {message}\n")


class Gaps:
    def __init__(self) -> None:
        self._sentences: dict[str, str] = {}

    @property
    def sentences(self) -> tuple[str, ...]:
        return tuple(self._sentences.values())

    def add(self, sentence: str) -> None:
        self._sentences[sentence] = sentence

    def attempt(self, subject: str) -> "_Attempt":
        """Return a context that swallows an error, and tells of the first one for each subject."""
        return _Attempt(self._sentences, subject)


class _Attempt:
    """A class and not a generator, which would cost each training step several times as much."""

    def __init__(self, sentences: dict[str, str], subject: str) -> None:
        self._sentences, self._subject = sentences, subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if self._subject not in self._sentences:
            self._sentences[self._subject] = f"Could not record {self._subject}: {type(error).__name__}: {error}"
            # Not `warnings.warn`, which a filter can turn into an exception.
            _logger.warning("DDP Buckets: %s", self._sentences[self._subject])
        return True
