from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Parameter(_message.Message):
    __slots__ = ("name", "shape", "dtype", "trainable", "in_reducer", "sparse")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    TRAINABLE_FIELD_NUMBER: _ClassVar[int]
    IN_REDUCER_FIELD_NUMBER: _ClassVar[int]
    SPARSE_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    trainable: bool
    in_reducer: bool
    sparse: bool
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., trainable: bool = ..., in_reducer: bool = ..., sparse: bool = ...) -> None: ...

class Bucket(_message.Message):
    __slots__ = ("parameters",)
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    parameters: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, parameters: _Optional[_Iterable[int]] = ...) -> None: ...

class Layout(_message.Message):
    __slots__ = ("buckets",)
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    buckets: _containers.RepeatedCompositeFieldContainer[Bucket]
    def __init__(self, buckets: _Optional[_Iterable[_Union[Bucket, _Mapping]]] = ...) -> None: ...

class Wrapper(_message.Message):
    __slots__ = ("parameters", "bucket_cap_mb", "limits_bytes", "has_cap_list", "find_unused_parameters", "skip_unused_buckets", "static_graph", "gradient_as_bucket_view", "comm_hook", "has_reducer", "ready_order", "layout", "buffer_bytes", "other_arguments", "framework")
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    BUCKET_CAP_MB_FIELD_NUMBER: _ClassVar[int]
    LIMITS_BYTES_FIELD_NUMBER: _ClassVar[int]
    HAS_CAP_LIST_FIELD_NUMBER: _ClassVar[int]
    FIND_UNUSED_PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    SKIP_UNUSED_BUCKETS_FIELD_NUMBER: _ClassVar[int]
    STATIC_GRAPH_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_AS_BUCKET_VIEW_FIELD_NUMBER: _ClassVar[int]
    COMM_HOOK_FIELD_NUMBER: _ClassVar[int]
    HAS_REDUCER_FIELD_NUMBER: _ClassVar[int]
    READY_ORDER_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    BUFFER_BYTES_FIELD_NUMBER: _ClassVar[int]
    OTHER_ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    FRAMEWORK_FIELD_NUMBER: _ClassVar[int]
    parameters: _containers.RepeatedCompositeFieldContainer[Parameter]
    bucket_cap_mb: float
    limits_bytes: _containers.RepeatedScalarFieldContainer[int]
    has_cap_list: bool
    find_unused_parameters: bool
    skip_unused_buckets: bool
    static_graph: bool
    gradient_as_bucket_view: bool
    comm_hook: str
    has_reducer: bool
    ready_order: _containers.RepeatedScalarFieldContainer[int]
    layout: Layout
    buffer_bytes: int
    other_arguments: _containers.RepeatedScalarFieldContainer[str]
    framework: str
    def __init__(self, parameters: _Optional[_Iterable[_Union[Parameter, _Mapping]]] = ..., bucket_cap_mb: _Optional[float] = ..., limits_bytes: _Optional[_Iterable[int]] = ..., has_cap_list: bool = ..., find_unused_parameters: bool = ..., skip_unused_buckets: bool = ..., static_graph: bool = ..., gradient_as_bucket_view: bool = ..., comm_hook: _Optional[str] = ..., has_reducer: bool = ..., ready_order: _Optional[_Iterable[int]] = ..., layout: _Optional[_Union[Layout, _Mapping]] = ..., buffer_bytes: _Optional[int] = ..., other_arguments: _Optional[_Iterable[str]] = ..., framework: _Optional[str] = ...) -> None: ...

class AllocatorStats(_message.Message):
    __slots__ = ("allocated_bytes", "peak_allocated_bytes", "reserved_bytes", "peak_reserved_bytes", "retries")
    ALLOCATED_BYTES_FIELD_NUMBER: _ClassVar[int]
    PEAK_ALLOCATED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    PEAK_RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RETRIES_FIELD_NUMBER: _ClassVar[int]
    allocated_bytes: int
    peak_allocated_bytes: int
    reserved_bytes: int
    peak_reserved_bytes: int
    retries: int
    def __init__(self, allocated_bytes: _Optional[int] = ..., peak_allocated_bytes: _Optional[int] = ..., reserved_bytes: _Optional[int] = ..., peak_reserved_bytes: _Optional[int] = ..., retries: _Optional[int] = ...) -> None: ...

