"""What to do about pauses that strike another rank in each step."""

import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.advice.findings.ranks import shifting_straggler
from ddp_buckets_plugin.model.causes import Key
from ddp_buckets_plugin.whatif.analysis import Analysis
from tests.support.nccl_traces import Job
from tests.support.step_tables import synchronised
from tests.support.synthetic_runs import evidence_of


def finding_on(cause, usual_ms, **fields):
    """In turn, one of two ranks spends 40 ms more on the cause."""
    ranks = (
        {
            Key("compute", "forward"): [100] * 6,
            Key(cause, "input"): [usual_ms + 40 * (step % 2 == rank) for step in range(6)],
        }
        for rank in range(2)
    )
    evidence = evidence_of(Job(steps=6))
    timing = replace(evidence.timing, table=synchronised(*ranks, **fields))
    return shifting_straggler.apply(Analysis(replace(evidence, timing=timing)))


def test_loading_ahead_gains_the_wait_that_all_ranks_share_too():
    assert finding_on("input", usual_ms=15).change.gain_us == pytest.approx(55_000)


@pytest.mark.parametrize(("share", "words"), [(0.3, "CPU core"), (0.01, "garbage"), (None, "garbage")])
def test_garbage_collection_is_not_blamed_where_the_ranks_waited_for_a_core(share, words):
    assert words in finding_on("host", usual_ms=0, cpu_wait_share=(share, share)).change.action
