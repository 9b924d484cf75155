"""Traces whose JSON is whole, but from which events have gone."""

import gzip
import json
import random

import pytest

from ddp_buckets_plugin import load
from ddp_buckets_plugin.cli.demo import EXAMPLES
from tests.support.nccl_traces import Job, build_traces

STEPS = 6


def report_on(folder, documents, keep):
    folder.mkdir()
    for rank, document in enumerate(documents):
        events = [event for event in document["traceEvents"] if keep(event)]
        (folder / f"rank{rank}.json").write_text(json.dumps({**document, "traceEvents": events}))
    return load(folder, cache=False).runs[0]


@pytest.mark.parametrize("lost", [("kernel",), ("kernel", "cuda_runtime")], ids=["kernels", "launches too"])
@pytest.mark.parametrize("kept_steps", [0, 3])
def test_steps_without_their_kernels_get_a_problem_and_no_times(tmp_path, lost, kept_steps):
    documents = build_traces(Job(steps=STEPS, first_step=0, host_keeps_pace=True))
    marks = [event for event in documents[0]["traceEvents"] if event["name"] == f"ProfilerStep#{kept_steps}"]
    full_at = marks[0]["ts"] + (marks[0]["dur"] / 2 if kept_steps else 0)

    whole = report_on(tmp_path / "whole", documents, lambda _: True)
    cut = report_on(tmp_path / "cut", documents, lambda event: event.get("cat") not in lost or event["ts"] < full_at)

    assert (whole.problems, {problem.id for problem in cut.problems}) == ((), {"missing-kernels"})
    assert [step.step for step in cut.ranks[0].steps] == list(range(kept_steps))
    assert cut.summary.exposed_us == (pytest.approx(whole.summary.exposed_us, rel=0.01) if kept_steps else None)
    assert [bucket.bytes for bucket in cut.buckets.observed] == [bucket.bytes for bucket in whole.buckets.observed]


@pytest.mark.parametrize("kept_share", [0.1, 0.5, 0.95])
def test_a_sampled_trace_says_that_events_are_missing(tmp_path, kept_share):
    document = json.loads(gzip.decompress((EXAMPLES / "vgg16/rank0.pt.trace.json.gz").read_bytes()))
    del document["ddp_buckets"]
    chance = random.Random(0)

    report = report_on(tmp_path / "run", [document], lambda _: chance.random() < kept_share)

    assert any(p.id == "lost-events" and p.message.startswith("Events are missing") for p in report.problems)
    assert (report.buckets.observed, report.summary.step_us) == ((), None)
    assert "no backward pass" not in repr(report)


def test_a_job_whose_communication_the_trace_does_not_show_has_unknown_waiting(tmp_path):
    def is_kept(event):
        return not any(word in event["name"] for word in ("nccl", "c10d", "record_param")) and event["ph"] == "X"

    documents = build_traces(Job())
    for event in (event for document in documents for event in document["traceEvents"]):
        event["name"] = "void secret_exchange()" if event["name"].startswith("ncclDev") else event["name"]

    report = report_on(tmp_path / "run", documents, is_kept)

    assert (report.summary.exposed_us, report.ranks[0].typical_step.wait_us) == (None, None)
