"""The lines that move a job to another strategy, in a plain script or under its framework."""

from ddp_buckets_plugin.advice.plans.job_lines import Job, finding_by_name
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.whatif.shards import Units

#: Some optimizers read their defaults only as they are made, and some have defaults that are no argument.
_ZERO = """\
import inspect
from torch.distributed.optim import ZeroRedundancyOptimizer
accepted = inspect.signature(type(optimizer)).parameters
options = {name: value for name, value in optimizer.defaults.items() if name in accepted}
optimizer = ZeroRedundancyOptimizer(optimizer.param_groups, type(optimizer), **options)"""
#: To place an optimizer's state, Accelerate asks for all of it, which ZeRO refuses until it is consolidated.
_ZERO_UNDER = {
    None: f"""\
# After the optimizer is made. Call optimizer.consolidate_state_dict() on all ranks before saving it.
{_ZERO}""",
    "lightning": f"# In configure_optimizers, right after the optimizer is made.\n{_ZERO}",
    "accelerate": f"""\
# After the model is prepared. Leave the optimizer out of that call, and prepare any scheduler after this.
{_ZERO}
sharded, optimizer = optimizer, accelerator.prepare(optimizer, device_placement=[False])
accelerator.register_save_state_pre_hook(lambda *_: sharded.consolidate_state_dict())
if not accelerator.is_main_process:
    sharded.state_dict = dict  # Only rank 0 has the state to save.""",
    "transformers": f"""\
# Before trainer.train().
optimizer = trainer.create_optimizer()
{_ZERO}
trainer.optimizer = trainer.accelerator.prepare(optimizer, device_placement=[False])
from transformers import TrainerCallback
class Consolidate(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if control.should_save or control.should_evaluate:
            optimizer.consolidate_state_dict()
    on_epoch_end = on_step_end
trainer.add_callback(Consolidate())""",
}
_CLASS_NAMES = 'names = sorted(getattr(model, "_no_split_modules", None) or {type(unit).__name__ for unit in units})'
_WHOLE_LAYERS = """\
# Adapters may repeat within a layer. Take the whole layers, with their frozen weights.
listed = [m for outer in model.modules() if type(outer) is torch.nn.ModuleList for m in outer]
units = [m for m in listed if set(m.modules()) & set(units)] or units"""
_FSDP = """\
# From torch 2.6. In place of DistributedDataParallel, and before the optimizer is made.
{units}
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
{policy}
mesh = init_device_mesh("{device}", (torch.distributed.get_world_size(),))
for unit in [*reversed(units), model]:
    fully_shard(unit, mesh=mesh, mp_policy=policy)"""
_MIXED = "policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)  # {}"
_REMOVE, _KEEP = "Remove `torch.autocast`, which this replaces.", "Keep `torch.autocast`, in bfloat16."
_SCALARS = """\
# Before the model is sharded, and after loading any weights. FSDP refuses a parameter without dimensions.
for p in model.parameters():
    p.data = p.data.reshape(p.shape or (1,))"""
#: FSDP2 casts parameters but not buffers, and BatchNorm refuses that mix. Autocast also leaves its weights as they are.
BATCH_NORM_LINES = """\
# Before the model is sharded. BatchNorm needs its weights in the precision of its statistics.
import torch
def in_own_precision(norm, x):
    own = dict(norm._parameters)
    norm._parameters.update((name, p.to(norm.running_mean.dtype)) for name, p in own.items() if p is not None)
    try:
        return type(norm).forward(norm, x)
    finally:
        norm._parameters.update(own)
for norm in model.modules():
    if getattr(norm, "running_mean", None) is not None:
        norm.forward = in_own_precision.__get__(norm)"""
_FSDP_UNDER = {
    "lightning": """\
# For Trainer(strategy=strategy). This is FSDP1, which shards by class and cannot clip by norm.
{units}
from {package}.strategies import FSDPStrategy
strategy = FSDPStrategy(auto_wrap_policy={{type(unit) for unit in units}})""",
    "accelerate": """\
# Keep your other arguments, and pass the model and the optimizer to one call of accelerator.prepare.
{units}
{names}
from accelerate import Accelerator, FullyShardedDataParallelPlugin
policy = dict(auto_wrap_policy="transformer_based_wrap", transformer_cls_names_to_wrap=names)
plugin = FullyShardedDataParallelPlugin(fsdp_version=2, reshard_after_forward=True, **policy)
accelerator = Accelerator(fsdp_plugin=plugin)""",
    "transformers": """\
# From transformers 5. Before the Trainer is made from these TrainingArguments.
{units}
{names}
import dataclasses
config = dict(version=2, transformer_layer_cls_to_wrap=names)
training_args = dataclasses.replace(training_args, fsdp="full_shard auto_wrap", fsdp_config=config)""",
}


def moving_lines(job: Job, settings: WhatIf) -> list[str]:
    lines = []
    if job.current.strategy == "zero_redundancy":
        lines.append("# Make the optimizer directly, without ZeroRedundancyOptimizer.")
    if settings.strategy == "zero_redundancy":
        lines.append(_ZERO_UNDER[job.framework])
    elif settings.strategy == "fsdp2":
        # A framework may have mixed precision on without a sign of it. Lightning's FSDP1 sees to BatchNorm itself.
        if job.has_batch_norm and job.framework != "lightning" and (settings.autocast or job.framework):
            lines.append(BATCH_NORM_LINES)
        if job.has_scalar_parameter:
            lines.append(_SCALARS)
        mixed = _MIXED.format(_KEEP if job.keeps_autocast else _REMOVE)
        template = _FSDP_UNDER[job.framework] if job.framework else _FSDP
        lines.append(
            template.format(
                units="\n".join(_unit_lines(job.units)),
                names=_CLASS_NAMES,
                device="cpu" if job.on_cpu else "cuda",
                package=job.package,
                policy=mixed if settings.autocast and not job.on_cpu else "policy = MixedPrecisionPolicy()",
            )
        )
    return lines


def _unit_lines(units: Units) -> list[str]:
    if units.pattern:
        return ["import torch", finding_by_name(units.pattern, "units")]
    if units.block_elements:
        return [
            "import torch",
            "# The repeated blocks, found by the size of what they train. Their class would do as well.",
            f"size = {units.block_elements:_}",
            "units = [m for m in model.modules() if sum(p.numel() for p in m.parameters() if p.requires_grad) == size]",
            "units = [m for m in units if not any(m in outer.children() for outer in units)]",
            *([_WHOLE_LAYERS] if units.frozen_bytes[:-1].any() else []),
            "containers = torch.nn.ModuleList, torch.nn.ModuleDict  # Nothing calls these.",
            "units = [each for m in units for each in (m.children() if type(m) in containers else [m])]",
        ]
    return [
        "import torch",
        "layers = torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d",
        "# A module that reads its children's weights in place of calling them must be their unit.",
        "parents = [m for m in model.modules() if list(m.children())]",
        'readers = [m for m in parents if "weight" in type(m).forward.__code__.co_names]',
        "read = {child for m in readers for child in m.children()}",
        "units = [m for m in list(model.modules())[1:] if (type(m) in layers or m in readers) and m not in read][:-1]",
    ]
