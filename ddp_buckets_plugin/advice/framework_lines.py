"""What stands in for a plain script's lines, where a framework owns the loop, the loader or the checkpoints."""

from typing import Literal

from ddp_buckets_plugin.advice.frameworks import family_of, trainer_lines
from ddp_buckets_plugin.model.causes import Cause
from ddp_buckets_plugin.questions.facts import Facts

Topic = (
    Cause | Literal["workers", "saving", "saving_shards", "evaluation", "epoch", "sharing_data", "metrics", "skipping"]
)
_BEFORE_FIT, _BEFORE_TRAIN = "# Before trainer.fit(model).", "# Before trainer.train()."
_SAVE_LESS_OFTEN = [
    *trainer_lines({"save_steps": "4 * training_args.save_steps"}),
    "# The Trainer cannot save in the background. If that is a share of the run, keep it below 1.",
]
_SAVE_FROM_ACCELERATOR = [
    "import threading",
    "import torch",
    "state = accelerator.get_state_dict(model)  # On all ranks, in place of accelerator.save_model.",
    "if accelerator.is_main_process:",
    '    state = {name: value.to("cpu", copy=True) for name, value in state.items()}',
    "    threading.Thread(target=torch.save, args=(state, path)).start()",
]
_DROP_GRADIENTS = [
    "# In place of the skip: every rank runs its backward pass, and all drop the gradients if they are not finite.",
    "import torch",
    "def drop(model):",
    "    if not torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]).isfinite():",
    "        model.zero_grad()",
]
#: By the topic and the family. ``{package}`` is the framework's.
LINES: dict[tuple[Topic, str | None], list[str]] = {
    ("copy", "transformers"): trainer_lines(
        {"dataloader_pin_memory": "True", "accelerator_config.non_blocking": "True"}
    ),
    ("copy", "accelerate"): [
        "# Before accelerator.prepare, for a DataLoader with pin_memory=True.",
        "accelerator.dataloader_config.non_blocking = True",
    ],
    ("copy", "lightning"): ["# Add to the DataLoader's arguments:", "pin_memory=True"],
    ("allocator", "transformers"): trainer_lines({"torch_empty_cache_steps": "None"}),
    ("host_sync", "transformers"): [
        *trainer_lines({"logging_nan_inf_filter": "False", "logging_steps": "max(training_args.logging_steps, 100)"}),
        "# A loss that is not finite then shows in the log.",
    ],
    ("host_sync", "lightning"): [
        'self.log("loss", loss.detach())  # In training_step, without .item() or prog_bar=True.'
    ],
    ("input", "transformers"): trainer_lines(
        {
            "dataloader_num_workers": "2 * training_args.dataloader_num_workers or 2",
            "dataloader_prefetch_factor": "8",
        }
    ),
    ("workers", "transformers"): trainer_lines({"dataloader_persistent_workers": "True"}),
    ("saving", "transformers"): _SAVE_LESS_OFTEN,
    ("saving_shards", "transformers"): _SAVE_LESS_OFTEN,
    ("saving", "accelerate"): _SAVE_FROM_ACCELERATOR,
    ("saving_shards", "accelerate"): _SAVE_FROM_ACCELERATOR,
    ("saving", "lightning"): [
        "from {package}.plugins.io import AsyncCheckpointIO",
        f"{_BEFORE_FIT} The GPU holds a copy of the weights and the optimizer's state while they are written.",
        "trainer.strategy.checkpoint_io = AsyncCheckpointIO(trainer.strategy.checkpoint_io)",
    ],
    ("saving_shards", "lightning"): [
        f"{_BEFORE_FIT} Lightning cannot save shards in the background.",
        "for callback in trainer.checkpoint_callbacks:",
        "    callback._every_n_train_steps *= 4",
        "    callback._every_n_epochs *= 4",
    ],
    ("evaluation", "transformers"): [
        "from torch.utils.data import Subset",
        f"{_BEFORE_TRAIN} With several datasets, do this for each.",
        "trainer.eval_dataset = Subset(trainer.eval_dataset, range(0, len(trainer.eval_dataset), 4))",
    ],
    ("evaluation", "lightning"): [f"trainer.limit_val_batches = 0.25  {_BEFORE_FIT} Or a quarter of your own limit."],
    ("epoch", "transformers"): [
        "from transformers import TrainerCallback",
        "class SetEpoch(TrainerCallback):",
        "    def on_epoch_begin(self, args, state, control, **kwargs):",
        "        sampler.set_epoch(int(state.epoch or 0))",
        f"trainer.add_callback(SetEpoch())  {_BEFORE_TRAIN}",
    ],
    ("epoch", "lightning"): [
        "from {package}.callbacks import LambdaCallback",
        "set_epoch = LambdaCallback(on_train_epoch_start=lambda trainer, _: sampler.set_epoch(trainer.current_epoch))",
        f"trainer.callbacks.append(set_epoch)  {_BEFORE_FIT}",
    ],
    ("sharing_data", "transformers"): [
        f"{_BEFORE_TRAIN} For a get_train_dataloader of your own.",
        "trainer.get_train_dataloader = lambda own=trainer.get_train_dataloader: trainer.accelerator.prepare(own())",
    ],
    ("sharing_data", "accelerate"): ["loader = accelerator.prepare(loader)"],
    ("sharing_data", "lightning"): ["options = dict(use_distributed_sampler=True)  # For Trainer(**options)."],
    ("metrics", "lightning"): [
        "import torch",
        "# In place of self.log(name, value, sync_dist=True) for each of `metrics`.",
        'means = self.trainer.strategy.reduce(torch.stack(list(metrics.values())).detach(), reduce_op="mean")',
        "self.log_dict(dict(zip(metrics, means)))",
    ],
    ("skipping", "transformers"): [
        *_DROP_GRADIENTS,
        "from transformers import TrainerCallback",
        "class Drop(TrainerCallback):",
        "    def on_pre_optimizer_step(self, *args, model, **kwargs):",
        "        drop(model)",
        f"trainer.add_callback(Drop())  {_BEFORE_TRAIN}",
    ],
    ("skipping", "lightning"): [
        *_DROP_GRADIENTS,
        "from {package}.callbacks import LambdaCallback",
        _BEFORE_FIT,
        "trainer.callbacks.append(LambdaCallback(on_before_optimizer_step=lambda trainer, model, _: drop(model)))",
    ],
}


def code_for(facts: Facts, topic: Topic, plain: str | None = None) -> str | None:
    lines = LINES.get((topic, family_of(facts)), ())
    return "\n".join(lines).replace("{package}", facts.framework or "") or plain
