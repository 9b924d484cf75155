"""Split the ranks' own time into stalls, delays that shift among ranks, steadily late ranks, and what is common.

Each part is taken out of what the earlier ones left, so no moment is reported twice.
"""

import math
from typing import Literal

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.job.step_table import KeyTime, StepTable, lower_quartile, of, removable
from ddp_buckets_plugin.model.causes import BACKWARD, CAUSES, COMMUNICATION, FORWARD, OPTIMIZER, Cause
from ddp_buckets_plugin.model.limits import (
    CROWDED_HOST_US,
    LARGE_SHARE,
    MOST,
    NOTABLE_SHARE,
    STALL_SHARE,
    STEPS_TO_RULE_OUT_CHANCE,
    TIME_SLICE_US,
    USUAL_QUANTILE,
)
from ddp_buckets_plugin.model.statistics import LEAST_NOISE, Estimate, margin_of, noise_of
from ddp_buckets_plugin.model.trace import Flags, Times

_OWN_CAUSES = tuple(cause for cause in CAUSES if cause not in COMMUNICATION)
#: These select from the arrays of this module, which are indexed by rank, step, own cause and phase.
_WORK = np.array([cause == "compute" for cause in _OWN_CAUSES])[:, None]
_IDLE = ~_WORK

DelayKind = Literal["pause", "evaluation", "longer_input", "compute"]


class Delay(Struct, frozen=True, kw_only=True):
    kind: DelayKind
    #: The numbers of the ranks, the worst first, and of the steps that are struck.
    ranks: list[int]
    steps: list[int]
    #: The key that has most of it, with the length of one delay.
    excess: KeyTime
    #: What the mean step would gain without it.
    gain: Estimate


class SteadyDelay(Delay, frozen=True, kw_only=True):
    #: For each of ``ranks``: by how much it is late, and in which phase most of all.
    late_us: list[float]
    phases: list[int]
    #: A slower device or a larger batch lengthens both passes, where a pause strikes one.
    in_both_passes: bool


