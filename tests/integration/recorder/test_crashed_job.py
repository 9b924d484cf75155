"""What is found of a job in the middle of its forward pass, where memory usually runs out."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ddp_buckets_plugin.recorder.crashed_job import describe_job
from tests.support import paper_gpu
from tests.support.gloo import run_ranks

pytestmark = paper_gpu.needs_paper_gpu

WIDTH, ROWS = 64, 1000
#: An embedding and a layer without a bias, in float32.
WHOLE_BYTES = 4 * (ROWS * WIDTH + WIDTH * WIDTH)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.call = lambda layer, x: layer(x)

    def forward(self, tokens):
        return self.call(self.layer, self.embed(tokens))


def fsdp2(net, *shape):
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    fully_shard(net.layer, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return fully_shard(net, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))


def fsdp1(net, **options):
    policy, precision = ModuleWrapPolicy([nn.Linear]), MixedPrecision(torch.bfloat16)
    return FullyShardedDataParallel(net, auto_wrap_policy=policy, mixed_precision=precision, **options)


def checkpointed(net):
    net.call = lambda layer, x: checkpoint(layer, x, use_reentrant=False)
    return DistributedDataParallel(net)


#: How the model is wrapped; and the strategy, the shards of each parameter, whether it is split, and checkpointing.
WAYS = {
    "fsdp2": (lambda net: fsdp2(net, 2), ("fsdp2", 2, False, None)),
    "replicas only": (lambda net: fsdp2(net, 2, 1), ("fsdp2", 1, False, None)),
    "fsdp1": (fsdp1, ("fsdp", 2, False, None)),
    "original parameters": (lambda net: fsdp1(net, use_orig_params=True), ("fsdp", 2, False, None)),
    "checkpointed": (checkpointed, ("ddp", 1, False, True)),
    "a stage": (
        lambda net: DistributedDataParallel(net, process_group=dist.new_subgroups(1)[0]),
        ("ddp", 1, True, None),
    ),
}


def described(way):
    torch.cuda.set_device(dist.get_rank())
    net, jobs = Net().cuda(), []
    net.layer.register_forward_hook(lambda *_: jobs.append(describe_job(dist.get_rank())))
    model = WAYS[way][0](net)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.zeros(4, 8, dtype=torch.long, device="cuda")).sum().backward()
    optimizer.step()
    return jobs[0]


@pytest.mark.parametrize("way", WAYS)
def test_the_state_is_that_of_the_shards_and_not_of_their_gathered_copies(way):
    job, _ = run_ranks(described, 2, way, gpus={"cards": 2}, backend="nccl")

    strategy, shards, is_split, checkpointing = WAYS[way][1]
    assert (job.strategy, job.is_split, job.checkpointing) == (strategy, is_split, checkpointing)
    assert sum(one.tensor.size_bytes for one in job.parameters if one.trainable) == WHOLE_BYTES
    assert job.held_bytes == job.held_trained_bytes == WHOLE_BYTES // shards
