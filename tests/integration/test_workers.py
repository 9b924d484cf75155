"""Real worker processes. A named pipe in place of a trace holds one in mid-read for as long as a test needs."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ddp_buckets_plugin.loading import runs
from ddp_buckets_plugin.loading.logdir.files import StoredFile
from ddp_buckets_plugin.loading.workers import WorkerPool
from ddp_buckets_plugin.model.run import Limits
from tests.support.logdirs import Job, only_report
from tests.support.tensorboard import wait_for

PARENT = """
import sys
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.loading.logdir.files import StoredFile
from ddp_buckets_plugin.loading.workers import WorkerPool
list(WorkerPool(1).read([StoredFile(name="", location=sys.argv[1], size_bytes=0, version="")], Limits()))
"""
#: The first worker is a fork, and dies of any file. Those that replace it die only of the second.
KILLING = """
import os, pathlib, sys
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.loading import workers
from ddp_buckets_plugin.loading.logdir.files import StoredFile
workers._START = workers._START.replace("serve()", "import os; w = sys.modules[serve.__module__]; r = w.digest_file; "
    "w.digest_file = lambda file, limits: os._exit(1) if file.name == '1' else r(file, limits); serve()")
workers.digest_file = lambda *_: os._exit(1)
paths = enumerate(pathlib.Path(sys.argv[1]).iterdir())
files = [StoredFile(name=str(at), location=str(path), size_bytes=0, version="") for at, path in paths]
digests = dict(workers.WorkerPool(1).read(files, Limits()))
print(sum(bool(one.outlines) for one in digests.values()), *(file.name for file in files if digests[file].problem))
"""


def stored(path):
    return StoredFile(name=path.name, location=str(path), size_bytes=0, version="")


def new_children(before):
    return set(psutil.Process().children()) - before


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture
def pipe(tmp_path):
    os.mkfifo(tmp_path / "held.json")
    return tmp_path / "held.json"


def test_workers_give_the_same_report_and_none_is_left(tmp_path, monkeypatch):
    Job(world_size=5).write_all(tmp_path)
    # A module in the working folder must not take the place of a library.
    (tmp_path / "msgspec.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    monkeypatch.setattr(runs, "_WORTH_A_WORKER_BYTES", 0)
    before, seen = set(psutil.Process().children()), set()

    report = only_report(tmp_path, jobs=2, use_cache=False, on_progress=lambda _: seen.update(new_children(before)))

    assert report == only_report(tmp_path, jobs=1, use_cache=False)
    assert (len(report.ranks), len(seen), new_children(before)) == (5, 2, set())


def test_a_killed_worker_costs_the_file_that_it_was_reading(tmp_path, pipe):
    files = [stored(path) for path in (pipe, *Job().write_all(tmp_path))]
    before = set(psutil.Process().children())

    with contextlib.closing(WorkerPool(1)) as pool, ThreadPoolExecutor(1) as thread:
        digests = thread.submit(lambda: dict(pool.read(files, Limits())))
        with pipe.open("wb"):
            (worker,) = new_children(before)
            worker.kill()
            held, first, second = (digests.result()[file] for file in files)

    assert (held.problem.id, held.problem.file, held.passing) == ("unreadable", "held.json", True)
    assert (first.outlines[0].rank, second.outlines[0].rank) == (0, 1)
    assert new_children(before) == set()


def test_a_file_that_kills_its_worker_does_not_cost_those_sent_with_it(tmp_path):
    Job(world_size=20).write_all(tmp_path)

    result = subprocess.run([sys.executable, "-c", KILLING, tmp_path], capture_output=True, text=True, check=True)

    assert result.stdout.split() == ["19", "1"]


def test_a_busy_worker_ends_when_its_parent_is_killed(pipe):
    parent = subprocess.Popen([sys.executable, "-c", PARENT, pipe])

    with pipe.open("wb"):
        (worker,) = psutil.Process(parent.pid).children()
        assert not has_ended(worker)
        parent.kill()
        parent.wait()

        wait_for(lambda: has_ended(worker))
