"""Writing a file so that it has its name only once it is whole."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden file beside ``path``, which replaces it if the block succeeds, and is removed otherwise."""
    partial = path.with_name(f".{path.name}.{threading.get_ident()}.{os.getpid()}.part")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path, pid: int) -> None:
    """Remove what a process was writing in ``folder`` when it was killed."""
    for partial in folder.glob(f".*.{pid}.part"):
        partial.unlink(missing_ok=True)
