"""Uses of torch's private or undocumented parts, each with what happens on a release that lacks it.

Those of DDP are in ``reducer.py``, and those that run the launcher's profiler are in ``profiling.py``.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from ddp_buckets_plugin.recorder.gaps import Guard
from ddp_buckets_plugin.recorder.patching import surround

Function = TypeVar("Function", bound=Callable[..., Any])
#: The allocator's latest events. They must reach back from the capture of a CUDA graph to the job's start.
HISTORY_ENTRIES = 100_000


def _find(path: str) -> Any:
    """Return ``torch.<path>``, or None."""
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), cast(Any, torch))


def outside_compiler(observe: Callable[..., None]) -> Callable[..., None]:
    """Return ``observe`` such that ``torch.compile`` never compiles it, and leaves it out of code that it inlines."""
    (is_inlined, current_compiler), disabled = _compiler_checks(), _find("_dynamo.disable")(observe)

    @never_compiled
    def call(*args: Any) -> None:
        if not is_inlined():
            (observe if current_compiler() is None else disabled)(*args)

    return call


def _compiler_checks() -> tuple[Callable[[], bool], Callable[[], object]]:
    """Turning the compiler off takes time, and is needed only while the second returns something.

    On older releases it is always turned off, which costs a graph break where our code is inlined.
    """
    if _code_skipper() is None:
        return _never, object
    return compiler_check(), _find("_C._dynamo.eval_frame.get_eval_frame_callback") or object


def current_compiler_check() -> Callable[[], object]:
    """Return a function that gives None while no compiler could take up the Python that this thread runs."""
    return _compiler_checks()[1]


def _never() -> bool:
    return False


def compiler_check() -> Callable[[], bool]:
    """Return torch's function that is true only in code that ``torch.compile`` is inlining."""
    _load_compiler()
    return cast(Callable[[], bool], _find("compiler.is_dynamo_compiling") or _find("_dynamo.is_compiling"))


def never_compiled(function: Function) -> Function:
    """Keep the compiler from starting a graph at ``function``. What it calls is compiled as before."""
    if skip_code := _code_skipper():
        skip_code(function.__code__)
    return function


def _load_compiler() -> None:
    """Not done on import: in torch 2.3 it fixes the visible GPUs, which the script may not have chosen yet."""
    importlib.import_module("torch._dynamo")


def _code_skipper() -> Any:
    _load_compiler()
    return _find("_dynamo.eval_frame.skip_code") or _find("_C._dynamo.eval_frame.skip_code")


def call_before(owner: Any, name: str, observe: Callable[..., None]) -> None:
    """Make ``owner.name(*args, **kwargs)`` call ``observe(args, kwargs)`` first. Raises if it does not exist."""
    getattr(owner, name)
    Observed(owner, name).call(before=observe)


class Observed:
    """A function of torch that has been replaced by one that can call back around it, even where it may be compiled.

    Replacing it loads nothing, but ``call`` loads the compiler. A release that lacks the function never calls back.
    An error in a callback goes to the guard, if there is one.
    """

    def __init__(self, owner: Any, name: str, also_in: Any = None, guard: Guard | None = None) -> None:
        #: The two callbacks, as they are and with the compiler turned off. This does the work of `outside_compiler`
        #: once for both, since it runs in every step.
        self._plain: tuple[Any, ...] = ()
        self._disabled: tuple[Any, ...] = ()
        original: Any = getattr(owner, name, None)

        def observed(*args: Any, **kwargs: Any) -> Any:
            if not self._plain or self._is_inlined():
                return original(*args, **kwargs)
            before, after = self._plain if self._current_compiler() is None else self._disabled
            try:
                if before:
                    before(args, kwargs)
            except Exception:
                with guard or contextlib.nullcontext():  # Entering it in every call would cost as much as the callback.
                    raise
            if not after:
                return original(*args, **kwargs)
            result = None
            try:
                result = original(*args, **kwargs)
            finally:
                try:
                    after(args, kwargs, result)
                except Exception:
                    with guard or contextlib.nullcontext():
                        raise
            return result

        self._observed = observed
        for each in filter(None, (owner, also_in)) if original else ():
            setattr(each, name, functools.wraps(original)(observed))

    def call(self, before: Callable[..., None] | None = None, after: Callable[..., None] | None = None) -> None:
        """Both get the arguments and the keywords. ``after`` also gets the result, or None after an error."""
        never_compiled(self._observed)
        self._is_inlined, self._current_compiler = _compiler_checks()
        self._disabled = tuple(each and _find("_dynamo.disable")(each) for each in (before, after))
        self._plain = before, after

    def stop_calling(self) -> None:
        """From any thread."""
        if self._plain:
            self._plain = self._disabled = None, None


