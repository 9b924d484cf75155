"""Logdirs, and the files of a run as a scan found them."""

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
    #: The name of its reader, once a scan has told it.
    kind: str = "trace"
    #: Since 1970. An object store knows only when a file was uploaded.
    modified_s: float | None = None


class RunFiles(Struct, frozen=True, kw_only=True):
    name: str
    #: The run's folder: an absolute path or a URL.
    location: str
    #: Files that look like traces. Only reading them tells for sure.
    traces: tuple[StoredFile, ...]
    side_files: tuple[StoredFile, ...] = ()
    histories: tuple[StoredFile, ...] = ()
    #: Traces that the profiler has not yet given their final name.
    unfinished: tuple[str, ...] = ()
    #: The folders below its own that belong to it: the name that each would have as a run, and its path in this one.
    parts: tuple[tuple[str, str], ...] = ()
    #: Whether it has only logs, of which most turn out to make no run.
    tentative: bool = False

    @property
    def all(self) -> tuple[StoredFile, ...]:
        return (*self.traces, *self.side_files)

    @property
    def revision(self) -> str:
        return hashlib.sha256(ascii(self).encode()).hexdigest()[:24]


class Logdir(Struct, frozen=True):
    #: An absolute path or a URL.
    location: str
    #: What ``--logdir_spec`` calls it.
    label: str | None = None

    def run_name(self, folder: str) -> str:
        """Name the run in ``folder``, a path below the logdir, as torch-tb-profiler and TensorBoard do."""
        if self.label:
            return printable(self.label) + (f"/{folder}" if folder else "")
        return folder or printable(re.split(r"[/\\]", self.location)[-1] or self.location)


def natural_order(name: str) -> list[tuple[str, int, str]]:
    """A sort key that puts rank2 before rank10."""
    return [(text, len(digits.lstrip("0")), digits.lstrip("0")) for text, digits in re.findall(r"(\D*)(\d*)", name)]


def first_names(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_LISTED]) + (", …" if len(names) > _NAMES_LISTED else "")


def printable(name: str) -> str:
    """Spell out the bytes of a file name that are not UTF-8, which no JSON or terminal could carry."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
