import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.review.comparison import compare_runs
from ddp_buckets_plugin.review.gates import throughput_gate
from ddp_buckets_plugin.schema.buckets import Cap
from ddp_buckets_plugin.schema.report import Setting
from tests.support.run_reports import bucket, finding, memory, run_report


def metric(comparison, id):
    return next(each for each in comparison.metrics if each.id == id)


def changes(base, run):
    return [(change.name, change.base, change.run) for change in compare_runs(base, run).settings]


def with_cap(text, buckets, **cap):
    report = run_report(buckets=buckets, settings={"bucket_cap_mb": text})
    return replace(report, buckets=replace(report.buckets, cap=Cap(**cap)))


def test_a_rerun_shows_no_change():
    comparison = compare_runs(run_report(steps_ms=(100, 104, 96)), run_report(steps_ms=(103, 98, 107)))

    assert comparison.verdict == (
        "No measurable change: throughput is within noise (160 to 156 samples a second) and peak memory is the same."
    )
    assert (comparison.caveats, comparison.settings, comparison.moved) == ((), (), ())


def test_the_verdict_names_effects_causes_and_findings():
    base = run_report(settings={"gradient_as_bucket_view": "False"})
    run = run_report(
        steps_ms=(125, 126, 124),
        settings={"gradient_as_bucket_view": "True"},
        rank={"memory": memory(90, gradient_bytes=0)},
        findings=(finding("straggler"),),
    )

    comparison = compare_runs(base, run)

    assert comparison.verdict == (
        "Mixed: throughput is 20% lower (160 to 128 samples a second), most of all in compute, and peak memory is "
        "10 MiB lower; `gradient_as_bucket_view` went from False to True, which hardly explains that; "
        "`straggler` appeared."
    )
    assert metric(comparison, "gradient_memory").change == -10 * MIB


@pytest.mark.parametrize(
    ("steps_ms", "outcome"), [((80, 81, 79), "better"), ((120, 121, 119), "worse"), ((80,), "unclear")]
)
def test_time_is_judged_only_against_its_noise(steps_ms, outcome):
    assert compare_runs(run_report(), run_report(steps_ms=steps_ms)).outcome == outcome


def test_steps_that_are_not_steady_are_left_out():
    run = run_report(steps_ms=(900, 500, 700, 100, 101, 102, 99))
    run = replace(run, steps=tuple(replace(step, steady=step.number > 2) for step in run.steps))

    comparison = compare_runs(run_report(), run)

    assert metric(comparison, "step_time").noise < 5000
    never_steady = replace(run, steps=run.steps[:3])
    assert metric(compare_runs(run_report(), never_steady), "step_time").verdict == "unknown"


def test_a_setting_known_on_one_side_is_a_caveat_and_no_change():
    comparison = compare_runs(run_report(), run_report(settings={"torch_version": "2.13.0"}))

    assert comparison.settings == ()
    assert comparison.caveats == ("Known only for the run, so not compared: `torch_version`.",)


def test_a_variable_missing_from_a_recorded_run_was_unset():
    recorded = run_report(settings={"torch_version": "2"})
    with_variable = run_report(settings={"torch_version": "2", "NCCL_ALGO": "Tree"})

    assert changes(recorded, with_variable) == [("NCCL_ALGO", None, "Tree")]
    assert changes(run_report(), with_variable) == []


