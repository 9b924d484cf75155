import json
import shutil

import pytest

from ddp_buckets_plugin.errors import UsageError
from tests.support.command_line import ddp_buckets
from tests.support.logdirs import Job, file_problems, files_by_rank, only_report
from tests.support.shared import DATA, needs_shared

RESTARTED = Job(pid=500, start_s=30)


def windows(report):
    return [(window.first_step, window.last_step, window.rank_count, window.complete) for window in report.windows]


def test_windows_are_matched_by_step_and_the_latest_complete_one_is_reported(tmp_path):
    Job().write(tmp_path / "a0.json", 0, steps=[2, 3])
    Job().write_all(tmp_path, "b{}.json", steps=[4, 5])
    Job().write_all(tmp_path, "c{}.json", steps=[10, 11])
    Job().write(tmp_path / "d1.json", 1, steps=[20, 21])

    report = only_report(tmp_path)

    assert windows(report) == [(2, 3, 1, False), (4, 5, 2, True), (10, 11, 2, True), (20, 21, 1, False)]
    assert files_by_rank(report) == {0: "c0.json", 1: "c1.json"}
    assert file_problems(report) == {("incomplete-window", None)}
    assert files_by_rank(only_report(tmp_path, window=0)) == {0: "a0.json"}
    with pytest.raises(UsageError, match=r"4 windows.*no window 4"):
        only_report(tmp_path, window=4)


def test_a_cut_trace_is_named_whichever_window_it_is_in(tmp_path):
    _, cut = Job().write_all(tmp_path, "a{}.json", steps=[2, 3])
    cut.write_text(cut.read_text()[:-200])
    Job().write_all(tmp_path, "b{}.json", steps=[6, 7])

    assert file_problems(only_report(tmp_path)) == {("incomplete-window", "a1.json")}


def test_ranks_whose_steps_only_partly_agree_share_a_window(tmp_path):
    Job().write(tmp_path / "0.json", 0, steps=[2, 3, 4])
    Job().write(tmp_path / "1.json", 1, steps=[3, 4, 5])

    assert windows(only_report(tmp_path)) == [(2, 5, 2, True)]


def test_without_step_marks_windows_are_matched_by_time(tmp_path):
    job = Job(step_marks=False)
    job.write(tmp_path / "a0.json", 0, steps=[0, 1])
    job.write_all(tmp_path, "b{}.json", steps=[5, 6])
    job.write(tmp_path / "c1.json", 1, steps=[9, 10])

    report = only_report(tmp_path)

    assert [window.rank_count for window in report.windows] == [1, 2, 1]
    assert files_by_rank(report) == {0: "b0.json", 1: "b1.json"}


@pytest.mark.parametrize("step_marks", [True, False])
@pytest.mark.parametrize("clock_error_s", [-86_400, -3, 0.4, 3600])
def test_a_wrong_clock_does_not_split_a_window(tmp_path, clock_error_s, step_marks):
    job = Job(step_marks=step_marks)
    for name, steps in (("a", [2, 3]), ("b", [6, 7])):
        job.write(tmp_path / f"{name}0.json", 0, steps=steps)
        job.write(tmp_path / f"{name}1.json", 1, steps=steps, host="other", clock_error_s=clock_error_s)

    report = only_report(tmp_path)

    assert [window.complete for window in report.windows] == [True, True]
    assert files_by_rank(report) == {0: "b0.json", 1: "b1.json"}


def test_a_restarted_job_gets_windows_of_its_own(tmp_path):
    Job().write_all(tmp_path, "z{}.json", steps=[2, 3])
    Job().write_all(tmp_path, "y{}.json", steps=[8, 9])
    RESTARTED.write_all(tmp_path, "a{}.json", steps=[2, 3])

    report = only_report(tmp_path)

    assert windows(report) == [(2, 3, 2, True), (8, 9, 2, True), (2, 3, 2, True)]
    assert files_by_rank(report) == {0: "a0.json", 1: "a1.json"}
    assert file_problems(report) == {("restarted", "z0.json")}


@pytest.mark.parametrize("host", ["node", "other"])
def test_a_restart_that_overwrote_one_rank_is_not_paired_with_the_other(tmp_path, host):
    Job().write_all(tmp_path)
    RESTARTED.write(tmp_path / "rank0.json", 0, host=host)

    report = only_report(tmp_path)

    assert files_by_rank(report) == {0: "rank0.json"}
    assert ("missing-ranks", None) in file_problems(report)


def test_a_gap_in_the_first_job_is_not_filled_from_the_restart(tmp_path):
    Job().write(tmp_path / "old1.json", 1, host="other")
    Job(pid=500, start_s=2).write_all(tmp_path, "new{}.json")

    assert files_by_rank(only_report(tmp_path)) == {0: "new0.json", 1: "new1.json"}


@pytest.mark.parametrize("step_marks", [True, False])
@pytest.mark.parametrize(
    ("pid", "host"), [(500, "node"), (100, "other")], ids=["on one host", "in step, in containers with the same pids"]
)
def test_two_jobs_at_once_get_a_window_each_and_pass_no_check(tmp_path, pid, host, step_marks):
    one, other = Job(step_marks=step_marks), Job(pid=pid, start_s=0.02, step_marks=step_marks)
    one.write(tmp_path / "a.json", 0)
    other.write(tmp_path / "b.json", 1, host=host)
    other.write(tmp_path / "c.json", 0, host=host)
    one.write(tmp_path / "d.json", 1)

    reports = [only_report(tmp_path, window=window) for window in (0, 1)]

    assert [files_by_rank(each) for each in reports] == [{0: "a.json", 1: "d.json"}, {0: "c.json", 1: "b.json"}]
    assert [file_problems(each) for each in reports] == [{("mixed-jobs", "c.json")}, {("mixed-jobs", "a.json")}]
    assert ddp_buckets("check", tmp_path, "--fail-on", "critical").status == 1