class Delays:
    def __init__(self, table: StepTable, on_gpu: bool) -> None:
        self._table, self._on_gpu = table, on_gpu
        self._left_us = np.stack([table.by_phase(removable(cause)) for cause in _OWN_CAUSES], axis=2)
        self._left_us[:, :, _OWN_CAUSES.index("compute"), OPTIMIZER] -= table.own_update_us
        # Pauses that shift among the ranks go first, since each alone would look like a stall.
        whole_us = _totals(self._left_us)
        pauses = self._take_shifting(_IDLE)
        pauses_us = whole_us - _totals(self._left_us)
        #: Pauses or evaluations in a few steps.
        self.stall = self._take_stall()
        #: Ranks that are late in most steps.
        self.steady = self._take_steady(pauses_us)
        #: Pauses or longer work in most steps, each time on another rank. Of the two, the one that costs more.
        self.shifting = max(
            filter(None, (pauses, self._take_shifting(_WORK))), key=lambda one: one.gain.gain_us, default=None
        )

    def common_us(self, cause: Cause) -> Times:
        """Return what no delay accounts for, by rank, step and phase."""
        return self._left_us[:, :, _OWN_CAUSES.index(cause)].clip(0.0)

    def step_noise_us(self) -> float:
        """Return the least change of the mean step that stands out from the scatter of the steps without a stall."""
        table = self._table
        if self._on_gpu:
            # Kernels take the same time in each step, so a replay of them shows a change as it is.
            return LEAST_NOISE * table.median_step_us
        usual = ~np.isin(table.steps, self.stall.steps if self.stall else [])
        # Under ``no_sync`` some steps send nothing and are shorter by design, so only those that send are compared.
        works = table.by_step(of(*COMMUNICATION)).any(axis=0)
        usual &= works if (works & usual).any() else True
        return max(noise_of(table.duration_us.mean(axis=0)[usual].tolist()) or 0.0, LEAST_NOISE * table.median_step_us)

    def _take_shifting(self, causes: Flags) -> Delay | None:
        """Find that some rank is late in at least half of the steps, and no one rank in most of those."""
        table, time_us = self._table, self._left_us * causes
        # What a rank spends in every step does not shift.
        if causes is _IDLE:
            time_us = time_us - _usual_step(time_us)
        excess_us = time_us - table.among_peers(time_us)
        total_us = _totals(excess_us)
        if causes is _IDLE:
            # A pause makes a rank late only as far as the others did not spend that time computing.
            longer_us = _totals(self._left_us - _usual_step(self._left_us))
            total_us = np.minimum(total_us, longer_us - table.among_peers(longer_us))
        late, steps = total_us.argmax(axis=0), np.arange(len(table.steps))
        struck = total_us[late, steps] >= np.maximum(LARGE_SHARE * table.median_step_us, self._by_scheduler_us()[late])
        count = int(struck.sum())
        if count < max(STEPS_TO_RULE_OUT_CHANCE, len(steps) / 2) or np.bincount(late[struck]).max() >= MOST * count:
            return None
        cells = np.zeros(total_us.shape, np.bool_)
        cells[late[struck], steps[struck]] = True

        kind: DelayKind = "pause"
        if causes is _IDLE:
            part_us = _scaled(excess_us, total_us * (total_us >= LARGE_SHARE * table.median_step_us) * struck)
        else:
            is_longer = (table.elements > table.among_peers(table.elements))[cells].mean() >= MOST
            # On the CPU, equal work takes longer on a rank that shares its core, so only longer input counts.
            if not (is_longer or self._on_gpu):
                return None
            # The work has to be done, so the gain is that of sharing it out evenly.
            kind, part_us = "longer_input" if is_longer else "compute", excess_us - excess_us.mean(axis=0)
        return self._take(kind, part_us, cells, float(total_us[cells].mean()))

    def _take_stall(self) -> Delay | None:
        """Find the few steps in which a rank idles or evaluates for much longer than in its usual step."""
        table = self._table
        evaluates = table.layers > lower_quartile(table.layers, axis=1)
        evaluates &= table.passes <= np.median(table.passes, axis=1, keepdims=True)
        time_us = self._left_us * (_IDLE | evaluates[:, :, None, None])
        excess_us = time_us - _usual_step(self._left_us) * (_IDLE | evaluates[:, :, None, None])
        total_us = _totals(excess_us)
        usual_us = float(np.quantile(table.duration_us, USUAL_QUANTILE))
        cells = total_us >= np.maximum(STALL_SHARE * usual_us, self._by_scheduler_us()[:, None])
        struck = np.asarray(cells.any(axis=0))
        # A stall in the first step alone is put down to the profiler's start, unless it is spent in the GPU's
        # allocator or on beginning an epoch.
        own_us = excess_us[:, 0, _OWN_CAUSES.index("allocator")].sum()
        own_us += table.by_step(lambda key: key.is_at("epoch_start"))[:, 0].sum()
        is_start_up = not struck[1:].any() and not (struck[0] and 2 * own_us > total_us[:, 0].sum())
        if len(table.steps) < STEPS_TO_RULE_OUT_CHANCE or struck.mean() >= MOST or is_start_up:
            return None
        kind: DelayKind = "evaluation" if 2 * total_us[cells & evaluates].sum() > total_us[cells].sum() else "pause"
        length_us = float((total_us * cells).max(axis=0)[struck].mean())
        return self._take(kind, _scaled(excess_us, total_us * cells), cells, length_us)

    def _take_steady(self, pauses_us: Times) -> SteadyDelay | None:
        """Find the ranks whose own time exceeds that of their peers in the median step, and by more than the noise."""
        table, total_us = self._table, _totals(self._left_us)
        excess_us = total_us - table.among_peers(total_us)
        usual_us = np.quantile(excess_us, 0.5, axis=1, method="lower")
        usual_us -= table.among_peers(usual_us)
        # Taking out the shifting pauses leaves each rank an uneven rest of them, which could pass for a steady delay.
        # So the noise is judged with those pauses put back.
        paused_us = total_us + pauses_us - table.among_peers(total_us + pauses_us)
        noise_us = _noise_between_ranks_us(paused_us)
        least_us = max(NOTABLE_SHARE * table.median_step_us, 0.0 if self._on_gpu else TIME_SLICE_US)
        shared_core_us = self._by_shared_core_us(noise_us)
        # `noise_us` is the error of a mean, and `usual_us` is a median, which scatters more. So both must exceed it.
        mean_us = paused_us.mean(axis=1) - table.among_peers(paused_us.mean(axis=1))
        is_late = (usual_us - shared_core_us >= max(least_us, noise_us)) & (mean_us >= noise_us)
        if len(table.steps) > STEPS_TO_RULE_OUT_CHANCE:
            # One very slow step inflates the noise. A rank that is late in every step counts all the same.
            is_late |= np.minimum(excess_us, paused_us).min(axis=1) - shared_core_us >= least_us
        if not is_late.any() or not (self._on_gpu or len(table.steps) >= STEPS_TO_RULE_OUT_CHANCE):
            return None
        late_us = excess_us.clip(0.0) * is_late[:, None]
        part_us = _scaled(self._left_us - table.among_peers(self._left_us), late_us)
        order = np.argsort(-late_us.mean(axis=1), kind="stable")[: is_late.sum()]
        cells = np.zeros(total_us.shape, np.bool_)
        cells[order[0]] = True
        by_cause_us = part_us[order[0]].sum(axis=0)
        work_us = (by_cause_us * _WORK).sum(axis=0)
        kind: DelayKind = "compute" if 2 * work_us.sum() > by_cause_us.sum() else "pause"
        # On the CPU, the model's own work includes the Python between its operators.
        in_passes_us = (work_us if self._on_gpu else by_cause_us.sum(axis=0))[[FORWARD, BACKWARD]]
        whole_us = self._left_us
        delay = self._take(kind, part_us, cells, float(late_us[order[0]].mean()))
        if len(table.steps) < STEPS_TO_RULE_OUT_CHANCE:
            self._left_us = whole_us  # In so few steps it may be chance, so its time is not taken out.
        if delay is None:
            return None
        return SteadyDelay(
            kind=kind,
            ranks=[table.ranks[at] for at in order],
            steps=[table.steps[at] for at in np.flatnonzero(excess_us[order[0]] >= usual_us[order[0]] / 2)],
            excess=delay.excess,
            gain=delay.gain,
            late_us=late_us.mean(axis=1)[order].tolist(),
            phases=part_us.sum(axis=(1, 2))[order].argmax(axis=1).tolist(),
            in_both_passes=bool(in_passes_us.min() > LARGE_SHARE * by_cause_us.sum()),
        )

    def _take(self, kind: DelayKind, part_us: Times, cells: Flags, length_us: float) -> Delay | None:
        """Take a part out of the table, unless the job would hardly gain without it."""
        table = self._table
        gain = table.replay(part_us.sum(axis=2))
        if gain.gain_us < NOTABLE_SHARE * table.median_step_us:
            return None
        self._left_us = self._left_us - part_us
        cause = _OWN_CAUSES[int(part_us[cells].sum(axis=(0, 2)).argmax())]
        elsewhere_us = dict(table.largest(removable(cause), ~cells))
        key, _ = max(table.largest(removable(cause), cells), key=lambda one: one.us - elsewhere_us.get(one.key, 0.0))
        by_rank_us = (_totals(part_us) * cells).sum(axis=1)
        return Delay(
            kind=kind,
            ranks=[table.ranks[at] for at in np.argsort(-by_rank_us, kind="stable") if cells[at].any()],
            steps=[table.steps[at] for at in np.flatnonzero(cells.any(axis=0))],
            excess=KeyTime(key, length_us),
            gain=gain,
        )

    def _by_scheduler_us(self) -> Times:
        """Return the longest pause that waiting for a CPU core could explain, for each rank."""
        table = self._table
        if self._on_gpu:
            return np.zeros(len(table.ranks))
        waited_us = table.cpu_wait_share * table.duration_us.sum(axis=1)
        return np.asarray(np.fmin(waited_us, CROWDED_HOST_US).clip(TIME_SLICE_US))

    def _by_shared_core_us(self, noise_us: float) -> Times:
        """Return by how much sharing its CPU core could make each rank late in every step.

        The recorder measures that. Without it, a rank that computes up to twice as long on the same input may have
        half of a core, unless it is late by the same time in each step.
        """
        table = self._table
        if self._on_gpu:
            return np.zeros(len(table.ranks))
        measured_us = (table.cpu_wait_share - table.among_peers(table.cpu_wait_share)) * table.mean_step_us
        work_us = _totals(self._left_us * _WORK).mean(axis=1)
        usual_us, elements = table.among_peers(work_us), table.elements.sum(axis=1)
        slower_us = (work_us - usual_us).clip(0.0)
        may_share = (slower_us < usual_us) & ~(elements > table.among_peers(elements))
        may_share &= noise_us > LARGE_SHARE * slower_us
        return np.where(np.isnan(measured_us), slower_us * may_share, measured_us.clip(0.0))


