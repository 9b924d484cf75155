"""The cache on disk, and the msgpack that it and the workers use. Whatever goes wrong with it counts as a miss."""

import contextlib
import hashlib
import io
import os
import re
import zlib
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ddp_buckets_plugin.atomic import replacing
from ddp_buckets_plugin.model.units import GIB

T = TypeVar("T")
MAX_CACHE_BYTES = 4 * GIB
_CHECKSUM_BYTES = 4
#: The folder may be one that the user also keeps other things in, so only these names are ever deleted.
_OUR_NAMES = re.compile(r"[0-9a-f]{40}\.entry|\.[0-9a-f]{40}\.entry\.[\d.]+\.part")


class Cache:
    """One file for each entry, which threads and processes may share. With no folder, nothing is kept."""

    def __init__(self, folder: Path | None, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._bytes_until_trim = 0

    def get(self, key: str, kind: type[T]) -> T | None:
        if self._folder is None:
            return None
        path = self._folder / f"{key}.entry"
        try:
            data = memoryview(path.read_bytes())
            payload = data[_CHECKSUM_BYTES:]
            if data[:_CHECKSUM_BYTES] != _checksum(key, payload):
                return None
            with contextlib.suppress(OSError):
                os.utime(path)
            return unpack(payload, kind)
        except (OSError, msgspec.DecodeError):
            return None

    def put(self, key: str, payload: bytes) -> bool:
        """Store a packed value, and return whether that worked."""
        if self._folder is None or len(payload) > self._max_bytes:
            return False
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            _write(self._folder, key, payload)
        except OSError:
            return False
        self._bytes_until_trim -= len(payload)
        if self._bytes_until_trim < 0:
            # Listing the folder after every write would make filling it quadratic.
            self._bytes_until_trim = self._max_bytes // 16
            with contextlib.suppress(OSError):
                _trim(self._folder, self._max_bytes - self._bytes_until_trim)
        return True


def _fingerprint_code() -> str:
    """Every command waits for this, and ``pathlib`` would take most of the time."""
    digest = hashlib.sha256()
    for folder, inner, names in os.walk(Path(__file__).parents[1]):
        inner[:] = sorted(set(inner) - {"__pycache__", "examples"})
        for name in sorted(name for name in names if name.endswith(".py")):
            with contextlib.suppress(OSError), io.FileIO(f"{folder}/{name}") as file:
                digest.update(file.readall())
    return digest.hexdigest()


def cache_key(*parts: object) -> str:
    return hashlib.sha256(ascii((CODE_FINGERPRINT, parts)).encode()).hexdigest()[:40]


def cache_folder() -> Path:
    if moved := os.environ.get("DDP_BUCKETS_CACHE"):
        return Path(moved).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("ddp-buckets", appauthor=False)


def _write(folder: Path, key: str, payload: bytes) -> None:
    """Its permissions follow the umask, so a team can share a cache."""
    with replacing(folder / f"{key}.entry") as partial, partial.open("xb") as stream:
        stream.write(_checksum(key, payload))
        stream.write(payload)


def _checksum(key: str, payload: bytes | memoryview) -> bytes:
    return zlib.crc32(payload, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES, "big")


def _trim(folder: Path, max_bytes: int) -> None:
    """Delete the entries that were used longest ago."""
    entries = []
    for path in folder.iterdir():
        if _OUR_NAMES.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
    total_bytes = 0
    for _, size_bytes, path in sorted(entries, reverse=True):
        total_bytes += size_bytes
        if total_bytes > max_bytes:
            path.unlink(missing_ok=True)


def pack(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_pack_numpy)


def unpack(data: bytes | memoryview, kind: type[T]) -> T:
    """Raises msgspec.DecodeError."""
    return msgspec.msgpack.decode(data, type=kind, dec_hook=_unpack_column)


def _pack_numpy(value: Any) -> object:
    if type(value).__name__ == "ndarray":
        return _spelling(value.dtype), value.shape, value.tobytes()
    if type(value).__module__ == "numpy":
        return value.item()
    raise NotImplementedError(f"cannot pack {type(value).__name__}")


@cache
def _spelling(dtype: Any) -> object:
    return dtype.str


def _unpack_column(_kind: type, packed: Any) -> object:
    import numpy as np

    dtype, shape, data = packed
    return np.ndarray(shape, dtype, data)


#: Part of every key, so that no change to the code can meet a result of the old code. It is taken at import
#: because an upgrade does not change what a running server computes.
CODE_FINGERPRINT = _fingerprint_code()
