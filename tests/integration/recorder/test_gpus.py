"""Contexts and NVML's processes: the real pynvml on a C stand-in for the driver, and real GPUs where there are two."""

import ctypes.util
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.model.record import AllocatorStats, RecordedContext
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.recorder import record
from tests.support.ddp_jobs import WIDTH, Net, backward, tensor_bytes, window
from tests.support.fake_cuda import FakeCuda, build_driver
from tests.support.gloo import run_ranks

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two real GPUs")
needs_no_driver = pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="a real driver is installed")


def job_with_a_stray_context(libraries, options=None, prepare=None):
    ddp = DistributedDataParallel(Net())
    cuda = FakeCuda(libraries, **(options or {}))
    if prepare:
        prepare()
    cuda.contexts = {1}
    record(ddp)
    with window() as trace:
        for step in range(4):
            backward(ddp)
            if step == 2:
                cuda.contexts.add(0)
    assert cuda.misuses == []
    return trace["record"]


def recorded_with(*arguments):
    return run_ranks(job_with_a_stray_context, 1, *arguments)[0]


def processes_mib(gpu):
    return None if gpu.processes is None else {p.pid: p.size_bytes and p.size_bytes // MIB for p in gpu.processes}


@pytest.mark.parametrize("variant", ["NORMAL", "MPS"])
def test_ordinals_are_joined_to_nvmls_gpus_by_uuid(tmp_path, variant):
    result = recorded_with([build_driver(tmp_path, variant)])
    stray, own, unseen = result.gpus
    assert [(gpu.ordinal, gpu.index, gpu.has_context) for gpu in result.gpus] == [
        (0, 2, True),
        (1, 1, True),
        (None, 0, None),
    ]
    assert [processes_mib(gpu) for gpu in result.gpus] == [{result.pid: 575, 77: 3614}, {result.pid: 3614}, {}]
    assert (stray.used_bytes, stray.total_bytes, unseen.name) == (4189 * MIB, 12288 * MIB, "Made-up GPU")
    assert stray.uuid == "GPU-ab000000-0000-0000-0000-000000000002"
    assert own.context == RecordedContext(stage="startup", iteration=0)
    assert stray.context == RecordedContext(stage="training", iteration=3)
    assert own.allocator == AllocatorStats(
        allocated_bytes=1000 * MIB,
        peak_allocated_bytes=2000 * MIB,
        reserved_bytes=2500 * MIB,
        peak_reserved_bytes=3000 * MIB,
    )
    assert (result.current_device, result.gaps) == (1, ())


@pytest.mark.parametrize(
    ("variant", "expected", "gap"),
    [
        ("NO_PERMISSION", None, "no process list for GPU 2: Insufficient Permissions"),
        ("NO_SIZES", {"self": None, 77: None}, "no sizes for the processes on GPU 2"),
        ("SCRAMBLED", None, "list for GPU 2 is scrambled"),
        ("HOST_PIDS", {4000000: 575, 77: 3614}, None),
        ("OLD_DRIVER", {"self": 575, 77: 3614}, None),
        ("LOST_GPU", {"self": 575, 77: 3614}, None),
    ],
)
def test_what_nvml_withholds_is_unknown_and_the_context_is_still_seen(tmp_path, variant, expected, gap):
    result = recorded_with([build_driver(tmp_path, variant)])
    stray = result.gpus[0]
    assert processes_mib(stray) == (
        expected and {result.pid if pid == "self" else pid: n for pid, n in expected.items()}
    )
    assert (stray.index, stray.has_context) == (2, True)
    assert gap in result.gaps[-1] if gap else result.gaps == ()


def without_pynvml():
    sys.modules["pynvml"] = None


def as_rocm():
    torch.version.hip = "6.4"


def without_the_context_query():
    del torch._C._cuda_hasPrimaryContext


@pytest.mark.parametrize(
    ("prepare", "gap"),
    [pytest.param(None, "NVML Shared Library Not Found", marks=needs_no_driver), (without_pynvml, "`nvidia-ml-py`")],
)
def test_without_nvml_the_contexts_remain(prepare, gap):
    result = recorded_with([], None, prepare)
    assert [(gpu.has_context, gpu.processes, gpu.total_bytes) for gpu in result.gpus] == [(True, None, 12088 * MIB)] * 2
    assert gap in result.gaps[0]


@pytest.mark.parametrize("prepare", [as_rocm, without_the_context_query])
def test_a_context_that_cannot_be_asked_about_is_known_only_from_the_allocator(prepare):
    result = recorded_with([], None, prepare)
    assert [gpu.has_context for gpu in result.gpus[:2]] == [None, True]
    assert "cannot tell" in result.gaps[0]


def test_the_driver_gives_the_uuid_when_torch_does_not(tmp_path):
    libraries = [build_driver(tmp_path, "NORMAL", name) for name in ("libnvidia-ml.so.1", "libcuda.so.1")]
    assert [gpu.index for gpu in recorded_with(libraries, {"has_uuids": False}).gpus] == [2, 1, 0]


def test_a_mig_instance_is_asked_by_its_own_handle(tmp_path):
    result = recorded_with([build_driver(tmp_path, "MIG")], {"host_indices": (2, 3)})
    assert (result.gpus[1].uuid[:4], processes_mib(result.gpus[1])) == ("MIG-", {result.pid: 3614})


def test_an_unmatched_gpu_does_not_appear_twice(tmp_path):
    result = recorded_with([build_driver(tmp_path, "NORMAL")], {"host_indices": (2, 9)})
    assert [(gpu.ordinal, gpu.index) for gpu in result.gpus] == [(0, 2), (1, None)]
    assert "could not be matched" in result.gaps[0]


def job_that_never_initialises_cuda():
    ddp = DistributedDataParallel(Net())
    cuda = FakeCuda()
    record(ddp)
    with window() as trace:
        backward(ddp)
    return trace["record"].gpus, cuda.misuses


def test_nothing_is_asked_of_cuda_before_the_script_initialises_it():
    assert run_ranks(job_that_never_initialises_cuda, 1) == [((), [])]


def job_on_real_gpus(stray):
    rank = dist.get_rank()
    torch.cuda.set_device(rank)
    if stray:
        torch.zeros(1, device="cuda:0")
    ddp = DistributedDataParallel(Net().cuda(), process_group=dist.new_group(backend="nccl"))
    optimizer = torch.optim.Adam(ddp.parameters())
    record(ddp, optimizer)
    with window() as trace:
        ddp(torch.randn(4, WIDTH, device="cuda")).sum().backward()
        optimizer.step()
    afterwards = [torch._C._cuda_hasPrimaryContext(ordinal) for ordinal in (0, 1)]
    return trace["record"], afterwards, torch.cuda.max_memory_allocated()


@needs_two_gpus
@pytest.mark.parametrize("stray", [False, True])
def test_real_gpus_show_the_stray_context_and_the_recorder_makes_none(stray):
    result, afterwards, peak_bytes = run_ranks(job_on_real_gpus, 2, stray)[1]
    assert [gpu.has_context for gpu in result.gpus[:2]] == afterwards == [stray, True]
    assert (result.model_device, result.gpus[1].allocator.peak_allocated_bytes) == (1, peak_bytes)
    assert result.optimizer_bytes == 2 * tensor_bytes(Net().parameters())
    assert result.gpus[1].uuid.startswith(("GPU-", "MIG-"))
    assert result.gpus[1].used_bytes >= result.gpus[1].allocator.reserved_bytes
