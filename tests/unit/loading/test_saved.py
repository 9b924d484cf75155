import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError, UsageError
from ddp_buckets_plugin.loading.saved import is_saved_report, load_saved_run
from ddp_buckets_plugin.render.safe_text import encode_json
from ddp_buckets_plugin.review.comparison import compare_runs
from ddp_buckets_plugin.schema.report import Report
from tests.support.command_line import ddp_buckets
from tests.support.logdirs import only_report
from tests.support.nccl_traces import Job, build_traces, write_run
from tests.support.run_reports import run_report

#: What each release printed for ``Job(profile_memory=True)``, a simulated run. Add to these; never regenerate one.
RELEASED = sorted((Path(__file__).parents[2] / "fixtures" / "saved_reports").glob("*.json"))


def saved(folder, *runs, encoding="utf-8"):
    path = folder / "saved.json"
    path.write_text(encode_json(Report(runs=runs)).decode(), encoding=encoding)
    return str(path)


def test_the_reports_of_all_releases_still_serve_as_a_base(tmp_path):
    write_run(tmp_path / "same", Job(profile_memory=True))
    write_run(tmp_path / "slower", Job(profile_memory=True, backward_us_per_sample=900))
    gates = ("--max-throughput-drop", "10", "--max-memory-regression", "5")

    assert RELEASED
    for path in RELEASED:
        statuses = [ddp_buckets("check", tmp_path / run, "--base", path, *gates).status for run in ("same", "slower")]
        assert statuses == [0, 1], path.name


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_a_released_report_opens_whole_and_compares_as_unchanged_with_its_own_traces(tmp_path, path):
    write_run(tmp_path, Job(profile_memory=True))
    (stored,) = json.loads(path.read_text(encoding="utf-8"))["runs"]

    base = load_saved_run(str(path))
    comparison = compare_runs(base, only_report(tmp_path))

    assert [one.bytes for one in base.buckets.observed] == [one["bytes"] for one in stored["buckets"]["observed"]]
    assert [one.title for one in base.findings] == [one["title"] for one in stored["findings"]]
    assert [len(rank.steps) for rank in base.ranks] == [len(rank["steps"]) for rank in stored["ranks"]]
    assert (comparison.new_findings, comparison.resolved_findings) == ((), ())
    assert [one.id for one in comparison.metrics if one.verdict in ("better", "worse")] == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_report_survives_the_shell_that_saved_it(tmp_path, encoding):
    path = saved(tmp_path, run_report("é"), encoding=encoding)

    assert is_saved_report(path)
    assert load_saved_run(path) == run_report("é")


def test_of_several_runs_the_one_of_the_same_name_is_taken(tmp_path):
    path = saved(tmp_path, run_report("nightly/vgg"), run_report("nightly/gpt"))

    assert load_saved_run(path, "gpt").name == "nightly/gpt"
    with pytest.raises(UsageError, match=r"holds 2 runs \(nightly/vgg, nightly/gpt\)"):
        load_saved_run(path, "resnet")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"schema": 3, "runs": "of another shape"}', "schema 3.*Upgrade"),
        ("", "not a report"),
        ('{"schema": 1, "runs": [{"name": "cut', "not a report"),
        ('{"schema": 1, "buckets": []}', "not a report.*runs"),
    ],
)
def test_any_other_file_gets_a_clear_message(tmp_path, text, complaint):
    (tmp_path / "other.json").write_text(text)

    with pytest.raises(InputError, match=f"other.json.*{complaint}"):
        load_saved_run(str(tmp_path / "other.json"))


def test_traces_and_folders_are_not_saved_reports(tmp_path):
    plain = tmp_path / "plain.json"
    plain.write_text(json.dumps(build_traces()[0]))

    assert not any(is_saved_report(str(path)) for path in (tmp_path, plain, write_run(tmp_path)[0], "s3://bucket/run"))


def test_a_report_with_a_cap_for_each_wrapper_opens(tmp_path):
    run = run_report()
    run = replace(run, buckets=replace(run.buckets, wrapper_caps={0: run.buckets.cap, 1: run.buckets.cap}))

    assert load_saved_run(saved(tmp_path, run)) == run
