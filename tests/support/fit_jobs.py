"""Jobs for the paper GPU whose every setting can be changed, so that a plan can be held to a rerun."""

import contextlib
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ddp_buckets_plugin.advice.plans.moving import BATCH_NORM_LINES
from tests.support import paper_gpu
from tests.support.cuda_job.networks import Block
from tests.support.gloo import run_ranks

IMAGE_SIDE = 224
#: A sweep is much quicker if its ranks are forked with these.
IMPORTED = [
    "torchvision",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("auto", "llama", "gpt_neox", "gpt2")),
    __name__,
]
#: DDP rebuilds its buckets in the second step, and the allocator settles soon after.
SETTLED_STEP = 3
#: After this long, NCCL's watchdog has let go of DDP's first bucket, which the next collective frees.
WATCHDOG_S = 0.25
#: torch's rule for a step with DDP that is to be captured.
STEPS_BEFORE_CAPTURE = 11
LAUNCHED_STEPS = 22


class Job(NamedTuple):
    net: str = "gpt"
    width: int = 512
    layers: int = 4
    vocabulary: int = 8000
    length: int = 384
    batch: int = 6
    passes: int = 1
    autocast: bool = True
    checkpointing: bool = False
    reentrant: bool = False
    lora: bool = False
    half_weights: bool = False
    strategy: str = "ddp"
    views: bool = False
    fused: bool = True
    expandable: bool = False
    mib: int = 16384
    ranks: int = 2
    #: What is captured into CUDA graphs: "compiled" by ``reduce-overhead``, the "layers", or the whole "step".
    graphs: str = ""
    #: Whether a variable holds the logits until the next pass has made its own.
    keeps_output: bool = False
    #: Whether the loss scores each sample against those of all ranks, as CLIP's does.
    is_contrastive: bool = False
    #: With this, the samples of most steps are up to half of ``length``, and those of one step have all of it.
    long_step: int | None = None
    #: Whether each linear layer computes its weight anew in every pass.
    squashes_weights: bool = False


