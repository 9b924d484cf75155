"""The demo scripts, and the example runs that they recorded."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from ddp_buckets_plugin import load
from tests.support.gloo import run_ranks

DEMO = Path(__file__).parents[3] / "demo"


def run_demo(script, *arguments):
    """The rank has joined its group already, so the script's own joining is the one thing left out."""
    os.environ.update(LOCAL_WORLD_SIZE=str(dist.get_world_size()), CUDA_VISIBLE_DEVICES="")
    dist.init_process_group = lambda backend, timeout: None
    sys.path.insert(0, str(DEMO))
    sys.argv[:] = [script, *map(str, arguments)]
    runpy.run_path(str(DEMO / script), run_name="__main__")


@pytest.mark.thorough
def test_vgg16_bn_sends_6_buckets_as_predicted_and_the_report_says_why_not_22(tmp_path):
    arguments = ("--logdir", tmp_path, "--steps", 1, "--batch-size", 2, "--image-size", 32)
    run_ranks(run_demo, 2, "train_vgg16.py", *arguments)
    (run,) = load(tmp_path).runs
    sizes = [16_388_000, 67_125_248, 411_058_176, 28_327_936, 28_337_152, 2_227_456]
    assert (
        [bucket.bytes for bucket in run.buckets.observed] == [bucket.bytes for bucket in run.buckets.predicted] == sizes
    )
    (row,) = [row for row in run.ranks[0].communication if row.name == "gloo:all_reduce"]
    assert (row.calls, round(row.total_bytes / row.calls)) == (6, 92_243_995)
    (finding,) = [finding for finding in run.findings if finding.id == "oversized-parameter"]
    assert all(words in finding.title + finding.detail for words in ("22", "`classifier.0.weight`", "392 MiB"))


@pytest.mark.parametrize(
    ("script", "arguments", "batch_sizes"),
    [
        ("train_rebuild.py", ["--rewrap"], [512, 512]),
        ("train_straggler.py", ["--delay-ms", 1], [256, 256]),
        ("train_slow_link.py", [], [256, 256]),
        ("train_uneven_split.py", ["--batch-sizes", 4, 2], [4, 2]),
    ],
)
def test_the_other_scripts_leave_a_recorded_run(tmp_path, script, arguments, batch_sizes):
    run_ranks(run_demo, 2, script, "--logdir", tmp_path, "--steps", 2, *arguments)
    (run,) = load(tmp_path).runs
    assert (run.strategy, run.buckets.cap.source) == ("ddp", "recorded")
    assert [rank.batch_size for rank in run.ranks] == batch_sizes


def test_the_extra_context_script_says_that_it_needs_gpus():
    with pytest.raises(AssertionError, match="needs two ranks with a GPU each"):
        run_ranks(run_demo, 1, "train_extra_context.py")
