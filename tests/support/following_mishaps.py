"""Runs a script with a mishap, runs it again with the advice that it drew, and judges the outcome."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import msgspec

from ddp_buckets_plugin.advice.evidence import lacks
from ddp_buckets_plugin.advice.findings.registry import RULES
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.model.run import Assumptions
from tests.support import (  # noqa: F401  They declare their mishaps.
    context_mishaps,
    ending_mishaps,
    layout_mishaps,
    memory_mishaps,
    paper_gpu,
)
from tests.support.command_line import COMMAND
from tests.support.failures import torch_script
from tests.support.habits import Outcome
from tests.support.mishaps import MISHAPS

SCRIPT = "{opening}\nimport {module}\nfrom tests.support.mishaps import run_rank\nrun_rank({name!r})\n"
NEIGHBOUR = (
    "import ctypes, sys\n"
    "assert not ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t({} << 20))\n"
    "print(flush=True)\n"
    "sys.stdin.read()\n"
)


@contextlib.contextmanager
def _neighbour(mib, environment):
    words = [sys.executable, "-c", NEIGHBOUR.format(mib)]
    with subprocess.Popen(words, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield


def _run(name, found, folder, python):
    """Return the job's status, its log and its report."""
    own, log = MISHAPS[name], folder / "run" / "job.log"
    start = own.starts[bool(found)]
    log.parent.mkdir(parents=True)
    (folder / "found.json").write_bytes(msgspec.json.encode(found))
    (folder / "train.py").write_text(SCRIPT.format(opening=start.opening or "", module=own.module, name=name))
    host = os.environ | paper_gpu.environment(folder, **{"visible": ""} if own.gpus is None else own.gpus)
    variables = {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "NCCL_DEBUG": "INFO",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "750",
        **dict(start.variables),
        **dict(re.findall(r"(?:Set|Run it with) `(\w+)=(\S+)`", found.fix if found else "")),
    }
    words = [*python, torch_script("distributed/run.py"), "--standalone", "--local-addr", "127.0.0.1"]
    words += ["--nproc-per-node", str(start.ranks), "--no-python"]
    words += [*(python if start.opening is None else [sys.executable]), "train.py"]
    if start.flags is not None:
        words = [*COMMAND, "run", "--logdir", "run", *start.flags, "--", *words]
    beside = _neighbour(start.neighbour_mib, host) if start.neighbour_mib else contextlib.nullcontext()
    with beside, log.open("w") as output:
        status = subprocess.call(words, cwd=folder, env=host | variables, stdout=output, stderr=output, timeout=200)
    options = LoadOptions(assumptions=Assumptions(bucket_cap_mb=start.bucket_cap_mb), use_cache=False, jobs=1)
    return status, log.read_text(errors="replace"), load_run(str(log.parent), options).report


def mend_the_mishap(name, folder, python):
    """``python`` has the words of a warm Python on the paper GPU."""
    own = MISHAPS[name]
    _, first_log, first = _run(name, None, folder / "before", python)
    found = next((one for one in first.findings if one.id == own.id), None)
    if not (found and own.cause in f"{found.title} {found.detail}" and own.words in found.fix):
        return Outcome(None)
    status, log, second = _run(name, found, folder / "after", python)
    if own.reveals:
        return Outcome(found, doubt=None if own.reveals in log and own.reveals not in first_log else "nothing revealed")
    left = next((one for one in second.findings if one.id in (own.id, "hang", "crash", "out-of-memory")), None)
    return Outcome(found, left, f"ended with status {status}" if status else lacks(second, RULES[own.id].needs))
