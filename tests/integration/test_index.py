"""`ddp-buckets index`, locally and on a real Dask cluster on loopback."""

import os
import signal
import sys

import pytest
from distributed import Client, LocalCluster

from ddp_buckets_plugin.cli.main import main
from ddp_buckets_plugin.loading import assembly, cluster, digest
from tests.support.logdirs import Job, reports_in

ON_LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False},
}


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.setenv("DDP_BUCKETS_CACHE", str(tmp_path / "cache"))
    Job(world_size=8).write_all(tmp_path / "logs/wide")
    Job(pid=500).write_all(tmp_path / "logs/narrow")
    return tmp_path / "logs"


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, local_directory=tmp_path_factory.mktemp("dask"), **ON_LOOPBACK
        ) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client


def assert_reports_are_cached(logs, monkeypatch):
    expected = reports_in(logs, use_cache=False)
    monkeypatch.delattr(assembly, "Assembly")
    assert reports_in(logs) == expected


def test_index_fills_the_cache_and_a_second_pass_reads_only_what_is_new(logs, capsys, monkeypatch):
    assert main(["index", str(logs), "--jobs", "2"]) == 0
    first = capsys.readouterr()
    (logs / "narrow/rank2.json").write_text("no JSON")
    assert main(["index", str(logs)]) == 0
    second = capsys.readouterr()

    assert "2 runs: 10 files read, 0 already" in first.out
    assert "10/10" in first.err
    assert "1 file read, 10 already" in second.out
    assert "narrow: rank2.json" in second.err
    assert_reports_are_cached(logs, monkeypatch)


def test_index_fails_when_it_cannot_do_its_one_job(logs, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert main(["index", str(logs), "--scheduler", "tcp://127.0.0.1:0"]) == 2
    assert "dask[distributed]" in capsys.readouterr().err
    (tmp_path / "cache").write_text("a file is in the way")
    assert main(["index", str(logs)]) == 2
    assert "Cannot write to the cache" in capsys.readouterr().err


def test_workers_with_other_code_are_refused(dask, logs, capsys, monkeypatch):
    monkeypatch.setattr(cluster, "CODE_FINGERPRINT", "another release")

    assert main(["index", str(logs), "--scheduler", dask.scheduler.address]) == 2
    assert "another version" in capsys.readouterr().err


@pytest.mark.parametrize("kills", [False, True])
def test_a_cluster_gives_the_same_reports_also_when_a_worker_is_killed(dask, logs, tmp_path, monkeypatch, kills):
    fuse = tmp_path / "fuse"

    def arm():
        """On each worker: the first to reach rank 3 kills itself."""
        from ddp_buckets_plugin.loading import cluster, digest

        def digest_file(file, limits):
            if file.name == "rank3.json" and fuse.exists():
                fuse.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            return digest.digest_file(file, limits)

        cluster.digest_file = digest_file

    if kills:
        fuse.touch()
        dask.run(arm)
    with monkeypatch.context() as patch:
        # Only the cluster can read a whole trace now.
        patch.delattr(digest, "digest_file")
        assert main(["index", str(logs), "--scheduler", dask.scheduler.address]) == 0

    assert not fuse.exists()
    assert_reports_are_cached(logs, monkeypatch)


def test_a_scheduler_that_goes_away_is_named(logs, capsys, monkeypatch):
    with LocalCluster(n_workers=0, **ON_LOOPBACK) as empty:
        wait_for_some = cluster._wait_for_some

        def lose_the_scheduler(client, futures):
            empty.close()
            return wait_for_some(client, futures)

        monkeypatch.setattr(cluster, "_wait_for_some", lose_the_scheduler)
        assert main(["index", str(logs), "--scheduler", empty.scheduler_address]) == 2

    assert "ddp-buckets: The Dask" in capsys.readouterr().err
