"""The training jobs of benchmarks/scale.py: `memory|time FOLDER RANKS MODEL...` runs each model under each strategy."""

import ctypes
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from benchmarks.scale import STRATEGIES
from benchmarks.timed_ranks import RANKS, Step, run_on_ranks, time_rounds, trace, warm_up

MEASURED_STEPS = 5


class Workload(NamedTuple):
    model: nn.Module
    #: What its author would pass to ``fully_shard``, before the whole model.
    blocks: list[nn.Module]
    draw: Callable[[], torch.Tensor]
    optimizer: Any = torch.optim.AdamW
    options: dict[str, float] = {}


def _of_type(model: nn.Module, *names: str) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in names]


def perceptron(batch: int = 16) -> Workload:
    model = nn.Sequential(*(m for a, b in ((256, 768), (768, 768), (768, 256)) for m in (nn.Linear(a, b), nn.GELU())))
    return Workload(
        model.append(nn.Linear(256, 100)), _of_type(model, "Linear")[:-1], lambda: torch.randn(batch, 32, 256)
    )


def encoder(batch: int = 16) -> Workload:
    layers: list[nn.Module] = [nn.TransformerEncoderLayer(256, 4, 512, 0.0, batch_first=True) for _ in range(3)]
    return Workload(nn.Sequential(*layers, nn.Linear(256, 100)), layers, lambda: torch.randn(batch, 32, 256))


def convolutions(batch: int = 16) -> Workload:
    model = nn.Sequential(*(m for _ in range(3) for m in (nn.Conv1d(256, 256, 3, padding=1), nn.GELU())))
    return Workload(model.append(nn.Linear(32, 10)), _of_type(model, "Conv1d"), lambda: torch.randn(batch, 256, 32))


def gpt2() -> Workload:
    import transformers

    config = transformers.GPT2Config(n_layer=4, n_embd=256, n_head=4, vocab_size=5001, n_positions=64, use_cache=False)
    model = transformers.GPT2LMHeadModel(config)
    return Workload(model, _of_type(model, "GPT2Block"), lambda: torch.randint(5001, (2, 48)))


def llama() -> Workload:
    import transformers

    sizes: dict[str, Any] = {
        "hidden_size": 256,
        "intermediate_size": 688,
        "num_hidden_layers": 5,
        "num_attention_heads": 4,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2000, use_cache=False, **sizes))
    return Workload(model, _of_type(model, "LlamaDecoderLayer"), lambda: torch.randint(2000, (4, 64)))


def vit() -> Workload:
    import transformers

    sizes: dict[str, Any] = {
        "hidden_size": 192,
        "intermediate_size": 768,
        "num_hidden_layers": 6,
        "num_attention_heads": 3,
    }
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=64, **sizes))
    return Workload(model, _of_type(model, "ViTLayer"), lambda: torch.randn(4, 3, 64, 64))


def vgg() -> Workload:
    widths = ((3, 32), (32, 64), (64, 128), (128, 256))
    stages = (m for a, b in widths for m in (nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)))
    head = nn.Flatten(), nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 512), nn.ReLU(), nn.Linear(512, 10)
    model = nn.Sequential(*stages, *head)
    layers = _of_type(model, "Conv2d", "Linear")[:-1]
    return Workload(model, layers, lambda: torch.randn(16, 3, 32, 32), torch.optim.SGD, {"momentum": 0.9})


def autoencoder() -> Workload:
    widths = (784, 1250, 500, 30, 500, 1250, 784)
    model = nn.Sequential(*(m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.Sigmoid())))
    return Workload(model, _of_type(model, "Linear")[:-1], lambda: torch.randn(64, 784), torch.optim.RMSprop)


class _Pause(torch.autograd.Function):
    """Stands in for compute, so that ranks can outnumber cores. The backward pass takes twice as long."""

    @staticmethod
    def forward(context: Any, data: torch.Tensor, seconds: float) -> torch.Tensor:
        time.sleep(seconds)
        context.seconds = seconds
        return data.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        time.sleep(2 * context.seconds)
        return gradient, None


class _PausingBlock(nn.Module):
    def __init__(self, width: int, inner: int, seconds: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))
        self.seconds = seconds

    def forward(self, data: torch.Tensor) -> Any:
        return _Pause.apply(data + self.layers(data), self.seconds)


def pausing(count: int, width: int, inner: int, block_ms: float, optimizer: Any = torch.optim.AdamW) -> Workload:
    blocks: list[nn.Module] = [_PausingBlock(width, inner, block_ms / 1e3) for _ in range(count)]
    model = nn.Sequential(nn.Linear(64, width), *blocks, nn.Linear(width, 100))
    return Workload(model, blocks, lambda: torch.randn(4, 64), optimizer)


MODELS: dict[str, Callable[[], Workload]] = {
    **{build.__name__: build for build in (perceptron, encoder, convolutions, gpt2, llama, vit, vgg, autoencoder)},
    **{f"{build.__name__}-2": lambda build=build: build(2) for build in (perceptron, encoder, convolutions)},
    "even": lambda: pausing(4, 256, 1024, 15),
    "narrow": lambda: pausing(10, 128, 512, 6),
    "link-bound": lambda: pausing(3, 256, 1024, 8),
    "compute-bound": lambda: pausing(4, 192, 768, 20),
    "deep": lambda: pausing(8, 128, 640, 5, torch.optim.SGD),
}


def make_step(workload: Workload, strategy: str) -> Step:
    model = workload.model
    if strategy == "fsdp2":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*workload.blocks, model):
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model)
    options: dict[str, Any] = {"lr": 1e-4, **workload.options}
    if strategy == "zero_redundancy":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), workload.optimizer, **options)
    else:
        optimizer = workload.optimizer(model.parameters(), **options)

    def loss() -> Any:
        output = model(workload.draw())
        return getattr(output, "logits", output).square().mean()

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return warm_up(step)


def peak_bytes(name: str, strategy: str, folder: Path) -> int:
    """The fullest rank's peak in its median step. Now and then gloo's thread is late in freeing a message."""
    take_peak = ctypes.CDLL(None).take_peak
    take_peak.restype = ctypes.c_long
    gc.collect()
    take_peak()
    before = take_peak()
    step = make_step(MODELS[name](), strategy)
    gc.collect()
    take_peak()
    peaks = []
    for _ in range(MEASURED_STEPS):
        step()
        peaks.append(take_peak() - before)
    peak = torch.tensor(statistics.median_low(peaks))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if (dist.get_world_size(), strategy) == (RANKS, "ddp"):
        trace(step, folder / strategy, 2, memory=True)
    return int(peak)


def step_ms(name: str, folder: Path) -> dict[str, float]:
    steps = {strategy: make_step(MODELS[name](), strategy) for strategy in STRATEGIES}
    if dist.get_world_size() == RANKS:
        trace(steps["ddp"], folder / "ddp", MEASURED_STEPS)
    return {strategy: statistics.median(times) for strategy, times in time_rounds(steps, MEASURED_STEPS).items()}


def job() -> None:
    kind, output, ranks, *names = sys.argv[1:]
    for name in names:
        folder = Path(output, name)
        folder.mkdir(parents=True, exist_ok=True)
        found = step_ms(name, folder) if kind == "time" else {one: peak_bytes(name, one, folder) for one in STRATEGIES}
        if dist.get_rank() == 0:
            (folder / f"{ranks}-ranks.json").write_text(json.dumps(found))


if __name__ == "__main__":
    run_on_ranks(job, int(sys.argv[3]))
