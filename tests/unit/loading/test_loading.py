import errno
import io
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from ddp_buckets_plugin import load
from ddp_buckets_plugin.errors import InputError, UsageError
from ddp_buckets_plugin.loading import digest
from ddp_buckets_plugin.loading.logdir import storage
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.model.history_format import MAGIC
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.model.side_files import Capture
from ddp_buckets_plugin.readers.traces import reader
from ddp_buckets_plugin.report import build
from tests.support.logdirs import Job, file_problems, files_by_rank, only_report, reports_in

CAPTURE = "index, name, memory.total [MiB], memory.used [MiB]\n0, Some GPU, 16384 MiB, 4189 MiB\n"


def test_load_takes_a_path_a_string_or_one_file(tmp_path):
    first, _ = Job(elements=250).write_all(tmp_path / "a")

    (run,) = load(tmp_path).runs

    assert (run.name, run.world_size) == ("a", 2)
    # Two steps of two all-reduces of 250 floats.
    assert [(row.calls, row.total_bytes) for rank in run.ranks for row in rank.communication] == [(4, 4000)] * 2
    assert msgspec.json.encode(load(str(tmp_path), cache=False)) == msgspec.json.encode(load(tmp_path))
    assert [(run.name, files_by_rank(run)) for run in load(first).runs] == [("a", {0: "rank0.json"})]


def test_importing_the_package_and_the_loader_brings_in_nothing_else_of_ours():
    code = "import sys, ddp_buckets_plugin.server.loader; print(*sorted(sys.modules))"

    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert [name for name in modules if name.startswith(("ddp_buckets_plugin", "msgspec"))] == [
        "ddp_buckets_plugin",
        "ddp_buckets_plugin.server",
        "ddp_buckets_plugin.server.loader",
    ]


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot list .*absent"):
        load(tmp_path / "absent")
    with pytest.raises(InputError, match="No profiler trace was found"):
        load(tmp_path)
    with pytest.raises(UsageError, match="bucket_cap_mb"):
        load(tmp_path, bucket_cap_mb=float("nan"))


def test_a_run_is_its_own_folder_or_the_only_one_below(tmp_path):
    Job().write_all(tmp_path / "a/b")
    assert load_run(str(tmp_path), LoadOptions()).report.name == "a/b"
    Job().write_all(tmp_path / "a")
    assert load_run(str(tmp_path / "a"), LoadOptions()).report.name == "a"
    with pytest.raises(UsageError, match=r"2 runs \(a, a/b\)"):
        load_run(str(tmp_path), LoadOptions())


def test_a_file_being_written_is_named_and_read_again_when_it_changes(tmp_path):
    Job().write(tmp_path / "rank0.json", 0)
    text = Job().text(1)
    growing = tmp_path / "rank1.pt.trace.json"

    growing.with_suffix(".json.tmp").write_text(text[:500])
    assert file_problems(only_report(tmp_path)) == {("unfinished", growing.name + ".tmp"), ("missing-ranks", None)}
    growing.with_suffix(".json.tmp").unlink()
    growing.write_text("")
    assert {file for _, file in file_problems(only_report(tmp_path))} == {growing.name, None}
    growing.write_text(text[:-200])
    cut = only_report(tmp_path)
    assert (file_problems(cut), [rank.complete for rank in cut.ranks]) == ({("truncated", growing.name)}, [True, False])
    growing.write_text(text)
    assert file_problems(only_report(tmp_path)) == set()


def test_a_file_that_vanishes_while_loading_is_named_and_the_rest_shows(tmp_path):
    _, second = Job().write_all(tmp_path)

    report = only_report(tmp_path, on_progress=lambda _: second.unlink(missing_ok=True))

    assert files_by_rank(report) == {0: "rank0.json"}
    assert file_problems(report) == {("unreadable", "rank1.json"), ("missing-ranks", None)}


