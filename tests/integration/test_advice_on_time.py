"""Advice about time is drawn from recorded gloo runs. Its code is then run, and must do what the advice says."""

import gc
import io
import os
import re
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from ddp_buckets_plugin import load
from tests.support.gloo import run_ranks
from tests.support.planning import analyse, balance_of
from tests.support.timed_jobs import Samples
from tests.support.timed_runs import TIMED_RUNS
from tests.support.traces import run_of


def finding_in(name, id):
    (run,) = load(TIMED_RUNS / name).runs
    (finding,) = [finding for finding in run.findings if finding.id == id]
    return finding


def first_batch_and_weighted_loss(code):
    exec(code, names := {"dataset": torch.randn(48 * 9, 8)})
    each_epoch, each_step = re.findall(r"^#.*?: (.*)$", code, re.MULTILINE)
    exec(each_epoch, names | {"epoch": 0})
    names |= {"step": 0, "loss": torch.ones(())}
    exec(each_step, names)
    return len(next(iter(names["loader"]))), float(names["loss"])


def test_the_split_gives_a_rank_that_is_half_as_fast_a_third_of_the_batch_and_of_the_gradient():
    code = balance_of(analyse(run_of(TIMED_RUNS / "balance" / "slow"))).code

    sizes, weights = zip(*run_ranks(first_batch_and_weighted_loss, 2, code), strict=True)

    assert (sum(sizes), sizes) == (48, pytest.approx((32, 16), abs=1))
    # DDP takes the mean of the two ranks' gradients.
    assert weights == pytest.approx([2 * size / 48 for size in sizes])


def pids_that_load(arguments):
    options = {"collate_fn": lambda _: os.getpid(), "multiprocessing_context": "fork"}
    loader = eval(f"DataLoader(range(12), **options, {arguments})", {"DataLoader": DataLoader, "options": options})
    return os.getpid(), set(loader), set(loader)


def test_a_loader_that_takes_twice_as_long_as_the_model_gets_enough_workers_which_outlast_an_epoch():
    code = finding_in("advice/slow-loader", "input-bound").code

    ((own, first_epoch, second_epoch),) = run_ranks(pids_that_load, 1, code.splitlines()[-1])

    assert (own in first_epoch, first_epoch) == (False, second_epoch)
    assert len(first_epoch) > 2


def test_grouping_by_length_gives_all_ranks_their_long_samples_in_the_same_steps():
    code, dataset = finding_in("advice/lengths", "shifting-straggler").code, Samples(long=48)
    given = {"dataset": dataset, "lengths": dataset.lengths, "batch_size": 1, "world_size": 2, "epoch": 0}
    lengths = []
    for rank in range(2):
        exec(code, names := {**given, "rank": rank, "pad": torch.stack})
        lengths.append([batch.shape[1] for batch in names["loader"]])

    assert lengths[0] == lengths[1]
    assert sorted(lengths[0] + lengths[1]) == sorted(dataset.lengths)


def steps_that_collect(code):
    steps, optimizer = [], torch.optim.SGD([torch.ones(1)])
    exec(code, {})
    gc.callbacks.append(lambda phase, _: phase == "start" and steps.append(step))
    for step in range(2000):
        optimizer.step()
        if step % 2 == dist.get_rank():
            _ = [[] for _ in range(1000)]
    return steps


def test_garbage_is_then_collected_rarely_and_in_the_same_steps_on_all_ranks():
    finding = finding_in("advice/garbage", "shifting-straggler")

    assert run_ranks(steps_that_collect, 2, finding.code) == [[999, 1999]] * 2


def test_a_checkpoint_is_written_while_training_goes_on_and_holds_the_weights_of_its_step():
    finding, has_trained_on = finding_in("advice/checkpoint", "periodic-stall"), threading.Event()

    class SlowDisk(io.BytesIO):
        def write(self, data):
            assert has_trained_on.wait(60)
            return super().write(data)

    model, path, others = nn.Linear(4, 4), SlowDisk(), set(threading.enumerate())
    weight = model.weight.detach().clone()
    exec(finding.code, {"model": model, "path": path})
    (writer,) = set(threading.enumerate()) - others
    nn.init.zeros_(model.weight)
    has_trained_on.set()
    writer.join()

    assert finding.severity == "warning"
    assert torch.equal(torch.load(io.BytesIO(path.getvalue()))["weight"], weight)
