"""The recorder changes nothing about the job. Each test runs the same job with and without it."""

import copy
import gc
import io
import logging
import math
import threading
import warnings
import weakref
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.model.labels import RECORDER_LABEL
from ddp_buckets_plugin.recorder import record
from tests.support.ddp_jobs import CAP_MB, Net, backward, reducer_buckets, train_step, window
from tests.support.gloo import run_ranks
from tests.support.layouts import recorded


def seeded_job(net=None, cap_mb=CAP_MB):
    torch.manual_seed(dist.get_rank())
    ddp = DistributedDataParallel(Net() if net is None else net, bucket_cap_mb=cap_mb)
    return ddp, torch.optim.AdamW(ddp.parameters())


def blocking_hook(_state, bucket):
    """It keeps all work on the training thread, where the count of operators does not depend on a race."""
    dist.all_reduce(bucket.buffer().div_(dist.get_world_size()))
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def observed_training(with_recorder):
    ddp, optimizer = seeded_job()
    with window(profile_memory=True, record_shapes=True) as trace:
        if with_recorder:
            record(ddp, optimizer)
        ddp.register_comm_hook(None, blocking_hook)
        for _ in range(7):
            train_step(ddp, optimizer)
    events = [event for event in trace["traceEvents"] if event.get("tid") == threading.get_native_id()]
    # The fingerprints are taken as the window closes, after the last step.
    closing_us = min((event["ts"] for event in events if event["name"] == RECORDER_LABEL), default=math.inf)
    events = [event for event in events if event.get("ts", 0) < closing_us]
    assert not [event for event in trace["traceEvents"] if "c10d" in event["name"] and event["ts"] >= closing_us]
    operators = Counter(event["name"] for event in events if event.get("cat") in ("cpu_op", "user_annotation"))
    allocations = Counter(event["args"]["Bytes"] for event in events if event["name"] == "[memory]")
    return ddp.state_dict(), operators, {size: n for size, n in allocations.items() if size > 0}, trace["record"]


def test_weights_operators_collectives_and_allocations_are_identical_and_the_comm_hook_stays_free():
    for plain, watched in zip(*(run_ranks(observed_training, 2, flag) for flag in (False, True)), strict=True):
        torch.testing.assert_close(watched[0], plain[0], rtol=0, atol=0)
        assert plain[1]["c10d::allreduce_"] > 7
        assert watched[1] == plain[1]
        assert watched[2] == plain[2] != {}
        assert (plain[3], watched[3].wrappers[0].comm_hook) == (None, "blocking_hook")


def copies():
    ddp, optimizer = seeded_job()
    record(ddp, optimizer)
    saved = io.BytesIO()
    with window():
        backward(ddp)  # This leaves the hooks that learn the ready order on the parameters.
    optimizer.zero_grad()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.save({"wrapper": ddp, "module": ddp.module, "state": ddp.state_dict(), "optimizer": optimizer}, saved)
    saved.seek(0)
    models = [copy.deepcopy(ddp), torch.load(saved, weights_only=False)["wrapper"], ddp]
    for model in models:
        torch.manual_seed(0)
        backward(model)
    return saved.getvalue(), [model.module.head.weight.grad for model in models]


def test_pickles_and_deep_copies_train_and_hold_nothing_of_ours():
    ((pickled, gradients),) = run_ranks(copies, 1)
    assert b"DistributedDataParallel" in pickled
    assert b"ddp_buckets_plugin" not in pickled
    assert all(torch.equal(gradient, gradients[-1]) for gradient in gradients)


def freed_at_once():
    ddp, optimizer = seeded_job()
    record(ddp, optimizer)
    with window():
        train_step(ddp, optimizer)
    references = [weakref.ref(each) for each in (ddp, optimizer, ddp.module.head.weight)]
    del ddp, optimizer
    gc.collect()
    return [reference() is None for reference in references]


def test_the_recorder_keeps_neither_the_model_nor_the_optimizer_alive():
    assert run_ranks(freed_at_once, 1) == [[True, True, True]]


