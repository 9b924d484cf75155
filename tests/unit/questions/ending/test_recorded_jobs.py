"""Real jobs with a planted fault in step 8 of 12, from the launcher's record, the log and the dumps in turn.

Those named for the H100 are other jobs, on real NCCL over sockets. It ends or aborts calls that do not match.
"""

import json
import shutil
import time
from pathlib import Path

import pytest

from tests.support.command_line import ddp_buckets, flowing
from tests.support.logdirs import Job, file_problems, only_report
from tests.support.nccl_traces import write_run

ENDINGS = Path(__file__).parents[3] / "fixtures" / "endings"


def place_of(ending):
    return ending.line and (ending.line.partition(":")[0], ending.function)


@pytest.mark.parametrize(
    ("job", "status", "cause", "rank", "step", "function"),
    [
        ("batch_fewer-nccl", "hung", "batch_fewer", 0, 11, "train"),
        ("lone_forward-nccl", "hung", "lone_forward", 1, 9, "log"),
        ("stuck-nccl", "hung", "stuck", 1, 8, "__getitem__"),
        ("unused-nccl", "crashed", "unused", 1, 8, "train"),
        ("skipped_backward-gloo", "hung", "skipped_backward", 0, 8, "train"),
        ("lone_call-gloo", "crashed", "calls_differ", 0, 9, "log"),
        ("other_size-gloo", "hung", "calls_differ", 2, 9, "log"),
        ("buried-gloo", "crashed", "exception", 0, 8, "__getitem__"),
        ("killed-gloo", "crashed", "killed", 1, 8, None),
    ],
)
def test_the_launchers_record_names_the_cause_the_rank_the_step_and_the_line(job, status, cause, rank, step, function):
    report = only_report(ENDINGS / job / "launcher")

    ending, (finding,) = report.ending, report.findings
    assert (ending.status, ending.cause, ending.ranks, ending.step) == (status, cause, (rank,), step)
    assert place_of(ending) == (function and ("failing_job.py", function))
    assert (finding.id, finding.severity, finding.ranks) == (
        "hang" if status == "hung" else "crash",
        "critical",
        (rank,),
    )
    assert report.verdict == f"{finding.title}."


@pytest.mark.parametrize(
    ("source", "status", "ranks"),
    [
        ("batch_fewer-nccl/dumps", "hung", (0,)),
        ("batch_fewer-nccl/log", "hung", ()),
        ("lone_forward-nccl/dumps", "hung", (1,)),
        ("lone_forward-nccl/log", "hung", ()),
        ("stuck-nccl/dumps", "hung", (1,)),
        ("stuck-nccl/log", "hung", (1,)),
        ("unused-nccl/log", "crashed", (1,)),
        ("buried-gloo/log", "hung", ()),
        ("other_size-gloo/log", "hung", (2,)),
        ("lone_call-gloo/log", "crashed", ()),
        ("killed-gloo/log", "crashed", (1,)),
    ],
)
def test_the_log_or_the_dumps_alone_name_the_rank_or_none(source, status, ranks):
    ending = only_report(ENDINGS / source).ending

    assert (ending.status, ending.ranks) == (status, ranks)


@pytest.mark.parametrize(
    ("source", "cause", "ranks", "line"),
    [
        ("skipped_backward-h100/launcher", "skipped_backward", (1,), None),
        ("skipped_backward-h100/log", "calls_differ", (), None),
        # Its ranks ran on for two steps after the watchdog had aborted their calls, and saved their states there.
        ("lone_call-h100/launcher", "calls_differ", (0,), "cuda_job.py:262"),
        ("lone_call-h100/dumps", "calls_differ", (0,), "cuda_job.py:262"),
        ("batch_fewer-h100/launcher", "batch_fewer", (1,), "cuda_job.py:291"),
        ("batch_fewer-h100/dumps", "calls_differ", (1,), "cuda_job.py:291"),
        ("batch_fewer-h100/log", "calls_differ", (), None),
        ("nccl_memory-h100/log", "nccl_memory", (0,), "odd.py:13"),
        ("same_gpu-h100/log", "same_gpu", (0, 1), "odd.py:6"),
    ],
)
def test_real_nccl_is_not_blamed_for_the_scripts_fault(source, cause, ranks, line):
    ending = only_report(ENDINGS / source).ending

    assert (ending.cause, ending.ranks, ending.line) == (cause, ranks, line)
    assert not set(ending.ranks) & set(ending.waiting)


def test_the_others_wait_in_the_bucket_of_the_last_layer_and_unused_parameters_have_names():
    stuck, unused = (only_report(ENDINGS / job / "launcher").ending for job in ("stuck-nccl", "unused-nccl"))

    assert (stuck.waiting, stuck.bucket.index, stuck.bucket.parameters[0]) == ((0, 2), 0, "head.bias")
    assert [(group.label, group.role, group.call and group.call.label) for group in stuck.groups] == [
        ("rank 1", "at_fault", None),
        ("ranks 0 and 2", "waits", "bucket 0"),
    ]
    assert unused.parameters == ("extra.weight", "extra.bias")


def test_a_failed_job_leads_the_report_and_fails_any_gate_though_its_traces_are_healthy(tmp_path):
    Job().write_all(tmp_path)
    assert ddp_buckets("check", tmp_path, "--fail-on", "unsynced-gradients", "--fail-on", "hang").status == 1
    assert ddp_buckets("check", tmp_path, "--fail-on", "truncated").status == 0

    shutil.copy(ENDINGS / "buried-gloo" / "launcher" / "ending.json", tmp_path)

    checked, written = ddp_buckets("check", tmp_path, "--fail-on", "truncated"), ddp_buckets("report", tmp_path)
    assert checked.status == 1
    for output in (checked.stdout, written.stdout):
        assert "The job crashed in step 8: rank 0 raised" in flowing(output)[:300]
    assert "secret" not in ddp_buckets("report", ENDINGS, "--json").stdout


