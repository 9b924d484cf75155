"""The files of a run, as a scan found them."""

import hashlib
import re
from collections.abc import Sequence

from msgspec import Struct

_NAMES_LISTED = 5


class StoredFile(Struct, frozen=True, kw_only=True):
    #: Path below the logdir or the run's folder, with forward slashes, safe to print.
    name: str
    #: An absolute path or a URL.
    location: str
    size_bytes: int
    #: Changes whenever the contents do.
    version: str


class RunFiles(Struct, frozen=True, kw_only=True):
    name: str
    #: The run's folder: an absolute path or a URL.
    location: str
    #: Files that look like traces. Only reading them tells for sure.
    traces: tuple[StoredFile, ...]
    captures: tuple[StoredFile, ...] = ()
    link_tests: tuple[StoredFile, ...] = ()
    #: Traces that the profiler has not yet given their final name.
    unfinished: tuple[str, ...] = ()

    @property
    def revision(self) -> str:
        return hashlib.sha256(ascii(self).encode()).hexdigest()[:24]


def natural_order(name: str) -> list[tuple[str, int, str]]:
    """A sort key that puts rank2 before rank10."""
    return [(text, len(digits.lstrip("0")), digits.lstrip("0")) for text, digits in re.findall(r"(\D*)(\d*)", name)]


def first_names(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_LISTED]) + (", …" if len(names) > _NAMES_LISTED else "")


def printable(name: str) -> str:
    """Spell out the bytes of a file name that are not UTF-8, which no JSON or terminal could carry."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
