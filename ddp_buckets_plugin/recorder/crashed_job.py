"""What a job trains and how, found among the process's objects as its GPU runs out of memory.

That can be before the first forward pass or step, when the recorder has seen neither model nor optimizer. Nothing here
allocates on a GPU.
"""

import gc
import os
from typing import Any, TypeVar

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
from ddp_buckets_plugin.recorder.optimizers import holds_flat_shards, inner_optimizer, parameters_of
from ddp_buckets_plugin.recorder.recording import process_recorder
from ddp_buckets_plugin.recorder.tensors import tensors_in
from ddp_buckets_plugin.recorder.trained import parameters_of_models

Kind = TypeVar("Kind")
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


def describe_job(ordinal: int) -> CrashedJob:
    # Asking for the recorder of a job that has not begun to train would start it.
    has_recorder = process_recorder.cache_info().currsize > 0
    objects = gc.get_objects()
    optimizers, wrappers = _of_type(objects, Optimizer), _of_type(objects, DistributedDataParallel)
    parameters = parameters_of_models(lambda parameter: parameter.is_cuda)
    updated = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    # Only what the Trainer of `transformers` was told shows before a step has ended.
    trainers = [one for one in objects if any(kind.__name__ == "Trainer" for kind in type(one).__mro__)]
    arguments = next((vars(one)["args"] for one in trainers if "args" in vars(one)), None)
    seen_size = process_recorder().latest_batch_size if has_recorder else None
    is_sharded = any(hasattr(parameter, "_local_tensor") for parameter in parameters)
    inner = list({id(one): one for one in map(inner_optimizer, optimizers)}.values())
    return CrashedJob(
        parameters=tuple(
            RecordedParameter(
                name="",
                tensor=Tensor(tuple(parameter.shape), str(parameter.dtype).removeprefix("torch.")),
                trainable=parameter.requires_grad and (id(parameter) in updated or is_sharded or not updated),
            )
            for parameter in parameters
        ),
        strategy=_strategy(optimizers, wrappers, is_sharded),
        world_size=dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1,
        optimizer=" + ".join(dict.fromkeys(type(one).__name__ for one in inner)) or None,
        states_per_parameter=_states_per_parameter(inner),
        bucket_views=any(wrapper.gradient_as_bucket_view for wrapper in wrappers),
        framework="transformers" if hasattr(arguments, "per_device_train_batch_size") else driving_framework(),
        batch_size=getattr(arguments, "per_device_train_batch_size", seen_size),
        accumulation=getattr(arguments, "gradient_accumulation_steps", None),
        checkpointing=getattr(arguments, "gradient_checkpointing", None),
        autocast=torch.is_autocast_enabled() or getattr(arguments, "bf16", False) or getattr(arguments, "fp16", None),
        steps=process_clock().steps if has_recorder else 0,
        processes=_processes(ordinal),
    )


def _of_type(objects: list[Any], kind: type[Kind]) -> list[Kind]:
    """``isinstance`` would wake lazy proxies."""
    return [one for one in objects if issubclass(type(one), kind)]


def _strategy(optimizers: list[Optimizer], wrappers: list[DistributedDataParallel], is_sharded: bool) -> str:
    if wrappers:
        is_zero = any(type(optimizer).__name__ == "ZeroRedundancyOptimizer" for optimizer in optimizers)
        return "zero_redundancy" if is_zero else "ddp"
    return "fsdp2" if is_sharded else "other" if any(map(holds_flat_shards, optimizers)) else "none"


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
