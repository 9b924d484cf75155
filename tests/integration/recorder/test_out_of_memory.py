"""The snapshot that the launcher saves when a paper GPU runs out of memory."""

import pickle

import pytest

from tests.support.launching import GPU_LOOP, launch_on_gpu
from tests.support.paper_gpu import needs_paper_gpu

pytestmark = needs_paper_gpu

MIB = 1 << 20
START = """\
import torch
kept = []
def allocate(mib): kept.append(torch.empty(mib << 20, dtype=torch.uint8, device="cuda:1"))
"""
CAUGHT = "try: allocate(9000)\nexcept torch.OutOfMemoryError: {}"


def launch(folder, script):
    """Also return, for each snapshot, whether each of its large blocks has a line, by size in MiB."""
    ending, messages, _ = launch_on_gpu(folder, START + script, mib=4000)
    snapshots = {}
    for path in (folder / "logs").glob("*oom*"):
        blocks = [block for segment in pickle.loads(path.read_bytes())["segments"] for block in segment["blocks"]]
        snapshots[path.name] = {each["size"] // MIB: bool(each["frames"]) for each in blocks if each["size"] > 99 * MIB}
    return ending, messages, snapshots


def test_the_snapshot_is_of_the_moment_and_has_lines_for_blocks_from_before_the_timed_steps(tmp_path):
    script = "allocate(100)\n" + GPU_LOOP.format(9) + "allocate(200); train(1); allocate(300); allocate(9000)"
    ending, messages, snapshots = launch(tmp_path, script)
    assert ending.startswith("OutOfMemoryError")
    assert snapshots == {"oom-rank0.pickle": {100: True, 200: True, 300: False}}
    assert "logs/oom-rank0.pickle" in messages


@pytest.mark.parametrize("last_lines", ["allocate(9000)", CAUGHT.format("raise SystemExit(1)")])
def test_a_model_that_does_not_fit_leaves_a_snapshot(tmp_path, last_lines):
    assert launch(tmp_path, "allocate(100)\n" + last_lines)[2] == {"oom-rank0.pickle": {100: True}}


@pytest.mark.parametrize("handler", ["pass", "train(1); raise KeyError"])
def test_an_error_that_the_job_gets_over_leaves_nothing(tmp_path, handler):
    _, messages, snapshots = launch(tmp_path, GPU_LOOP.format(8) + CAUGHT.format(handler))
    assert (snapshots, "ran out of memory" in messages) == ({}, False)


def test_a_history_that_the_script_keeps_stays_on(tmp_path):
    script = GPU_LOOP.format(1) + "torch.cuda.memory._record_memory_history(); train(12); allocate(100); allocate(9000)"
    assert launch(tmp_path, script)[2] == {"oom-rank0.pickle": {100: True}}


def test_an_allocator_that_takes_no_observer_costs_only_the_snapshot(tmp_path):
    ending, messages, _ = launch(tmp_path, "torch._C._cuda_attach_out_of_memory_observer = None\n" + GPU_LOOP.format(3))
    assert (ending, messages.count("cannot keep a snapshot")) == (None, 1)
