"""``ddp-buckets run`` on real commands. The differential tests have many more."""

import gzip
import json
import os
import pty
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from ddp_buckets_plugin import load
from ddp_buckets_plugin.recorder.launch.notes import Note, agree_to_go_on
from tests.support import framework_job
from tests.support.command_line import COMMAND, ddp_buckets
from tests.support.gloo import run_ranks

ROOT = Path(__file__).parents[3]
RUN = [*COMMAND, "run", "--logdir", "logs", "--"]
PYTHON = [sys.executable, "-c"]
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def start(folder, *command, launcher=RUN, variables=None, **options):
    environment = {**os.environ, **ENVIRONMENT, **(variables or {})}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    return subprocess.Popen([*launcher, *map(str, command)], cwd=folder, env=environment, **options)


def finish(process):
    stdout, stderr = process.communicate()
    return process.returncode, stdout, stderr


def running_in(folder):
    processes = psutil.process_iter(["cwd", "cmdline"])
    return [each.info["cmdline"] for each in processes if each.info["cwd"] == str(folder) and each.info["cmdline"]]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.thorough
def test_each_rank_of_accelerate_leaves_one_trace_with_the_reducers_buckets_and_the_same_weights(tmp_path):
    # Its way of starting ranks on GPUs. On the CPU it would otherwise need MPI.
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--gpu_ids=0,1", "--num_processes=2"]
    launcher += ["--main_process_port", free_port()]
    status, _, messages = finish(start(tmp_path, *launcher, framework_job.__file__, "accelerate"))

    assert status == 0, messages
    truths = [json.loads((tmp_path / f"truth{rank}.json").read_text()) for rank in (0, 1)]
    (run,) = load(tmp_path / "logs").runs
    assert [file.name[:5] for file in sorted((tmp_path / "logs").glob("*.gz"))] == ["rank0", "rank1"]
    assert [bucket.bytes for bucket in run.buckets.observed] == truths[0]["buckets"] != [sum(truths[0]["buckets"])]
    assert (run.buckets.cap.source, run.problems, run.record_gaps) == ("recorded", (), ())
    assert [truth["weights"] for truth in truths] == run_ranks(framework_job.by_hand, 2)
    assert messages.splitlines()[-3:] == [
        "DDP Buckets: ranks 0 and 1 wrote traces of steps 20–24 to logs",
        f"DDP Buckets: {run.verdict}",
        "DDP Buckets: open the tab with `tensorboard --logdir logs`, or read `ddp-buckets report logs`.",
    ]


#: Forks its ranks, which saves importing torch again. The parent and a helper train too, outside the group.
FORKING_JOB = """\
import os, sys, time
import torch
assert "torch._dynamo" not in sys.modules, "in torch 2.3 that fixes the visible GPUs"
import torch.distributed as dist, torch.multiprocessing as mp
from tests.support.ddp_jobs import Net, train_step

def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(steps):
        train_step(model, optimizer)

def rank_main(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    mp.start_processes(lambda _: train(Net(), 8), start_method="fork")
    train(torch.nn.parallel.DistributedDataParallel(Net()), int(sys.argv[1]))
    dist.barrier()
    exec(sys.argv[2])

train(Net(), 8)
mp.start_processes(rank_main, nprocs=2, start_method="fork")
"""


def test_it_follows_the_ranks_that_a_script_starts_and_nothing_else(tmp_path):
    (tmp_path / "train.py").write_text(FORKING_JOB)

    status, _, messages = finish(start(tmp_path, sys.executable, "train.py", 4, ""))

    assert status == 0, messages
    assert [file.name[:5] for file in sorted((tmp_path / "logs").glob("*.gz"))] == ["rank0", "rank1"]
    assert "ranks 0 and 1 wrote traces of steps 2 and 3" in messages
    assert "no trace" not in messages


def test_a_job_that_crashes_keeps_its_status_and_output_and_each_rank_is_accounted_for(tmp_path):
    ending = "print('last words', flush=True) if rank else time.sleep(600); 1 / 0"

    status, output, messages = finish(start(tmp_path, *PYTHON, FORKING_JOB, 2, ending))

    assert (status, output, running_in(tmp_path)) == (1, "last words\n", [])
    assert "ZeroDivisionError" in messages
    assert "rank 0: the process was killed before the end of the window" in messages
    assert "rank 1: the script ended after 2 steps, before the window, so there is no trace. Pass --skip 1" in messages
    assert "The job crashed in step 2: rank 1 raised `ZeroDivisionError`" in messages
    assert list(tmp_path.glob("logs/*.gz")) == []


