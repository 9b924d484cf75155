import numpy as np
import pytest

from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import NO_INDEX, ReducerAction
from tests.support.kineto import NODE, Events
from tests.support.nccl_traces import SHAPES, Job, build_traces
from tests.support.traces import read_data

GRADIENT = "torch::autograd::AccumulateGrad"


def reducer_events(trace):
    pairs = zip(trace.reducer.action, trace.reducer.tensor, strict=True)
    return [(action, trace.tensors[tensor].shape) for action, tensor in pairs]


def test_gradients_come_in_ready_order_with_the_end_of_their_kernels():
    trace = read_data(build_traces(Job(steps=1, dtype="bfloat16"))[0])

    assert [trace.tensors[tensor] for tensor in trace.gradients.tensor] == [Tensor(s, "bfloat16") for s in SHAPES]
    assert np.diff(trace.gradients.device_ready_us) == pytest.approx(32 * 500 / 8)
    assert reducer_events(trace) == [
        (action, shape) for action in (ReducerAction.COPY_IN, ReducerAction.COPY_BACK) for shape in SHAPES
    ]


def test_only_what_the_hook_itself_wrote_is_the_reducers():
    events = Events()
    events.operator("aten::mul", [[1]])
    with events.span(NODE + GRADIENT):
        with events.span(GRADIENT, [[2]]):
            events.operator("aten::copy_", [[3]])
        events.operator("aten::zero_", [[4]])
        events.operator("aten::div_", [[5]])
        with events.span("torch::distributed::reducer::copy_", [[6]]):
            events.operator("aten::copy_", [[7]])
        with events.span("aten::to"):
            events.operator("aten::copy_", [[8]])

    assert reducer_events(read_data(events.document())) == [
        (ReducerAction.ZERO_FILL, (4,)),
        (ReducerAction.COPY_IN, (5,)),
        (ReducerAction.COPY_IN, (6,)),
    ]


def test_an_undefined_gradient_is_not_a_scalar():
    events = Events()
    for types in ([""], ["float"]):
        events.operator(GRADIENT, args={"Input Dims": [[]], "Input type": types})
    trace = read_data(events.document())

    assert trace.gradients.tensor.tolist() == [NO_INDEX, 0]
    assert trace.tensors == (Tensor((), "float32"),)


def test_the_oldest_dialect_has_shapes_without_types():
    event = {"cat": "Operator", "name": GRADIENT, "tid": "7", "ts": 10, "dur": 4}
    trace = read_data([{**event, "args": {"Input dims": [[1000]], "Input type": []}}])

    assert trace.tensors == (Tensor((1000,), None),)
    assert (trace.gradients.end_us.tolist(), np.isnan(trace.gradients.device_ready_us).all()) == ([4], True)


def test_a_gradient_belongs_to_the_module_whose_operator_made_its_node():
    events = Events()

    def module(name):
        return events.span(f"nn.Module: {name}", cat="python_function")

    with module("DistributedDataParallel_0"), module("Net_0"):
        for number in range(2):
            # Makes no node, so it shows the number that the next one gets.
            events.operator("aten::to", args={"Sequence number": number})
            with module(f"Linear_{number}"):
                events.operator("aten::linear", args={"Sequence number": number})
    with events.on_thread(2):
        for number in (1, 0, 55):
            events.operator(NODE + "AddmmBackward0", args={"Sequence number": number, "Fwd thread id": 1})
            with events.span(NODE + GRADIENT):
                events.operator(GRADIENT, [[4]])
    trace = read_data(events.document())

    assert trace.modules == ("Net_0/Linear_1", "Net_0/Linear_0")
    assert trace.gradients.module.tolist() == [0, 1, NO_INDEX]
