import shutil

import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.advice.findings.registry import RULES, find_all
from ddp_buckets_plugin.cli.demo import EXAMPLES
from ddp_buckets_plugin.job.evidence import gather_evidence
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.model.side_files import LinkSample, LinkTest
from ddp_buckets_plugin.report.build import build_report
from ddp_buckets_plugin.review.findings import blind_spot
from ddp_buckets_plugin.schema.buckets import Rebuilds
from ddp_buckets_plugin.schema.communication import RoleStats
from ddp_buckets_plugin.whatif.hooks import compression_hook
from tests.support.calls import Script
from tests.support.nccl_traces import Job, Rank
from tests.support.planning import plan_of
from tests.support.run_reports import operation
from tests.support.shared import DATA, needs_shared, shared_names
from tests.support.step_tables import with_transfer
from tests.support.synthetic_runs import analysis_with, evidence_of, report_on
from tests.support.traces import run_of

SLOW_LINK = Job(link_bytes_per_s=1e9)


def communication_findings(evidence, **changes):
    found = find_all(analysis_with(evidence, **changes))
    return [one for one in found if one.view == "communication" or one.id == "straggler"]


def findings(evidence):
    return {finding.id: finding for finding in communication_findings(evidence)}


def measured_at(bytes_per_s, world_size=2):
    job = Job(world_size=world_size, link_bytes_per_s=bytes_per_s)
    samples = tuple(LinkSample(2**power, job.transfer_us(2**power)) for power in range(10, 31))
    return (LinkTest(file="a.log", tool="nccl-tests", operation="all_reduce", world_size=world_size, samples=samples),)


def test_a_healthy_run_has_no_finding():
    assert findings(evidence_of(Job(world_size=4, link_bytes_per_s=50e9), link_gbit=400)) == {}


def test_a_straggler_is_named_with_its_phase_and_cost_and_not_taken_for_the_link():
    job = Job(world_size=4, link_bytes_per_s=50e9, ranks={2: Rank(delay_us=9000)})

    found = findings(evidence_of(job, link_gbit=400))

    assert list(found) == ["straggler"]
    assert (found["straggler"].severity, found["straggler"].ranks) == ("warning", (2,))
    assert found["straggler"].title == "Rank 2 is late by 9.0 ms a step, in the input phase"
    assert "last at 9 of 9 collectives, and is late in 3 of 3 steady steps" in found["straggler"].detail
    assert found["straggler"].cost_us_per_step == pytest.approx(9000, abs=5)


def test_two_late_ranks_share_one_finding():
    job = Job(world_size=6, ranks={1: Rank(delay_us=5000), 4: Rank(delay_us=9000)})

    assert findings(evidence_of(job))["straggler"].ranks == (4, 1)


def test_a_delay_of_three_percent_is_no_straggler():
    assert "straggler" not in findings(evidence_of(Job(ranks={1: Rank(delay_us=800)})))


def test_one_step_gives_only_a_hint_of_a_straggler():
    assert findings(evidence_of(Job(steps=1, ranks={1: Rank(delay_us=20_000)})))["straggler"].severity == "info"


def test_exposed_communication_names_the_last_buckets_part():
    found = findings(evidence_of(SLOW_LINK))["exposed-communication"]

    # The second bucket starts when one gradient of 2 ms is left for each parameter of the last.
    hidden_us = 2000 * len(SLOW_LINK.buckets[2])
    assert found.severity == "warning"
    assert "for the last bucket, which starts only as the backward pass ends" in found.detail
    assert found.cost_us_per_step == pytest.approx(
        sum(map(SLOW_LINK.transfer_us, SLOW_LINK.bucket_bytes[1:])) - hidden_us, abs=5
    )


def test_a_last_bucket_that_cannot_be_split_can_only_be_compressed():
    job = Job(shapes=((1000,), (4096, 4096)), bucket_lengths=(1, 1), link_bytes_per_s=1e9)

    assert findings(evidence_of(job))["exposed-communication"].change.id == "compression"


def test_one_bucket_of_many_parameters_asks_for_a_lower_cap():
    job = Job(shapes=((1024, 1024),) * 8, bucket_lengths=(8,), link_bytes_per_s=1e9)

    assert any("bucket_cap_mb" in change.action for change in report_on(evidence_of(job)).changes)


