"""The lines that give DDP an argument or a comm hook, in a plain script or under the framework that wraps the model."""

from collections.abc import Mapping

from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.questions.facts import Facts

#: Code by name. None stands for DDP's default.
Arguments = Mapping[str, str | None]
OWN_CAP = "None if ddp.bucket_bytes_cap_default else ddp.bucket_bytes_cap / 2**20"
_KEEP = "Keep your other arguments."
_IMPORT_DDP = "from torch.nn.parallel import DistributedDataParallel"
_IMPORT_HOOK = "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import {}"
_REGISTER_AGAIN = "for hook, state in hooks: {}.register_comm_hook(state, hook)"
_KEPT_ATTRIBUTES = (
    "device_ids",
    "process_group",
    "broadcast_buffers",
    "find_unused_parameters",
    "static_graph",
    "gradient_as_bucket_view",
)
#: Not every release of torch has all of these.
_RARER_ATTRIBUTES = ("dim", "skip_all_reduce_unused_params", "batched_grad_copy")
_TRAINER_ARGUMENTS = ("bucket_cap_mb", "find_unused_parameters", "broadcast_buffers")
#: Where the loop stands, what keeps a pass from being sent, and the pass.
_ACCUMULATING = {
    None: ("", "model.no_sync()", "compute_loss(model, batch).backward()"),
    "accelerate": ("", "accelerator.no_sync(model)", "accelerator.backward(compute_loss(model, batch))"),
    "lightning": (
        ", in training_step",
        "self.trainer.strategy.block_backward_sync()",
        "self.manual_backward(compute_loss(self, batch))",
    ),
}


def family_of(facts: Facts) -> str | None:
    """As ``Facts.framework``, but both of Lightning's packages are "lightning"."""
    package = facts.framework
    return "lightning" if package and "lightning" in package else package


def wrapping_lines(arguments: Arguments, is_wrapped: bool, keeps_hooks: bool) -> list[str]:
    """For a plain script. A plain trace may hide a framework, so the lines must do no harm after its wrapping."""
    line = f"model = DistributedDataParallel({_listed(arguments, 'model')})"
    if not is_wrapped:
        return [_IMPORT_DDP, line]
    unwrap = "model = model.module if isinstance(model, DistributedDataParallel) else model"
    lines = [unwrap, line]
    if keeps_hooks:
        lines = ['hooks = getattr(model, "_comm_hooks", [])', *lines, _REGISTER_AGAIN.format("model")]
    return [f"# In place of the lines that set up DDP, or right after them. {_KEEP}", _IMPORT_DDP, *lines]


def rebuilding_lines(changed: Arguments, count: int, hook: str | None, keeps_hooks: bool) -> list[str]:
    """For wrappers that are compiled, hooked or several. Each is set up again in place, so what holds it stays."""
    kept = tuple(name for name in _KEPT_ATTRIBUTES if name not in changed)
    models = "model.modules()" if count == 1 else "torch.nn.ModuleList(models).modules()"
    lines = [
        "# After the lines that set up DDP, its hooks and torch.compile, and before the first step.",
        "import torch",
        _IMPORT_HOOK.format(hook) if hook else None,
        "models = [model]  # Add your other wrapped models." if count > 1 else None,
        f"wrappers = [m for m in {models} if isinstance(m, torch.nn.parallel.DistributedDataParallel)]",
        f'assert len(wrappers) >= {count}, "The run had {counted(count, "DDP wrapper")}."',
        f"kept = {kept}".replace("'", '"'),
        f"kept += tuple(name for name in {_RARER_ATTRIBUTES} if hasattr(wrappers[0], name))".replace("'", '"'),
        "for ddp in wrappers:",
        "    hooks = ddp._comm_hooks" if keeps_hooks else None,
        f"    ddp.__init__({_listed(changed, 'ddp.module')}, **{{name: getattr(ddp, name) for name in kept}})",
    ]
    if keeps_hooks:
        lines.append("    " + _REGISTER_AGAIN.format("ddp"))
    elif hook:
        lines.append(f"    ddp.register_comm_hook(None, {hook})")
    return [line for line in lines if line]


def rewrapping_code(facts: Facts) -> str:
    """Make the wrapper take up the parameters as they are now, with its own arguments and hooks."""
    _, *lines = rebuilding_lines({"bucket_cap_mb": OWN_CAP}, facts.buckets.wrappers or 1, None, keeps_hooks=True)
    held = {"transformers": "model = trainer.model_wrapped", "lightning": "model = trainer.strategy.model"}
    where = "# On all ranks, between two steps, after unfreezing, adding or moving parameters."
    return "\n".join(filter(None, [where, held.get(family_of(facts) or ""), *lines]))


