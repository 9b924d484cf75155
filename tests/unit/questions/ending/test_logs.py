"""How a job ended, from made-up logs in the wordings of several releases and launchers."""

import gzip
import json

import msgspec
import pytest

from tests.support.crashes import SECRET, all_nccl, oom, prefixed, report_on, write_files
from tests.support.logdirs import reports_in

PROGRESS = "step 1 loss 0.5\n" * 60
TORCH = "/env/lib/python3.11/site-packages/torch"


def traceback(error, rank=None, root="<module>", inner=""):
    text = (
        f'Traceback (most recent call last):\n  File "/home/me/train.py", line 90, in {root}\n    main()\n'
        f'  File "/home/me/data.py", line 12, in load\n    read("{SECRET}")\n{inner}{error}\n'
    )
    return text if rank is None else prefixed(f"[rank{rank}]: ", text)


def torchrun(rank, code, ranks=3):
    closed = "".join(
        f"W0312 api.py:897] Sending process {70 + r} closing signal SIGTERM\n" for r in range(ranks) if r != rank
    )
    return (
        f"{closed}E0312 api.py:869] failed (exitcode: {code}) local_rank: {rank} (pid: {70 + rank}) of binary: python\n"
        f"Root Cause (first observed failure):\n[0]:\n  rank      : {rank} (local_rank: {rank})\n"
        f"  exitcode  : {code} (pid: {70 + rank})\n"
    )


def watchdog(rank, number=812, operation="ALLREDUCE", sizes=""):
    return (
        f"[E ProcessGroupNCCL.cpp:828] [Rank {rank}] Watchdog caught collective operation timeout: "
        f"WorkNCCL(SeqNum={number}, OpType={operation}, {sizes}Timeout(ms)=1800000) ran for 1800042 milliseconds\n"
    )


def dump_signal(rank, begun):
    return (
        f"[rank{rank}]:[E312 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump "
        f"signal due to a collective timeout from rank 1. Last enqueued NCCL work: {begun}, "
        "last completed NCCL work: 811.\n"
    )


def timeout_at(rank):
    return (
        f"[rank{rank}]:{watchdog(rank, sizes='NumelIn=9, NumelOut=9, ')}[rank{rank}]:[E ProcessGroupNCCL.cpp:1537] "
        f"[PG 0 Rank {rank}] Timeout at NCCL work: 812, last enqueued NCCL work: 815, last completed NCCL work: 811.\n"
    )


