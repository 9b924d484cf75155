"""The CUDA jobs that are not kept as fixtures, run on the paper GPU with a plain profiler."""

import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from ddp_buckets_plugin import load
from tests.support import paper_gpu
from tests.support.cuda_job.__main__ import main
from tests.support.ddp_jobs import profile_steps, tensor_bytes
from tests.support.gloo import run_ranks

pytestmark = paper_gpu.needs_paper_gpu
SMALL = "--layers 2 --width 128 --length 64 --vocabulary 500 --batch 4"
#: The number of ranks, the strategy and whether the replicas stay in sync.
CASES = {
    "scaler": (2, "ddp", "synced"),
    "recompute": (2, "ddp", "synced"),
    "ema": (2, "ddp", "synced"),
    "gan": (2, "ddp", "synced"),
    "zero": (2, "zero_redundancy", "synced"),
    "fsdp1": (2, "fsdp", "synced"),
    "hsdp": (4, "fsdp2", "synced"),
    "bypass_head": (2, "ddp", "diverging"),
    "unfrozen_late": (2, "ddp", "diverging"),
}


def run_job(words):
    """The rank has joined its group already."""
    dist.init_process_group = lambda *_, **__: None
    main(words)


def truths_of(case, folder, flags, ranks=2, **gpus):
    words = [case, str(folder), *f"{SMALL} {flags}".split()]
    run_ranks(run_job, ranks, words, gpus={"cards": ranks, **gpus}, backend="nccl")
    return [json.loads((folder / f"truth.{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("case", CASES)
def test_the_strategy_the_sync_and_the_peak_are_the_jobs_own(case, tmp_path):
    ranks, strategy, sync = CASES[case]
    truths = truths_of(case, tmp_path, "--profile --profiled-steps 2 --steps 14", ranks)
    (run,) = load(tmp_path).runs
    assert (run.strategy, run.sync.status, run.problems) == (strategy, sync, ())
    assert [rank.memory.peak_allocated_bytes for rank in run.ranks] == [each["peak_allocated_bytes"] for each in truths]


def test_kept_logits_are_growth_of_their_own_size(tmp_path):
    # NCCL's watchdog holds DDP's first buckets for a tenth of a second, which must be over before the window.
    truths_of("leak", tmp_path, "--profile --steps 16 --vocabulary 16384", slowdown=200)
    (run,) = load(tmp_path).runs
    assert [rank.memory.growth_bytes_per_step for rank in run.ranks] == [4 * 64 * 16384 * 2] * 2
    assert "memory-growth" in [finding.id for finding in run.findings]


@pytest.mark.parametrize("case", ["barrier_context", "thread_context"])
def test_a_call_without_a_device_leaves_rank_1_a_context_on_gpu_0(case, tmp_path):
    assert [truth["contexts"] for truth in truths_of(case, tmp_path, "--steps 1")] == [[0], [0, 1]]


def train_adapters(folder, frozen_dtype):
    torch.cuda.set_device(dist.get_rank())
    torch.set_default_device("cuda")
    blocks = [nn.Sequential(*(nn.Linear(a, b) for a, b in ((8192, 8192), (8192, 4), (4, 8192)))) for _ in range(2)]
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    for block in blocks:
        block[0].to(frozen_dtype).requires_grad_(False)
        fully_shard(block, mp_policy=policy)
    model = fully_shard(nn.Sequential(*blocks), mp_policy=policy)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad])

    def step():
        model(torch.ones(4, 8192)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    profile_steps(step, folder, active=2)
    return tensor_bytes(one.to_local() for one in model.parameters())


@pytest.mark.parametrize("frozen_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_frozen_shards_count_with_their_own_type_beside_wider_adapters(tmp_path, frozen_dtype):
    held_bytes = run_ranks(train_adapters, 2, tmp_path, frozen_dtype, gpus={}, backend="nccl")

    assert [rank.memory.parameter_bytes for rank in load(tmp_path).runs[0].ranks] == held_bytes
