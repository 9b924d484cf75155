"""The sync status of real gloo jobs, against whether their ranks' weights really differ."""

import pytest

from ddp_buckets_plugin import load
from tests.support.command_line import ddp_buckets, flowing
from tests.support.paper_gpu import needs_paper_gpu
from tests.support.random_loops import (
    draw_gpu_loop,
    draw_loop,
    healthy_loop,
    is_wrong,
    judge_gpu_loops,
    judge_loops,
    sync_of,
)

#: What is done to a healthy loop, and the cause that must be named.
FAULTS = {
    "bypass": ({"passes": ["bypass"]}, "bypass"),
    "no wrapper": ({"wrapping": "none", "metric": True}, "bypass"),
    "head bypassed": ({"wrapping": "each", "passes": ["bypass_head"]}, "outside_wrapper"),
    "head unfrozen": ({"head": "unfrozen_late", "optimizer": "momentum"}, "outside_wrapper"),
    "moved": ({"moved": True}, "hooks_lost"),
    "recorded, silent hook": ({"hook": "noop", "recorded": True}, "silent_hook"),
    "first pass sent": ({"passes": ["sync", "no_sync"]}, "last_pass"),
    "one forgotten": ({"wrapping": "none", "by_hand": "all_but_one"}, "missed_by_hand"),
    "recorded, head bypassed": ({"wrapping": "each", "passes": ["bypass_head"], "recorded": True}, "bypass"),
    "recorded, head unfrozen": ({"head": "unfrozen_late", "recorded": True}, "unfrozen"),
}
NEAR_MISSES = {
    "healthy": {},
    "last pass sent": {"passes": ["no_sync", "bypass", "sync"]},
    "frozen": {"head": "frozen"},
    "head in no optimizer": {"wrapping": "body", "head": "not_optimized"},
    "input with a gradient": {"input_gradient": True, "optimizer": "sgd"},
    "checkpoints and views": {"checkpoint": True, "views": True, "keeps_gradients": True, "hook": "fp16"},
    "head flattened by hand": {"wrapping": "body", "by_hand": "flat"},
    "scaled and clipped": {"scales": True, "clips": True},
    "no shapes": {"shapeless": True},
    "no shapes, views and checkpoints": {"shapeless": True, "views": True, "keeps_gradients": True, "checkpoint": True},
    "ZeRO, head in no optimizer": {"optimizer": "zero", "wrapping": "body", "head": "not_optimized"},
    "input among flattened gradients": {"wrapping": "none", "by_hand": "flat", "input_gradient": True},
}
OTHERS = {
    "no shapes, head unfrozen": {"head": "unfrozen_late", "shapeless": True},
    "proven": {"recorded": True},
    "local SGD": {"hook": "local_sgd"},
    "local SGD, views": {"hook": "local_sgd", "views": True},
    "local SGD, recorded": {"hook": "local_sgd", "recorded": True},
    "ignored": {"recorded": True, "head": "ignored"},
    "start": {"recorded": True, "unlike": "start"},
    "rate": {"recorded": True, "unlike": "rate"},
    "steps": {"recorded": True, "unlike": "steps"},
    "same data": {"recorded": True, "unlike": "nothing", "passes": ["bypass"]},
}
UNDER_ZERO = ("no wrapper", "head unfrozen", "recorded, silent hook")
OTHERS |= {f"ZeRO, {name}": FAULTS[name][0] | {"optimizer": "zero"} for name in UNDER_ZERO}
NAMED = {name: changes for name, (changes, _) in FAULTS.items()} | NEAR_MISSES | OTHERS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("loops")


@pytest.fixture(scope="module")
def judged(folder):
    loops = [healthy_loop(seed, **changes) for seed, changes in enumerate(NAMED.values())]
    return {name: result[1:] for name, result in zip(NAMED, judge_loops(loops, folder), strict=True)}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_given_to_the_byte_with_its_cause(judged, name):
    sync, differing = judged[name]

    assert (sync.status, sync.cause) == ("diverging", FAULTS[name][1])
    assert sync.unsynced_bytes == sum(differing.values())
    assert sync.proven == name.startswith("recorded")
    if name.startswith("recorded, head"):
        assert {one.name.removeprefix("1.") for one in sync.parameters} == {"weight", "bias"}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_synced(judged, name):
    sync, differing = judged[name]

    assert (sync.status, sync.unsynced_bytes, sync.proven, differing) == ("synced", 0, False, {})
    assert sync.cause is None


def test_without_shapes_the_gradients_are_counted(judged):
    sync, differing = judged["no shapes, head unfrozen"]

    assert (sync.status, sync.parameter_count, sync.unsynced_bytes) == ("diverging", len(differing), None)


def test_the_recorder_proves_that_weights_are_equal_and_names_those_ignored_on_purpose(judged):
    (proven, none), (ignoring, differing) = judged["proven"], judged["ignored"]

    assert (proven.status, proven.proven, none) == ("synced", True, {})
    assert (ignoring.status, {one.name: one.bytes for one in ignoring.ignored}) == ("synced", differing)


@pytest.mark.parametrize(("name", "words"), [("start", "differ"), ("rate", "learning rates"), ("steps", "steps")])
def test_the_recorder_finds_weights_that_differ_although_all_gradients_arrive(judged, name, words):
    sync, differing = judged[name]

    assert (sync.status, sync.cause, sync.unsynced_bytes, sync.ranks) == ("diverging", "weights", 0, (1,))
    assert {one.name for one in sync.parameters} == set(differing)
    assert words in sync.summary


@pytest.mark.parametrize("name", ["local SGD", "local SGD, views", "local SGD, recorded"])
def test_local_sgd_between_its_averages_raises_no_alarm(judged, name):
    sync, differing = judged[name]

    assert (sync.status, "local SGD" in sync.summary, bool(differing)) == ("unknown", True, True)


