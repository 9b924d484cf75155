"""scripts/test-gpu without a GPU: its real jobs on the CPU, and its other rows on the bundled, simulated GPUs."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ddp_buckets_plugin.cli.demo import EXAMPLES
from ddp_buckets_plugin.model.units import MIB

SCRIPT = Path(__file__).parents[3] / "scripts" / "test-gpu"


def table(*arguments):
    """Return the exit status, and by claim its result and what was seen."""
    done = subprocess.run([SCRIPT, *map(str, arguments)], capture_output=True, text=True)
    rows = re.findall(r"^(.+?)  +(held|FAILED|not checked)  +(.*)$", done.stdout, re.MULTILINE)
    assert rows, done.stderr
    return done.returncode, {claim: (result, seen) for claim, result, seen in rows}


def claims_with(result, rows):
    return {claim for claim, (own, _) in rows.items() if own == result}


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    out = tmp_path_factory.mktemp("test-gpu")
    return *table("--cpu", "--out", out), out


def test_on_the_cpu_every_claim_holds_or_says_that_it_needs_a_gpu(on_cpu):
    status, rows, out = on_cpu
    assert {row for row in rows.values() if row[0] != "held"} == {
        ("not checked", "needs a GPU"),
        ("not checked", "needs 2 GPUs"),
    }
    for way in ("torchrun", "mp.spawn"):
        assert rows[f"{way}: one recorded trace for each rank"] == ("held", "2 ranks on gloo")
        assert rows[f"{way}: buckets equal the reducer's"] == ("held", "2 buckets, to the byte and the name")
        assert rows[f"{way}: recording leaves the weights as they are"][0] == "held"
    assert status == 0
    assert all(claim in (out / "table.txt").read_text() for claim in rows)


def test_a_claim_fails_when_the_truth_differs(on_cpu, tmp_path):
    shutil.unpack_archive(on_cpu[2] / "runs.tar.gz", tmp_path)
    file = tmp_path / "spawn" / "truth0.json"
    truth = json.loads(file.read_text())
    truth["buckets"][0][1].reverse()
    truth["sizes"]["optimizer_bytes"] += 4
    file.write_text(json.dumps(truth | {"weights": "other", "pid": 1}))

    status, rows = table("--again", tmp_path, "--only", "mp.spawn")

    assert (status, len(claims_with("FAILED", rows)), claims_with("held", rows)) == (1, 4, set())


@pytest.mark.parametrize(
    ("word", "nvml_mib", "result"),
    [("NVML", 3614, "held"), ("NVML", 4189, "FAILED"), ("another GPU", 0, "held"), ("no alarm", 0, "FAILED")],
)
def test_rows_that_need_gpus_read_a_simulated_run_with_a_stray_context(tmp_path, word, nvml_mib, result):
    (tmp_path / "machine.json").write_text(json.dumps({"description": "Simulated", "gpus": 2}))
    for job in ("torchrun", "watched"):
        shutil.copytree(EXAMPLES / "extra-context-simulated", tmp_path / job / "logs")
        (tmp_path / job / "status").write_text("0")
        (tmp_path / job / "truth0.json").write_text(json.dumps({"nvml_bytes": nvml_mib * MIB}))

    ((got, seen),) = table("--again", tmp_path, "--only", word)[1].values()

    assert (got, "Error" in seen) == (result, False), seen
