"""The words for a job's settings, and the lines that apply them in a plain script or under its framework."""

from msgspec import Struct

from ddp_buckets_plugin.advice.frameworks import trainer_lines
from ddp_buckets_plugin.model.units import sentence_case
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.whatif.memory.layers import FoundLayers
from ddp_buckets_plugin.whatif.shards import Units

STRATEGY_LABELS = {"ddp": "DDP", "zero_redundancy": "ZeroRedundancyOptimizer", "fsdp2": "FSDP2"}
#: DenseNet appends to the list that it gave a layer, so lists are copied.
_CHECKPOINTING = """\
{finding}
from functools import partial
from torch.utils.checkpoint import checkpoint
def recomputed(forward, *args, **kwargs):
    args = [list(arg) if type(arg) is list else arg for arg in args]
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)
for layer in layers:
    layer.forward = partial(recomputed, layer.forward)
for m in model.modules():
    if hasattr(getattr(m, "config", None), "use_cache"):
        m.config.use_cache = False  # A second forward pass would add to the cache again."""
_LAYERS_BY_NAME = """\
import re
named = [m for name, m in model.named_modules() if re.fullmatch({pattern}, name)]
{variable} = [m for m in named if any(list(child.parameters()) for child in m.children())]
assert {variable}, "`model` must be the module that DDP wrapped.\""""
#: It takes the largest class of repeated modules, and then each class outside those, as a decoder's layers are beside
#: an encoder's.
_LAYERS_BY_CLASS = """\
# Before the model is wrapped. This finds the repeated layers by their class.
from torch.nn import ModuleDict, ModuleList, Sequential
inner = [m for m in list(model.modules())[1:] if list(m.children()) and type(m) not in (ModuleList, ModuleDict)]
groups = [[m for m in inner if type(m) is kind] for kind in dict.fromkeys(map(type, inner))]
groups = [g for g in groups if len(g) > 1]
assert groups, "No module repeats. Put each of the repeated layers into a module of its own."
def merit(g):
    size = sum(p.numel() for m in g for p in m.parameters())
    return {is_layer}, size, len(g)
layers, taken = [], set()
for group in sorted(groups, key=merit, reverse=True):
    parts = {{part for layer in group for part in layer.modules()}}
    if not taken or (taken.isdisjoint(parts) and type(group[0]) is not Sequential):
        taken |= parts
        layers += group"""
#: A plain Sequential is usually a container, unless there are as many as the trace showed layers. The trace may show
#: too few, so another class needs only at least that many.
_IS_LAYER = "type(g[0]) is not Sequential"
_IS_COUNTED_LAYER = _IS_LAYER + " or len(g) == {0}, len(g) >= {0}"
#: The variable counts only if it is set before the allocator starts, and the call at any time.
_EXPANDABLE = """\
# As early as you can. Or start the job with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:{0}.
import torch
torch.cuda.memory._set_allocator_settings("expandable_segments:{0}")"""
#: By framework: how to set the passes of a step, and how to turn autocast on and off.
_PLACES = {
    None: (
        "# Step the optimizer after so many batches, and divide each loss by that.{no_sync}\npasses = {count}",
        '# Run the forward pass and the loss under `with torch.autocast("cuda", torch.bfloat16):`.',
        "# Remove `torch.autocast` from around the forward pass, and any GradScaler.",
    ),
    "accelerate": (
        "# Run each pass under `accelerator.accumulate(model)`.\naccelerator.gradient_accumulation_steps = {count}",
        '# Pass mixed_precision="bf16" to the Accelerator.',
        '# Pass mixed_precision="no" to the Accelerator.',
    ),
    "lightning": (
        "passes = {count}  # For Trainer(accumulate_grad_batches=passes).",
        '# Pass precision="bf16-mixed" to the Trainer.',
        '# Pass precision="32-true" to the Trainer.',
    ),
}


class Job(Struct, frozen=True, kw_only=True):
    """What lines to paste depend on."""

    #: One of ``FRAMEWORKS``.
    package: str | None
    current: WhatIf
    units: Units
    on_cpu: bool = False
    has_batch_norm: bool = False
    has_scalar_parameter: bool = False
    #: Whether it may need autocast beside FSDP2's mixed precision.
    keeps_autocast: bool = False
    #: What checkpointing would take, where a trace shows that.
    layers: FoundLayers | None = None

    @property
    def framework(self) -> str | None:
        return "lightning" if self.package and "lightning" in self.package else self.package

    def turns(self, settings: WhatIf, switch: str) -> bool:
        """Whether the settings turn this switch on or off."""
        return bool(getattr(settings, switch)) != bool(getattr(self.current, switch))