KEY_ERROR = f"KeyError: '{SECRET}'"
PEER_LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer"
NO_MODEL = (
    "RuntimeError: DDP expects same model across all ranks, but Rank 0 has 8 params, "
    "while rank 1 has inconsistent 0 params."
)
EXABYTE = "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory."
NO_ROOM = "DistBackendError: NCCL error in: NCCLUtils.hpp:317\nLast error:\nFailed to CUDA calloc 2097152 bytes"
CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"
LOGS = {
    "a DataLoader's worker is killed": (
        traceback("RuntimeError: DataLoader worker (pid(s) 7, 8) exited unexpectedly", 2) + torchrun(2, 1),
        ("crashed", "worker_died", (2,)),
    ),
    "gloo's timeout, as a second bucket meets it": (
        traceback("RuntimeError: Application timeout caused pair closure", 1) + torchrun(1, 1),
        ("hung", "timeout", ()),
    ),
    "the first to die only waited": (
        traceback(KEY_ERROR, 2) + traceback(PEER_LOST, 0) + torchrun(0, 1),
        ("crashed", "exception", (2,)),
    ),
    "an error before the timeouts": (
        traceback(KEY_ERROR, 2) + watchdog(0) + watchdog(1),
        ("crashed", "exception", (2,)),
    ),
    "a clean-up that fails too": (
        traceback(KEY_ERROR, 1, root="main") + prefixed("[rank1]: ", CHAINED) + traceback(PEER_LOST, 1),
        ("crashed", "exception", (1,)),
    ),
    "no labels": (traceback(KEY_ERROR) + torchrun(1, 1), ("crashed", "exception", (1,))),
    "mp.spawn": (
        "-- Process 2 terminated with the following error:\n" + traceback(KEY_ERROR, root="_wrap"),
        ("crashed", "exception", (2,)),
    ),
    "a rank that never made the call": (
        timeout_at(1) + timeout_at(2) + dump_signal(0, 811) + torchrun(1, -6),
        ("hung", "stuck", (0,)),
    ),
    "a rank whose watchdog had not fired yet": (
        timeout_at(1) + timeout_at(2) + dump_signal(0, 815) + torchrun(1, -6),
        ("hung", "link", ()),
    ),
    "a rank that is only silent": (watchdog(1) + watchdog(2) + torchrun(1, -6), ("hung", "timeout", ())),
    "calls that differ": (
        watchdog(0) + watchdog(1, operation="BROADCAST") + watchdog(2) + torchrun(0, -6),
        ("hung", "calls_differ", (1,)),
    ),
    "numbers that may be of different groups": (
        watchdog(0) + watchdog(1, number=44) + watchdog(2) + torchrun(0, -6),
        ("hung", "timeout", ()),
    ),
    "the first collective": (
        watchdog(0, 1, "ALLGATHER") + watchdog(1, 1, "ALLGATHER") + traceback(NO_MODEL) + torchrun(0, -6, ranks=2),
        ("hung", "first_collective", ()),
    ),
    "an exabyte after a timeout": (watchdog(1) + traceback(EXABYTE) + torchrun(1, 1), ("hung", "timeout", ())),
    "no room for NCCL": (traceback(NO_ROOM, 2) + torchrun(2, 1), ("crashed", "nccl_memory", (2,))),
    "a watchdog that is stuck itself": (
        "[rank1]:[F ProcessGroupNCCL.cpp:1306] [Rank 1] ProcessGroupNCCL's watchdog got stuck for 600 seconds\n"
        + torchrun(1, -6),
        ("hung", "timeout", ()),
    ),
    "SIGKILL": (torchrun(2, -9), ("crashed", "killed", (2,))),
    "a caught error, and SIGKILL": (traceback(KEY_ERROR) + PROGRESS + torchrun(2, -9), ("crashed", "killed", (2,))),
    "Slurm's time limit": (
        "slurmstepd: error: *** JOB 41 ON n0 CANCELLED AT 2026-03-12T09:41:07 DUE TO TIME LIMIT ***\n",
        ("stopped", None, ()),
    ),
    "Ctrl-C": (traceback("KeyboardInterrupt", 0), ("stopped", None, ())),
    "a second start": (
        traceback(KEY_ERROR, 0) + torchrun(0, 1) + "Setting OMP_NUM_THREADS environment variable\n" + torchrun(1, -9),
        ("crashed", "killed", (1,)),
    ),
}


@pytest.mark.parametrize("name", LOGS)
def test_the_first_fault_counts_and_no_text_is_kept(tmp_path, name):
    text, expected = LOGS[name]

    report = report_on(tmp_path, PROGRESS + text)

    assert (report.ending.status, report.ending.cause, report.ending.ranks) == expected
    assert [one.id for one in report.findings] == {"hung": ["hang"], "crashed": ["crash"]}.get(expected[0], [])
    assert not any(word in msgspec.json.encode(report).decode() for word in (SECRET, "/home/me"))


@pytest.mark.parametrize(
    "text",
    [
        traceback(KEY_ERROR) + PROGRESS,
        traceback(KEY_ERROR, root="main"),
        traceback(KEY_ERROR, 1, root="main") + prefixed("[rank1]: ", PROGRESS),
        traceback(KEY_ERROR, 1) + "E0312 api.py:869] failed (exitcode: 1) local_rank: 1\n" + PROGRESS * 9,
    ],
    ids=["printed and survived", "logged by a handler", "logged under a rank's label", "restarted by torchrun"],
)
def test_an_error_that_the_job_went_on_from_is_no_crash(tmp_path, text):
    report = report_on(tmp_path, all_nccl() + text)

    assert (report.ending.status, report.findings) == ("unknown", ())


