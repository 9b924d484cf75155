"""The table of rank × step × cause. Every typical time, every finding about time and most gains come from it.

It knows nothing of traces, so anything that can time steps can fill it.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.job.calls import rows_by_label
from ddp_buckets_plugin.model.causes import BACKWARD, COMMUNICATION, FORWARD, INPUT, OPTIMIZER, PHASES, Cause, Key
from ddp_buckets_plugin.model.limits import USUAL_QUANTILE
from ddp_buckets_plugin.model.statistics import Estimate, noise_of
from ddp_buckets_plugin.model.trace import Amounts, Flags, Times

Choice = Callable[[Key], bool]


def of(*causes: Cause) -> Choice:
    return lambda key: key.cause in causes


def removable(cause: Cause) -> Choice:
    """Like ``of``, but a CUDA graph's gaps and SyncBatchNorm's own time count as unknown: no usual remedy helps."""
    return lambda key: cause == ("unknown" if is_own(key) and key.is_at("graph", "sync_batch_norm") else key.cause)


def is_own(key: Key) -> bool:
    return key.cause not in COMMUNICATION


def is_idle(key: Key) -> bool:
    return is_own(key) and key.cause != "compute"


class KeyTime(NamedTuple):
    key: Key
    us: float


class RankSteps(Struct, frozen=True, kw_only=True):
    """One rank's timed steps. The arrays have a row for each of ``numbers``."""

    numbers: list[int]
    keys: Sequence[Key]
    #: A column for each of ``keys``. A row adds up to its step.
    time_us: Times
    #: All waiting for other ranks, also where compute hides it. NaN where it cannot be told from transfer.
    wait_us: Times
    #: Backward passes, elements of their input, and layers that ran outside them. See ``Work``.
    passes: Amounts
    elements: Amounts
    layers: Amounts
    #: Compute in the optimizer's phase that differs between ranks by design, as ZeRO's update of its own shard does.
    own_update_us: Times | None = None
    #: Equal for ranks that do the same work. Only those are compared with each other.
    work_kind: Hashable = None
    #: The share of its time in which it waited for a CPU core, where that was measured.
    cpu_wait_share: float | None = None

    def rows_of(self, numbers: Iterable[int]) -> list[int]:
        rows = {number: row for row, number in enumerate(self.numbers)}
        return [rows[number] for number in numbers]