def name_settings(job: Job, settings: WhatIf, strategy: str | None) -> str:
    """Name the settings that tell one row of a table from another. ``strategy`` is its label."""
    current, is_sharded = job.current, settings.strategy == "fsdp2"
    passes = f" × {settings.accumulation:,} passes" if (settings.accumulation or 1) > 1 else ""
    words = (
        strategy and (f"{strategy} with mixed precision" if is_sharded and settings.autocast else strategy),
        settings.batch_size and f"batch {settings.batch_size:,}{passes}",
        settings.length != current.length and f"length {settings.length:,}",
        "checkpointing" if settings.checkpointing else current.checkpointing and "no checkpointing",
        not is_sharded and job.turns(settings, "autocast") and f"{'' if settings.autocast else 'no '}autocast",
        not is_sharded and settings.bucket_views and not current.bucket_views and "bucket views",
        settings.expandable_segments and not current.expandable_segments and "expandable segments",
    )
    return sentence_case(", ".join(word for word in words if isinstance(word, str)))


def job_lines(job: Job, settings: WhatIf, wrapping: list[str]) -> list[str]:
    """``wrapping`` are the lines for the strategy and for DDP's own arguments."""
    lines = []
    if job.turns(settings, "expandable_segments"):
        lines.append(_EXPANDABLE.format(bool(settings.expandable_segments)))
    if settings.length != job.current.length:
        lines.append(f"length = {settings.length}  # Cut or pack the sequences to this.")
    if job.framework == "transformers":
        return [*lines, *_under_trainer(job, settings), *wrapping]
    # The passes come last, since the lines for wrapping may make a new Accelerator.
    return [*lines, *_in_script(job, settings), *wrapping, *_passes(job, settings)]


def _sets_autocast(job: Job, settings: WhatIf) -> bool:
    """A plain script asks FSDP2 itself for mixed precision."""
    is_replaced = settings.strategy == "fsdp2" and job.framework is None and not job.keeps_autocast
    return job.turns(settings, "autocast") and not is_replaced


def _under_trainer(job: Job, settings: WhatIf) -> list[str]:
    sizes = {"per_device_train_batch_size": "batch_size", "gradient_accumulation_steps": "accumulation"}
    arguments = {
        argument: str(getattr(settings, name))
        for argument, name in sizes.items()
        if getattr(settings, name) != getattr(job.current, name)
    }
    if job.turns(settings, "checkpointing"):
        # Newer releases read the second name.
        arguments["gradient_checkpointing"] = f"training_args.activation_checkpointing = {bool(settings.checkpointing)}"
    lines = trainer_lines(arguments)
    if _sets_autocast(job, settings):
        lines.append(f"# Make the TrainingArguments with bf16={bool(settings.autocast)}, and without fp16.")
    return lines


def _in_script(job: Job, settings: WhatIf) -> list[str]:
    _, autocast_on, autocast_off = _PLACES[job.framework]
    lines = []
    if settings.batch_size != job.current.batch_size:
        lines.append(f"batch_size = {settings.batch_size}  # For each rank's DataLoader.")
    if _sets_autocast(job, settings):
        lines.append(autocast_on if settings.autocast else autocast_off)
    if job.layers and not job.layers.layers:
        return lines  # The plan says that there is nothing to checkpoint.
    if job.turns(settings, "checkpointing") and settings.checkpointing:
        lines.append(_CHECKPOINTING.format(finding=_finding_layers(job.layers)))
    elif job.turns(settings, "checkpointing"):
        lines.append("# Call the layers directly, without `torch.utils.checkpoint` or its wrappers.")
    return lines


def finding_by_name(pattern: str, variable: str) -> str:
    """Return lines that list the layers which the record names."""
    literal = f'r"{pattern}"' if pattern.isprintable() and '"' not in pattern else repr(pattern)
    return _LAYERS_BY_NAME.format(pattern=literal, variable=variable)


def _finding_layers(layers: FoundLayers | None) -> str:
    if layers and layers.pattern:
        return f"# Before the model is wrapped.\n{finding_by_name(layers.pattern, 'layers')}"
    is_layer = _IS_COUNTED_LAYER.format(layers.count) if layers and layers.count else _IS_LAYER
    return _LAYERS_BY_CLASS.format(is_layer=is_layer)


def _passes(job: Job, settings: WhatIf) -> list[str]:
    if settings.accumulation == job.current.accumulation:
        return []
    has_no_sync = settings.strategy in ("ddp", "zero_redundancy") and settings.accumulation != 1
    no_sync = "\n# Run all but the last under `with model.no_sync():`." if has_no_sync else ""
    lines = [_PLACES[job.framework][0].format(count=settings.accumulation, no_sync=no_sync)]
    if job.current.accumulation is None:
        lines.append("# If the job accumulates already, multiply its passes by that number.")
    return lines
