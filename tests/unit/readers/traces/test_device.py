import json

import numpy as np
import pytest

from ddp_buckets_plugin.model.causes import Place
from ddp_buckets_plugin.model.trace import Activity
from ddp_buckets_plugin.readers.traces.device import without_blocking_calls
from tests.support.kineto import Events
from tests.support.traces import read_data


def test_work_beside_no_blocking_call_is_kept_from_its_first_operator():
    start_us, end_us = np.array([10.0, 30.0]), np.array([20.0, 40.0])

    kept = without_blocking_calls(Activity(start_us, end_us, start_us, np.zeros(2, np.int32)), [])

    assert (kept.start_us.tolist(), kept.end_us.tolist()) == ([10, 30], [20, 40])


def trace_of(events):
    return read_data(json.dumps(events.document()).encode())


def test_nccls_host_callbacks_are_not_launches_whose_kernels_were_lost():
    """NCCL launches one before each kernel under ``CUDA_LAUNCH_BLOCKING=1``, and beside CUDA graphs."""
    events = Events()
    with events.label("ProfilerStep#1"):
        for _ in range(8):
            with events.span("c10d::allreduce_"):
                events.launch("cudaLaunchHostFunc")
                events.kernel("ncclDevKernel_AllReduce", events.now_us + 5, events.now_us + 9, events.launch())

    trace = trace_of(events)

    assert (trace.problems, len(trace.communication.start_us)) == ((), 8)


@pytest.mark.parametrize(
    ("category", "name", "has_stacks"),
    [("overhead", "Activity Buffer Request", False), ("python_function", "train.py(9): main", True)],
)
def test_the_profilers_own_notes_are_no_python_stacks(category, name, has_stacks):
    events = Events()
    events.operator("aten::mm")
    events.add(category, name, 0, 50_000)

    assert trace_of(events).has_stacks == has_stacks


@pytest.mark.parametrize("iterator", ["_MultiProcessingDataLoaderIter", "_StatefulMultiProcessingDataLoaderIter"])
def test_the_wait_for_new_workers_is_the_start_of_an_epoch_under_torchdatas_loader_too(iterator):
    events = Events()
    events.add("user_annotation", "ProfilerStep#1", 0, 90_000)
    events.operator("aten::random_")
    events.add("user_annotation", f"enumerate(DataLoader)#{iterator}.__next__", 100, 80_000)

    assert Place("epoch_start") in trace_of(events).holdups.places
