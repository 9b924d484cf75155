"""Jobs that keep their ranks in step without a DDP wrapper, or shard their optimizer."""

import gc
import json
import subprocess
import sys
import weakref
from types import ModuleType

import pytest
import torch
import torch.distributed as dist

from ddp_buckets_plugin import load
from ddp_buckets_plugin.recorder import record
from ddp_buckets_plugin.recorder.trained import parameters_of_models
from tests.support.ddp_jobs import Net, backward, tensor_bytes, window
from tests.support.gloo import run_ranks
from tests.support.launching import events_by_step, launch_here, launch_on_gpu, record_in, traces_in
from tests.support.paper_gpu import needs_paper_gpu

#: Whether each rank holds whole parameters, which can be fingerprinted.
STRATEGIES = {"by hand": True, "zero": True, "fsdp2": False, "fsdp1": False, "fsdp1 original": False, "engine": False}


class SlicingEngine:
    """DeepSpeed's ZeRO in outline: it steps the optimizer once for each flat slice, and then gathers the weights."""

    def __init__(self, net):
        self.groups = [list(net.head.parameters()), list(net.layers.parameters())]
        self.slices = [self._own(group).clone().requires_grad_() for group in self.groups]
        self.optimizer = torch.optim.Adam([{"params": [own]} for own in self.slices])

    def _own(self, tensors):
        return torch.nn.utils.parameters_to_vector(tensors).detach().chunk(2)[dist.get_rank()]

    def _take_model_step(self):
        for group, own in zip(self.groups, self.slices, strict=True):
            own.grad = self._own([parameter.grad for parameter in group])
            self.optimizer.step()
            own.grad = None
        for group, own in zip(self.groups, self.slices, strict=True):
            dist.all_gather(halves := [torch.empty_like(own) for _ in range(2)], own.detach())
            torch.nn.utils.vector_to_parameters(torch.cat(halves), group)


def build(strategy):
    """Return the model, the optimizer, and what ends a step."""
    from torch.distributed import device_mesh, fsdp, optim

    torch.manual_seed(0)
    model = Net()
    torch.manual_seed(1 + dist.get_rank())
    if strategy == "engine":
        engine = SlicingEngine(model)
        return model, engine.optimizer, engine._take_model_step
    if strategy == "fsdp2":
        fsdp.fully_shard(model, mesh=device_mesh.init_device_mesh("cpu", (2,)))
    elif strategy.startswith("fsdp1"):
        original = "original" in strategy
        model = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=original)
    if strategy == "zero":
        optimizer = optim.ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    else:
        optimizer = torch.optim.Adam(model.parameters())
    return model, optimizer, optimizer.step


def train(strategy, steps, before=lambda *_: None):
    model, optimizer, step = build(strategy)
    before(model, optimizer)
    for _ in range(steps):
        model.zero_grad()
        backward(model)
        for parameter in () if "fsdp" in strategy else model.parameters():
            dist.all_reduce(parameter.grad)
        step()
    states = getattr(optimizer, "optim", optimizer).state.values()
    tensors = [each.to_local() if hasattr(each, "to_local") else each for state in states for each in state.values()]
    return tensor_bytes(tensors), optimizer


def launched(strategy, folder):
    sys.modules["job"] = sys.modules[__name__]
    sys.modules["deepspeed.runtime.engine"] = engine = ModuleType("engine")
    engine.DeepSpeedEngine = SlicingEngine
    return launch_here(folder, ["--logdir", "logs", "--steps", "2", "train.py"])


def check(record, whole, state_bytes, steps):
    assert (record.gaps, record.wrappers, record.optimizer_bytes) == ((), (), state_bytes)
    assert {parameter.fingerprint is not None for parameter in record.trained} == {whole}
    assert not whole or (len(record.trained), record.optimizer_steps) == (12, steps)


@pytest.mark.parametrize(("strategy", "whole"), STRATEGIES.items())
def test_the_launcher_gives_whole_steps_the_optimizers_bytes_and_no_fingerprint_of_a_shard(tmp_path, strategy, whole):
    (tmp_path / "train.py").write_text(f"import job\nraise SystemExit(job.train({strategy!r}, 23)[0])")
    endings = run_ranks(launched, 2, strategy, tmp_path)
    for (ending, _), trace in zip(endings, traces_in(tmp_path / "logs"), strict=True):
        check(record_in(trace), whole, json.loads(ending.removeprefix("SystemExit(")[:-1]), steps=22)
        passes = {step: len(names) for step, names in events_by_step(trace, "aten::randn").items()}
        assert (passes, record_in(trace).unprofiled_steps) == ({20: 1, 21: 1}, 9)
    sync = load(tmp_path / "logs").runs[0].sync
    assert (sync.status == "diverging", sync.proven) == (False, whole)


def recorded(strategy):
    with window() as trace:
        state_bytes, _still_alive = train(strategy, 2, before=record)
    return trace["record"], state_bytes


@pytest.mark.parametrize("strategy", ["by hand", "zero", "fsdp2", "fsdp1"])
def test_record_takes_a_model_without_a_wrapper(strategy):
    head = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    for result, state_bytes in run_ranks(recorded, 2, strategy):
        check(result, STRATEGIES[strategy], state_bytes, steps=2)
        assert not head or result.commit == head


def offloaded():
    torch.cuda.set_device(1)
    _activations = torch.ones(8, device="cuda")
    with window() as trace:
        train("by hand", 2, before=record)
    return trace["record"], torch._C._cuda_hasPrimaryContext(0)


@needs_paper_gpu
def test_state_that_is_offloaded_to_the_host_is_not_put_down_to_the_gpu():
    ((result, has_stray_context),) = run_ranks(offloaded, 1, gpus={})
    assert (result.model_device, result.optimizer_bytes, has_stray_context) == (1, 0, False)


ADAPTERS = """\
import torch
from torch import nn
torch.set_default_device("cuda")
teacher = nn.Linear(512, 512).requires_grad_(False)
model = nn.Sequential(nn.Linear(1024, 1024).requires_grad_(False), nn.Linear(1024, 4))
optimizer = torch.optim.SGD(model[1].parameters())
for step in range(33):
    model(torch.ones(8, 1024)).sum().backward()
    optimizer.step()
    if step == 25:
        torch.empty(1 << 26)
raise SystemExit([sum(one.nbytes for one in model.parameters()), torch.cuda.max_memory_allocated()])
"""


@needs_paper_gpu
def test_a_bare_models_frozen_parameters_count_and_so_does_a_peak_after_the_window(tmp_path):
    ending, _, _ = launch_on_gpu(tmp_path, ADAPTERS, "--steps", "2")
    memory = load(tmp_path / "logs").runs[0].ranks[0].memory

    assert ending == repr(SystemExit([memory.parameter_bytes, memory.job_peak_allocated_bytes]))
    assert memory.peak_allocated_bytes < 4 << 26


def test_the_search_for_models_keeps_nothing_alive():
    model, others = Net(), [torch.ones(1) for _ in range(1000)]
    references = [weakref.ref(one) for one in others]
    gc.collect()
    gc.disable()
    try:
        found = parameters_of_models(lambda one: one is model.head.weight)
        others.clear()
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()
    assert list(map(id, found)) == list(map(id, model.parameters()))
