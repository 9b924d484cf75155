"""Traces from simulated GPUs, cut down to some of their events or ranks."""

import gzip
import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.support.planning import analyse
from tests.support.traces import make_run, read_data, traces_in

FIXTURES = Path(__file__).parents[2] / "fixtures" / "paper_gpu"
FORWARD = "DistributedDataParallel.forward"


def analysed(name, keep):
    """``keep`` gets a rank's events, and returns those that stay."""
    documents = [json.loads(gzip.decompress(path.read_bytes())) for path in sorted((FIXTURES / name).glob("*.gz"))]
    traces = [read_data(json.dumps(one | {"traceEvents": keep(one["traceEvents"])}).encode()) for one in documents]
    problems = tuple(problem for trace in traces for problem in trace.problems)
    return analyse(make_run({trace.header.rank: trace for trace in traces}, len(traces), problems=problems))


def labels(events, prefix):
    found = (one for one in events if one.get("cat") == "user_annotation" and one["name"].startswith(prefix))
    return sorted(found, key=lambda one: one["ts"])


def test_without_the_cpus_activity_nothing_is_said_of_steps_or_of_ddp():
    on_gpu = ("kernel", "gpu_memcpy", "gpu_memset", "cuda_runtime", "cuda_driver")
    report = analysed("healthy", lambda events: [one for one in events if one.get("cat") in on_gpu]).report

    assert (report.steps, report.summary.mean_step_us, report.findings) == ((), None, ())
    assert {problem.id for problem in report.problems} == {"no-operators"}
    assert "not known" in report.verdict
    for reason in (report.sync.summary, report.buckets.unknown["observed"]):
        assert "`ProfilerActivity.CPU`" in reason
    assert report.ranks[0].communication[0].name == "nccl:all_reduce"


@pytest.mark.parametrize(
    ("first_pass", "has_update", "is_known"), [(0, True, True), (1, True, False), (0, False, False)]
)
def test_samples_a_step_need_all_passes_of_an_update(first_pass, has_update, is_known):
    def one_round(events):
        update = labels(events, "Optimizer.step")[0]
        from_us = labels(events, FORWARD)[first_pass]["ts"]
        to_us = update["ts"] + update["dur"] if has_update else update["ts"]
        return [one for one in events if one["ph"] == "X" and from_us <= one["ts"] <= to_us - one["dur"] + 0.001]

    truth = json.loads((FIXTURES / "accumulate" / "truth.0.json").read_text())

    samples = analysed("accumulate", one_round).report.summary.samples_per_step

    assert samples == (truth["samples_per_step"] if is_known else None)


@pytest.mark.parametrize(("world_size", "status", "reason"), [(2, "synced", None), (4, "unknown", "subgroup")])
def test_ddp_over_only_some_of_the_ranks_is_not_called_in_sync(world_size, status, reason):
    traces = {
        rank: replace(trace, header=replace(trace.header, world_size=world_size))
        for rank, trace in traces_in(FIXTURES / "healthy").items()
    }

    sync = analyse(make_run(traces, world_size)).report.sync

    assert (sync.status, sync.reason) == (status, reason)
