import re

import numpy as np
import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import gather_evidence
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.model.record import Record
from ddp_buckets_plugin.model.trace import Allocations, Step
from ddp_buckets_plugin.model.units import GIB, MIB
from ddp_buckets_plugin.report.queries import answer
from tests.support.command_line import ddp_buckets, flowing
from tests.support.crashes import finding_of, write_files
from tests.support.fixture_traces import FIXTURES
from tests.support.logdirs import only_report
from tests.support.memory import evidence_of, gpu_trace
from tests.support.nccl_traces import Job, Rank, write_run
from tests.support.nvidia_smi import Card, stray_context_cards, table
from tests.support.planning import plan_of, simulate
from tests.support.shared import DATA, needs_shared
from tests.support.synthetic_runs import report_on

CARD_MIB = Card.total_mib


def report_of(*steps, reserved_mib=None, record=None):
    """Each step lists its events as MiB and an address. 1,000 MiB are held from before the window."""
    change, address = np.array([event for step in steps for event in step], np.int64).T
    ends = np.cumsum([len(step) for step in steps]).tolist()
    allocated = 1000 + np.cumsum(change)
    reserved = np.array(reserved_mib or [allocated.max()] * len(change))
    times, device = np.arange(len(change)) + 0.5, np.zeros(len(change), np.int32)
    trace = gpu_trace(
        0,
        1000,
        record=record,
        allocations=Allocations(times, change * MIB, allocated * MIB, reserved * MIB, device, address * GIB),
        steps=tuple(
            Step(number, start, end) for number, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
        ),
    )
    return report_on(gather_evidence(evidence_of([trace]).run))


WORK = [(500, 0), (-500, 0)]


@pytest.mark.parametrize(("mib", "severity"), [(2, "warning"), (100, "critical")])
def test_growth_has_its_rate_and_the_steps_left(mib, severity):
    report = report_of(*([*WORK, (mib, step + 1)] for step in range(5)))

    found, peak_mib = finding_of(report, "memory-growth"), 1000 + 4 * mib + 500
    assert (report.ranks[0].memory.growth_bytes_per_step, found.severity) == (mib * MIB, severity)
    assert f"full in {(CARD_MIB - peak_mib) // mib:,} steps" in found.detail


@pytest.mark.parametrize(
    "steps",
    [
        [[*WORK, (10, 9)], WORK, WORK, WORK, WORK],
        [[(10, step + 4), *WORK, (-10, step + 1)] for step in range(5)],
        [[*WORK, (10 * step + 10, step + 2), (-10 * step or -10, step + 1)] for step in range(5)],
    ],
    ids=["a one-off", "a queue of three batches", "batches that get longer"],
)
def test_what_is_not_left_by_every_step_is_no_growth(steps):
    report = report_of(*steps)

    assert (report.ranks[0].memory.growth_bytes_per_step, finding_of(report, "memory-growth")) == (0, None)


def test_two_steps_say_nothing_of_growth():
    memory = report_of([(10, 1)], [(10, 2)]).ranks[0].memory

    assert (memory.growth_bytes_per_step, "three steady steps" in memory.unknown["growth_bytes_per_step"]) == (
        None,
        True,
    )


@pytest.mark.parametrize(
    ("reserved_mib", "fires"),
    [([CARD_MIB - 600] * 2 + [4000] * 2, True), ([CARD_MIB - 600] * 4, False), ([6000] * 2 + [4000] * 2, False)],
    ids=["a retry on a full card", "a large cache", "empty_cache on a card with room"],
)
def test_a_cache_is_fragmentation_only_if_it_had_to_be_given_back(reserved_mib, fires):
    report = report_of([*WORK, (2000, 1), (-2000, 1)], reserved_mib=reserved_mib)

    found = finding_of(report, "fragmentation")
    assert (found and found.cost_bytes) == ((CARD_MIB - 1600) * MIB if fires else None)
    assert found is None or "expandable_segments:True" in found.fix


