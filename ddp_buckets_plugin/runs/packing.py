"""Traces and reports as msgpack, for the cache and for the way back from a worker. Only traces need numpy."""

from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def pack(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_pack_numpy)


def unpack(data: bytes | memoryview, kind: type[T]) -> T:
    """Raises msgspec.DecodeError."""
    return msgspec.msgpack.decode(data, type=kind, dec_hook=_unpack_column)


def _pack_numpy(value: object) -> object:
    import numpy as np

    if isinstance(value, np.ndarray):
        return value.dtype.str, np.ascontiguousarray(value).data
    if isinstance(value, np.generic):
        return value.item()
    raise NotImplementedError(f"cannot pack {type(value).__name__}")


def _unpack_column(_kind: type, packed: Any) -> object:
    import numpy as np

    dtype, data = packed
    return np.frombuffer(data, dtype)
