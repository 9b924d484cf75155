"""Faults that are planted in made-up histories, each beside the healthy jobs that look most like it."""

import pytest

from ddp_buckets_plugin.model.history_format import Part, Trait, Value
from ddp_buckets_plugin.model.units import GIB, MIB
from ddp_buckets_plugin.review.gates import trigger_gate
from ddp_buckets_plugin.review.throughput import compare_throughput
from tests.support.histories import findings_of, report_on, write_job
from tests.support.nccl_traces import Job, Rank, write_run


@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_job_with_much_jitter_has_no_finding(tmp_path, seed):
    report = report_on(write_job(tmp_path, 600, ranks=8, jitter=0.08, seed=seed))

    assert report.findings == ()
    assert report.history.summary == "No lasting change shows."
    assert report.history.detail.startswith("It covers steps 0 to 599 of")


@pytest.mark.parametrize(
    ("part", "phase", "steps"),
    [
        (Part.LOADER, "input", range(700, 1000)),
        (Part.BACKWARD, "backward", range(300, 560)),
        (Part.FORWARD, "forward", range(880, 1000)),
    ],
)
def test_a_rank_that_becomes_late_is_named_with_its_steps_and_is_no_slowdown_or_stall(tmp_path, part, phase, steps):
    report = report_on(
        write_job(tmp_path, 1000, extra_ms=lambda rank, step: {part: 80 * (rank == 2 and step in steps)})
    )

    late = report.history.late_rank
    assert list(findings_of(report)) == ["straggler"]
    assert (late.ranks, late.phase, late.in_loader) == ((2,), phase, part == Part.LOADER)
    assert (late.first_step, late.last_step) == pytest.approx((steps[0], steps[-1]), abs=4)
    assert late.cost_us == pytest.approx(80e3, rel=0.03)


def test_evaluations_checkpoints_and_epoch_starts_each_get_their_share_of_the_whole_job(tmp_path):
    def extra_ms(rank, step):
        return {
            Part.BETWEEN: 4000 * (step % 200 == 50) + 3000 * (step % 250 == 120 and rank == 0),
            Part.LOADER: 500 * (step % 100 == 0),
        }

    def traits(_, step):
        return Trait.EVALUATES * (step % 200 == 50) | Trait.STARTS_EPOCH * (step % 100 == 0)

    report = report_on(write_job(tmp_path, 1000, extra_ms=extra_ms, traits=traits))

    stalls = [(one.kind, one.ranks, one.count, one.first_steps[0], one.cost_us) for one in report.history.stalls]
    assert stalls == [
        ("evaluation", (0, 1, 2, 3), 5, 50, pytest.approx(5 * 4e6 / 990, rel=0.03)),
        ("pause", (0,), 4, 120, pytest.approx(4 * 3e6 / 990, rel=0.03)),
        ("epoch_start", (0, 1, 2, 3), 9, 100, pytest.approx(9 * 0.5e6 / 990, rel=0.03)),
    ]
    assert list(findings_of(report)) == ["periodic-stall"]
    assert "every 200 steps" in report.findings[0].title
    assert report.history.mean_step_us == pytest.approx(100e3 + 36.5e6 / 990, rel=0.02)


@pytest.mark.parametrize(("attached", "per_step_ms", "expected"), [(2, 0.2, ["slowing-down"]), (300, 0, [])])
def test_cupti_that_stays_attached_hides_no_slowdown_and_is_none(tmp_path, attached, per_step_ms, expected):
    def extra_ms(_, step):
        return {Part.BACKWARD: per_step_ms * step + 30 * (step >= attached)}

    write_job(tmp_path, 1000, extra_ms=extra_ms, traits=lambda _, step: Trait.CUPTI_ATTACHED * (step >= attached))
    report = report_on(tmp_path)
    assert (list(findings_of(report)), report.history.is_short) == (expected, False)


@pytest.mark.parametrize(("began", "per_step_ms", "jump_ms"), [(0, 0.2, 0), (600, 0.2, 0), (800, 0, 40)])
def test_a_job_that_slows_down_says_since_when_and_where(tmp_path, began, per_step_ms, jump_ms):
    def extra_ms(_, step):
        return {Part.BACKWARD: (jump_ms + per_step_ms * (step - began)) * (step >= began)}

    report = report_on(write_job(tmp_path, 1000, extra_ms=extra_ms))

    slowdown = report.history.slowdown
    assert (list(findings_of(report)), slowdown.part) == (["slowing-down"], "backward")
    assert slowdown.first_step == pytest.approx(began, abs=0.05 * (1000 - began) + 10)
    assert slowdown.to_us == pytest.approx(100e3 + 1e3 * extra_ms(0, 999)[Part.BACKWARD], rel=0.05)


@pytest.mark.parametrize("reason", ["longer inputs", "a busy machine"])
def test_a_longer_step_with_a_reason_is_no_slowdown(tmp_path, reason):
    def values(_, step):
        if reason == "longer inputs":
            return [(Value.ELEMENTS, 2048 if step >= 300 else 1024)]
        return [(Value.CORE_WAIT, 85e3 * max(step - 300, 0))]

    def slower(_, step):
        return {Part.FORWARD: 30 * (step >= 300), Part.BACKWARD: 55 * (step >= 300)}

    on_gpu = reason == "longer inputs"
    assert report_on(write_job(tmp_path / "reason", 600, extra_ms=slower, values=values, on_gpu=on_gpu)).findings == ()
    assert report_on(write_job(tmp_path / "none", 600, extra_ms=slower, on_gpu=on_gpu)).history.slowdown