def test_a_job_that_fails_after_its_window_gets_no_all_clear(tmp_path):
    status, _, messages = finish(start(tmp_path, *PYTHON, FORKING_JOB, 9, "time.sleep(5); 1 / 0"))

    assert (status, "wrote traces of steps 2–6" in messages) == (1, True)
    (report,) = load(tmp_path / "logs").runs
    assert report.verdict.startswith("The job crashed in step 9")
    assert (report.verdict in messages, report.buckets.summary in messages) == (True, False)


LISTENER = """\
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready", flush=True)
while (number := signal.sigwaitinfo(signal.valid_signals()).si_signo) != signal.SIGTERM:
    print(number, flush=True)
sys.exit(7)
"""


def test_signals_are_passed_on_and_the_job_decides_what_they_mean(tmp_path):
    process = start(tmp_path, *PYTHON, LISTENER, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    process.stdout.readline()
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        process.send_signal(number)
        assert int(process.stdout.readline()) == number
    process.terminate()
    assert finish(process)[:2] == (7, "")


def test_ctrl_c_reaches_the_job_once(tmp_path):
    keyboard, terminal = pty.openpty()

    def take_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.close(os.open(os.ttyname(0), os.O_RDWR))

    process = start(tmp_path, *PYTHON, LISTENER, stdin=terminal, start_new_session=True, preexec_fn=take_terminal)
    process.stdout.readline()
    # Held back, so that a second SIGINT could not merge with the first.
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    os.write(keyboard, b"\x03")
    assert int(process.stdout.readline()) == signal.SIGINT
    process.terminate()
    process.send_signal(signal.SIGCONT)
    assert finish(process)[:2] == (7, "")


#: Leaves what a rank does that is killed while it compresses its trace.
HALF_WRITTEN = """\
import os, pathlib
from ddp_buckets_plugin.recorder.launch.notes import Note, agree_to_go_on, TraceFile
scratch = pathlib.Path(os.environ["PYTHON_DDP_BUCKETS_SCRATCH"])
Note(rank=0, trains=True, traces=[TraceFile("rank0.1.pt.trace.json.gz", 20, 5)]).write(scratch)
(scratch / "rank0.1.pt.trace.json").write_text('{"traceEvents": []}')
os.mkdir("logs")
pathlib.Path(f"logs/.rank0.1.pt.trace.json.gz.1.{os.getpid()}.part").touch()
"""


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["the launcher", "its group"])
def test_after_sigkill_the_job_is_gone_and_a_half_written_trace_is_finished(tmp_path, tmp_path_factory, kill):
    variables = {"TMPDIR": str(temporary := tmp_path_factory.mktemp("temporary"))}
    process = start(tmp_path, *PYTHON, HALF_WRITTEN + LISTENER, variables=variables, start_new_session=True)
    process.stdout.readline()
    kill(process.pid, signal.SIGKILL)
    # Its output ends only when all of its processes have.
    assert (finish(process)[0], list(temporary.iterdir())) == (-signal.SIGKILL, [])
    assert [gzip.decompress(file.read_bytes()) for file in (tmp_path / "logs").glob("*.gz")] == [b'{"traceEvents": []}']


def test_sigterm_while_the_traces_are_read_leaves_the_jobs_status(tmp_path):
    slow_reader = (
        "import sys, time; from ddp_buckets_plugin.cli import main, run\n"
        "run._verdict = lambda *_, **__: (print('reading', flush=True), time.sleep(600))\n"
        "sys.exit(main.main())"
    )
    launcher = [*PYTHON, slow_reader, "run", "--logdir", "logs", "--"]
    process = start(tmp_path, "sh", "-c", "mkdir logs; touch logs/rank0.1.pt.trace.json.gz", launcher=launcher)
    assert process.stdout.readline() == "reading\n"
    process.terminate()
    assert finish(process)[0] == 0


