import json
import re

import pytest

from ddp_buckets_plugin.model.units import MIB
from tests.support.command_line import ddp_buckets, flowing
from tests.support.exported_page import ExportedPage
from tests.support.nccl_traces import Job, Rank, write_run

JOBS = {
    "base": Job(profile_memory=True),
    "tuned": Job(profile_memory=True, bucket_views=True, limits_bytes=(10 * MIB,)),
    "late": Job(profile_memory=True, ranks={1: Rank(delay_us=9000)}),
    "hungry": Job(profile_memory=True, activation_bytes_per_sample=12 * MIB),
}
REGRESSION_GATES = ("--max-throughput-drop", "10", "--max-memory-regression", "5%")


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    for name, job in JOBS.items():
        write_run(folder / name, job)
    (folder / "base.json").write_text(ddp_buckets("report", folder / "base", "--json").stdout, encoding="utf-8")
    return folder


@pytest.fixture(autouse=True)
def in_logdir(logdir, monkeypatch):
    monkeypatch.chdir(logdir)


def test_compare_names_both_changes_the_moves_and_the_memory_saved():
    comparison = json.loads(ddp_buckets("compare", "base", "tuned", "--json").stdout)

    assert [change["name"] for change in comparison["settings"]] == ["bucket_cap_mb", "gradient_as_bucket_view"]
    assert [(move["parameter"]["shape"], move["run_bucket"]) for move in comparison["moved"]] == [
        ([1024], 0),
        ([1024, 2048], 0),
    ]
    saved = next(metric for metric in comparison["metrics"] if metric["id"] == "gradient_memory")
    assert saved["change"] == -sum(Job().parameter_bytes)


@pytest.mark.parametrize("format", [[], ["--json"], ["--markdown"]])
def test_a_saved_report_compares_as_its_traces_do(format):
    from_saved = ddp_buckets("compare", "base.json", "late", *format)

    assert from_saved == ddp_buckets("compare", "base", "late", *format)
    assert "Worse: throughput is" in from_saved.stdout


def test_an_exported_comparison_keeps_runs_of_one_name_apart(tmp_path):
    ddp_buckets("compare", "base.json", "base", "--html", tmp_path / "page.html")

    page = ExportedPage((tmp_path / "page.html").read_bytes())
    assert page.data["initial"] == {"run": "base", "base": "base.json", "view": "compare"}
    assert page.answer("compare", run="base", base="base.json")["outcome"] == "same"
    assert page.answer("run", run="base.json")["name"] == "base.json"


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("base --base base.json --max-throughput-drop 0 --max-memory-regression 0 --fail-on warning", 0),
        ("late --base base.json --max-throughput-drop 10", 1),
        ("late --base base.json --max-throughput-drop 50", 0),
        ("late --base base.json --max-memory-regression 5", 0),
        ("hungry --base base.json --max-memory-regression 5%", 1),
        ("hungry --base base.json --max-throughput-drop 10", 0),
        ("late --fail-on straggler", 1),
        ("late --fail-on critical --fail-on redundant-sync", 0),
        ("late --fail-on critical,straggler", 1),
        ("base.json --fail-on straggler", 0),
        ("base --fail-on extra-context", 1),
    ],
)
def test_only_the_gates_asked_for_apply(words, status):
    assert ddp_buckets("check", *words.split()).status == status


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("base", "No gate"),
        ("base --base late", "No gate"),
        ("base --fail-on stragler", "straggler"),
        ("base --max-throughput-drop 5", "--base"),
        ("base --base late --max-throughput-drop nan", "number"),
        ("base --base absent.json --max-throughput-drop 5", "absent.json"),
        (". --fail-on warning", "4 runs"),
    ],
)
def test_bad_usage_is_not_a_verdict(words, complaint):
    status, stdout, stderr = ddp_buckets("check", *words.split())

    assert (status, stdout) == (2, "")
    assert complaint in stderr


@pytest.mark.parametrize("gate", [("--fail-on", "critical"), REGRESSION_GATES[:2], REGRESSION_GATES[2:]])
def test_a_cut_trace_passes_no_gate(tmp_path, gate):
    cut = write_run(tmp_path, JOBS["base"])[1]
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])

    status, stdout, _ = ddp_buckets("check", tmp_path, "--base", "base", *gate, "--allow-missing-ranks")

    assert status == 1
    assert cut.name in stdout.partition("CANNOT TELL")[2]


def test_missing_ranks_pass_only_when_allowed(tmp_path):
    write_run(tmp_path, JOBS["base"], only_ranks=[0])
    command = ("check", tmp_path, "--base", "base", *REGRESSION_GATES)

    allowed = ddp_buckets(*command, "--allow-missing-ranks")

    assert (ddp_buckets(*command).status, allowed.status) == (1, 0)
    assert "1 of 2 ranks" in flowing(allowed.stdout)


def test_an_older_window_stands_in_for_a_cut_one_only_when_asked(tmp_path):
    write_run(tmp_path, Job(first_step=5), stamp=1)
    write_run(tmp_path, Job(first_step=20), stamp=2, only_ranks=[0])
    command = ("check", tmp_path, "--fail-on", "warning")

    assert (ddp_buckets(*command).status, ddp_buckets(*command, "--window", "0").status) == (1, 0)


def test_the_terminal_has_only_what_moved_and_markdown_folds_the_rest():
    brief, whole, markdown = (
        ddp_buckets("compare", "base", "late", *flags).stdout for flags in ([], ["--all"], ["--markdown"])
    )

    assert "DataLoader in a step" in brief
    assert "Peak allocated" not in brief + markdown.partition("<details>")[0]
    assert "Peak allocated" in whole
    assert "Peak allocated" in markdown


def test_two_windows_of_one_run_compare(tmp_path):
    write_run(tmp_path / "job", Job(first_step=5), stamp=1)
    write_run(tmp_path / "job", Job(first_step=20, input_us=30_000), stamp=2)

    def compared(*flags):
        return json.loads(ddp_buckets("compare", tmp_path / "job", tmp_path / "job", "--json", *flags).stdout)

    later, earlier = compared("--base-window", 0), compared("--window", 0, "--base-window", 1)

    assert (later["base"], later["outcome"], earlier["outcome"]) == ("job (window 0)", "worse", "better")
    assert "most of all in the DataLoader" in later["verdict"]


def test_a_pull_request_gets_the_largest_of_many_buckets_and_a_plan_the_ranks_that_were_asked_for(tmp_path):
    shapes = tuple((256, 64 * (number + 1)) for number in range(40))
    write_run(tmp_path / "many", Job(shapes=shapes, limits_bytes=(1,), profile_memory=True))

    markdown = ddp_buckets("report", tmp_path / "many", "--markdown").stdout
    by_ranks = ddp_buckets("plan", tmp_path / "many", "--ranks", 8).stdout.partition("By ranks")[2].partition("\n\n")[0]

    assert "28 more buckets" in markdown
    assert f"| {4 * 256 * 64 * 40:,} |" in markdown
    assert re.findall(r"^ *(\d+) ", by_ranks, re.MULTILINE) == ["2", "4", "8"]
    assert "Largest parameter" not in ddp_buckets("plan", tmp_path / "many", "--batch-size", 16).stdout
