"""Sync and traffic that is no bucket, on the public runs. Each case's truth comes from the job's own weights."""

import json

import pytest

from tests.support.shared import DATA, needs_shared, shared_names
from tests.unit.report.test_public_runs import report_of

pytestmark = needs_shared


def finding_of(folder, id):
    return next((finding for finding in report_of(folder).findings if finding.id == id), None)


@pytest.mark.parametrize("case", shared_names("cases"))
def test_the_unsynced_bytes_are_those_of_the_weights_that_differ(case):
    diverged_bytes = json.loads((DATA / "cases" / case / "truth.json").read_text())["diverged_bytes"]
    report = report_of(f"cases/{case}")

    assert report.sync.status == ("diverging" if diverged_bytes else "synced")
    assert report.sync.unsynced_bytes == diverged_bytes
    assert report.verdict.startswith("The replicas drift apart") == bool(diverged_bytes)


def test_of_the_ddp_scenarios_only_the_one_that_ignores_a_parameter_diverges():
    statuses = {name: report_of(f"ddp/{name}").sync.status for name in shared_names("ddp")}

    assert {name: status for name, status in statuses.items() if status != "synced"} == {"small_ignored": "diverging"}


@pytest.mark.parametrize(
    "folder", [f"{parent}/{name}" for parent in ("traces", "sharded") for name in shared_names(parent)]
)
def test_no_real_gpu_run_is_called_diverging(folder):
    assert report_of(folder).sync.status != "diverging"


@pytest.mark.parametrize(
    ("case", "id", "words"),
    [
        ("manual_ok", "unbucketed-gradients", "in 8 calls"),
        ("manual_flat_ok", "unbucketed-gradients", "in 1 call"),
        ("buffers", "buffer-broadcast", "64 MiB"),
        ("metrics", "small-collectives", "60 small"),
    ],
)
def test_traffic_that_is_no_bucket_is_named(case, id, words):
    assert words in finding_of(f"cases/{case}", id).title
    assert finding_of("cases/healthy", id) is None
