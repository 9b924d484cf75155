"""Runs made of nothing but collectives, written as a script of what really happened on one true clock."""

import random

import numpy as np

from ddp_buckets_plugin.job.evidence import gather_evidence
from ddp_buckets_plugin.model.collective import Collective
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.model.trace import Activity, ProcessGroup, RankList, Step, TraceHeader
from tests.support.synthetic_runs import report_on
from tests.support.traces import make_run, make_trace

STEP_US = 1_000_000


def activity(spans):
    start_us, end_us = np.array(sorted(spans), np.float64).reshape(-1, 2).T
    return Activity(start_us, end_us, start_us, np.zeros(len(start_us), np.int32))


class Script:
    """Step n covers the nth ``STEP_US``. ``calls`` holds (start, end, fields) by rank, and may be edited."""

    def __init__(self, world_size, backend="nccl", groups=()):
        self.world_size, self.backend, self.groups = world_size, backend, groups
        self.calls = {rank: [] for rank in range(world_size)}

    def call(self, rank, start_us, end_us, operation="all_reduce", size_bytes=4000, **fields):
        elements = None if size_bytes is None else size_bytes // 4
        self.calls[rank].append((start_us, end_us, {"operation": operation, "elements": elements, **fields}))

    def collective(self, arrivals_us, transfer_us, **fields):
        """The ranks that are the keys of ``arrivals_us`` leave together, ``transfer_us`` after the last has come."""
        for rank, start_us in arrivals_us.items():
            self.call(rank, start_us, max(arrivals_us.values()) + transfer_us, **fields)

    def jittered(self, steps, transfers_us, **fields):
        """Add calls that look alike on all ranks, and differ only in when each rank comes and in their transfer."""
        chance = random.Random(0)
        for step in range(steps):
            for number, transfer_us in enumerate(transfers_us):
                at_us = step * STEP_US + 20_000 * (number + 1)
                self.collective({rank: at_us + chance.randrange(5000) for rank in self.calls}, transfer_us, **fields)
        return self

    def run(self, shifts_us=None, steps=None, only=None, link_tests=(), **overrides):
        """``shifts_us`` puts a rank's clock ahead, ``steps`` limits its window, and ``only`` leaves ranks out."""
        last = max((int(call[0] // STEP_US) for own in self.calls.values() for call in own), default=0)
        traces = {
            rank: self._trace(rank, (shifts_us or {}).get(rank, 0), (steps or {}).get(rank, range(last + 1)), overrides)
            for rank in only or self.calls
        }
        return make_run(traces, self.world_size, "script", side_evidence=link_tests)

    def _trace(self, rank, shift_us, steps, overrides):
        collectives = tuple(
            Collective(
                name=f"{self.backend}:{fields['operation']}",
                launch_us=start_us + shift_us,
                start_us=None if end_us is None else start_us + shift_us,
                end_us=None if end_us is None else end_us + shift_us,
                dtype="float32",
                **fields,
            )
            for start_us, end_us, fields in sorted(self.calls[rank], key=lambda call: call[0])
            if start_us // STEP_US in steps
        )
        groups = tuple(
            ProcessGroup(str(n), len(ranks), RankList.of(ranks)) for n, ranks in enumerate(self.groups) if rank in ranks
        )
        fields = {
            "file": f"rank{rank}.json",
            "header": TraceHeader(rank=rank, world_size=self.world_size, backend=self.backend, groups=groups),
            "has_step_marks": True,
            "has_kernels": self.backend == "nccl",
            "steps": tuple(Step(n, n * STEP_US + shift_us, (n + 1) * STEP_US + shift_us) for n in steps),
            "collectives": collectives,
            "communication": activity((c.start_us, c.end_us) for c in collectives if c.end_us is not None),
        }
        return make_trace(**(fields | overrides))


def summarise(run, link_gbit=None):
    return report_on(gather_evidence(run, Assumptions(link_gbit=link_gbit)))