def sabotaged(target):
    def fail(*args, **kwargs):
        raise RuntimeError("broken on purpose")

    logged = io.StringIO()
    logging.getLogger("ddp_buckets_plugin").addHandler(logging.StreamHandler(logged))
    ddp, optimizer = seeded_job()
    pytest.MonkeyPatch().setattr(target, fail)
    record(ddp, optimizer)
    with window() as trace:
        for _ in range(3):
            train_step(ddp, optimizer)
    return trace["record"], logged.getvalue()


@pytest.mark.parametrize(
    ("target", "subject"),
    [
        ("torch.nn.parallel.DistributedDataParallel._get_ddp_logging_data", "the reducer's buckets"),
        ("torch.Tensor.register_post_accumulate_grad_hook", "the order in which gradients become ready"),
        ("ddp_buckets_plugin.recorder.internals.local_tensors", "the optimizer"),
        ("ddp_buckets_plugin.recorder.gpus._ordinals", "the GPUs"),
    ],
)
def test_a_failure_costs_one_part_of_the_record_and_is_logged_once(target, subject):
    ((result, logged),) = run_ranks(sabotaged, 1, target)
    sentence = f"Could not record {subject}: RuntimeError: broken on purpose"
    assert (result.gaps, logged) == ((sentence,), f"DDP Buckets: {sentence}\n")
    assert (len(result.wrappers[0].parameters), result.iteration) == (12, 3)


def test_training_goes_on_when_the_trace_takes_no_metadata():
    ((result, logged),) = run_ranks(sabotaged, 1, "ddp_buckets_plugin.recorder.internals.add_trace_metadata")
    assert result is None
    assert "Could not record anything in the trace" in logged


def wrong_arguments():
    record(None, optimizer="adam")
    with window() as trace:
        backward(Net())
    return trace["record"]


def test_wrong_arguments_are_named_and_raise_nothing():
    (result,) = run_ranks(wrong_arguments, 1)
    assert result.wrappers == ()
    assert "expected a module, not NoneType" in result.gaps[0]
    assert "expected an optimizer, not str" in result.gaps[1]


def compiled_training(style, with_recorder):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(len(graph.graph.nodes))
        return graph.forward

    torch._dynamo.config.error_on_recompile = True
    if style == "python_reducer":
        torch._dynamo.config.optimize_ddp = "python_reducer"
    torch.manual_seed(0)
    net = torch.compile(Net(), backend=backend, fullgraph=True) if style == "module" else Net()
    ddp, optimizer = seeded_job(net, cap_mb=None)  # The compiler refuses a cap under 1 MiB.
    ddp_or_compiled = {
        "module": lambda: ddp,
        "wrapper": lambda: torch.compile(ddp, backend=backend),
        "function": lambda: torch.compile(lambda inputs: ddp(inputs * 2) + 1, backend=backend),
        "python_reducer": lambda: torch.compile(ddp, backend=backend, fullgraph=True),
    }[style]()
    if with_recorder:
        record(ddp if style == "function" else ddp_or_compiled, optimizer)
    for _ in range(3):
        train_step(ddp_or_compiled, optimizer)
    with window() as trace:
        train_step(ddp_or_compiled, optimizer)
    return graphs, ddp.module.state_dict(), trace["record"], reducer_buckets(ddp)


@pytest.mark.parametrize("style", ["module", "wrapper", "function", "python_reducer"])
def test_torch_compile_makes_the_same_graphs_and_never_recompiles(style):
    (plain,), (watched,) = (run_ranks(compiled_training, 1, style, flag) for flag in (False, True))
    assert watched[0] == plain[0] != []
    torch.testing.assert_close(watched[1], plain[1], rtol=0, atol=0)
    (wrapper,) = watched[2].wrappers
    if style == "python_reducer":
        assert (wrapper.has_reducer, wrapper.buckets) == (False, None)
    else:
        assert (recorded(wrapper), watched[2].batch_size, watched[2].gaps) == (watched[3], 4, ())
