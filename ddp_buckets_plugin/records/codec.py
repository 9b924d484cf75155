"""A record to and from the value of a trace's ``ddp_buckets`` key.

The message travels as base64 because Kineto turns every backslash in metadata into a slash. The model and the message
have the same fields, with two exceptions. A parameter's tensor is spread over ``shape`` and ``dtype``. A list that may
be unknown has a message of its own, since protobuf cannot tell an empty list from a missing one.
"""

import base64
import json
import math
import re
from typing import Any

import msgspec
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.record import COMMIT_PATTERN, FirstBlocks, Record, RecordedWrapper
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.records import record_pb2

#: Changes only if older releases would misread a record. They skip fields that they do not know.
VERSION = 1

_Message = record_pb2.Record  # type: ignore[attr-defined]
_MAX_DIMENSIONS = 64
_MAX_ELEMENTS = 1 << 56
_MAX_POOLS = 4096
_ARGUMENT = re.compile(r"[a-z_]{1,40}=(True|False|-?\d{1,3})")
_DAMAGED = "the recorder's record is damaged"


def encode_record(record: Record) -> str:
    """Return the JSON text to store under ``RECORD_KEY``."""
    fields = json.loads(msgspec.json.encode(record))
    for parameter in _parameters_in(fields):
        parameter.update(parameter.pop("tensor"))
    for wrapper in fields["wrappers"]:
        if (buckets := wrapper.pop("buckets")) is not None:
            wrapper["layout"] = {"buckets": [{"parameters": bucket} for bucket in buckets]}
    for gpu in fields["gpus"]:
        if (processes := gpu.pop("processes")) is not None:
            gpu["process_list"] = {"processes": processes}
    message = json_format.ParseDict(fields, _Message())
    payload = base64.b64encode(message.SerializeToString(deterministic=True)).decode("ascii")
    return json.dumps({"v": VERSION, "pb": payload})


def decode_record(value: object) -> Record:
    """Read the parsed JSON value of ``RECORD_KEY``. Raises InputError if it is not a record that makes sense."""
    if not isinstance(value, dict) or type(value.get("v")) is not int:
        raise InputError("the recorder's record has no version")
    if value["v"] != VERSION:
        raise InputError(
            f"the recorder's record has version {value['v']} and this release reads version {VERSION}: "
            "upgrade ddp-buckets-plugin"
        )
    try:
        message = _Message.FromString(base64.b64decode(value.get("pb", ""), validate=True))
    except (DecodeError, TypeError, ValueError) as error:
        raise InputError(f"{_DAMAGED}: {error}") from error
    fields = json_format.MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    for parameter in _parameters_in(fields):
        parameter["tensor"] = {"shape": parameter["shape"], "dtype": parameter.get("dtype") or None}
    for wrapper in fields["wrappers"]:
        if "layout" in wrapper:
            wrapper["buckets"] = [bucket["parameters"] for bucket in wrapper["layout"]["buckets"]]
    for gpu in fields["gpus"]:
        gpu.update(gpu.get("process_list", {}))
    # Not strict, because protobuf's JSON writes 64-bit integers as strings.
    return _checked(msgspec.convert(fields, Record, strict=False))


def _parameters_in(fields: dict[str, Any]) -> list[dict[str, Any]]:
    return [*fields["trained"], *(parameter for wrapper in fields["wrappers"] for parameter in wrapper["parameters"])]


def _checked(record: Record) -> Record:
    """Refuse a record that contradicts itself. An impossible value that nothing else depends on becomes unknown."""
    if not record.torch_version:
        raise InputError(f"{_DAMAGED}: it has no torch version")
    tensors = [parameter.tensor for wrapper in record.wrappers for parameter in wrapper.parameters]
    tensors += [parameter.tensor for parameter in record.trained]
    if not all(map(_is_possible, tensors)):
        raise InputError(f"{_DAMAGED}: a parameter has an impossible shape")
    return replace(
        record,
        wrappers=tuple(map(_checked_wrapper, record.wrappers)),
        environment=dict(sorted(record.environment.items())),
        unprofiled_step_us=record.unprofiled_step_us if 0 < (record.unprofiled_step_us or 0) < math.inf else None,
        cpu_wait_pct=record.cpu_wait_pct if 0 <= (record.cpu_wait_pct or 0) <= 100 else None,
        commit=record.commit if COMMIT_PATTERN.fullmatch(record.commit or "") else None,
        first_blocks=record.first_blocks if record.first_blocks and _is_sound(record.first_blocks) else None,
        sample_shape=record.sample_shape if _is_possible(Tensor(record.sample_shape, None)) else (),
    )


def _is_possible(tensor: Tensor) -> bool:
    return len(tensor.shape) <= _MAX_DIMENSIONS and tensor.elements <= _MAX_ELEMENTS


def _is_sound(blocks: FirstBlocks) -> bool:
    lengths = {len(column) for column in (blocks.size_bytes, blocks.lives, blocks.pools, blocks.of_state)}
    return (
        len(lengths) == 1 and 0 < max(blocks.size_bytes, default=0) < _MAX_ELEMENTS and max(blocks.pools) < _MAX_POOLS
    )


def _checked_wrapper(wrapper: RecordedWrapper) -> RecordedWrapper:
    buckets = wrapper.buckets or ()
    for positions in (wrapper.ready_order, [position for bucket in buckets for position in bucket]):
        if len(set(positions)) < len(positions) or max(positions, default=-1) >= len(wrapper.parameters):
            raise InputError(f"{_DAMAGED}: it repeats a parameter, or names one that it lacks")
    if not all(buckets) or not 0 <= (wrapper.bucket_cap_mb or 0) < math.inf:
        raise InputError(f"{_DAMAGED}: it has an empty bucket or an impossible cap")
    # They end up in code that people paste, so nothing else may pass for one.
    return replace(wrapper, other_arguments=tuple(filter(_ARGUMENT.fullmatch, wrapper.other_arguments)))