def edited(tmp_path, job, launch, age_s=0, **each_rank):
    """The record of that job, as it would have been a moment before its timeout."""
    record = json.loads((ENDINGS / job / "launcher" / "ending.json").read_text())
    for state in record["ranks"]:
        state.update(exit=None, **each_rank)
        for call in state["calls"]:
            call["timeout_s"] = None
    record.update(launch=launch, written_s=time.time() - age_s, started_s=0)
    (tmp_path / "ending.json").write_text(json.dumps(record))
    return only_report(tmp_path)


STOPPED = {"exit": {"status": 1}, "stop": {"status": -15}}


@pytest.mark.parametrize(
    ("launch", "age_s", "is_overdue", "status", "findings"),
    [
        ({}, 0, True, "running", [("hang", "warning", (1,))]),
        ({}, 0, False, "running", []),
        (STOPPED, 0, True, "hung", [("hang", "critical", (1,))]),
        (STOPPED, 0, False, "stopped", []),
        ({}, 3600, False, "unknown", []),
        ({"exit": {"status": 0}}, 0, False, "finished", []),
    ],
    ids=["waits", "pauses", "ended while it waits", "ended in a pause", "its launcher vanished", "came out of it"],
)
def test_a_wait_is_a_hang_only_once_something_ends_it(tmp_path, launch, age_s, is_overdue, status, findings):
    report = edited(tmp_path, "stuck-nccl", launch, age_s, is_overdue=is_overdue)

    assert (report.ending.status, [(one.id, one.severity, one.ranks) for one in report.findings]) == (status, findings)


@pytest.mark.parametrize(
    ("counts", "findings"),
    [
        ((83, 82, 82), [("hang", "warning", (0,))]),
        ((83, 82), [("hang", "warning", ())]),
        ((82, 82), []),
        ((82, None), []),
    ],
)
def test_a_finished_job_whose_ranks_made_unequal_numbers_of_calls_gets_a_warning(tmp_path, counts, findings):
    ranks = [
        {"rank": rank, "source": "launcher", "has_ended": True, "reached": {"nccl:0": count} if count else {}}
        for rank, count in enumerate(counts)
    ]
    record = {"ddp_buckets_ending": 1, "started_s": 1, "written_s": 9, "launch": {"exit": {"status": 0}}}
    (tmp_path / "ending.json").write_text(json.dumps(record | {"world_size": len(ranks), "ranks": ranks}))

    report = only_report(tmp_path)

    assert (report.ending.status, [(f.id, f.severity, f.ranks) for f in report.findings]) == ("finished", findings)
    assert all(one.detail.startswith("Rank 0 made more collectives") for one in report.findings)


def test_hosts_with_a_launcher_each_give_one_ending_as_soon_as_one_fails(tmp_path):
    record = json.loads((ENDINGS / "buried-gloo" / "launcher" / "ending.json").read_text())
    for state, launch in zip(record["ranks"], ({}, record["launch"]), strict=True):
        own = record | {"ranks": [state], "launch": launch, "written_s": time.time()}
        (tmp_path / f"ending.from-rank{state['rank']}.json").write_text(json.dumps(own))

    ending = only_report(tmp_path).ending

    assert (ending.status, ending.ranks, ending.waiting) == ("crashed", (0,), (1,))


def test_the_log_and_the_dumps_of_an_earlier_job_do_not_outweigh_the_launcher(tmp_path):
    for source in ("log", "dumps"):
        shutil.copytree(ENDINGS / "stuck-nccl" / source, tmp_path, dirs_exist_ok=True)

    assert edited(tmp_path, "stuck-nccl", {"exit": {"status": 0}}, is_overdue=False).ending.status == "finished"


@pytest.mark.parametrize("text", ['{"ddp_buckets_ending": 2}', '{"ddp_buckets_ending": 1, "started_s": 1, "wri'])
def test_a_later_or_a_cut_record_is_a_problem(tmp_path, text):
    Job().write_all(tmp_path)
    (tmp_path / "ending.json").write_text(text)

    assert file_problems(only_report(tmp_path)) == {("unreadable", "ending.json")}


def test_a_call_that_a_package_made_names_that_package_beside_the_scripts_line(tmp_path):
    record = json.loads((ENDINGS / "lone_call-h100" / "launcher" / "ending.json").read_text())
    for call in (call for state in record["ranks"] for call in state["calls"] if call["elements"] == 1):
        call["stack"]["places"].insert(0, {"file": "metrics/sync.py", "line": 7, "function": "gather"})
    (tmp_path / "ending.json").write_text(json.dumps(record))

    assert "at `cuda_job.py:262`, inside `metrics/sync.py:7`." in only_report(tmp_path).findings[0].detail


@pytest.mark.parametrize(("steps", "reason"), [((70, 70), None), ((70, 0), "unequal_steps")])
def test_a_rank_that_made_the_same_calls_but_no_update_is_not_in_sync(tmp_path, steps, reason):
    write_run(tmp_path, only_ranks=[0])
    ended = {"source": "launcher", "exit": {"status": 0}, "has_ended": True, "reached": {"nccl:0": 75}}
    record = {"ddp_buckets_ending": 1, "started_s": 0, "written_s": time.time(), "launch": {"exit": {"status": 0}}}
    ranks = [{"rank": rank, "step": step, **ended} for rank, step in enumerate(steps)]
    (tmp_path / "ending.json").write_text(json.dumps(record | {"world_size": 2, "ranks": ranks}))

    assert only_report(tmp_path).sync.reason == reason
