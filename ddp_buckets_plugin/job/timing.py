"""Fill the step table from the traces, now that matching has told transfer from waiting."""

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.job.matching import Matching
from ddp_buckets_plugin.job.parallelism import JobSplit
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.job.step_table import RankSteps, StepTable, shared_steps
from ddp_buckets_plugin.model.causes import BACKWARD, PHASES, Cause, Key, Place
from ddp_buckets_plugin.model.columns import among
from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.trace import Flags, Numbers, Times
from ddp_buckets_plugin.rank.activity import unshared_start_us
from ddp_buckets_plugin.rank.summary import RankSummary


class TimedRank(RankSteps, frozen=True, kw_only=True):
    """With the time that it communicates, whether or not compute hides that."""

    transfer_us: Times
    #: NaN for a step without communication.
    overlap_pct: Times


class Timing(Struct, frozen=True, kw_only=True):
    #: The ranks that have a timed step.
    ranks: dict[int, TimedRank]
    #: The numbers of the steps that are timed, and neither warm-up nor a stub on any rank.
    steady: frozenset[int]
    #: The steps that typical figures rest on, by rank. They are those of ``table`` if there is one.
    typical: dict[int, list[int]]
    #: The steady steps that all those ranks have. None without one, or if a GPU job's traces have no kernels.
    table: StepTable | None


def time_steps(run: Run, matching: Matching, split: JobSplit) -> Timing:
    ranks = {
        rank: _time_rank(matching, split, rank, own)
        for rank, own in run.ranks.items()
        if own.complete and len(own.steps) > len(own.untimed_steps)
    }
    steady = _steady_steps(run)
    steady = steady - _steps_apart(run, matching) or steady
    shared = [number for number in shared_steps(ranks.values()) if number in steady]
    # The host's times show only when work was queued on a GPU.
    is_blind = any(own.header.backend == "nccl" and not own.has_kernels for own in map(run.ranks.__getitem__, ranks))
    return Timing(
        ranks=ranks,
        steady=steady,
        typical={rank: shared or _best_steps(run.ranks[rank], own.numbers, steady) for rank, own in ranks.items()},
        table=StepTable(ranks, shared) if shared and not is_blind else None,
    )


def _steady_steps(run: Run) -> frozenset[int]:
    numbers: set[int] = set()
    left_out: set[int] = set()
    for own in run.ranks.values():
        numbers.update(step.number for step in own.steps)
        # The GPU may still be running the unseen kernels of an untimed step as the next one begins.
        left_out.update(own.warmup_steps, own.untimed_steps, (number + 1 for number in own.untimed_steps))
        if own.complete and own.ends_in_stub:
            left_out.add(own.steps[-1].number)
    return frozenset(numbers - left_out)


def _steps_apart(run: Run, matching: Matching) -> set[int]:
    """Under ``join()`` the ranks' windows may be shifted. Outside the others', a rank waits for their profilers."""
    return {
        step.number
        for rank, own in run.ranks.items()
        if any(kind.role == "join" for kind in own.calls.kinds)
        for step, is_alone in zip(own.steps, _cannot_tell_waiting(matching, rank, own), strict=True)
        if is_alone
    }


def _best_steps(own: RankSummary, timed: list[int], steady: frozenset[int]) -> list[int]:
    """Return a rank's steady steps or, if it has none, its warm-up steps."""
    whole = [number for number in timed if not (own.ends_in_stub and number == own.steps[-1].number)]
    return [number for number in whole if number in steady] or whole


