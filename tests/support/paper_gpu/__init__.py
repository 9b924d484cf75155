"""Puts processes on paper GPUs: torch's real CUDA build on a simulated driver. README.md says what is real."""

import ctypes
import fcntl
import functools
import hashlib
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

SOURCES = Path(__file__).parent / "src"
BUILDS = SOURCES.parents[3] / "build" / "paper-gpu"
#: The name of every paper GPU, in torch and in NVML.
NAME = "Paper GPU (simulated)"
#: What a context and each of NCCL's communicators take on a card, apart from the allocator's memory.
CONTEXT_MIB, COMMUNICATOR_MIB = 414, 192
#: The ways in which NVML misbehaves on real hosts, and in which NCCL lacks a transport. README.md describes them.
QUIRKS = (
    "host_pids",
    "isolated",
    "lost_gpu",
    "mig",
    "mps",
    "no_infiniband",
    "no_nvml",
    "no_permission",
    "no_sizes",
    "no_verbs",
    "old_driver",
    "reserved",
    "scrambled",
)

_LIBRARY = "libcuda.so.1"
_OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")
_FLAGS = ("-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-Wno-deprecated-declarations")
#: The library is compiled against the headers in these. The first two come with torch's CUDA build.
_HEADER_PACKAGES = ("nvidia-cuda-runtime", "nvidia-cuda-cupti", "nvidia-cuda-crt")


def why_unavailable():
    """Return why this machine cannot run the paper GPU, or None if it can."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the paper GPU needs torch's CUDA build for Linux on x86_64"
    for package in _HEADER_PACKAGES:
        if not any(importlib.metadata.distributions(name=package)):
            return f"the paper GPU needs torch's CUDA build, and {package} is not installed"
    return None if shutil.which("g++") else "the paper GPU is built with g++, which is not installed"


needs_paper_gpu = pytest.mark.skipif(why_unavailable() is not None, reason=why_unavailable() or "")


def environment(
    folder,
    *,
    cards=2,
    visible=None,
    mib=40960,
    slowdown=1,
    link_gbytes=20,
    network_gbytes=10,
    quirks=(),
    cupti_records=0,
    malloc_us=0,
):
    """Return the variables to add to a process's environment to put it, and its children, on a new simulated host.

    The host keeps its state in a new folder inside ``folder``. Processes share cards if they got the result of the same
    call. ``mib`` and ``slowdown`` may be lists, with a value for each card. ``visible`` is a value of
    CUDA_VISIBLE_DEVICES. With ``cupti_records``, the profiler's buffer for the GPU is full after about that many
    records, of which a kernel makes three.
    """
    if unknown := set(quirks) - set(QUIRKS):
        raise ValueError(f"the paper GPU has no quirks {sorted(unknown)}")
    return {
        "PAPER_GPU_DIR": tempfile.mkdtemp(prefix="paper-gpu-", dir=Path(folder).resolve()),
        "CUDA_VISIBLE_DEVICES": _for_each_card(list(range(cards))) if visible is None else visible,
        "PAPER_GPU_COUNT": str(cards),
        "PAPER_GPU_MIB": _for_each_card(mib),
        "PAPER_GPU_SLOWDOWN": _for_each_card(slowdown),
        "PAPER_GPU_LINK_GBYTES": str(link_gbytes),
        "PAPER_GPU_NETWORK_GBYTES": str(network_gbytes),
        "PAPER_GPU_QUIRKS": ",".join(quirks),
        "PAPER_GPU_CUPTI_RECORDS": str(cupti_records),
        "PAPER_GPU_MALLOC_US": str(malloc_us),
        **preloading(),
    }


def on_host(number):
    """Return the variables that move a process from the host of ``environment`` to a like one on the same network."""
    return {"PAPER_GPU_HOST": str(number)}


def preloading():
    """Return the variables that a process needs from its very start. It reads the others when it first uses CUDA."""
    built = build()
    return {
        "LD_PRELOAD": str(built / _LIBRARY),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(built), os.environ.get("LD_LIBRARY_PATH")])),
        "TRITON_LIBCUDA_PATH": str(built),
        "TORCH_CUDNN_V8_API_DISABLED": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }


def is_cuda_initialised():
    """In a process on paper GPUs: whether anything has started the driver, after which a fork cannot use CUDA."""
    return ctypes.CDLL(_LIBRARY).cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def is_cupti_attached():
    """In a process on paper GPUs: whether the profiler's hooks are in the driver, where they slow a real job down."""
    return bool(ctypes.CDLL(_LIBRARY).paperGpuIsCuptiAttached())


def lend_card(seconds, stream=0):
    """In a process on paper GPUs: after the work that is queued, let another process have the card for a time."""
    ctypes.CDLL(_LIBRARY).paperGpuLendCard(ctypes.c_int64(round(seconds * 1e9)), ctypes.c_void_p(stream))


def torchrun(ranks):
    """Return the start of a command that runs ranks, which meet on a free port of the loopback."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]


def _for_each_card(value):
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


@functools.cache
def build():
    """Return the folder with the library. It is compiled once for each version of the sources."""
    sources = sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")])
    headers = importlib.metadata.distribution(_HEADER_PACKAGES[0]).locate_file("nvidia/cu13/include")
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + repr(_FLAGS).encode()).hexdigest()
    folder = BUILDS / digest[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / _LIBRARY).exists():
            units = [source for source in sources if source.suffix == ".cpp"]
            command = ["g++", *_FLAGS, "-isystem", headers, *units, f"-Wl,-soname,{_LIBRARY}", "-ldl", "-lpthread"]
            subprocess.run([*command, "-o", folder / "unfinished"], check=True)
            for name in _OTHER_NAMES:
                (folder / name).unlink(missing_ok=True)
                (folder / name).symlink_to(_LIBRARY)
            (folder / "unfinished").rename(folder / _LIBRARY)
    return folder