@pytest.mark.parametrize(("kind", "id"), [(Value.ALLOCATED, "memory-growth"), (Value.HOST, "host-memory-growth")])
@pytest.mark.parametrize(
    ("kept_mib", "began"),
    [
        (lambda step: 2 * step, 0),
        (lambda step: 2 * max(step - 700, 0), 700),
        (lambda step: 2 * step + 8 * (step % 50), 0),
        (lambda step: 2 * (step % 40), None),
        (lambda step: 2 * (step % 550), None),
        (lambda step: 2 * min(step, 400), None),
        (lambda step: 900 * (step > 600), None),
    ],
    ids=["leak", "late leak", "leak beside a list", "short list", "long list", "full cache", "one jump"],
)
def test_only_memory_that_is_never_given_back_grows(tmp_path, kind, id, kept_mib, began):
    def values(rank, step):
        return [(kind, GIB + MIB * kept_mib(step) * (rank == 1))]

    report = report_on(write_job(tmp_path, 1000, ranks=2, values=values))

    found = [(one.id, one.ranks, one.cost_bytes) for one in report.findings]
    assert found == ([] if began is None else [(id, (1,), pytest.approx(2 * MIB, rel=0.05))])
    assert [mark.step for mark in report.history.marks] == ([] if began is None else [pytest.approx(began, abs=8)])


def test_replicas_are_compared_within_their_groups_and_within_one_start_of_the_job(tmp_path):
    write_job(tmp_path, 100, values=lambda rank, step: [(Value.WEIGHTS, step)], seed=0)
    write_job(tmp_path, 50, values=lambda rank, step: [(Value.WEIGHTS, step + 7)], seed=30)
    (tmp_path / "rank3.30.history").unlink()

    report = report_on(tmp_path)

    assert (report.history.rank_count, report.history.last_step, report.sync.checked_step) == (3, 49, 49)
    assert report.findings == ()


def test_weights_that_part_late_are_critical(tmp_path):
    def values(rank, step):
        return [(Value.WEIGHTS, step + (rank == 3 and step > 500))] * (step % 32 == 0)

    report = report_on(write_job(tmp_path, 800, values=values))

    assert (report.sync.status, report.sync.ranks, report.findings[0].severity) == ("diverging", (3,), "critical")
    assert "between steps 480 and 512" in report.verdict
    assert "unfrozen" in report.findings[0].detail


@pytest.mark.parametrize(
    ("batch", "ranks"),
    [
        (lambda rank, step: step, (0, 1, 2, 3)),
        (lambda rank, step: 4 * step + rank % 3, (0, 3)),
        (lambda rank, step: 4 * step + rank, None),
        (lambda rank, step: 7 * bool(step), None),
    ],
    ids=["all", "by local rank", "none", "one made-up batch"],
)
def test_ranks_with_the_same_batches(tmp_path, batch, ranks):
    report = report_on(write_job(tmp_path, 40, values=lambda rank, step: [(Value.BATCH, batch(rank, step))]))

    assert [(one.id, one.ranks) for one in report.findings] == ([("same-data", ranks)] if ranks else [])


def test_two_jobs_compare_by_their_histories(tmp_path):
    base = report_on(write_job(tmp_path / "base", 400, seed=1))
    run = report_on(write_job(tmp_path / "run", 300, extra_ms=lambda *_: {Part.FORWARD: 11.1}, seed=2))

    throughput = compare_throughput(base, run, same_model=True)

    assert throughput.is_unprofiled
    assert throughput.run.per_s / throughput.base.per_s == pytest.approx(0.9, abs=0.005)
    assert not compare_throughput(base, base, same_model=True).is_unprofiled


@pytest.mark.parametrize(("second_group", "reason"), [(0, None), (1, "subgroup")])
def test_ranks_whose_wrappers_have_different_groups_are_not_in_sync(tmp_path, second_group, reason):
    logs = write_job(tmp_path / "logs", 50, ranks=2)
    (write_job(tmp_path, 50, ranks=2, replica_group=second_group) / "rank1.0.history").replace(logs / "rank1.0.history")
    write_run(logs)

    assert report_on(logs).sync.reason == reason


@pytest.mark.parametrize("delay_us", [0, 3000, 20_000])
def test_a_window_that_is_too_short_to_judge_does_not_hide_the_late_rank_of_the_history(tmp_path, delay_us):
    write_job(tmp_path, 200, ranks=2, extra_ms=lambda rank, _: {Part.LOADER: 80 * (rank == 1)})
    write_run(tmp_path, Job(steps=2, ranks={1: Rank(delay_us=delay_us)}))

    found = findings_of(report_on(tmp_path))["straggler"]

    assert (found.severity, found.ranks, found.view) == ("warning", (1,), "history")


def test_a_critical_leak_does_not_make_a_job_with_the_same_batches_correct(tmp_path):
    write_job(tmp_path, 100, ranks=2, values=lambda _, step: [(Value.BATCH, step), (Value.ALLOCATED, step * 300 * MIB)])
    write_run(tmp_path, Job(profile_memory=True))

    report = report_on(tmp_path)

    assert (report.findings[0].id, report.findings[0].severity) == ("memory-growth", "critical")
    assert (report.answers[0].mark, report.answers[0].finding) == ("warning", "same-data")


@pytest.mark.parametrize(("steps", "status"), [(20, "undecided"), (100, "pass")])
def test_a_short_history_cannot_show_that_the_job_does_not_slow_down(tmp_path, steps, status):
    write_run(write_job(tmp_path, steps, ranks=2))

    assert trigger_gate(report_on(tmp_path), "slowing-down").status == status
