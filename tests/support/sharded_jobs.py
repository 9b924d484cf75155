"""Real gloo jobs that shard their state, and what the library's own objects say of their units and shards."""

import gzip
import re
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile, schedule
from torch.utils.checkpoint import checkpoint

#: No rank count divides it, so that every rule has to pad.
WIDTH = 37
#: The first rank and the last, whose shards are the ones that get padded.
PROFILED = (0, 3)


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, values):
        return values + self.down(self.up(self.norm(values)).tanh())


class Stack(nn.Module):
    def __init__(self, checkpointed=False, frozen=False, hidden=(70, 70, 131), words=101):
        super().__init__()
        self.table, self.checkpointed = nn.Embedding(words, WIDTH), checkpointed
        # Two blocks are alike, so that size alone does not tell the units apart.
        self.blocks = nn.Sequential(*map(Block, hidden))
        self.head = nn.Linear(WIDTH, 11)
        for module in (self.blocks[1], self.blocks[2].up) if frozen else ():
            module.requires_grad_(False)

    def forward(self, tokens):
        values = self.table(tokens)
        for block in self.blocks:
            values = checkpoint(block, values, use_reentrant=True) if self.checkpointed else block(values)
        return self.head(values)


def draw_tokens():
    return torch.randint(101, (4, 5))


@dataclass(frozen=True)
class ShardedJob:
    #: "fsdp2", "fsdp", "zero" or "by_hand".
    strategy: str
    #: Whether each block's first layer is a unit inside the block's.
    nested: bool = False
    mixed_precision: bool = False
    reshard: bool = True
    passes: int = 1
    #: The passes whose gradients are not sent, by their place in the step.
    quiet: tuple = ()
    #: More than one makes it HSDP.
    replicas: int = 1
    frozen: bool = False
    checkpointed: bool = False
    original_parameters: bool = False
    #: For ZeRO: one broadcast for each rank, and two groups of parameters.
    bucket_views: bool = False
    groups: bool = False
    #: The head is kept out of FSDP, or out of the hand-written loop.
    ignores_head: bool = False
    shapes: bool = True
    #: With more than 30 parameters, a fused optimizer's operator does not show their shapes.
    fused: bool = False
    #: The widths of the blocks, and the rows of the embedding.
    hidden: tuple = (70, 70, 131)
    words: int = 101
    #: Whether only the whole model is wrapped.
    one_unit: bool = False
    #: What the second half of the ranks does beside the first: "tensor" parallelism, or nothing that joins them.
    beside: str | None = None
    #: Whether FSDP2 splits a matrix by its columns, where the ranks divide them.
    by_columns: bool = False


def _wrapped(net, job):
    return [] if job.one_unit else [*(block.up for block in net.blocks if job.nested), *net.blocks]


def _mesh(job):
    shards = dist.get_world_size() // job.replicas
    if job.replicas == 1:
        return init_device_mesh("cpu", (shards,))
    return init_device_mesh("cpu", (job.replicas, shards), mesh_dim_names=("replicate", "shard"))


def _fsdp2(net, job):
    policy = fsdp.MixedPrecisionPolicy(*((torch.bfloat16, torch.float32) if job.mixed_precision else ()))
    options = {"mesh": _mesh(job), "mp_policy": policy}
    if job.by_columns:
        options["shard_placement_fn"] = lambda one: Shard(1) if one.dim() == 2 and one.shape[1] % 4 == 0 else None
    if job.beside:
        from torch.distributed.tensor import parallel

        both = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        options["mesh"] = both["dp"]
        for block in net.blocks if job.beside == "tensor" else ():
            parallel.parallelize_module(
                block, both["tp"], {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            )
    for module in _wrapped(net, job):
        fsdp.fully_shard(module, reshard_after_forward=job.reshard, **options)
    fsdp.fully_shard(net, ignored_params=set(net.head.parameters()) if job.ignores_head else None, **options)

    def truth():
        groups = [m._get_fsdp_state()._fsdp_param_group for m in net.modules() if isinstance(m, fsdp.FSDPModule)]
        units = [sum(one.nbytes for p in group.fsdp_params for one in p.all_gather_outputs) for group in groups]
        return units, sum(p._sharded_param_data.nbytes for group in groups for p in group.fsdp_params)

    return net, torch.optim.AdamW([p for p in net.parameters() if p.requires_grad], fused=job.fused or None), truth


def _fsdp1(net, job):
    kinds = fsdp.ShardingStrategy
    chosen = _wrapped(net, job)
    model = fsdp.FullyShardedDataParallel(
        net,
        device_id=torch.device("cpu"),
        auto_wrap_policy=fsdp.wrap.CustomPolicy(lambda module: module in chosen),
        sharding_strategy=kinds.HYBRID_SHARD
        if job.replicas > 1
        else kinds.FULL_SHARD
        if job.reshard
        else kinds.SHARD_GRAD_OP,
        device_mesh=_mesh(job) if job.replicas > 1 else None,
        mixed_precision=fsdp.MixedPrecision(torch.bfloat16) if job.mixed_precision else None,
        use_orig_params=job.original_parameters,
        ignored_states=[net.head] if job.ignores_head else None,
    )

    def truth():
        flat = [unit._flat_param for unit in fsdp.FullyShardedDataParallel.fsdp_modules(model)]
        return [one._full_param_padded.nbytes for one in flat], sum(one._local_shard.nbytes for one in flat)

    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad]), truth


