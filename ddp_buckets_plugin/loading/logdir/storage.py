"""One way to list and read local and remote logdirs. Nothing here writes. fsspec loads only for a URL."""

import os
import re
import stat
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.loading.logdir.files import Logdir, StoredFile, natural_order, printable

#: From the names of a folder's files, those to list.
Choice = Callable[[str, Collection[str]], Collection[str]]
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


def list_files(location: str, choose: Choice = lambda _, names: names) -> tuple[list[StoredFile], list[str]]:
    """Return the chosen files below a folder, and why some of its folders are left out. Raises InputError."""
    if not is_remote(location):
        return list_local(location, choose)
    from ddp_buckets_plugin.loading.logdir.remote import list_remote

    by_folder: dict[str, dict[str, StoredFile]] = defaultdict(dict)
    for file in list_remote(location):
        folder, _, name = file.name.rpartition("/")
        if _SKIPPED.isdisjoint(folder.split("/")):
            by_folder[folder][name] = file
    return [files[name] for folder, files in by_folder.items() for name in choose(folder, files)], []


def open_file(file: StoredFile) -> AbstractContextManager[BinaryIO]:
    """Raises OSError or InputError."""
    if not is_remote(file.location):
        return open(file.location, "rb")  # noqa: PTH123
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


def list_local(root: str, choose: Choice) -> tuple[list[StoredFile], list[str]]:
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
            names, subfolders = _entries_once(location, seen)
        except OSError as error:
            if not prefix:
                raise InputError(_cannot_list(root, error)) from None
            if not isinstance(error, FileNotFoundError):
                errors.append(_cannot_list(location, error))
            continue
        for name in choose(prefix[:-1], names):
            files += _regular_file(prefix + printable(name), os.path.join(location, name))  # noqa: PTH118
        for entry in sorted(subfolders, key=lambda entry: natural_order(entry.name)):
            below = f"{prefix}{printable(entry.name)}/", entry.path
            (folders.append if entry.is_symlink() else folders.appendleft)(below)
    return files, errors


def _entries_once(folder: str, seen: set[tuple[int, int]]) -> tuple[list[str], list[os.DirEntry[str]]]:
    """Return the names of its files, and its folders."""
    identity = _identity(os.stat(folder))  # noqa: PTH116
    # Some network and FUSE file systems have no inode numbers.
    if identity in seen and identity[1]:
        return [], []
    seen.add(identity)
    names, subfolders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not _is_folder(entry):
                names.append(entry.name)
            elif entry.name not in _SKIPPED:
                subfolders.append(entry)
    return names, subfolders


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _regular_file(name: str, location: str) -> list[StoredFile]:
    """Nothing for a pipe or a device, on which a read could hang."""
    try:
        status = os.stat(location)  # noqa: PTH116
    except OSError:
        # A broken link stays in the list, so that a trace behind it is named as unreadable.
        return [StoredFile(name=name, location=location, size_bytes=0, version="")] if os.path.lexists(location) else []
    if not stat.S_ISREG(status.st_mode):
        return []
    # The change time also moves when a copy keeps the modification time, and when permissions are mended.
    version = f"{status.st_mtime_ns}:{status.st_ctime_ns}"
    return [
        StoredFile(name=name, location=location, size_bytes=status.st_size, version=version, modified_s=status.st_mtime)
    ]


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
