"""The training job of benchmarks/planner.py: for each model it traces the default cap, then times every cap."""

import copy
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    ConvNextConfig,
    ConvNextForImageClassification,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
    ViTConfig,
    ViTForImageClassification,
)

from benchmarks.planner import CAPS
from benchmarks.timed_ranks import Step, run_on_ranks, time_rounds, trace, warm_up
from ddp_buckets_plugin.advice.plans.plan import make_recommended_plan
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.schema.plan import WhatIf

TRACED_STEPS = 6

Workload = tuple[nn.Module, dict[str, torch.Tensor]]


def resnet18() -> Workload:
    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    inputs = {"pixel_values": torch.randn(8, 3, 64, 64), "labels": torch.randint(2, (8,))}
    return ResNetForImageClassification(config), inputs


def small_gpt2() -> Workload:
    config = GPT2Config(n_layer=4, n_embd=384, n_head=6, vocab_size=4096, n_positions=64)
    tokens = torch.randint(4096, (3, 64))
    return GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens}


def vit_tiny() -> Workload:
    config = ViTConfig(hidden_size=192, num_attention_heads=3, intermediate_size=768, image_size=128)
    inputs = {"pixel_values": torch.randn(4, 3, 128, 128), "labels": torch.randint(2, (4,))}
    return ViTForImageClassification(config), inputs


def small_bert() -> Workload:
    config = BertConfig(
        vocab_size=4096, hidden_size=320, num_hidden_layers=5, num_attention_heads=5, intermediate_size=1280
    )
    return BertForSequenceClassification(config), {
        "input_ids": torch.randint(4096, (3, 48)),
        "labels": torch.ones(3).long(),
    }


def small_llama() -> Workload:
    config = LlamaConfig(
        vocab_size=2048, hidden_size=320, num_hidden_layers=5, num_attention_heads=5, intermediate_size=864
    )
    tokens = torch.randint(2048, (2, 64))
    return LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens}


def small_convnext() -> Workload:
    config = ConvNextConfig(hidden_sizes=[56, 112, 224, 448], depths=[2, 2, 5, 3])
    inputs = {"pixel_values": torch.randn(4, 3, 96, 96), "labels": torch.randint(2, (4,))}
    return ConvNextForImageClassification(config), inputs


#: The planner was developed on the first three, so only the others can judge it.
MODELS = {"tuned": (resnet18, small_gpt2, vit_tiny), "unseen": (small_bert, small_llama, small_convnext)}


def make_step(workload: Workload, cap: str) -> Step:
    model, inputs = workload
    wrapper = DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=None if cap == "default" else float(cap))
    optimizer = torch.optim.SGD(wrapper.parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        wrapper(**inputs).loss.backward()
        optimizer.step()

    return warm_up(step)


def recommended_cap(folder: Path) -> str:
    dist.barrier()
    analysed = load_run(str(folder), LoadOptions(use_cache=False, jobs=1))
    cap = make_recommended_plan(analysed.analysis, WhatIf()).what_if.bucket_cap_mb
    return "default" if cap is None else f"{cap:g}"


def measure(workload: Workload, folder: Path, rounds: int) -> None:
    steps = {cap: make_step(workload, cap) for cap in ("default", *CAPS)}
    trace(steps["default"], folder, TRACED_STEPS)
    recommended = recommended_cap(folder)
    if recommended not in steps:
        steps[recommended] = make_step(workload, recommended)
    times = time_rounds(steps, rounds)
    if dist.get_rank() == 0:
        (folder / "measured.json").write_text(json.dumps({"recommended": recommended, "step_ms": times}))


def job() -> None:
    for build in MODELS[sys.argv[3]]:
        measure(build(), Path(sys.argv[1], build.__name__), rounds=int(sys.argv[2]))


if __name__ == "__main__":
    run_on_ranks(job)
