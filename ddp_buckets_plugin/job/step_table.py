"""The causes of all ranks' steady steps as one table, and a replay of those steps without some of them."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.causes import Cause
from ddp_buckets_plugin.model.reduction import ROLE_LABELS
from ddp_buckets_plugin.model.trace import Amounts, Flags, Numbers, Step, Times
from ddp_buckets_plugin.rank.activity import BACKWARD, FORWARD, INPUT, OPTIMIZER, PHASES
from ddp_buckets_plugin.rank.causes import Key
from ddp_buckets_plugin.schema.communication import CauseTime
from ddp_buckets_plugin.schema.report import RunReport

Choice = Callable[[Key], bool]
COMMUNICATION: tuple[Cause, ...] = ("transfer", "waiting")
#: The share of any gain that is put down to what the replay leaves out.
_UNMODELLED_SHARE = 0.1


class Gain(Struct, frozen=True):
    """For the mean step."""

    us: float
    uncertainty_us: float


class Ledger(Struct, frozen=True, kw_only=True):
    """A table has a plane for each rank, a line for each step and a column for each of ``PHASES``."""

    ranks: list[int]
    steps: list[int]
    keys: list[Key]
    #: One entry for each cause of each step. ``cell`` is its flat position in a table.
    cell: Numbers
    key: Numbers
    time_us: Times
    #: By rank and step. See ``Work``.
    passes: Amounts
    elements: Amounts
    layers: Amounts

    def table(self, choice: Choice) -> Times:
        chosen, shape = self._chosen(choice), (len(self.ranks), len(self.steps), len(PHASES))
        return np.bincount(self.cell[chosen], self.time_us[chosen], math.prod(shape)).reshape(shape).astype(np.float64)

    def by_step(self, choice: Choice) -> Times:
        return np.asarray(self.table(choice).sum(axis=2))

    def usual_us(self, choice: Choice) -> float:
        """What most ranks spend in most steps. Of two halves it is the lesser: the other is a delay or a stall."""
        return float(np.quantile(np.quantile(self.by_step(choice), 0.5, axis=1, method="lower"), 0.5, method="lower"))

    def largest(self, choice: Choice, cells: Flags | None = None) -> list[CauseTime]:
        """Return the mean of each key over some ranks' steps, the longest first."""
        cells = np.ones((len(self.ranks), len(self.steps)), np.bool_) if cells is None else cells
        chosen = self._chosen(choice) & cells.ravel()[self.cell // len(PHASES)]
        means_us = np.bincount(self.key[chosen], self.time_us[chosen], len(self.keys)) / max(int(cells.sum()), 1)
        order = (number for number in np.argsort(-means_us, kind="stable") if means_us[number] > 0)
        found = ((self.keys[number], float(means_us[number])) for number in order)
        return [CauseTime(cause, phase, us, where) for (cause, phase, where), us in found]

    def gain_without(self, choice: Choice) -> Gain:
        return self.replay(self.table(choice), choice)

    def replay(self, removed_us: Times, dropped: Choice = lambda _: False) -> Gain:
        """Play the steps again with less time in some cells, and without the calls that ``dropped`` chooses.

        Ranks meet after each phase in which they communicate. The meeting moves forward only as far as the rank that
        then comes last allows, so time that another rank's delay would swallow is no gain.
        """
        held_us = self.table(lambda key: key[0] in COMMUNICATION and not dropped(key))
        # All leave a meeting together, so a rank came as much earlier than the last as it was held longer.
        meets, slack_us = held_us.sum(axis=0) > 0, held_us - held_us.min(axis=0)
        # Ranks leave the backward pass together. One that ends the step later did that much after its last collective,
        # as when it saves a checkpoint after the loss was averaged.
        ending_us, after_us = self.table(lambda _: True)[:, :, OPTIMIZER], np.zeros_like(removed_us)
        tail_us = (ending_us - ending_us.min(axis=0)) * meets[:, BACKWARD]
        after_us[:, :, OPTIMIZER] = np.clip(removed_us[:, :, OPTIMIZER], 0.0, tail_us)
        ahead_us, reached_us = np.zeros(len(self.ranks)), []
        # The first lap only brings about the state in which a step begins.
        for step in 2 * list(range(len(self.steps))):
            for phase in range(len(PHASES)):
                ahead_us += removed_us[:, step, phase] - after_us[:, step, phase]
                if meets[step, phase]:
                    ahead_us[:] = (ahead_us + slack_us[:, step, phase]).min()
                ahead_us += after_us[:, step, phase]
            reached_us.append(float(ahead_us.mean()))
        gains_us = np.diff(reached_us[len(self.steps) - 1 :])
        mean_us = max(float(gains_us.mean()), 0.0)
        return Gain(mean_us, math.hypot(gains_us.std() / math.sqrt(len(gains_us)), _UNMODELLED_SHARE * mean_us))

    def _chosen(self, choice: Choice) -> Flags:
        return np.array([choice(key) for key in self.keys], np.bool_)[self.key]


def of(*causes: Cause) -> Choice:
    return lambda key: key[0] in causes


def is_own(key: Key) -> bool:
    return key[0] not in COMMUNICATION


def is_holdup(key: Key) -> bool:
    return is_own(key) and key[0] != "compute"


def open_ledger(run: Run, report: RunReport) -> Ledger | None:
    """Take the steady steps that all timed ranks have. Without kernels, a GPU job's host times prove nothing."""
    timed = [rank for rank in report.ranks if rank.steps]
    shared = set.intersection(*({step.step for step in rank.steps} for rank in timed)) if timed else set()
    steps = [step.number for step in report.steps if step.steady and step.number in shared]
    if not steps or (report.backend == "nccl" and not report.communication.on_gpu):
        return None
    line_of: dict[int | None, int] = {number: line for line, number in enumerate(steps)}
    numbers: dict[Key, int] = {}
    entries = np.fromiter(
        (
            (
                (plane * len(steps) + line_of[step.step]) * len(PHASES) + _column(one),
                numbers.setdefault(key, len(numbers)),
                one.us,
            )
            for plane, rank in enumerate(timed)
            for step in rank.steps
            if step.step in line_of
            for one in step.causes
            if (key := (one.cause, one.phase, one.where))
        ),
        [("cell", np.int64), ("key", np.int64), ("us", np.float64)],
    )

    def counts(column: str) -> Amounts:
        owners = [run.ranks[rank.rank] for rank in timed]
        return np.array([_in_steps(getattr(own.work, column), own.steps, steps) for own in owners], np.float64)

    return Ledger(
        ranks=[rank.rank for rank in timed],
        steps=steps,
        keys=list(numbers),
        cell=entries["cell"],
        key=entries["key"],
        time_us=entries["us"],
        passes=counts("passes"),
        elements=counts("elements"),
        layers=counts("layers"),
    )


def _in_steps(values: Amounts, own: Sequence[Step], numbers: list[int]) -> list[float]:
    by_number = dict(zip((step.number for step in own), values.tolist(), strict=True))
    return [by_number[number] for number in numbers]


def _column(one: CauseTime) -> int:
    """DDP broadcasts buffers before the forward pass does anything, so ranks meet there with only their input done."""
    if one.cause in COMMUNICATION and one.where == ROLE_LABELS["buffers"]:
        return INPUT
    return PHASES.index(one.phase) if one.phase else FORWARD
