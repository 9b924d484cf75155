"""The launcher. One test starts it under the real torchrun; the others call it in ranks that have torch loaded."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ddp_buckets_plugin import load
from ddp_buckets_plugin.model.record import RecordedContext
from ddp_buckets_plugin.recorder.launcher import main
from ddp_buckets_plugin.records.codec import decode_record
from tests.support.fake_cuda import build_driver
from tests.support.gloo import run_ranks
from tests.support.launching import ADAM, FORWARD, LOOP, SETUP, events_by_step, launch, launch_here, traces_in
from tests.support.layouts import reported

ROOT = Path(__file__).parents[3]

WHOLE_SCRIPT = f"""\
import atexit, json, os, pickle, sys
import torch.distributed as dist
import neighbour

class Local: pass

dist.init_process_group("gloo")
{LOOP.format(5)}
facts = [sys.argv, __name__, __file__, sys.path[0], reducer_buckets(ddp)]
out = open(f"facts{{dist.get_rank()}}.json", "w")
atexit.register(lambda: (pickle.dumps(Local()), json.dump(facts, out), out.close()))
os.chdir("..")
dist.barrier()
dist.destroy_process_group()
"""


def test_under_torchrun_the_script_runs_as_it_would_alone_and_the_report_has_the_reducers_buckets(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "neighbour.py").touch()
    (tmp_path / "code" / "train.py").write_text(WHOLE_SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "-m", "ddp_buckets_plugin.run"]
    arguments = ["code/train.py", "--logdir", "its own", "--steps=9", "-h"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*command, "--logdir", "logs", *arguments], cwd=tmp_path, env=environment, check=True)

    *facts, buckets = json.loads((tmp_path / "facts1.json").read_text())
    assert facts == [arguments, "__main__", str(tmp_path / "code" / "train.py"), str(tmp_path / "code")]
    (run,) = load(tmp_path / "logs").runs
    assert reported(run.buckets.observed) == list(map(tuple, buckets))
    assert ([rank.rank for rank in run.ranks], run.buckets.cap.source) == ([0, 1], "recorded")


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
    assert [step for step, passes in events_by_step(trace, FORWARD).items() if passes] == [2, 3]
    assert "wrote 2 steps" in messages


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
    assert messages.count("a profiler of its own") == 1


def test_training_goes_on_when_profiling_fails(tmp_path):
    script = (
        "import torch\ntorch.profiler.profile.export_chrome_trace = None\n" + LOOP.format(9) + "raise SystemExit(0)"
    )
    ending, messages, traces = launch(tmp_path, script)
    assert (ending, traces) == ("SystemExit(0)", [])
    assert messages.count("profiling failed") == 1


STRAY_SCRIPT = f"""\
import pickle
from tests.support.fake_cuda import FakeCuda
cuda = FakeCuda()
cuda.contexts.add(1)
class Checkpoint:
    def __reduce__(self): return eval, ("__import__('__main__').cuda.contexts.add(0)",)
saved = pickle.dumps(Checkpoint())
def resume():
    return pickle._loads(saved)