@pytest.mark.parametrize(("job", "only"), [(SLOW_LINK, [0]), (Job(link_bytes_per_s=1e9, steps=1), None)])
def test_exposed_communication_is_only_noted_with_ranks_missing_or_one_step(job, only):
    assert findings(evidence_of(job, only))["exposed-communication"].severity == "info"


@pytest.mark.parametrize(
    ("second_host", "bytes_per_s", "steps", "severities"),
    [
        pytest.param("node1", 1e9, 3, ["warning"], id="two hosts"),
        pytest.param("node0", 1e8, 3, ["info"], id="one host"),
        pytest.param("node0", 1e9, 3, [], id="one host, a few time slices"),
        pytest.param("node0", 1e8, 1, ["info"], id="one host, most of its only step"),
    ],
)
def test_on_one_hosts_cpu_exposed_communication_must_be_beyond_noise(second_host, bytes_per_s, steps, severities):
    job = Job(link_bytes_per_s=bytes_per_s, steps=steps, ranks={1: Rank(host=second_host)})

    found = communication_findings(evidence_of(job), communication={"on_gpu": False})

    assert [finding.severity for finding in found] == severities


@pytest.mark.parametrize(("steps", "can_tell"), [(2, False), (3, True)])
def test_on_one_hosts_cpu_a_third_of_the_step_takes_three_steps_to_tell(steps, can_tell):
    evidence = evidence_of(Job(link_bytes_per_s=1e8, steps=steps, forward_us_per_sample=20_000))
    analysis = analysis_with(evidence, communication={"on_gpu": False})
    analysis.better_settings = []
    on_cpu = build_report(analysis)

    assert ("exposed-communication" in {one.id for one in on_cpu.findings}) == can_tell
    assert (blind_spot(on_cpu, "exposed-communication") is None) == can_tell


@pytest.mark.parametrize(
    ("changes", "advised"), [({}, True), ({"dtype": "bfloat16"}, False), ({"wire_bytes": 2}, False)]
)
def test_compression_is_advised_only_where_it_would_send_less(changes, advised):
    evidence = evidence_of(SLOW_LINK)
    observed = tuple(replace(bucket, **changes) for bucket in report_on(evidence).buckets.observed)

    analysis = analysis_with(evidence, buckets={"observed": observed})
    # As for a trace without shapes, where only rules of thumb are left.
    analysis.better_settings, analysis.planner.knows_parameters = [], False

    assert ("bf16_compress_hook" in RULES["exposed-communication"].apply(analysis).fix) == advised


def test_compression_leads_where_a_quarter_of_the_step_is_exposed():
    report = report_on(evidence_of(Job(link_bytes_per_s=3e9)))

    assert report.summary.exposed_us / report.summary.step_us == pytest.approx(0.25, abs=0.03)
    assert report.changes[0].id == "compression"
    assert report.changes[0].action in report.verdict


def test_a_run_that_only_communicates_has_nothing_to_hide_it_behind():
    assert findings(gather_evidence(Script(2).jittered(3, [10_000] * 40).run())) == {}


def test_low_bandwidth_against_a_measured_link():
    found = findings(evidence_of(SLOW_LINK, link_tests=measured_at(10e9)))["low-bandwidth"]

    assert (found.severity, found.title) == ("warning", "`nccl:all_reduce` reaches 10% of the link's speed")
    assert "32 MiB reach a bus bandwidth of 999.4 MB/s, against 9.9 GB/s at that size" in found.detail


@pytest.mark.parametrize(
    "yardstick", [{"link_tests": measured_at(1.8e9)}, {"link_gbit": 16}, {}], ids=["measured", "nominal", "none"]
)
def test_a_little_over_half_of_the_yardstick_is_not_low(yardstick):
    assert "low-bandwidth" not in findings(evidence_of(SLOW_LINK, **yardstick))


@pytest.mark.parametrize(
    ("options", "doubt"),
    [
        ({"only": [0], "link_gbit": 100}, "Some ranks have no trace"),
        ({"link_tests": measured_at(10e9, 8)}, "on 8 ranks"),
    ],
)
def test_low_bandwidth_in_doubt_is_only_noted(options, doubt):
    found = findings(evidence_of(SLOW_LINK, **options))["low-bandwidth"]

    assert found.severity == "info"
    assert doubt in found.detail


