"""Listing a logdir on a local or mounted file system."""

import os
import stat
from collections import deque
from pathlib import Path

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.runs.files import StoredFile, natural_order, printable

#: Folders that hold very many files, or copies of their neighbours.
_SKIPPED = frozenset({".git", ".ipynb_checkpoints", ".snapshot", ".venv", "__pycache__", "node_modules"})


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
    if not stat.S_ISDIR(status.st_mode):
        return _regular_file(printable(Path(root).name), root), []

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
