"""One small model under FSDP in each framework, which is trained again with each option that it is advised."""

import functools
import gc
import os
import re

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import profile, schedule, tensorboard_trace_handler
from torch.utils.data import DataLoader

from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.recorder import record
from tests.support.framework_loops import QUIET_LIGHTNING, QUIET_TRAINER

WIDTH, BLOCKS, PASSES, STEPS = 2048, 4, 2, 5
SAMPLES = [{"x": torch.ones(WIDTH)}] * (2 * PASSES * STEPS)
#: By the heading of its lines: the figure that an option must lower.
FIGURES = {
    "To keep the parameters gathered": ("bytes gathered", lambda report: _sent(report, "all_gather")),
    "To reduce once in a step": ("bytes scattered", lambda report: _sent(report, "reduce_scatter")),
    "To send 16 bits": ("bytes gathered", lambda report: _sent(report, "all_gather")),
    "To make each block a unit": ("largest unit", lambda report: max(one.bytes for one in report.buckets.observed)),
}
#: By version. Lightning already accumulates under FSDP1's ``no_sync``, and the script gives FSDP2 its other options.
UNDER_LIGHTNING = {1: FIGURES.keys() - {"To reduce once in a step"}, 2: {"To reduce once in a step"}}


def _sent(report, operation):
    return sum(row.total_bytes for row in report.ranks[0].communication if operation in row.name)


class Block(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))

    def forward(self, x):
        return {"loss": functools.reduce(lambda values, block: block(values), self.blocks, x).float().mean()}


def under_accelerate(version, is_split, code, end_step):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    names = {"model": Net(), "options": {}}
    exec(code if "options" in code else "", names)
    policy = {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": ["Block"]}
    reshard = True if version == 2 else "full_shard"
    plugin = FullyShardedDataParallelPlugin(version, reshard_after_forward=reshard, **policy if is_split else {})
    accelerator = names["accelerator"] = Accelerator(fsdp_plugin=plugin, **names["options"])
    exec(code if "plugin" in code else "", names)
    model, optimizer = accelerator.prepare(names["model"], torch.optim.SGD(names["model"].parameters()))
    names |= {"model": model, "batches": [torch.ones(1, WIDTH, device="cuda")] * PASSES}
    names["compute_loss"] = lambda model, batch: model(batch)["loss"]
    loop = code if "batches" in code else "for batch in batches: accelerator.backward(compute_loss(model, batch))"
    for _ in range(STEPS):
        exec(loop, names)
        optimizer.step()
        optimizer.zero_grad()
        end_step()


def under_transformers(version, is_split, code, end_step):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Watch(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            end_step()

    config = {"version": version, "sync_module_states": False}
    config |= {"transformer_layer_cls_to_wrap": ["Block"]} if is_split else {"auto_wrap_policy": "NO_WRAP"}
    options = {"max_steps": STEPS, "per_device_train_batch_size": 1, "gradient_accumulation_steps": PASSES}
    options |= {"accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}}, **QUIET_TRAINER}
    names = {"model": Net(), "training_args": TrainingArguments("output", fsdp=True, fsdp_config=config, **options)}
    exec(code if "training_args" in code else "", names)
    names["trainer"] = Trainer(names["model"], names["training_args"], train_dataset=SAMPLES, callbacks=[Watch()])
    exec("" if "training_args" in code else code, names)
    names["trainer"].train()


def under_lightning(version, is_split, code, end_step):
    import lightning
    from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)

        def on_train_batch_end(self, outputs, batch, index):
            if (index + 1) % PASSES == 0:
                end_step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def shard(self):
        for unit in (*(self.net.blocks if is_split else ()), self.net):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    strategy = FSDPStrategy(auto_wrap_policy={Block} if is_split else None)
    if version == 2:
        Module.configure_model, strategy = shard, ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    names = {"model": Module(), "options": {}}
    exec(code if "options" in code else "", names)
    options = {"devices": 2, "max_steps": STEPS, "accumulate_grad_batches": PASSES, **QUIET_LIGHTNING}
    names["trainer"] = lightning.Trainer(accelerator="cuda", strategy=strategy, **options, **names["options"])
    exec("" if "options" in code else code, names)
    names["trainer"].fit(names["model"], DataLoader(SAMPLES))


JOBS = {"transformers": under_transformers, "accelerate": under_accelerate, "lightning": under_lightning}


def report_on(framework, folder, version, is_split, code=""):
    if framework != "lightning":
        from accelerate.state import AcceleratorState, GradientState

        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
    handler = tensorboard_trace_handler(str(folder), f"rank{dist.get_rank()}")
    window = schedule(wait=1, warmup=1, active=STEPS - 2, repeat=1)
    with profile(schedule=window, on_trace_ready=handler, record_shapes=True) as profiler:
        JOBS[framework](version, is_split, code, profiler.step)
    gc.collect()
    dist.barrier()
    torch.cuda.synchronize()
    return load_run(str(folder), LoadOptions(use_cache=False, jobs=1)).report


def try_options(framework, folder):
    """Run on each rank. Return a row for each option."""
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.chdir(folder)
    torch.cuda.set_device(dist.get_rank())
    record(nn.Linear(1, 1))
    rows = []
    for version in (1, 2):
        left = set(UNDER_LIGHTNING[version] if framework == "lightning" else FIGURES)
        for is_split, id in ((True, "exposed-communication"), (False, "oversized-unit")):
            before = report_on(framework, folder / f"{version} {id}", version, is_split)
            code = next((one.code for one in before.findings if one.id == id), None) or ""
            pieces = re.split(r"^# (To .*):\n", code, flags=re.MULTILINE)[1:]
            for heading, lines in zip(pieces[::2], pieces[1::2], strict=True):
                after = report_on(framework, folder / f"{version} {heading}", version, is_split, lines)
                name, figure = FIGURES[heading]
                is_gone = not any(heading in (one.code or "") for one in after.findings)
                rows.append((version, heading, name, figure(after) / figure(before), is_gone))
                left.discard(heading)
        rows += [(version, heading, "not advised", 1.0, False) for heading in left]
    return rows
