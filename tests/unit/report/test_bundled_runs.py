"""The runs that `ddp-buckets demo` opens show what the docs say of them, and nothing else."""

from importlib.resources import files

import pytest

from ddp_buckets_plugin import load

#: The findings that are not about every default job, and whether something was injected or made up.
EXPECTED = {
    "vgg16": ({"oversized-parameter"}, False),
    "vgg16-cap25-views": ({"oversized-parameter"}, False),
    "rebuild": ({"buckets-rebuilt"}, False),
    "rewrapped": ({"repeated-rebuild"}, False),
    "slow-link": ({"exposed-communication"}, True),
    "link-probe": (set(), True),
    "straggler": ({"straggler"}, True),
    "uneven-split": ({"uneven-load", "straggler"}, True),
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


def test_the_link_of_1_gbit_reads_in_full_for_send_and_recv_and_half_for_all_reduce(runs):
    rates = {series.name: series.fit.algbw_bytes_per_s for series in runs["link-probe"].communication.bandwidth}

    assert rates["gloo:send/recv"] == pytest.approx(125e6, rel=0.1)
    assert rates["gloo:all_reduce"] == pytest.approx(62.5e6, rel=0.1)
    assert runs["slow-link"].communication.bandwidth[0].yardstick_pct == pytest.approx(100, abs=10)
