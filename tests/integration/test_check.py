"""``ddp-buckets check`` on recorded two-rank gloo jobs, whose regressions are several times the limits."""

import shutil

import pytest

from tests.support.command_line import ddp_buckets
from tests.support.timed_runs import TIMED_RUNS

GATES = ("--max-throughput-drop", "50", "--max-memory-regression", "10")


@pytest.fixture
def logdir(tmp_path):
    folder = shutil.copytree(TIMED_RUNS / "gates", tmp_path / "runs")
    (folder / "base.json").write_text(ddp_buckets("report", folder / "base", "--json").stdout, encoding="utf-8")
    return folder


def test_a_rerun_passes_and_each_regression_fails_its_own_gate(logdir):
    def check(run, base):
        status, stdout, _ = ddp_buckets("check", logdir / run, "--base", logdir / base, *GATES)
        return status, [line.split()[1] for line in stdout.splitlines() if "`--max-" in line]

    for base in ("base", "base.json"):
        assert check("rerun", base) == (0, ["PASS", "PASS"])
        assert check("slow-input", base) == (1, ["FAIL", "PASS"])
        assert check("large-batch", base) == (1, ["PASS", "FAIL"])
    assert ddp_buckets("check", logdir / "slow-input", "--fail-on", "straggler").status == 1