class Gpt(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.embed = nn.Embedding(job.vocabulary, job.width)
        self.blocks = nn.Sequential(*(Block(job.width) for _ in range(job.layers)))
        self.norm, self.head = nn.LayerNorm(job.width), nn.Linear(job.width, job.vocabulary, bias=False)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def _gpt(job):
    net = Gpt(job)
    return net, list(net.blocks)


def _mlp(job):
    blocks = [
        nn.Sequential(nn.Linear(job.width, 4 * job.width), nn.GELU(), nn.Dropout(), nn.Linear(4 * job.width, job.width))
        for _ in range(job.layers)
    ]
    return nn.Sequential(nn.Embedding(job.vocabulary, job.width), *blocks, nn.Linear(job.width, 100)), blocks


def _encoder(job):
    blocks = [
        nn.TransformerEncoderLayer(job.width, job.width // 64, 4 * job.width, batch_first=True)
        for _ in range(job.layers)
    ]
    return nn.Sequential(nn.Embedding(job.vocabulary, job.width), *blocks, nn.Linear(job.width, job.vocabulary)), blocks


def _hugging_face(kind, task, job, **more):
    import transformers
    from transformers import masking_utils

    # It looks at the positions' values, which the paper GPU leaves to chance. Real ones show no packed sequences.
    masking_utils.find_packed_sequence_indices = lambda _: None
    sizes = {"hidden_size": job.width, "num_hidden_layers": job.layers, "num_attention_heads": job.width // 64}
    sizes |= {"vocab_size": job.vocabulary, "intermediate_size": 3 * job.width, "max_position_embeddings": 4096}
    config = transformers.AutoConfig.for_model(kind, **sizes, use_cache=False)
    net = getattr(transformers, f"AutoModelFor{task}").from_config(config, **more)
    return net, [module for module in net.modules() if isinstance(module, transformers.GradientCheckpointingLayer)]


def _torchvision(name, block, job):
    import torchvision

    net = torchvision.models.get_model(name, num_classes=job.vocabulary)
    return net, [module for module in net.modules() if type(module).__name__ == block]


TEXT_NETS = {
    "gpt": _gpt,
    "mlp": _mlp,
    "encoder": _encoder,
    "llama": functools.partial(_hugging_face, "llama", "CausalLM"),
    "bert": functools.partial(_hugging_face, "bert", "MaskedLM", attn_implementation="eager"),
    "neox": functools.partial(_hugging_face, "gpt_neox", "CausalLM"),
    "gpt2": functools.partial(_hugging_face, "gpt2", "CausalLM"),
}
IMAGE_NETS = {
    name: functools.partial(_torchvision, name, block)
    for name, block in {
        "resnet18": "BasicBlock",
        "resnet50": "Bottleneck",
        "vit_b_32": "EncoderBlock",
        "convnext_tiny": "CNBlock",
        "resnext50_32x4d": "Bottleneck",
        "mobilenet_v2": "InvertedResidual",
        "vgg11": "",
    }.items()
}


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, 16, bias=False), nn.Linear(16, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def _autocast(job):
    is_on = job.autocast and job.strategy != "fsdp2"
    return torch.autocast("cuda", torch.bfloat16, enabled=is_on, cache_enabled=job.graphs != "layers")


def _build(job):
    with torch.device("cuda"):
        torch.set_default_dtype(torch.bfloat16 if job.half_weights else torch.float32)
        net, blocks = (TEXT_NETS | IMAGE_NETS)[job.net](job)
        if job.lora:
            net.requires_grad_(False)
            for block in blocks:
                name, first = next(pair for pair in block.named_modules() if isinstance(pair[1], nn.Linear))
                block.set_submodule(name, Adapted(first))
        for layer in [one for one in net.modules() if job.squashes_weights and isinstance(one, nn.Linear)]:
            nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
        torch.set_default_dtype(torch.float32)
    for block in blocks if job.checkpointing else ():
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=job.reentrant)
    if job.graphs == "layers":
        inputs = [(torch.empty(job.batch, job.length, job.width, device="cuda", requires_grad=True),) for _ in blocks]
        with _autocast(job):
            torch.cuda.make_graphed_callables(tuple(blocks), tuple(inputs))
    if job.strategy != "fsdp2":
        model = DistributedDataParallel(net, gradient_as_bucket_view=job.views)
        return torch.compile(model, mode="reduce-overhead") if job.graphs == "compiled" else model
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    exec(BATCH_NORM_LINES, {"model": net})
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16) if job.autocast else MixedPrecisionPolicy()
    for module in (*blocks, net):
        fully_shard(module, mp_policy=policy)
    return net


def _optimizer(job, model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if job.strategy != "zero_redundancy":
        return torch.optim.AdamW(trained, fused=job.fused or None, capturable=job.graphs == "step")
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(trained, torch.optim.AdamW, fused=job.fused or None)


def _loss(job, model):
    if job.net in IMAGE_NETS:
        images = torch.empty(job.batch, 3, IMAGE_SIDE, IMAGE_SIDE, device="cuda")
        return functional.cross_entropy(model(images), torch.zeros(job.batch, dtype=torch.long, device="cuda"))
    tokens = torch.zeros(job.batch, job.length, dtype=torch.long, device="cuda")
    if job.is_contrastive:
        features = functional.normalize(model(tokens).mean(dim=1))
        gathered = [torch.empty_like(features) for _ in range(job.ranks)]
        dist.all_gather(gathered, features.detach())
        return functional.cross_entropy(10 * features @ torch.cat(gathered).T, tokens[:, 0])
    if job.net in ("gpt", "mlp", "encoder"):
        return functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    output = model(input_ids=tokens, labels=tokens)
    if job.keeps_output:
        model.kept = output.logits
    return output.loss


def _step(job, model, optimizer):
    for number in range(job.passes):
        keeps_gradients = number < job.passes - 1 and job.strategy != "fsdp2"
        with model.no_sync() if keeps_gradients else contextlib.nullcontext():
            with _autocast(job):
                loss = _loss(job, model)
            loss.backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=not (job.views and job.passes > 1))


def _varied_step(job, model, optimizer, numbers):
    number = next(numbers)
    length = job.length if number == job.long_step else job.length // 2 - 8 * (number % 5)
    _step(job._replace(length=length), model, optimizer)


def _timed_event():
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _captured(step):
    for _ in range(STEPS_BEFORE_CAPTURE):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def _train(job, steps, folder, recorded):
    torch.cuda.set_device(dist.get_rank())
    if job.expandable:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    if job.graphs == "step":
        torch.cuda.set_stream(torch.cuda.Stream())
    model = _build(job)
    optimizer = _optimizer(job, model)
    step = functools.partial(_step, job, model, optimizer)
    if job.long_step is not None:
        step = functools.partial(_varied_step, job, model, optimizer, itertools.count())
    if recorded:
        from ddp_buckets_plugin.recorder import record

        record(model, optimizer)
    if job.graphs == "step":
        step = _captured(step)
    for number in range(SETTLED_STEP):
        if number == SETTLED_STEP - 1 and job.strategy != "fsdp2":
            torch.cuda.synchronize()
            time.sleep(WATCHDOG_S)
        step()
    torch.cuda.synchronize()
    reserved_bytes, ends = torch.cuda.max_memory_reserved(), [_timed_event()]
    torch.cuda.reset_peak_memory_stats()
    profiler = folder and torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=steps - 1, repeat=1),
        record_shapes=True,
        profile_memory=True,
        on_trace_ready=torch.profiler.tensorboard_trace_handler(folder, f"rank{dist.get_rank()}"),
    )
    with profiler or contextlib.nullcontext():
        for _ in range(steps):
            step()
            ends.append(_timed_event())
            if profiler:
                profiler.step()
    torch.cuda.synchronize()
    return {
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "reserved_bytes": max(reserved_bytes, torch.cuda.max_memory_reserved()),
        "step_ms": statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(ends)),
    }


