import gzip
import random
import socket
import struct
import textwrap
import traceback
import zlib

import pytest

from ddp_buckets_plugin.model.crash import NcclLog, OomMessage, SkippedOutput, Speaker
from ddp_buckets_plugin.model.ending import LoggedEnding
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.model.side_files import Capture
from ddp_buckets_plugin.model.units import GIB, MIB
from ddp_buckets_plugin.readers.job_log import BLOCK_BYTES, read_job_log
from ddp_buckets_plugin.readers.job_log.sieve import Sieve
from ddp_buckets_plugin.readers.job_log.tables import TABLE_BYTES
from tests.support.crashes import all_nccl, nccl, oom, prefixed, write_files
from tests.support.logdirs import only_report
from tests.support.nvidia_smi import stray_context_cards, table

OLD = (
    "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 3; 40.00 GiB total capacity; "
    "37.00 GiB already allocated; 1024.00 MiB free; "
)
NEW = oom(gpu=3, unused=1024, outside=1024)
#: All say the same.
WORDINGS = {
    "1.0": OLD + "1024.00 MiB cached)",
    "1.4": OLD + "38.00 GiB reserved in total by PyTorch)",
    "2.1": NEW.replace("capacity", "capacty"),
    "2.2": NEW,
    "2.3": NEW.replace("GPU 3", "GPU \x03"),
    "private pools": NEW.replace(
        "37.00 GiB is allocated by PyTorch, and 1024.00 MiB",
        "37.50 GiB is allocated by PyTorch, with 512.00 MiB allocated in private pools (e.g., CUDA Graphs), "
        "and 512.00 MiB",
    ),
    "from a web page": NEW.replace(" ", "\xa0"),
    "ROCm": NEW.replace("CUDA", "HIP"),
    "coloured": NEW.replace("torch.OutOfMemoryError: ", "\x1b[1;35mOutOfMemoryError\x1b[0m: \x1b[35m").replace(
        "2.00", "\x1b[1m2.00\x1b[0m"
    ),
    "after a progress bar": "\r 10%|#    |\r 20%|##   |" + NEW,
    "in JSON": '{"message": "' + NEW.strip() + '\\n", "code": 1}',
    **{f"wrapped at {width}": prefixed("[rank3]: ", textwrap.fill(NEW, width)) for width in (36, 44, 60, 80)},
}


def read(text, kind):
    data = text.encode()
    blocks = [data[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES)]
    return [item for item in read_job_log(blocks, "train.log", Limits()) if isinstance(item, kind)]


@pytest.mark.parametrize("text", WORDINGS.values(), ids=WORDINGS)
def test_every_wording_gives_the_same_figures(text):
    (message,) = read(f"step 1\n{text}\nstep 2\n", OomMessage)

    sizes = (message.requested_bytes, message.total_bytes, message.free_bytes, message.allocated_bytes)
    assert (message.gpu, *sizes, message.reserved_bytes) == (3, 2 * GIB, 40 * GIB, GIB, 37 * GIB, 38 * GIB)


@pytest.mark.parametrize(
    ("text", "kind", "requested_bytes"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 88.00 MiB. GPU \0", "allocator", 88 * MIB),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", "allocator", 1 << 60),
        (
            "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated     : 15.16 GiB\n"
            "Requested               : 512.00 KiB\nDevice limit            : 15.99 GiB\n"
            "Free (according to CUDA): 0 bytes",
            "allocator",
            512 << 10,
        ),
        ("torch.OutOfMemoryError: Allocation on device ", "allocator", None),
        ("RuntimeError: CUDA error: out of memory", "driver", None),
        ("a:1:1 [0] alloc.h:9 NCCL WARN Cuda failure 2 'out of memory'", "driver", None),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "driver", None),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes. Error code 12", "host", 4096),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.", "host", None),
    ],
)
def test_messages_with_few_figures(text, kind, requested_bytes):
    (message,) = read(text, OomMessage)

    assert (message.kind, message.requested_bytes, message.caught) == (kind, requested_bytes, False)


@pytest.mark.parametrize(
    "text",
    [
        "If you see CUDA out of memory, lower the batch.",
        '    if "out of memory" in str(error):',
        "Detected 0 oom-kill events",
    ],
)
def test_talk_of_running_out_is_no_message(text):
    assert read(text, OomMessage) == []


@pytest.mark.parametrize(
    ("prefix", "speaker"),
    [
        ("[rank12]: ", Speaker(rank=12)),
        ("[default2]:[rank10]: ", Speaker(rank=10, task=2)),
        ("[rank2]:[rank10]: ", Speaker(rank=10)),  # `torchrun --role rank --tee 3` puts the local rank first.
        (" 3: ", Speaker(task=3)),
        ("[1,5]<stderr>:", Speaker(rank=5)),
        ("node7: [rank9]: ", Speaker(rank=9, host="node7")),
        ("2026-03-03T10:15:02.123Z [rank1]: ", Speaker(rank=1)),
        ("Epoch 1:  4%|  | 4/99 [rank6]: ", Speaker(rank=6)),
    ],
)
def test_a_launchers_prefix_tells_whose_message_it_is(prefix, speaker):
    assert [message.speaker for message in read(prefix + oom(), OomMessage)] == [speaker]


