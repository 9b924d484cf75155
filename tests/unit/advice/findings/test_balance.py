import pytest

from tests.support.nccl_traces import Job, Rank
from tests.support.planning import simulate


def uneven_load(job):
    return [finding for finding in simulate(job).report.findings if finding.id == "uneven-load"]


def test_a_slower_card_is_named_with_its_cost():
    (finding,) = uneven_load(Job(world_size=4, ranks={2: Rank(slowdown=2)}))

    # Run again with the batch split as 37, 37, 18 and 36, the job's step takes 30.4 ms instead of 50.9.
    assert (finding.ranks, finding.severity) == ((2,), "warning")
    assert finding.change.gain_us == pytest.approx(50_880 - 30_430, rel=0.03)
    assert "Rank 2 computes 2.0× as long" in finding.title


def test_a_rank_that_always_computes_longer_is_one_finding():
    found = {finding.id for finding in simulate(Job(steps=6, ranks={1: Rank(slowdown=2)})).report.findings}

    assert found & {"uneven-load", "straggler"} == {"uneven-load"}


@pytest.mark.parametrize(
    "rank",
    [Rank(), Rank(slowdown=1.04), Rank(delay_us=30_000), Rank(batch_size=16, slowdown=2), Rank(gpu_bytes=1 << 33)],
    ids=["alike", "a little slower", "late in its input", "already balanced", "smaller"],
)
def test_near_misses_raise_nothing(rank):
    assert uneven_load(Job(ranks={1: rank})) == []


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("slowdown", "expected"), [(1.3, {"uneven-load": (1, 3, 4, 6)}), (1, {})])
def test_half_of_the_ranks_are_found_slow_although_their_kernels_jitter(seed, slowdown, expected):
    ranks = dict.fromkeys((1, 3, 4, 6), Rank(slowdown=slowdown))

    report = simulate(Job(world_size=8, steps=5, ranks=ranks, jitter=0.005, seed=seed, link_bytes_per_s=1e11)).report

    assert {one.id: one.ranks for one in report.findings if one.severity != "info"} == expected
