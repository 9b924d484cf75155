"""What a job trains and how, found among the process's objects as its GPU runs out of memory.

That can be before the first forward pass or step, when the recorder has seen neither model nor optimizer. Nothing here
allocates on a GPU.
"""

import os
import sys
from collections.abc import Iterator
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ddp_buckets_plugin.model.crash import CrashedJob, ListedProcess
from ddp_buckets_plugin.model.record import RecordedParameter
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.clock import process_clock
from ddp_buckets_plugin.recorder.frameworks import driving_framework
from ddp_buckets_plugin.recorder.gaps import Gaps
from ddp_buckets_plugin.recorder.gpus import process_contexts, read_gpus
from ddp_buckets_plugin.recorder.live_objects import instances_of, subclasses
from ddp_buckets_plugin.recorder.optimizers import holds_flat_shards, inner_optimizer, parameters_of
from ddp_buckets_plugin.recorder.recording import process_recorder
from ddp_buckets_plugin.recorder.tensors import tensors_in
from ddp_buckets_plugin.recorder.trained import parameters_of_models

#: The tensors that each keeps for a parameter, and the options that add one each.
_STATES = {
    **dict.fromkeys(("Adam", "AdamW", "FusedAdam", "NAdam", "RAdam", "Adamax", "Adadelta", "Rprop"), 2),
    **dict.fromkeys(("Adagrad", "RMSprop", "ASGD", "Muon", "Lion"), 1),
    "SGD": 0,
}
_ADDING_OPTIONS = {
    "Adam": ("amsgrad",),
    "AdamW": ("amsgrad",),
    "SGD": ("momentum",),
    "RMSprop": ("momentum", "centered"),
}


class _Parameter(NamedTuple):
    whole: Tensor
    is_trained: bool
    #: What this rank keeps of it on a GPU between the passes.
    held_bytes: int


def describe_job(ordinal: int) -> CrashedJob:
    # Asking for the recorder of a job that has not begun to train would start it.
    has_recorder = process_recorder.cache_info().currsize > 0
    optimizers, wrappers = (instances_of(subclasses(kind)) for kind in (Optimizer, DistributedDataParallel))
    fsdp2, fsdp1 = _instances_named("torch", "FSDPParam"), _instances_named("torch", "FlatParamHandle")
    world_size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    parameters = [*_parameters(optimizers, fsdp2), *_flat_parameters(fsdp1)]
    # Until then, the model may be on its way to the GPU.
    is_placed = wrappers or fsdp2 or fsdp1 or _instances_named("torch", "DTensor")
    # Only what the Trainer of `transformers` was told shows before a step has ended.
    trainers = _instances_named("transformers", "Trainer")
    arguments = next((vars(one)["args"] for one in trainers if "args" in vars(one)), None)
    accumulating = next((one.plugin_kwargs for one in _instances_named("accelerate", "GradientState")), None)
    lightning = [one for name in ("lightning", "pytorch_lightning") for one in _instances_named(name, "Trainer")]
    passes = next(
        (vars(one).get("accumulate_grad_batches") for one in lightning), (accumulating or {}).get("num_steps")
    )
    framework = "transformers" if hasattr(arguments, "per_device_train_batch_size") else driving_framework()
    seen_size = process_recorder().latest_batch_size if has_recorder else None
    inner = list({id(one): one for one in map(inner_optimizer, optimizers)}.values())
    return CrashedJob(
        parameters=tuple(RecordedParameter(name="", tensor=one.whole, trainable=one.is_trained) for one in parameters),
        held_bytes=sum(one.held_bytes for one in parameters) if is_placed else None,
        held_trained_bytes=sum(one.held_bytes for one in parameters if one.is_trained),
        strategy="fsdp2" if fsdp2 else "fsdp" if fsdp1 else _strategy(optimizers, wrappers),
        world_size=world_size,
        is_split=_is_split(wrappers, world_size),
        optimizer=" + ".join(dict.fromkeys(type(one).__name__ for one in inner)) or None,
        states_per_parameter=_states_per_parameter(inner),
        bucket_views=any(wrapper.gradient_as_bucket_view for wrapper in wrappers),
        has_batch_norm=bool(_instances_named("torch", "_BatchNorm")),
        framework=framework or ("accelerate" if _instances_named("accelerate", "Accelerator") else None),
        batch_size=getattr(arguments, "per_device_train_batch_size", seen_size),
        accumulation=getattr(arguments, "gradient_accumulation_steps", passes),
        reduces_each_pass=bool(accumulating and accumulating.get("sync_each_batch")),
        checkpointing=_is_checkpointing() or getattr(arguments, "gradient_checkpointing", None),
        autocast=torch.is_autocast_enabled() or getattr(arguments, "bf16", False) or getattr(arguments, "fp16", None),
        steps=process_clock().steps if has_recorder else 0,
        processes=_processes(ordinal),
    )


