import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ddp_buckets_plugin.loading import digest, workers
from ddp_buckets_plugin.loading.logdir.files import Logdir
from ddp_buckets_plugin.loading.runs import AnalysisError
from ddp_buckets_plugin.model.run import Assumptions, Limits
from ddp_buckets_plugin.report import build
from ddp_buckets_plugin.server import store
from ddp_buckets_plugin.server.catalog import Catalog
from ddp_buckets_plugin.server.store import StillLoadingError, Store
from tests.support.logdirs import Job, file_problems
from tests.support.tensorboard import PATIENCE_S, wait_for


class HeldWorker:
    """Stands in for the process, so that a test decides when each file is done."""

    alive = True

    def __init__(self):
        self.begun = []
        self.gate = threading.Event()
        self.gate.set()

    def digest(self, files, limits):
        (file,) = files
        self.begun.append("/".join(file.location.split("/")[-2:]))
        assert self.gate.wait(PATIENCE_S)
        return [digest.digest_file(file, limits)]

    def kill(self):
        self.gate.set()

    close = kill


@pytest.fixture
def worker(monkeypatch):
    worker = HeldWorker()
    monkeypatch.setattr(workers, "Worker", lambda: worker)
    monkeypatch.setattr(store, "_PATIENCE_S", 0.01)
    return worker


@pytest.fixture
def runs(tmp_path, worker):
    for name in "abc":
        Job().write_all(tmp_path / name)
    catalog = Catalog([Logdir(str(tmp_path))])
    catalog.wait_for_first_scan(PATIENCE_S)
    with closing(Store(catalog, Limits(), jobs=1)) as runs:
        yield runs


def poll(runs, name, with_traces=False, **assumptions):
    try:
        return runs.loaded(name, None, Assumptions(**assumptions), with_traces=with_traces)
    except StillLoadingError:
        return None


def load(runs, name, **options):
    return wait_for(lambda: poll(runs, name, **options))


def states(runs):
    return {entry.name: entry.state for entry in runs.entries()}


def rescanned(runs, name):
    before = {entry.name: entry.revision for entry in runs.entries()}.get(name)
    wait_for(lambda: runs.rescan() or {entry.name: entry.revision for entry in runs.entries()}.get(name) != before)


def test_only_the_run_that_is_asked_for_is_read(runs, worker):
    load(runs, "b")

    assert worker.begun == ["b/rank0.json", "b/rank1.json"]
    wait_for(lambda: states(runs) == {"a": "unread", "b": "ready", "c": "unread"})


def test_progress_names_the_file_being_read(runs, worker):
    worker.gate.clear()
    wait_for(lambda: poll(runs, "a") or worker.begun)

    with pytest.raises(StillLoadingError) as loading:
        runs.loaded("a", None, Assumptions(), with_traces=False)

    progress = loading.value.progress
    assert (progress.files_done, progress.files_total, progress.reading) == (0, 2, ("rank0.json",))
    assert states(runs)["a"] == "loading"


def test_the_open_run_overtakes_the_summaries(runs, worker):
    worker.gate.clear()
    runs.summarise_all()
    wait_for(lambda: worker.begun)
    wait_for(lambda: poll(runs, "c") or len(runs._pool._batches) == 2)
    worker.gate.set()

    wait_for(lambda: set(states(runs).values()) == {"ready"})

    assert worker.begun[:4] == ["a/rank0.json", "c/rank0.json", "c/rank1.json", "a/rank1.json"]
    assert len(worker.begun) == 6


def test_twenty_clients_share_the_reading(runs, worker):
    with ThreadPoolExecutor(20) as clients:
        tasks = list(clients.map(lambda n: load(runs, "abc"[n % 3], with_traces=n % 2), range(20)))

    assert [task.report.name for task in tasks] == ["abc"[n % 3] for n in range(20)]
    assert len(worker.begun) == 6


def test_a_late_file_is_the_only_one_read_and_a_deleted_run_goes(runs, worker, tmp_path):
    (tmp_path / "a/rank1.json").unlink()
    rescanned(runs, "a")
    assert ("missing-ranks", None) in file_problems(load(runs, "a").report)

    Job().write(tmp_path / "a/rank1.json", 1)
    rescanned(runs, "a")
    assert file_problems(load(runs, "a").report) == set()
    assert worker.begun == ["a/rank0.json", "a/rank1.json"]

    for path in (tmp_path / "a").iterdir():
        path.unlink()
    rescanned(runs, "a")
    assert list(states(runs)) == ["b", "c"]


def test_reloading_retries_a_file_whose_worker_died(runs, worker, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(worker, "digest", lambda *_: None)
        assert not load(runs, "a").report.traced
        wait_for(lambda: states(runs)["a"] == "ready")
    revision = next(runs.entries()).revision

    runs.rescan()

    assert len(load(runs, "a").report.ranks) == 2
    assert next(runs.entries()).revision != revision


def test_other_assumptions_share_the_traces_and_few_results_are_kept(runs, monkeypatch):
    monkeypatch.setattr(store, "_ABANDONED_AFTER_S", 0)
    first = load(runs, "a").analysed

    last = [load(runs, "a", bucket_cap_mb=cap).analysed for cap in range(30)][-1]

    assert last.evidence.run.ranks is first.evidence.run.ranks
    assert last.evidence.assumptions.bucket_cap_mb == 29
    assert len(runs._tasks) < 12


def test_beyond_the_memory_budget_only_the_two_latest_runs_stay(runs, worker, monkeypatch):
    monkeypatch.setattr(store, "_ABANDONED_AFTER_S", 0)
    monkeypatch.setattr(store, "_MOST_KEPT_BYTES", 1)
    tasks = {name: load(runs, name) for name in "abc"}
    for task in tasks.values():
        task.wait(PATIENCE_S)

    assert [load(runs, name) is tasks[name] for name in "cba"] == [True, True, False]
    assert len(load(runs, "a", with_traces=True).analysed.evidence.run.ranks) == 2
    assert len(worker.begun) == 6


def test_a_fault_in_one_analysis_is_named_and_costs_that_run(runs, monkeypatch):
    real = build.build_report
    monkeypatch.setattr(build, "build_report", lambda one: 1 / 0 if one.evidence.run.name == "a" else real(one))

    runs.summarise_all()

    wait_for(lambda: states(runs) == {"a": "failed", "b": "ready", "c": "ready"})
    with pytest.raises(AnalysisError, match="analysis of a failed: ZeroDivisionError"):
        load(runs, "a")
