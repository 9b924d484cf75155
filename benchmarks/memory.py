"""`ddp-buckets report` on a long log beside `grep`, and on a trace with a million memory events."""

import random
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import Figure, at_most, measure, median
from benchmarks.reading import cold_runs, in_turn
from benchmarks.workspace import Workspace

_LOG_BYTES = 10**9
_REPEATS = 5
_CRASH = (
    "[rank0]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
    "39.49 GiB of which 1.00 GiB is free. Including non-PyTorch memory, this process has 38.49 GiB memory in use. Of "
    "the allocated memory 37.40 GiB is allocated by PyTorch, and 90.00 MiB is reserved by PyTorch but unallocated.\n"
)


def _made_up_lines(draw: random.Random) -> Iterator[str]:
    """A trainer's lines, a progress bar and NCCL's debug output. They have many of the words that are looked for."""
    for step in range(30_000):
        yield (
            f"[rank{step % 8}]: 2026-03-03 10:{step % 60:02}:07,{draw.randrange(1000):03} INFO step {step} out of 90000"
            f" loss {draw.random():.5f} lr {draw.random():.2e} memory {draw.uniform(30, 39):.1f} GiB allocated\n"
        )
        yield f"\rEpoch 3: {step % 100}%|#####     | {step}/90000 [12:07<31:55, {draw.uniform(2, 9):.2f}it/s]"
        yield (
            f"node{step % 2}:71{step % 8}:79{step % 8} [{step % 8}] NCCL INFO AllReduce: opCount {step:x} sendbuff "
            f"0x7f{draw.getrandbits(40):x} count 6553600 datatype 7 op 0 root 0 comm 0x55d0c0 [nranks=8]\n"
        )


def _long_log(workspace: Workspace) -> Path:
    log = workspace.folder / "inputs" / "log-1gb" / "train.log"
    if not log.exists() or log.stat().st_size < _LOG_BYTES:
        log.parent.mkdir(parents=True, exist_ok=True)
        text = "".join(_made_up_lines(random.Random(0))).encode()
        with log.open("wb") as stream:
            stream.writelines([text] * (_LOG_BYTES // len(text) + 1) + [_CRASH.encode()])
    return log


def long_log(workspace: Workspace) -> Iterator[Figure]:
    log = _long_log(workspace)
    # With its output thrown away, grep would stop at the first match.
    grep = ["sh", "-c", "grep -c 'out of memory' \"$0\" | cat", log]
    pairs = [(cold_runs(log.parent, 1)[0], measure(grep)) for _ in range(_REPEATS)]
    ours, theirs = median([one for one, _ in pairs]), median([other for _, other in pairs])
    yield Figure("`report`, cold", ours)
    yield Figure("`grep -c 'out of memory'`", theirs)
    yield at_most("CPU, ours over grep", ours.cpu_s / theirs.cpu_s, 5)
    yield at_most("Memory", ours.peak_mib, 100, " MiB")


def million_events(workspace: Workspace) -> Iterator[Figure]:
    small, large = in_turn(workspace.traces("memory-100k"), workspace.traces("memory-1m"))
    yield Figure("`report`, cold", large)
    yield at_most("CPU over that for 100,000 events", large.cpu_s / small.cpu_s, 11)
    yield at_most("Memory over that for 100,000 events", large.peak_mib / small.peak_mib, 11)


MEMORY_ROWS = {"log-1gb": long_log, "memory-events": million_events}
