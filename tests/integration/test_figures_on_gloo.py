"""Real jobs that once gave a wrong figure or a false alarm, against what the job itself knows."""

import os
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin import load
from ddp_buckets_plugin.review.comparison import compare_runs
from tests.support.ddp_jobs import Net, backward, profile_steps, tensor_bytes, train_step
from tests.support.gloo import run_ranks


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def nested(folder, wraps):
    """With eight wrappers, their first buckets together have the size of the whole model."""
    models = [nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))]
    optimizer = sgd(models[0])

    def step():
        if len(models) <= wraps:
            models.append(DistributedDataParallel(models[-1]))
        optimizer.zero_grad()
        backward(models[-1], width=512)
        optimizer.step()

    profile_steps(step, folder, skip=6, active=3)


def with_hook_and_buffers(folder, active):
    net = Net(width=512)
    net.register_buffer("constant", torch.ones(1 << 18))
    model = DistributedDataParallel(net)
    model.register_comm_hook(None, fp16_compress_hook)
    optimizer = sgd(model)
    profile_steps(lambda: (optimizer.zero_grad(), backward(model, width=512), optimizer.step()), folder, active=active)


def zeroing(folder, set_to_none):
    model = DistributedDataParallel(Net(width=512))
    optimizer = sgd(model)
    profile_steps(lambda: (optimizer.zero_grad(set_to_none), backward(model, width=512), optimizer.step()), folder)


def attention(folder):
    model = DistributedDataParallel(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True))
    profile_steps(lambda: model(torch.randn(8, 32, 16)).sum().backward(), folder)


def input_with_gradient(folder):
    """The first weight has the shape of the batch."""
    model = DistributedDataParallel(nn.Linear(6, 4))
    profile_steps(lambda: model(torch.randn(4, 6, requires_grad=True)).sum().backward(), folder)


def skipped_steps(folder):
    model, scaler, factors = DistributedDataParallel(Net()), torch.amp.GradScaler("cpu"), [1, 1, 1, 1, "inf", 1, 1]
    optimizer = sgd(model)

    def step():
        scaler.scale(model(torch.randn(4, 96)).sum() * float(factors.pop(0))).backward()
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()

    profile_steps(step, folder)


def sharded(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))
    optimizer = sgd(model)
    profile_steps(lambda: train_step(model, optimizer), folder)


def lightning_with_its_own_profiler(folder):
    import lightning
    from lightning.pytorch.profilers import PyTorchProfiler

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return sgd(self)

    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    schedule = torch.profiler.schedule(wait=2, warmup=1, active=4, repeat=1)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    profiler = PyTorchProfiler(folder, "fit", schedule=schedule, record_shapes=True, record_module_names=False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, profiler=profiler, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(80, 96), batch_size=4))


def all_jobs(root):
    for job in (attention, input_with_gradient, skipped_steps, sharded):
        job(root / job.__name__)
    for wraps in (4, 9):
        nested(root / f"nested-{wraps}", wraps)
    for active in (3, 12):
        with_hook_and_buffers(root / f"hook-{active}", active)
    for set_to_none in (True, False):
        zeroing(root / f"to-none-{set_to_none}", set_to_none)
    dist.barrier()
    lightning_with_its_own_profiler(root / "lightning")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("jobs")
    run_ranks(all_jobs, 2, root)
    return {run.name: run for run in load(root).runs}


@pytest.mark.parametrize("wraps", [4, 9])
def test_nested_wrappers_hold_one_set_of_gradients_and_a_set_of_buckets_each(runs, wraps):
    run, model_bytes = runs[f"nested-{wraps}"], 8 * 4 * 513 * 512
    memory = run.ranks[0].memory

    assert (memory.parameter_bytes, memory.gradient_bytes) == (model_bytes, model_bytes)
    assert (memory.bucket_bytes, len(run.buckets.observed)) == (wraps * model_bytes, 2)
    assert (run.findings[0].id, run.findings[0].severity) == ("repeated-rebuild", "critical")


def test_buffers_that_gloos_threads_free_do_not_make_the_peak_grow_with_the_window(runs):
    short, long = (runs[f"hook-{active}"].ranks[0].memory.peak_allocated_bytes for active in (3, 12))

    # How many buckets are in flight at the peak is up to the scheduler: at most all of them, in 16 bits.
    assert abs(long - short) <= tensor_bytes(Net(width=512).parameters()) / 2


def test_gradients_from_before_the_window_are_no_saving(runs):
    comparison = compare_runs(runs["to-none-True"], runs["to-none-False"])

    (peak,) = (metric for metric in comparison.metrics if metric.id == "peak_allocated")
    assert peak.change >= 0
    assert not re.search(r"memory is [\d.,]+ \w+ lower", comparison.verdict)


def test_compare_gives_the_peak_that_the_first_screen_gives(runs):
    base, run = runs["hook-3"], runs["hook-12"]

    (peak,) = (metric for metric in compare_runs(base, run).metrics if metric.id == "peak_allocated")
    assert [peak.base, peak.run] == [max(rank.memory.at_peak.bytes for rank in each.ranks) for each in (base, run)]


def test_a_job_on_the_cpu_is_not_sent_to_nvidia_smi(runs):
    run = runs["hook-3"]

    assert "nvidia-smi" not in run.memory.summary + run.ranks[0].memory.unknown["extra_contexts"]


def test_attention_does_not_turn_the_sequence_length_into_the_batch_size(runs):
    assert runs["attention"].ranks[0].batch_size == 8


def test_an_input_that_requires_a_gradient_is_no_parameter(runs):
    assert runs["input_with_gradient"].ranks[0].memory.parameter_bytes == 4 * (6 * 4 + 4)


@pytest.mark.parametrize("job", ["skipped_steps", "lightning"])
def test_a_step_without_an_optimizers_label_is_no_redundant_sync(runs, job):
    assert runs[job].buckets.syncs_per_step == 1
    assert "redundant-sync" not in [finding.id for finding in runs[job].findings]


def test_a_reduce_scatter_on_gloo_has_its_own_name(runs):
    assert {row.name for row in runs["sharded"].ranks[0].communication} == {"gloo:all_gather", "gloo:reduce_scatter"}
