import pytest

from tests.support.kineto import NODE, Events
from tests.support.nccl_traces import Job, Rank, build_traces
from tests.support.traces import read_data

GRADIENT = "torch::autograd::AccumulateGrad"


def calls_of(events, **header):
    return read_data(events.document(**header)).collectives


def on_worker(events, name, start_us, end_us, dims=None, thread=7, args=None):
    with events.on_thread(thread):
        events.add("user_annotation", name, start_us, end_us, dims, args)


@pytest.mark.parametrize("record_shapes", [True, False])
def test_an_all_reduce_is_one_call_despite_its_five_events(record_shapes):
    job = Job(world_size=4, record_shapes=record_shapes, ranks={1: Rank(delay_us=50_000)})
    calls = read_data(build_traces(job)[1]).collectives

    assert [call.size_bytes for call in calls] == [4_100_000, 33_570_816, 4_202_496] * 3
    assert {(call.name, call.group, call.group_size, call.caller) for call in calls} == {
        ("nccl:all_reduce", "0", 4, None)
    }
    # The last to arrive never waits: 1.5 times the bytes at 10 GB/s, and 20 µs.
    assert calls[0].duration_us == pytest.approx(635, abs=0.01)


def test_a_group_of_one_has_calls_but_no_times():
    calls = read_data(build_traces(Job(world_size=1, steps=1))[0]).collectives

    assert [(call.start_us, call.end_us) for call in calls] == [(None, None)] * 3


def test_a_kernel_without_a_call_is_communication_but_no_collective():
    events = Events()
    events.operator("aten::add")
    events.kernel("ncclDevKernel_Generic", 0, 9, correlation=77)
    events.kernel("ncclDevKernel_Generic", 20, 25, events.launch())
    trace = read_data(events.document())

    assert (trace.collectives, trace.stray_kernels) == ((), 2)
    assert (trace.communication.end_us - trace.communication.start_us).tolist() == [9, 5]
    assert len(trace.compute.start_us) == 0


@pytest.mark.parametrize("known", [False, True])
def test_a_kernel_that_a_collective_launches_itself_is_its_transfer_unless_a_known_one_is(known):
    events = Events()
    with events.span("c10d::allreduce_", [[[3, 4]]]):
        with events.span("aten::copy_"):
            events.kernel("elementwise_kernel", 100, 101, events.launch())
        events.kernel("acme_ring", 110, 120, events.launch())
        if known:
            events.kernel("ncclDevKernel_Generic", 130, 150, events.launch())
    events.kernel("acme_ring", 200, 204, events.launch())
    trace = read_data(events.document(distributedInfo={"backend": "acme", "rank": 0, "world_size": 2}))

    expected = ("nccl:all_reduce", 20, [1, 10, 4]) if known else ("acme:all_reduce", 10, [1, 4])
    (call,) = trace.collectives
    assert (call.name, call.duration_us, (trace.compute.end_us - trace.compute.start_us).tolist()) == expected


@pytest.mark.parametrize("source", ["record", "label", "kernel", "dispatch"])
def test_the_size_comes_from_whichever_event_has_it(source):
    events, size = Events(), {"Collective name": "allreduce", "In msg nelems": 12, "dtype": "Float"}
    with (
        events.span("c10d::allreduce_", [[[3, 4]]] if source == "dispatch" else None),
        events.span("record_param_comms", args=size if source == "record" else None),
        events.label("nccl:all_reduce", [[3, 4]] if source == "label" else None),
    ):
        events.kernel("ncclKernel_SendRecv", 50, 60, events.launch(), args=size if source == "kernel" else None)
    (call,) = calls_of(events)

    assert (call.elements, call.duration_us) == (12, 10)
    assert call.dtype == (None if source == "dispatch" else "float32")


