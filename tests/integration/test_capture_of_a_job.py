"""``nvidia-smi`` saved from a shell while a real job trains. The tool is a stand-in that finds the job's processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ddp_buckets_plugin import load
from ddp_buckets_plugin.model.units import MIB
from tests.support.gloo import run_ranks
from tests.support.gloo_jobs import profiled

#: It lists the living processes that have left a file in the folder of devices, and prints the local time.
NVIDIA_SMI = """#!{python}
import os, sys, time
from pathlib import Path
sys.path.insert(0, {root!r})
from tests.support.nvidia_smi import Card, Process, table

cards = [Card(0, []), Card(1, [])]
for entry in Path({devices!r}).iterdir():
    gpu, pid, mib = map(int, entry.name.split("-"))
    if os.path.exists(f"/proc/{{pid}}"):
        cards[gpu].processes.append(Process(pid, mib))
print(time.asctime(), table(cards).partition("\\n")[2], sep="\\n")
"""


def save_capture(folder):
    subprocess.run('nvidia-smi > "nvidia-smi.$(uname -n).txt"', shell=True, cwd=folder, check=True)


def train_and_capture(folder, devices):
    import torch
    import torch.distributed as dist

    rank = dist.get_rank()
    for gpu, mib in ({0: 575} | {rank: 3614}).items():
        (devices / f"{gpu}-{os.getpid()}-{mib}").touch()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    with profiled(folder, steps=2) as profiler:
        for step in range(3):
            model(torch.randn(4, 8)).sum().backward()
            if (rank, step) == (0, 0):
                save_capture(folder)
            profiler.step()
    return os.getpid()


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in looks into /proc")
def test_a_capture_is_tied_to_the_ranks_while_the_job_runs_and_not_after_it(tmp_path, monkeypatch):
    run, devices, tool = tmp_path / "run", tmp_path / "devices", tmp_path / "nvidia-smi"
    run.mkdir()
    devices.mkdir()
    tool.write_text(NVIDIA_SMI.format(python=sys.executable, root=str(Path(__file__).parents[2]), devices=str(devices)))
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TZ", "NZDT-13")

    pids = run_ranks(train_and_capture, 2, run, devices)
    (during,) = load(run).runs
    save_capture(run)
    (after,) = load(run).runs

    assert [{(each.pid, each.rank, each.bytes // MIB) for each in gpu.processes} for gpu in during.gpus] == [
        {(pids[0], 0, 3614), (pids[1], 1, 575)},
        {(pids[1], 1, 3614)},
    ]
    assert "Rank 1 holds 575 MiB on GPU 0" in [finding.title for finding in during.findings]
    assert during.memory.notes == ()
    assert "extra-context" not in [finding.id for finding in after.findings]
    assert "nothing is attributed to ranks" in after.memory.notes[0]
