"""CUDA jobs that ``scripts/record_cuda_jobs.py`` recorded on simulated GPUs, held to what torch said of them."""

import functools
import gzip
import json
from pathlib import Path

import pytest

from tests.support.command_line import ddp_buckets

FIXTURES = Path(__file__).parents[2] / "fixtures" / "paper_gpu"
NAMES = sorted(path.name for path in FIXTURES.iterdir())
LAUNCHED = ["context", "healthy-launched"]
UNDER_DDP = ["accumulate", "compiled", "healthy", "item", "sync_bn", *LAUNCHED]
#: Of ``tests.support.cuda_job``, at its defaults.
BATCH, LENGTH, WIDTH = 8, 1024, 1024


@functools.cache
def report_on(name):
    (report,) = json.loads(ddp_buckets("report", FIXTURES / name, "--json").stdout)["runs"]
    return report


def truths_of(name):
    return [json.loads(path.read_text()) for path in sorted((FIXTURES / name).glob("truth.*.json"))]


def memory_figure(name, key):
    return [rank["memory"][key] for rank in report_on(name)["ranks"]]


def alarms(name):
    return {finding["id"]: finding["ranks"] for finding in report_on(name)["findings"] if finding["severity"] != "info"}


def traffic(name, collective):
    """Return each rank's calls and bytes."""
    rows = (row for rank in report_on(name)["ranks"] for row in rank["communication"])
    return [(row["calls"], row["total_bytes"]) for row in rows if row["name"] == collective]


@functools.cache
def step_count(name):
    events = json.loads(gzip.decompress((FIXTURES / name / "rank0.pt.trace.json.gz").read_bytes()))["traceEvents"]
    return len({event["name"] for event in events if event["name"].startswith("ProfilerStep#")})


@pytest.mark.parametrize("name", NAMES)
def test_a_run_reads_without_a_problem_and_is_labelled_as_simulated(name):
    assert (report_on(name)["world_size"], report_on(name)["problems"]) == (2, [])
    assert "Recorded on the paper GPU" in ddp_buckets("report", FIXTURES / name, "--markdown").stdout


@pytest.mark.parametrize("name", NAMES)
def test_the_peak_is_the_allocators_and_its_parts_add_up(name):
    peaks = [truth["peak_allocated_bytes"] for truth in truths_of(name)]
    assert memory_figure(name, "peak_allocated_bytes") == peaks
    assert [sum(part["bytes"] for part in peak["parts"]) for peak in memory_figure(name, "at_peak")] == peaks


@pytest.mark.parametrize("name", [*UNDER_DDP, "lora"])
def test_buckets_are_the_reducers_and_each_is_sent_once_in_a_step(name):
    sizes, buckets = truths_of(name)[0]["reducer_bucket_bytes"], report_on(name)["buckets"]
    assert report_on(name)["strategy"] == "ddp"
    assert [bucket["bytes"] for bucket in buckets["observed"]] == sizes
    assert [bucket["bytes"] for bucket in buckets["predicted"]] == sizes
    # SyncBatchNorm adds two sums of 64 channels for each of the four layers.
    sizes += [2 * 64 * 4] * 4 if name == "sync_bn" else []
    assert traffic(name, "nccl:all_reduce") == [(step_count(name) * len(sizes), step_count(name) * sum(sizes))] * 2


@pytest.mark.parametrize("name", [*UNDER_DDP, "fsdp2"])
def test_parameters_and_optimizer_state_are_torchs_and_the_replicas_are_in_sync(name):
    truths = truths_of(name)
    # Only the recorder sees the optimizer's counts of steps.
    state = [truth["optimizer_bytes"] + (truth["step_count_bytes"] if name in LAUNCHED else 0) for truth in truths]
    assert memory_figure(name, "parameter_bytes") == [truth["parameter_bytes"] for truth in truths]
    assert memory_figure(name, "optimizer_bytes") == state
    assert report_on(name)["sync"]["status"] == "synced"


@pytest.mark.parametrize("name", [*UNDER_DDP, "fsdp2", "lora"])
def test_each_sample_of_an_optimizer_step_counts_once(name):
    assert report_on(name)["summary"]["samples_per_step"] == truths_of(name)[0]["samples_per_step"]


@pytest.mark.parametrize("name", ["accumulate", "compiled", "fsdp2", "healthy", "lora", "pipeline", "tensor"])
def test_a_step_of_a_job_that_keeps_the_gpu_busy_takes_what_the_job_measured_without_a_profiler(name):
    measured_us = 1000 * truths_of(name)[0]["step_ms"]
    assert report_on(name)["summary"]["mean_step_us"] == pytest.approx(measured_us, rel=0.03)


@pytest.mark.parametrize("name", ["accumulate", "compiled", "fsdp2", "healthy", "healthy-launched", "tensor"])
def test_a_healthy_job_raises_no_alarm(name):
    assert alarms(name) == {}


def test_the_output_of_a_frozen_embedding_is_no_parameter():
    assert (report_on("lora")["sync"]["status"], alarms("lora")) == ("synced", {})
    assert memory_figure("lora", "gradient_bytes") == [truth["trained_bytes"] for truth in truths_of("lora")]
    assert memory_figure("lora", "optimizer_bytes") == [truth["optimizer_bytes"] for truth in truths_of("lora")]


def test_a_plain_trace_gives_the_trained_parameters_and_says_so():
    assert memory_figure("lora", "parameter_bytes") == [truth["trained_bytes"] for truth in truths_of("lora")]
    assert all("trained parameters only" in " ".join(notes) for notes in memory_figure("lora", "notes"))


def test_a_context_that_loading_a_checkpoint_left_on_gpu_0_is_found():
    contexts = [[context["gpu"] for context in own] for own in memory_figure("context", "extra_contexts")]
    assert [truth["contexts"] for truth in truths_of("context")] == [[0], [0, 1]]
    assert (contexts, alarms("context")) == ([[], [0]], {"extra-context": [1]})


def test_no_extra_context_is_told_from_none_recorded():
    assert memory_figure("healthy-launched", "extra_contexts") == [[], []]
    assert memory_figure("healthy", "extra_contexts") == [None, None]


def test_a_read_after_every_block_is_found():
    assert "host-sync" in alarms("item")


def test_the_reads_within_sync_batch_norm_are_not_blamed_on_the_script():
    assert list(alarms("sync_bn")) == ["sync-batch-norm"]


def test_fsdp2_reduces_each_unit_once_in_a_step_in_bfloat16():
    # A rank holds half of the float32 weights, which is as much as all of them in bfloat16.
    expected = (step_count("fsdp2") * 3, step_count("fsdp2") * truths_of("fsdp2")[0]["parameter_bytes"])
    assert report_on("fsdp2")["strategy"] == "fsdp2"
    assert traffic("fsdp2", "nccl:_reduce_scatter_base") == [expected] * 2


def test_tensor_parallelism_reduces_the_activations_in_both_passes():
    # Under autocast, the forward pass reduces bfloat16 and the backward pass float32.
    steps = step_count("tensor")
    assert traffic("tensor", "nccl:all_reduce") == [(2 * steps, steps * BATCH * LENGTH * WIDTH * (2 + 4))] * 2


@pytest.mark.parametrize("direction", ["nccl:send", "nccl:recv"])
def test_a_pipeline_passes_each_micro_batch_on_and_its_gradient_back(direction):
    steps = step_count("pipeline")
    assert traffic("pipeline", direction) == [(2 * steps, steps * BATCH * LENGTH * WIDTH * 4)] * 2