def _totals(time_us: Times) -> Times:
    return np.asarray(time_us.sum(axis=(2, 3)))


def _usual_step(time_us: Times) -> Times:
    """Return each rank's step at the lower quartile of its totals."""
    position = np.argsort(_totals(time_us), axis=1, kind="stable")[:, int((time_us.shape[1] - 1) * USUAL_QUANTILE)]
    return np.asarray(time_us[np.arange(len(time_us)), position][:, None])


def _scaled(excess_us: Times, total_us: Times) -> Times:
    """Share each step's total out among the causes and phases that are in excess there."""
    excess_us = excess_us.clip(0.0)
    return np.asarray(excess_us * (total_us / np.maximum(_totals(excess_us), 1e-9))[:, :, None, None])


def _noise_between_ranks_us(time_us: Times) -> float:
    """Return how far two ranks' means can lie apart by chance, from what neither the rank nor the step explains."""
    ranks, steps = time_us.shape
    if (degrees_of_freedom := (ranks - 1) * (steps - 1)) == 0:
        return 0.0
    residual_us = time_us - time_us.mean(axis=0) - time_us.mean(axis=1, keepdims=True) + time_us.mean()
    variance = float((residual_us**2).sum()) / degrees_of_freedom
    return margin_of(math.sqrt(2 * variance / steps), degrees_of_freedom, tests=ranks - 1)
