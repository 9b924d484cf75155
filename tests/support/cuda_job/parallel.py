"""How each case spreads its model and its optimizer over the ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.support.cuda_job.networks import Block


def ddp(args, net):
    return DistributedDataParallel(net, bucket_cap_mb=args.cap, gradient_as_bucket_view=args.views)


def unfrozen_late(args, net):
    net[0].blocks[-1].requires_grad_(False)
    return ddp(args, net).requires_grad_(True)


def fsdp1(_, net):
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    precision = MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    policy = ModuleWrapPolicy([Block])
    return FullyShardedDataParallel(net, auto_wrap_policy=policy, mixed_precision=precision, use_orig_params=True)


def fsdp2(args, net):
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    ranks = dist.get_world_size()
    axes = {"replicate": 2, "shard": ranks // 2} if args.case == "hsdp" else {"shard": ranks}
    options = {"mesh": dist.init_device_mesh("cuda", tuple(axes.values()), mesh_dim_names=tuple(axes))}
    if not args.float32:
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16)
    if args.case == "offload":
        options["offload_policy"] = CPUOffloadPolicy()
    for module in (*net[0].blocks, net):
        fully_shard(module, **options)
    return net


#: The other cases use plain DDP.
WRAPPERS = {
    "sync_bn": lambda args, net: ddp(args, nn.SyncBatchNorm.convert_sync_batchnorm(net)),
    "compiled": lambda args, net: torch.compile(ddp(args, net)),
    "graphs": lambda args, net: torch.compile(ddp(args, net), mode="reduce-overhead"),
    "fsdp1": fsdp1,
    "fsdp2": fsdp2,
    "offload": fsdp2,
    "hsdp": fsdp2,
    "step_in_backward": lambda _, net: net,
    "bypass_head": lambda args, net: nn.Sequential(ddp(args, net[0]), ddp(args, net[1]).module),
    "unfrozen_late": unfrozen_late,
}


def wrap(args, net):
    return WRAPPERS.get(args.case, ddp)(args, net)


def make_optimizer(case, model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if case == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(trained, torch.optim.AdamW, fused=True)
    return torch.optim.AdamW(trained, **{"scaler": {}, "tensor": {"foreach": False}}.get(case, {"fused": True}))


def step_from_hook(parameter):
    """Return the parameter's own optimizer, which steps as soon as the gradient is ready."""
    optimizer = torch.optim.AdamW([parameter], fused=True)

    def step(_):
        optimizer.step()
        optimizer.zero_grad()

    parameter.register_post_accumulate_grad_hook(step)
    return optimizer
