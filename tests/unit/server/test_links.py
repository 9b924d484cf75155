"""A link keeps its figures, or says that they are gone, whatever else arrives in the logdir or leaves it."""

import random
from contextlib import closing

import pytest

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.loading.logdir.files import Logdir
from ddp_buckets_plugin.model.run import Assumptions, Limits
from ddp_buckets_plugin.server import store
from ddp_buckets_plugin.server.catalog import Catalog
from ddp_buckets_plugin.server.store import Store
from tests.support.logdirs import Job

LAYOUTS = {
    "one folder": "job/rank{rank}.{start}.{first}.json",
    "a folder for each step": "job/iteration_{first}{start}/rank{rank}.json",
    "a folder for each rank": "job/rank{rank}/{start}.{first}.json",
    "both": "job/iteration_{first}{start}/rank{rank}/trace.json",
    "a folder for each host": "job/node{rank}/{start}.{first}.json",
}
#: By start of the job and first step. The job was restarted, so a step's number comes twice. Each has its own size.
WINDOWS = {(0, 10): 1000, (0, 110): 2000, (0, 210): 3000, (1, 10): 4000}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_PATIENCE_S", 60)
    (tmp_path / "logs").mkdir()
    with closing(Store(Catalog([Logdir(str(tmp_path / "logs"))]), Limits(), jobs=1)) as opened:
        yield opened


def write(path, start, first, rank):
    job = Job(pid=100 + 50 * start, start_s=3600 * start, elements=WINDOWS[start, first])
    job.write(path, rank, steps=(first, first + 1))


def shown(server, run, window=None):
    return server.loaded(run, window, Assumptions(), with_traces=False).report


def elements_in(report):
    (row,) = report.ranks[0].communication
    return row.total_bytes // row.calls // 4


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_any_order_of_arrivals_and_deletions(server, tmp_path, layout, seed):
    chance, logdir = random.Random(f"{layout} {seed}"), tmp_path / "logs"
    files = {
        logdir / LAYOUTS[layout].format(start=start, first=first, rank=rank): (start, first, rank)
        for start, first in WINDOWS
        for rank in range(2)
    }
    links, names = {}, set()
    for path in [*chance.sample(list(files), len(files)), *chance.sample(list(files), len(files))]:
        path.unlink() if path.exists() else write(path, *files[path])
        server.rescan()
        for entry in list(server.entries()):
            names.add(entry.name)
            latest = shown(server, entry.name)
            links.setdefault((entry.name, latest.window.name), elements_in(latest))
        present = {WINDOWS[start, first] for path, (start, first, _) in files.items() if path.exists()}
        for link, elements in links.items():
            try:
                assert elements_in(shown(server, *link)) == elements
            except UsageError as error:
                assert "gone" in str(error)  # noqa: PT017
                assert elements not in present or "host" in layout
    assert names == {"job"} or "host" in layout


def test_links_that_name_a_folder_of_a_run_and_count_its_windows_keep_their_steps(server, tmp_path):
    for first in (10, 110):
        for rank in range(2):
            write(tmp_path / "logs" / "job" / f"iteration_{first}" / f"rank{rank}.json", 0, first, rank)
    server.rescan()

    links = [("job/iteration_10", None), ("job/iteration_10", 0), ("job/iteration_110", 0), ("job", 0), ("job", 1)]

    assert [shown(server, *link).window.first_step for link in links] == [10, 10, 110, 10, 110]


def test_folders_of_a_sweep_over_loras_rank_stay_runs(server, tmp_path):
    for rank in (1, 8):
        Job(pid=100 * rank).write_all(tmp_path / "logs" / "lora" / f"rank{rank}")
        server.rescan()
    assert [entry.name for entry in server.entries()] == ["lora/rank1", "lora/rank8"]
