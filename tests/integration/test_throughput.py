"""Throughput and its gates on recorded gloo jobs, whose passes wait out a time that is known."""

import pytest

from ddp_buckets_plugin import load
from tests.support.command_line import ddp_buckets, flowing
from tests.support.timed_runs import TIMED_RUNS


@pytest.fixture
def logdir():
    return TIMED_RUNS / "throughput"


def gate(logdir, base, run, *flags):
    finished = ddp_buckets("check", logdir / run, "--base", logdir / base, *flags)
    return finished.status, flowing(finished.stdout)


def test_a_slower_checkpoint_fails_the_throughput_gate_but_not_the_gate_on_the_typical_step(logdir):
    status, text = gate(logdir, "checkpoint", "slow-checkpoint", "--max-throughput-drop", "25")

    assert (status, "FAIL" in text) == (1, True)


def test_an_evaluation_neither_hides_a_loss_nor_passes_for_noise(logdir):
    status, text = gate(logdir, "evaluation", "evaluation-slower", "--max-throughput-drop", "15")

    assert (status, "in training steps" in text) == (1, True)
    assert [one.id for one in load(logdir / "evaluation").runs[0].findings][:1] == ["periodic-stall"]


@pytest.mark.parametrize(("run", "measure"), [("longer", "input elements"), ("accumulating", "samples")])
def test_the_same_work_in_another_shape_has_the_same_throughput(logdir, run, measure):
    for pair in (("base", run), (run, "base")):
        status, text = gate(logdir, *pair, "--max-throughput-drop", "30")

        assert (status, f"{measure} a second" in text.lower()) == (0, True)
    assert load(logdir / "accumulating").runs[0].summary.samples_per_step == 2 * 2 * 4


def test_no_sync_gets_the_credit_and_what_is_sent_is_counted_for_each_optimizer_step(logdir):
    before, after = (load(logdir / name).runs[0] for name in ("sending-all", "sending-once"))
    verdict = flowing(ddp_buckets("compare", logdir / "sending-all", logdir / "sending-once").stdout)

    assert before.summary.sent_bytes_per_step == 4 * after.summary.sent_bytes_per_step == 4 * after.buckets.total_bytes
    assert "after `no_sync` went from False to True" in verdict
    assert gate(logdir, "sending-once", "sending-all", "--max-sent-increase", "299")[0] == 1
    assert gate(logdir, "sending-once", "sending-all", "--max-sent-increase", "300")[0] == 0
