"""Causes and gains on a made-up GPU, whose steps follow by arithmetic, and which can be run again without a fault."""

import json
from dataclasses import dataclass, replace

import pytest
from msgspec import structs

from ddp_buckets_plugin.advice.findings.idle import launch_bound
from ddp_buckets_plugin.job.evidence import gather_evidence
from ddp_buckets_plugin.model.record import RECORD_KEY, Record
from ddp_buckets_plugin.records.codec import encode_record
from ddp_buckets_plugin.review.comparison import compare_runs
from ddp_buckets_plugin.schema.buckets import Sharding
from tests.support import nccl_traces
from tests.support.kineto import NODE, Events, kineto_text
from tests.support.synthetic_runs import analysis_with, evidence_of, report_on
from tests.support.traces import make_run, read_data

KERNELS = 100


@dataclass(frozen=True)
class Loop:
    """Each step has 100 kernels. The host needs ``host_us`` to issue one, and the GPU ``kernel_us`` to run it."""

    host_us: float = 100
    kernel_us: float = 300
    #: What the host does first in each step: the category, the name and the time.
    pause: tuple | None = None
    #: How many times as long the pause is in each step.
    pause_factors: tuple = (1,) * 6
    #: After every tenth kernel the host waits for the GPU, and then takes this long to go on.
    item_us: float | None = None
    on_rocm: bool = False
    uploads: bool = False
    in_graph_gap_us: float = 0
    unprofiled_step_us: float | None = None
    cpu_wait_pct: float | None = None
    #: The name of an optimizer, whose step has further kernels.
    optimizer: str | None = None
    optimizer_kernels: int = 2 * KERNELS