def run(job, steps=2, folder=None, recorded=False, slowdown=0.01, **link):
    """Return torch's own figures for the fullest rank, or None if a rank ran out of memory."""
    gpus = {"cards": job.ranks, "mib": job.mib, "slowdown": slowdown, **link}
    try:
        ranks = run_ranks(_train, job.ranks, job, steps, folder and str(folder), recorded, gpus=gpus, backend="nccl")
    except AssertionError as error:
        if "out of memory" in str(error) or "Failed to CUDA calloc" in str(error):
            return None
        raise
    return max(ranks, key=lambda figures: figures["peak_bytes"])


def launch(job, folder, slowdown=0.01):
    """Train under the launcher until its steady window is written. Return False if a rank ran out of memory."""
    ranks = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={job.ranks}"]
    launcher = ["-m", "ddp_buckets_plugin", "run", "--logdir", folder, "--steps", "3", "--"]
    command = [sys.executable, *launcher, sys.executable, *ranks, "-m", __name__, json.dumps(job)]
    with tempfile.TemporaryDirectory() as host:
        gpus = paper_gpu.environment(host, cards=job.ranks, mib=job.mib, slowdown=slowdown)
        done = subprocess.run(command, env=os.environ | gpus, check=False, capture_output=True, text=True)
    assert done.returncode == 0 or "out of memory" in done.stderr, done.stderr
    return done.returncode == 0


if __name__ == "__main__":
    dist.init_process_group("nccl")
    _train(Job(*json.loads(sys.argv[1])), LAUNCHED_STEPS, None, recorded=False)
    dist.destroy_process_group()
