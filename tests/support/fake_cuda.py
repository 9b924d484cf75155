"""Two made-up GPUs behind the few calls of ``torch.cuda`` that create no context, and the driver libraries in C.

It changes the process for good, so it belongs in a rank of ``run_ranks``.
"""

import contextlib
import ctypes
import subprocess
import uuid
from pathlib import Path
from types import SimpleNamespace

import torch

from ddp_buckets_plugin.model.units import MIB

#: Each of these would create a context or wait for the GPU.
FORBIDDEN = ("mem_get_info", "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats", "init")


def build_driver(folder, variant, name="libnvidia-ml.so.1"):
    library = Path(folder, name)
    source = Path(__file__).with_name("nvidia_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-D{variant}", f"-Wl,-soname,{name}", "-o", library, source], check=True)
    return library


class FakeCuda:
    """``host_indices`` are NVML's numbers for ordinals 0 and 1. Set ``contexts`` to the ordinals that have one."""

    def __init__(self, libraries=(), host_indices=(2, 1), has_uuids=True):
        self.contexts, self.misuses = set(), []
        self.current = 1
        self._host_indices, self._has_uuids = host_indices, has_uuids
        # Once a library is loaded, the loader finds it by name, as pynvml asks for it.
        self._libraries = [ctypes.CDLL(str(library)) for library in libraries]
        torch.cuda.is_initialized = lambda: bool(self.contexts)
        torch.cuda.device_count = self._once_initialised(lambda: 2)
        torch.cuda.current_device = self._once_initialised(lambda: self.current)
        torch.cuda.device = self._once_initialised(self._made_current)
        torch.cuda.get_device_properties = self._once_initialised(self._properties)
        torch.cuda.memory_stats = self._once_initialised(self._memory_stats)
        torch._C._cuda_hasPrimaryContext = self._once_initialised(lambda ordinal: ordinal in self.contexts)
        for name in FORBIDDEN:
            setattr(torch.cuda, name, lambda *_, name=name: self.misuses.append(name))

    def _once_initialised(self, function):
        def checked(*args):
            if not self.contexts:
                self.misuses.append("a call before the script initialised CUDA")
            return function(*args)

        return checked

    @contextlib.contextmanager
    def _made_current(self, ordinal):
        previous, self.current = self.current, ordinal
        yield
        self.current = previous

    def _properties(self, ordinal):
        properties = SimpleNamespace(name="Made-up GPU", total_memory=12088 * MIB)
        if self._has_uuids:
            properties.uuid = uuid.UUID(int=(0xAB << 120) + self._host_indices[ordinal])
        return properties

    def _memory_stats(self, ordinal):
        sizes_mib = (1000, 2000, 2500, 3000) if ordinal == 1 else (0, 0, 0, 0)
        keys = [f"{kind}_bytes.all.{time}" for kind in ("allocated", "reserved") for time in ("current", "peak")]
        return {key: size * MIB for key, size in zip(keys, sizes_mib, strict=True)}


class FakeAllocator:
    """The C++ side of the caching allocator. ``torch.cuda``'s own code initialises it, and pickles its snapshots."""

    def __init__(self):
        self.observers, self.blocks, self.keeps_history = [], [], False
        torch.cuda._cudart = object()
        torch._C._cuda_init = lambda: None
        torch._C._cuda_getDeviceCount = lambda: 0
        torch._C._cuda_attach_out_of_memory_observer = self.observers.append
        torch._C._cuda_memorySnapshot = lambda *_: {"segments": [{"blocks": list(self.blocks)}], "device_traces": []}
        torch._C._cuda_record_memory_history = lambda enabled, *_: setattr(self, "keeps_history", bool(enabled))

    def allocate(self, size):
        torch.cuda.init()
        self.blocks.append({"size": size, "frames": ["a line"] if self.keeps_history else []})

    def run_out(self):
        for observer in self.observers:
            observer(0, 1 << 30, 12 << 30, 0)
        self.blocks.clear()  # As the frames that hold them unwind.
        raise torch.OutOfMemoryError("CUDA out of memory.")


class FakeGraphs:
    """The C++ class behind ``torch.cuda.CUDAGraph``. A profiler's stop waits for the GPU, which a capture forbids."""

    def __init__(self):
        self.misuses, self._is_capturing = [], False
        base, stop = torch.cuda.CUDAGraph.__base__, torch.autograd.profiler._disable_profiler
        base.__new__ = lambda kind, *_: object.__new__(kind)
        base.__init__ = lambda *_: None
        base.capture_begin = lambda *_, **__: setattr(self, "_is_capturing", True)
        base.capture_end = lambda _: setattr(self, "_is_capturing", False)
        base.replay = torch.profiler.record_function("cudaGraphLaunch")(lambda _: None)

        def checked_stop():
            self.misuses += ["a wait during a capture"] * self._is_capturing
            return stop()

        torch.autograd.profiler._disable_profiler = checked_stop
