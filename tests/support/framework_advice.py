"""One wasteful job under each framework, which is run again with each piece of code that it draws."""

import gc
import os
import time

import torch
import torch.distributed as dist
from torch.profiler import profile, schedule, tensorboard_trace_handler
from torch.utils.data import DataLoader

from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.recorder import record
from tests.support.ddp_jobs import CAP_MB, WIDTH, Net
from tests.support.framework_loops import check_loop_advice
from tests.support.planning import plan_of

STEPS = 5
#: Each must be drawn, and be gone once its code has run.
FINDINGS = ("unused-parameter-search", "buffer-broadcast", "duplicate-gradients")


class Wasteful(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(1 << 19))

    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


class Samples:
    def __init__(self, load_s=0.0):
        self.load_s = load_s

    def __len__(self):
        return 4 * STEPS

    def __getitem__(self, index):
        time.sleep(self.load_s)
        return {"x": torch.ones(WIDTH)}


def under_accelerate(code, end_step, recorded=True):
    from accelerate import Accelerator, DistributedDataParallelKwargs

    handler = DistributedDataParallelKwargs(find_unused_parameters=True)
    names = {"accelerator": Accelerator(cpu=True, kwargs_handlers=[handler])}
    before, _, after = code.partition("from torch")
    exec(before, names)
    names["model"] = names["accelerator"].prepare(Wasteful())
    exec(after and f"from torch{after}", names)
    optimizer = torch.optim.SGD(names["model"].parameters(), lr=0.01)
    if recorded:
        record(names["model"])
    for _ in range(STEPS):
        optimizer.zero_grad()
        names["accelerator"].backward(names["model"](torch.ones(1, WIDTH))["loss"])
        optimizer.step()
        end_step()


def under_lightning(code, end_step):
    import lightning
    from lightning.pytorch.callbacks import LambdaCallback
    from lightning.pytorch.strategies import DDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Wasteful()

        def training_step(self, batch):
            return self.net(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    exec(code, names := {"strategy": DDPStrategy(find_unused_parameters=True), "compress": LambdaCallback()})
    watch = LambdaCallback(
        on_train_start=lambda trainer, _: record(trainer.strategy.model), on_train_batch_end=lambda *_: end_step()
    )
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=names["strategy"],
        max_steps=STEPS,
        callbacks=[names["compress"], watch],
        **quiet,
    ).fit(Module(), DataLoader(Samples()))


def under_transformers(code, end_step, load_s=0.0):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Watch(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            record(names["trainer"].model_wrapped)

        def on_step_end(self, *args, **kwargs):
            end_step()

    options = {"per_device_train_batch_size": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    names = {"training_args": TrainingArguments("output", max_steps=STEPS, use_cpu=True, **options)}
    lines = code.splitlines()
    exec("\n".join(line for line in lines if line.startswith("training_args")), names)
    names["trainer"] = Trainer(Wasteful(), names["training_args"], train_dataset=Samples(load_s), callbacks=[Watch()])
    exec("\n".join(line for line in lines if not line.startswith("training_args")), names)
    names["trainer"].train()


JOBS = {"accelerate": under_accelerate, "lightning": under_lightning, "transformers": under_transformers}


def profiled(framework, folder, code="", with_stack=False, **options):
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0", ACCELERATE_USE_CPU="true")
    with profile(
        schedule=schedule(wait=1, warmup=1, active=STEPS - 2, repeat=1),
        on_trace_ready=tensorboard_trace_handler(str(folder), f"rank{dist.get_rank()}"),
        record_shapes=True,
        with_stack=with_stack,
    ) as profiler:
        JOBS[framework](code, profiler.step, **options)
    gc.collect()
    dist.barrier()
    return load_run(str(folder), LoadOptions(use_cache=False, jobs=1))


def findings_of(run):
    return {one.id: one for one in run.report.findings}


def check_the_plan(framework, folder, before, **options):
    plan = plan_of(before, bucket_cap_mb=CAP_MB, compress=True, bucket_views=True)
    after = profiled(framework, folder / "plan", plan.code, **options).report
    sizes = [[(one.bytes, one.wire_bytes) for one in own] for own in (plan.buckets, after.buckets.observed)]
    assert (sizes[1], after.buckets.rebuilds.nested) == (sizes[0], False), plan.code
    assert len(sizes[0]) > len(before.report.buckets.observed)
    assert after.settings["find_unused_parameters"].value == after.settings["gradient_as_bucket_view"].value == "True"


def follow_the_advice(framework, folder):
    """Run on each rank. Return the framework that the report names."""
    before = profiled(framework, folder / "before")
    for id in FINDINGS:
        code = findings_of(before)[id].code
        assert id not in findings_of(profiled(framework, folder / id, code)), code
    check_the_plan(framework, folder, before)
    check_loop_advice(framework, before.analysis.facts)
    gc.collect()
    if framework == "transformers":
        torch.multiprocessing.set_start_method("fork", force=True)
        found = findings_of(profiled(framework, folder / "slow", load_s=0.06))["input-bound"]
        left = findings_of(profiled(framework, folder / "workers", found.code, load_s=0.06)).get(found.id)
        assert not left or left.cost_us_per_step < found.cost_us_per_step / 2, found.code
    return before.report.settings["framework"].value
