"""The snapshot that the launcher saves when a GPU runs out, on a stand-in allocator. scripts/test-gpu fills a card."""

import os
import pickle

from tests.support.fake_cuda import FakeAllocator
from tests.support.gloo import run_ranks
from tests.support.launching import ADAM, SETUP, launch_here

JOB = SETUP + ADAM + "def train(steps):\n  for _ in range(steps): train_step(ddp, optimizer)\n"


def launch_on_stand_in(folder, refuses):
    import builtins

    import torch

    builtins.allocator = FakeAllocator()
    if refuses:
        torch._C._cuda_attach_out_of_memory_observer = None
    os.environ["RANK"] = "7"  # The process group knows better.
    return *launch_here(folder, ["--logdir", "logs", "train.py"]), builtins.allocator.keeps_history


def launch(folder, script, ranks=1, refuses=False):
    (folder / "train.py").write_text(script)
    results = run_ranks(launch_on_stand_in, ranks, folder, refuses)
    snapshots = {path.name: pickle.loads(path.read_bytes()) for path in (folder / "logs").glob("*oom*")}
    return *results[-1], {name: snapshot["segments"][0]["blocks"] for name, snapshot in snapshots.items()}


def test_the_snapshot_is_of_the_moment_and_has_lines_for_blocks_from_before_the_timed_steps(tmp_path):
    script = "allocator.allocate(1)\n" + JOB + "train(9); allocator.allocate(2); train(1); allocator.allocate(3)\n"
    ending, messages, _, snapshots = launch(tmp_path, script + "if dist.get_rank(): allocator.run_out()", ranks=2)
    blocks = [{"size": 1, "frames": ["a line"]}, {"size": 2, "frames": ["a line"]}, {"size": 3, "frames": []}]
    assert (ending, snapshots) == ("OutOfMemoryError('CUDA out of memory.')", {"oom-rank1.pickle": blocks})
    assert "logs/oom-rank1.pickle" in messages


def test_a_model_that_does_not_fit_leaves_a_snapshot(tmp_path):
    *_, snapshots = launch(tmp_path, "allocator.allocate(1); allocator.run_out()")
    assert snapshots == {"oom-rank0.pickle": [{"size": 1, "frames": ["a line"]}]}


def test_an_error_that_the_job_gets_over_leaves_nothing(tmp_path):
    script = JOB + "allocator.allocate(1)\ntry: allocator.run_out()\nexcept torch.OutOfMemoryError: train(1)"
    ending, messages, _, snapshots = launch(tmp_path, script)
    assert (ending, snapshots, "out of memory" in messages) == (None, {}, False)


def test_a_history_that_the_script_keeps_stays_on(tmp_path):
    script = JOB + "allocator.allocate(1); torch.cuda.memory._record_memory_history(); train(12)"
    ending, _, keeps_history, _ = launch(tmp_path, script)
    assert (ending, keeps_history) == (None, True)


def test_an_allocator_that_takes_no_observer_costs_only_the_snapshot(tmp_path):
    ending, messages, keeps_history, _ = launch(tmp_path, JOB + "allocator.allocate(1); train(3)", refuses=True)
    assert (ending, keeps_history, messages.count("cannot keep a snapshot")) == (None, False, 1)