def _instances_named(package: str, *names: str) -> list[Any]:
    """For classes that the job may not have imported, or whose module differs from release to release."""
    named = (kind for kind in subclasses(object) if kind.__name__ in names and str(kind.__module__).startswith(package))
    return instances_of(chain.from_iterable(map(subclasses, named)))


def _is_split(wrappers: list[DistributedDataParallel], world_size: int) -> bool:
    is_partial = any(wrapper.process_group.size() < world_size for wrapper in wrappers if hasattr(wrapper, "reducer"))
    return is_partial or "megatron.core" in sys.modules or bool(_instances_named("torch", "_PipelineStageBase"))


def _is_checkpointing() -> bool:
    """These live from a checkpoint's forward pass until its backward pass."""
    return bool(_instances_named("torch", "_CheckpointFrame", "CheckpointFunctionBackward"))


def _parameters(optimizers: list[Optimizer], fsdp2: list[Any]) -> Iterator[_Parameter]:
    """During a pass FSDP2's modules hold gathered copies, perhaps in another precision, in place of their shards."""
    shards = {id(getattr(one, "_unsharded_param", None)): one.sharded_param for one in fsdp2}
    updated = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    found = (shards.get(id(one), one) for one in parameters_of_models(lambda parameter: parameter.is_cuda))
    # FSDP1's hold plain tensors, which are views.
    own = (one for one in found if isinstance(one, torch.nn.Parameter) and not internals.is_flattened(one))
    for parameter in {id(one): one for one in own}.values():
        is_trained = parameter.requires_grad and (id(parameter) in updated or bool(fsdp2) or not updated)
        yield _Parameter(_described(parameter.shape, parameter), is_trained, _local_bytes(parameter))


def _flat_parameters(handles: list[Any]) -> Iterator[_Parameter]:
    """FSDP1 joins a unit's parameters, and gives each rank an equal slice of them all."""
    for flat in (handle.flat_param for handle in handles):
        shard, elements = getattr(flat, "_local_shard", flat), sum(flat._numels)
        edges = [_local_bytes(shard) * end // elements for end in accumulate(flat._numels, initial=0)]
        for at, shape in enumerate(flat._shapes):
            is_trained = (flat._params[at] if flat._params else flat).requires_grad
            yield _Parameter(_described(shape, shard), is_trained, edges[at + 1] - edges[at])


def _described(shape: torch.Size, like: torch.Tensor) -> Tensor:
    return Tensor(tuple(shape), str(like.dtype).removeprefix("torch."))


def _strategy(optimizers: list[Optimizer], wrappers: list[DistributedDataParallel]) -> str:
    if wrappers:
        is_zero = any(type(optimizer).__name__ == "ZeroRedundancyOptimizer" for optimizer in optimizers)
        return "zero_redundancy" if is_zero else "ddp"
    return "other" if any(map(holds_flat_shards, optimizers)) else "none"


def _states_per_parameter(optimizers: list[Optimizer]) -> float | None:
    """Return the most that any keeps, as a multiple of the parameters' size."""
    counts = []
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if name in _STATES:
            options = (
                group.get(option) for group in optimizer.param_groups[:1] for option in _ADDING_OPTIONS.get(name, ())
            )
            counts.append(float(_STATES[name] + sum(map(bool, options))))
        elif optimizer.state:
            state_bytes, own_bytes = (
                _local_bytes(each) for each in (list(optimizer.state.values()), list(optimizer.state))
            )
            counts.append(state_bytes / max(own_bytes, 1))
        else:
            return None
    return max(counts, default=None)


def _local_bytes(holder: object) -> int:
    parts = (part for tensor in tensors_in(holder) for part in internals.local_tensors(tensor))
    return sum(part.numel() * part.element_size() for part in parts if part.is_cuda)


def _processes(ordinal: int) -> tuple[ListedProcess, ...]:
    rows = next((gpu.processes for gpu in read_gpus(process_contexts(), Gaps()) if gpu.ordinal == ordinal), None)
    return tuple(
        ListedProcess(None if row.pid == os.getpid() else row.pid, row.size_bytes)
        for row in rows or ()
        if row.size_bytes
    )
