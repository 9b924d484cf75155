"""Each piece of code that a framework gets in place of a plain script's, pasted into a job under that framework."""

import threading

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ddp_buckets_plugin.advice.findings.stalls import _GATHER_AND_SAVE
from tests.support.framework_habits import PACKAGES, try_the_lines
from tests.support.gloo import run_ranks


@pytest.mark.parametrize("framework", PACKAGES)
def test_the_lines_run_and_end_the_habit(framework, tmp_path):
    topics, _ = run_ranks(try_the_lines, 2, framework, tmp_path)

    assert "saving" in topics


def save_shards(path):
    torch.manual_seed(0)
    model, others = torch.nn.Linear(4, 4), set(threading.enumerate())
    whole = model.weight.detach().clone()
    exec(_GATHER_AND_SAVE, {"model": fully_shard(model, mesh=init_device_mesh("cpu", (2,))), "path": path})
    for writer in set(threading.enumerate()) - others:
        writer.join()
    dist.barrier()
    return torch.equal(torch.load(path)["weight"], whole)


def test_a_script_that_shards_its_model_saves_the_whole_of_it(tmp_path):
    assert run_ranks(save_shards, 2, tmp_path / "weights.pt") == [True, True]
