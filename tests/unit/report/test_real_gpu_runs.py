"""Jobs that ``scripts/record_cuda_jobs.py --real`` recorded on one H100, held to what torch said of them.

Two ranks took turns on the card and talked through sockets, so the ends of one collective lie milliseconds apart.
"""

import functools
import json
from pathlib import Path

import pytest

from tests.support.command_line import ddp_buckets
from tests.support.logdirs import only_report

FIXTURES = Path(__file__).parents[2] / "fixtures" / "real_gpu"
NAMES = sorted(path.name for path in FIXTURES.iterdir())


@functools.cache
def report_on(name):
    return only_report(FIXTURES / name)


def truths_of(name):
    return [json.loads(path.read_text()) for path in sorted((FIXTURES / name).glob("truth.*.json"))]


@pytest.mark.parametrize("name", NAMES)
def test_every_call_is_matched_and_the_figures_are_torchs(name):
    report, truths = report_on(name), truths_of(name)
    assert (report.problems, report.summary.samples_per_step) == ((), truths[0]["samples_per_step"])
    assert [rank.memory.parameter_bytes for rank in report.ranks] == [truth["parameter_bytes"] for truth in truths]
    assert report.sync.status == ("diverging" if name == "bypass_head" else "synced")


@pytest.mark.parametrize("name", ["alone", "bypass_head", "fsdp2", "healthy", "tensor"])
def test_the_peak_is_the_allocators(name):
    peaks = [truth["peak_allocated_bytes"] for truth in truths_of(name)]
    assert [rank.memory.peak_allocated_bytes for rank in report_on(name).ranks] == peaks


@pytest.mark.parametrize("name", ["alone", "healthy"])
def test_buckets_are_the_reducers(name):
    sizes, buckets = truths_of(name)[0]["reducer_bucket_bytes"], report_on(name).buckets
    assert [[bucket.bytes for bucket in layout] for layout in (buckets.observed, buckets.predicted)] == [sizes] * 2


def test_a_job_that_keeps_the_card_busy_has_its_own_step_time_and_no_alarm():
    report = report_on("alone")
    assert report.summary.mean_step_us == pytest.approx(1e3 * truths_of("alone")[0]["step_ms"], rel=0.02)
    assert {finding.severity for finding in report.findings} == {"info"}


@pytest.mark.parametrize("name", NAMES)
def test_each_can_be_planned(name):
    assert json.loads(ddp_buckets("plan", FIXTURES / name, "--json").stdout)["max_batch_size"] > 64


def test_ddps_own_waits_in_its_first_steps_are_named_and_draw_no_advice():
    report = report_on("early")
    places = {cause.where for rank in report.ranks for cause in rank.typical_step.causes if cause.cause == "host_sync"}
    assert "DDP's timing of its first ten steps" in places
    assert "host-sync" not in {finding.id for finding in report.findings}


def test_one_rank_needs_no_link_for_the_time_of_another_batch():
    plan = json.loads(ddp_buckets("plan", FIXTURES / "alone", "--batch-size", 128, "--json").stdout)
    # All but the optimizer's work doubles.
    assert plan["step_change_ms"] == pytest.approx(truths_of("alone")[0]["step_ms"], rel=0.1)