class Process(_message.Message):
    __slots__ = ("pid", "size_bytes")
    PID_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    pid: int
    size_bytes: int
    def __init__(self, pid: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class ProcessList(_message.Message):
    __slots__ = ("processes",)
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    processes: _containers.RepeatedCompositeFieldContainer[Process]
    def __init__(self, processes: _Optional[_Iterable[_Union[Process, _Mapping]]] = ...) -> None: ...

class Context(_message.Message):
    __slots__ = ("stage", "iteration", "location", "call")
    STAGE_FIELD_NUMBER: _ClassVar[int]
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    stage: str
    iteration: int
    location: str
    call: str
    def __init__(self, stage: _Optional[str] = ..., iteration: _Optional[int] = ..., location: _Optional[str] = ..., call: _Optional[str] = ...) -> None: ...

class Gpu(_message.Message):
    __slots__ = ("ordinal", "index", "uuid", "name", "total_bytes", "used_bytes", "has_context", "context", "allocator", "process_list")
    ORDINAL_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    HAS_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    ALLOCATOR_FIELD_NUMBER: _ClassVar[int]
    PROCESS_LIST_FIELD_NUMBER: _ClassVar[int]
    ordinal: int
    index: int
    uuid: str
    name: str
    total_bytes: int
    used_bytes: int
    has_context: bool
    context: Context
    allocator: AllocatorStats
    process_list: ProcessList
    def __init__(self, ordinal: _Optional[int] = ..., index: _Optional[int] = ..., uuid: _Optional[str] = ..., name: _Optional[str] = ..., total_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., has_context: bool = ..., context: _Optional[_Union[Context, _Mapping]] = ..., allocator: _Optional[_Union[AllocatorStats, _Mapping]] = ..., process_list: _Optional[_Union[ProcessList, _Mapping]] = ...) -> None: ...

class TrainedParameter(_message.Message):
    __slots__ = ("name", "shape", "dtype", "place", "replica_group", "fingerprint")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    REPLICA_GROUP_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    place: str
    replica_group: int
    fingerprint: int
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ..., place: _Optional[str] = ..., replica_group: _Optional[int] = ..., fingerprint: _Optional[int] = ...) -> None: ...

class Record(_message.Message):
    __slots__ = ("torch_version", "host", "pid", "wrappers", "optimizer", "optimizer_bytes", "batch_size", "iteration", "model_device", "current_device", "gpus", "environment", "gaps", "trained", "optimizer_steps", "learning_rates", "unprofiled_step_us", "unprofiled_steps", "commit", "cpu_wait_pct")
    class EnvironmentEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TORCH_VERSION_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    WRAPPERS_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_BYTES_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    MODEL_DEVICE_FIELD_NUMBER: _ClassVar[int]
    CURRENT_DEVICE_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_FIELD_NUMBER: _ClassVar[int]
    GAPS_FIELD_NUMBER: _ClassVar[int]
    TRAINED_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_STEPS_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATES_FIELD_NUMBER: _ClassVar[int]
    UNPROFILED_STEP_US_FIELD_NUMBER: _ClassVar[int]
    UNPROFILED_STEPS_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    CPU_WAIT_PCT_FIELD_NUMBER: _ClassVar[int]
    torch_version: str
    host: str
    pid: int
    wrappers: _containers.RepeatedCompositeFieldContainer[Wrapper]
    optimizer: str
    optimizer_bytes: int
    batch_size: int
    iteration: int
    model_device: int
    current_device: int
    gpus: _containers.RepeatedCompositeFieldContainer[Gpu]
    environment: _containers.ScalarMap[str, str]
    gaps: _containers.RepeatedScalarFieldContainer[str]
    trained: _containers.RepeatedCompositeFieldContainer[TrainedParameter]
    optimizer_steps: int
    learning_rates: _containers.RepeatedScalarFieldContainer[float]
    unprofiled_step_us: float
    unprofiled_steps: int
    commit: str
    cpu_wait_pct: float
    def __init__(self, torch_version: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., wrappers: _Optional[_Iterable[_Union[Wrapper, _Mapping]]] = ..., optimizer: _Optional[str] = ..., optimizer_bytes: _Optional[int] = ..., batch_size: _Optional[int] = ..., iteration: _Optional[int] = ..., model_device: _Optional[int] = ..., current_device: _Optional[int] = ..., gpus: _Optional[_Iterable[_Union[Gpu, _Mapping]]] = ..., environment: _Optional[_Mapping[str, str]] = ..., gaps: _Optional[_Iterable[str]] = ..., trained: _Optional[_Iterable[_Union[TrainedParameter, _Mapping]]] = ..., optimizer_steps: _Optional[int] = ..., learning_rates: _Optional[_Iterable[float]] = ..., unprofiled_step_us: _Optional[float] = ..., unprofiled_steps: _Optional[int] = ..., commit: _Optional[str] = ..., cpu_wait_pct: _Optional[float] = ...) -> None: ...
