"""Contexts and NVML's processes, as the recorder reads them on paper GPUs. scripts/test-gpu does so on real ones."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.recorder import record
from tests.support import paper_gpu
from tests.support.ddp_jobs import WIDTH, Net, backward, tensor_bytes, window
from tests.support.gloo import run_ranks

pytestmark = paper_gpu.needs_paper_gpu
MIB = 1 << 20
CARD_MIB = 12000
#: A context, and the allocator's first segment of small blocks.
STRAY_MIB = paper_gpu.CONTEXT_MIB + 2


def contexts_here():
    return [torch._C._cuda_hasPrimaryContext(ordinal) for ordinal in range(torch.cuda.device_count())]


def job_with_a_stray_context(prepare):
    """Of three cards it trains on NVML's 1, and in its third step touches NVML's 2, which is its own ordinal 0."""
    torch.cuda.set_device(1)
    ddp = DistributedDataParallel(Net().cuda())
    if prepare:
        prepare()
    record(ddp)
    with window() as trace:
        for step in range(4):
            ddp(torch.ones(4, WIDTH, device="cuda")).sum().backward()
            if step == 2:
                torch.zeros(1, device="cuda:0")
    return trace["record"], torch.cuda.memory_stats(1), str(torch.cuda.get_device_properties(0).uuid)


def run_with(*quirks, prepare=None):
    gpus = {"cards": 3, "mib": CARD_MIB, "quirks": quirks, "visible": "2,1"}
    return run_ranks(job_with_a_stray_context, 1, prepare, gpus=gpus, backend="nccl")[0]


def recorded_with(*quirks, prepare=None):
    return run_with(*quirks, prepare=prepare)[0]


def processes_mib(gpu):
    return None if gpu.processes is None else {p.pid: p.size_bytes and p.size_bytes // MIB for p in gpu.processes}


@pytest.mark.parametrize("quirks", [(), ("mps",)], ids=["plain", "mps"])
def test_ordinals_are_joined_to_nvmls_gpus_by_uuid(quirks):
    result, stats, stray_uuid = run_with(*quirks)
    stray, own, unseen = result.gpus
    own_mib = paper_gpu.CONTEXT_MIB + paper_gpu.COMMUNICATOR_MIB + stats["reserved_bytes.all.current"] // MIB
    assert [(gpu.ordinal, gpu.index, gpu.has_context) for gpu in result.gpus] == [
        (0, 2, True),
        (1, 1, True),
        (None, 0, None),
    ]
    assert [processes_mib(gpu) for gpu in result.gpus] == [{result.pid: STRAY_MIB}, {result.pid: own_mib}, {}]
    assert (stray.uuid, stray.total_bytes, unseen.name) == (f"GPU-{stray_uuid}", CARD_MIB * MIB, paper_gpu.NAME)
    assert [(gpu.context.stage, gpu.context.iteration) for gpu in (own, stray)] == [("startup", 0), ("training", 3)]
    assert (own.allocator.peak_allocated_bytes, own.allocator.peak_reserved_bytes) == (
        stats["allocated_bytes.all.peak"],
        stats["reserved_bytes.all.peak"],
    )
    assert (result.current_device, result.gaps) == (1, ())


@pytest.mark.parametrize(("quirks", "more_mib"), [(["reserved"], 0), (["reserved", "old_driver"], 200)])
def test_what_the_driver_reserves_is_not_counted_as_used_where_nvml_tells_it_apart(quirks, more_mib):
    assert recorded_with(*quirks).gpus[0].used_bytes == (STRAY_MIB + more_mib) * MIB


@pytest.mark.parametrize(
    ("quirk", "sizes_mib", "gap"),
    [
        ("no_permission", None, "no process list for GPU 2: Insufficient Permissions"),
        ("no_sizes", [None], "no sizes for the processes on GPU 2"),
        ("scrambled", None, "list for GPU 2 is scrambled"),
        ("host_pids", [STRAY_MIB], None),
        ("old_driver", [STRAY_MIB], None),
        ("lost_gpu", [STRAY_MIB], None),
    ],
)
def test_what_nvml_withholds_is_unknown_and_the_context_is_still_seen(quirk, sizes_mib, gap):
    result = recorded_with(quirk)
    stray = result.gpus[0]
    processes = processes_mib(stray)
    assert (processes and list(processes.values())) == sizes_mib
    assert (result.pid in (processes or ())) == (quirk in ("no_sizes", "old_driver", "lost_gpu"))
    assert (stray.index, stray.has_context) == (2, True)
    assert gap in result.gaps[-1] if gap else result.gaps == ()


def without_pynvml():
    sys.modules["pynvml"] = None


@pytest.mark.parametrize(
    ("quirks", "prepare", "gap"), [(["no_nvml"], None, "Driver Not Loaded"), ([], without_pynvml, "`nvidia-ml-py`")]
)
def test_without_nvml_the_contexts_remain(quirks, prepare, gap):
    result = recorded_with(*quirks, prepare=prepare)
    assert [(gpu.has_context, gpu.processes, gpu.total_bytes) for gpu in result.gpus] == [
        (True, None, CARD_MIB * MIB)
    ] * 2
    assert gap in result.gaps[0]


def as_rocm():
    torch.version.hip = "6.4"


def without_the_context_query():
    del torch._C._cuda_hasPrimaryContext


def job_with_an_idle_context(prepare):
    torch.cuda.set_device(0)
    torch.cuda.set_device(1)
    ddp = DistributedDataParallel(Net().cuda())
    prepare()
    record(ddp)
    with window() as trace:
        ddp(torch.ones(4, WIDTH, device="cuda")).sum().backward()
    return trace["record"]


@pytest.mark.parametrize("prepare", [as_rocm, without_the_context_query])
def test_a_context_that_cannot_be_asked_about_is_known_only_from_the_allocator(prepare):
    (result,) = run_ranks(job_with_an_idle_context, 1, prepare, gpus={}, backend="nccl")
    assert [gpu.has_context for gpu in result.gpus] == [None, True]
    assert "cannot tell" in result.gaps[0]


def as_torch_2_4():
    """Its properties of a device have no UUID."""
    properties = SimpleNamespace(name=paper_gpu.NAME, total_memory=CARD_MIB * MIB, uuid=None)
    torch.cuda.get_device_properties = lambda _: properties


def test_the_driver_gives_the_uuid_when_torch_does_not():
    assert [gpu.index for gpu in recorded_with(prepare=as_torch_2_4).gpus] == [2, 1, 0]


def test_a_mig_instance_is_asked_by_its_own_handle():
    result, _, uuid = run_with("mig")
    assert (result.gpus[0].uuid, processes_mib(result.gpus[0])) == (f"MIG-{uuid}", {result.pid: STRAY_MIB})


def test_an_unmatched_gpu_does_not_appear_twice():
    result = recorded_with("mig", "no_permission")
    assert [(gpu.ordinal, gpu.index) for gpu in result.gpus] == [(0, None), (1, 1)]
    assert "could not be matched" in result.gaps[-1]


def job_on_the_cpu():
    ddp = DistributedDataParallel(Net())
    record(ddp)
    with window() as trace:
        backward(ddp)
    return trace["record"].gpus, torch.cuda.is_initialized(), contexts_here()


def test_a_job_on_the_cpu_of_a_host_with_gpus_gets_no_context():
    assert run_ranks(job_on_the_cpu, 1, gpus={}) == [((), False, [False, False])]


def record_before_choosing_a_gpu():
    record(DistributedDataParallel(Net()))
    return paper_gpu.is_cuda_initialised()


def test_the_driver_is_not_started_before_the_script_starts_it():
    assert run_ranks(record_before_choosing_a_gpu, 1, gpus={}) == [False]


def job_on_nccl(has_stray):
    torch.cuda.set_device(dist.get_rank())
    if has_stray:
        torch.zeros(1, device="cuda:0")
    ddp = DistributedDataParallel(Net().cuda())
    optimizer = torch.optim.Adam(ddp.parameters())
    record(ddp, optimizer)
    with window() as trace:
        ddp(torch.randn(4, WIDTH, device="cuda")).sum().backward()
        optimizer.step()
    return trace["record"], contexts_here()


@pytest.mark.parametrize("has_stray", [False, True])
def test_each_rank_sees_the_other_on_nvmls_list_and_the_recorder_makes_no_context(has_stray):
    (first, _), (result, afterwards) = run_ranks(job_on_nccl, 2, has_stray, gpus={}, backend="nccl")
    assert [gpu.has_context for gpu in result.gpus] == afterwards == [has_stray, True]
    assert processes_mib(result.gpus[0]).keys() == ({first.pid, result.pid} if has_stray else {first.pid})
    assert (result.model_device, result.optimizer_bytes) == (1, 2 * tensor_bytes(Net().parameters()))
