"""Samples, optimizer state and sync in plain traces of loops that are more than one pass and one update, on gloo."""

import pytest

from ddp_buckets_plugin import load
from tests.support.gloo import run_ranks
from tests.support.unusual_loops import BATCH, SEVERAL_PASSES, master_weights, profile_all

RANKS = 2


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """By loop: its report, the bytes of its state, and whether the ranks' weights ended equal."""
    folder = tmp_path_factory.mktemp("loops")
    first, second = run_ranks(profile_all, RANKS, folder)
    return {run.name: (run, first[run.name][0], first[run.name][1] == second[run.name][1]) for run in load(folder).runs}


@pytest.mark.parametrize("loop", SEVERAL_PASSES)
def test_samples_are_counted_once_and_the_state_is_that_of_all_optimizers(recorded, loop):
    run, state_bytes, _ = recorded[loop.__name__]
    memory = run.ranks[0].memory

    assert run.summary.samples_per_step == RANKS * BATCH
    if loop is master_weights:
        assert memory.optimizer_bytes is None
        assert "float32 copies" in memory.unknown["optimizer_bytes"]
    else:
        assert memory.optimizer_bytes == state_bytes


@pytest.mark.parametrize(("name", "batches"), [("gan", 1), ("gan_with_a_rare_generator", 1), ("two_batches_a_step", 2)])
def test_a_batch_that_two_models_take_in_turn_counts_once_in_the_rate(recorded, name, batches):
    summary = recorded[name][0].summary

    assert summary.samples_per_s * summary.mean_step_us / 1e6 == pytest.approx(batches * RANKS * BATCH, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "stays_equal", "status", "reason"),
    [
        ("only_rank_0_updates", False, "unknown", "unequal_steps"),
        ("reduced_to_rank_0", False, "unknown", "ungathered"),
        ("penalty_on_the_weights", True, "unknown", "penalty"),
        ("second_loss_on_data", False, "diverging", None),
        ("adversarial_examples", True, "synced", None),
    ],
)
def test_the_status_never_contradicts_the_weights(recorded, name, stays_equal, status, reason):
    run, _, is_equal = recorded[name]

    assert (is_equal, run.sync.status, run.sync.reason) == (stays_equal, status, reason)
