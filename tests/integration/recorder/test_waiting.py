"""A live job under the launcher: it says who is stuck while ranks wait, takes that back, and ends nothing."""

import os
import signal
import subprocess

import pytest

from tests.support import paper_gpu
from tests.support.command_line import COMMAND
from tests.support.failures import SCRIPT, line_of, run_failing_job
from tests.support.logdirs import only_report
from tests.support.warm_python import warm_python

#: A wait is told after ten seconds, or half of this.
TIMEOUT_S = 120
RANKS = 'RANK=1 "$@" & RANK=0 "$@"; first=$?; wait $! && exit $first'


@pytest.fixture(scope="module")
def python():
    with warm_python({"OMP_NUM_THREADS": "1"}) as words:
        yield words


def start_and_await_the_warning(folder, python, pause_s):
    job = [*python, SCRIPT, "stuck", "--store", folder / "store", "--timeout-s", TIMEOUT_S, "--pause-s", pause_s]
    words = [
        *COMMAND,
        "run",
        "--logdir",
        folder / "run",
        "--skip",
        99,
        "--no-history",
        "--",
        "sh",
        "-c",
        RANKS,
        "-",
        *job,
    ]
    variables = {"WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    environment = os.environ | variables | {"PYTHONPATH": str(SCRIPT.parents[2])}
    launcher = subprocess.Popen(
        list(map(str, words)), env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    said = next(line for line in launcher.stderr if "The job is waiting" in line)
    assert f"step 8: rank 1 is still busy loading a batch at `{line_of('stuck')}`" in said
    return launcher


def test_a_slow_rank_is_named_while_the_others_wait_and_the_job_still_finishes(tmp_path, python):
    launcher = start_and_await_the_warning(tmp_path, python, pause_s=20)

    assert (launcher.wait(TIMEOUT_S), "hung" in launcher.stderr.read()) == (0, False)
    report = only_report(tmp_path / "run")
    assert (report.ending.status, report.ending.step, report.findings) == ("finished", 12, ())


def test_a_job_that_waits_is_running_until_a_signal_ends_it_there(tmp_path, python):
    launcher = start_and_await_the_warning(tmp_path, python, pause_s=600)
    waiting = only_report(tmp_path / "run")

    os.killpg(launcher.pid, signal.SIGTERM)

    assert (launcher.wait(TIMEOUT_S), "The job hung in step 8" in launcher.stderr.read()) == (-signal.SIGTERM, True)
    ended = only_report(tmp_path / "run")
    assert [(one.ending.status, one.findings[0].severity, one.ending.ranks) for one in (waiting, ended)] == [
        ("running", "warning", (1,)),
        ("hung", "critical", (1,)),
    ]


@paper_gpu.needs_paper_gpu
@pytest.mark.parametrize(
    ("handling", "pause_s", "expected"),
    [("0", 7, (0, "finished", None)), ("2", 600, (1, "hung", "stuck"))],
    ids=["the timeout is ignored", "the call is aborted and training runs on"],
)
@pytest.mark.thorough
def test_what_follows_nccls_timeout_hides_no_hang_and_makes_none(tmp_path, monkeypatch, handling, pause_s, expected):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", handling)
    if handling == "0":  # The watchdog holds up each later call while it waits, until that one times out too.
        monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "100")
    with warm_python(paper_gpu.preloading()) as python:
        arguments = ["stuck", "--timeout-s", 3, "--pause-s", pause_s]
        status = run_failing_job(tmp_path, python, 2, arguments, on_gpus=True, flags=["--skip", "99"])
    for dump in (tmp_path / "run").glob("nccl_trace*"):
        dump.unlink()

    ending = only_report(tmp_path / "run").ending
    assert (status, ending.status, ending.cause) == expected
    told = [line for line in (tmp_path / "job.log").read_text().splitlines() if "The job is waiting" in line]
    assert all("rank 1 is still busy loading a batch" in line for line in told)


@pytest.mark.parametrize("fault", ["batch_fewer", "skipped_backward", "lone_forward", "lone_call", "unused"])
def test_with_the_advised_fix_the_job_finishes(tmp_path, python, fault):
    status = run_failing_job(tmp_path, python, 2, [fault, "--fixed", "--timeout-s", 60], flags=["--skip", "99"])
    ending = only_report(tmp_path / "run").ending
    assert (status, ending.status, ending.cause) == (0, "finished", None)


FULL_CACHE = """
import sys, torch, torch.distributed as dist
from torch._C._distributed_c10d import HashStore

card = {"device_id": torch.device("cuda", 0)} if sys.argv[1] == "device_id" else {}
dist.init_process_group("nccl", store=HashStore(), rank=0, world_size=1, **card)
metric = torch.zeros(1, device="cuda")
torch.empty(torch.cuda.mem_get_info()[0] - (64 << 20), dtype=torch.uint8, device="cuda")
if sys.argv[1] == "empty_cache":
    torch.cuda.empty_cache()
dist.all_reduce(metric)
dist.destroy_process_group()
"""


@paper_gpu.needs_paper_gpu
@pytest.mark.thorough
def test_nccl_finds_no_room_beside_the_cache_until_either_fix_is_applied(tmp_path):
    (script := tmp_path / "train.py").write_text(FULL_CACHE)
    endings = {}
    with warm_python(paper_gpu.preloading()) as python:
        for fix in ("none", "device_id", "empty_cache"):
            words = [*COMMAND, "run", "--logdir", tmp_path / fix, "--", *python, script, fix]
            status = subprocess.call(words, env=os.environ | paper_gpu.environment(tmp_path))
            endings[fix] = only_report(tmp_path / fix).ending.cause if status else "ran"
    assert endings == {"none": "nccl_memory", "device_id": "ran", "empty_cache": "ran"}


#: On the paper GPU a call without a partner never ends, so the abort stands in for NCCL letting it pass.
STRAY_BROADCAST = """\
import os, torch, torch.distributed as dist
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
values = torch.ones(8, device="cuda")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8, device="cuda"))
optimizer = torch.optim.SGD(model.parameters())
for _ in range(12):
    model(values).sum().backward()
    optimizer.step()
torch.cuda.synchronize()
if dist.get_rank() == 0:
    dist.broadcast(values, 0, async_op=True)
    dist.distributed_c10d._abort_process_group()
"""


@pytest.mark.thorough
@paper_gpu.needs_paper_gpu
def test_a_job_that_finishes_despite_a_stray_broadcast_is_told_of_it(tmp_path):
    (script := tmp_path / "train.py").write_text(STRAY_BROADCAST)
    words = [*COMMAND, "run", "--logdir", tmp_path / "run", "--", *paper_gpu.torchrun(2), script]

    subprocess.run(words, env=os.environ | paper_gpu.environment(tmp_path), check=True, timeout=3 * TIMEOUT_S)

    ending = only_report(tmp_path / "run").ending
    assert (ending.status, ending.cause, ending.call_ranks) == ("finished", "calls_differ", (0,))
