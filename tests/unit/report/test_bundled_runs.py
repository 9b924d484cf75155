"""The runs that `ddp-buckets demo` opens show what the docs say of them, and nothing else."""

from importlib.resources import files

import pytest

from ddp_buckets_plugin import load
from ddp_buckets_plugin.model.units import format_time
from ddp_buckets_plugin.render.run_document import report_documents
from ddp_buckets_plugin.review.comparison import compare_runs
from ddp_buckets_plugin.schema.report import Report

#: The findings that are not about every default job, and whether something was injected or made up.
EXPECTED = {
    "vgg16": ({"oversized-parameter"}, False),
    "vgg16-cap25-views": ({"oversized-parameter"}, False),
    "rebuild": ({"buckets-rebuilt"}, False),
    "rewrapped": ({"repeated-rebuild"}, False),
    "slow-link": ({"exposed-communication"}, True),
    "link-probe": (set(), True),
    "straggler": ({"straggler"}, True),
    "uneven-split": ({"uneven-load"}, True),
    "unsynced": ({"unsynced-gradients"}, False),
    "fsdp2": (set(), False),
    "drift": ({"unsynced-gradients"}, False),
    "hang": ({"hang"}, True),
    "extra-context-simulated": ({"extra-context", "oversized-parameter"}, True),
}


@pytest.fixture(scope="module")
def runs():
    return {run.name: run for run in load(str(files("ddp_buckets_plugin") / "examples"), cache=False).runs}


def test_each_run_is_whole_and_has_its_own_findings(runs):
    found = {
        name: ({finding.id for finding in run.findings} - {"duplicate-gradients"}, run.simulated is not None)
        for name, run in runs.items()
    }

    assert found == EXPECTED
    assert [problem for run in runs.values() for problem in run.problems] == []


def test_parameters_that_were_unfrozen_late_are_named_and_their_gradients_counted(runs):
    run, head_bytes = runs["unsynced"], 4 * (1024 * 768 + 768 + 768 * 10 + 10)

    assert (run.sync.unsynced_bytes, run.sync.proven) == (head_bytes, True)
    assert {parameter.name.partition(".")[0] for parameter in run.sync.parameters} == {"head"}
    assert run.ranks[0].memory.gradient_bytes == run.buckets.total_bytes + head_bytes


def test_the_link_of_1_gbit_reads_in_full_for_send_and_recv_and_half_for_all_reduce(runs):
    rates = {series.name: series.fit.algbw_bytes_per_s for series in runs["link-probe"].communication.bandwidth}

    assert rates["gloo:send/recv"] == pytest.approx(125e6, rel=0.1)
    assert rates["gloo:all_reduce"] == pytest.approx(62.5e6, rel=0.1)
    assert runs["slow-link"].communication.bandwidth[0].yardstick_pct == pytest.approx(100, abs=10)


def test_the_exposed_time_is_the_mean_of_the_ranks_in_the_list_and_in_a_comparison(runs):
    run = runs["uneven-split"]
    listed = next(report_documents(Report(runs=(run, run)))).sections[0].blocks[0]
    compared = next(metric for metric in compare_runs(run, run).metrics if metric.id == "exposed")

    mean_us = sum(rank.typical_step.time_of("transfer", "waiting") for rank in run.ranks) / 2
    assert (run.summary.exposed_us, compared.run) == pytest.approx((mean_us, mean_us))
    assert format_time(mean_us) in listed.rows[0]


def test_a_slow_link_is_called_the_limit_and_its_waits_agree(runs):
    run = runs["slow-link"]

    assert "The link is the limit" in run.findings[0].detail
    for rank in run.ranks:
        assert sum(times.wait_us for times in rank.bucket_times) == pytest.approx(rank.typical_step.wait_us, abs=1)


def test_the_late_rank_comes_before_the_cap(runs):
    run = runs["straggler"]
    first = run.changes[0]

    assert (first.id, first.gain_us / run.summary.step_us) == ("straggler", pytest.approx(0.78, abs=0.05))


def test_each_wrap_in_the_loop_is_counted_with_its_rebuild(runs):
    rebuilds = runs["rewrapped"].buckets.rebuilds

    assert (rebuilds.wrappers_built, rebuilds.count) == (4, 4)
    assert "rebuilt 4 times" in runs["rewrapped"].findings[0].detail
