"""The cost of a whole process with its children, and the figures that the table is made of."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil

MIB = 1 << 20

_POLL_S = 0.005
#: Summing the memory of a process tree is dear enough to take time from what is measured.
_SAMPLE_S = 0.25


@dataclass(frozen=True)
class Cost:
    cpu_s: float
    wall_s: float
    peak_mib: float

    def __str__(self) -> str:
        return f"{self.cpu_s:,.2f} s CPU, {self.wall_s:,.2f} s wall, {self.peak_mib:,.0f} MiB"


@dataclass(frozen=True)
class Figure:
    label: str
    value: object
    target: str = ""
    met: bool | None = None


def at_least(label: str, value: float, target: float, unit: str = "×") -> Figure:
    return Figure(label, f"{value:,.2f}{unit}", f"at least {target:,g}{unit}", value >= target)


def at_most(label: str, value: float, target: float, unit: str = "×") -> Figure:
    shown = f"{value:,.2f}" if unit == "×" else f"{value:,.0f}"
    return Figure(label, shown + unit, f"at most {target:,g}{unit}", value <= target)


def measure(command: Sequence[object], env: Mapping[str, str] | None = None) -> Cost:
    """Start-up and imports count. The peak is the larger of one process's RSS and the tree's sampled PSS."""
    with tempfile.TemporaryFile() as log:
        started = sampled = time.monotonic()
        process = psutil.Popen(
            [str(word) for word in command], stdout=subprocess.DEVNULL, stderr=log, env={**os.environ, **(env or {})}
        )
        tree_bytes = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if time.monotonic() - sampled > _SAMPLE_S:
                tree_bytes, sampled = max(tree_bytes, _tree_bytes(process)), time.monotonic()
            time.sleep(_POLL_S)
        wall_s = time.monotonic() - started
        _, status, usage = ended
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode(errors='replace')[-2000:]}")
    largest_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(usage.ru_utime + usage.ru_stime, wall_s, max(largest_bytes, tree_bytes) / MIB)


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(
        statistics.median(cost.cpu_s for cost in costs),
        statistics.median(cost.wall_s for cost in costs),
        statistics.median(cost.peak_mib for cost in costs),
    )


def _tree_bytes(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.rss)
    return total
