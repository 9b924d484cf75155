"""A record to and from the value of a trace's ``ddp_buckets`` key.

The message travels as base64 because Kineto turns every backslash in metadata into a slash.
"""

import base64
import json
import math
import re
from typing import Any

from google.protobuf.message import DecodeError, Message
from msgspec import Struct, structs

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.record import (
    COMMIT_PATTERN,
    AllocatorStats,
    Record,
    RecordedContext,
    RecordedGpu,
    RecordedParameter,
    RecordedProcess,
    RecordedWrapper,
    TrainedParameter,
)
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.records import record_pb2 as pb

#: Changes only if older releases would misread a record. They skip fields that they do not know.
VERSION = 1

_MAX_DIMENSIONS = 64
_ARGUMENT = re.compile(r"[a-z_]{1,40}=(True|False|-?\d{1,3})")
_MAX_ELEMENTS = 1 << 56


def encode_record(record: Record) -> str:
    """Return the JSON text to store under ``RECORD_KEY``."""
    message = pb.Record(
        **_scalars_of(record, pb.Record),
        wrappers=map(_encode_wrapper, record.wrappers),
        gpus=map(_encode_gpu, record.gpus),
        environment=record.environment,
        gaps=record.gaps,
        trained=map(_encode_trained, record.trained),
        learning_rates=record.learning_rates,
    )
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
        message = pb.Record.FromString(base64.b64decode(value.get("pb", ""), validate=True))
    except (DecodeError, TypeError, ValueError) as error:
        raise InputError(f"the recorder's record is damaged: {error}") from error
    if not message.torch_version:
        raise InputError("the recorder's record is damaged: it has no torch version")
    if not 0 < message.unprofiled_step_us < math.inf:
        message.ClearField("unprofiled_step_us")
    if not 0 <= message.cpu_wait_pct <= 100:
        message.ClearField("cpu_wait_pct")
    if not COMMIT_PATTERN.fullmatch(message.commit):
        message.ClearField("commit")
    return Record(
        **_scalars_in(message),
        wrappers=tuple(map(_decode_wrapper, message.wrappers)),
        gpus=tuple(map(_decode_gpu, message.gpus)),
        environment=dict(sorted(message.environment.items())),
        gaps=tuple(message.gaps),
        trained=tuple(map(_decode_trained, message.trained)),
        learning_rates=tuple(message.learning_rates),
    )


def _scalar_fields(message: Message | type[Message]) -> list[Any]:
    """The fields that have the same name and the same single value in the message and in the model."""
    fields: Any = message.DESCRIPTOR.fields
    return [field for field in fields if field.message_type is None and not field.is_repeated]


def _scalars_of(value: Struct, message_type: type[Message]) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in _scalar_fields(message_type)}


def _scalars_in(message: Message) -> dict[str, Any]:
    return {
        field.name: None if field.has_presence and not message.HasField(field.name) else getattr(message, field.name)
        for field in _scalar_fields(message)
    }


def _encode_wrapper(wrapper: RecordedWrapper) -> pb.Wrapper:
    buckets = wrapper.buckets
    return pb.Wrapper(
        **_scalars_of(wrapper, pb.Wrapper),
        parameters=map(_encode_parameter, wrapper.parameters),
        limits_bytes=wrapper.limits_bytes,
        ready_order=wrapper.ready_order,
        other_arguments=wrapper.other_arguments,
        layout=None if buckets is None else pb.Layout(buckets=[pb.Bucket(parameters=bucket) for bucket in buckets]),
    )


def _decode_wrapper(message: pb.Wrapper) -> RecordedWrapper:
    buckets = tuple(tuple(bucket.parameters) for bucket in message.layout.buckets)
    wrapper = RecordedWrapper(
        **_scalars_in(message),
        parameters=tuple(map(_decode_parameter, message.parameters)),
        limits_bytes=tuple(message.limits_bytes),
        ready_order=tuple(message.ready_order),
        # They end up in code that people paste, so nothing else may pass for one.
        other_arguments=tuple(filter(_ARGUMENT.fullmatch, message.other_arguments)),
        buckets=buckets if message.HasField("layout") else None,
    )
    for positions in (wrapper.ready_order, [position for bucket in buckets for position in bucket]):
        if len(set(positions)) < len(positions) or max(positions, default=-1) >= len(wrapper.parameters):
            raise InputError("the recorder's record is damaged: it repeats a parameter, or names one that it lacks")
    if not all(buckets) or not 0 <= (wrapper.bucket_cap_mb or 0) < math.inf:
        raise InputError("the recorder's record is damaged: it has an empty bucket or an impossible cap")
    return wrapper


def _encode_parameter(parameter: RecordedParameter) -> pb.Parameter:
    return pb.Parameter(
        name=parameter.name,
        shape=parameter.tensor.shape,
        dtype=parameter.tensor.dtype,
        trainable=parameter.trainable,
        in_reducer=parameter.in_reducer,
        sparse=parameter.sparse,
    )


def _decode_tensor(message: pb.Parameter | pb.TrainedParameter) -> Tensor:
    tensor = Tensor(tuple(message.shape), message.dtype or None)
    if len(tensor.shape) > _MAX_DIMENSIONS or tensor.elements > _MAX_ELEMENTS:
        raise InputError("the recorder's record is damaged: a parameter has an impossible shape")
    return tensor


def _encode_trained(parameter: TrainedParameter) -> pb.TrainedParameter:
    fields = structs.asdict(parameter)
    tensor = fields.pop("tensor")
    return pb.TrainedParameter(**fields, shape=tensor.shape, dtype=tensor.dtype)


def _decode_trained(message: pb.TrainedParameter) -> TrainedParameter:
    fields = _scalars_in(message)
    del fields["dtype"]
    return TrainedParameter(**fields, tensor=_decode_tensor(message))


def _decode_parameter(message: pb.Parameter) -> RecordedParameter:
    return RecordedParameter(
        name=message.name,
        tensor=_decode_tensor(message),
        trainable=message.trainable,
        in_reducer=message.in_reducer,
        sparse=message.sparse,
    )


def _encode_gpu(gpu: RecordedGpu) -> pb.Gpu:
    processes = [pb.Process(**_scalars_of(process, pb.Process)) for process in gpu.processes or ()]
    return pb.Gpu(
        **_scalars_of(gpu, pb.Gpu),
        context=_scalars_of(gpu.context, pb.Context) if gpu.context else None,
        allocator=_scalars_of(gpu.allocator, pb.AllocatorStats) if gpu.allocator else None,
        process_list=None if gpu.processes is None else pb.ProcessList(processes=processes),
    )


def _decode_gpu(message: pb.Gpu) -> RecordedGpu:
    processes = tuple(RecordedProcess(**_scalars_in(process)) for process in message.process_list.processes)
    return RecordedGpu(
        **_scalars_in(message),
        context=RecordedContext(**_scalars_in(message.context)) if message.HasField("context") else None,
        allocator=AllocatorStats(**_scalars_in(message.allocator)) if message.HasField("allocator") else None,
        processes=processes if message.HasField("process_list") else None,
    )
