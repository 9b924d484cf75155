import pickle
from fractions import Fraction

import pytest

from ddp_buckets_plugin.loading.cache import Cache
from ddp_buckets_plugin.loading.logdir import bystanders, storage
from ddp_buckets_plugin.loading.logdir.discovery import Scanner
from ddp_buckets_plugin.loading.logdir.files import Logdir
from tests.support.logdirs import Job, file_problems, only_report

CRASH = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


@pytest.fixture
def logdir(tmp_path, monkeypatch):
    monkeypatch.setattr(bystanders, "_WATCHED", 10)
    Job().write_all(tmp_path / "logs" / "job")
    (tmp_path / "logs" / "other").mkdir()
    (tmp_path / "logs" / "other" / "train.log").write_text("step 1\n")
    for number in range(120):
        path = tmp_path / "logs" / "data" / str(number % 3) / f"{number}.{('txt', 'json', 'jpg', 'bin')[number % 4]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"label": 3}')
    return tmp_path / "logs"


def scanner_of(logdir):
    return Scanner([Logdir(str(logdir))], Cache(logdir.parent / "cache"))


def names_in(scan):
    return [run.name for run in scan.runs]


def test_a_later_scan_looks_only_at_the_runs_and_a_few_others(logdir, monkeypatch):
    scanner_of(logdir).scan()
    look, seen = storage._regular_file, []
    monkeypatch.setattr(storage, "_regular_file", lambda name, path: seen.append(name) or look(name, path))

    assert names_in(scanner_of(logdir).scan()) == ["job"]
    assert len(seen) == 2 + 10


def test_it_still_notices_a_new_trace_of_any_name_and_a_log_that_ends_in_a_crash(logdir):
    scanner_of(logdir).scan()
    Job().write(logdir / "data" / "1" / "oddly-named", 0)
    (logdir / "other" / "train.log").write_text(CRASH)

    assert names_in(scanner_of(logdir).scan()) == ["data/1", "job", "other"]


def test_a_quick_scan_lists_the_runs_with_telling_names_and_leaves_the_rest_to_the_next(logdir):
    Job().write(logdir / "data" / "1" / "oddly-named", 0)
    scanner = scanner_of(logdir)

    assert (names_in(scanner.scan(is_quick=True)), scanner.has_put_off) == (["job"], True)
    assert (names_in(scanner.scan()), scanner.has_put_off) == (["data/1", "job"], False)


@pytest.mark.parametrize("name", ["snapshot_100.pkl", "transcript.pkl", "rank0.pkl"])
def test_a_pickle_of_something_else_is_no_problem_and_no_run(tmp_path, name):
    Job().write_all(tmp_path / "job")
    (tmp_path / "results").mkdir()
    other = Fraction(1, 2) if name.startswith("snapshot") else {"segments": [{"start": 0.0, "text": "hello"}]}
    for folder in ("job", "results"):
        (tmp_path / folder / name).write_bytes(pickle.dumps(other))

    assert file_problems(only_report(tmp_path)) == set()
