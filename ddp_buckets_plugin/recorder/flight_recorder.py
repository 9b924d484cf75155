"""Uses of the private parts of ``torch.distributed``, each with what happens on a release that lacks it."""

import operator
import os
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from ddp_buckets_plugin.readers.ending.calls import as_ranges
from ddp_buckets_plugin.readers.ending.frames import Plain
from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.gaps import SILENT
from ddp_buckets_plugin.recorder.patching import after_import

#: The first, from torch 2.8, wins over the second, which every release knows.
_DUMP_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
#: A process group's methods: the operation that gloo records, and which argument holds the input.
_METHODS = {
    "allreduce": ("all_reduce", 1),
    "broadcast": ("broadcast", 1),
    "reduce": ("reduce", 1),
    "allgather": ("all_gather", 2),
    "_allgather_base": ("all_gather", 2),
    "all_gather_single": ("all_gather", 2),
    "barrier": ("barrier", 0),
}
#: Those that DTensor calls, which reach the group without Python.
_FUNCTIONS = {"all_reduce": "all_reduce", "all_gather_tensor": "all_gather", "all_gather_single": "all_gather"}
#: `dist.group.WORLD` leads here through three calls, which every step would pay for.
_WORLD: Any = dist.distributed_c10d._world if dist.is_available() else None
_DTYPES = {
    **{torch.float32: "Float", torch.float64: "Double", torch.float16: "Half", torch.bfloat16: "BFloat16"},
    **{torch.int64: "Long", torch.int32: "Int", torch.uint8: "Byte", torch.bool: "Bool"},
}


def _dumpers() -> list[Callable[..., bytes]]:
    """NCCL has a recorder from torch 2.2, and gloo from 2.8. Without one, only stacks and counts are saved."""
    names = ("_dump_fr_trace", "_dump_nccl_trace")
    return [dump for name in names if (dump := getattr(torch._C._distributed_c10d, name, None))]


def latest_numbers() -> list[int]:
    """Those of all groups. Unlike a dump, any thread may ask at any time."""
    groups = list(dist.distributed_c10d._world.pg_map) if dist.is_available() else []
    return [latest_number(group) for group in groups]


def dumps() -> list[Any]:
    """A dump reads torch's tables of groups without their lock, and crashes the process if a group is being made or is
    making its first call. So no other thread may be on its way into either.

    To name the calls' frames, torch imports its compiler. That fails in a job which is importing it at the same moment,
    so there are no frames until the job has done so, as any optimizer does.
    """
    options = {} if "_inductor" in vars(torch) else {"includeStackTraces": False}
    try:
        # With no Python between the two, no other thread gets its turn.
        found = list(map(operator.methodcaller("__call__", **options), _dumpers()))
    except TypeError:  # Before torch 2.4 a dump has no options.
        return []
    return [pickle.loads(data) for data in found]


def avoid_a_new_context() -> None:
    """NCCL's dump asks the GPU about each open call, so a new thread needs a GPU on which the job has a context."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        used = next(filter(internals.has_primary_context, range(torch.cuda.device_count())), None)
        if used is not None and not internals.has_primary_context(torch.cuda.current_device()):
            torch.cuda.set_device(used)


def latest_number(group: Any = None) -> int:
    """That of the group's latest collective, or of the default group's."""
    try:
        return (group or _WORLD._default_pg)._get_sequence_number_for_group()  # type: ignore[no-any-return]
    except (AttributeError, RuntimeError):  # There is no group, or its backend does not count.
        return 0


def uses_gloo() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.group.WORLD.name() == "gloo"  # type: ignore[union-attr]


def group_members() -> dict[str, list[tuple[int, int, int]]]:
    """Gloo's dumps do not list them. A group that this rank is not in may have members, and no name."""
    names, members = dict(_WORLD.pg_names), dict(_WORLD.pg_group_ranks)
    return {str(names[group]): as_ranges(list(ranks)) for group, ranks in members.items() if group in names}


def unfinished_reduction(wrapper: Any) -> Exception | None:
    """Return the error that the wrapper's next forward pass would raise. Before torch 2.1 it cannot be asked."""
    try:
        wrapper.reducer._check_reducer_finalized()
    except AttributeError:
        return None
    except RuntimeError as error:
        return error.with_traceback(None)
    return None


def aborts_on_timeout() -> bool:
    """NCCL's watchdog can be told only to log a timeout."""
    return os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", os.environ.get("NCCL_ASYNC_ERROR_HANDLING")) != "0"


def dump_into(folder: Path) -> None:
    """Choose where torch dumps on a timeout, unless the job does. ``os.environ`` stays as the job knows it."""
    if not any(name in os.environ for name in _DUMP_VARIABLES):
        os.putenv(_DUMP_VARIABLES[-1], str(folder / "nccl_trace_rank_"))


def before_gloo_calls(observe: Callable[[Plain], None]) -> None:
    """Call back with the entry that the flight recorder is about to get, for each collective that Python makes."""

    def calling(operation: str, group: Any, given: object) -> None:
        tensors = [one for one in (given if isinstance(given, list) else [given]) if isinstance(one, torch.Tensor)]
        if group.name() == "gloo":
            entry = {
                "profiling_name": f"gloo:{operation}",
                "process_group": (group.group_name,),
                "collective_seq_id": group._get_sequence_number_for_group() + 1,
                "input_sizes": [tuple(tensor.shape) for tensor in tensors],
                "input_dtypes": [_DTYPES[tensor.dtype] for tensor in tensors if tensor.dtype in _DTYPES],
                "retired": True,
            }
            observe(entry)

    def before_method(operation: str, position: int, args: tuple[Any, ...], _: object) -> None:
        with SILENT:
            calling(operation, args[0], args[position])

    def before_function(module: Any, operation: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with SILENT:
            if not isinstance(group := kwargs.get("group") or args[2], list):  # Resolving a list would warn twice.
                named = torch._C._distributed_c10d._resolve_process_group(module._resolve_group_name(group))
                calling(operation, named, args[0])

    def follow_functions(module: ModuleType) -> None:
        for name, operation in _FUNCTIONS.items():
            if hasattr(module, name):
                internals.call_before(module, name, partial(before_function, module, operation))

    for method, (operation, position) in _METHODS.items():
        if hasattr(dist.ProcessGroup, method):
            internals.call_before(dist.ProcessGroup, method, partial(before_method, operation, position))
    after_import("torch.distributed._functional_collectives", follow_functions)
