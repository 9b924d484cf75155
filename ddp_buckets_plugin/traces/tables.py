"""Growing columns and dictionaries that hold a trace's events in a few bytes each."""

import struct
from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ddp_buckets_plugin.traces.vocabulary import EventKind, details_of, kind_of

#: Longer names, as Python code can give to a label, are not kept whole.
_MAX_NAME = 400

Key = TypeVar("Key", bound=Hashable)


class Columns:
    """Columns of numbers, each given by its ``struct`` code. A missing or unfit value is NaN, or -1."""

    def __init__(self, **codes: str) -> None:
        self._columns = {name: (code, bytearray()) for name, code in codes.items()}
        self.rows = 0

    def extend(self, *values: Sequence[Any] | NDArray[Any]) -> None:
        """Add rows, given column by column."""
        for (code, data), column in zip(self._columns.values(), values, strict=True):
            if isinstance(column, np.ndarray):
                data += column.astype(code, copy=False).tobytes()
                continue
            # Packing is several times faster than numpy or array at converting a list.
            layout = f"{len(column)}{code}"
            try:
                data += struct.pack(layout, *column)
            except struct.error:
                data += struct.pack(layout, *(_fitted(value, code) for value in column))
        self.rows += len(values[0])

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Return a column without copying it. The table cannot grow while that is held."""
        code, data = self._columns[name]
        return np.frombuffer(data, code)


def _fitted(value: float | None, code: str) -> float:
    if code == "d":
        return np.nan if value is None else value
    return -1 if value is None or abs(value) >= 1 << (8 * struct.calcsize(code) - 1) else value


class Numbering(dict[Key, int], Generic[Key]):
    """Gives each new key the next number."""

    def __missing__(self, key: Key) -> int:
        number = self[key] = len(self)
        return number


class Threads(dict[object, int]):
    """Numbers threads. Old traces write the same thread as a number on some events and as a string on others."""

    def __init__(self) -> None:
        self._by_text: Numbering[str] = Numbering()

    def __missing__(self, thread: object) -> int:
        number = self[thread] = self._by_text[str(thread)]
        return number


class Names(dict[str, int]):
    """Numbers names, and works out each one's role and wanted details once."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.roles: list[EventKind] = []
        self.details = bytearray()

    def __missing__(self, name: str) -> int:
        if len(name) > _MAX_NAME:
            return self[name[:_MAX_NAME]]
        number = self[name] = len(self.texts)
        self.texts.append(name)
        self.roles.append(kind_of(name))
        self.details.append(details_of(self.roles[-1]))
        return number
