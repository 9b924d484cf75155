import functools
import json

import pytest

from tests.support.planning import analyse, balance_of, plan_of
from tests.support.shared import DATA, needs_shared
from tests.support.traces import run_of

pytestmark = needs_shared


@functools.cache
def public(name):
    return analyse(run_of(DATA / name))


def sizes(plan):
    return [bucket.bytes for bucket in plan.buckets]


@pytest.mark.parametrize(("version", "counts"), [("2.3", [6, 5, 3]), ("2.13", [5, 4, 2])])
def test_one_trace_of_vgg_gives_the_counts_at_other_caps(version, counts):
    run = public("ddp/vgg16bn_default")

    assert [len(plan_of(run, bucket_cap_mb=cap, torch_version=version).buckets) for cap in (25, 50, 100)] == counts


@pytest.mark.parametrize("cap", [10, 25, 50, 100])
def test_and_the_bytes_that_the_reducer_sent_there(cap):
    sent = public(f"ddp/vgg16bn_{cap}").report.buckets.observed

    assert sizes(plan_of(public("ddp/vgg16bn_default"), bucket_cap_mb=cap)) == [bucket.bytes for bucket in sent]


def test_a_single_gpu_trace_gives_the_buckets_that_a_real_job_sent():
    sent = public("traces/ddp-resnet50-a100-ws2").report.buckets.observed

    plan = plan_of(public("traces/single-resnet50-2021-06-memory"))

    assert len(sent) == 5
    assert sizes(plan) == [bucket.bytes for bucket in sent]
    assert plan.memory_change_bytes == 102_228_128


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("small_compile", "`torch.compile`"),
        ("small_hook_powersgd", "PowerSGD"),
        ("small_nested", "again and again"),
        ("small_skip_unused", "skip_all_reduce_unused_params"),
        ("small_noshapes", "record_shapes=True"),
    ],
)
def test_real_runs_that_cannot_be_replayed_get_no_time(name, reason):
    plan = plan_of(public(f"ddp/{name}"), bucket_cap_mb=1)

    assert plan.step_change_ms is None
    assert reason in plan.unknown["step_change_ms"]


def test_a_run_with_a_16_bit_hook_is_known_to_compress():
    assert [plan_of(public(f"ddp/{name}")).current.compress for name in ("small_hook_fp16", "small_cap2")] == [
        True,
        False,
    ]


def test_the_line_to_paste_keeps_an_option_that_the_job_needs():
    plan = plan_of(public("ddp/small_find_unused_default"), bucket_cap_mb=2)

    assert "model = DistributedDataParallel(model, bucket_cap_mb=2, find_unused_parameters=True)" in plan.code


def test_bucket_views_save_the_time_of_copying_back():
    assert plan_of(public("ddp/vgg16bn_100"), bucket_views=True).step_change_ms < 0


def test_real_uneven_batches_get_their_loss_weights():
    batches = json.loads((DATA / "ddp/small_uneven_batch/truth.json").read_text())["config"]["batch"]

    shares = balance_of(public("ddp/small_uneven_batch")).ranks

    assert [share.batch_size for share in shares] == batches
    assert [share.loss_weight for share in shares] == [0.5, 1.5]


@pytest.mark.parametrize(
    "name", ["small_ignored", "small_join", "small_sparse", "small_nested", "small_find_unused_default"]
)
def test_like_ranks_on_a_busy_host_keep_their_split(name):
    assert balance_of(public(f"ddp/{name}")).keep


def test_a_slower_link_slows_all_of_a_runs_traffic():
    run = public("traces/ddp-recsys-a100-ws8-rank3")
    # Each step has 644 MB of all-to-all and 200 MB of all-reduce, on 8 ranks.
    due_ms = (644.2e6 * 7 / 8 + 200e6 * 2 * 7 / 8) / 1.25e9 * 1e3

    plan = plan_of(run, link_gbit=10)

    assert due_ms <= plan.step_ms + plan.step_change_ms <= due_ms + plan.step_ms


def test_a_compiler_that_ignores_the_cap_leaves_every_cap_a_time():
    plan = plan_of(public("ddp/small_compile_no_split"))

    assert None not in [point.step_change_ms for point in plan.curve]
    assert plan.recommendation


def test_a_sharded_job_is_planned_from_its_shards_and_gets_no_line_of_ddp():
    run, truth = public("cases/fsdp2"), json.loads((DATA / "cases/fsdp2/truth.json").read_text())

    own, doubled, moved = plan_of(run, ranks=3), plan_of(run, ranks=6), plan_of(run, strategy="ddp")

    assert (own.step_change_ms, own.memory_change_bytes) == (0, 0)
    # Its parameters and Adam's state halve at every moment, and its gradients while they last.
    assert 1.5 <= -doubled.memory_change_bytes / truth["shard_bytes"] <= 2
    assert doubled.step_change_ms is not None
    assert (moved.step_change_ms, moved.memory_change_bytes) == (None, None)
    assert {(plan.code, plan.buckets, plan.recommendation) for plan in (own, doubled, moved)} == {(None, (), None)}
