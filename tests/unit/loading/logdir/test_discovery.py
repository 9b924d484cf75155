import json
import os
import pickle

import fsspec
import pytest

from ddp_buckets_plugin.loading.logdir import storage
from ddp_buckets_plugin.loading.logdir.discovery import Scanner
from ddp_buckets_plugin.loading.logdir.files import Logdir
from ddp_buckets_plugin.loading.logdir.storage import parse_logdir_spec
from tests.support.logdirs import Job, files_by_rank, only_report, reports_in


def found(*logdirs):
    scan = Scanner([logdir if isinstance(logdir, Logdir) else Logdir(str(logdir)) for logdir in logdirs]).scan()
    return {run.name: [file.name for file in run.traces] for run in scan.runs}


def test_runs_are_named_by_their_path_and_the_root_by_its_base_name(tmp_path):
    for folder in ("logs", "logs/a", "logs/a/deep/er", "logs/b10", "logs/b9"):
        Job().write_all(tmp_path / folder)

    assert list(found(tmp_path / "logs")) == ["logs", "a", "a/deep/er", "b9", "b10"]


def test_a_root_and_a_folder_of_the_same_name_stay_two_runs(tmp_path):
    Job().write(tmp_path / "logs/top.json", 0)
    Job().write(tmp_path / "logs/logs/inner.json", 0)

    assert found(tmp_path / "logs") == {"logs": ["top.json"], "logs (2)": ["inner.json"]}


def test_traces_are_known_by_content_and_ranks_by_header(tmp_path):
    job = Job(world_size=3)
    job.write(tmp_path / "rank2.pt.trace.json", 0)
    job.write(tmp_path / "no extension", 1)
    job.write(tmp_path / "x.gz", 2).rename(tmp_path / "PROFILE.BIN")
    (tmp_path / "config.json").write_text(json.dumps({"learning_rate": 0.1}))
    (tmp_path / "weights.pt").write_bytes(bytes(range(256)))

    report = only_report(tmp_path)

    assert files_by_rank(report) == {0: "rank2.pt.trace.json", 1: "no extension", 2: "PROFILE.BIN"}
    assert not [problem for problem in report.problems if problem.file in ("config.json", "weights.pt")]


def test_other_files_never_make_a_run(tmp_path):
    Job().write_all(tmp_path / "real")
    (tmp_path / "side").mkdir()
    (tmp_path / "side/train.log").write_text("To avoid running out of memory, we use a small batch.")
    (tmp_path / "side/config.pkl").write_bytes(pickle.dumps(tmp_path))
    (tmp_path / "side/metrics.json").write_text(json.dumps([{"name": "loss", "value": 1}]))
    Job().write(tmp_path / "side/rank0.json.tmp", 0)

    assert list(reports_in(tmp_path)) == ["real"]


@pytest.mark.parametrize("name", ["two words", "cap[25]", "é ß 训练", "a*b?", "100%", "x:y,z", "line\nbreak", "²"])
def test_odd_names_are_kept(tmp_path, name):
    Job().write_all(tmp_path / name, name + " {}.json")

    assert files_by_rank(reports_in(tmp_path)[name]) == {0: f"{name} 0.json", 1: f"{name} 1.json"}
    assert list(reports_in(tmp_path / name)) == [name]


def test_a_name_that_is_not_utf8_is_spelled_out(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    Job().write_all(tmp_path / name, name + "{}.json")

    assert files_by_rank(reports_in(tmp_path)["caf\\xe9"]) == {0: "caf\\xe90.json", 1: "caf\\xe91.json"}


def test_links_are_followed_and_each_folder_is_listed_once(tmp_path):
    logs = tmp_path / "logs"
    Job().write_all(logs / "z/real")
    Job().write_all(tmp_path / "elsewhere")
    Job().write_all(tmp_path / "beside the logdir")
    (logs / "linked").symlink_to(tmp_path / "elsewhere")
    (logs / "alias").symlink_to(logs / "z/real")
    (logs / "z/real/loop").symlink_to(logs)
    (logs / "up").symlink_to(tmp_path)
    (logs / "itself").symlink_to(logs / "itself")
    (tmp_path / "elsewhere/back").symlink_to(logs / "z")

    assert list(found(logs)) == ["linked", "z/real"]


def test_a_pipe_is_never_opened(tmp_path):
    Job().write(tmp_path / "a/rank0.json", 0)
    os.mkfifo(tmp_path / "a/rank1.pt.trace.json")

    assert found(tmp_path) == {"a": ["rank0.json"]}


def test_a_later_scan_opens_only_what_is_new(tmp_path, monkeypatch):
    scanner = Scanner([Logdir(str(tmp_path))])
    Job().write(tmp_path / "old", 0)
    (before,) = scanner.scan().runs
    opened, read_start = [], storage.read_start
    monkeypatch.setattr(storage, "read_start", lambda file, size: opened.append(file.name) or read_start(file, size))

    (unchanged,) = scanner.scan().runs
    Job().write(tmp_path / "new", 1)
    (after,) = scanner.scan().runs

    assert opened == ["new"]
    assert before.revision == unchanged.revision != after.revision


def test_a_logdir_that_is_absent_costs_only_itself(tmp_path):
    Job().write_all(tmp_path / "here")

    scan = Scanner(parse_logdir_spec(f"gone:{tmp_path}/gone,kept:{tmp_path}")).scan()

    assert [run.name for run in scan.runs] == ["kept/here"]
    assert scan.errors == (f"Cannot list {tmp_path}/gone: No such file or directory.",)


def test_logdir_spec_takes_labels_urls_and_bare_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/user")

    assert parse_logdir_spec("a:logs/,b:s3://bucket/x/,gs://bucket,/abs/with:colon,c:~/logs,d:file:///e,") == [
        Logdir(f"{tmp_path}/logs", "a"),
        Logdir("s3://bucket/x", "b"),
        Logdir("gs://bucket"),
        Logdir("/abs/with:colon"),
        Logdir("/home/user/logs", "c"),
        Logdir("/e", "d"),
    ]


def test_tools_folders_are_skipped_in_an_object_store_too(tmp_path):
    root = f"memory://{tmp_path.name}"
    for folder in ("a", "a/.ipynb_checkpoints"):
        fsspec.filesystem("memory").pipe(f"{root}/{folder}/rank0.json", Job().text(0).encode())

    assert list(found(root)) == ["a"]
