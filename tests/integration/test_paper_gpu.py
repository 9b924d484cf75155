"""The paper GPU itself: what other tests rely on, against torch's CUDA API and plain arithmetic."""

import os
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.profiler import profile, schedule

from tests.support import paper_gpu
from tests.support.ddp_jobs import exported
from tests.support.gloo import run_ranks

pytestmark = paper_gpu.needs_paper_gpu
MIB = 1 << 20


def exchange():
    rank = dist.get_rank()
    torch.cuda.set_device(rank)
    total, objects = torch.full((3,), rank + 1.0, device="cuda"), [None, None]
    dist.all_reduce(total)
    dist.all_gather_object(objects, {"rank": "x" * (1 + 20 * rank)})
    return total.tolist(), objects


def test_small_messages_and_python_objects_reach_the_other_ranks():
    expected = ([3.0] * 3, [{"rank": "x"}, {"rank": "x" * 21}])
    assert run_ranks(exchange, 2, gpus={}, backend="nccl") == [expected] * 2


def all_reduce_kernel_us(size_bytes):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    values = torch.empty(size_bytes // 4, device="cuda")
    with profile() as profiler:
        dist.all_reduce(values)
        torch.cuda.synchronize()
    (kernel,) = [event for event in exported(profiler)["traceEvents"] if event.get("cat") == "kernel"]
    return kernel["dur"]


def test_the_last_rank_to_reach_an_all_reduce_spends_the_transfer_time_in_it():
    # Between two ranks the bus carries the buffer once, and 1 GB takes 250 ms at 4 GB/s.
    durations_us = run_ranks(all_reduce_kernel_us, 2, 10**9, gpus={"link_gbytes": 4}, backend="nccl")
    assert min(durations_us) == pytest.approx(250_000, rel=0.01)


@pytest.mark.thorough
def test_between_two_hosts_it_takes_the_networks_time_and_nccls_log_names_them(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("NCCL_DEBUG_FILE", str(tmp_path / "%h.log"))

    durations_us = run_ranks(all_reduce_kernel_us, 2, 10**9, gpus={"network_gbytes": 8}, hosts=2, backend="nccl")

    assert min(durations_us) == pytest.approx(125_000, rel=0.01)
    assert "1[0] -> 0[0] [send] via NET/IB/0" in (tmp_path / "paper-host-1.log").read_text()


def fill_a_shared_card():
    held = torch.empty(100 * MIB, dtype=torch.uint8, device="cuda:0")
    dist.barrier()
    free_bytes, _ = torch.cuda.mem_get_info()
    with pytest.raises(torch.OutOfMemoryError) as failure:
        held.new_empty(1000 * MIB)
    return free_bytes, str(failure.value), os.getpid()


def test_processes_share_a_card_and_torchs_message_names_them():
    (free_bytes, message, _), (_, _, other_pid) = run_ranks(fill_a_shared_card, 2, gpus={"mib": 2000})
    assert free_bytes == (2000 - 2 * (paper_gpu.CONTEXT_MIB + 100)) * MIB
    assert f"Process {other_pid} has 514.00 MiB memory in use" in message


def wait_during_a_capture():
    with pytest.raises(RuntimeError) as failure, torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.cuda.synchronize()
    return str(failure.value.__context__)


def test_a_wait_during_a_capture_fails():
    (message,) = run_ranks(wait_during_a_capture, 1, gpus={})
    assert "not permitted when stream is capturing" in message


def profile_twice(teardown):
    os.environ["TEARDOWN_CUPTI"] = teardown
    values, seen = torch.zeros(8, device="cuda"), []
    for _ in range(2):
        with profile() as profiler:
            values.add_(1)
        # Kineto detaches in a later call of the runtime, once a thread of its own has asked for that.
        for _ in range(100):
            values.add_(1)
            time.sleep(0.005)
        kernels = sum(event.get("cat") == "kernel" for event in exported(profiler)["traceEvents"])
        seen.append((kernels, paper_gpu.is_cupti_attached()))
    return seen


@pytest.mark.parametrize(("teardown", "stays_attached"), [("0", True), ("1", False)])
def test_cupti_stays_attached_unless_it_is_torn_down_and_serves_a_second_profiler(teardown, stays_attached):
    assert run_ranks(profile_twice, 1, teardown, gpus={}) == [[(1, stays_attached)] * 2]


def profile_steps_of_100_kernels():
    values = torch.zeros(8, device="cuda")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with profile(schedule=schedule(wait=0, warmup=1, active=8, repeat=1)) as profiler:
            for _ in range(9):
                for _ in range(100):
                    values.add_(1)
                profiler.step()
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(("records", "is_stopped"), [(1000, True), (5000, False)])
def test_torch_stops_collecting_when_cuptis_buffer_is_full(records, is_stopped):
    (messages,) = run_ranks(profile_steps_of_100_kernels, 1, gpus={"cupti_records": records})
    assert ("collection was stopped early" in messages) == is_stopped