def test_a_plain_trace_shows_only_whether_a_hook_compresses():
    halved = [replace(each, wire_bytes=each.bytes // 2) for each in run_report().buckets.observed]
    plain = replace(run_report(buckets=halved), settings={"comm_hook": Setting("compressing", "derived")})

    assert changes(plain, run_report(buckets=halved, settings={"comm_hook": "fp16_compress_hook"})) == []
    assert changes(run_report(), run_report(settings={"comm_hook": "allreduce_hook"})) == []
    assert changes(run_report(), plain) == [("comm_hook", "not compressing", "compressing")]


def test_a_large_difference_within_larger_noise_is_not_called_no_change():
    comparison = compare_runs(run_report(steps_ms=(40, 50)), run_report(steps_ms=(90, 160)))

    assert comparison.verdict.startswith("No clear winner: steps vary too much to compare their speed")


@pytest.mark.parametrize(("cap_mb", "changed"), [(10, False), (11, False), (9, True), (12, True)])
def test_an_inferred_cap_differs_only_from_one_outside_its_range(cap_mb, changed):
    inferred = with_cap("9 to 11", [bucket((5,))], source="inferred", low_mb=9, high_mb=11)
    recorded = with_cap(str(cap_mb), [bucket((6,))], source="recorded", low_mb=cap_mb, high_mb=cap_mb)

    assert bool(changes(inferred, recorded)) == bool(changes(recorded, inferred)) == changed


def test_memory_of_different_scope_is_not_compared():
    whole_gpu = run_report(rank={"memory": memory(total_bytes=900 * MIB, scope="gpu")})

    comparison = compare_runs(run_report(), whole_gpu)

    assert (metric(comparison, "memory").change, metric(comparison, "memory").verdict) == (None, "unknown")
    assert comparison.outcome == "same"


def test_tensors_recorded_on_one_side_only_are_no_regression():
    plain = memory(30, scope="tensors", peak_allocated_bytes=None)
    recorded = replace(plain, optimizer_bytes=20 * MIB, total_bytes=50 * MIB)

    comparison = compare_runs(run_report(rank={"memory": plain}), run_report(rank={"memory": recorded}))

    assert (metric(comparison, "memory").verdict, comparison.outcome) == ("unknown", "same")


def test_other_world_sizes_are_judged_by_throughput():
    base = run_report(settings={"world_size": "2"})
    run = run_report(steps_ms=(120, 121, 119), rank_count=4, settings={"world_size": "4"})

    comparison = compare_runs(base, run)

    assert metric(comparison, "step_time").verdict == "changed"
    assert (metric(comparison, "throughput").base, metric(comparison, "throughput").run) == pytest.approx(
        (160, 32 / 0.12)
    )
    assert comparison.verdict.startswith("Better: throughput is 67% higher")
    assert "not the same work (`world_size`)" in comparison.caveats[0]


def test_different_models_are_not_judged():
    comparison = compare_runs(run_report(), run_report(steps_ms=(50, 51, 49), buckets=[bucket((7, 7))]))

    assert comparison.outcome == "unclear"
    assert comparison.verdict.startswith("No clear winner: these are different models, with 830 and 49 trained")
    assert not {"better", "worse"} & {each.verdict for each in comparison.metrics}


def test_a_finding_goes_away_only_where_the_run_could_have_shown_it():
    base = run_report(findings=(finding("extra-context"), finding("redundant-sync")))

    comparison = compare_runs(base, run_report())

    assert [each.id for each in comparison.resolved_findings] == ["redundant-sync"]
    assert "cannot show whether the base's `extra-context` is gone" in comparison.caveats[0]


def test_a_finding_is_new_when_it_becomes_more_severe():
    mild, severe = (run_report(findings=(finding("straggler", severity),)) for severity in ("info", "warning"))

    assert compare_runs(mild, severe).new_findings == severe.findings
    assert compare_runs(severe, mild).new_findings == ()


def test_simulated_and_incomplete_runs_say_so():
    base = run_report(simulated="GPU times", world_size=8)
    run = run_report(problems=(Problem("truncated", "rank1.json", "It ends early."),))

    assert compare_runs(base, run).caveats == (
        "The base is simulated: GPU times.",
        "The base is incomplete. It has traces of 2 of 8 ranks.",
        "The run is incomplete. `rank1.json`: It ends early.",
    )


def test_a_run_with_nothing_readable_has_no_winner():
    empty = run_report(traced=False, strategy=None, ranks=(), steps=(), buckets=[])

    assert compare_runs(run_report(), empty).verdict == "No clear winner: step times cannot be compared."


def recorded(step_ms, **figures):
    report = run_report(steps_ms=(step_ms, step_ms + 1, step_ms - 1))
    return replace(report, summary=replace(report.summary, mean_step_us=1e3 * step_ms, **figures))


@pytest.mark.parametrize(
    ("step_ms", "figures", "outcome", "doubt"),
    [
        (150, {"cpu_wait_pct": 35, "unprofiled_step_us": 120e3}, "unclear", "a CPU core for 35% of the time"),
        (400, {"cpu_wait_pct": 15, "unprofiled_step_us": 320e3}, "worse", None),
        (150, {"cpu_wait_pct": 3, "unprofiled_step_us": 82e3}, "unclear", "went from 80.0 ms to 82.0 ms"),
        (100, {"cpu_wait_pct": 3, "unprofiled_step_us": 99e3}, "unclear", "went from 80.0 ms to 99.0 ms"),
        (150, {"cpu_wait_pct": 3, "unprofiled_step_us": 130e3}, "worse", None),
        (100, {"cpu_wait_pct": 3, "unprofiled_step_us": 84e3}, "same", None),
    ],
)
def test_a_busier_machine_or_unprofiled_steps_that_disagree_leave_no_winner(step_ms, figures, outcome, doubt):
    base, run = recorded(100, cpu_wait_pct=2, unprofiled_step_us=80e3), recorded(step_ms, **figures)

    comparison = compare_runs(base, run)

    assert (comparison.outcome, comparison.caveats) == (outcome, ())
    assert compare_runs(run, base).outcome == outcome.replace("worse", "better")
    assert doubt in comparison.verdict if doubt else "But" not in comparison.verdict
    assert metric(comparison, "unprofiled_step_time").run == figures["unprofiled_step_us"]
    gate = throughput_gate(base, run, 10)
    assert (gate.status, "Run it again" in gate.reasons[-1]) == (
        "fail" if step_ms > 100 else "pass",
        bool(doubt) and step_ms > 100,
    )


def test_plain_traces_cannot_tell_a_busier_machine_and_say_so():
    (caveat,) = compare_runs(recorded(100), recorded(150)).caveats

    assert "a busier machine would look the same" in caveat
