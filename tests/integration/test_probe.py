import subprocess
import sys

import pytest

from ddp_buckets_plugin import load
from tests.support.gloo import run_ranks
from tests.support.gloo_jobs import train_with_delay

torch = pytest.importorskip("torch")


def train_and_probe(folder):
    from ddp_buckets_plugin.errors import UsageError
    from ddp_buckets_plugin.recorder.probe_job import ProbeOptions, probe_group

    train_with_delay(folder, None, None, 0, steps=2)
    torch.distributed.barrier()
    with pytest.raises(UsageError, match="Cannot write to"):
        probe_group(ProbeOptions(logdir=next(folder.iterdir())), torch.device("cpu"))
    probe_group(ProbeOptions(logdir=folder, largest_bytes=2**19, rounds=1), torch.device("cpu"))


#: A thread of gloo that frees a tensor while the interpreter shuts down aborts the process.
PROBE_AND_LIST_THREADS = """\
import pathlib, sys
from ddp_buckets_plugin.probe import main
status = main()
names = [file.read_text() for file in pathlib.Path("/proc/self/task").glob("*/comm")]
sys.exit(status or [name for name in names if "gloo" in name] or 0)
"""


def test_under_torchrun_it_prints_a_table_and_leaves_a_run_and_no_thread(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    torchrun += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    options = ["--logdir", str(tmp_path), "--backend", "gloo", "--max-mib", "0.0625", "--rounds", "2"]

    probe = ["--no-python", sys.executable, "-c", PROBE_AND_LIST_THREADS]

    done = subprocess.run([*torchrun, *probe, *options, "--compare-buffers"], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert done.stdout.count("gloo all-reduce on 2 ranks, random data") == 1
    assert "With untouched memory:" in done.stdout
    (run,) = load(str(tmp_path)).runs
    assert (run.traced, run.strategy, run.problems) == (True, None, ())
    assert {s.name: [(p.size_bytes, p.calls) for p in s.points] for s in run.communication.bandwidth} == {
        name: [(1024, 2), (4096, 2), (16_384, 2), (65_536, 2)] for name in ("gloo:all_reduce", "gloo:send/recv")
    }


def test_in_a_training_runs_folder_it_is_that_runs_yardstick_and_a_run_apart(tmp_path):
    run_ranks(train_and_probe, 2, tmp_path / "training")

    training, probe = load(str(tmp_path)).runs

    assert (training.name, training.strategy, training.problems, len(training.windows)) == ("training", "ddp", (), 1)
    assert probe.name == "training/link-probe"
    (series,) = training.communication.bandwidth
    assert series.yardstick.source == "probe"
    assert all(point.expected_busbw_bytes_per_s for point in series.points)