def test_a_loaders_error_is_placed_in_its_worker(tmp_path):
    inner = f'  File "{TORCH}/utils/data/dataloader.py", line 701, in __next__\n    data.reraise()\n'
    original = (
        'Original Traceback (most recent call last):\n  File "/home/me/set.py", line 7, in __getitem__\nKeyError: 3'
    )
    error = f"KeyError: Caught KeyError in DataLoader worker process 0.\n{original}"

    ending = report_on(tmp_path, traceback(error, 1, inner=inner)).ending

    assert (ending.error, ending.line, ending.via) == ("KeyError", "set.py:7", "input")


def test_only_the_latest_of_slurms_jobs_counts(tmp_path):
    logs = {"slurm-9.out": traceback(KEY_ERROR, 1), "slurm-10.out": PROGRESS + all_nccl()}

    assert report_on(tmp_path, logs).ending.status == "unknown"


CRASH = PROGRESS + traceback(oom().strip(), 1)


def test_a_job_that_ran_out_of_memory_and_was_submitted_again_has_not_crashed(tmp_path):
    report = report_on(tmp_path, {"slurm-9.out": CRASH, "slurm-10.out": PROGRESS + all_nccl()})

    assert report.ending.status == "unknown"
    assert [(one.id, one.severity) for one in report.findings] == [("out-of-memory", "warning")]


def as_docker_writes(text):
    lines = text.splitlines(keepends=True)
    return "".join(json.dumps({"log": line, "stream": "stderr"}, separators=(",", ":")) + "\n" for line in lines)


def cut_at(width, text):
    return "".join(f"{line[at : at + width]}\n" for line in text.splitlines() for at in range(0, len(line), width))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *((name, CRASH) for name in ("output", "log", "train.log.2026-01-01", "screenlog.0")),
        ("train.log.gz", gzip.compress(CRASH.encode())),
        ("9f3a-json.log", as_docker_writes(CRASH)),
        ("pod.log", prefixed("[pod/trainer-0/main] 2026-03-12T09:41:07.1Z ", CRASH)),
        ("ray.log", prefixed("\x1b[36m(RayTrainWorker pid=812, ip=10.0.0.7)\x1b[0m ", CRASH)),
        *((f"width{width}.log", cut_at(width, CRASH)) for width in (48, 80, 132)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_log_is_read_under_other_names_and_wrappings(tmp_path, name, data):
    (report,) = reports_in(write_files(tmp_path, {name: data})).values()

    failure = report.memory.out_of_memory[0]
    assert (failure.rank, failure.cause, report.ending.status) == (1, "too_large", "crashed")


@pytest.mark.parametrize(
    ("phrase", "words"),
    [("invalid device ordinal", "no more ranks on a host"), ("misaligned address", "CUDA_LAUNCH_BLOCKING")],
)
def test_a_gpu_that_does_not_exist_is_not_treated_as_a_kernels_fault(tmp_path, phrase, words):
    log = traceback(f"torch.AcceleratorError: CUDA error: {phrase}", 2) + torchrun(2, 1)

    (finding,) = report_on(tmp_path, {"train.log": log}).findings

    assert words in finding.fix


@pytest.mark.parametrize(
    "words",
    [
        "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000",
        "Multiple Ranks are using the same GPU/Partition. Set NCCL_MULTI_RANK_GPU_ENABLE=1 to enable this",
    ],
)
def test_two_ranks_on_one_gpu_are_told_from_a_failed_network_in_each_of_nccls_wordings(tmp_path, words):
    error = f"DistBackendError: NCCL error in: NCCLUtils.cpp:92\nncclInvalidUsage: invalid usage\nLast error:\n{words}"

    assert report_on(tmp_path, traceback(error, 1) + torchrun(1, 1)).ending.cause == "same_gpu"


@pytest.mark.parametrize("ranks", [1, 2])
def test_ranks_that_timed_out_while_joining_are_not_said_to_wait_in_a_collective(tmp_path, ranks):
    inner = f'  File "{TORCH}/distributed/distributed_c10d.py", line 2553, in init_process_group\n    helper()\n'
    error = "torch.distributed.DistStoreError: wait timeout after 2000ms, keys: /default_pg/0//cpu//0/1"
    log = "".join(traceback(error, rank, inner=inner) for rank in range(ranks)) + torchrun(0, 1, ranks)

    (finding,) = report_on(tmp_path, log).findings

    assert finding.title.endswith("not all ranks joined the process group")
    assert "`MASTER_ADDR`" in finding.fix
