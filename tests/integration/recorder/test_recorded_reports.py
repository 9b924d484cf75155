"""From a real two-rank job with the recorder to the report: buckets, names and bytes equal the job's own."""

import contextlib
import copy
import gc
import os

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin import load
from ddp_buckets_plugin.recorder import record
from tests.support.ddp_jobs import CAP_MB, WIDTH, Net, backward, reducer_buckets, tensor_bytes, trace_steps
from tests.support.gloo import run_ranks
from tests.support.layouts import reported

VIEWS = {"gradient_as_bucket_view": True}
FIND_UNUSED = {"find_unused_parameters": True}

#: DDP's arguments, and the features that ``wrap`` and ``run_scenario`` add.
SCENARIOS = {
    "default cap": ({"bucket_cap_mb": None}, "wide"),
    "adamw": ({}, "adamw"),
    "cap list": ({"bucket_cap_mb_list": [0.001, 0.1, 0.03]}, ""),
    "last bucket cap": ({"bucket_cap_mb": None}, "wide last_bucket_cap"),
    "views": (VIEWS, ""),
    "views adamw zeroed": (VIEWS, "adamw zeroed"),
    "views zeroed hook": (VIEWS, "zeroed allreduce_hook"),
    "batched copy": ({"batched_grad_copy": True}, ""),
    "find unused": (FIND_UNUSED, "unused"),
    "find unused views": (FIND_UNUSED | VIEWS, "unused"),
    "skip unused": (FIND_UNUSED | {"skip_all_reduce_unused_params": True, "bucket_cap_mb": 0.0001}, "unused"),
    "static graph": ({"static_graph": True}, "unused"),
    "mixed dtypes": ({}, "mixed"),
    "bf16": ({}, "bf16 adamw"),
    "bf16 views": (VIEWS, "bf16"),
    "complex": ({}, "complex"),
    "sparse": ({}, "sparse"),
    "tied": ({}, "tied adamw"),
    "frozen": ({}, "frozen adamw"),
    "frozen tied views": (VIEWS, "frozen tied"),
    "ignored": ({}, "ignored"),
    "batch norm": ({}, "batch_norm"),
    "no_sync": ({}, "no_sync"),
    "fp16 hook": ({}, "fp16_compress_hook"),
    "powersgd": ({"bucket_cap_mb": 25}, "powersgd"),
    "checkpoint": ({}, "checkpoint"),
    "reentrant checkpoint": ({}, "reentrant"),
    "autocast": ({}, "autocast"),
    "compile": ({"bucket_cap_mb": 1}, "wide compile"),
    "join": ({}, "join"),
    "metric": ({}, "metric"),
    "two wrappers": ({}, "two_wrappers"),
    "deep copy": ({}, "deep_copy"),
    "no shapes": ({}, "no_shapes"),
    "from the first iteration": ({}, "from_start"),
    # Last, because torch never frees such a wrapper, and its memory would count in the jobs after it.
    "delayed": ({}, "delayed"),
}

CHANGES = {
    "unused": lambda net: net.add_module("spare", nn.Linear(WIDTH, WIDTH)),
    "mixed": lambda net: (net.layers[1].double(), net.layers[3].bfloat16()),
    "bf16": lambda net: net.bfloat16(),
    "complex": lambda net: net.register_parameter("phase", nn.Parameter(torch.ones(WIDTH, dtype=torch.complex64))),
    "sparse": lambda net: net.add_module("table", nn.Embedding(50, WIDTH, sparse=True)),
    "tied": lambda net: setattr(net.layers[4], "weight", net.layers[0].weight),
    "frozen": lambda net: net.layers[2].requires_grad_(False),
    "ignored": lambda net: setattr(net, "_ddp_params_and_buffers_to_ignore", ["layers.1.weight"]),
    "batch_norm": lambda net: net.layers.insert(2, nn.BatchNorm1d(WIDTH)),
    "checkpoint": lambda net: setattr(net, "reentrant", False),
    "reentrant": lambda net: setattr(net, "reentrant", True),
}


