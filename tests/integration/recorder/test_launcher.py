"""The launcher's windows, in ranks that have torch loaded already."""

import json
import re

import pytest

from ddp_buckets_plugin import load
from ddp_buckets_plugin.records.codec import decode_record
from tests.support.gloo import run_ranks
from tests.support.launching import (
    ADAM,
    FORWARD,
    GPU_LOOP,
    LOOP,
    SETUP,
    events_by_step,
    launch,
    launch_here,
    launch_on_gpu,
    record_in,
)
from tests.support.paper_gpu import needs_paper_gpu


@pytest.mark.parametrize(
    ("length", "options", "steps"),
    [
        (30, [], range(20, 25)),
        (25, [], range(20, 25)),
        (24, [], range(2, 7)),
        (9, [], range(2, 7)),
        (40, ["--steps", "12"], range(25, 37)),
        (30, ["--skip", "0", "--steps", "1"], [0]),
        (30, ["--skip", "6", "--steps", "2"], [6, 7]),
    ],
)
def test_the_window_holds_whole_steps_and_by_default_steady_ones_if_the_job_has_them(tmp_path, length, options, steps):
    ending, _, (trace,) = launch(tmp_path, LOOP.format(length), *options)
    assert ending is None
    assert events_by_step(trace, "Optimizer.step") == {step: ["Optimizer.step#Adam.step"] for step in steps}
    assert decode_record(trace["ddp_buckets"]).optimizer == "Adam"


