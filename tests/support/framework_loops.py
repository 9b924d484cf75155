"""Advice on samplers and accumulation, run under each framework and held to the gradients that arithmetic gives."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from ddp_buckets_plugin.advice.frameworks import accumulating_code
from ddp_buckets_plugin.advice.samplers import grouping_code, uneven_sampler_code

QUIET_LIGHTNING = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)
QUIET_TRAINER = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_strategy": "no"}
EPOCHS = 2
#: Each sample is its own number, repeated once or nine times.
DATASET = [{"input_ids": torch.full((1 + 8 * (number % 2),), float(number))} for number in range(16)]


def pad(samples):
    return {"input_ids": nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)}


class Probe(nn.Module):
    """Its gradient is the mean of the samples' numbers, so plain SGD at a rate of 1 subtracts that in each step."""

    def __init__(self):
        super().__init__()
        self.weight, self.batches = nn.Parameter(torch.zeros(1)), []

    def forward(self, input_ids):
        self.batches.append(input_ids)
        return {"loss": (self.weight * input_ids[:, 0]).mean()}


def under_accelerate(code, names):
    from accelerate import Accelerator

    accelerator, probe = Accelerator(cpu=True), Probe()
    model, optimizer = accelerator.prepare(probe, torch.optim.SGD(probe.parameters(), 1.0))
    names |= {"accelerator": accelerator, "model": model, "backward": lambda loss, _: accelerator.backward(loss)}
    for epoch in range(EPOCHS):
        if not epoch or "UnevenSampler" not in code:
            exec(code, names := names | {"epoch": epoch})
        for step, batch in enumerate([] if "batches" in names else names["loader"]):
            names["backward"](model(**batch)["loss"], step)
            optimizer.step()
            optimizer.zero_grad()
    return probe


def under_lightning(code, names):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.probe, self.automatic_optimization = Probe(), "batches" not in names

        def forward(self, **batch):
            return self.probe(**batch)

        def training_step(self, batch):
            return self(**batch) if self.automatic_optimization else exec(code, names | {"self": self})

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    names |= {"model": Module(), "options": {}}
    if "batches" not in names:
        exec(code, names)
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": EPOCHS, **QUIET_LIGHTNING}
    lightning.Trainer(**options, **names["options"]).fit(names["model"], None if names["options"] else DataLoader([0]))
    return names["model"].probe


def under_transformers(code, names):
    from transformers import Trainer, TrainingArguments

    options = {"num_train_epochs": EPOCHS, "use_cpu": True, "per_device_train_batch_size": 2, **QUIET_TRAINER}
    options |= {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    if "batches" in names:
        config = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        options |= {"gradient_accumulation_steps": 4, "accelerator_config": config}
    names["training_args"] = TrainingArguments("output", ddp_find_unused_parameters=False, **options)
    exec(code if "training_args" in code else "", names)
    names["trainer"] = Trainer(probe := Probe(), names["training_args"], pad, names["dataset"])
    exec("" if "training_args" in code else code, names)
    names["trainer"].train()
    return probe


JOBS = {"accelerate": under_accelerate, "lightning": under_lightning, "transformers": under_transformers}


def check_loop_advice(framework, facts):
    """Run on each of two ranks. ``facts`` are those of any run under the framework."""
    job, given = JOBS[framework], {"dataset": DATASET, "pad": pad}

    probe = job(
        uneven_sampler_code(facts, [3, 1], []), {"dataset": [{"input_ids": one["input_ids"][:1]} for one in DATASET]}
    )
    numbers = [batch[:, 0].tolist() for batch in probe.batches]
    assert {len(batch) for batch in numbers} == {(3, 1)[dist.get_rank()]}
    assert numbers[:4] != numbers[4:]
    assert probe.weight.item() == -EPOCHS * sum(range(16)) / 4

    many = DATASET * 25
    lengths = [len(sample["input_ids"]) for sample in many]
    probe = job(grouping_code(facts), given | {"dataset": many, "lengths": lengths, "batch_size": 2})
    dist.all_gather_object(widths := [None, None], [batch.shape[1] for batch in probe.batches])
    # Without grouping, the ranks' widths differ in three steps of eight.
    assert sum(ours != theirs for ours, theirs in zip(*widths, strict=True)) < len(widths[0]) / 10
    assert probe.weight.item() == -EPOCHS * 25 * sum(range(16)) / 4

    loop = {"batches": [pad(DATASET[:2])] * 4, "compute_loss": lambda model, batch: model(**batch)["loss"]}
    with torch.profiler.profile() as profiler:
        probe = job(accumulating_code(facts, has_static_graph=False), given | loop)
    sent = sum(event.name.endswith("reducer::copy_bucket_to_grad") for event in profiler.events())
    assert (len(probe.batches), sent) == (4 * EPOCHS, EPOCHS)
