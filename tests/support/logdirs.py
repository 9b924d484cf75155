"""Tiny synthetic gloo traces with every fact that places a trace in a job, for tests of how logdirs are read."""

import gzip
import json
import random
from dataclasses import dataclass

from ddp_buckets_plugin.loading.runs import LoadOptions, load_report

_STEP_US = 100_000
_EPOCH_S = 1_700_000_000


@dataclass(frozen=True)
class Job:
    """Each step has two all-reduces of ``elements`` floats, at times that follow from ``pid``."""

    world_size: int | None = 2
    pid: int = 100
    start_s: float = 0.0
    elements: int = 1000
    step_marks: bool = True
    #: By how many steps each rank counts more than the one before, as under ``join()``.
    shift: int = 0

    def text(self, rank, steps=(2, 3), host="node", clock_error_s=0.0, says_rank=True):
        header = {"schemaVersion": 1, "ddp_buckets_simulated": "all of it", "host_name": host}
        if self.world_size and says_rank:
            header["distributedInfo"] = {"backend": "gloo", "rank": rank, "world_size": self.world_size}
        header["baseTimeNanoseconds"] = int((_EPOCH_S + self.start_s + clock_error_s) * 1000) * 10**6
        events = [event for step in steps for event in self._step(step - self.shift * rank, step, self.pid + rank)]
        return json.dumps({**header, "traceEvents": events})

    def write(self, path, rank, **options):
        data = self.text(rank, **options).encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
        return path

    def write_all(self, folder, pattern="rank{}.json", **options):
        return [self.write(folder / pattern.format(rank), rank, **options) for rank in range(self.world_size or 1)]

    def _step(self, step, number, pid):
        def event(category, name, start_us, duration_us, thread=pid, **args):
            times = {"ts": 1000 + step * _STEP_US + start_us, "dur": duration_us}
            return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": thread, **times, "args": args}

        if self.step_marks:
            yield event("user_annotation", f"ProfilerStep#{number}", 0, _STEP_US - 10)
        yield event("cpu_op", "aten::mm", 10, 5000)
        if self.world_size is None:
            return
        shapes = {"Input Dims": [[self.elements]], "Input type": ["float"]}
        for start_us in sorted(random.Random(f"{self.pid} {step}").sample(range(10_000, 90_000, 1000), 2)):
            yield event("cpu_op", "c10d::allreduce_", start_us, 20)
            yield event("user_annotation", "gloo:all_reduce", start_us + 30, 500, thread=1, **shapes)


def reports_in(logdir, **options):
    return {run.name: run for run in load_report(str(logdir), LoadOptions(**options)).runs}


def only_report(logdir, **options):
    (report,) = reports_in(logdir, **options).values()
    return report


def files_by_rank(report):
    return {rank.rank: rank.file for rank in report.ranks}


def file_problems(report):
    """The problems that are about files and windows, rather than about what the traces hold."""
    return {(problem.id, problem.file) for problem in report.problems if problem.id not in _ABOUT_CONTENTS}


_ABOUT_CONTENTS = ("no-shapes", "unmatched-collectives")