def _zero(net, job):
    model, trained = DistributedDataParallel(net), [p for p in net.parameters() if p.requires_grad]
    groups = [{"params": trained[:7]}, {"params": trained[7:]}]
    optimizer = ZeroRedundancyOptimizer(
        groups if job.groups else trained, torch.optim.AdamW, parameters_as_bucket_view=job.bucket_views
    )

    def truth():
        shares = [[p for group in own for p in group["params"]] for own in optimizer._partition_parameters()]
        return [sum(p.nbytes for p in own) for own in shares], sum(p.nbytes for p in trained)

    return model, optimizer, truth


class StackingOptimizer(torch.optim.Optimizer):
    """Stacks the gradients of one shape, pads the stack to the rank count, and updates this rank's rows of it."""

    def __init__(self, parameters, forgotten):
        super().__init__(parameters, {})
        self.by_shape, self.forgotten = {}, forgotten
        for parameter in self.param_groups[0]["params"]:
            if all(parameter is not one for one in forgotten):
                self.by_shape.setdefault(parameter.shape, []).append(parameter)

    def _stacked(self, tensors):
        return torch.stack([*tensors, *[torch.zeros_like(tensors[0])] * (-len(tensors) % dist.get_world_size())])

    @torch.no_grad()
    def step(self):
        for parameter in self.forgotten:
            parameter.add_(parameter.grad, alpha=-0.01)
        for alike in self.by_shape.values():
            weights = self._stacked(alike)
            own = weights.chunk(dist.get_world_size())[dist.get_rank()].clone()
            dist.reduce_scatter_tensor(gradient := torch.empty_like(own), self._stacked([p.grad for p in alike]))
            dist.all_gather_into_tensor(weights, own.add_(gradient, alpha=-0.01))
            for parameter, row in zip(alike, weights, strict=False):
                parameter.copy_(row)


def _by_hand(net, job):
    optimizer = StackingOptimizer(net.parameters(), list(net.head.parameters()) if job.ignores_head else [])

    def truth():
        units = [optimizer._stacked(alike).nbytes for alike in optimizer.by_shape.values()]
        return units, sum(p.nbytes for p in net.parameters())

    return net, optimizer, truth


_BUILDERS = {"fsdp2": _fsdp2, "fsdp": _fsdp1, "zero": _zero, "by_hand": _by_hand}


def _local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _storage_bytes(tensors):
    storages = [_local(one).untyped_storage() for one in tensors if one is not None]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def state_bytes(optimizer):
    states = getattr(optimizer, "optim", optimizer).state.values()
    return sum(_local(one).nbytes for state in states for one in state.values() if torch.is_tensor(one) and one.dim())


def record_steps(step, folder, skip=2, active=1, **options):
    """Write a gzipped trace that names no path or host of this machine."""
    if dist.get_rank() not in PROFILED:
        for _ in range(skip + active):
            step()
        return
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, f"rank{dist.get_rank()}.pt.trace.json")
    with profile(
        schedule=schedule(wait=skip - 1, warmup=1, active=active, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(path)),
        **{"record_shapes": True} | options,
    ) as profiler:
        for _ in range(skip + active):
            step()
            profiler.step()
    text = re.sub(r'"(traceName|host_name)": "[^"]*"', r'"\1": "example"', path.read_text())
    path.unlink()
    path.with_suffix(".json.gz").write_bytes(gzip.compress(text.encode(), 6, mtime=0))


def _train(folder, job):
    torch.manual_seed(0)
    net = Stack(job.checkpointed, job.frozen, job.hidden, job.words)
    model, optimizer, truth = _BUILDERS[job.strategy](net, job)
    torch.manual_seed(1 + dist.get_rank())

    def step():
        optimizer.zero_grad()
        for place in range(job.passes):
            if job.strategy == "fsdp2":
                model.set_requires_gradient_sync(place not in job.quiet)
            with model.no_sync() if place in job.quiet and job.strategy != "fsdp2" else nullcontext():
                model(draw_tokens()).float().square().mean().backward()
        optimizer.step()

    # DDP rebuilds its buckets in the second step.
    record_steps(step, folder, 1 + (job.strategy == "zero"), record_shapes=job.shapes, profile_memory=True)
    units, parameter_bytes = truth()
    # With `use_orig_params` a flat parameter keeps its gradient even where the rank's slice of it is all frozen.
    flat = [unit._flat_param for unit in fsdp.FullyShardedDataParallel.fsdp_modules(model)]
    head_bytes = sum(p.nbytes for p in net.head.parameters()) if job.ignores_head else 0
    return {
        "units": units,
        "parameter_bytes": parameter_bytes + (head_bytes if job.strategy != "by_hand" else 0),
        "gradient_bytes": _storage_bytes(p.grad for p in (*model.parameters(), *flat)),
        "optimizer_bytes": state_bytes(optimizer),
        "head_bytes": head_bytes,
        "head": _local(net.head.weight).sum().item() if job.ignores_head else None,
    }


def train_all(folder, jobs):
    """Run on each rank."""
    return {name: _train(Path(folder, name), job) for name, job in jobs.items()}
