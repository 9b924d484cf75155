"""One run of torch's profiler, from its warm-up to its file. Start and stop it only at safe points."""

import contextlib
import ctypes
import functools
import gc
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import torch
from torch._C._profiler import _ExperimentalConfig
from torch.profiler import ProfilerActivity, profile, record_function, supported_activities

from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.launch.options import LaunchOptions

#: Two public C++ functions in ``torch::autograd::profiler``. Their mangled names fix their signatures.
_SAVE = "_ZN5torch8autograd8profiler14ProfilerResult4saveERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_DISABLE_ON_THIS_THREAD = "_ZN5torch8autograd8profiler28disableProfilerInChildThreadEv"
#: In earlier releases of CUDA, detaching CUPTI crashes CUDA graphs.
_FIRST_CUDA_THAT_DETACHES = (12, 6)
_POLL_S = 0.005


class _ThreadToken:
    """Python releases a thread's local values on that thread, as it ends."""


class Session:
    def __init__(self, options: LaunchOptions, has_shapes: bool, on_thread_end: Callable[[], None]) -> None:
        """Begin the warm-up."""
        #: Profiling CUDA in a job on the CPU would give every rank a context on GPU 0.
        self.uses_gpu = bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]
        self.is_recording = False
        unused = set() if self.uses_gpu else {ProfilerActivity.CUDA}
        # Where torch can, leave out the events that only Python reads. They are a fifth of the memory.
        is_lean = hasattr(_ExperimentalConfig, "trace_only") and not options.with_stack
        self._profiler: Any = profile(
            activities=supported_activities() - unused,  # type: ignore[no-untyped-call]
            record_shapes=has_shapes,
            profile_memory=options.profile_memory,
            with_stack=options.with_stack,
            experimental_config=_ExperimentalConfig(trace_only=True) if is_lean else None,
        )
        self._range: Any = contextlib.ExitStack()
        self._thread, self._local = threading.get_ident(), threading.local()
        self._local.token = _ThreadToken()
        self._token: object = weakref.ref(self._local.token, lambda _: on_thread_end())
        _protect_forks()
        # Without this flag, torch 2.11 warns the job that it drops events. With it, the stop would parse them all.
        self._profiler.acc_events = True
        self._profiler.prepare_trace()
        cast(Any, self._profiler.profiler).acc_events = False

    @property
    def is_on_this_thread(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def has_lost_kernels(self) -> bool:
        """Kineto stops taking the GPU's events when its buffers are full. Older releases of torch do not tell."""
        return self.uses_gpu and bool(getattr(torch.autograd, "_is_kineto_stopped", bool)())

    def begin_range(self, name: str) -> None:
        """End the previous range. The first one ends the warm-up."""
        if not self.is_recording:
            self._profiler.start_trace()
            self.is_recording = True
        self._range.close()
        self._range.enter_context(record_function(name))

    def wait_for_gpus(self, patience_s: float) -> bool:
        """Return whether the training streams ran empty. Synchronising would hang on a collective that never ends."""
        deadline_s, streams = time.monotonic() + patience_s, self._streams()
        while not all(stream.query() for stream in streams):
            if time.monotonic() > deadline_s:
                return False
            time.sleep(_POLL_S)
        return True

    def stop(self) -> Any:
        """Return Kineto's result, for ``save``."""
        inner = self._profiler.profiler
        inner.use_device, inner.use_cuda = None, False  # Or it would synchronise the current GPU.
        _end_open_ranges()
        self._token = None
        with self._detaching_cupti():
            self._profiler.stop_trace()
        result, inner.kineto_results = inner.kineto_results, None
        return result

    def stop_gpu_events(self) -> None:
        """This much can be done from another thread, from torch 2.5 on."""
        if self.uses_gpu and hasattr(self._profiler, "toggle_collection_dynamic"):
            self._profiler.toggle_collection_dynamic(False, [ProfilerActivity.CUDA])

    def abandon(self) -> None:
        """Turn the profiler off on this thread and leave Kineto alone, which a forked child must not touch."""
        self._token = None
        if self.is_on_this_thread and self.is_recording and torch._C._autograd._profiler_enabled():
            if disable := _native_function(_DISABLE_ON_THIS_THREAD):
                disable()
            else:  # In torch 2.4, for one. The allocator's events go on.
                torch._C._autograd._enable_record_function(False)
            if self._profiler.with_stack:
                sys.setprofile(None)

    def _streams(self) -> list[Any]:
        """Only on GPUs that the process uses, since asking about another would create a context there."""
        ordinals = range(torch.cuda.device_count() if self.uses_gpu else 0)
        is_used = torch.cuda.memory_reserved if torch.version.hip else internals.has_primary_context
        return [torch.cuda.current_stream(ordinal) for ordinal in ordinals if is_used(ordinal)]

    @contextlib.contextmanager
    def _detaching_cupti(self) -> Iterator[None]:
        """Left attached, CUPTI slows every launch for the rest of the job."""
        release = tuple(map(int, (torch.version.cuda or "0").split(".")))
        if not self.uses_gpu or release < _FIRST_CUDA_THAT_DETACHES or "TEARDOWN_CUPTI" in os.environ:
            yield
            return
        os.environ["TEARDOWN_CUPTI"] = "1"
        try:
            yield
            # A thread of Kineto's detaches it in the next CUDA call. Let that be ours, and not one in a capture.
            for _ in range(10):
                time.sleep(_POLL_S)
                self.wait_for_gpus(0)
        finally:
            del os.environ["TEARDOWN_CUPTI"]


def save(result: Any, path: Path) -> None:
    """Write the JSON while other threads run. Python's binding of the same function holds the interpreter's lock."""
    if (native := _native_function(_SAVE)) is None:
        result.save(str(path))
        return
    # pybind11 keeps the C++ object's address right after the Python object's header.
    this = ctypes.c_void_p.from_address(id(result) + object.__basicsize__)
    # A std::string of libstdc++ is the text's address, its length, and two words for its capacity.
    text = ctypes.create_string_buffer(os.fsencode(path))
    string = (ctypes.c_size_t * 4)(ctypes.addressof(text), len(text.value), len(text.value))
    native(this, string)


@functools.cache
def _protect_forks() -> None:
    """Once Kineto has started its thread, a fork lacks that thread, and its ``exit`` would wait for it for ever."""
    if sys.platform == "linux":
        os.register_at_fork(after_in_child=_skip_destructors_at_exit)


def _skip_destructors_at_exit() -> None:
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        # These run in reverse order, after Python has shut down: flush C's streams, then leave with the status.
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def _native_function(symbol: str) -> Any:
    """Return None on a build that lacks it, such as those for macOS and Windows."""
    library = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
    return getattr(ctypes.CDLL(str(library)), symbol, None) if library.exists() else None


def _end_open_ranges() -> None:
    """A range that began in this window and ended in the next would write to memory that the profiler has freed."""
    for instance in gc.get_referrers(record_function):
        if type(instance) is record_function and getattr(instance, "record", None) is not None:
            instance.__exit__(None, None, None)  # Ending it again later does nothing.
