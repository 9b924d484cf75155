"""The ranks' histories of one start of a job, side by side, and the step table that they fill."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.job.step_table import RankSteps, StepTable
from ddp_buckets_plugin.model.causes import Key, StepPhase
from ddp_buckets_plugin.model.history import Process, Series
from ddp_buckets_plugin.model.history_format import Part, Value
from ddp_buckets_plugin.model.trace import Amounts, Numbers, Times
from ddp_buckets_plugin.rank.history import RankHistory, Sum, span_for, with_span

_PHASES: tuple[StepPhase, ...] = ("input", "input", "forward", "backward", "backward", "optimizer")
#: For each ``Part`` a rank's own time, and then its waiting.
_KEYS = (
    Key("host", "input"),
    Key("input", "input"),
    Key("compute", "forward"),
    Key("compute", "backward"),
    Key("transfer", "backward"),
    Key("compute", "optimizer"),
    *(Key("waiting", phase) for phase in _PHASES),
)


class JobHistory:
    """Its arrays are indexed by rank, as a position, and then by stretch, which is a run of ``span`` steps."""

    def __init__(self, histories: Sequence[tuple[Process, RankHistory]]) -> None:
        self.processes = [process for process, _ in histories]
        self.ranks = [process.rank or 0 for process in self.processes]
        self.first_step = min(own.first_step or 0 for _, own in histories)
        self.last_step = max(own.last_step for _, own in histories)
        self.span = span_for(self.last_step)
        self.histories = [with_span(own, self.span, self.last_step) for _, own in histories]
        self.on_gpu = any(process.on_gpu for process in self.processes)
        self.has_ddp = all(process.replica_group is not None for process in self.processes)
        self.sums = np.array([own.sums for own in self.histories])
        #: The stretches in which every rank has a usual step, and the parts of their mean one.
        self.timed: Numbers = np.flatnonzero((self.sums[:, :, Sum.USUAL_STEPS] > 0).all(axis=0))
        self.parts_us = self.sums[:, self.timed, : len(Part)] / self.sums[:, self.timed, Sum.USUAL_STEPS, None]
        #: The same in the columns of the step table, and without all transfer and waiting.
        self.time_us = self._with_waiting(self.parts_us)
        self.own_us: Times = self.time_us[:, :, : len(Part)].sum(axis=2) - self.time_us[:, :, Part.REDUCTION]

    def levels(self, kind: Value) -> Amounts:
        """See ``RankHistory.levels``."""
        unknown = np.full((self.sums.shape[1], 3), np.nan)
        return np.array([own.levels.get(kind, unknown) for own in self.histories])

    def series(self, kind: Value) -> dict[int, Series]:
        return {
            rank: own.series[kind] for rank, own in zip(self.ranks, self.histories, strict=True) if kind in own.series
        }

    def replica_groups(self) -> list[list[int]]:
        """Without DDP there is one, of all ranks."""
        groups = defaultdict(list)
        for rank, process in zip(self.ranks, self.processes, strict=True):
            groups[process.replica_group].append(rank)
        return list(groups.values())

    def averages_weights(self) -> bool:
        """Pickled weights are no average if only some ranks send theirs, or if no training follows."""
        steps = [process.pickles_weights_in for process in self.processes]
        have_pickled = all(step is not None and step <= self.last_step for step in steps)
        return have_pickled or any(process.averages_weights for process in self.processes)

    def core_wait_us(self, rows: Numbers) -> Times:
        """Return for how long each rank waited for a CPU core in each step of these stretches. NaN if unknown."""
        waited = self.levels(Value.CORE_WAIT)[:, rows[0] : rows[-1] + 1]
        total_us, steps = (
            np.fmax.reduce(each, 1) - np.fmin.reduce(each, 1) for each in waited[:, :, :2].transpose(2, 0, 1)
        )
        return np.asarray(total_us / np.where(steps > 0, steps, np.nan))

    def _with_waiting(self, parts_us: Times) -> Times:
        """Split each part into a rank's own time and its waiting, which gives the columns of the step table.

        The ranks set out together: under DDP from the end of the backward pass, and else from the update. A rank that
        is ahead of the last one, and later less so, has waited for it in between.
        """
        order = [Part.LOADER, Part.BETWEEN, Part.FORWARD, Part.BACKWARD, Part.REDUCTION]
        order.insert(0 if self.has_ddp else len(order), Part.OPTIMIZER)
        ends_us = parts_us[:, :, order].cumsum(axis=2)
        waiting_us = np.empty_like(parts_us)
        waiting_us[:, :, order] = (-np.diff(ends_us.max(axis=0) - ends_us, axis=2, prepend=0.0)).clip(0.0)
        waiting_us[:, :, Part.LOADER] = 0.0
        reduction_us = parts_us[:, :, Part.REDUCTION]
        waiting_us[:, :, Part.REDUCTION] = reduction_us - reduction_us.min(axis=0)
        return np.concatenate((parts_us - waiting_us, waiting_us), axis=2)

    def table(self, parts_us: Times, core_wait_us: Times | None = None) -> StepTable:
        """Take each stretch of ``parts_us`` for one step."""
        time_us, numbers = self._with_waiting(parts_us), list(range(parts_us.shape[1]))
        ones, unknown = np.ones(len(numbers)), np.full(len(numbers), np.nan)
        shares = None if core_wait_us is None else core_wait_us / parts_us.sum(axis=2).mean()
        ranks = {
            rank: RankSteps(
                numbers=numbers,
                keys=_KEYS,
                time_us=time_us[at],
                wait_us=time_us[at, :, len(Part) :].sum(axis=1),
                passes=ones,
                elements=unknown,
                layers=ones,
                cpu_wait_share=None if shares is None else float(shares[at]),
            )
            for at, rank in enumerate(self.ranks)
        }
        return StepTable(ranks, numbers)


def gather_history(run: Run) -> JobHistory | None:
    """Of a job that started several times, take the start that wrote the window's traces, or else the latest."""
    found = [(own.process, own) for own in run.histories if own.process]
    # A process outside every group has only prepared the job.
    found = [(process, own) for process, own in found if process.rank is not None] or found
    if not found:
        return None
    traced = {(rank, own.usage.pid) for rank, own in run.ranks.items()}
    anchor = max((process for process, _ in found), key=lambda one: ((one.rank or 0, one.pid) in traced, one.started_s))
    found = [pair for pair in found if (pair[0].job, pair[0].world_size) == (anchor.job, anchor.world_size)]
    starts_s = [process.started_s for process, _ in found if process.rank == anchor.rank]
    by_rank = {
        process.rank or 0: (process, own)
        for process, own in found
        if min(starts_s, key=lambda start_s: abs(start_s - process.started_s)) == anchor.started_s
    }
    return JobHistory([by_rank[rank] for rank in sorted(by_rank)])
