"""One way to list and read local and remote logdirs. Nothing here writes. fsspec loads only for a URL."""

import os
import re
import stat
from collections import deque
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.loading.logdir.files import Logdir, StoredFile, natural_order, printable

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
#: Folders that hold very many files, or copies of their neighbours.
_SKIPPED = frozenset({".git", ".ipynb_checkpoints", ".snapshot", ".venv", "__pycache__", "node_modules"})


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
    from ddp_buckets_plugin.loading.logdir.remote import list_remote

    return list_remote(location), []


def open_file(file: StoredFile) -> AbstractContextManager[BinaryIO]:
    """Raises OSError or InputError."""
    if not is_remote(file.location):
        return Path(file.location).open("rb")
    from ddp_buckets_plugin.loading.logdir.remote import open_remote

    return open_remote(file.location)


def read_start(file: StoredFile, size_bytes: int) -> bytes:
    """Return up to ``size_bytes`` from the start of a file. Raises OSError or InputError."""
    if not is_remote(file.location):
        with open_file(file) as stream:
            return stream.read(size_bytes)
    from ddp_buckets_plugin.loading.logdir.remote import remote_start

    # S3 refuses any range of an empty object.
    return remote_start(file.location, min(size_bytes, file.size_bytes)) if file.size_bytes else b""


def list_local(root: str) -> tuple[list[StoredFile], list[str]]:
    """Return the regular files below ``root``, and a sentence for each folder that could not be listed.

    Links are followed, but each folder is listed once: under its own path if it has one below ``root``.
    """
    try:
        status = Path(root).stat()
        # A link to a folder above the logdir is a loop too, and would bring in everything beside the logdir.
        seen = {_identity(parent.stat()) for parent in Path(root).resolve().parents}
    except (OSError, ValueError) as error:
        raise InputError(_cannot_list(root, error)) from None
    if stat.S_ISREG(status.st_mode):
        return _regular_file(printable(Path(root).name), root), []
    if not stat.S_ISDIR(status.st_mode):
        raise InputError(f"{printable(root)} is a pipe or a device, which cannot be read twice. Save it to a file.")

    files: list[StoredFile] = []
    errors = []
    folders = deque([("", root)])
    while folders:
        prefix, location = folders.popleft()
        try:
            entries = _entries_once(location, seen)
        except OSError as error:
            if not prefix:
                raise InputError(_cannot_list(root, error)) from None
            if not isinstance(error, FileNotFoundError):
                errors.append(_cannot_list(location, error))
            continue
        for entry in entries:
            name = prefix + printable(entry.name)
            if not _is_folder(entry):
                files += _regular_file(name, entry.path)
            elif entry.name not in _SKIPPED:
                (folders.append if entry.is_symlink() else folders.appendleft)((name + "/", entry.path))
    return files, errors


def _entries_once(folder: str, seen: set[tuple[int, int]]) -> list[os.DirEntry[str]]:
    identity = _identity(Path(folder).stat())
    # Some network and FUSE file systems have no inode numbers.
    if identity in seen and identity[1]:
        return []
    seen.add(identity)
    with os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: natural_order(entry.name))


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _regular_file(name: str, location: str) -> list[StoredFile]:
    """Nothing for a pipe or a device, on which a read could hang."""
    path = Path(location)
    try:
        status = path.stat()
    except OSError:
        # A broken link stays in the list, so that a trace behind it is named as unreadable.
        return [StoredFile(name=name, location=location, size_bytes=0, version="")] if os.path.lexists(path) else []
    if not stat.S_ISREG(status.st_mode):
        return []
    # The change time also moves when a copy keeps the modification time, and when permissions are mended.
    version = f"{status.st_mtime_ns}:{status.st_ctime_ns}"
    return [StoredFile(name=name, location=location, size_bytes=status.st_size, version=version)]


def _cannot_list(location: str, error: OSError | ValueError) -> str:
    return f"Cannot list {printable(location)}: {getattr(error, 'strerror', None) or error}."


def parse_logdir_spec(spec: str) -> list[Logdir]:
    """Read TensorBoard's ``name:path,name:path,path``."""
    logdirs = []
    for entry in filter(None, spec.split(",")):
        label, colon, path = entry.partition(":")
        is_path = is_remote(entry) or entry.startswith("/") or re.match(r"[A-Za-z]:\\", entry)
        logdirs.append(Logdir(absolute(path), label) if colon and not is_path else Logdir(absolute(entry)))
    return logdirs
