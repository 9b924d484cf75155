import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.report.verdict import write_verdict
from ddp_buckets_plugin.schema.communication import RoleStats
from ddp_buckets_plugin.strategies.ddp.strategy import DDP
from tests.support.run_reports import bucket, finding, operation, run_report

SENT = "1 all-reduce per step, exactly as predicted."


def verdict_of(report):
    return write_verdict(report, DDP)


def one_bucket(wire_bytes=4096, agreement="exact", headline=None, findings=()):
    """A run with one bucket of 4 KiB and steps of 100 ms."""
    report = run_report(buckets=[replace(bucket((1024,)), wire_bytes=wire_bytes)], findings=findings)
    buckets = replace(report.buckets, total_bytes=4096, agreement=agreement)
    return replace(report, buckets=buckets, memory=replace(report.memory, headline=headline))


@pytest.mark.parametrize(
    ("wire_bytes", "verdict"), [(4096, SENT), (2048, SENT), (96, "1 bucket, exactly as predicted.")]
)
def test_a_bucket_counts_as_an_all_reduce_unless_a_hook_sends_it_in_rounds(wire_bytes, verdict):
    assert verdict_of(one_bucket(wire_bytes)) == verdict


def test_without_a_prediction_the_size_is_given():
    assert verdict_of(one_bucket(agreement="unknown")) == "1 all-reduce per step, 4 KiB in all."


def test_a_difference_in_memory_does_not_hide_another_alarm():
    findings = (finding("extra-context", "critical"), finding("straggler"), finding("redundant-sync"))

    verdict = verdict_of(one_bucket(headline="GPU 0 holds more.", findings=findings))

    assert verdict == f"{SENT} GPU 0 holds more. Title of straggler."


@pytest.mark.parametrize(("cost_us", "ending"), [(25_000, " Title of exposed-communication."), (15_000, "")])
def test_a_note_on_exposed_communication_shows_from_a_fifth_of_the_step(cost_us, ending):
    note = finding("exposed-communication", "info", cost_us_per_step=cost_us)

    assert verdict_of(one_bucket(findings=(note,))) == SENT + ending


@pytest.mark.parametrize(
    ("role", "ending"), [("gradient_outside_buckets", "without buckets."), ("bucket", "does not show steady buckets.")]
)
def test_having_no_buckets_is_told_from_not_showing_them(role, ending):
    roles = (RoleStats(role=role, label="", calls=4, total_bytes=None, total_latency_us=None),)

    assert verdict_of(run_report(buckets=[], rank={"communication": (operation(roles=roles),)})).endswith(ending)
