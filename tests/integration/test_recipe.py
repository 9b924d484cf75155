"""The commands of the docs' recipe for a pull request, on a real job."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

JOB = """\
import torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, int(open("width").read())))
optimizer = torch.optim.SGD(model.parameters())
for _ in range(8):
    model(torch.ones(4, 64)).sum().backward()
    optimizer.step()
torch.distributed.destroy_process_group()
"""


@pytest.mark.thorough
def test_the_recipe_records_compares_posts_and_gates(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "review.md").read_text()
    on_main, on_pull_request = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)[:2]
    path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    variables = {"PATH": path, "SUMMARY": "summary.md", "GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
    (tmp_path / "train.py").write_text(JOB)

    def run(commands, width):
        (tmp_path / "width").write_text(str(width))
        return subprocess.run(
            ["sh", "-ec", commands], cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )

    base, wider = run(on_main, 64), run(on_pull_request, 96)

    assert (base.returncode, wider.returncode) == (0, 1), base.stderr + wider.stderr
    assert re.search(r"FAIL.*--max-sent-increase.*50", " ".join(wider.stdout.split())), wider.stdout
    assert "gloo" in (tmp_path / "summary.md").read_text()