def test_a_run_with_nothing_readable_says_why(tmp_path):
    (tmp_path / "rank0.pt.trace.json").symlink_to(tmp_path / "absent")

    report = only_report(tmp_path)

    assert (report.traced, file_problems(report)) == (False, {("unreadable", "rank0.pt.trace.json")})


def test_a_passing_failure_is_not_remembered(tmp_path, monkeypatch):
    Job().write_all(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(reader, "read_traces", lambda *_: bytearray(1 << 62))
        assert "not enough memory" in only_report(tmp_path).problems[0].message

    assert file_problems(only_report(tmp_path)) == set()


def test_a_fault_in_the_analysis_costs_one_run(tmp_path, monkeypatch):
    Job().write_all(tmp_path / "bad")
    Job().write_all(tmp_path / "good")
    real = build.build_report
    monkeypatch.setattr(build, "build_report", lambda one: real(one) if one.evidence.run.name == "good" else 1 / 0)

    reports = reports_in(tmp_path)

    assert len(reports["good"].ranks) == 2
    (problem,) = reports["bad"].problems
    assert problem.message == "The analysis of bad failed: ZeroDivisionError: division by zero"


def test_progress_counts_files(tmp_path):
    Job().write_all(tmp_path)
    seen = []

    only_report(tmp_path, jobs=1, on_progress=seen.append)

    assert [msgspec.structs.astuple(one) for one in seen] == [
        (0, 2, ("rank0.json",)),
        (1, 2, ("rank1.json",)),
        (2, 2, ()),
    ]


def test_side_files_are_read_up_to_their_limit(tmp_path):
    Job().write_all(tmp_path)
    (tmp_path / "NVIDIA_SMI.csv").write_text(CAPTURE)
    (tmp_path / "nvidia-smi.long.txt").write_text(CAPTURE + "\n")
    (tmp_path / "nvidia-smi.broken.txt").write_text("command not found")

    run = load_run(str(tmp_path), LoadOptions(limits=Limits(side_file_bytes=len(CAPTURE)))).evidence.run

    assert [capture.file for capture in run.all_of(Capture)] == ["NVIDIA_SMI.csv"]
    assert file_problems(run) == {("over-limit", "nvidia-smi.long.txt"), ("unreadable", "nvidia-smi.broken.txt")}


def test_the_logdir_is_only_read(tmp_path):
    Job().write_all(tmp_path / "a")

    def state():
        return {path: path.stat().st_ctime_ns for path in (tmp_path, *tmp_path.rglob("*"))}

    before = state()
    load(tmp_path)

    assert state() == before


def test_a_trace_whose_disk_fails_while_it_is_read_is_named_and_tried_again(tmp_path, monkeypatch):
    class Vanishing(io.BytesIO):
        def read(self, size):
            raise OSError(errno.ESTALE, "Stale file handle")

    Job(None).write(tmp_path / "a.json", 0)
    with monkeypatch.context() as patch:
        patch.setattr(digest, "open_file", lambda _: Vanishing())
        assert [one.message for one in only_report(tmp_path).problems] == [
            "a.json could not be read: Stale file handle."
        ]

    assert file_problems(only_report(tmp_path)) == set()


@pytest.mark.parametrize("name", ["train.log", "rank0.history"])
@pytest.mark.parametrize("is_scanned", [False, True], ids=["never opens", "fails after the scan"])
def test_a_file_that_will_not_open_is_named_until_it_does(tmp_path, monkeypatch, name, is_scanned):
    Job().write_all(tmp_path)
    (tmp_path / name).write_bytes(MAGIC if name.endswith("history") else b"step 1\n")
    refuses = [not is_scanned]

    def guarded(path, mode):
        if refuses[-1] and path.endswith(name):
            raise PermissionError(13, "Permission denied")
        return Path(path).open(mode)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "open", guarded, raising=False)
        assert file_problems(only_report(tmp_path, on_progress=lambda _: refuses.append(True))) == {
            ("unreadable", name)
        }

    assert file_problems(only_report(tmp_path)) == set()
