"""Recorded runs of two gloo ranks with 24 samples each."""

import pytest

from tests.support.planning import analyse, balance_of, suggested
from tests.support.timed_runs import TIMED_RUNS
from tests.support.traces import run_of


@pytest.fixture
def folder():
    return TIMED_RUNS / "balance"


def uneven_ranks(run):
    return [finding.ranks for finding in run.report.findings if finding.id == "uneven-load"]


@pytest.mark.parametrize("job", ["slow", "sharded"])
def test_a_rank_twice_as_slow_per_sample_gets_about_a_third(folder, job):
    run = analyse(run_of(folder / job))

    assert suggested(balance_of(run)) == pytest.approx([32, 16], abs=3)
    assert uneven_ranks(run) == [(1,)]


def test_waiting_in_forward_for_a_rank_that_is_late_in_its_input_is_no_load(folder):
    run = analyse(run_of(folder / "late"))

    assert max(share.compute_ms for share in balance_of(run).ranks) < 150
    assert uneven_ranks(run) == []
