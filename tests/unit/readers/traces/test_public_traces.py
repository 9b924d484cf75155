"""Real traces, against figures that other tools and the reducer itself gave."""

import json
from collections import Counter
from functools import cache

import numpy as np
import pytest

from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.trace import ReducerAction
from tests.support.shared import DATA, needs_shared, shared_names
from tests.support.traces import read, traces_in

pytestmark = needs_shared


@cache
def traces_of(folder):
    return traces_in(DATA / folder)


def first_trace(folder):
    return next(iter(traces_of(folder).values()))


@pytest.mark.parametrize("name", shared_names("traces"))
def test_calls_bytes_kernel_time_and_overlap_match_the_published_figures(name):
    expected = json.loads((DATA / "traces/expected.json").read_text())[name]
    traces = traces_of(f"traces/{name}")

    assert {trace.header.world_size for trace in traces.values()} == {expected["world_size"]}
    assert all(trace.complete and trace.has_kernels and not trace.problems for trace in traces.values())
    for rank in expected["ranks"]:
        trace = traces[rank["rank"]]
        calls = [call for call in trace.collectives if call.operation == "all_reduce"]
        communicating = Intervals.union(trace.communication.start_us, trace.communication.end_us)
        overlap_us = Intervals.union(trace.compute.start_us, trace.compute.end_us).overlap_us(communicating)
        assert len(calls) == rank["all_reduce_calls"]
        assert sum(call.size_bytes or 0 for call in calls) == rank.get("all_reduce_bytes", 0)
        assert sum(call.duration_us for call in calls) == pytest.approx(rank["all_reduce_kernel_us"], abs=1)
        assert 100 * overlap_us / communicating.length_us == pytest.approx(rank["overlap_pct"], abs=0.1)


def test_unused_parameters_show_as_zero_fills():
    trace = first_trace("traces/ddp-recsys-a100-ws16-unused-params")
    fills = trace.reducer.tensor[trace.reducer.action == ReducerAction.ZERO_FILL]

    assert len(fills) == 24 * len(trace.steps)
    assert sum(trace.tensors[tensor].elements for tensor in fills[:24]) == 114_656_934


def test_a_call_from_inside_the_accumulation_is_told_from_the_reducers():
    calls = [call for call in first_trace("traces/ddp-recsys-a100-ws8-rank3").collectives if call.elements]
    callers = {call.elements: call.caller for call in calls if call.operation == "all_reduce"}

    assert callers == {45_310_188: "AccumulateGrad", 1_068_160 // 4: None, 17_728_292 // 4: None}


@pytest.mark.parametrize(
    ("folder", "sizes"),
    [
        ("ddp/small_uneven_batch", [2, 6]),
        ("ddp/tinygpt_stack", [2, 2]),
        ("ddp/small_noshapes", [None, None]),
        ("traces/single-resnet50-2020-12", [32]),
    ],
)
def test_batch_sizes(folder, sizes):
    assert [trace.batch_size for trace in traces_of(folder).values()] == sizes


@pytest.mark.parametrize("name", ["small_no_sync", "small_ckpt_reentrant", "small_compile", "small_static"])
def test_each_backward_call_is_one_phase(name):
    config = json.loads((DATA / "ddp" / name / "truth.json").read_text())["config"]
    kinds = Counter(phase.kind for phase in first_trace(f"ddp/{name}").phases)

    assert kinds["backward"] == config["steps"] * config["accumulate"]


def test_each_gradient_of_resnet_belongs_to_a_module_that_can_own_its_shape():
    trace = first_trace("ddp/resnet50_stack")
    owners = Counter(
        (trace.modules[module].rpartition("/")[2].partition("_")[0], len(trace.tensors[tensor].shape))
        for module, tensor in zip(trace.gradients.module, trace.gradients.tensor, strict=True)
    )

    assert owners == {("Conv2d", 4): 53, ("BatchNorm2d", 1): 106, ("Linear", 2): 1, ("Linear", 1): 1}
    assert len(trace.modules) == 53 + 53 + 1


def test_gloo_buckets_are_launched_inside_a_gradients_hook():
    trace = first_trace("ddp/resnet50_stack")
    launches = np.array([call.launch_us for call in trace.collectives if call.operation == "all_reduce"])
    hooks = np.searchsorted(trace.gradients.start_us, launches) - 1

    assert len(launches) == 5
    assert (launches < trace.gradients.end_us[hooks]).all()


def test_rocm_is_recognised():
    assert first_trace("traces/ddp-resnet18-bf16-mi300x-ws8").header.rocm
    assert not first_trace("traces/ddp-resnet50-a100-ws2").header.rocm


@pytest.mark.parametrize(
    ("name", "problems"),
    [("quote", ["repaired"]), ("stackquote", ["repaired"]), ("backslash", []), ("quote_py", [])],
)
def test_what_torch_writes_for_odd_names_is_read(name, problems):
    trace = read(DATA / "odd" / name / "trace.json")

    assert [problem.id for problem in trace.problems] == problems
    assert len(trace.compute.start_us)


@pytest.mark.parametrize("name", ["meta_quote", "meta_tab"])
def test_what_torch_writes_for_odd_metadata_is_read(name):
    trace = read(DATA / "odd" / name / "trace.json")

    assert [problem.id for problem in trace.problems] == ["repaired", "no-operators"]
    assert trace.header.host


def test_a_build_without_kineto_gives_what_it_has():
    trace = read(min((DATA / "odd/built_without_kineto").glob("rank0*")))

    assert [problem.id for problem in trace.problems] == ["legacy-export"]
    assert (len(trace.steps), len(trace.gradients.tensor)) == (4, 40)
    assert Counter(call.name for call in trace.collectives) == {"gloo:all_reduce": 10, "gloo:broadcast": 2}