@pytest.mark.parametrize("labelled_end", [True, False])
def test_batched_sends_and_receives_share_the_batchs_kernel(labelled_end):
    events = Events()
    for dispatch, name, peer in (("c10d::send", "send", {"Dst Rank": 3}), ("c10d::recv_", "recv", {"Src Rank": 1})):
        with events.span(dispatch):
            record = {"Collective name": name, "In msg nelems": 8, "dtype": "Half", "Seq": 4, **peer}
            events.operator("record_param_comms", args=record)
    with events.label("nccl:coalesced" if labelled_end else "my batch"):
        events.kernel("ncclDevKernel_SendRecv", 100, 130, events.launch())

    assert [(c.name, c.peer, c.size_bytes, c.sequence, c.duration_us) for c in calls_of(events)] == [
        ("nccl:send", 3, 16, 4, 30),
        ("nccl:recv", 1, 16, 4, 30),
    ]


def test_a_peer_in_the_label_counts_within_its_group():
    events = Events()
    record = {"Collective name": "send", "Process Group Name": "2"}
    with events.span("record_param_comms", args=record):
        events.operator("nccl:send 0->1")
    (call,) = calls_of(events, distributedInfo={"pg_config": [{"pg_name": "2", "ranks": [4, 6]}]})

    assert (call.name, call.peer) == ("nccl:send", 6)


@pytest.mark.parametrize(
    ("label", "operation"),
    [
        ("nccl:_all_gather_base", "all_gather"),
        ("nccl:reduce_scatter_tensor_coalesced", "reduce_scatter"),
        ("nccl:all_reduce_barrier", "barrier"),
        ("gloo:recvAnySource", "recv"),
        ("xccl:all_to_all", "all_to_all"),
        ("mine:broadcast", "broadcast"),
        ("data:gather", None),
        ("loss:reduce", None),
        ("nccl:warmup", None),
        ("step 3: all_reduce", None),
    ],
)
def test_only_a_backends_labels_are_collectives(label, operation):
    events = Events()
    with events.label(label):
        events.operator("aten::add")
    calls = calls_of(events, distributedInfo={"backend": "cpu:gloo,npu:mine"})

    assert [call.operation for call in calls] == ([operation] if operation else [])


def test_gloo_calls_keep_launch_order_when_workers_start_out_of_order():
    events = Events()
    events.operator("c10d::allreduce_", [[[10]]])
    events.operator("c10d::allreduce_", [[[20]]])
    on_worker(events, "gloo:all_reduce", 52, 72, [[20]])
    on_worker(events, "gloo:all_reduce", 62, 92, [[10]], thread=8)

    assert [(c.launch_us, c.start_us, c.size_bytes) for c in calls_of(events)] == [(0, 60, 40), (4, 50, 80)]


def test_a_lost_gloo_span_leaves_its_call_untimed_and_shifts_no_other():
    events = Events(record_shapes=False)
    for step in range(3):
        with events.label(f"ProfilerStep#{step}"):
            events.operator("c10d::allreduce_")
            if step != 1:
                on_worker(events, "gloo:all_reduce", events.now_us + 1, events.now_us + 11 + step)
            events.now_us += 50

    assert [(call.name, call.duration_us) for call in calls_of(events)] == [
        ("gloo:all_reduce", 10),
        ("gloo:all_reduce", None),
        ("gloo:all_reduce", 12),
    ]


def test_gloo_work_that_outlived_the_profiler_is_untimed():
    events = Events()
    events.operator("c10d::allreduce_")
    on_worker(events, "gloo:all_reduce", 10, 9000, args={"finished": False})

    assert [call.duration_us for call in calls_of(events)] == [None]


def test_gloo_send_barrier_and_gather_as_torch_writes_them():
    events = Events()
    # A send's label starts inside its operator, on the same thread, and lasts until the wait.
    with events.span("c10d::send", [[[100]], [], [], []], {"Concrete Inputs": ["", "", "1", "0"]}):
        events.add("user_annotation", "gloo:send", events.now_us + 1, 200, [[100]])
    events.operator("c10d::barrier", [[1]])
    on_worker(events, "gloo:barrier", 20, 30)
    events.operator("c10d::_allgather_base_", [[200], [100]])
    on_worker(events, "gloo:all_gather", 40, 45, [[100]])

    assert [(c.operation, c.elements, c.output_elements, c.peer, c.duration_us) for c in calls_of(events)] == [
        ("send", 100, None, 1, 197),
        ("barrier", None, None, None, 10),
        ("all_gather", 100, 200, None, 5),
    ]


