"""Causes on the public runs: against the raw events, and against what was put into the cases."""

import gzip
import json
import statistics

import pytest

from tests.support.shared import DATA, needs_shared, shared_names
from tests.unit.report.test_public_runs import report_of

pytestmark = needs_shared
ON_THE_GPU = {"kernel", "Kernel", "gpu_memcpy", "Memcpy", "gpu_memset", "Memset"}
GPU_RUNS = [*(f"traces/{name}" for name in shared_names("traces")), "sharded/nanogpt-h100-ws8"]


def raw_idle_share(path):
    """From the first step, or the end of the work queued before it, until the last step's work is done."""
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    document = json.loads(text, strict=False)
    events = [
        event for event in (document if isinstance(document, list) else document["traceEvents"]) if "dur" in event
    ]
    spans = sorted((e["ts"], e["ts"] + e["dur"]) for e in events if e.get("cat") in ON_THE_GPU and e["ts"])
    host = [e for e in events if e.get("cat") in ("cpu_op", "Operator", "user_annotation")]
    steps = [e for e in host if e["name"].startswith("ProfilerStep#")] or host
    from_us, to_us = min(e["ts"] for e in steps), max(spans[-1][1], *(e["ts"] + e["dur"] for e in steps))
    launched = {
        e["args"].get("correlation") for e in events if e.get("cat") in ("cuda_runtime", "cuda_driver", "Runtime")
    }
    earlier = [
        e["ts"] + e["dur"] for e in events if e.get("cat") == "kernel" and e["args"]["correlation"] not in launched
    ]
    from_us = max([from_us, *(end_us for end_us in earlier if end_us < (from_us + to_us) / 2)])
    busy_us, reach_us = 0, from_us
    for start_us, end_us in spans:
        busy_us += max(end_us - max(start_us, reach_us), 0)
        reach_us = max(reach_us, end_us)
    return 1 - busy_us / (to_us - from_us)


@pytest.mark.parametrize("folder", GPU_RUNS)
def test_the_idle_time_is_that_of_the_raw_events_and_little_of_it_is_unknown(folder):
    rank = report_of(folder).ranks[0]
    causes, total_us = [one for step in rank.steps for one in step.causes], sum(s.duration_us for s in rank.steps)

    idle_us = sum(one.us for one in causes if one.cause not in ("compute", "transfer", "waiting"))
    unknown_us = sum(one.us for one in causes if one.cause == "unknown" or (one.cause == "host" and not one.where))
    assert idle_us / total_us == pytest.approx(raw_idle_share(DATA / folder / rank.file), abs=0.02)
    assert unknown_us < 0.05 * total_us


def put_in_ms(case):
    truth = json.loads((DATA / "cases" / case / "truth.json").read_text())
    pauses = [ms for own in truth.get("pauses_ms_by_rank", ()) for ms in own]
    return statistics.fmean(pauses) if pauses else truth.get("input_ms_per_step") or truth["stall_ms_per_step"]


@pytest.mark.parametrize(
    ("case", "id", "words"),
    [
        ("input_bound", "input-bound", "no workers"),
        ("gc", "shifting-straggler", "outside any operator"),
        ("checkpoint", "periodic-stall", "outside any operator"),
    ],
)
def test_a_planted_delay_comes_first_with_its_cost(case, id, words):
    report = report_of(f"cases/{case}")

    first, *rest = report.findings
    assert (first.id, words in first.detail, {one.severity for one in rest}) == (id, True, {"info"})
    assert first.cost_us_per_step == pytest.approx(1e3 * put_in_ms(case), rel=0.15)
    assert report.verdict.startswith(first.title)


def test_long_inputs_are_grouped_and_not_split():
    (found,) = [one for one in report_of("cases/lengths").findings if one.severity == "warning"]

    assert (found.id, found.change.action) == ("shifting-straggler", "Group samples by length")


def test_the_late_h100_is_named_with_its_cause():
    found = report_of("sharded/nanogpt-h100-ws8").findings[0]

    assert (found.id, found.ranks) == ("straggler", (1,))
    # The rank that is next to last takes up the rest.
    assert 9700 / 2 < found.cost_us_per_step < 9700
    assert "its GPU waits for kernel launches in or after the optimizer's step." in found.detail


@pytest.mark.parametrize("folder", ["cases/healthy", "cases/healthy_batch64", "traces/ddp-resnet18-bf16-mi300x-ws8"])
def test_a_healthy_run_raises_no_warning(folder):
    assert [one.id for one in report_of(folder).findings if one.severity != "info"] == []


def test_packed_tokens_are_no_batch_and_a_rotary_table_is_not_taken_for_one():
    assert report_of("sharded/nanogpt-h100-ws8").summary.samples_per_step is None
