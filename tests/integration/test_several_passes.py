"""Samples and optimizer state in plain traces of loops that do more than one pass and one update, on gloo."""

import pytest

from ddp_buckets_plugin import load
from tests.support.gloo import run_ranks
from tests.support.several_passes import BATCH, LOOPS, master_weights, profile_all

RANKS = 2


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("passes")
    state_bytes = run_ranks(profile_all, RANKS, folder)[0]
    return {run.name: (run, state_bytes[run.name]) for run in load(folder).runs}


@pytest.mark.parametrize("loop", LOOPS)
def test_samples_are_counted_once_and_the_state_is_that_of_all_optimizers(recorded, loop):
    run, state_bytes = recorded[loop.__name__]
    memory = run.ranks[0].memory

    assert run.summary.samples_per_step == RANKS * BATCH
    if loop is master_weights:
        assert memory.optimizer_bytes is None
        assert "float32 copies" in memory.unknown["optimizer_bytes"]
    else:
        assert memory.optimizer_bytes == state_bytes