def test_unsent_gradients_with_equal_weights_are_neither_cleared_nor_called_diverging(judged):
    sync, differing = judged["same data"]

    assert (sync.status, differing) == ("unknown", {})
    assert "same data" in sync.summary


@pytest.mark.usefixtures("judged")
def test_the_gate_fails_the_verdict_leads_with_it_and_compare_shows_the_change(folder):
    healthy, faulty = (folder / str(list(NAMED).index(name)) for name in ("healthy", "head unfrozen"))

    assert [ddp_buckets("check", run, "--fail-on", "critical").status for run in (healthy, faulty)] == [0, 1]
    (run,) = load(faulty).runs
    assert run.verdict.startswith("The replicas drift apart")
    assert "as predicted" not in run.verdict
    assert "drift apart" in flowing(ddp_buckets("compare", healthy, faulty).stdout)


def test_one_ranks_trace_is_enough(judged, folder):
    (trace,) = (folder / str(list(NAMED).index("first pass sent"))).glob("rank1*")

    assert sync_of(trace).unsynced_bytes == sum(judged["first pass sent"][1].values())


def test_drawn_loops_are_never_judged_wrongly(tmp_path):
    results = judge_loops([draw_loop(seed) for seed in range(12)], tmp_path, world_size=3)

    assert [loop for loop, sync, differing in results if is_wrong(sync, differing)] == []
    assert {sync.status for _, sync, _ in results} >= {"synced", "diverging"}


def test_a_rank_that_skipped_an_update_is_not_called_synced_without_a_wrapper(tmp_path):
    loop = healthy_loop(1, wrapping="none", by_hand="flat", recorded=True, unlike="steps")

    ((_, sync, differing),) = judge_loops([loop], tmp_path)

    assert differing
    assert (sync.status, "different numbers of optimizer steps" in sync.summary) == ("unknown", True)


@pytest.mark.parametrize("name", UNDER_ZERO)
def test_gradients_that_zero_loses_are_critical_although_its_weights_stay_equal(judged, folder, name):
    (sync, differing), twin = judged[f"ZeRO, {name}"], FAULTS[name][0]
    run = folder / str(list(NAMED).index(f"ZeRO, {name}"))
    ((_, _, lost),) = judge_loops([healthy_loop(int(run.name), **twin)], folder / "twins")

    assert (sync.status, sync.cause, differing) == ("synced", FAULTS[name][1], {})
    assert sync.unsynced_bytes == sum(lost.values())
    assert load(run).runs[0].answers[0].mark == "critical"
    assert ddp_buckets("check", run, "--fail-on", "unsynced-gradients").status == 1


def test_an_unused_parameter_does_not_stand_in_for_an_unsent_one_of_its_shape(tmp_path):
    loop = healthy_loop(4038, wrapping="body", unused=True, passes=["sync", "sync"], by_hand="too_soon")

    ((_, sync, differing),) = judge_loops([loop], tmp_path)

    assert set(differing) == {"1.weight", "1.bias"}
    assert sync.status != "synced"


def test_an_unused_parameter_that_zero_broadcasts_has_lost_no_gradient(tmp_path):
    loop = healthy_loop(61026, wrapping="none", by_hand="flat", unused=True, passes=["sync", "sync"], optimizer="zero")

    ((_, sync, _),) = judge_loops([loop], tmp_path)

    assert sync.cause is None


GPU_LOOPS = {
    "adapters": ({"adapters": True, "checkpoint": False}, "synced"),
    "adapters, bypassed, gradients kept": (
        {"adapters": True, "passes": ["bypass"], "keeps_gradients": True},
        "diverging",
    ),
    # With this seed, no other parameter has the head's shape.
    "head in no optimizer, sent too soon": (
        {"wrapping": "body", "head": "not_optimized", "passes": ["sync", "sync"], "by_hand": "too_soon"}
        | {"keeps_gradients": True},
        "unknown",
    ),
    "head in no optimizer, gradients kept": (
        {"wrapping": "body", "head": "not_optimized", "keeps_gradients": True},
        "synced",
    ),
    "head unfrozen, gradients kept": ({"head": "unfrozen_late", "keeps_gradients": True}, "diverging"),
    "the same, fused": ({"head": "unfrozen_late", "keeps_gradients": True, "optimizer": "fused"}, "unknown"),
    "head unfrozen": ({"head": "unfrozen_late"}, "diverging"),
    "no shapes, adapters, accumulation": (
        {"shapeless": True, "adapters": True, "passes": ["no_sync", "sync"], "optimizer": "fused"},
        "synced",
    ),
    "SGD, head unfrozen, gradients kept": (
        {"head": "unfrozen_late", "keeps_gradients": True, "optimizer": "sgd", "two_optimizers": True},
        "diverging",
    ),
    "SGD, head in no optimizer, gradients kept": (
        {"wrapping": "body", "head": "not_optimized", "keeps_gradients": True, "optimizer": "sgd"},
        "synced",
    ),
}


@needs_paper_gpu
def test_on_cuda_long_lists_hide_the_optimizers_parameters_and_no_status_is_wrong(tmp_path):
    loops = [healthy_loop(seed, deep=True, **changes) for seed, (changes, _) in enumerate(GPU_LOOPS.values())]
    # Its head is in no optimizer and has the shape of the body's weights, which a pass under `no_sync` leaves too.
    loops.append(draw_gpu_loop(125088))

    results = judge_gpu_loops(loops, tmp_path)

    assert [sync.status for _, sync, _ in results] == [*(status for _, status in GPU_LOOPS.values()), "unknown"]
    assert not any(is_wrong(sync, differing) for _, sync, differing in results)
