"""The benchmarks' inputs and the peers' environments. Each is made when it is first needed, and kept."""

import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

_NCCL, _STACKS, _SMALL = "nccl", "stacks", "small"

#: The source, the bytes of JSON for each rank, and the number of ranks.
_INPUTS = {
    "nccl-300mb": (_NCCL, 300e6, 1),
    "stacks-300mb": (_STACKS, 300e6, 1),
    "nccl-3gb": (_NCCL, 3e9, 1),
    "ranks-2": (_NCCL, 10e6, 2),
    "ranks-256": (_NCCL, 10e6, 256),
    "ranks-1024": (_NCCL, 10e6, 1024),
    "ranks-2500": (_SMALL, 0, 2500),
    "ranks-10000": (_SMALL, 0, 10_000),
    "memory-100k": (_SMALL, 185e6, 1),
    "memory-1m": (_SMALL, 1850e6, 1),
}

_REQUIREMENTS = {"torch-tb-profiler": "torch-tb-profiler==0.4.3", "hta": "HolisticTraceAnalysis==0.5.0"}


@dataclass(frozen=True)
class Workspace:
    folder: Path
    with_peers: bool
    #: Stands in for the simulated NCCL trace.
    nccl_trace: Path | None = None

    def traces(self, name: str) -> Path:
        kind, size_bytes, ranks = _INPUTS[name]
        source = self.nccl_trace if kind == _NCCL and self.nccl_trace else self.folder / f"{kind}.json"
        folder = self.folder / "inputs" / f"{name}-from-{source.name.partition('.')[0]}"
        if not folder.is_dir():
            print(f"Preparing {name}", file=sys.stderr)
            self.folder.mkdir(parents=True, exist_ok=True)
            # A measured process inherits this one's peak memory, so the work is done in another.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                pool.submit(_generate, kind, source, folder.with_suffix(".partial"), size_bytes, ranks).result()
            folder.with_suffix(".partial").rename(folder)
        return folder

    def many_runs(self, count: int) -> Path:
        folder = self.folder / "inputs" / f"runs-{count}"
        if not folder.is_dir():
            unfinished = folder.with_suffix(".partial")
            for number in range(count):
                shutil.copytree(self.traces("ranks-2"), unfinished / f"batch_{number}", dirs_exist_ok=True)
            unfinished.rename(folder)
        return folder

    def peer_python(self, peer: str) -> Path:
        environment = self.folder / "envs" / peer
        python = environment / "bin" / "python"
        if not (environment / "installed").exists():
            _prepare(f"an environment for {peer}", sys.executable, "-m", "venv", "--clear", environment)
            _prepare(_REQUIREMENTS[peer], python, "-m", "pip", "install", "--quiet", _REQUIREMENTS[peer])
            (environment / "installed").touch()
        return python


def _generate(kind: str, source: Path, folder: Path, size_bytes: float, ranks: int) -> None:
    from benchmarks.inputs import record_gloo, repeat_trace, simulate_nccl

    if not source.exists():
        simulate_nccl(source) if kind == _NCCL else record_gloo(source, with_stack=kind == _STACKS)
    repeat_trace(source, folder, size_bytes, ranks)


def _prepare(subject: str, *command: str | Path) -> None:
    print(f"Preparing {subject}", file=sys.stderr)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