def is_profiling() -> bool:
    """Whether a profiler that writes traces is recording. If torch does not tell, one may be."""
    try:
        kind, kinds = torch._C._autograd._profiler_type(), torch._C._profiler.ActiveProfilerType
        # One that covers all threads belongs to none of them.
        return bool(kind == kinds.KINETO or (kind == kinds.NONE and may_be_profiling()))
    except AttributeError:
        return True


def may_be_profiling() -> bool:
    """A cheaper question for every step: any profiler, on any thread. If torch does not tell, one may be running."""
    return bool(getattr(torch.autograd.profiler, "_is_profiler_enabled", True))


def mark_profiler_stopped() -> None:
    """Clear the flag that ``may_be_profiling`` reads, as do the compiler and the DataLoader."""
    torch.autograd.profiler._is_profiler_enabled = False


def before_profiler_stops(callback: Callable[[], None]) -> None:
    """Call back at the last moment at which a window still takes metadata, whoever owns the profiler."""
    module = torch.autograd.profiler
    # The second choice misses a `with torch.autograd.profiler.profile()` that was entered before this call.
    owner, name = (
        (module, "_disable_profiler") if hasattr(module, "_disable_profiler") else (module.profile, "__exit__")
    )
    call_before(owner, name, lambda *_: callback())


def before_profiler_starts(callback: Callable[[], None]) -> None:
    """Call back before any profiler, or ``emit_nvtx``, takes over. At the least, ``torch.profiler``'s is seen."""
    for owner, name in (
        (torch.profiler.profile, "start"),
        (torch.autograd.profiler, "_prepare_profiler"),
        (torch.autograd.profiler, "_enable_profiler"),
        (_find("autograd.profiler_legacy"), "_enable_profiler_legacy"),
    ):
        if hasattr(owner, name):
            surround(owner, name, before=lambda *_: callback())


def follow_profilers(
    on_warm_up: Callable[[set[object]], None], on_start: Callable[[], None], on_stop: Callable[[], None]
) -> None:
    """Call back before each stage of any profiler; first with its activities. Raises if torch hides the stages."""
    call_before(torch.autograd.profiler, "_prepare_profiler", lambda args, _: on_warm_up(args[1]))
    call_before(torch.autograd.profiler, "_enable_profiler", lambda *_: on_start())
    before_profiler_stops(on_stop)


def autograd_nodes() -> int:
    """Return how many nodes this thread has added to autograd's graphs, or 0 where torch does not tell."""
    return int((_find("_C._autograd._get_sequence_nr") or int)())


def is_inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_being_traced() -> bool:
    """Whether a compiler or another dispatch mode would see the operators that this thread runs."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def after_backward(callback: Callable[[], None]) -> None:
    """Call back as ``backward`` returns. Before torch 2.3 there is no such call."""
    if hasattr(torch.autograd, "_engine_run_backward"):
        surround(torch.autograd, "_engine_run_backward", after=outside_compiler(lambda *_: callback()))


def queue_after_backward(callback: Callable[[], None]) -> None:
    """Call inside a backward pass. The engine calls back once it has run every node."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def compiles_autograd() -> bool:
    """Compiled autograd would make a hook part of its graph."""
    return bool(_find("_dynamo.compiled_autograd.compiled_autograd_enabled"))