def argument_lines(facts: Facts, changed: Arguments, kept: Arguments) -> list[str]:
    """For a job whose framework wraps the model, and empty for any other."""
    framework = facts.framework
    if framework is None or not changed:
        return []
    if "lightning" in framework:
        return [
            f"from {framework}.strategies import DDPStrategy  # From the same package as your Trainer.",
            f"strategy = DDPStrategy({_listed({**kept, **changed})})  # For Trainer(strategy=strategy). {_KEEP}",
        ]
    if changed.get("bucket_cap_mb") == "25":
        # Accelerate drops an argument that equals its own default, and no cap is not the same as 25.
        changed = {**changed, "bucket_cap_mb": "25.001"}
    if framework == "accelerate":
        return [
            "from accelerate import Accelerator, DistributedDataParallelKwargs",
            f"ddp_kwargs = DistributedDataParallelKwargs({_listed({**kept, **changed})})",
            f"accelerator = Accelerator(kwargs_handlers=[ddp_kwargs])  # {_KEEP}",
        ]
    named = {f"ddp_{name}": value for name, value in changed.items() if name in _TRAINER_ARGUMENTS}
    others = [
        f"trainer.accelerator.ddp_handler.{name} = {value or False}"
        for name, value in changed.items()
        if name not in _TRAINER_ARGUMENTS
    ]
    if others:
        others.insert(0, "# Before trainer.train(), from transformers 5.3.")
    return [*trainer_lines(named), *others]


def argument_code(facts: Facts, **changed: str) -> str | None:
    """For a finding whose fix names these arguments of DDP's, which a framework takes elsewhere."""
    return "\n".join(argument_lines(facts, changed, {})) or None


def keeping_gradients_lines(facts: Facts) -> list[str]:
    """Make ``zero_grad`` keep the gradients, without which a pass under ``no_sync`` allocates them beside the views."""
    if family_of(facts) == "transformers":
        return [
            "from functools import partial",
            "from transformers import TrainerCallback",
            "class KeepGradients(TrainerCallback):",
            "    def on_train_begin(self, *args, **kwargs):",
            '        vars(trainer.model_wrapped)["zero_grad"] = partial(trainer.model.zero_grad, set_to_none=False)',
            "trainer.add_callback(KeepGradients())  # Before trainer.train().",
        ]
    if family_of(facts) == "lightning":
        return [
            "# Before trainer.fit(model).",
            "type(model).optimizer_zero_grad = lambda self, epoch, batch, optimizer: optimizer.zero_grad(False)",
        ]
    return ["# In the loop, call zero_grad(set_to_none=False)."]


def trainer_lines(arguments: Arguments) -> list[str]:
    """For the Trainer of ``transformers``."""
    assignments = [f"training_args.{name} = {value}" for name, value in arguments.items()]
    return ["# Before the Trainer is made from these TrainingArguments.", *assignments] if arguments else []


def hook_lines(facts: Facts, hook: str) -> list[str]:
    """The Trainer takes no hook, and Lightning ignores its ``ddp_comm_hook`` on the CPU, so both get a callback."""
    framework, register = facts.framework, f"register_comm_hook(None, {hook})"
    if framework == "transformers":
        lines = [
            "from transformers import TrainerCallback",
            "class Compress(TrainerCallback):",
            "    def on_train_begin(self, *args, **kwargs):",
            f"        trainer.model_wrapped.{register}",
            "trainer.add_callback(Compress())  # Before trainer.train().",
        ]
    elif family_of(facts) == "lightning":
        lines = [
            f"from {framework}.callbacks import LambdaCallback",
            "# For Trainer(callbacks=[compress]).",
            f"compress = LambdaCallback(on_train_start=lambda trainer, _: trainer.strategy.model.{register})",
        ]
    else:
        lines = ["# After accelerator.prepare.", f"model.{register}"] if framework else [f"model.{register}"]
    return [_IMPORT_HOOK.format(hook), *lines]


def accumulating_code(facts: Facts, has_static_graph: bool) -> str:
    """The lines that send gradients only in the last pass before an update."""
    family = family_of(facts)
    if family == "transformers":
        setting = 'trainer.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = False'
        return f"{setting}  # Before trainer.train()."
    condition = "index == len(batches) - 1"
    if has_static_graph:
        condition = f"{'self.global_step' if family == 'lightning' else 'step'} == 0 or {condition}"
    where, quiet, backward = _ACCUMULATING[family]
    return f"""\
import contextlib
for index, batch in enumerate(batches):  # the micro-batches of one optimizer step{where}
    with contextlib.nullcontext() if {condition} else {quiet}:
        {backward}"""


def _listed(arguments: Arguments, *positional: str) -> str:
    return ", ".join([*positional, *(f"{name}={value}" for name, value in arguments.items() if value is not None)])
