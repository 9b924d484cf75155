import csv
import json
import os

import msgspec
import pytest

from ddp_buckets_plugin import load
from tests.support.command_line import ddp_buckets, flowing
from tests.support.exported_page import ExportedPage
from tests.support.nccl_traces import Job, write_run


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    write_run(folder / "one")
    write_run(folder / "two", Job(bucket_views=True))
    return folder


def only_run(*arguments):
    (run,) = json.loads(ddp_buckets("report", "--json", *arguments).stdout)["runs"]
    return run


def test_json_text_and_load_give_one_report(logdir):
    report = load(str(logdir))

    as_json, as_text = ddp_buckets("report", logdir, "--json"), ddp_buckets("report", logdir)

    assert json.loads(as_json.stdout) == json.loads(msgspec.json.encode(report))
    assert (as_json.status, as_json.stderr, as_text.status, as_text.stderr) == (0, "", 0, "")
    expected = [text for run in report.runs for text in (run.verdict, run.simulated, *(f.fix for f in run.findings))]
    expected += [f"{size:,} same" for size in Job().bucket_bytes]
    assert [text for text in expected if text not in flowing(as_text.stdout)] == []


def test_csv_has_the_rows_of_every_run(logdir):
    rows = csv.DictReader(ddp_buckets("report", logdir, "--csv", "buckets").stdout.splitlines())

    assert [(row["run"], int(row["bytes"])) for row in rows] == [
        (name, size) for name in ("one", "two") for size in Job().bucket_bytes
    ]


def test_html_has_every_run_and_their_comparisons(logdir, tmp_path):
    status, stdout, _ = ddp_buckets("report", logdir, "--html", tmp_path / "page.html")

    page = ExportedPage((tmp_path / "page.html").read_bytes())
    assert (status, stdout) == (0, "")
    assert page.requests("arrivals") == [{"run": "one"}, {"run": "two"}]
    assert page.answer("compare", run="two", base="one")["settings"][0]["name"] == "gradient_as_bucket_view"


def test_the_cap_and_the_link_reach_the_analysis(logdir):
    run = only_run(logdir / "one", "--bucket-cap-mb", "2", "--link-gbit", "1600")

    assert (run["buckets"]["cap"]["source"], run["buckets"]["cap"]["high_mb"]) == ("given", 2)
    assert {"layout-mismatch", "low-bandwidth"} <= {finding["id"] for finding in run["findings"]}


def test_a_window_can_be_chosen(tmp_path):
    write_run(tmp_path, Job(first_step=5), stamp=1)
    write_run(tmp_path, Job(first_step=20), stamp=2)

    assert only_run(tmp_path)["window"]["first_step"] == 20
    assert only_run(tmp_path, "--window", "0")["window"]["first_step"] == 5
    assert ddp_buckets("report", tmp_path, "--window", "2").status == 2


def test_no_cache_writes_none(logdir, tmp_path, monkeypatch):
    monkeypatch.setenv("DDP_BUCKETS_CACHE", str(tmp_path))

    only_run(logdir / "one", "--no-cache")
    assert not list(tmp_path.iterdir())
    only_run(logdir / "one")
    assert list(tmp_path.iterdir())


def test_a_limit_follows_its_flag(logdir):
    status, _, stderr = ddp_buckets("report", logdir / "one", "--max-trace-gib", "0.000001")

    assert status == 2
    assert "--max-trace-gib" in stderr


def test_nothing_readable_names_each_file_and_its_cause(tmp_path):
    (tmp_path / "empty.pt.trace.json").touch()
    (tmp_path / "broken.pt.trace.json.gz").write_bytes(b"\x1f\x8b not gzip after all")

    status, stdout, stderr = ddp_buckets("report", tmp_path, "--json")

    assert (status, stdout) == (2, "")
    assert "broken.pt.trace.json.gz" in stderr
    assert "empty" in stderr.rpartition("empty.pt.trace.json")[2]


def test_one_unreadable_run_costs_only_itself(tmp_path):
    write_run(tmp_path / "good")
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / "rank0.pt.trace.json").touch()

    for format in ([], ["--markdown"]):
        status, stdout, _ = ddp_buckets("report", tmp_path, *format)
        assert status == 0
        assert "rank0.pt.trace.json" in stdout.partition("Run bad")[2]
        assert "as predicted" in stdout.partition("Run good")[2]
    assert ddp_buckets("report", tmp_path, "--html", tmp_path / "page.html").status == 0


@pytest.mark.parametrize("words", ["report", "plan", "check --fail-on info"])
def test_a_pipe_as_input_is_called_a_pipe(tmp_path, words):
    os.mkfifo(tmp_path / "63")

    status, _, stderr = ddp_buckets(*words.split(), tmp_path / "63")

    assert status == 2
    assert "63 is a pipe" in stderr


@pytest.mark.parametrize("gbit", ["1e-300", "5e-324", "1e-7"])
def test_a_link_too_slow_to_be_real_is_refused(logdir, gbit):
    status, stdout, stderr = ddp_buckets("report", logdir / "one", "--link-gbit", gbit)

    assert (status, stdout) == (2, "")
    assert "1 kbit/s" in stderr
