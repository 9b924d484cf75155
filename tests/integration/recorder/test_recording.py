"""What the record holds, and that it reaches every window."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import _ExperimentalConfig, profile, schedule

from ddp_buckets_plugin.recorder import record
from ddp_buckets_plugin.records.codec import decode_record
from tests.support.ddp_jobs import CAP_MB, Net, backward, exported, reducer_buckets, tensor_bytes, train_step, window
from tests.support.gloo import run_ranks
from tests.support.layouts import recorded

#: Bias before weight, from the output back to the input.
READY_NAMES = [
    f"{layer}.{kind}" for layer in ("head", *(f"layers.{n}" for n in (4, 3, 2, 1, 0))) for kind in ("bias", "weight")
]


def adam_job(**options):
    ddp = DistributedDataParallel(Net(), **options)
    return ddp, torch.optim.Adam(ddp.parameters())


def adam_bytes(net):
    """Two moments for each value, and a float32 step counter for each tensor."""
    return 2 * tensor_bytes(net.parameters()) + 4 * len(list(net.parameters()))


def ready_names(wrapper):
    return [wrapper.parameters[position].name for position in wrapper.ready_order]


def one_step_windows():
    ddp, optimizer = adam_job(bucket_cap_mb=CAP_MB)
    record(ddp, optimizer)
    records = []
    with profile(
        schedule=schedule(wait=0, warmup=0, active=1, repeat=4),
        on_trace_ready=lambda profiler: records.append(decode_record(exported(profiler)["ddp_buckets"])),
    ) as profiler:
        for batch_size in (3, 4, 5, 6):
            train_step(ddp, optimizer, batch_size + 10 * dist.get_rank())
            profiler.step()
    return records, reducer_buckets(ddp), os.getpid()


def test_every_window_gets_the_values_at_its_own_end():
    for rank, (records, buckets, pid) in enumerate(run_ranks(one_step_windows, 2)):
        assert [(each.iteration, each.batch_size - 10 * rank) for each in records] == [(1, 3), (2, 4), (3, 5), (4, 6)]
        first, last = records[0], records[-1]
        assert (first.optimizer, first.optimizer_bytes) == ("Adam", adam_bytes(Net()))
        assert (first.wrappers[0].buckets, ready_names(first.wrappers[0])) == (None, READY_NAMES)
        assert recorded(last.wrappers[0]) == buckets
        assert (last.torch_version, last.pid, last.gpus, last.gaps) == (torch.__version__, pid, (), ())


def other_profilers():
    ddp, _ = adam_job()
    with torch.autograd.profiler.profile(use_kineto=True) as entered_first:
        record(ddp)
        backward(ddp)
    with profile() as exported_in_python:
        backward(ddp)
    return [exported(entered_first)["ddp_buckets"], exported(exported_in_python, use_python_export=True)["ddp_buckets"]]


def test_the_older_profiler_and_the_python_exporter_get_the_record_too():
    assert [decode_record(value).iteration for value in run_ranks(other_profilers, 1)[0]] == [1, 2]


def profiled_on_all_threads():
    ddp, optimizer = adam_job()
    record(ddp, optimizer)
    with window(experimental_config=_ExperimentalConfig(profile_all_threads=True)) as trace:
        train_step(ddp, optimizer)
    return trace["record"]


def test_a_profiler_of_all_threads_gets_the_whole_record():
    (result,) = run_ranks(profiled_on_all_threads, 1)
    assert (result.batch_size, ready_names(result.wrappers[0]), result.gaps) == (4, READY_NAMES, ())


def job_that_ends_inside_the_window():
    def train():
        ddp, optimizer = adam_job(bucket_cap_mb=CAP_MB)
        record(ddp)
        for _ in range(4):
            train_step(ddp, optimizer)
        return reducer_buckets(ddp)

    with window() as trace:
        buckets = train()
    return trace["record"], buckets


def test_a_wrapper_and_an_optimizer_that_are_gone_when_the_window_closes_are_still_described():
    result, buckets = run_ranks(job_that_ends_inside_the_window, 1)[0]
    assert recorded(result.wrappers[0]) == buckets
    assert result.optimizer_bytes == adam_bytes(Net())


def recorded_late():
    ddp, optimizer = adam_job(bucket_cap_mb=CAP_MB)
    for _ in range(20):
        train_step(ddp, optimizer)
    record(ddp)
    record(ddp)
    with window() as trace:
        train_step(ddp, optimizer)
        with torch.no_grad():
            ddp(torch.randn(99, 96)), ddp(torch.randn(99, 96))
    return trace["record"], reducer_buckets(ddp)


def test_recording_late_and_twice_finds_the_buckets_and_the_optimizer_and_ignores_evaluation():
    result, buckets = run_ranks(recorded_late, 1)[0]
    assert [recorded(wrapper) for wrapper in result.wrappers] == [buckets]
    assert (result.optimizer, result.optimizer_bytes, result.batch_size) == ("Adam", adam_bytes(Net()), 4)


def wrapped_anew_in_each_step():
    net = Net()
    record(DistributedDataParallel(net))
    with window() as trace:
        for cap_mb in (1, 2, 3):
            ddp = DistributedDataParallel(net, bucket_cap_mb=cap_mb)
            backward(ddp)
    return trace["record"]


def test_a_later_wrapper_is_found_and_replaces_those_that_were_dropped():
    (wrapper,) = run_ranks(wrapped_anew_in_each_step, 1)[0].wrappers
    assert (wrapper.bucket_cap_mb, ready_names(wrapper)) == (3, READY_NAMES)


def arguments_of(options, first_bucket_bytes):
    dist._DEFAULT_FIRST_BUCKET_BYTES = first_bucket_bytes
    ddp, _ = adam_job(**options)
    record(ddp)
    with window() as trace:
        backward(ddp)
    wrapper = trace["record"].wrappers[0]
    return wrapper.bucket_cap_mb, wrapper.limits_bytes, wrapper.has_cap_list


@pytest.mark.parametrize(
    ("options", "first_bucket_bytes", "expected"),
    [
        ({}, 1048576, (None, (1048576, 26214400), False)),
        ({}, 4096, (None, (4096, 26214400), False)),
        ({"bucket_cap_mb": 25}, 1048576, (25, (26214400,), False)),
        ({"bucket_cap_mb": 0.1}, 1048576, (0.1, (104857,), False)),
        ({"bucket_cap_mb": 9, "bucket_cap_mb_list": [0.5, 2]}, 1048576, (None, (524288, 2097152), True)),
    ],
)
def test_the_cap_is_recorded_as_passed_and_the_limits_as_used(options, first_bucket_bytes, expected):
    assert run_ranks(arguments_of, 1, options, first_bucket_bytes) == [expected]


def with_secrets():
    os.environ.update(HF_TOKEN="secret", NCCL_COMM_ID="secret", MASTER_ADDR="secret", DDP_SET_LAST_BUCKET_CAP="1")
    ddp, _ = adam_job()
    record(ddp)
    with window() as trace:
        backward(ddp)
    return trace["record"]


def test_only_listed_environment_variables_are_recorded():
    (result,) = run_ranks(with_secrets, 1)
    assert "secret" not in repr(result)
    assert (result.environment["DDP_SET_LAST_BUCKET_CAP"], result.environment["LOCAL_RANK"]) == ("1", "0")


def frozen_after_wrapping():
    ddp, _ = adam_job(find_unused_parameters=True)
    ddp.module.head.requires_grad_(False)
    record(ddp)
    with window() as trace:
        backward(ddp)
    return trace["record"]


def test_no_buckets_are_recorded_when_the_reducers_indices_cannot_be_trusted():
    (result,) = run_ranks(frozen_after_wrapping, 1)
    assert result.wrappers[0].buckets is None
    assert "holds 12 parameters but the model now has 10" in result.gaps[0]


def on_an_older_torch():
    """Take away the private parts that have a fallback, and give DDP the attributes that it had in 2.3."""
    ddp, optimizer = adam_job(bucket_cap_mb=CAP_MB)
    del ddp._bucket_config, ddp.bucket_bytes_cap_default, ddp.bucket_bytes_cap_list
    del DistributedDataParallel._get_ddp_logging_data, torch._C._autograd._profiler_type
    del torch._dynamo.eval_frame.skip_code
    torch.__version__ = "2.3.1"
    record(ddp, optimizer)
    with window() as trace:
        for _ in range(4):
            train_step(ddp, optimizer)
    return trace["record"]


def test_without_torchs_private_parts_the_ready_order_and_the_older_limits_remain():
    (result,) = run_ranks(on_an_older_torch, 1)
    wrapper = result.wrappers[0]
    assert (wrapper.buckets, ready_names(wrapper)) == (None, READY_NAMES)
    assert (wrapper.bucket_cap_mb, wrapper.limits_bytes, result.gaps) == (CAP_MB, (1048576, 52428), ())