resume()
{LOOP.format(4)}"""


def test_the_start_up_watch_names_the_scripts_line_and_the_library_call(tmp_path):
    ending, messages, (trace,) = launch(tmp_path, STRAY_SCRIPT, "--watch-startup")
    contexts = [gpu.context for gpu in decode_record(trace["ddp_buckets"]).gpus]
    assert ending is None
    assert contexts[:2] == [
        RecordedContext(stage="startup", iteration=0, location="train.py:9", call="pickle._loads"),
        RecordedContext(stage="startup", iteration=0, location="train.py:4", call="set.add"),
    ]
    assert "a context on GPU 0 first appeared at train.py:9, in pickle._loads" in messages


BARRIER_SCRIPT = f"""\
import ctypes, torch.distributed as dist
from tests.support.fake_cuda import FakeCuda
cuda, driver = FakeCuda(), ctypes.CDLL("libcuda.so.1")
group = dist.group.WORLD
type(group).barrier = staticmethod(eval(compile("lambda opts: driver.make_context(0) and None", "<C++>", "eval")))
dist.barrier()
cuda.contexts.update((0, 1))
from ddp_buckets_plugin.recorder.recording import Recorder
Recorder.model_device = 1
{LOOP.format(4)}"""


def test_a_barrier_is_named_through_its_decorator_though_torch_cuda_is_not_yet_initialised(tmp_path):
    build_driver(tmp_path, "NORMAL", "libcuda.so.1")
    ending, messages, _ = launch(tmp_path, BARRIER_SCRIPT, "--watch-startup")
    assert ending is None
    assert "GPU 0 first appeared at train.py:6, in torch.distributed.distributed_c10d.barrier" in messages
    (finding,) = [finding for finding in load(tmp_path / "logs").runs[0].findings if finding.id == "extra-context"]
    assert "`torch.cuda.set_device(local_rank)`" in finding.fix


ON_GPU_1 = """\
import torch
from ddp_buckets_plugin.recorder.recording import Recorder
from tests.support.fake_cuda import FakeCuda
cuda = FakeCuda()
cuda.contexts.update((0, 1))
Recorder.model_device = 1
"""


def test_the_record_has_the_scripts_current_device_and_not_the_one_that_the_window_closes_on(tmp_path):
    _, _, (trace,) = launch(tmp_path, ON_GPU_1 + "cuda.current = 0\n" + LOOP.format(4))
    record = decode_record(trace["ddp_buckets"])
    assert (record.model_device, record.current_device) == (1, 0)


CUDA_BUILD = """\
import torch
from torch.profiler import ProfilerActivity
from tests.support.fake_cuda import FakeCuda
cuda = FakeCuda()
torch.cuda.is_available = lambda: True
torch.autograd._supported_activities = lambda: {ProfilerActivity.CPU, ProfilerActivity.CUDA}
"""


def test_a_job_on_the_cpu_of_a_host_with_gpus_is_profiled_without_touching_them(tmp_path):
    script = CUDA_BUILD + LOOP.format(8) + "raise SystemExit(cuda.misuses)"
    ending, _, traces = launch(tmp_path, script)
    assert (ending, len(traces)) == ("SystemExit([])", 1)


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
    assert (ending, len(traces), messages.count("DDP Buckets")) == ("SystemExit([True, False, False])", 1, 1)


GRAPHS = f"""\
from tests.support.fake_cuda import FakeGraphs
graphs = FakeGraphs()
{LOOP.format("{}")}
step, other = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
for graph, work in ((step, lambda: train_step(ddp, optimizer)), (other, lambda: backward(ddp))):
    graph.capture_begin()
    work()
    graph.capture_end()
for _ in range(30):
    other.replay()
    step.replay()
raise SystemExit(graphs.misuses)"""


@pytest.mark.parametrize("steps_before_capture", [6, 11])
def test_each_replay_of_a_captured_step_is_a_step_and_no_window_closes_during_a_capture(tmp_path, steps_before_capture):
    ending, _, (trace,) = launch(tmp_path, GRAPHS.format(steps_before_capture))
    assert ending == "SystemExit([])"
    assert events_by_step(trace, "cudaGraphLaunch") == {step: ["cudaGraphLaunch"] * 2 for step in range(20, 25)}


@pytest.mark.parametrize(("seconds", "is_profiling"), [(100, True), (200, False)])
def test_a_window_in_which_steps_cease_does_not_stay_open(tmp_path, seconds, is_profiling):
    script = f"import time\n{LOOP.format(4)}time.monotonic = lambda now=time.monotonic: now() + {seconds}\n"
    script += "with torch.no_grad(): ddp(torch.ones(1, WIDTH))\nraise SystemExit(torch.autograd._profiler_enabled())"
    ending, messages, traces = launch(tmp_path, script)
    assert (ending, len(traces)) == (f"SystemExit({is_profiling})", 1)
    assert ("no training step ended for" in messages) != is_profiling


def launch_on_a_torch_that_cannot_be_followed(folder):
    pytest.MonkeyPatch().setattr("ddp_buckets_plugin.recorder.internals.after_joining_group", None)
    return launch_here(folder, ["--logdir", "logs", "train.py"])


def test_the_script_runs_when_the_launcher_cannot_follow_it(tmp_path):
    (tmp_path / "train.py").write_text(LOOP.format(3) + "raise SystemExit(7)")
    ((ending, messages),) = run_ranks(launch_on_a_torch_that_cannot_be_followed, 1, tmp_path)
    assert (ending, messages.count("the recorder failed to start")) == ("SystemExit(7)", 1)


def test_a_module_can_be_run(tmp_path, monkeypatch):
    (tmp_path / "trainer.py").write_text(LOOP.format(3) + "import sys; sys.exit((__name__, sys.argv[1:]))")
    monkeypatch.syspath_prepend(tmp_path)
    ((ending, _),) = run_ranks(launch_here, 1, tmp_path, ["--logdir", "logs", "--module", "trainer", "-x"])
    assert (ending, len(traces_in(tmp_path / "logs"))) == ("SystemExit('__main__', ['-x'])", 1)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--logdir", "logs"], "name the script"),
        (["--logdir", "logs", "absent.py"], "there is no script absent.py"),
        (["--logdir", "logs", "--steps", "0", __file__], "at least 1"),
        (["--logdir", "memory://logs", __file__], "only to local folders"),
        (["--logdir", f"{__file__}/logs", __file__], "cannot make the folder"),
    ],
)
def test_bad_usage_exits_with_2_before_the_script_starts(words, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert cause in capsys.readouterr().err