def test_a_script_without_a_first_line_runs_as_in_a_shell(tmp_path):
    (tmp_path / "start").write_text("echo $1; exit 6")
    (tmp_path / "start").chmod(0o755)
    assert finish(start(tmp_path, "./start", "word"))[:2] == (6, "word\n")


SURROUNDINGS = """\
import json, os, signal, sitecustomize, sys
seen = [sys.argv, sys.path, sitecustomize.__file__, input(), os.read(int(sys.argv[1]), 9).decode()]
seen += [str(signal.getsignal(signal.SIGHUP)), list(signal.pthread_sigmask(signal.SIG_BLOCK, []))]
print(json.dumps([seen, {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}]))
"""


def test_the_job_keeps_its_sitecustomize_arguments_input_descriptors_signals_and_environment(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os\nos.environ['CUSTOMISED_IN'] = str(os.getpid() > 0)")
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    reader, writer = os.pipe()
    results = []
    for launcher in ([], RUN):
        os.write(writer, b"piped")
        command = ["nohup", *launcher, *PYTHON, SURROUNDINGS, reader, "--logdir", "--", "-h"]
        variables = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
        process = start(tmp_path, *command, launcher=[], variables=variables, stdin=subprocess.PIPE, pass_fds=[reader])
        results.append(json.loads(process.communicate("typed\n")[0]))
    assert results[1] == results[0]
    assert results[1][0][2:5] == [str(tmp_path / "sitecustomize.py"), "typed", "piped"]


def noting(*notes):
    """A command that leaves the notes of ranks on another host."""
    code = "import os, pathlib\nfrom ddp_buckets_plugin.recorder.launch.notes import Note, agree_to_go_on\n"
    code += "scratch = pathlib.Path(os.environ['PYTHON_DDP_BUCKETS_SCRATCH'])\n"
    return [
        *PYTHON,
        code + "".join(f"{note!r}.write(scratch)\n" for note in notes),
    ]


@pytest.mark.parametrize(
    ("command", "status", "reason"),
    [
        (["sh", "-c", "exit 3"], 3, "started no Python on this host that read our `PYTHONPATH`"),
        ([sys.executable, "-I", "-c", ""], 0, "`python -I`, `-E` and `-S` ignore it"),
        ([*PYTHON, "import absent"], 1, "no process that kept our `PYTHONPATH` imported torch"),
        ([*PYTHON, "import torch"], 0, "no process on this host joined a process group or built an optimizer"),
        (noting(Note(host="far", rank=1, world_size=4, has_ended=True)), 0, "nothing was heard of ranks 0, 2 and 3"),
        (["./absent"], 127, "cannot run ./absent: No such file"),
        (["/dev/null"], 126, "cannot run /dev/null: Permission denied"),
    ],
)
def test_when_nothing_is_recorded_the_reason_is_given(tmp_path, command, status, reason):
    result = finish(start(tmp_path, *command))
    assert (result[:2], list(tmp_path.iterdir())) == ((status, ""), [])
    assert reason in result[2]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Name the job's command"),
        (["--logdir", "memory://logs", "true"], "only to local folders"),
        (["--skip=-1"], "from 0"),
    ],
)
def test_bad_usage_exits_with_2(tmp_path, words, cause):
    result = ddp_buckets("run", "--logdir", tmp_path, *words)
    assert (result.status, list(tmp_path.iterdir())) == (2, [])
    assert cause in result.stderr


def test_the_first_rank_to_reach_a_step_decides_whether_the_window_takes_it(tmp_path):
    decisions = [agree_to_go_on(tmp_path, step, own) for step, own in ((3, True), (3, False), (4, False), (4, True))]

    assert decisions == [True, True, False, False]
    assert agree_to_go_on(tmp_path / "on another host", 4, own=True)


@pytest.mark.thorough
def test_a_watched_process_that_never_trains_ends_without_a_complaint(tmp_path):
    words = [*COMMAND, "run", "--logdir", tmp_path, "--watch-startup", "--", sys.executable, "-c", "import torch"]

    finished = subprocess.run(words, capture_output=True, text=True, check=True)

    assert ("torch was imported" in finished.stderr, "stopped watching" in finished.stderr) == (True, False)
