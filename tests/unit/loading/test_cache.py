import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ddp_buckets_plugin.loading import assembly, cache
from ddp_buckets_plugin.loading.cache import Cache, cache_key, pack
from ddp_buckets_plugin.model.run import Assumptions, Limits
from tests.support.logdirs import Job, only_report


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DDP_BUCKETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def logs(tmp_path):
    Job().write_all(tmp_path / "logs")
    return tmp_path / "logs"


def files_read(logs, **options):
    progress = []
    only_report(logs, jobs=1, on_progress=progress.append, **options)
    return [name for step in progress for name in step.reading]


def test_a_reopened_run_is_neither_read_nor_analysed(folder, logs, monkeypatch):
    cold = only_report(logs)
    monkeypatch.delattr(assembly, "Assembly")

    assert only_report(logs) == cold


def test_files_are_read_again_only_when_they_or_the_code_or_the_limits_change(folder, logs, monkeypatch):
    both = ["rank0.json", "rank1.json"]
    assert files_read(logs) == both
    assert files_read(logs, assumptions=Assumptions(bucket_cap_mb=3)) == []
    assert files_read(logs, use_cache=False) == both
    assert files_read(logs, limits=Limits(nesting=50)) == both
    Job(elements=7).write(logs / "rank1.json", 1)
    assert files_read(logs) == ["rank1.json"]
    monkeypatch.setattr(cache, "CODE_FINGERPRINT", "a later release")
    assert files_read(logs) == both


def test_a_copy_of_the_same_size_and_time_is_not_taken_for_the_original(folder, logs):
    only_report(logs)
    before = [path.stat() for path in sorted(logs.iterdir())]
    for path, status in zip(Job(elements=2000).write_all(logs), before, strict=True):
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    assert only_report(logs).ranks[0].communication[0].total_bytes == 4 * 2000 * 4


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + bytes([data[-1] ^ 1])]
)
def test_corrupt_entries_are_misses(folder, logs, damage):
    expected = only_report(logs)
    for entry in folder.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))

    assert files_read(logs) == ["rank0.json", "rank1.json"]
    assert only_report(logs) == expected


def test_any_one_entry_may_be_lost(folder, logs):
    only_report(logs)
    for number, entry in enumerate(list(folder.iterdir())):
        entry.unlink()
        options = {"assumptions": Assumptions(link_gbit=number + 1)}
        assert only_report(logs, **options) == only_report(logs, use_cache=False, **options)


def test_a_cache_that_cannot_be_made_is_done_without(folder, logs):
    folder.write_text("a file is in the way")

    assert only_report(logs) == only_report(logs, use_cache=False)
    assert files_read(logs) == ["rank0.json", "rank1.json"]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_leaves_nothing_behind(folder, logs, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "replace", refuse)

    assert len(only_report(logs).ranks) == 2
    assert list(folder.iterdir()) == []


def test_the_size_is_bounded_and_what_is_in_use_or_not_ours_stays(tmp_path):
    (tmp_path / "notes.entry").write_bytes(bytes(50_000))
    store = Cache(tmp_path, max_bytes=16_000)
    for number in range(100):
        store.put(cache_key(number), pack(bytes(900)))
        # A file system's clock is too coarse to order writes that follow each other this closely.
        os.utime(tmp_path / f"{cache_key(number)}.entry", (number, number))
        assert store.get(cache_key(0), bytes) == bytes(900)

    assert 50_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 66_000
    assert (store.get(cache_key(1), bytes), store.get(cache_key(99), bytes)) == (None, bytes(900))


def test_writers_that_share_an_entry_never_show_a_mixture(tmp_path):
    def write_and_read(number):
        store = Cache(tmp_path)
        store.put(cache_key(), pack(bytes([number]) * 200_000))
        return len(set(store.get(cache_key(), bytes)))

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(write_and_read, range(40))) == {1}


def test_a_cached_report_is_loaded_without_the_readers_and_analyses(folder, logs):
    code = "import sys, ddp_buckets_plugin as p; p.load(sys.argv[1]); print('numpy' in sys.modules)"

    imported = [subprocess.check_output([sys.executable, "-c", code, logs], text=True).strip() for _ in range(2)]

    assert imported == ["True", "False"]
