"""What only a GPU's trace has: calls that name their process group, and kernels that wait for other ranks."""

import io
import json

import pytest

from ddp_buckets_plugin.readers.traces.reader import read_trace
from tests.support.kineto import NODE, Events
from tests.support.planning import analyse
from tests.support.traces import make_run

GRADIENT = "torch::autograd::AccumulateGrad"
#: By name: the description, and the members as rank 0 sees them.
GROUPS = {
    "0": ("default_pg", list(range(32))),
    "1": ("mesh_dp_shard", [0, 2, 4, 6]),
    "2": ("mesh_dp_replicate", [0, 8]),
    "3": ("mesh_tp", [0, 1]),
    "4": ("mesh_pp", [0, 16]),
}


def call(events, operation, elements, output, group, size, end_us=None, dtype="BFloat16", values=None):
    details = {"Collective name": operation, "dtype": dtype, "In msg nelems": elements, "Out msg nelems": output}
    details |= {"Group size": size, "Process Group Name": group}
    with (
        events.span(f"c10d::{operation}_", [[[elements]]], values and {"Concrete Inputs": values}),
        events.span("record_param_comms", [[[elements]]], details),
        events.label(f"nccl:{operation}", [[elements]]),
    ):
        correlation = events.launch()
    start_us, events.now_us = events.now_us, end_us or events.now_us + 50
    events.kernel("ncclDevKernel_Generic", start_us, events.now_us, correlation, stream=20, args=details)


def work(events, name, time_us=100, dims=None):
    with events.span(name, dims):
        correlation = events.launch()
        events.kernel("gemm", events.now_us, events.now_us + time_us, correlation)
        events.now_us += time_us


def report_of(ranks, world_size, groups):
    listed = [{"pg_name": k, "pg_desc": v[0], "pg_size": len(v[1]), "ranks": v[1]} for k, v in groups.items()]
    traces = {}
    for rank, events in enumerate(ranks):
        job = {"backend": "nccl", "rank": rank, "world_size": world_size, "pg_config": listed}
        traces[rank] = read_trace(io.BytesIO(json.dumps(events.document(distributedInfo=job)).encode()), f"{rank}.json")
    return analyse(make_run(traces, world_size, "job")).report


def hybrid_fsdp2(record_shapes):
    """One unit with a 10 × 8 weight, padded to 12 rows, which is kept in float32 and sent in bfloat16."""
    events = Events(record_shapes=record_shapes, element_type="c10::BFloat16")
    with events.label("ProfilerStep#3"):
        with events.label("FSDP::all_gather (layers.0)"):
            call(events, "_allgather_base", 24, 96, "1", 4)
        work(events, "aten::linear", dims=[[4, 8], [10, 8]])
        # It has the size of the unit, so only its group tells it apart.
        call(events, "allreduce", 96, 96, "3", 2)
        call(events, "send", 40, 40, "4", 2)
        work(events, NODE + "MmBackward0")
        with events.span(NODE + GRADIENT):
            events.operator(GRADIENT, [[10, 8]])
        with (
            events.span(NODE + "RegisterPostBackwardFunctionBackward"),
            events.label("FSDP::post_backward_reduce (layers.0)"),
        ):
            call(events, "_reduce_scatter_base", 96, 24, "1", 4)
            call(events, "allreduce", 24, 24, "2", 2)
            events.operator("aten::copy_", [[24], [24]], {"Input type": ["float", "c10::BFloat16"]})
        with events.label("Optimizer.step#AdamW.step"):
            work(events, "aten::_fused_adamw_", dims=[[]])
    return report_of([events], 32, GROUPS)


def test_each_group_gives_its_calls_their_purpose():
    report = hybrid_fsdp2(record_shapes=True)
    memory = report.ranks[0].memory
    roles = {(row.name, role.role) for row in report.ranks[0].communication for role in row.roles}

    assert roles == {
        ("nccl:_allgather_base", "unit_gather"),
        ("nccl:_reduce_scatter_base", "unit_reduce"),
        ("nccl:allreduce", "replica_reduce"),
        ("nccl:allreduce", "tensor_parallel"),
        ("nccl:send", "pipeline_parallel"),
    }
    assert (report.sharding.ranks, report.sharding.replicas, report.sync.status) == (4, 2, "synced")
    assert [(unit.name, unit.bytes) for unit in report.buckets.observed] == [("layers.0", 96 * 2)]
    assert (memory.parameter_bytes, memory.optimizer_bytes) == (24 * 4, 2 * 24 * 4)


def test_without_shapes_the_units_have_sizes_but_a_shards_type_is_not_guessed():
    report = hybrid_fsdp2(record_shapes=False)

    assert [unit.bytes for unit in report.buckets.observed] == [96 * 2]
    assert report.ranks[0].memory.parameter_bytes is None


def zero_rank(rank, pause_us, update_us):
    """Rank 0 alone pauses before its update, and takes ``update_us`` over it. Steps are 100 ms apart."""
    events = Events(pid=1000 + rank)
    for step in range(8):
        events.now_us = began_us = step * 100_000
        with events.label(f"ProfilerStep#{step + 3}"):
            with events.label("DistributedDataParallel.forward"):
                work(events, "aten::linear", 10_000, [[4, 8], [10, 8]])
            work(events, NODE + "MmBackward0", 20_000)
            with events.span(NODE + GRADIENT):
                events.operator(GRADIENT, [[10, 8]])
                call(events, "allreduce", 80, 80, "0", 2, began_us + 31_000, "Float")
            work(events, "aten::sum", 10 if rank else 10 + pause_us)
            with events.label("Optimizer.step#ZeroRedundancyOptimizer.step"):
                work(events, "aten::add_", 10 if rank else update_us, [[10, 8]])
                call(events, "broadcast", 80, 80, "0", 2, began_us + 99_000, "Float", ["", "", "0", "0"])
    return events


@pytest.mark.parametrize(("pause_us", "update_us", "is_late"), [(0, 65_000, False), (60_000, 5_000, True)])
def test_a_larger_share_of_zeros_update_makes_no_straggler_but_a_pause_before_it_does(pause_us, update_us, is_late):
    report = report_of([zero_rank(rank, pause_us, update_us) for rank in range(2)], 2, {"0": ("default_pg", [0, 1])})

    assert report.strategy == "zero_redundancy"
    assert [one.ranks for one in report.findings if "straggler" in one.id] == [(0,)] * is_late
