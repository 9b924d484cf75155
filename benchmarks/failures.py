"""Reading what failed jobs leave: the dumps of many ranks, and logs that repeat one message without end."""

import json
import os
import pickle
from collections.abc import Iterator

from benchmarks.measuring import Figure, at_least, at_most
from benchmarks.reading import cold_runs
from benchmarks.workspace import Workspace
from tests.support import crashes, dumps, nvidia_smi

_RANKS, _ENTRIES, _CULPRIT = 4096, 2000, 2718
_LOG_BYTES = 100_000_000
_TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 61, in train\n    loss = model(batch)\n'


def many_dumps(workspace: Workspace) -> Iterator[Figure]:
    folder = workspace.folder / "inputs" / f"dumps-{_RANKS}"
    if not folder.is_dir():
        folder.mkdir(parents=True)
        steps = _ENTRIES // len(dumps.STEP) - 1
        for rank, calls in ((0, dumps.STEP), (_CULPRIT, (dumps.script_call("all_reduce", 1, 77), *dumps.STEP))):
            data = pickle.dumps(dumps.dump(dumps.history(calls, steps), _RANKS), 2)
            (folder / f"nccl_trace_rank_{rank}").write_bytes(data)
        for rank in set(range(1, _RANKS)) - {_CULPRIT}:
            os.link(folder / "nccl_trace_rank_0", folder / f"nccl_trace_rank_{rank}")
    (cost,) = cold_runs(folder, 1)
    yield Figure("`report`, cold", cost)
    yield at_most("Time", cost.wall_s, 60, " s")
    yield at_most("Memory", cost.peak_mib, 1024, " MiB")


def _repeated_lines() -> dict[str, str]:
    channel = "node{}:{}:900 [{}] NCCL INFO Channel {:02}/0 : 1[1] -> 2[2] via P2P/CUMEM/read\n"
    channels = "".join(channel.format(r // 8, 700 + r, r % 8, at) for r in range(64) for at in range(32))
    caught = "".join(crashes.prefixed(f"[rank{rank}]: WARNING skipping ", crashes.oom(gpu=rank)) for rank in range(8))
    return {
        "caught out-of-memory errors": caught,
        "caught tracebacks": f"{_TRACEBACK}ValueError: no label\nstep 7 loss 0.5\n",
        "NCCL's channel lines": channels,
        "`nvidia-smi` tables": nvidia_smi.table(nvidia_smi.stray_context_cards()),
        "Docker's JSON lines": json.dumps({"log": "step 7 loss 0.5\n", "stream": "stdout"}, separators=(",", ":"))
        + "\n",
    }


def repetitive_logs(workspace: Workspace) -> Iterator[Figure]:
    for number, (name, text) in enumerate(_repeated_lines().items()):
        log = workspace.folder / "inputs" / f"repetitive-log-{number}" / "train.log"
        if not log.exists():
            log.parent.mkdir(parents=True)
            last = json.dumps({"log": crashes.oom()}, separators=(",", ":")) if text[0] == "{" else crashes.oom()
            log.write_text(text * (_LOG_BYTES // len(text)) + last)
        (cost,) = cold_runs(log.parent, 1)
        yield at_least(f"100 MB of {name}, by CPU time", _LOG_BYTES / 1e6 / cost.cpu_s, 50, " MB/s")


FAILURE_ROWS = {"dumps-4096": many_dumps, "logs-100mb": repetitive_logs}
