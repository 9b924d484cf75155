import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.advice.answers import choose_lead, write_verdict
from ddp_buckets_plugin.schema.findings import Change
from tests.support.nccl_traces import Job
from tests.support.run_reports import bucket, finding
from tests.support.synthetic_runs import analysis_with, evidence_of

SENT = "1 all-reduce per step, exactly as predicted."


def verdict_of(wire_bytes=4096, agreement="exact", findings=()):
    """A run with one bucket of 4 KiB and steps of 100 ms."""
    observed = (replace(bucket((1024,)), wire_bytes=wire_bytes),)
    buckets = {"observed": observed, "total_bytes": 4096, "agreement": agreement}
    facts = analysis_with(evidence_of(Job()), buckets=buckets, pace={"step_us": 1e5, "mean_step_us": 1e5}).facts
    return write_verdict(facts, choose_lead(facts, findings, [one.change for one in findings if one.change]))


@pytest.mark.parametrize(
    ("wire_bytes", "verdict"), [(4096, SENT), (2048, SENT), (96, "1 bucket, exactly as predicted.")]
)
def test_a_bucket_counts_as_an_all_reduce_unless_a_hook_sends_it_in_rounds(wire_bytes, verdict):
    assert verdict_of(wire_bytes) == verdict


def test_without_a_prediction_the_size_is_given():
    assert verdict_of(agreement="unknown") == "1 all-reduce per step, 4 KiB in all."


def test_a_critical_finding_leads_and_otherwise_the_largest_gain():
    late = finding("straggler", change=Change(action="Speed it up", gain_us=8000))

    assert verdict_of(findings=(finding("extra-context", "critical"), late)) == "Title of extra-context."
    assert verdict_of(findings=(late,)) == "Title of straggler. Speed it up to gain about 8.0 ms a step (8%)."


@pytest.mark.parametrize(("cost_us", "verdict"), [(25_000, "Title of exposed-communication."), (15_000, SENT)])
def test_a_note_on_exposed_communication_shows_from_a_fifth_of_the_step(cost_us, verdict):
    assert verdict_of(findings=(finding("exposed-communication", "info", cost_us_per_step=cost_us),)) == verdict
