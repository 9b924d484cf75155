"""One job under each framework that can be given a bad habit, and the lines that are meant to end it."""

import os
import threading
import time
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import profile, schedule, tensorboard_trace_handler
from torch.utils.data import DataLoader, DistributedSampler

from ddp_buckets_plugin.advice.framework_lines import LINES, code_for
from ddp_buckets_plugin.advice.frameworks import argument_code
from ddp_buckets_plugin.recorder import record
from tests.support.framework_loops import QUIET_LIGHTNING, QUIET_TRAINER
from tests.support.histories import findings_of, report_on

PACKAGES = {"transformers": "transformers", "accelerate": "accelerate", "lightning": "lightning.pytorch"}
EPOCHS, SAVE_EVERY, SAVE_S = 2, 4, 0.6
SAMPLES = [{"x": torch.tensor([float(number)])} for number in range(16)]
STEPS = EPOCHS * len(SAMPLES) // 2


class Net(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.body, self.head, self.habit = nn.Linear(1, 300), nn.Linear(300, 2), habit
        self.head.requires_grad_(habit != "unfreezes")
        self.trained_on, self.evaluated = [], 0

    def forward(self, x):
        self.trained_on += [int(x)] * self.training
        self.evaluated += not self.training
        is_odd = len(self.trained_on) == 3 and dist.get_rank() == 1
        hidden = self.body(x)
        loss = hidden.mean() if self.habit == "leaves_out" and is_odd else self.head(hidden).mean()
        return {"loss": loss * torch.nan if self.habit == "overflows" and is_odd else loss}


class Job:
    """``code`` runs where its comments say."""

    def __init__(self, framework, habit=None, code="", end_step=lambda: None):
        self.net, self.habit, self.code, self._end_step, self.steps = Net(habit), habit, code, end_step, 0
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.01)
        self.names = {"options": {}, "path": f"weights{dist.get_rank()}.pt"}
        self.names["sampler"] = sampler = DistributedSampler(SAMPLES)
        self.loader = DataLoader(SAMPLES)
        if habit == "repeats":
            self.loader = DataLoader(SAMPLES, sampler=_Hiding(sampler))
        getattr(self, f"_under_{framework}")()

    def _paste(self, *words):
        """Run the code if it has one of these words, and only once."""
        if any(word in self.code for word in words):
            code, self.code = self.code, ""
            exec(code, self.names)

    def end_step(self):
        self.steps += 1
        if self.habit == "unfreezes" and self.steps == 1:
            self.net.head.requires_grad_(True)
            self._paste("between two steps")
        self._end_step()

    def _under_accelerate(self):
        from accelerate import Accelerator

        self.names |= {"accelerator": (accelerator := Accelerator(cpu=True)), "loader": self.loader}
        self._paste("Accelerator(", "prepare")
        accelerator = self.names["accelerator"]
        model, optimizer = accelerator.prepare(self.net, self.optimizer)
        self.names["model"] = model
        loader = self.names["loader"] if self.habit == "shares_nothing" else accelerator.prepare(self.loader)
        for batch in (batch for _ in range(EPOCHS) for batch in loader):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if self.habit == "saves" and (self.steps + 1) % SAVE_EVERY == 0:
                exec(self.code or "accelerator.save_model(model, 'output', safe_serialization=False)", self.names)
            self.end_step()

    def _under_transformers(self):
        from transformers import Trainer, TrainerCallback, TrainingArguments

        class Watch(TrainerCallback):
            def on_step_end(_, *args, **kwargs):
                self.end_step()

        options = {"num_train_epochs": EPOCHS, "use_cpu": True, "ddp_find_unused_parameters": False, **QUIET_TRAINER}
        options |= {"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1}
        options |= {"save_strategy": "steps", "save_steps": SAVE_EVERY} if self.habit == "saves" else {}
        options |= {"eval_strategy": "epoch"} if self.habit == "evaluates" else {}
        self.names["training_args"] = TrainingArguments("output", **options)
        self._paste("training_args")
        given = {"train_dataset": SAMPLES, "eval_dataset": SAMPLES, "optimizers": (self.optimizer, None)}
        trainer = self.names["trainer"] = Trainer(self.net, self.names["training_args"], callbacks=[Watch()], **given)
        if self.habit in ("repeats", "shares_nothing"):
            trainer.get_train_dataloader = lambda: self.loader
        self._paste("Before trainer.train()")
        trainer.train()

    def _under_lightning(self):
        import lightning
        from lightning.pytorch.callbacks import ModelCheckpoint

        job = self

        class Module(lightning.LightningModule):
            def training_step(self, batch):
                loss = self.net(**batch)["loss"]
                if "self.log" in job.code:
                    metrics = {"rank": torch.tensor(float(dist.get_rank())), "loss": loss}
                    exec(job.code, {"self": self, "loss": loss, "metrics": metrics})
                return loss

            def validation_step(self, batch):
                self.net(**batch)

            def on_train_batch_end(self, *_):
                job.end_step()

            def configure_optimizers(self):
                return job.optimizer

        (module := Module()).net = self.net
        self.names["strategy"] = "ddp"
        self._paste("Trainer(")
        options = {"accelerator": "cpu", "devices": 2, "max_epochs": EPOCHS, "num_sanity_val_steps": 0}
        options |= QUIET_LIGHTNING | {"use_distributed_sampler": self.habit not in ("repeats", "shares_nothing")}
        if self.habit == "saves":
            saving = ModelCheckpoint("output", every_n_train_steps=SAVE_EVERY, enable_version_counter=False)
            options |= {"enable_checkpointing": True, "callbacks": [saving]}
        self.names["trainer"] = lightning.Trainer(strategy=self.names["strategy"], **options | self.names["options"])
        self._paste("Before trainer.fit")
        self.names["trainer"].fit(module, self.loader, DataLoader(SAMPLES) if self.habit == "evaluates" else None)

    @property
    def batches_by_rank(self):
        dist.all_gather_object(batches := [None, None], self.net.trained_on)
        return batches


class _Hiding:
    """A sampler around another, to which no framework can pass the epoch."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


def _profiled(framework, folder, habit):
    handler = tensorboard_trace_handler(str(folder), f"rank{dist.get_rank()}")
    window = schedule(wait=2, warmup=1, active=STEPS - 4, repeat=1)
    with profile(schedule=window, on_trace_ready=handler, record_shapes=True) as profiler:
        Job(framework, habit, end_step=profiler.step)
    dist.barrier()
    return report_on(folder)


def _check_saving(framework, folder):
    save, waits = torch.save, []

    def slowly(*args, **kwargs):
        waits.append(threading.current_thread() is threading.main_thread())
        time.sleep(SAVE_S)
        save(*args, **kwargs)

    with mock.patch("torch.save", slowly):
        found = findings_of(_profiled(framework, folder / "saving", "saves"))["periodic-stall"]
        before, waits[:] = sum(waits), []
        Job(framework, "saves", found.code)
    assert dist.get_rank() or (waits and sum(waits) <= before / 4), (found.code, before, waits)


def _check_unfreezing(framework, folder):
    found = findings_of(_profiled(framework, folder / "unfrozen", "unfreezes"))["unsynced-gradients"]
    head = Job(framework, "unfreezes", found.code).net.head
    dist.all_gather_object(weights := [None, None], head.weight.detach())
    assert torch.equal(*weights), found.code


def _repeats(job):
    return job.net.trained_on[: STEPS // 2] == job.net.trained_on[STEPS // 2 :]


#: For each topic, the habit and a figure of the job that the lines must lower. Without one, they only have to run.
CURES = {
    "evaluation": ("evaluates", lambda job: job.net.evaluated),
    "epoch": ("repeats", _repeats),
    "sharing_data": ("shares_nothing", lambda job: len(set.intersection(*map(set, job.batches_by_rank)))),
    "skipping": ("overflows", lambda job: job.net.head.weight.isnan().any().item()),
    "metrics": (None, lambda job: job.names["trainer"].callback_metrics.get("rank", 0) != 0.5),
    "input": (None, lambda job: -job.names["trainer"].get_train_dataloader().base_dataloader.num_workers),
}


def try_the_lines(framework, folder):
    """Run on each of two ranks. Return the topics whose lines ran."""
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0", ACCELERATE_USE_CPU="true")
    os.chdir(folder)
    torch.multiprocessing.set_start_method("fork", force=True)
    record(nn.Linear(1, 1))
    _check_saving(framework, folder)
    _check_unfreezing(framework, folder)
    facts = SimpleNamespace(framework=PACKAGES[framework])
    if framework != "accelerate":
        Job(framework, "leaves_out", argument_code(facts, find_unused_parameters="True"))
    topics = [topic for topic, family in LINES if family == framework]
    for topic in topics:
        habit, figure = CURES.get(topic, ("saves" if "saving" in topic else None, None))
        code = code_for(facts, topic)
        # Persistent workers are for a loader that has some, and a loader's argument is no statement.
        code = code_for(facts, "input") + "\n" + code if topic == "workers" else code
        if "DataLoader's arguments" in code:
            eval(f"DataLoader(SAMPLES,\n{code})")
            continue
        after = Job(framework, habit, code)
        assert figure is None or figure(after) < figure(Job(framework, habit)), code
    return topics
