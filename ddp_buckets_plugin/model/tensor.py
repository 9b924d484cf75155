"""A tensor's shape and element type, and the bytes that they imply."""

import math
from collections.abc import Iterable
from functools import cached_property

from msgspec import Struct

#: Keyed by torch's own names, without the ``torch.`` prefix.
ELEMENT_BYTES = {
    name: width
    for width, names in {
        1: "bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu",
        2: "float16 bfloat16 int16 uint16",
        4: "float32 int32 uint32 complex32",
        8: "float64 int64 uint64 complex64",
        16: "complex128",
    }.items()
    for name in names.split()
}


def size_in_bytes(elements: int | None, dtype: str | None) -> int | None:
    """Return the bytes of ``elements`` values, or None if their count or type is unknown."""
    width = ELEMENT_BYTES.get(dtype or "")
    return None if elements is None or width is None else elements * width


#: None where the trace has no shapes.
Shape = tuple[int, ...] | None


class Tensor(Struct, frozen=True, dict=True, cache_hash=True):
    shape: tuple[int, ...]
    dtype: str | None

    @cached_property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def is_index(self) -> bool:
        """Whether it can hold token ids."""
        return self.dtype in ("int32", "int64")

    @property
    def is_float(self) -> bool:
        """Whether it has one of the types between which mixed precision moves."""
        return self.dtype in ("float32", "bfloat16", "float16")

    @cached_property
    def size_bytes(self) -> int | None:
        return size_in_bytes(self.elements, self.dtype)


def total_if_known(sizes: Iterable[int | None]) -> int | None:
    total = 0
    for size in sizes:
        if size is None:
            return None
        total += size
    return total