def wrap(options, features):
    net = Net(384 if "wide" in features else WIDTH)
    for feature in features & CHANGES.keys():
        CHANGES[feature](net)
    options = {"bucket_cap_mb": CAP_MB, **options}
    if "delayed" in features:
        options["delay_all_reduce_named_params"] = list(net.head.named_parameters("head"))
        options["param_to_hook_all_reduce"] = net.layers[0].weight
    ddp = DistributedDataParallel(net, **options)
    for hook in features & {"allreduce_hook", "fp16_compress_hook"}:
        ddp.register_comm_hook(None, getattr(default_hooks, hook))
    if "powersgd" in features:
        ddp.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    return copy.deepcopy(ddp) if "deep_copy" in features else ddp


def run_scenario(name, folder):
    options, features = SCENARIOS[name][0], set(SCENARIOS[name][1].split())
    os.environ["DDP_SET_LAST_BUCKET_CAP"] = str(int("last_bucket_cap" in features))
    ddp = wrap(options, features)
    wrappers = [ddp, DistributedDataParallel(nn.Linear(10, 7))] if "two_wrappers" in features else [ddp]
    model = nn.Sequential(*wrappers)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters) if "adamw" in features else torch.optim.SGD(parameters, momentum=0.9)
    record(model, optimizer)
    call = torch.compile(ddp, backend="aot_eager") if "compile" in features else model

    def step():
        optimizer.zero_grad(set_to_none="zeroed" not in features)
        if "no_sync" in features:
            with ddp.no_sync():
                backward(call)
        with torch.autocast("cpu", enabled="autocast" in features):
            output = call(torch.randn(4, ddp.module.width))
        output.float().square().mean().backward()
        if "metric" in features:
            torch.distributed.all_reduce(torch.ones(WIDTH))
        optimizer.step()

    with ddp.join() if "join" in features else contextlib.nullcontext():
        trace_steps(step, folder / name, 0 if "from_start" in features else 4, shapes="no_shapes" not in features)
    buckets = [bucket for wrapper in reversed(wrappers) for bucket in reducer_buckets(wrapper)]
    return buckets, real_bytes(parameters, optimizer, buckets)


def real_bytes(parameters, optimizer, buckets):
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return {
        "parameter_bytes": tensor_bytes(parameters),
        "gradient_bytes": tensor_bytes(
            gradient for gradient in gradients if gradient.is_sparse or gradient._base is None
        ),
        "bucket_bytes": sum(size for size, _ in buckets),
        "optimizer_bytes": tensor_bytes(value for state in optimizer.state.values() for value in state.values()),
    }


def run_scenarios(folder):
    truths = {}
    for name in SCENARIOS:
        truths[name] = run_scenario(name, folder)
        gc.collect()
    return truths


def test_every_way_of_using_ddp_gives_the_reducers_buckets_with_names_and_the_real_tensors_bytes(tmp_path, subtests):
    """One test, so that the jobs run once however the tests are spread over workers."""
    truths, _ = run_ranks(run_scenarios, 2, tmp_path)
    runs = {run.name: run for run in load(tmp_path, cache=False).runs}
    for name, (buckets, sizes) in truths.items():
        run = runs[name]
        with subtests.test(f"{name}: buckets"):
            assert reported(run.buckets.observed) == buckets
            assert reported(run.buckets.predicted) == buckets
            assert (run.buckets.agreement, run.buckets.cap.source) == ("exact", "recorded")
            assert "layout-mismatch" not in [finding.id for finding in run.findings]
        # A sparse gradient's size depends on the batch, and delayed gradients are views of a buffer that is no bucket.
        if name not in ("sparse", "delayed"):
            with subtests.test(f"{name}: memory"):
                assert [{key: getattr(rank.memory, key) for key in sizes} for rank in run.ranks] == [sizes, sizes]


def single_rank(folder):
    return run_scenario("adamw", folder)[0]


def test_a_world_of_one_has_the_same_buckets(tmp_path):
    (buckets,) = run_ranks(single_rank, 1, tmp_path)
    assert reported(load(tmp_path).runs[0].buckets.observed) == buckets
