"""The history of real jobs: on gloo for what it finds, and on the paper GPU for its clock and its memory."""

import pytest

from ddp_buckets_plugin.model.units import MIB
from tests.support import long_job
from tests.support.gloo import run_ranks
from tests.support.histories import findings_of, report_on
from tests.support.launching import ADAM, SETUP, launch, launch_here, launch_on_gpu
from tests.support.paper_gpu import needs_paper_gpu

WRONG_TRAINING = {"unsynced-gradients", "unsynced-buffers", "same-data", "repeated-epoch", "local-clipping"}


def report_of(folder, *faults):
    endings = run_ranks(launch_here, 2, folder, ["--logdir", "logs", "--steps", "2", long_job.__file__, *faults])
    assert [ending for ending, _ in endings] == [None, None]
    return report_on(folder / "logs")


def test_batch_norm_a_cache_a_validation_loader_and_a_common_schedule_raise_no_alarm(tmp_path):
    report = report_of(tmp_path)

    assert not WRONG_TRAINING & set(findings_of(report))
    assert (report.sync.status, report.sync.checked_step, report.answers[0].steps) == ("synced", 56, (0, 56))
    rates = [point.learning_rate.high for point in report.history.points[40:42]]
    assert rates == pytest.approx([1e-3, 1e-4])


def test_each_fault_is_found_with_the_step_at_which_it_began(tmp_path):
    report = report_of(tmp_path, "rates", "codes", "same", "order")

    marks = {mark.finding: mark.step for mark in report.history.marks if mark.finding in WRONG_TRAINING}
    assert marks == {"unsynced-gradients": 41, "unsynced-buffers": 4, "same-data": 0, "repeated-epoch": 8}
    assert "The learning rates part after step 40, and the weights follow by step 48." in report.verdict
    assert findings_of(report)["unsynced-buffers"].title == "Rank 0's update of `codes` overwrites the others'"


def test_an_optimizers_state_that_one_rank_loads_is_named_as_the_cause(tmp_path):
    assert "The optimizers' states differ before the first update" in report_of(tmp_path, "state").verdict


def test_every_gives_more_windows_and_the_early_one_goes(tmp_path):
    script = SETUP + ADAM + "for _ in range(50): train_step(ddp, optimizer)\n"

    launch(tmp_path, script, "--every", "12", "--steps", "2")

    assert [(one.first_step, one.last_step) for one in report_on(tmp_path / "logs").windows] == [
        (20, 21),
        (32, 33),
        (44, 45),
    ]


GPU_JOB = """\
import time, torch
with torch.device("cuda:1"):
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4096, 4096), device_ids=[1])
    optimizer, inputs, kept = torch.optim.SGD(ddp.parameters(), momentum=0.9), torch.ones(4096, 4096), []
def train(steps, is_leaking=False):
    for step in range(steps):
        ddp(inputs).sum().backward()
        optimizer.step()
        # A list that is cleared, which grows all through the window.
        kept.append(inputs.new_empty(1 << 18))
        if step % 16 == 15 and not is_leaking:
            kept.clear()
train(48)
torch.cuda.synchronize(1)
start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
start.record(torch.cuda.current_stream(1))
torch.cuda.set_sync_debug_mode("error")
torch.cuda.synchronize = torch.cuda.Event.synchronize = torch.cuda.Stream.synchronize = None
train(48, {is_leaking})
end.record(torch.cuda.current_stream(1))
while not end.query():
    time.sleep(0.01)
with torch.cuda.device(1):
    open("step_ms", "w").write(str(start.elapsed_time(end) / 48))
assert not torch._C._cuda_hasPrimaryContext(0)
"""


@needs_paper_gpu
@pytest.mark.parametrize("is_leaking", [False, True])
def test_on_a_gpu_it_keeps_the_gpus_time_without_a_wait_and_tells_a_leak_from_a_list(tmp_path, is_leaking):
    ending, messages, _ = launch_on_gpu(tmp_path, GPU_JOB.format(is_leaking=is_leaking))

    assert ending is None
    assert "history" not in messages
    report = report_on(tmp_path / "logs")
    steps_us = [sum(point.parts_us) for point in report.history.points[49:]]
    assert (report.history.on_gpu, report.history.last_step) == (True, 95)
    assert sum(steps_us) / len(steps_us) / 1e3 == pytest.approx(float((tmp_path / "step_ms").read_text()), rel=0.1)
    assert report.ranks[0].memory.growth_bytes_per_step == MIB
    growth = report.memory.growth
    assert (growth and (growth.bytes_per_step, growth.first_step)) == (
        (MIB, pytest.approx(48, abs=16)) if is_leaking else None
    )


@needs_paper_gpu
def test_a_job_that_ends_inside_its_window_keeps_the_gpus_times_from_before(tmp_path):
    launch_on_gpu(tmp_path, GPU_JOB[: GPU_JOB.index("train(48)")] + "train(22)\ntorch.cuda.synchronize(1)\n")

    points = report_on(tmp_path / "logs").history.points
    assert [step for step, point in enumerate(points) if point.parts_us][-5:] == [14, 15, 16, 17, 18]


@needs_paper_gpu
def test_fingerprints_that_are_all_0_neither_prove_nor_alarm(tmp_path):
    """The paper GPU computes no sums. What lay in their memory before differs by rank, and must not show."""
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "torch.cuda.set_device(rank := torch.distributed.get_rank())\n"
        "ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).cuda())\n"
        "optimizer = torch.optim.Adam(ddp.parameters())\n"
        "for step in range(20):\n"
        "    [torch.full([8], rank + step, device='cuda') for _ in range(50)]\n"
        "    ddp(torch.ones(8, 64, device='cuda')).sum().backward()\n"
        "    optimizer.step()\n"
    )

    run_ranks(launch_here, 2, tmp_path, ["--logdir", "logs", "--skip", "13", "train.py"], gpus={}, backend="nccl")

    report = report_on(tmp_path / "logs")
    assert (report.sync.status, report.sync.proven, report.sync.checked_step) == ("synced", False, None)
    assert (report.history.rank_count, WRONG_TRAINING & set(findings_of(report))) == (2, set())


MANY_OPTIMIZERS = """\
import copy, pickle, torch
class Own(torch.optim.SGD):
    __getstate__ = lambda self: dict(vars(self))
weights = [torch.nn.Parameter(torch.ones(1)) for _ in range(40)]
optimizers = [Own([weight], lr=1) for weight in weights]
def train(optimizers, steps):
    for _ in range(steps):
        sum(weights).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
train(optimizers, 8)
assert "counted" not in Own.step.__code__.co_name
copy.deepcopy(optimizers[0]).step()
torch.optim.lr_scheduler.ConstantLR(optimizers[-1], 1)
train(optimizers, 4)
train([Own(weights, lr=1)], 5)
assert [weight.item() for weight in weights] == [-16] * 40
"""


def test_a_long_round_of_optimizers_runs_unwrapped_and_its_steps_are_still_counted(tmp_path):
    ending, *_ = launch(tmp_path, MANY_OPTIMIZERS, "--skip", "100")

    # The first update ends a step before the round is known, and the new optimizer's first does not.
    assert (ending, report_on(tmp_path / "logs").history.last_step) == (None, 15)
