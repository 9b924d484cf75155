"""The benchmarks' inputs and the peers' environments. Each is made when it is first needed, and kept."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

_NCCL = "traces/ddp-resnet50-a100-ws2/nccl_data.json.gz"
#: No public GPU trace has Python stacks, so this one is from gloo.
_STACKS = "ddp/resnet50_stack/rank0.*.json.gz"
#: The smallest real trace that lists its process groups: 2 MB, from gloo, with shapes and memory.
_SMALL = "cases/healthy/rank0.*.json.gz"

#: The source, the JSON for each rank, and the number of ranks.
_INPUTS = {
    "nccl-300mb": (_NCCL, "300MB", 1),
    "stacks-300mb": (_STACKS, "300MB", 1),
    "nccl-3gb": (_NCCL, "3GB", 1),
    "ranks-2": (_NCCL, "10MB", 2),
    "ranks-256": (_NCCL, "10MB", 256),
    "ranks-1024": (_NCCL, "10MB", 1024),
    "ranks-2500": (_SMALL, "1KB", 2500),
    "ranks-10000": (_SMALL, "1KB", 10_000),
    "memory-100k": (_SMALL, "125MB", 1),
    "memory-1m": (_SMALL, "1250MB", 1),
}

_REQUIREMENTS = {"torch-tb-profiler": "torch-tb-profiler==0.4.3", "hta": "HolisticTraceAnalysis==0.5.0"}


@dataclass(frozen=True)
class Workspace:
    folder: Path
    shared: Path
    with_peers: bool

    def traces(self, name: str) -> Path:
        folder = self.folder / "inputs" / name
        if not folder.is_dir():
            pattern, size, ranks = _INPUTS[name]
            (source,) = (self.shared / "data").glob(pattern)
            partial = folder.with_suffix(".partial")
            _prepare(
                name,
                sys.executable,
                self.shared / "tools/scale_trace.py",
                source,
                partial,
                f"--size={size}",
                f"--ranks={ranks}",
            )
            partial.rename(folder)
        return folder

    def many_runs(self, count: int) -> Path:
        folder = self.folder / "inputs" / f"runs-{count}"
        if not folder.is_dir():
            partial = folder.with_suffix(".partial")
            for number in range(count):
                shutil.copytree(self.traces("ranks-2"), partial / f"batch_{number}", dirs_exist_ok=True)
            partial.rename(folder)
        return folder

    def peer_python(self, peer: str) -> Path:
        environment = self.folder / "envs" / peer
        python = environment / "bin" / "python"
        if not (environment / "installed").exists():
            _prepare(f"an environment for {peer}", sys.executable, "-m", "venv", "--clear", environment)
            _prepare(_REQUIREMENTS[peer], python, "-m", "pip", "install", "--quiet", _REQUIREMENTS[peer])
            (environment / "installed").touch()
        return python


def _prepare(subject: str, *command: str | Path) -> None:
    print(f"Preparing {subject}", file=sys.stderr)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