def test_a_sparse_all_reduce_has_a_shape_but_no_size():
    events = Events()
    events.operator("c10d::allreduce_", [[[1000, 8]]])
    on_worker(events, "gloo:sparse_all_reduce", 10, 20, [[1000, 8]])

    assert [(call.shape, call.size_bytes) for call in calls_of(events)] == [((1000, 8), None)]


def test_the_caller_is_the_innermost_node_unless_that_is_a_gradients_hook():
    events = Events()
    with events.span("SyncBatchNorm"):
        events.operator("nccl:all_gather")
    with events.span(NODE + "SyncBatchNormBackward"), events.span("SyncBatchNormBackward"):
        events.operator("nccl:all_reduce")
    with events.span(NODE + "CheckpointFunctionBackward"), events.span(NODE + GRADIENT):
        with events.span(GRADIENT):
            events.operator("nccl:all_reduce")
        events.operator("nccl:all_reduce")
    events.operator("nccl:all_reduce")

    callers = [call.caller for call in calls_of(events)]
    assert callers == ["SyncBatchNorm", "SyncBatchNormBackward", "AccumulateGrad", None, None]


def test_without_kernels_operators_compute_but_labels_and_calls_do_not():
    events = Events()
    events.add("user_annotation", "my::label", 0, 100)
    events.add("cpu_op", "aten::linear", 10, 30)
    events.add("cpu_op", "aten::addmm", 12, 28)
    events.add("cpu_op", "c10d::allreduce_", 40, 50)
    events.add("cpu_op", "aten::relu", 60, 70)
    on_worker(events, "gloo:all_reduce", 45, 65)
    trace = read_data(events.document())

    assert (trace.compute.start_us.tolist(), trace.compute.end_us.tolist()) == ([10, 60], [30, 70])
    assert (trace.communication.start_us.tolist(), trace.communication.launch_us.tolist()) == ([45], [40])


JOB_OF_EIGHT = {"distributedInfo": {"backend": "nccl", "rank": 0, "world_size": 8}}


def test_symmetric_memory_counts_as_communication():
    events = Events()
    with events.span("symm_mem::multimem_all_reduce_", [[1000], []]):
        correlation = events.launch()
    events.kernel("void (anonymous namespace)::multimem_all_reduce_kernel<float, 16>(float*)", 20, 50, correlation)
    trace = read_data(events.document(**JOB_OF_EIGHT))

    (call,) = trace.collectives
    assert (call.name, call.operation, call.size_bytes) == ("symm_mem::multimem_all_reduce_", "all_reduce", 4000)
    assert (call.duration_us, len(trace.compute.start_us)) == (30, 0)


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        ("ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevComm*)", "nccl:all_reduce"),
        ("ncclDevKernel_Generic(ncclDevComm*)", "nccl:coalesced"),
        ("void vllm::cross_device_reduce_1stage<half, 8>(vllm::RankData*)", "custom:all_reduce"),
        ("void deep_ep::intranode::dispatch<8, 768, 8192>(int4*)", "deep_ep:all_to_all"),
        ("void deep_ep::internode_ll::combine<false, 7168, 9>(void*)", "deep_ep:all_to_all"),
    ],
)
def test_each_communication_kernel_of_a_cuda_graph_is_a_call(kernel, name):
    events = Events()
    events.operator("aten::add")
    graph = events.launch("cudaGraphLaunch")
    for start_us, each in ((20, kernel), (40, "void at::native::reduce_kernel<512, 1>()"), (60, kernel)):
        events.kernel(each, start_us, start_us + 10, graph)
    trace = read_data(events.document(**JOB_OF_EIGHT))

    assert [(call.name, call.duration_us) for call in trace.collectives] == [(name, 10)] * 2
    assert (len(trace.compute.start_us), trace.stray_kernels) == (1, 0)
