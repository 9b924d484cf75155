"""A made-up record that sets every field. fixtures/records/version-1.json is its encoding by release 0.1.0."""

import json

from ddp_buckets_plugin.model.record import (
    AllocatorStats,
    Record,
    RecordedContext,
    RecordedGpu,
    RecordedParameter,
    RecordedProcess,
    RecordedWrapper,
)
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.units import GIB, MIB
from ddp_buckets_plugin.records.codec import encode_record

_PARAMETERS = (
    RecordedParameter(name="table.weight", tensor=Tensor((1000, 64), "float32"), sparse=True),
    RecordedParameter(name="frozen.weight", tensor=Tensor((8, 8), "bfloat16"), trainable=False, in_reducer=False),
    RecordedParameter(name="tête.weight", tensor=Tensor((512, 512), "float32")),
    RecordedParameter(name="scale", tensor=Tensor((), "float32")),
)

FULL_RECORD = Record(
    torch_version="2.13.0+cu130",
    host="node-a",
    pid=4242,
    wrappers=(
        RecordedWrapper(
            parameters=_PARAMETERS,
            bucket_cap_mb=2.5,
            limits_bytes=(5 * MIB // 2,),
            find_unused_parameters=True,
            skip_unused_buckets=True,
            static_graph=True,
            gradient_as_bucket_view=True,
            comm_hook="fp16_compress_hook",
            ready_order=(3, 2, 0),
            buckets=((0,), (3, 2)),
            buffer_bytes=4104,
        ),
        RecordedWrapper(parameters=_PARAMETERS[2:], limits_bytes=(MIB, 2 * MIB), has_cap_list=True, has_reducer=False),
    ),
    optimizer="AdamW",
    optimizer_bytes=0,
    batch_size=32,
    iteration=7,
    model_device=1,
    current_device=0,
    gpus=(
        RecordedGpu(
            ordinal=0,
            index=2,
            uuid="GPU-00000000-0000-0000-0000-000000000002",
            name="Made-up GPU",
            total_bytes=12 * GIB,
            used_bytes=4189 * MIB,
            has_context=True,
            context=RecordedContext(stage="startup", iteration=0, location="train.py:12", call="torch.load"),
            allocator=AllocatorStats(
                allocated_bytes=1, peak_allocated_bytes=2, reserved_bytes=3, peak_reserved_bytes=4, retries=5
            ),
            processes=(RecordedProcess(4242, 575 * MIB), RecordedProcess(4241, None)),
        ),
        RecordedGpu(ordinal=1, has_context=False, processes=()),
        RecordedGpu(index=0),
    ),
    environment={"CUDA_VISIBLE_DEVICES": "2,3", "LOCAL_RANK": "1"},
    gaps=("NVML gave no process list for GPU 0: Insufficient Permissions.",),
)


def header_with_gaps(*gaps):
    """For ``Rank(header=...)``."""
    return {"ddp_buckets": json.loads(encode_record(Record(torch_version="2.13.0", gaps=gaps)))}