class StepTable:
    """The same steps of some ranks. Its arrays are indexed by rank and then by step, both as positions."""

    def __init__(self, ranks: Mapping[int, RankSteps], steps: Sequence[int]) -> None:
        self.ranks, self.steps = list(ranks), list(steps)
        owners = list(ranks.values())
        rows = [own.rows_of(steps) for own in owners]
        self.wait_us, self.passes, self.elements, self.layers = (
            np.array([getattr(own, name)[at] for own, at in zip(owners, rows, strict=True)], np.float64)
            for name in ("wait_us", "passes", "elements", "layers")
        )
        self.own_update_us = np.array(
            [
                np.zeros(len(at)) if own.own_update_us is None else own.own_update_us[at]
                for own, at in zip(owners, rows, strict=True)
            ]
        )
        self.cpu_wait_share = np.array([own.cpu_wait_share for own in owners], np.float64)
        kinds: dict[Hashable, int] = {}
        self._peers = rows_by_label(np.array([kinds.setdefault(own.work_kind, len(kinds)) for own in owners]))

        # Each rank has keys of its own, so only the entries that are not 0 are kept.
        numbers: dict[Key, int] = {}
        entries = []
        for position, (own, at) in enumerate(zip(owners, rows, strict=True)):
            time_us = own.time_us[at]
            step, column = np.nonzero(time_us)
            key = np.array([numbers.setdefault(key, len(numbers)) for key in own.keys], np.int64)[column]
            entries.append((position * len(steps) + step, key, time_us[step, column]))
        self.keys = list(numbers)
        self._cell, self._key, self._time_us = (np.concatenate(column) for column in zip(*entries, strict=True))
        self._phase = np.array([_phase_of(key) for key in self.keys], np.int64)[self._key]

        self.duration_us = self.by_step(lambda _: True)
        #: Costs, gains and rates refer to the mean step.
        self.mean_step_us = float(self.duration_us.mean())
        #: Limits are shares of the median step, so that a stall in one step hides no cost in the others.
        self.median_step_us = float(np.median(self.duration_us))

    def by_phase(self, choice: Choice) -> Times:
        """Return the time of the chosen keys by rank, step and position in ``PHASES``."""
        chosen, shape = self._chosen(choice), (len(self.ranks), len(self.steps), len(PHASES))
        cells = self._cell[chosen] * len(PHASES) + self._phase[chosen]
        return np.bincount(cells, self._time_us[chosen], math.prod(shape)).reshape(shape).astype(np.float64)

    def by_step(self, choice: Choice) -> Times:
        return np.asarray(self.by_phase(choice).sum(axis=2))

    def mean_us(self, choice: Choice) -> float:
        return float(self.by_step(choice).mean())

    def largest(self, choice: Choice, cells: Flags | None = None) -> list[KeyTime]:
        """Return the mean of each chosen key, the longest first. ``cells`` limits it to some ranks' steps."""
        cells = np.ones(self.duration_us.shape, np.bool_) if cells is None else cells
        chosen = self._chosen(choice) & cells.ravel()[self._cell]
        means_us = np.bincount(self._key[chosen], self._time_us[chosen], len(self.keys)) / max(int(cells.sum()), 1)
        order = np.argsort(-means_us, kind="stable")
        return [KeyTime(self.keys[number], float(means_us[number])) for number in order if means_us[number] > 0]

    def among_peers(self, values: Times) -> Times:
        """Return for each rank what is usual among the ranks that do its work. The first axis is the rank's.

        That is their lower quartile, which stays put when a whole host is slow.
        """
        usual = np.empty_like(values)
        for peers in self._peers:
            usual[peers] = lower_quartile(values[peers], axis=0)
        return usual

    def excess_us(self) -> Times:
        """Return by how much each rank's own part of each step exceeds that of its peers."""
        own_us = self.by_step(is_own)
        return own_us - self.among_peers(own_us)

    def without(self, choice: Choice, most_us: float = math.inf) -> Estimate:
        """Replay the steps without the chosen keys, or with ``most_us`` less of them in the mean step."""
        time_us = self.by_phase(choice)
        if (mean_us := float(time_us.sum(axis=2).mean())) > most_us:
            return self.replay(time_us * most_us / mean_us)
        return self.replay(time_us, dropped=choice)

    def replay(self, removed_us: Times, dropped: Choice = lambda _: False) -> Estimate:
        """Play the steps again with less time by rank, step and phase, and without the calls that are ``dropped``.

        The ranks synchronise at the end of each phase in which they communicate, and go on when the last arrives.
        So speeding up a rank gains nothing once it has to wait for another.
        """
        held_us = self.by_phase(lambda key: key.cause in COMMUNICATION and not dropped(key))
        synchronises = held_us.sum(axis=0) > 0
        # Slack is how much later a rank could have arrived without holding anyone up. A collective ends on all ranks
        # at once, so that is the rank's time in it less the shortest time in it. It is at most the measured waiting,
        # since on a busy link some of that time went to sending earlier buckets.
        slack_us = np.fmin(held_us - held_us.min(axis=0), self.wait_us[:, :, None])
        # Ranks leave the backward pass together. If one's optimizer phase then lasts longer than the others', as for a
        # checkpoint, that tail comes after the step's last collective. It holds them up only in the next step.
        phases_us = self.by_phase(lambda _: True)
        ending_us = phases_us[:, :, OPTIMIZER]
        tail_us = (ending_us - ending_us.min(axis=0)) * synchronises[:, BACKWARD]
        after_us = np.zeros_like(removed_us)
        after_us[:, :, OPTIMIZER] = np.clip(removed_us[:, :, OPTIMIZER], 0.0, tail_us)

        lead_us = _leads_us(phases_us, held_us)

        # The window is played as a loop. If one rank stalls at its very end, the others wait for it after their traces
        # have stopped. Their windows are shorter by that much, so the difference is slack too.
        window_us = self.duration_us.sum(axis=1)

        # Waiting for something that happened before the window vanishes from any loop, and is no gain of this change.
        # So the steps are also played unchanged. `ahead_us` is how much earlier than in the trace each rank has come.
        before_us, after_us = (np.stack((us, np.zeros_like(us))) for us in (removed_us - after_us, after_us))
        ahead_us, reached_us = np.zeros((2, len(self.ranks))), []
        # The first round only sets how far ahead each rank is as the window begins.
        for step in 2 * list(range(len(self.steps))):
            if step == 0 and synchronises.any():
                ahead_us += window_us.max() - window_us
            for phase in range(len(PHASES)):
                ahead_us += before_us[:, :, step, phase]
                if synchronises[step, phase]:
                    ahead_us += slack_us[:, step, phase]
                    ahead_us = np.minimum(ahead_us, (ahead_us + lead_us[:, step, phase]).min(axis=1, keepdims=True))
            ahead_us += after_us[:, :, step, OPTIMIZER]
            reached_us.append(ahead_us.copy())
        changed_us, unchanged_us = np.diff(np.mean(reached_us[len(self.steps) - 1 :], axis=2), axis=0).T
        gains_us = changed_us - unchanged_us
        return Estimate(-float(gains_us.mean()), noise_of(gains_us.tolist()))

    def _chosen(self, choice: Choice) -> Flags:
        return np.array([choice(key) for key in self.keys], np.bool_).take(self._key)


def shared_steps(ranks: Iterable[RankSteps]) -> list[int]:
    numbers = [set(own.numbers) for own in ranks]
    return sorted(set.intersection(*numbers)) if numbers else []


def lower_quartile(values: Times, axis: int) -> Times:
    """Keep the axis, and do not interpolate."""
    return np.take(np.sort(values, axis=axis), [int((values.shape[axis] - 1) * USUAL_QUANTILE)], axis=axis)


def _leads_us(phases_us: Times, held_us: Times) -> Times:
    """Return how much earlier than the last rank each one leaves each phase. A broadcast lets some go on early.

    This is counted back from the next point that all ranks leave together: the end of the backward pass or, if they
    hardly wait there, of the phase in which they wait longest. A rank that needs longer to get there set out earlier.
    """
    totals_us = held_us.sum(axis=(0, 1))
    together = BACKWARD if 2 * totals_us[BACKWARD] >= totals_us.max() else int(totals_us.argmax())
    ends_us = np.concatenate((phases_us, np.roll(phases_us, -1, axis=1)), axis=2).cumsum(axis=2)
    following = [together + len(PHASES) * (phase > together) for phase in range(len(PHASES))]
    rest_us = ends_us[:, :, following] - ends_us[:, :, : len(PHASES)]
    return np.asarray(rest_us - rest_us.min(axis=0))


def _phase_of(key: Key) -> int:
    """DDP broadcasts buffers before the forward pass does anything, so that synchronises ranks after their input."""
    if key.is_at("buffers") or key.is_left_over:
        return INPUT
    return PHASES.index(key.phase) if key.phase else FORWARD
