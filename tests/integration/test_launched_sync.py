"""Launched gloo jobs whose fingerprints or recorded sizes mislead, unless the rest of the evidence is weighed."""

import pytest

from tests.support.gloo import run_ranks
from tests.support.histories import findings_of, report_on
from tests.support.launching import launch_here

SETUP = """\
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
torch.manual_seed(0)
first, second = torch.nn.Linear(16, 8), torch.nn.Linear(8, 4)
torch.manual_seed(1 + dist.get_rank())
optimizers = {net: torch.optim.SGD(net.parameters(), 0.01) for net in (first, second)}
def train(net, loss, before_update=lambda: None):
    optimizers[net].zero_grad()
    loss.square().mean().backward()
    before_update()
    optimizers[net].step()
"""
JOIN = """\
model = DistributedDataParallel(first)
for epoch in range(2):
    with model.join():
        for _ in range(8 + {extra} * dist.get_rank()):
            train(first, model(torch.randn(6, 16)))
            first.bias.data += {drift} * dist.get_rank()
"""
NOISY_WEIGHTS = """\
model = DistributedDataParallel(first)
for _ in range(12):
    kept = first.weight.detach().clone()
    first.weight.data += torch.randn(8, 16)
    train(first, model(torch.randn(6, 16)), lambda: first.weight.data.copy_(kept))
"""
COUNTING_BUFFERS = """\
def count(net, _, out):
    net.summed += out.detach().sum(0)
    net.local += out.detach().sum(0)
for name in ("summed", "local"):
    first.register_buffer(name, torch.zeros(8))
first.register_forward_hook(count)
model = DistributedDataParallel(first)
for _ in range(14):
    train(first, model(torch.randn(6, 16)))
    dist.all_reduce(first.summed)
"""
GATHERED = """\
for step in range(12):
    train(first, first(torch.randn(6, 16)))
    train(second, second(torch.randn(6, 8)))
    state, states = [first.state_dict(), second.state_dict()], [None, None]
    if step == {step}:
        {exchange}
"""
GAN = """\
{wrap}
for _ in range(40):
    fake = generator(torch.randn(6, 16))
    second.requires_grad_(True)
    train(second, critic(fake.detach()), lambda: average(second))
    second.requires_grad_(False)
    train(first, second(fake), lambda: average(first))
"""
LATE_CRITIC = """\
model = DistributedDataParallel(first)
{setup}
for step in range(18):
    if step > 12:
        optimizers[second].zero_grad()
        critic(torch.randn(6, 8)).sum().backward()
    if not ({skips}):
        optimizers[second].step()
    train(first, model(torch.randn(6, 16)))
"""
WRAPPED = "critic = DistributedDataParallel(second)"
BY_HAND = "generator, critic = first, second\naverage = lambda net: [dist.all_reduce(p.grad) for p in net.parameters()]"
SAME_SEED = "generator, critic, average = *map(DistributedDataParallel, (first, second)), id\ntorch.manual_seed(0)"


def launched(folder, script, skip=3, steps=2):
    (folder / "train.py").write_text(SETUP + script)
    words = ["--logdir", "logs", "--skip", str(skip), "--steps", str(steps), "train.py"]
    assert [ending for ending, _ in run_ranks(launch_here, 2, folder, words)] == [None, None]
    return report_on(folder / "logs")


@pytest.mark.parametrize(("extra", "drift", "verdict"), [(1, 0, "joined"), (0, 1, "weights")])
def test_under_join_the_weights_are_compared_only_if_the_ranks_count_alike(tmp_path, extra, drift, verdict):
    sync = launched(tmp_path, JOIN.format(extra=extra, drift=drift)).sync

    assert (sync.reason or sync.cause) == verdict


@pytest.mark.thorough
def test_windows_that_join_has_shifted_are_judged_by_the_steps_that_all_ranks_profiled(tmp_path):
    report = launched(tmp_path, JOIN.format(extra=1, drift=0), skip=11, steps=4)

    assert (len(report.ranks), report.problems, report.sync.reason) == (2, (), "joined")
    assert [step.number for step in report.steps if step.steady] == [12, 13]


def test_weights_that_are_perturbed_for_a_pass_have_not_drifted_apart(tmp_path):
    report = launched(tmp_path, NOISY_WEIGHTS)

    assert (report.sync.reason, "unsynced-gradients" in findings_of(report)) == ("equal_again", False)


def test_a_buffer_that_is_summed_after_the_update_is_in_sync(tmp_path):
    assert launched(tmp_path, COUNTING_BUFFERS).history.unsynced_buffers.names == ("local",)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("step", "exchange", "status"),
    [
        (8, "dist.all_gather_object(states, state)", "unknown"),
        (11, "dist.all_gather_object(states, state)", "diverging"),
        (8, "dist.all_gather_object(states, torch.ones(4096))", "diverging"),
        (8, "dist.broadcast_object_list([state])", "diverging"),
    ],
    ids=["weights", "after training", "predictions", "one rank's weights"],
)
def test_weights_that_all_ranks_send_as_objects_may_be_averaged(tmp_path, step, exchange, status):
    assert launched(tmp_path, GATHERED.format(step=step, exchange=exchange)).sync.status == status


@pytest.mark.thorough
def test_a_critic_that_is_frozen_as_the_window_closes_counts_once(tmp_path):
    report = launched(tmp_path, GAN.format(wrap=BY_HAND))

    assert report.ranks[0].memory.parameter_bytes == 4 * (17 * 8 + 9 * 4)


@pytest.mark.thorough
def test_the_history_watches_the_weights_of_all_wrappers_and_the_input_of_the_first(tmp_path):
    report = launched(tmp_path, GAN.format(wrap=SAME_SEED))

    assert "Samples of the weights agree up to step 32." in report.sync.summary
    assert "generator's noise" in findings_of(report)["same-data"].detail


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("setup", "skips", "summary"),
    [
        ("critic = second", "step <= 12", "The weights part between steps 12 and 16."),
        (WRAPPED, "step > 12 and dist.get_rank()", "The weights part between steps 12 and 16."),
        (WRAPPED, "step <= 12", "Samples of the weights agree"),
        ("critic = second; second.reset_parameters()", "step <= 12", "Samples of the first DDP wrapper's weights"),
    ],
    ids=["unwrapped", "one rank skips", "wrapped", "each rank's own"],
)
def test_a_second_model_is_followed_after_the_window_if_it_began_as_a_replica(tmp_path, setup, skips, summary):
    assert summary in launched(tmp_path, LATE_CRITIC.format(setup=setup, skips=skips)).sync.summary
