"""The routes, in a real TensorBoard."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from ddp_buckets_plugin import load
from tests.support.logdirs import Job
from tests.support.tensorboard import ask, ask_json, fetch, run_names, running_tensorboard, wait_for

ODD_NAME = 'é "x" <b>&run=a'


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    root = tmp_path_factory.mktemp("server")
    for name in ("a", ODD_NAME):
        Job().write_all(root / "logs" / name)
    Job(elements=5).write_all(root / "logs/a", "late{}.json", steps=[7, 8])
    Job(world_size=40).write_all(root / "logs/wide")
    Job().write_all(root / "private")
    return root / "logs"


@pytest.fixture(scope="module")
def url(logs):
    with running_tensorboard("--logdir", logs, "--path_prefix=/behind/proxy", "--ddp_buckets_jobs=1") as url:
        yield url


def is_active(url):
    return json.loads(fetch(f"{url}data/plugins_listing")[2])["ddp_buckets"]["enabled"]


def test_the_tab_is_listed_with_its_bundle(url):
    status, headers, body = ask(url, "index.js")

    assert is_active(url)
    assert (status, headers.get_content_type()) == (200, "text/javascript")
    assert b"render" in body


def test_twenty_clients_all_get_the_report_of_load(url, logs):
    expected = {run.name: json.loads(msgspec.json.encode(run)) for run in load(logs, cache=False).runs}
    names = ["a", ODD_NAME] * 10

    with ThreadPoolExecutor(len(names)) as clients:
        reports = list(clients.map(lambda name: ask_json(url, "run", run=name), names))

    assert reports == [expected[name] for name in names]


def test_arguments_reach_the_run(url):
    assert ask_json(url, "run", run="a")["window"]["first_step"] == 7
    assert ask_json(url, "run", run="a", window=0)["window"]["first_step"] == 2
    wide = ask_json(url, "run", run="wide", rank=39)
    assert (len(wide["rank_numbers"]), wide["ranks"][-1]["rank"]) == (40, 39)
    assert len(wide["ranks"]) <= 33


@pytest.mark.parametrize(
    ("route", "params", "key", "value"),
    [
        ("timeline", {"rank": 1, "step": 8}, "step", 8),
        ("ranks_timeline", {}, "rank_count", 2),
        ("arrivals", {}, "ranks", [0, 1]),
        ("memory_curve", {"rank": 1}, "rank", 1),
        ("balance", {}, "schema", 1),
        ("compare", {"base": ODD_NAME}, "base", ODD_NAME),
        ("peer", {"rank": 1}, "rank", 1),
        ("export", {"format": "json"}, "schema", 2),
    ],
)
def test_each_view_is_answered(url, route, params, key, value):
    assert ask_json(url, route, run="a", **params)[key] == value


def test_a_download_has_a_harmless_header(url):
    status, headers, body = ask(url, "export", run=ODD_NAME, format="html")

    assert status == 200
    assert b"ddp-buckets-data" in body
    disposition = headers["Content-Disposition"]
    assert disposition.startswith("attachment; ")
    assert (disposition.isascii(), disposition.count('"')) == (True, 2)


def test_summaries_fill_the_list(url):
    def listing():
        runs = ask_json(url, "runs", summaries=1)["runs"]
        return all(run["state"] == "ready" for run in runs) and runs

    assert {run["name"]: run["summary"]["rank_count"] for run in wait_for(listing)} == {"a": 2, "wide": 40, ODD_NAME: 2}


@pytest.mark.parametrize(
    ("route", "params"),
    [
        ("run", {}),
        ("run", {"run": "a", "window": 9}),
        ("run", {"run": "a", "bucket_cap_mb": "inf"}),
        ("timeline", {"run": "a", "rank": "../0"}),
        ("peer", {"run": "a", "rank": 7}),
        ("compare", {"run": "a"}),
        ("export", {"run": "a", "format": "exe"}),
    ],
)
def test_a_bad_argument_is_a_400_with_a_sentence(url, route, params):
    status, _, body = ask(url, route, **params)

    assert status == 400
    assert " " in json.loads(body)["error"]


def test_no_name_reaches_a_run_outside_the_logdir(url, logs):
    private = logs.parent / "private"
    for name in ("../private", "a/../../private", private, f"file://{private}", "a\0"):
        assert ask(url, "run", run=name)[0] == 404
        assert ask(url, "peer", run=name)[0] == 404
        assert ask(url, "export", run="a", base=name, format="markdown")[0] == 404


def test_only_get_is_allowed(url):
    assert fetch(f"{url}data/plugin/ddp_buckets/runs", "POST")[0] == 405


def test_a_second_tensorboard_on_the_same_cache_with_a_spec_a_limit_and_late_runs(url, logs, tmp_path):
    spec = f"first:{tmp_path}/first,second:{tmp_path}/second"
    with running_tensorboard("--logdir_spec", spec, "--ddp_buckets_max_side_file_mib=0.000001") as other:
        assert run_names(other) == []
        assert not is_active(other)
        assert len(ask_json(other, "runs")["errors"]) == 2

        (tmp_path / "first").symlink_to(logs / "a")
        Job().write_all(tmp_path / "second/x")
        (tmp_path / "second/x/nvidia-smi.txt").write_text("more than two bytes")

        wait_for(lambda: run_names(other, rescan=1) == ["first", "second/x"])
        assert is_active(other)
        assert ask_json(other, "run", run="first")["ranks"] == ask_json(url, "run", run="a")["ranks"]
        assert "over-limit" in [problem["id"] for problem in ask_json(other, "run", run="second/x")["problems"]]


def test_a_bad_flag_ends_in_one_line(tmp_path):
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={tmp_path}", "--port=0", "--ddp_buckets_jobs=0"]

    result = subprocess.run(command, capture_output=True, text=True, timeout=120)

    assert result.returncode == 1
    assert "--ddp_buckets_jobs must be a number above 0" in result.stderr.splitlines()[-1]
