"""Bad habits of jobs that split their model, or leave its gradients to DeepSpeed or Megatron-Core."""

import contextlib
import itertools
import re

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.support.cuda_job.split import SumOverGroup
from tests.support.habits import BATCH, WIDTH, argument, habit, mlp, stepping

# Tensor and pipeline parallelism.


def split_layers(group, data):
    inner = WIDTH // group.size()
    blocks = [nn.Sequential(nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)) for _ in range(2)]
    for block in blocks:
        block.register_forward_pre_hook(lambda _, given: SumOverGroup.apply(given[0], group, False))
        block.register_forward_hook(lambda _, __, out: SumOverGroup.apply(out, group, True))
    net = nn.Sequential(*blocks).cuda()
    step = stepping(DistributedDataParallel(net, process_group=data) if data.size() > 1 else net, 2 * BATCH)
    step.samples *= data.size()
    return step


@habit("exposed-communication", "Shrink the tensor-parallel", "sample_us", ranks=4, link_gbytes=40, slowdown=4)
def splits_its_layers_too_far(found):
    mesh = dist.init_device_mesh("cuda", (2, 2) if found else (1, 4))
    return split_layers(mesh.get_group(1), mesh.get_group(0))


def pipeline(widths, cut, micro_batches, rows):
    """Two stages of the layers between ``widths``. All forward passes come first, as in GPipe."""
    is_last = dist.get_rank() == 1
    layers = [nn.Linear(*sides, device="cuda") for sides in itertools.pairwise(widths)]
    stage = nn.Sequential(*(layers[cut:] if is_last else layers[:cut]))
    optimizer = torch.optim.SGD(stage.parameters())

    def step():
        passes = []
        for _ in range(micro_batches):
            given = torch.empty(*rows, widths[cut * is_last], device="cuda", requires_grad=is_last)
            if is_last:
                dist.recv(given.detach(), 0)
            passes.append((given, out := stage(given)))
            if not is_last:
                dist.send(out.detach(), 1)
        for given, out in passes:
            if is_last:
                out.sum().backward()
                dist.send(given.grad, 0)
            else:
                dist.recv(gradient := torch.empty_like(out), 1)
                out.backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    step.samples = micro_batches * rows[0]
    return step


def advised_count(found):
    return int(re.search(r"(\d+) micro-batches", found.fix)[1]) if found else 1


@habit("pipeline-bubble", "Cut the batch", link_gbytes=200, slowdown=4)
def has_one_micro_batch(found):
    count = advised_count(found)
    return pipeline([WIDTH] * 7, 3, count, (16 // count, 512))


@habit("pipeline-bubble", "of today's size", "sample_us", link_gbytes=200, slowdown=2)
def has_one_sample_in_a_step(found):
    return pipeline([WIDTH] * 7, 3, advised_count(found), (1, BATCH))


@habit("pipeline-bubble", "Moving layers out of stage 0", link_gbytes=200, slowdown=2)
def has_a_long_stage(found):
    return pipeline([WIDTH] * 9, 4 if found else 6, 2, (8, 512))


@habit("exposed-communication", "Cut the model where", link_gbytes=4)
def is_cut_where_it_is_wide(found):
    return pipeline([WIDTH, WIDTH, 4 * WIDTH, WIDTH // 8, 4 * WIDTH, WIDTH, WIDTH], 3 if found else 2, 8, (1, 2048))


# Libraries.


def under_deepspeed(passes=1, rows=4 * BATCH, **zero):
    import deepspeed

    settings = {"train_micro_batch_size_per_gpu": rows, "gradient_accumulation_steps": passes, "gradient_clipping": 0}
    net, batch = mlp(16), torch.ones(rows, WIDTH, device="cuda")
    optimizer = torch.optim.AdamW(net.parameters())
    engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=settings | {"zero_optimization": zero})

    def step():
        for _ in range(passes):
            engine.backward(engine(batch).sum())
            engine.step()

    return step


STAGES = [("1",), ("2",), ("3",)]


@habit("exposed-communication", "ZeRO stage 1", variants=STAGES[1:], library="deepspeed", link_gbytes=2)
def deepspeed_reduces_each_pass(found, stage):
    return under_deepspeed(4, BATCH, stage=1 if found else int(stage))


@habit("exposed-communication", "Lower `reduce_bucket_size`", variants=STAGES, library="deepspeed", link_gbytes=4)
def deepspeed_has_one_bucket(found, stage):
    advised = {"reduce_bucket_size": 2 * WIDTH**2, "overlap_comm": True} if found else {}
    return under_deepspeed(stage=int(stage), **advised)


@habit("exposed-communication", "`overlap_comm` is off", variants=STAGES[:2], library="deepspeed", link_gbytes=4)
def deepspeed_does_not_overlap(found, stage):
    return under_deepspeed(stage=int(stage), reduce_bucket_size=2 * WIDTH**2, overlap_comm=bool(found))


@habit("exposed-communication", "`overlap_grad_reduce=True`", library="megatron", link_gbytes=4)
def megatron_has_one_bucket(found):
    from megatron.core import distributed, parallel_state, transformer

    parallel_state.initialize_model_parallel()
    options = argument(found, "overlap_grad_reduce") | ({"bucket_size": 2 * WIDTH**2} if found else {})
    config = transformer.TransformerConfig(num_layers=1, num_attention_heads=1)
    model = distributed.DistributedDataParallel(config, distributed.DistributedDataParallelConfig(**options), mlp(16))
    optimizer, batch = torch.optim.SGD(model.parameters()), torch.ones(2 * BATCH, WIDTH, device="cuda")

    def step():
        model.zero_grad_buffer()
        for is_last in (False, True):
            with model.no_sync() if found and not is_last else contextlib.nullcontext():
                model(batch).sum().backward()
        model.finish_grad_sync()
        for weight in model.parameters():
            weight.grad = weight.main_grad
        optimizer.step()
        optimizer.zero_grad()

    return step