def add_trace_metadata(key: str, json_text: str) -> None:
    add = _find("autograd._add_metadata_json") or _find("_C._autograd._add_metadata_json")
    if add is None:
        raise NotImplementedError("this release of torch has no way to add metadata to a running trace")
    add(key, json_text)


def supply_python_export(metadata: dict[str, str]) -> None:
    """``use_python_export=True`` ignores Kineto's metadata and writes a dict. Add ours, where there is such a dict."""

    def extend(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(args) > 2 and isinstance(args[2], dict) and kwargs.get("use_python_export"):
            args[2].update(metadata)

    call_before(torch.autograd.profiler.profile, "export_chrome_trace", extend)


def wrap_optimizer_steps(wrap: Callable[[Any], Any]) -> None:
    """Apply ``wrap`` around the profiler's annotation of ``step``, as each optimizer class is first used, if at all."""
    annotate = getattr(torch.optim.Optimizer, "profile_hook_step", None)
    if annotate is not None:
        cast(Any, torch.optim.Optimizer).profile_hook_step = staticmethod(lambda step: wrap(annotate(step)))


def before_making_group(callback: Callable[[], None]) -> None:
    """Call back before the group's threads start. They read the environment, so a new variable can crash them."""
    if hasattr(module := _find("distributed.distributed_c10d"), "_new_process_group_helper"):
        surround(module, "_new_process_group_helper", before=lambda *_: callback())


def after_joining_group(callback: Callable[[int, int], None]) -> None:
    """Call back with the rank and the world size, through whichever name ``init_process_group`` was called."""
    module = _find("distributed.distributed_c10d")

    def updated(group: Any) -> None:
        if group is not None:
            callback(group.rank(), group.size())

    if hasattr(module, "_update_default_pg"):
        surround(module, "_update_default_pg", after=updated)
    elif module is not None:
        surround(dist, "init_process_group", after=lambda *_: callback(dist.get_rank(), dist.get_world_size()))


def timing_event() -> Any:
    """The base class has the methods of ``torch.cuda.Event``, without a Python call around each."""
    return (_find("_C._CudaEventBase") or torch.cuda.Event)(enable_timing=True)


def has_primary_context(ordinal: int) -> bool | None:
    """Ask the driver, which creates nothing. ROCm's answer is not documented to mean the same, so it is not used."""
    ask = _find("_C._cuda_hasPrimaryContext")
    return None if ask is None or torch.version.hip else bool(ask(ordinal))


def once_cuda_is_initialised(callback: Callable[[], None]) -> None:
    """Call back now, or inside the script's first call that initialises CUDA."""
    if _find("cuda.is_initialized")():
        callback()
    else:
        _find("cuda._lazy_call")(callback)


def on_out_of_memory(callback: Callable[..., None]) -> None:
    """The allocator calls back before it raises, with its lock released. Other allocators refuse with an error."""
    cast(Any, torch._C)._cuda_attach_out_of_memory_observer(callback)


def keep_memory_history(enabled: bool) -> None:
    """Blocks keep their lines after the history is turned off. C++ frames would take seconds to resolve."""
    keep = _find("cuda.memory._record_memory_history")
    if enabled:
        keep("all", context="alloc", stacks="python", max_entries=HISTORY_ENTRIES)
    else:
        keep(None)


def before_memory_history_changes(callback: Callable[[], None]) -> None:
    for name in ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"):
        if hasattr(torch._C, name):
            surround(torch._C, name, before=lambda *_: callback())


def memory_snapshot() -> dict[str, Any]:
    return dict(_find("cuda.memory._snapshot")())


def is_flattened(parameter: torch.Tensor) -> bool:
    """Whether FSDP1 has flattened the parameter into a shard."""
    return bool(getattr(parameter, "_fsdp_flattened", False))


def local_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold a sharded or sparse tensor's data in this process."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return [tensor._indices(), tensor._values()] if tensor.is_sparse and hasattr(tensor, "_values") else [tensor]