STYLES = {
    "accumulation": (
        SETUP + ADAM + "for _ in range(5): backward(ddp); backward(ddp); backward(ddp); optimizer.step()",
        [FORWARD] * 3 + ["Optimizer.step#Adam.step"],
    ),
    "two optimizers": (
        SETUP + ADAM + "other = torch.optim.SGD(ddp.parameters())\n"
        "for _ in range(5): backward(ddp); optimizer.step(); other.step()",
        [FORWARD, "Optimizer.step#Adam.step", "Optimizer.step#SGD.step"],
    ),
    "nested optimizers": (
        SETUP + "from torch.distributed.optim import ZeroRedundancyOptimizer as Zero\n"
        "optimizer = Zero(ddp.parameters(), torch.optim.SGD)\n"
        "for _ in range(5): backward(ddp); optimizer.step()",
        [FORWARD, "Optimizer.step#ZeroRedundancyOptimizer.step", "Optimizer.step#SGD.step"],
    ),
    "an optimizer that takes over": (
        SETUP + ADAM + "other = torch.optim.SGD(ddp.parameters())\n"
        "for n in range(6): backward(ddp); (optimizer if n < 2 else other).step()",
        [FORWARD, "Optimizer.step#SGD.step"],
    ),
    "a subclass that calls its parent": (
        SETUP + "class Mine(torch.optim.SGD):\n  def step(self): super().step()\n"
        "torch.optim.SGD(ddp.parameters()); optimizer = Mine(ddp.parameters())\n"
        "for _ in range(5): backward(ddp); optimizer.step()",
        [FORWARD] + ["Optimizer.step#Mine.step"] * 2,
    ),
    "a new optimizer in each step": (
        SETUP + "for _ in range(5): backward(ddp); torch.optim.SGD(ddp.parameters()).step()",
        [FORWARD, "Optimizer.step#SGD.step"],
    ),
    "optimizers inside the backward pass": (
        SETUP + "for p in ddp.parameters():\n"
        "  p.register_post_accumulate_grad_hook(lambda _, own=torch.optim.SGD([p]): own.step())\n"
        "for _ in range(5): backward(ddp)",
        [FORWARD] + ["Optimizer.step#SGD.step"] * 12,
    ),
    "many optimizers": (
        SETUP + "many = [torch.optim.SGD(ddp.parameters()) for _ in range(40)]\n"
        "for _ in range(5): backward(ddp); [each.step() for each in many]",
        [FORWARD] + ["Optimizer.step#SGD.step"] * 40,
    ),
    "no optimizer": (SETUP + "for _ in range(6):\n  with ddp.no_sync(): backward(ddp)\n  backward(ddp)", [FORWARD] * 2),
    "no wrapper": (
        SETUP + "ddp = Net()\n" + ADAM + "for _ in range(5): backward(ddp); optimizer.step()",
        ["Optimizer.step#Adam.step"],
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_steps_are_found_in_any_style_of_loop(tmp_path, style):
    script, expected = STYLES[style]
    ending, _, (trace,) = launch(tmp_path, script, "--skip", "3", "--steps", "2")
    assert ending is None
    assert events_by_step(trace, (FORWARD, "Optimizer.step")) == {3: expected, 4: expected}


@pytest.mark.parametrize(
    ("last_line", "expected"),
    [("", None), ("raise SystemExit(7)", "SystemExit(7)"), ("1 / 0", "ZeroDivisionError('division by zero')")],
)
def test_a_script_that_ends_inside_the_window_keeps_its_ending_and_its_steps(tmp_path, last_line, expected):
    ending, messages, (trace,) = launch(tmp_path, LOOP.format(4) + last_line)
    assert ending == expected
    assert events_by_step(trace, FORWARD) == {2: [FORWARD], 3: [FORWARD]}
    assert "rank 0 wrote a trace of steps 2 and 3 to logs" in messages


@pytest.mark.parametrize(("steps", "advice"), [(2, "Pass --skip 1 or less"), (0, "without completing a training step")])
def test_a_script_that_ends_before_the_window_is_told_so(tmp_path, steps, advice):
    ending, messages, traces = launch(tmp_path, LOOP.format(steps))
    assert (ending, traces) == (None, [])
    assert advice in messages


@pytest.mark.parametrize("profiler", ["torch.profiler.profile()", "torch.autograd.profiler.profile(use_kineto=True)"])
@pytest.mark.parametrize(("steps_before", "our_traces"), [(0, 0), (1, 0), (4, 1)])
def test_the_scripts_own_profiler_takes_over_and_gets_the_record(tmp_path, profiler, steps_before, our_traces):
    script = LOOP.format(steps_before) + (
        f"with {profiler} as own:\n  for _ in range(8): train_step(ddp, optimizer)\nown.export_chrome_trace('own.json')"
    )
    ending, messages, traces = launch(tmp_path, script)
    own = json.loads((tmp_path / "own.json").read_text())
    assert (ending, len(traces)) == (None, our_traces)
    assert sum(event["name"] == FORWARD for event in own["traceEvents"]) == 8
    assert decode_record(own["ddp_buckets"]).iteration == steps_before + 8
    assert messages.count("(rank 0): the script starts a profiler of its own") == 1


@pytest.mark.parametrize("stage", ["prepare_trace", "start_trace", "stop_trace"])
def test_training_goes_on_when_profiling_fails(tmp_path, stage):
    script = f"import torch\ntorch.profiler.profile.{stage} = None\n{LOOP.format(27)}"
    ending, messages, traces = launch(tmp_path, script + "raise SystemExit(torch.autograd._profiler_enabled())")
    assert (ending, traces) == ("SystemExit(False)", [])
    assert messages.count("(rank 0): profiling failed") == 1


#: The steps of a job with this many small layers take about 150 MiB each to profile.
DEEP = """\
import torch
net = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(200)))
ddp, inputs = torch.nn.parallel.DistributedDataParallel(net), torch.ones(2, 4)
optimizer = torch.optim.SGD(net.parameters())
def train(steps):
    for _ in range(steps):
        for _ in range(3): ddp(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
def memory_mib(kind):
    return next(int(line.split()[1]) // 1024 for line in open("/proc/self/status") if line.startswith(kind))
train(1)
before_mib = memory_mib("VmRSS")
"""
GROWTH = "\nraise SystemExit(memory_mib('VmHWM') - before_mib)"


def growth_mib(ending):
    return int(re.fullmatch(r"SystemExit\((\d+)\)", ending)[1])


def test_a_window_that_would_not_fit_the_budget_is_shortened_and_says_so(tmp_path):
    ending, messages, (trace,) = launch(tmp_path, DEEP + "train(25)" + GROWTH, "--budget-mib", "500")
    assert list(events_by_step(trace, FORWARD)) in ([20, 21], [20, 21, 22])
    assert growth_mib(ending) < 500
    assert "the window is shortened to steps 20" in messages
    assert "training pauses while the profiler collects steps 20" in messages


def test_a_step_far_over_the_budget_is_not_profiled(tmp_path):
    ending, messages, traces = launch(tmp_path, DEEP + "train(4)" + GROWTH, "--budget-mib", "20")
    assert (traces, growth_mib(ending) < 20) == ([], True)
    assert "needs more host memory to profile than --budget-mib 20 allows" in messages


def test_a_step_that_fits_only_without_shapes_is_profiled_without_them(tmp_path):
    script = DEEP.replace("range(3)", "range(8)") + "train(21)"
    _, messages, (trace,) = launch(tmp_path, script, "--budget-mib", "280")
    (run,) = load(tmp_path / "logs").runs
    assert (events_by_step(trace, FORWARD), "without the tensors' shapes" in messages) == ({20: [FORWARD] * 8}, True)
    assert [bucket.bytes for bucket in run.buckets.observed] == [200 * (4 * 4 + 4) * 4]


def test_memory_that_the_job_itself_takes_does_not_shorten_the_window(tmp_path):
    script = (
        SETUP + ADAM + "kept = []\nfor _ in range(26): kept.append(torch.ones(5 << 20)); train_step(ddp, optimizer)"
    )
    _, messages, (trace,) = launch(tmp_path, script, "--budget-mib", "200")
    assert (list(events_by_step(trace, FORWARD)), "shortened" in messages) == ([20, 21, 22, 23, 24], False)


@pytest.mark.parametrize("model", ["ddp", "net"])
@pytest.mark.thorough
def test_a_long_evaluation_ends_the_window_within_the_budget_and_is_no_step(tmp_path, model):
    script = DEEP + f"train(2)\nwith torch.no_grad():\n  for _ in range(400): {model}(inputs)\ntrain(2)" + GROWTH
    ending, messages, (trace,) = launch(tmp_path, script, "--skip", "2", "--budget-mib", "300")
    assert (events_by_step(trace, FORWARD), growth_mib(ending) < 330) == ({2: [FORWARD] * 3}, True)
    assert "The window holds only step 2" in messages
    (run,) = load(tmp_path / "logs").runs
    assert run.summary.samples_per_step == 3 * 2


def test_a_job_that_goes_on_does_not_wait_for_its_early_trace(tmp_path):
    # The profiler's output goes into a pipe that only the job reads, and only after more training.
    script = (
        """\
import os, time
from ddp_buckets_plugin.recorder import profiling
save, pipes = profiling.save, []
def save_to_pipe(result, path):
    os.mkfifo(f"{path}.tmp")
    pipes.append(path)
    save(result, path)
profiling.save = save_to_pipe
"""
        + LOOP.format(7)
        + """\
while not pipes: time.sleep(0.01)
with open(f"{pipes[0]}.tmp") as pipe:
    text = pipe.read(1)
    for _ in range(5): train_step(ddp, optimizer)
    text += pipe.read()
while not pipes[0].exists(): time.sleep(0.01)
pipes[0].write_text(text)
"""
    )
    ending, _, (trace,) = launch(tmp_path, script)
    assert (ending, list(events_by_step(trace, FORWARD))) == (None, [2, 3, 4, 5, 6])


STRAY_SCRIPT = f"""\
import io, torch
def resume():
    return torch.ones(4, device="cuda:0")
resume()
{GPU_LOOP.format(4)}"""


@needs_paper_gpu
def test_the_start_up_watch_names_the_scripts_line_and_the_library_call(tmp_path):
    ending, messages, (trace,) = launch_on_gpu(tmp_path, STRAY_SCRIPT, "--watch-startup")
    stray = record_in(trace).gpus[0].context
    assert (ending, stray.stage, stray.location, stray.call) == (None, "startup", "train.py:3", "torch.ones")
    assert "a context on GPU 0 first appeared at train.py:3, in torch.ones" in messages
    assert "a context on GPU 1" not in messages


@needs_paper_gpu
def test_a_barrier_is_named_through_its_decorator_though_torch_cuda_is_not_yet_initialised(tmp_path):
    script = "import torch.distributed as dist\ndist.barrier()\n" + GPU_LOOP.format(4)
    ending, messages, _ = launch_on_gpu(tmp_path, script, "--watch-startup")
    assert ending is None
    assert "GPU 0 first appeared at train.py:2, in torch.distributed.distributed_c10d.barrier" in messages
    (finding,) = [finding for finding in load(tmp_path / "logs").runs[0].findings if finding.id == "extra-context"]
    assert "`torch.cuda.set_device(local_rank)`" in finding.fix


@needs_paper_gpu
def test_a_script_that_never_sets_its_device_gets_no_context_on_gpu_0(tmp_path):
    script = GPU_LOOP.format(27) + "raise SystemExit(torch._C._cuda_hasPrimaryContext(0))"
    ending, _, (trace,) = launch_on_gpu(tmp_path, script)
    assert (ending, record_in(trace).model_device, record_in(trace).current_device) == ("SystemExit(False)", 1, 0)


@needs_paper_gpu
def test_a_job_on_the_cpu_of_a_host_with_gpus_is_profiled_without_touching_them(tmp_path):
    # Adam would initialise CUDA itself, to ask whether a graph is being captured.
    script = LOOP.format(8).replace("Adam", "SGD")
    script += "raise SystemExit([torch.cuda.is_initialized(), torch._C._cuda_hasPrimaryContext(0)])"
    ending, _, traces = launch(tmp_path, script, gpus={})
    assert (ending, len(traces)) == ("SystemExit([False, False])", 1)


@needs_paper_gpu
@pytest.mark.parametrize(
    ("first_line", "is_attached", "timed_steps"),
    [("", False, 9), ("torch.version.cuda = '12.4'", True, 0), ("os.environ['TEARDOWN_CUPTI'] = '0'", True, 0)],
)
def test_cupti_is_detached_where_that_is_safe_and_else_no_step_counts_as_unprofiled(
    tmp_path, first_line, is_attached, timed_steps
):
    script = f"import os, torch\nfrom tests.support.paper_gpu import is_cupti_attached\n{first_line}\n"
    script += "before = dict(os.environ)\n" + GPU_LOOP.format(12) + "between = is_cupti_attached()\ntrain(15)\n"
    ending, _, (trace,) = launch_on_gpu(
        tmp_path, script + "raise SystemExit([between, is_cupti_attached(), os.environ == before])"
    )
    assert (ending, record_in(trace).unprofiled_steps) == (
        f"SystemExit({[is_attached, is_attached, True]})",
        timed_steps,
    )
    assert any(event.get("cat") == "kernel" for event in trace["traceEvents"])


@needs_paper_gpu
def test_when_cuptis_buffer_fills_the_steady_steps_that_fitted_are_kept_with_the_reason(tmp_path):
    # 1,000 more kernels make 3,000 records in each step, so the third overflows.
    script = GPU_LOOP.format(0) + "for _ in range(27):\n  for _ in range(1000): inputs.neg_()\n  train(1)"
    ending, messages, (trace,) = launch_on_gpu(tmp_path, script, cupti_records=11_000)
    (run,) = load(tmp_path / "logs").runs
    assert (ending, list(events_by_step(trace, FORWARD))) == (None, [20, 21])
    assert "buffer for GPU events filled in step 22" in messages
    assert "buffer for GPU events filled in step 22" in record_in(trace).gaps[0]
    assert [row.calls for row in run.ranks[0].communication if "all_reduce" in row.name] == [2]


WORKERS = """\
import sys
import torch
from torch.utils.data import DataLoader
def in_worker(_):
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    return sys.getprofile() is not None
# Its ranks are forked from a server, whose way of starting processes they would otherwise keep.
batches = iter(DataLoader(range(9), collate_fn=in_worker, num_workers=1, multiprocessing_context="fork"))
watched = [sys.getprofile() is not None, any(batches)]
{}
raise SystemExit([*watched, sys.getprofile() is not None])"""


@pytest.mark.parametrize("loop", [LOOP.format(3), STYLES["no wrapper"][0]], ids=["ddp", "no wrapper"])
def test_the_start_up_watch_leaves_workers_alone_and_ends_when_training_begins(tmp_path, loop):
    ending, messages, traces = launch(tmp_path, WORKERS.format(loop), "--watch-startup")
    assert (ending, len(traces), "start-up" in messages) == ("SystemExit([True, False, False])", 1, False)


GRAPHS = """\
import torch
net, inputs = torch.nn.Linear(64, 64, device="cuda"), torch.ones(8, 64, device="cuda")
optimizer = torch.optim.SGD(net.parameters())
def train():
    net(inputs).sum().backward()
    optimizer.step()
with torch.cuda.stream(stream := torch.cuda.Stream()):
    for _ in range({}): train()
step, other = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
with torch.cuda.graph(step, stream=stream): train()
with torch.cuda.graph(other, stream=stream): net(inputs)
for _ in range(30):
    other.replay()
    step.replay()
"""


@needs_paper_gpu
@pytest.mark.parametrize("steps_before_capture", [6, 7, 11])
def test_each_replay_of_a_captured_step_is_a_step_and_no_window_closes_during_a_capture(tmp_path, steps_before_capture):
    ending, _, (trace,) = launch_on_gpu(tmp_path, GRAPHS.format(steps_before_capture))
    assert ending is None
    assert events_by_step(trace, "cudaGraphLaunch") == {step: ["cudaGraphLaunch"] * 2 for step in range(20, 25)}


def launch_on_a_torch_that_cannot_be_followed(folder):
    pytest.MonkeyPatch().setattr("ddp_buckets_plugin.recorder.internals.after_joining_group", None)
    return launch_here(folder, ["--logdir", "logs", "train.py"])


def test_the_script_runs_when_the_launcher_cannot_follow_it(tmp_path):
    (tmp_path / "train.py").write_text(LOOP.format(3) + "raise SystemExit(7)")
    ((ending, messages),) = run_ranks(launch_on_a_torch_that_cannot_be_followed, 1, tmp_path)
    assert (ending, messages.count("cannot follow this process")) == ("SystemExit(7)", 1)


def test_a_rank_on_another_host_keeps_one_trace_and_speaks_for_itself(tmp_path):
    script = "import os\nos.rename(scratch := os.environ['PYTHON_DDP_BUCKETS_SCRATCH'], 'elsewhere')\n" + LOOP.format(
        27
    )
    _, messages, (trace,) = launch(tmp_path, script)
    assert list(events_by_step(trace, FORWARD)) == [20, 21, 22, 23, 24]
    assert "(rank 0): wrote steps 20–24 to" in messages
    assert "other hosts wrote traces of rank 0 to logs" in messages


def test_a_rank_that_evaluates_alone_ends_its_window_sooner_and_raises_no_alarm(tmp_path):
    script = LOOP.format(22) + "with torch.no_grad():\n"
    script += "  for _ in range(0 if dist.get_rank() else 9000): ddp.module(torch.ones(1, WIDTH))\n"
    (tmp_path / "train.py").write_text(script + "for _ in range(5): train_step(ddp, optimizer)")
    run_ranks(launch_here, 2, tmp_path, ["--logdir", "logs", "--budget-mib", "100", "train.py"])
    (run,) = load(tmp_path / "logs").runs
    assert (run.sync.status, [finding.id for finding in run.findings if finding.severity == "critical"]) == (
        "synced",
        [],
    )
