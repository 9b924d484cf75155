import pytest

from tests.support.kineto import NODE, Events
from tests.support.nccl_traces import Job, Rank, build_traces
from tests.support.traces import read_data

FORWARD = "DistributedDataParallel.forward"
UPDATE = "Optimizer.step#AdamW.step"


def backward(events, nodes=2):
    for _ in range(nodes):
        with events.span(NODE + "MulBackward0"):
            events.operator("aten::mul")


def kinds(events):
    return [phase.kind for phase in read_data(events.document()).phases]


def test_a_ddp_step_has_its_phases_in_order_with_their_kernels():
    trace = read_data(build_traces(Job(steps=2, first_step=7))[0])
    *_, forward, backward_pass, update = first = trace.phases[:5]

    assert [step.number for step in trace.steps] == [7, 8]
    assert [phase.kind for phase in first] == ["input", "zero_grad", "ddp_forward", "backward", "optimizer"]
    assert forward.device_end_us - forward.device_start_us == pytest.approx(32 * 250)
    assert backward_pass.device_end_us - backward_pass.device_start_us == pytest.approx(32 * 500)
    assert (update.label, first[0].device_start_us) == ("SGD", None)


def test_backward_calls_are_apart_where_the_training_thread_ran_between_them():
    events = Events()
    with events.label("ProfilerStep#0"):
        for _ in range(3):
            events.operator("aten::linear")
            with events.on_thread(2):
                backward(events)

    assert kinds(events) == ["backward"] * 3


def test_other_threads_and_reentrant_nodes_do_not_split_a_backward():
    events = Events()
    with events.label("ProfilerStep#0"):
        backward(events)
        with events.on_thread(9):
            events.operator("aten::pin_memory")
        with events.span(NODE + "CheckpointFunctionBackward"):
            events.operator("aten::linear")
            events.operator("aten::ones_like")
            backward(events)
        backward(events)

    assert kinds(events) == ["backward"]


def test_nested_wrappers_are_each_listed_and_nested_optimizers_once():
    events = Events()
    with events.label(FORWARD), events.label(FORWARD):
        events.operator("aten::linear")
    with events.label("Optimizer.step#ZeroRedundancyOptimizer.step"), events.label(UPDATE):
        events.operator("aten::add_")

    assert kinds(events) == ["ddp_forward", "ddp_forward", "optimizer"]


def test_an_optimizer_with_a_closure_starts_after_its_backward():
    events = Events()
    with events.label(UPDATE):
        backward(events)
        events.operator("aten::add_")
    backward_pass, update = read_data(events.document()).phases

    assert (update.kind, update.start_us) == ("optimizer", backward_pass.end_us)


def test_without_marks_steps_end_with_their_last_optimizer():
    events, ends = Events(), []
    for _ in range(3):
        events.operator("aten::ones_like")
        backward(events)
        for _ in range(2):
            events.operator(UPDATE)
        ends.append(events.now_us - 2)
    trace = read_data(events.document())

    assert not trace.has_step_marks
    assert [(step.number, step.end_us) for step in trace.steps] == list(enumerate(ends))


def test_without_marks_or_an_optimizer_each_forward_after_a_backward_opens_a_step():
    events = Events()
    for _ in range(3):
        events.operator(FORWARD)
        backward(events)

    assert len(read_data(events.document()).steps) == 3


@pytest.mark.parametrize(("last_has_work", "numbers"), [(True, [3, 4]), (False, [3])])
def test_an_empty_last_step_is_dropped(last_has_work, numbers):
    events = Events()
    with events.label("ProfilerStep#3"):
        events.operator("aten::add")
    with events.label("ProfilerStep#4"):
        if last_has_work:
            events.operator("aten::add")

    assert [step.number for step in read_data(events.document()).steps] == numbers


def test_a_last_step_that_only_replays_a_graph_is_kept():
    events = Events()
    for number in (3, 4):
        with events.label(f"ProfilerStep#{number}"):
            correlation = events.launch("cudaGraphLaunch")
        events.kernel("gemm", events.now_us, events.now_us + 1, correlation)

    assert [step.number for step in read_data(events.document()).steps] == [3, 4]


@pytest.mark.parametrize(
    ("layer", "dims", "size"),
    [
        ("aten::conv2d", [[6, 3, 8, 8], [16, 3, 3, 3]], 6),
        ("aten::embedding", [[5000, 64], [6, 128]], 6),
        ("aten::embedding", [[5000, 64], [128]], None),
        ("aten::lstm", [[128, 6, 64]], None),
    ],
)
def test_the_batch_size_is_that_of_the_first_layers_data(layer, dims, size):
    events = Events()
    events.operator("aten::conv2d", [[99, 3, 8, 8]])
    with events.label(FORWARD):
        events.operator(layer, dims)
        events.operator("aten::linear", [[768, 64], [64, 64]])

    assert read_data(events.document()).batch_size == size


def test_data_parallel_has_the_whole_batch_and_kernels_on_every_gpu():
    (document,) = build_traces(Job(data_parallel=True, world_size=4, ranks={0: Rank(batch_size=48)}))
    trace = read_data(document)

    assert trace.batch_size == 48
    assert set(trace.compute.device) == {0, 1, 2, 3}
    assert trace.collectives == ()


@pytest.mark.parametrize(("name", "compiled"), [("Torch-Compiled Region: 0/1", True), ("MyCompiledFunction", False)])
def test_a_compiled_region_is_noticed(name, compiled):
    events = Events()
    events.operator(name)

    assert read_data(events.document()).compiled == compiled