@pytest.mark.parametrize("step_marks", [True, False])
@pytest.mark.parametrize("other", [{"pid": 500}, {"elements": 999}], ids=["other times", "other sizes"])
def test_two_jobs_at_once_that_overwrote_each_other_are_not_paired(tmp_path, other, step_marks):
    Job(step_marks=step_marks).write(tmp_path / "rank0.json", 0, steps=range(4))
    Job(step_marks=step_marks, **other).write(tmp_path / "rank1.json", 1, steps=range(4))

    assert [window.rank_count for window in only_report(tmp_path).windows] == [1, 1]
    assert ddp_buckets("check", tmp_path, "--fail-on", "critical", "--allow-missing-ranks").status == 1


@pytest.mark.parametrize(
    ("elements", "shift", "problems"),
    [(1, 1, set()), (1, -2, set()), (1, 3, {"missing-ranks"}), (1000, 1, {"missing-ranks", "mixed-jobs"})],
    ids=["one step", "two steps", "most steps", "without join"],
)
def test_under_join_the_ranks_of_one_job_may_be_steps_apart(tmp_path, elements, shift, problems):
    Job(elements=elements, shift=shift).write_all(tmp_path, steps=range(5, 10))

    assert {id for id, _ in file_problems(only_report(tmp_path))} == problems


def in_subgroups(trace, rank):
    trace["distributedInfo"]["pg_config"] = [{"pg_name": "0", "pg_size": 2}, {"pg_name": "1", "pg_size": 1}]
    for event in trace["traceEvents"]:
        if event["name"] == "gloo:all_reduce":
            event["args"]["Input Dims"] = [[10 + rank]]


def with_a_lost_call(trace, rank):
    del trace["traceEvents"][2 + 2 * rank : 4 + 2 * rank]


def with_a_drifting_clock(trace, rank):
    for event in trace["traceEvents"]:
        event["ts"] *= 1 + rank * 3e-4


def begun_at_another_step(trace, rank):
    events = trace["traceEvents"][6:] if rank else trace["traceEvents"][:-6]
    trace["traceEvents"] = [event for event in events if not event["name"].startswith("ProfilerStep")]


@pytest.mark.parametrize("change", [in_subgroups, with_a_lost_call, with_a_drifting_clock, begun_at_another_step])
def test_ranks_of_one_job_stay_together_though_their_all_reduces_differ(tmp_path, change):
    for rank in (0, 1):
        trace = json.loads(Job().text(rank, steps=range(60)))
        change(trace, rank)
        (tmp_path / f"rank{rank}.json").write_text(json.dumps(trace))

    report = only_report(tmp_path)

    assert ([window.rank_count for window in report.windows], file_problems(report)) == ([2], set())


def test_a_duplicate_is_named_and_the_whole_copy_is_used(tmp_path):
    Job().write_all(tmp_path)
    (tmp_path / "a copy.json").write_text(Job().text(1)[:-200])

    report = only_report(tmp_path)

    assert files_by_rank(report) == {0: "rank0.json", 1: "rank1.json"}
    assert file_problems(report) == {("duplicate-rank", "a copy.json")}
    assert windows(report) == [(2, 3, 2, True)]


def test_missing_ranks_are_listed(tmp_path):
    for rank in (1, 3):
        Job(world_size=8).write(tmp_path / f"{rank}.json", rank)

    (message,) = (problem.message for problem in only_report(tmp_path).problems if problem.id == "missing-ranks")

    assert "2 of 8 ranks; none of ranks 0, 2, 4–7." in message


@pytest.mark.parametrize(("names", "ranks"), [(("w9", "w10"), (0, 1)), (("a_rank3", "b_rank1"), (3, 1))])
def test_traces_without_a_rank_go_by_their_names(tmp_path, names, ranks):
    for rank, name in enumerate(names):
        Job().write(tmp_path / name, rank, says_rank=False)

    report = only_report(tmp_path)

    assert files_by_rank(report) == dict(zip(ranks, names, strict=True))
    assert file_problems(report) == {("no-rank", name) for name in names}


def test_a_single_process_run_twice_is_two_windows_of_rank_0(tmp_path):
    Job(None).write(tmp_path / "first.json", 0)
    assert file_problems(only_report(tmp_path)) == set()
    Job(None, pid=500, start_s=2).write(tmp_path / "second.json", 0)

    report = only_report(tmp_path)

    assert (len(report.windows), files_by_rank(report)) == (2, {0: "second.json"})


def test_a_bystander_does_not_stand_in_for_a_missing_rank(tmp_path):
    Job().write(tmp_path / "trainer.json", 0)
    Job(None, pid=500).write(tmp_path / "evaluator.json", 0)

    report = only_report(tmp_path)

    assert files_by_rank(report) == {0: "trainer.json"}
    assert file_problems(report) == {("missing-ranks", None), ("no-rank", "evaluator.json")}


@needs_shared
def test_one_rank_each_of_two_real_jobs_is_not_a_window(tmp_path):
    for rank, name in enumerate(("small_mem_copy_none", "small_mem_view_none")):
        shutil.copy(next((DATA / "ddp" / name).glob(f"rank{rank}.*")), tmp_path)

    assert [window.rank_count for window in only_report(tmp_path).windows] == [1, 1]