@needs_shared
def test_healthy_gloo_runs_from_a_noisy_machine_have_no_finding():
    names = [name for name in shared_names("ddp") if name.startswith("small") or name.endswith("50_find_unused")]

    found = {name: findings(gather_evidence(run_of(DATA / "ddp" / name))) for name in names}

    assert [(name, finding.title) for name, own in found.items() for finding in own.values()] == []


def test_one_ranks_trace_says_that_all_may_be_waiting_and_advises_nothing_yet(tmp_path):
    shutil.copy(EXAMPLES / "straggler/rank0.pt.trace.json.gz", tmp_path)

    run = load_run(str(tmp_path), LoadOptions())

    (found,) = (one for one in run.report.findings if one.view == "communication")
    assert "all of the time may be waiting" in found.detail
    assert "one host" not in found.detail
    assert (found.fix.startswith("First profile every rank"), found.code) == (True, None)
    assert plan_of(run).recommendation is None or plan_of(run).recommendation.keep


@pytest.mark.parametrize(
    ("dtypes", "backend", "hook"),
    [
        (["float32"], "gloo", "fp16_compress_hook"),
        (["float32"], "nccl", "bf16_compress_hook"),
        (["bfloat16"], "nccl", None),
        (["float16"], "nccl", None),
        (["float32", "bfloat16"], "nccl", "bf16_compress_hook"),
        (["float32", "bfloat16"], "gloo", None),
        (["float32", "complex64"], "nccl", None),
    ],
)
def test_a_hook_is_offered_only_where_it_runs_and_sends_less(dtypes, backend, hook):
    assert compression_hook(dtypes, backend) == hook


def test_a_gain_is_the_same_share_in_the_fix_as_in_the_ranked_list():
    report = report_on(evidence_of(Job(link_bytes_per_s=1e9, steps=8, ranks={0: Rank(stall_us=40_000)})))

    found = next(one for one in report.findings if one.id == "exposed-communication")

    assert report.summary.mean_step_us > 1.1 * report.summary.step_us
    assert f"({found.change.gain_us / report.summary.mean_step_us:.0%})" in found.fix


def with_other_calls(row, time_us):
    """A job whose buckets are hidden, and whose every step has ``time_us`` of the row's calls that are not."""
    evidence = evidence_of(Job(link_bytes_per_s=100e9))
    ranks = tuple(replace(rank, communication=(*rank.communication, row)) for rank in report_on(evidence).ranks)
    return communication_findings(with_transfer(evidence, "other", time_us), ranks=ranks)


@pytest.mark.parametrize(
    ("blocking_calls", "call_bytes", "advised"),
    [(0, 64 << 20, set()), (30, 64 << 20, {"async_op"}), (0, 64, {"together"}), (30, 64, {"async_op", "together"})],
)
def test_other_calls_are_named_and_get_only_the_advice_that_the_job_does_not_follow_yet(
    blocking_calls, call_bytes, advised
):
    calls = {"calls": 30, "total_bytes": 30 * call_bytes, "total_latency_us": 1e6}
    role = RoleStats(role="other", label="", blocking_calls=blocking_calls, **calls)

    (found,) = with_other_calls(operation("nccl:all_gather", roles=(role,)), 30_000)

    assert "`nccl:all_gather` takes longest" in found.detail
    assert {word for word in ("async_op", "together", "DistributedDataParallel") if word in found.fix} == advised


def test_what_a_second_wrapper_sends_is_not_blamed_on_anything_else():
    nested = analysis_with(evidence_of(SLOW_LINK), buckets={"rebuilds": Rebuilds(nested=True, nesting=2)})

    assert [one.id for one in find_all(nested) if one.severity != "info"] == ["repeated-rebuild"]


def test_a_slow_rank_is_a_straggler_where_no_batch_split_can_be_offered():
    jobs = (Job(ranks={1: Rank(slowdown=1.5)}, world_size=size) for size in (2, 3))

    found = [{one.id for one in report_on(evidence_of(job, only=[0, 1])).findings} for job in jobs]

    assert [own & {"uneven-load", "straggler"} for own in found] == [{"uneven-load"}, {"straggler"}]
