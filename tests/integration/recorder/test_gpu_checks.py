"""scripts/test-gpu on the paper GPU: every claim holds, and every one fails when its evidence is changed."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import paper_gpu

pytestmark = [paper_gpu.needs_paper_gpu, pytest.mark.timeout(1500)]
SCRIPT = Path(__file__).parents[3] / "scripts" / "test-gpu"
#: Each job is given the traces of another, in which what the claims look for differs.
OTHER_TRACES = {
    "torchrun": "watched",
    "watched": "torchrun",
    "item": "spawn",
    "graph": "item",
    "all-threads": "cpu",
    "probe": "cpu",
    "stuck": "cpu",
}


def table(*arguments, variables=None):
    """Return the exit status, and by claim its result and what was seen."""
    environment = os.environ | (variables or {})
    done = subprocess.run([SCRIPT, *map(str, arguments)], capture_output=True, text=True, env=environment)
    rows = re.findall(r"^(.+?)  +(held|FAILED|not checked)  +(.*)$", done.stdout, re.MULTILINE)
    assert rows, done.stderr
    return done.returncode, {claim: (result, seen) for claim, result, seen in rows}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    out = tmp_path_factory.mktemp("test-gpu")
    # Slow enough for the GPU to set the pace on a busy machine too.
    return *table("--out", out, "--minutes", 20, variables=paper_gpu.environment(out, slowdown=3)), out


def test_every_claim_holds(checked):
    status, rows, out = checked
    assert {claim: row for claim, row in rows.items() if row[0] != "held"} == {}
    assert status == 0
    assert all(claim in (out / "table.txt").read_text() for claim in rows)


def falsified(value):
    if isinstance(value, dict):
        return {key: falsified(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(falsified, value))
    if isinstance(value, bool):
        return not value
    return value and 2 * value


def falsify_the_truth(runs):
    for file in [*runs.glob("*/truth0.json"), runs / "watched" / "truth1.json"]:
        # The twins without the launcher keep theirs, to differ from.
        if not file.parent.name.endswith("-plain"):
            file.write_text(json.dumps(falsified(json.loads(file.read_text()))))
    for file in runs.glob("oom-*/output.log"):
        file.write_text(re.sub(r"(?<=Of the allocated memory )", "1", file.read_text()))
    # A request this small contradicts the snapshot, and makes the log tell of another cause.
    log = runs / "oom-in-step-0" / "output.log"
    log.write_text(re.sub(r"(?<=Tried to allocate )[\d.]+ .iB", "1.00 MiB", log.read_text()))


def swap_the_traces(runs):
    originals = shutil.copytree(runs, runs.with_name("originals"))
    for job, other in OTHER_TRACES.items():
        shutil.rmtree(runs / job / "logs")
        shutil.copytree(originals / other / "logs", runs / job / "logs")
    twin = runs / "torchrun-plain" / "truth0.json"
    twin.write_text(json.dumps(falsified(json.loads(twin.read_text()))))


def test_every_claim_fails_on_false_evidence(checked, tmp_path):
    _, rows, out = checked
    refuted = set()
    for change in (falsify_the_truth, swap_the_traces):
        shutil.unpack_archive(out / "runs.tar.gz", runs := tmp_path / change.__name__)
        change(runs)
        status, again = table("--again", runs)
        assert status == 1
        # A check that crashed has not judged anything.
        refuted |= {claim for claim, (result, seen) in again.items() if result == "FAILED" and "Error:" not in seen}
    assert refuted == rows.keys()


def test_without_a_gpu_it_points_to_the_paper_gpu():
    done = subprocess.run([SCRIPT], capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, "scripts/paper-gpu scripts/test-gpu" in done.stderr) == (2, True)
