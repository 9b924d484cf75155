"""Whatever the ranks called, and however little of it fits together, the results stay within their own bounds."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddp_buckets_plugin.job.evidence import gather_evidence
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.questions.time.arrivals import arrival_map
from ddp_buckets_plugin.questions.time.timeline import ranks_timeline, step_timeline
from tests.support.calls import STEP_US, Script
from tests.support.synthetic_runs import report_on

CALLS = st.tuples(
    st.sets(st.integers(0, 3), min_size=1),
    st.integers(0, 29).map(lambda tenth: tenth * STEP_US / 10),
    st.sampled_from([None, 0, 10, 250_000]),
    st.fixed_dictionaries(
        {
            "operation": st.sampled_from(["all_reduce", "all_reduce", "all_gather", "broadcast", "send", "recv"]),
            "size_bytes": st.sampled_from([None, 0, 4, 4000, 4 << 30]),
        },
        optional={
            "group": st.sampled_from("01"),
            "group_size": st.integers(1, 5),
            "sequence": st.integers(0, 2),
            "peer": st.integers(0, 5),
        },
    ),
)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    calls=st.lists(CALLS, max_size=14),
    backend=st.sampled_from(["nccl", "gloo"]),
    listed=st.booleans(),
    marks=st.booleans(),
    world_size=st.sampled_from([None, 2, 4, 8]),
)
def test_results_are_finite_and_add_up(calls, backend, listed, marks, world_size):
    script = Script(4, backend, [(0, 1, 2, 3), (0, 1), (2, 3)] * listed)
    for ranks, start_us, duration_us, fields in calls:
        for rank in ranks:
            script.call(rank, start_us + rank, None if duration_us is None else start_us + 3 + duration_us, **fields)
    run = msgspec.structs.replace(script.run({1: 2e6}, has_step_marks=marks), world_size=world_size)
    evidence = gather_evidence(run, Assumptions(link_gbit=10))

    result = report_on(evidence)

    views = result, arrival_map(evidence), step_timeline(evidence, 3, None), ranks_timeline(evidence, None)
    json.dumps(msgspec.to_builtins(views), allow_nan=False)
    for own in result.ranks:
        assert sum(row.calls for row in own.communication) == len(script.calls[own.rank])
        for step in filter(None, (*own.steps, own.typical_step)):
            assert sum(one.us for one in step.causes) == pytest.approx(step.duration_us, abs=0.01)
            assert step.time_of("transfer", "waiting") <= step.transfer_us + (step.wait_us or 0) + 0.01