def _time_rank(matching: Matching, split: JobSplit, rank: int, own: RankSummary) -> TimedRank:
    calls, rows, activity = own.calls, matching.calls.rows[rank], own.activity
    timed = np.flatnonzero(~np.isnan(calls.end_us))
    start_us, end_us = calls.start_us[timed], calls.end_us[timed]
    moving_us = np.clip(matching.transfer_start_us[rows][timed], start_us, end_us)
    in_calls, in_transfer = Intervals.union(start_us, end_us), Intervals.union(moving_us, end_us)
    steps_us = activity.start_us, activity.end_us
    transfer_us = in_transfer.covered_us(*steps_us)
    wait_us = in_calls.covered_us(*steps_us) - transfer_us
    exposed_wait_us = in_calls.apart_from_us(own.compute, *steps_us) - in_transfer.apart_from_us(own.compute, *steps_us)
    is_blind = _cannot_tell_waiting(matching, rank, own)
    exposed_wait_us = np.where(is_blind, 0.0, exposed_wait_us.clip(0.0, activity.exposed_us))

    # Share each step's exposed time out among its calls. Of calls in flight together, the earlier one is charged.
    alone_us = unshared_start_us(start_us, end_us)
    moving_us = np.maximum(moving_us, alone_us)
    step = np.maximum(activity.start_us.searchsorted(alone_us, "right") - 1, 0)
    purposes, column = _purposes(own, timed, matching.calls.step[rows][timed])
    keys, tables_us = list(activity.causes.keys), [activity.causes.time_us]
    parts: tuple[tuple[Cause, Times, Times, Times], ...] = (
        ("transfer", moving_us, end_us, activity.exposed_us - exposed_wait_us),
        ("waiting", alone_us, moving_us, exposed_wait_us),
    )
    for cause, from_us, to_us, total_us in parts:
        weights = np.zeros((len(own.steps), len(purposes)))
        np.add.at(weights, (step, column), own.compute.uncovered_us(from_us, to_us))
        weights[weights.sum(axis=1) == 0, -1] = 1
        tables_us.append(weights * (total_us / weights.sum(axis=1))[:, None])
        keys += [Key(cause, PHASES[phase] if own.trains else None, place) for phase, place in purposes]

    numbers = np.array([step.number for step in own.steps])
    kept, record = ~among(numbers, own.untimed_steps), own.usage.record
    communication_us = np.where(activity.communication_us > 0, activity.communication_us, np.nan)
    return TimedRank(
        numbers=numbers[kept].tolist(),
        keys=keys,
        # Traces count nanoseconds. Anything less is a rounding error, which would pass for a collective in a replay.
        time_us=np.column_stack(tables_us).round(3).clip(0.0)[kept],
        wait_us=np.where(is_blind, np.nan, wait_us.clip(0.0))[kept],
        passes=own.work.passes[kept].astype(np.float64),
        elements=own.work.elements[kept],
        layers=own.work.layers[kept].astype(np.float64),
        own_update_us=activity.own_update_us[kept],
        # A rank whose pipeline stage is not known is compared with no other.
        work_kind=split.stages.get(rank, -1 - rank) if own.axes.pipeline != 1 else None,
        cpu_wait_share=None if record is None or record.cpu_wait_pct is None else record.cpu_wait_pct / 100,
        transfer_us=(transfer_us + wait_us * is_blind)[kept],
        overlap_pct=(100 * (1 - activity.exposed_us / communication_us)).clip(0.0, 100.0)[kept],
    )


def _cannot_tell_waiting(matching: Matching, rank: int, own: RankSummary) -> Flags:
    """Mark the steps in which none of a rank's calls was timed on all ranks of its group."""
    rows = matching.calls.rows[rank]
    step, is_timed, is_whole = matching.calls.step[rows], ~np.isnan(own.calls.end_us), matching.whole[rows]
    # One of several ranks that shows no call may communicate in ways that the trace does not name.
    if not is_whole.any() and (len(step) or (own.header.world_size or 1) > 1):
        return np.ones(len(own.steps), np.bool_)
    blind = set(step[is_timed].tolist()).difference(step[is_whole].tolist())
    return np.array([one.number in blind for one in own.steps], np.bool_)


def _purposes(own: RankSummary, timed: Numbers, step: Numbers) -> tuple[list[tuple[int, Place | None]], Numbers]:
    """Return the phases and places of the timed calls, and each call's position among those.

    The last is for communication kernels that belong to no call.
    """
    calls = own.calls
    in_background = np.flatnonzero(calls.in_background[timed])
    last_buckets = set(dict(zip(step[in_background].tolist(), in_background.tolist(), strict=True)).values())
    numbers: dict[tuple[int, Place | None], int] = {}
    column = []
    for at, (kind, phase) in enumerate(zip(calls.kind[timed].tolist(), calls.phase[timed].tolist(), strict=True)):
        role = calls.kinds[kind].role
        place = Place("last_bucket" if role == "bucket" and at in last_buckets else role)
        column.append(numbers.setdefault((BACKWARD if role == "bucket" else phase, place), len(numbers)))
    return [*numbers, (BACKWARD, None)], np.array(column, np.int64)
