"""The tensors that an operator was given, from its recorded dimensions and types."""

import math
import re
from functools import lru_cache
from typing import Annotated

import msgspec

from ddp_buckets_plugin.errors import OverLimitError
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.readers.traces.events import BAD_JSON

#: Far more than any memory holds, and small enough that sums of bytes fit 64 bits.
MAX_ELEMENTS = 1 << 44
MAX_DIMENSIONS = 64
#: Kineto itself lists at most 30 tensors for an argument.
_MAX_TEXT_BYTES = 1 << 20
#: The ranks of a job repeat each other's shapes, so those of a usual length are parsed once in a process.
_REMEMBERED_TEXT_BYTES = 512

#: For each argument its tensors: one, several for a list, none for anything else.
Inputs = tuple[tuple[Tensor, ...], ...]
_Shapes = list[tuple[Annotated[int, msgspec.Meta(ge=0)], ...]]

# Operators name C++ types, which differ between compilers; collectives name torch's scalar types.
_DTYPES = {
    spelling: dtype
    for dtype, spellings in {
        "float32": "float",
        "float64": "double",
        "float16": "half",
        "bfloat16": "bfloat16",
        "bool": "bool",
        "uint8": "byte,unsigned char",
        "int8": "char,signed char",
        "int16": "short,short int",
        "int32": "int",
        "int64": "long,long int,long long,long long int,__int64",
        "uint16": "uint16,unsigned short,short unsigned int",
        "uint32": "uint32,unsigned int",
        "uint64": "uint64,unsigned long,long unsigned int",
        "complex32": "complexhalf,complex<half>",
        "complex64": "complexfloat,complex<float>",
        "complex128": "complexdouble,complex<double>",
    }.items()
    for spelling in spellings.split(",")
}


def dtype_of(spelling: object) -> str | None:
    """Return torch's name for an element type as a trace spells it."""
    return _dtype_named(spelling) if isinstance(spelling, str) and len(spelling) <= _REMEMBERED_TEXT_BYTES else None


@lru_cache(maxsize=256)
def _dtype_named(spelling: str) -> str | None:
    name = re.sub(r"c10::|torch::headeronly::|struct |class ", "", spelling).lower()
    return name if name.startswith("float8_") else _DTYPES.get(name)


def checked_elements(elements: int | None) -> int | None:
    if elements is not None and elements > MAX_ELEMENTS:
        raise OverLimitError(f"it names a tensor of more than {MAX_ELEMENTS:,} elements, which cannot be real")
    return None if elements is None or elements < 0 else elements


def parse_inputs(text: bytes) -> Inputs:
    """Take the JSON of dimensions and of types, joined by a zero byte."""
    if len(text) > _MAX_TEXT_BYTES:
        raise OverLimitError("the shapes of one of its operators take more than 1 MiB to write, which cannot be real")
    return (_parse if len(text) <= _REMEMBERED_TEXT_BYTES else _parse.__wrapped__)(text)


@lru_cache(maxsize=4096)
def _parse(text: bytes) -> Inputs:
    try:
        dims, types = map(msgspec.json.decode, text.split(b"\0", 1))
    except BAD_JSON:
        return ()
    if not isinstance(dims, list):
        return ()
    # Up to torch 1.8 the types are not recorded.
    types = types if isinstance(types, list) and len(types) == len(dims) else [None] * len(dims)
    return tuple(_tensors(shape, dtype_of(spelling)) for shape, spelling in zip(dims, types, strict=True))


def _tensors(dims: object, dtype: str | None) -> tuple[Tensor, ...]:
    # No dimensions and no element type is an undefined tensor or another kind of value, not a scalar tensor.
    if not isinstance(dims, list) or not (dims or dtype):
        return ()
    try:
        # Not strict, since a tool that rewrites the JSON may turn 3 into 3.0 or "3".
        shapes = msgspec.convert(dims if dims and isinstance(dims[0], list) else [dims], _Shapes, strict=False)
    except msgspec.ValidationError:
        return ()
    for shape in shapes:
        if len(shape) > MAX_DIMENSIONS:
            raise OverLimitError(f"it names a tensor of more than {MAX_DIMENSIONS} dimensions, which cannot be real")
        checked_elements(math.prod(size or 1 for size in shape))
    return tuple(Tensor(shape, dtype) for shape in shapes)
