"""What to do about pauses that strike one rank, or another in each step."""

import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.advice.findings.ranks import shifting_straggler, straggler
from ddp_buckets_plugin.model.causes import Key
from ddp_buckets_plugin.whatif.analysis import Analysis
from tests.support.nccl_traces import Job
from tests.support.step_tables import synchronised
from tests.support.synthetic_runs import evidence_of


def finding_on(cause, usual_ms, late=(0, 1) * 3, rule=shifting_straggler, phase="input", **fields):
    """In each step, the ``late`` one of two ranks spends 40 ms more on the cause."""
    ranks = (
        {
            Key("compute", "forward"): [100] * 6,
            Key(cause, phase): [usual_ms + 40 * (one == rank) for one in late],
        }
        for rank in range(2)
    )
    evidence = evidence_of(Job(steps=6))
    timing = replace(evidence.timing, table=synchronised(*ranks, **fields))
    return rule.apply(Analysis(replace(evidence, timing=timing)))


def test_loading_ahead_gains_the_wait_that_all_ranks_share_too():
    assert finding_on("input", usual_ms=15).change.gain_us == pytest.approx(55_000)


@pytest.mark.parametrize(("share", "words"), [(0.3, "CPU core"), (0.01, "garbage"), (None, "garbage")])
def test_garbage_collection_is_not_blamed_where_the_ranks_waited_for_a_core(share, words):
    assert words in finding_on("host", usual_ms=0, cpu_wait_share=(share, share)).change.action


@pytest.mark.parametrize(
    ("cause", "shares", "is_crowded"),
    [
        ("host", (0.0, 0.25), True),
        ("launch", (0.0, 0.25), True),
        ("host", (0.0, 0.05), False),
        ("host", (0.25, 0.0), False),
        ("host", (None, None), False),
        ("copy", (0.0, 0.25), False),
    ],
)
def test_a_late_rank_is_given_a_core_if_its_own_wait_for_one_explains_the_delay(cause, shares, is_crowded):
    # A quarter of the step is 35 ms of the 40, and a twentieth is 7.
    found = finding_on(cause, usual_ms=0, late=[1] * 6, rule=straggler, cpu_wait_share=shares)

    assert ("Rank 1 waited for a CPU core 25%" in found.detail, "more CPU cores" in found.fix) == (is_crowded,) * 2


def test_a_rank_whose_host_is_busy_in_a_pass_is_not_sent_to_check_its_gpu():
    found = finding_on("host", usual_ms=0, late=[1] * 6, rule=straggler, phase="backward")

    assert ("Python work" in found.fix, "throttled" in found.fix) == (True, False)


@pytest.mark.parametrize(("share", "is_crowded"), [(0.4, True), (0.01, False)])
def test_loading_ahead_takes_a_free_core(share, is_crowded):
    found = finding_on("input", usual_ms=15, cpu_wait_share=(share, share))

    assert ("more CPU cores" in found.fix, "prefetch_factor" in found.fix) == (is_crowded, not is_crowded)


def test_one_rank_that_collects_garbage_gets_the_lines_that_several_would():
    alone, in_turn = finding_on("gc", usual_ms=0, late=[1] * 6, rule=straggler), finding_on("gc", usual_ms=0)

    assert "gc.disable()" in alone.code
    assert alone.code == in_turn.code