def test_a_job_with_expandable_segments_is_not_told_to_turn_them_on():
    record = Record(torch_version="2.14.1", environment={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    report = report_of([*WORK, (2000, 1), (-2000, 1)], reserved_mib=[CARD_MIB - 600] * 2 + [4000] * 2, record=record)

    assert "Lower the batch" in finding_of(report, "fragmentation").fix


def job_at(batch_size, **options):
    ranks = dict.fromkeys((0, 1), Rank(batch_size=batch_size, gpu_bytes=4 * GIB))
    return Job(profile_memory=True, ranks=ranks, **options)


@pytest.mark.parametrize("views", [False, True])
def test_the_largest_batch_nearly_fills_what_the_context_leaves(views):
    largest = plan_of(simulate(job_at(16)), bucket_views=views).max_batch_size

    peak_bytes = simulate(job_at(largest, bucket_views=views)).report.ranks[0].memory.peak_allocated_bytes

    assert 0.85 < peak_bytes / (4 * GIB - 640 * MIB) <= 1


def test_a_batch_that_is_too_large_is_said_to_be(tmp_path):
    write_run(tmp_path, job_at(16))

    fitting, too_large, none = (ddp_buckets("plan", tmp_path, "--batch-size", size) for size in (32, 10**6, 0))

    assert ["does not fit" in flowing(each.stdout) for each in (fitting, too_large)] == [False, True]
    assert none.status == 2


def test_without_memory_events_another_batch_is_unknown():
    plan = plan_of(simulate(Job()), batch_size=64)

    assert (plan.memory_change_bytes, plan.max_batch_size) == (None, None)
    assert "profile_memory=True" in plan.unknown["memory_change_bytes"]


def test_an_extra_context_is_priced_in_samples(tmp_path):
    write_run(tmp_path, Job(profile_memory=True, activation_bytes_per_sample=25 * MIB))

    report = only_report(write_files(tmp_path, {"nvidia-smi.txt": table(stray_context_cards())}))

    samples = re.search(r"room for (\d+) more samples", finding_of(report, "extra-context").detail)[1]
    assert int(samples) == pytest.approx(575 / 25, rel=0.2)


def test_ranks_with_other_batches_say_why_their_peaks_differ():
    job = Job(profile_memory=True, activation_bytes_per_sample=8 * MIB, ranks={0: Rank(16), 1: Rank(48)})

    summary = simulate(job).report.memory.peak_summary

    assert "256 MiB of activations; its batch is 48 against 16" in summary


def shared_run(name):
    return load_run(str(DATA / name), LoadOptions())


@needs_shared
def test_the_h100_peak_is_explained_and_its_cache_is_harmless():
    report = shared_run("traces/single-vgg13-h100-memory").report

    memory = report.ranks[0].memory
    sizes = {part.category: part.bytes for part in memory.at_peak.parts}
    assert sum(sizes.values()) == memory.peak_allocated_bytes == pytest.approx(37_521 * MIB, abs=MIB)
    assert 0 < sizes["before_window"] < 0.05 * memory.peak_allocated_bytes
    # The first convolution's output: 512 images, 64 channels, 224 by 224, four bytes each.
    largest = replace(memory.at_peak.blocks[0], module=memory.at_peak.blocks[0].module.rpartition("/")[2])
    assert (largest.bytes, largest.operator, largest.module) == (512 * 64 * 224 * 224 * 4, "aten::conv2d", "Conv2d_0")
    assert ("does no harm" in report.memory.peak_summary, finding_of(report, "fragmentation")) == (True, None)


@needs_shared
def test_the_shared_cases():
    healthy, larger, leak = (shared_run(f"cases/{name}") for name in ("healthy", "healthy_batch64", "leak"))

    memory = healthy.report.ranks[0].memory
    assert (memory.optimizer_bytes, memory.growth_bytes_per_step) == (2 * memory.parameter_bytes, 0)
    assert plan_of(healthy, batch_size=64).fit.peak_bytes == pytest.approx(
        larger.report.ranks[0].memory.at_peak.bytes, rel=0.03
    )
    found = finding_of(leak.report, "memory-growth")
    assert (found.cost_bytes, "`aten::empty`" in found.detail) == (3 * MIB, True)


@needs_shared
def test_on_the_cpu_the_peak_holds_the_buffers():
    assert shared_run("cases/buffers").report.ranks[0].memory.peak_allocated_bytes > 64 * MIB


def test_fsdps_memory_curve_speaks_of_units():
    run = load_run(str(FIXTURES / "paper_gpu" / "fsdp2"), LoadOptions())

    assert answer("memory_curve", run, {}).sent_noun == "unit"