def trace_of(loop):
    events, gpu_us = Events(), 0

    def call(name, until_us):
        correlation = events.launch(name)
        events.all()[-2]["dur"] += max(until_us - events.now_us, 0)
        events.now_us = max(events.now_us, until_us)
        return correlation

    for number, factor in enumerate(loop.pause_factors):
        start_us = events.now_us
        if loop.pause:
            category, name, time_us = loop.pause
            time_us *= factor
            events.add(category, name, events.now_us + 1, events.now_us + time_us)
            events.now_us += time_us + 1
        if loop.uploads:
            with events.span("aten::to"):
                correlation = call("cudaMemcpyAsync", gpu_us + 5000)
                copy = "Memcpy HtoD (Pageable -> Device)"
                events.kernel(copy, events.now_us - 1000, events.now_us, correlation, cat="gpu_memcpy")
        graph = events.launch("cudaGraphLaunch") if loop.in_graph_gap_us else None
        for kernel in range(KERNELS):
            with events.span(NODE + "MmBackward0" if kernel >= KERNELS // 2 else "aten::mm"):
                events.now_us += loop.host_us - 8
                correlation = graph or events.launch()
            gpu_us = max(gpu_us, events.now_us) + loop.kernel_us + loop.in_graph_gap_us * (kernel == 50)
            events.kernel("gemm", gpu_us - loop.kernel_us, gpu_us, correlation)
            if loop.item_us is not None and kernel % 10 == 9:
                with events.span("aten::item"), events.span("aten::_local_scalar_dense"):
                    correlation = call("hipMemcpyWithStream" if loop.on_rocm else "cudaStreamSynchronize", gpu_us)
                    if loop.on_rocm:
                        events.kernel(
                            "Memcpy DtoD (Device -> Device)", gpu_us, gpu_us + 1, correlation, cat="gpu_memcpy"
                        )
                events.now_us += loop.item_us
        if loop.optimizer:
            with events.span(f"Optimizer.step#{loop.optimizer}.step", cat="user_annotation"):
                for _ in range(loop.optimizer_kernels):
                    with events.span("aten::add_"):
                        events.now_us += loop.host_us - 8
                        correlation = events.launch()
                    gpu_us = max(gpu_us, events.now_us) + loop.kernel_us
                    events.kernel("add", gpu_us - loop.kernel_us, gpu_us, correlation)
        events.add("user_annotation", f"ProfilerStep#{number}", start_us, events.now_us)
    record = Record(torch_version="2.13.0", unprofiled_step_us=loop.unprofiled_step_us, cpu_wait_pct=loop.cpu_wait_pct)
    return events.document(**{RECORD_KEY: json.loads(encode_record(record))} if loop.unprofiled_step_us else {})


def report_of(loop):
    text = kineto_text(trace_of(loop))
    return report_on(gather_evidence(make_run({0: read_data(text)}, 1)))


def causes_of(report):
    totals = {}
    for one in report.ranks[0].typical_step.causes:
        totals[one.cause] = totals.get(one.cause, 0) + one.us
    return totals


def test_a_busy_gpu_has_no_cause_but_compute_and_no_advice_although_the_host_pauses():
    report = report_of(Loop(pause=("user_annotation", "enumerate(DataLoader)#_X.__next__", 15_000)))

    assert (causes_of(report)["compute"], report.summary.step_us) == pytest.approx((KERNELS * 300,) * 2)
    assert report.findings == ()


@pytest.mark.parametrize("lost", [slice(-1, None), slice(250, 251), slice(1, None, 2)], ids=["last", "one", "half"])
def test_kernels_whose_launches_the_profiler_lost_stay_in_their_steps(lost):
    trace = trace_of(Loop())
    launches = [event for event in trace["traceEvents"] if event["name"] == "cudaLaunchKernel"]
    trace["traceEvents"] = [event for event in trace["traceEvents"] if event not in launches[lost]]

    report = report_on(gather_evidence(make_run({0: read_data(kineto_text(trace))}, 1)))

    assert [step.duration_us for step in report.ranks[0].steps] == pytest.approx([KERNELS * 300] * 6, rel=0.02)


def test_steps_from_before_the_gpu_was_profiled_are_not_timed():
    trace = trace_of(Loop(host_us=300, kernel_us=100))
    begin_us = next(event["ts"] for event in trace["traceEvents"] if event["name"] == "ProfilerStep#2")
    trace["traceEvents"] = [
        event
        for event in trace["traceEvents"]
        if event.get("cat") not in ("kernel", "cuda_runtime") or event["ts"] > begin_us + 200
    ]

    read = read_data(kineto_text(trace))

    assert read.untimed_steps == (0, 1)
    assert "missing-kernels" in [problem.id for problem in read.problems]


@pytest.mark.parametrize(
    ("pause", "cause", "finding"),
    [
        (("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"), "input", "input-bound"),
        (("python_function", "Python GC"), "gc", "host-work"),
        (("python_function", "train.py(40): augment"), "host", "host-work"),
        (("cpu_op", "aten::sort"), "host", "host-work"),
        (("user_annotation", "_compile.compile_inner (dynamo_timed)"), "compile", "host-work"),
        (("cuda_runtime", "cudaFree"), "allocator", "host-work"),
    ],
)
def test_only_the_part_of_a_pause_that_starves_the_gpu_is_charged_and_promised(pause, cause, finding):
    slow, fast = report_of(Loop(pause=(*pause, 50_000))), report_of(Loop())

    gained_us = slow.summary.step_us - fast.summary.step_us
    assert gained_us == pytest.approx(50_000 - KERNELS * (300 - 100), rel=0.02)
    # The first step has no lead to lose, so the mean step gains more than the usual one.
    gained_us = slow.summary.mean_step_us - fast.summary.mean_step_us
    assert causes_of(slow)[cause] == pytest.approx(gained_us, rel=0.02)
    assert {one.where for one in slow.ranks[0].typical_step.causes if one.cause == cause} == {pause[1]}
    assert (slow.changes[0].id, slow.changes[0].gain_us) == (finding, pytest.approx(gained_us, rel=0.02))


@pytest.mark.parametrize(("cpu_wait_pct", "blames_cores"), [(60, True), (5, False)])
def test_a_pause_that_the_wait_for_a_core_explains_is_not_put_down_to_the_script(cpu_wait_pct, blames_cores):
    loop = Loop(pause=("cpu_op", "aten::sort", 50_000), unprofiled_step_us=60_000, cpu_wait_pct=cpu_wait_pct)

    assert ("CPU core" in report_of(loop).changes[0].action) == blames_cores


@pytest.mark.parametrize(
    ("loader", "cpu_wait_pct", "adds_workers"),
    [
        ("SingleProcess", 40, False),
        ("SingleProcess", 8, True),
        ("MultiProcessing", 8, False),
        ("MultiProcessing", 1, True),
    ],
)
def test_more_workers_are_not_advised_on_a_host_without_a_free_core(loader, cpu_wait_pct, adds_workers):
    # With workers the rank sleeps for 200 ms of its 210, so 8% of the step is more than all of its own work.
    pause = ("user_annotation", f"enumerate(DataLoader)#_{loader}DataLoaderIter.__next__", 200_000)

    (found,) = report_of(Loop(pause=pause, unprofiled_step_us=210_000, cpu_wait_pct=cpu_wait_pct)).findings

    assert ("num_workers" in (found.code or ""), "more CPU cores" in found.fix) == (adds_workers, not adds_workers)


@pytest.mark.parametrize(
    ("iterator", "opening"),
    [
        ("_StatefulMultiProcessingDataLoaderIter", "Its workers make"),
        ("_StatefulSingleProcessDataLoaderIter", "It has no workers"),
        ("_OwnIterator", "The trace does not show"),
    ],
)
def test_the_workers_of_a_loader_that_is_not_torchs_are_not_denied(iterator, opening):
    pause = ("user_annotation", f"enumerate(DataLoader)#{iterator}.__next__", 200_000)

    (found,) = report_of(Loop(pause=pause)).findings

    assert found.detail.startswith(opening)


@pytest.mark.parametrize(("category", "has_stacks"), [("python_function", True), ("cpu_op", False)])
def test_only_a_run_without_stacks_is_asked_for_them(category, has_stacks):
    (found,) = report_of(Loop(pause=(category, "train.py(40): augment", 50_000))).findings

    assert ("with_stack=True" in found.fix) != has_stacks


@pytest.mark.parametrize(("timed_us", "shown_us"), [(29_500, 29_500), (12_000, None)])
def test_an_unprofiled_step_that_is_shorter_than_its_30_ms_of_kernels_is_unknown(timed_us, shown_us):
    assert report_of(Loop(unprofiled_step_us=timed_us)).summary.unprofiled_step_us == shown_us


def test_short_kernels_are_launch_bound_less_what_the_profiler_adds():
    loop = Loop(kernel_us=30)
    seen, discounted, excused = (report_of(replace(loop, unprofiled_step_us=us)) for us in (None, 8000, 3100))

    assert causes_of(seen) == pytest.approx({"compute": KERNELS * 30, "launch": KERNELS * 70}, rel=0.01)
    assert (seen.changes[0].id, seen.changes[0].certainty) == ("launch-bound", "at_most")
    assert discounted.changes[0].gain_us == pytest.approx(8000 - KERNELS * 30, rel=0.03)
    assert excused.findings == ()


def test_the_idle_time_after_item_is_charged_to_it_and_a_cheap_one_is_not_mentioned():
    slow, fast = report_of(Loop(item_us=700)), report_of(Loop())

    (found,) = slow.findings
    assert (found.id, "`aten::item`" in found.detail) == ("host-sync", True)
    assert found.change.gain_us == pytest.approx(slow.summary.step_us - fast.summary.step_us, rel=0.05)
    assert report_of(Loop(item_us=0)).findings == ()
    assert "most of all in synchronisation" in compare_runs(fast, slow).verdict


def test_item_is_not_blamed_where_the_gpu_had_finished_anyway():
    assert "host_sync" not in causes_of(report_of(Loop(kernel_us=30, item_us=0)))


def test_a_blocking_upload_is_a_copy():
    report = report_of(Loop(uploads=True))

    assert causes_of(report)["copy"] == pytest.approx(4000, rel=0.05)
    assert "non_blocking=True" in report.findings[0].fix


def test_a_gap_inside_a_cuda_graph_is_not_blamed_on_the_host():
    report = report_of(Loop(host_us=10, in_graph_gap_us=40_000))

    assert ([found.id for found in report.findings], report.changes) == (["gaps-in-graphs"], ())


def test_a_gain_that_a_slower_rank_would_swallow_is_not_promised():
    def report(input_us):
        # Rank 0 waits for its input, and rank 1 computes 12 ms longer.
        ranks = {0: nccl_traces.Rank(delay_us=input_us), 1: nccl_traces.Rank(slowdown=1.5, delay_us=input_us / 3)}
        return report_on(evidence_of(nccl_traces.Job(steps=6, ranks=ranks)))

    slow, fast = report(30_000), report(0)

    gains = {change.id: change.gain_us for change in slow.changes}
    assert 0.9 < gains["input-bound"] / (slow.summary.mean_step_us - fast.summary.mean_step_us) <= 1


def test_another_ranks_stalls_do_not_hide_a_rank_that_is_always_late():
    def report(delay_us):
        ranks = {0: nccl_traces.Rank(stall_us=100_000), 1: nccl_traces.Rank(delay_us=delay_us)}
        return report_on(evidence_of(nccl_traces.Job(steps=10, ranks=ranks)))

    slow, fast = report(12_000), report(0)

    gains = {change.id: change.gain_us for change in slow.changes}
    assert list(gains)[:2] == ["periodic-stall", "straggler"]
    assert gains["straggler"] == pytest.approx(slow.summary.mean_step_us - fast.summary.mean_step_us, rel=0.05)
    assert "straggler" not in {finding.id for finding in fast.findings}


@pytest.mark.parametrize(
    ("optimizer", "advice"),
    [("AdamW", "`torch.optim.AdamW`."), ("SGD", "`torch.optim.SGD`, from torch 2.3."), ("NAdam", "the GPU is busy.")],
)
def test_fusing_is_advised_only_where_torch_has_it(optimizer, advice):
    report = report_of(Loop(kernel_us=30, optimizer=optimizer))

    assert next(one for one in report.findings if one.id == "launch-bound").fix.endswith(advice)


@pytest.mark.parametrize(("kernels", "is_advised"), [(30, True), (5, False)])
def test_fusing_is_advised_by_the_updates_own_share_although_a_pass_launches_more(kernels, is_advised):
    (found,) = report_of(Loop(kernel_us=30, optimizer="AdamW", optimizer_kernels=kernels)).findings

    assert ("fused=True" in found.fix) == is_advised


LOADING = Loop(host_us=300, pause=("cpu_op", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 50_000))
TWO_SLOW_BATCHES = replace(LOADING, pause_factors=(1, 1, 3, 1, 4, 1))


def test_two_slow_steps_in_six_do_not_shrink_the_typical_step_s_compute():
    typical = report_of(TWO_SLOW_BATCHES).ranks[0].typical_step

    assert typical.time_of("compute") == pytest.approx(KERNELS * LOADING.kernel_us, rel=0.02)


def test_slow_batches_in_some_steps_are_told_apart_from_the_usual_wait_and_gain_no_more_than_they_cost():
    found = {one.id: one for one in report_of(TWO_SLOW_BATCHES).findings}

    # Two of the five timed steps wait 100 and 150 ms longer than the usual 50.
    assert found["periodic-stall"].cost_us_per_step == pytest.approx(250_000 / 5, rel=0.02)
    assert found["input-bound"].cost_us_per_step == pytest.approx(50_000, rel=0.02)
    assert all(one.change.gain_us <= one.cost_us_per_step for one in found.values())


def test_on_rocm_a_read_of_one_value_is_a_synchronisation_although_it_is_named_a_copy_within_the_device():
    on_cuda, on_rocm = (causes_of(report_of(Loop(item_us=700, on_rocm=on_rocm))) for on_rocm in (False, True))

    assert on_rocm["host_sync"] == pytest.approx(on_cuda["host_sync"], rel=0.02)


@pytest.mark.parametrize(("passes", "is_advised"), [(1, True), (4, False)])
def test_cuda_graphs_are_not_advised_where_gradients_accumulate(passes, is_advised):
    run = make_run({0: read_data(kineto_text(trace_of(Loop(kernel_us=30))))}, 1)
    run.ranks[0] = structs.replace(run.ranks[0], work=structs.replace(run.ranks[0].work, passes_per_update=passes))

    (found,) = report_on(gather_evidence(run)).findings

    assert (".compile(" in found.code, "reduce-overhead" in found.code) == (True, is_advised)


def test_cuda_graphs_are_not_advised_where_the_parameters_are_sharded():
    evidence = gather_evidence(make_run({0: read_data(kineto_text(trace_of(Loop(kernel_us=30))))}, 1))
    sharding = Sharding(name="FSDP2", ranks=2, replicas=1, splits=("parameters",), rule="")

    found = launch_bound.apply(analysis_with(evidence, sharding=sharding))

    assert found.code == "model.compile()"


def test_a_job_that_replays_cuda_graphs_is_not_told_to_use_them():
    trace = structs.replace(read_data(kineto_text(trace_of(Loop(kernel_us=30)))), replays_graphs=True)

    (found,) = report_on(gather_evidence(make_run({0: trace}, 1))).findings

    assert (found.id, found.code, "ompile" in found.fix) == ("launch-bound", None, False)


def test_steps_that_are_only_marked_last_until_the_next_mark():
    document = trace_of(Loop(kernel_us=30))
    for event in document["traceEvents"]:
        if event["name"].startswith("ProfilerStep#"):
            event["ts"], event["dur"] = event["ts"] - 0.5, 0.25

    steps = read_data(kineto_text(document)).steps

    assert [step.end_us - step.start_us for step in steps] == pytest.approx([KERNELS * 100] * 6, rel=0.01)


def test_a_file_that_merges_ranks_without_naming_them_is_refused_rather_than_read_as_one():
    document = trace_of(Loop())
    document["traceEvents"] += [event | {"pid": 7, "tid": 7} for event in document["traceEvents"]]

    assert "merges the traces of 2 processes" in read_data(kineto_text(document)).message
