"""FSDP's options against traffic and large units: their names, and the lines that set them under a framework."""

from typing import Literal

from ddp_buckets_plugin.advice.frameworks import accumulating_code, family_of
from ddp_buckets_plugin.questions.facts import Facts

Option = Literal["keep_gathered", "accumulate", "16_bits", "split_units"]
#: By strategy, as a plain script gives them.
OPTION_NAMES: dict[str | None, dict[Option, str]] = {
    "fsdp2": {
        "keep_gathered": "`reshard_after_forward=False`",
        "accumulate": "`model.set_requires_gradient_sync(False)`",
        "16_bits": "`mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16)`",
        "split_units": "Call `fully_shard` on each of the model's blocks, and then on the whole model.",
    },
    "fsdp": {
        "keep_gathered": "`sharding_strategy=ShardingStrategy.SHARD_GRAD_OP`",
        "accumulate": "FSDP's `model.no_sync()`",
        "16_bits": "`mixed_precision=MixedPrecision(param_dtype=torch.bfloat16)`",
        "split_units": "Pass an `auto_wrap_policy` that names the class of the model's blocks.",
    },
}
_PURPOSES: dict[Option, str] = {
    "keep_gathered": "To keep the parameters gathered",
    "accumulate": "To reduce once in a step",
    "16_bits": "To send 16 bits",
    "split_units": "To make each block a unit",
}
_BLOCKS = """\
import torch
lists = [module for module in model.modules() if isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))]
stack = max(lists, key=lambda one: len(list(one.parameters())))
blocks = {type(block) for block in stack if list(block.parameters())}"""
_GRAD_OP = "from torch.distributed.fsdp import ShardingStrategy"


def option_code(facts: Facts, option: Option) -> str | None:
    """None for a script that calls FSDP itself, where the option's name says it all."""
    if (family := family_of(facts)) is None:
        return None
    is_second = facts.strategy == "fsdp2"
    if family == "lightning" and is_second:
        code = _under_lightning_fsdp2(option, facts.framework)
    elif option == "accumulate":
        code = accumulating_code(facts, has_static_graph=False)
    elif family == "lightning":
        code = _under_lightning_fsdp(option)
    else:
        code = _under_accelerate(option, is_second, has_trainer=family == "transformers")
    return code and f"# {_PURPOSES[option]}:\n{code}"


def _under_accelerate(option: Option, is_second: bool, has_trainer: bool) -> str:
    if option == "16_bits" and has_trainer:
        line = "training_args = dataclasses.replace(training_args, bf16=True)  # Before the Trainer is made."
        return f"import dataclasses\n{line}"
    if option == "16_bits":
        return 'options = dict(mixed_precision="bf16")  # For Accelerator(**options), with your other arguments.'
    plugin = "plugin = accelerator.state.fsdp_plugin  # Before accelerator.prepare."
    if has_trainer:
        plugin = "plugin = trainer.accelerator.state.fsdp_plugin  # Before trainer.train()."
    if option == "split_units":
        return f"""\
{_BLOCKS}
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
{plugin}
plugin.auto_wrap_policy = transformer_auto_wrap_policy
plugin.transformer_cls_names_to_wrap = [block.__name__ for block in blocks]"""
    if is_second:
        return f"{plugin}\nplugin.reshard_after_forward = False"
    return f"{_GRAD_OP}\n{plugin}\nplugin.sharding_strategy = ShardingStrategy.SHARD_GRAD_OP"


def _under_lightning_fsdp(option: Option) -> str:
    before_fit = "# Before trainer.fit(model)."
    if option == "keep_gathered":
        return f"{_GRAD_OP}\ntrainer.strategy.sharding_strategy = ShardingStrategy.SHARD_GRAD_OP  {before_fit}"
    if option == "16_bits":
        return 'options = dict(precision="bf16-mixed")  # For Trainer(**options), with your other arguments.'
    return f"""\
{_BLOCKS}
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
trainer.strategy.kwargs["auto_wrap_policy"] = ModuleWrapPolicy(blocks)  {before_fit}"""


def _under_lightning_fsdp2(option: Option, package: str | None) -> str | None:
    """The script calls ``fully_shard`` itself, in ``configure_model``, but Lightning runs the micro-batches."""
    if option != "accumulate":
        return None
    return f"""\
from torch.distributed.fsdp import FSDPModule
from {package}.callbacks import Callback
class ReduceOnce(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        is_last = (index + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
        for unit in module.modules():
            if isinstance(unit, FSDPModule):
                unit.set_requires_gradient_sync(is_last, recurse=False)
trainer.callbacks.append(ReduceOnce())  # Before trainer.fit(model)."""