def test_two_ranks_that_write_into_one_line_are_told_apart():
    text = "[rank0]: " + oom(requested=1024).strip() + "[rank1]: " + oom(gpu=1)

    assert [(m.speaker.rank, m.gpu, m.requested_bytes) for m in read(text, OomMessage)] == [
        (0, 0, GIB),
        (1, 1, 2 * GIB),
    ]


def test_a_process_has_the_rank_of_its_largest_communicator():
    text = (
        nccl(1, world_size=2, first_pid=706) + nccl(7, world_size=8, per_host=8) + nccl(0, world_size=2, first_pid=707)
    )

    (log,) = read(text, NcclLog)

    assert [(process.pid, process.rank, process.gpu) for process in log.processes] == [(707, 7, 7)]


def test_the_tables_of_two_hosts_that_print_at_once_are_told_apart():
    printed = (prefixed(f"node{n}: ", table(stray_context_cards(10 * n, 10 * n + 1))).splitlines() for n in (1, 2))
    text = "".join(f"{one}\nstep 5 | loss 0.3\n{other}\n" for one, other in zip(*printed, strict=True))

    pids = {c.host: [[row.pid for row in gpu.processes] for gpu in c.samples[0]] for c in read(text, Capture)}

    assert pids == {"node1": [[10, 11], [11]], "node2": [[20, 21], [21]]}


def test_a_trainers_own_table_is_no_capture():
    assert read("| Processes: 4 | step 1 |\n" * 3, (Capture, SkippedOutput)) == []


@pytest.mark.parametrize("shift", [-3000, -1200, -300, -60, 0, 7])
def test_nothing_is_lost_where_a_long_log_is_cut_into_blocks(shift):
    filler = "step 1 loss 0.5\n" * (BLOCK_BYTES // 16)
    said = all_nccl(1) + oom() + table(stray_context_cards())
    kinds = (OomMessage, NcclLog, Capture)

    text = (filler * 2)[: 2 * BLOCK_BYTES - TABLE_BYTES + shift] + "\n" + said + filler * 2

    assert [len(read(said, kind)) for kind in kinds] == [1, 1, 1]
    assert read(text, kinds) == read(said, kinds)


def test_the_sieve_finds_a_phrase_wherever_it_lies():
    phrases, noise = (b"out of memory", b"INFO Ring 0"), random.Random(0).randbytes(100)
    sieve = Sieve(phrases)

    for phrase in phrases:
        for at in range(9, 50):
            assert sieve.sift(noise[:at] + phrase + noise, 9, 50) == {phrase}
    assert sieve.sift(noise + b"out of time, INFO memory" + noise, 9, 150) == set()


def crash(error):
    stack = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    main()\n'
    return stack + "".join(traceback.format_exception_only(error))


@pytest.mark.parametrize(
    "kind",
    [
        *(zlib.error, struct.error, socket.gaierror),
        type("error", (Exception,), {"__module__": "cv2"}),
        type("Diverged", (Exception,), {"__module__": "__main__"}),
    ],
    ids=str,
)
def test_an_exception_of_any_name_is_a_crash(kind):
    (ending,) = read(prefixed("[rank2]: ", crash(kind("bad input"))), LoggedEnding)

    assert [(state.rank, state.error.type) for state in ending.ranks] == [(2, kind.__name__)]


def test_a_lower_case_exception_is_known_without_a_ranks_label_too():
    (ending,) = read(crash(zlib.error("bad input")), LoggedEnding)

    assert [state.error.type for state in ending.ranks] == ["error"]


def test_an_exception_group_is_a_crash():
    text = """\
  + Exception Group Traceback (most recent call last):
  |   File "train.py", line 9, in <module>
  |     main()
  | ExceptionGroup: g (1 sub-exception)
  +-+---------------- 1 ----------------
    | ValueError: 1
    +------------------------------------
"""

    ((state,),) = (ending.ranks for ending in read(prefixed("[rank1]: ", text), LoggedEnding))

    assert (state.rank, state.error.type) == (1, "ExceptionGroup")


FAILURE = prefixed("[rank1]: ", crash(KeyError(3)))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        pytest.param("train.log", bytes(5000) + FAILURE.encode(), id="emptied while the job held it open"),
        pytest.param("train.log", "[INFO] 500 entries of 16 frames\n" + FAILURE, id="with words of a dump"),
        pytest.param("train.log.gz", gzip.compress(("a warning\n" * 50_000 + FAILURE).encode()), id="repetitive"),
    ],
)
def test_a_crash_is_found_in_a_log_that_looks_like_something_else(tmp_path, name, data):
    report = only_report(write_files(tmp_path, {name: data}), limits=Limits(event_bytes=10_000))

    assert (report.ending.status, report.ending.ranks) == ("crashed", (1,))


@pytest.mark.parametrize(
    ("name", "ranks"), [("rank8.log", (8,)), ("lora_rank8.log", ()), ("node_rank_8.log", ()), ("local-rank8.log", ())]
)
def test_only_a_rank_of_the_job_in_a_logs_name_says_who_failed(tmp_path, name, ranks):
    ending = only_report(write_files(tmp_path, {name: crash(KeyError(3))})).ending

    assert (ending.status, ending.ranks) == ("crashed", ranks)
