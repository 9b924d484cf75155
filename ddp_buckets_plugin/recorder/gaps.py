"""What could not be recorded. A failure of ours becomes a sentence in the record and never reaches training."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_logger = logging.getLogger("ddp_buckets_plugin.recorder")


def tell(message: str) -> None:
    """The launcher's own messages. They bypass logging, which belongs to the script."""
    rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
    sys.stderr.write(f"DDP Buckets{rank}: {message}\n")


class Gaps:
    def __init__(self) -> None:
        self._sentences: dict[str, str] = {}

    @property
    def sentences(self) -> tuple[str, ...]:
        return tuple(self._sentences.values())

    def add(self, sentence: str) -> None:
        self._sentences[sentence] = sentence

    @contextmanager
    def attempt(self, subject: str) -> Iterator[None]:
        """Swallow an error, and tell of the first one for each subject."""
        try:
            yield
        except Exception as error:
            if subject not in self._sentences:
                self._sentences[subject] = f"Could not record {subject}: {type(error).__name__}: {error}"
                # Not `warnings.warn`, which a filter can turn into an exception.
                _logger.warning("DDP Buckets: %s", self._sentences[subject])
