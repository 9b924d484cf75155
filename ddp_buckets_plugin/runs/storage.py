"""One way to list and read local and remote logdirs. Nothing here writes. fsspec loads only for a URL."""

import os
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from ddp_buckets_plugin.runs.files import StoredFile
from ddp_buckets_plugin.runs.local import list_local

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def is_remote(location: str) -> bool:
    return _URL.match(location) is not None


def absolute(logdir: str) -> str:
    """Spell a logdir in a way that does not depend on the working folder. Links keep their own names."""
    logdir = logdir.removeprefix("file://")
    if is_remote(logdir):
        return logdir.rstrip("/")
    # pathlib would resolve links, and raise on a folder named like ~nobody.
    return os.path.abspath(os.path.expanduser(logdir))  # noqa: PTH100, PTH111


def parent(location: str) -> str:
    return location.rpartition("/")[0] if is_remote(location) else str(Path(location).parent)


def list_files(location: str) -> tuple[list[StoredFile], list[str]]:
    """Return all files below a folder, and why some of its folders are left out. Raises InputError."""
    if not is_remote(location):
        return list_local(location)
    from ddp_buckets_plugin.runs.remote import list_remote

    return list_remote(location), []


def open_file(file: StoredFile) -> AbstractContextManager[BinaryIO]:
    """Raises OSError or InputError."""
    if not is_remote(file.location):
        return Path(file.location).open("rb")
    from ddp_buckets_plugin.runs.remote import open_remote

    return open_remote(file.location)


def read_start(file: StoredFile, size_bytes: int) -> bytes:
    """Return up to ``size_bytes`` from the start of a file. Raises OSError or InputError."""
    if not is_remote(file.location):
        with open_file(file) as stream:
            return stream.read(size_bytes)
    from ddp_buckets_plugin.runs.remote import remote_start

    # S3 refuses any range of an empty object.
    return remote_start(file.location, min(size_bytes, file.size_bytes)) if file.size_bytes else b""
