"""Who arrives last at each collective, and by how much each rank is late in each step."""

from collections import Counter

import numpy as np

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.matching import Matching
from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.job.step_table import StepTable, shared_steps
from ddp_buckets_plugin.model.causes import PHASES
from ddp_buckets_plugin.model.limits import STEPS_TO_RULE_OUT_CHANCE
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.trace import Numbers, Times
from ddp_buckets_plugin.questions.time.delays import Delays
from ddp_buckets_plugin.schema.communication import Arrivals, LastArriver

_MAP_RANKS = 64
_LISTED = 8


def arrival_map(evidence: Evidence) -> Arrivals:
    table = all_steps(evidence)
    if table is None:
        return Arrivals(ranks=(), steps=(), late_us=(), last_rank=(), unknown=why_no_arrivals(evidence.run))
    late_us, calls = table.excess_us().clip(0.0).round(3), evidence.matching.calls
    shown = outliers_and_sample(late_us.sum(axis=1), _MAP_RANKS)
    # Of a rank's calls in one step, the dictionary keeps the last, which is the one that was waited for longest.
    latest = {
        (int(calls.rank[row]), int(calls.step[row])): row - calls.rows[int(calls.rank[row])].start
        for row in last_calls(evidence.run, evidence.matching).tolist()
    }
    return Arrivals(
        ranks=tuple(table.ranks[at] for at in shown),
        steps=tuple(table.steps),
        late_us=tuple(map(tuple, late_us[shown].tolist())),
        last_rank=tuple(table.ranks[int(step.argmax())] if step.any() else None for step in late_us.T),
        rank_count=len(table.ranks),
        latest_call=tuple(tuple(latest.get((table.ranks[at], step)) for step in table.steps) for at in shown),
    )


def all_steps(evidence: Evidence) -> StepTable | None:
    """Return the table of the steps that all ranks have, warm-up included, if the ranks wait for each other."""
    steps = shared_steps(evidence.timing.ranks.values())
    return StepTable(evidence.timing.ranks, steps) if steps and evidence.matching.matched else None


def why_no_arrivals(run: Run) -> str:
    if (run.world_size or len(run.ranks)) <= 1:
        return Reason.ONE_RANK
    if sum(own.complete for own in run.ranks.values()) < 2:
        return Reason.ARRIVALS_NEED_RANKS
    return Reason.NO_SHARED_COLLECTIVE


def outliers_and_sample(scores: Times, limit: int) -> list[int]:
    """Return up to ``limit`` positions in rising order: the highest scores, the lowest, and a spread of the rest."""
    if len(scores) <= limit:
        return list(range(len(scores)))
    order = np.argsort(-scores, kind="stable")
    rest = order[limit // 2 :]
    sample = rest[np.linspace(0, len(rest) - 1, limit - limit // 2).astype(int)]
    return sorted([*order[: limit // 2].tolist(), *sample.tolist()])


def last_calls(run: Run, matching: Matching) -> Numbers:
    """Return the row of the call that came last in each collective, ordered by how long the first rank waited."""
    calls, label = matching.calls, matching.label
    usable = ~np.isnan(calls.end_us) & ~calls.point_to_point
    rows = np.flatnonzero(usable & (np.bincount(label[usable], minlength=len(label))[label] > 1))
    ranks, position = np.unique(calls.rank[rows], return_inverse=True)
    on_gpu = np.array([run.ranks[rank].has_kernels for rank in ranks.tolist()], np.bool_)[position]
    # On the CPU a call may queue for one of gloo's threads, but the rank has arrived once it has made the call.
    arrival_us = np.where(on_gpu, calls.start_us[rows], np.minimum(calls.launch_us[rows], calls.start_us[rows]))
    # A symmetric collective ends at one moment on all ranks, which is a better origin than any clock.
    offset_us = np.array([matching.offsets_us[rank] for rank in ranks.tolist()])[position]
    arrival_us -= np.where(calls.symmetric[rows], calls.end_us[rows], offset_us)
    order = np.lexsort((arrival_us, label[rows]))
    first = order[np.diff(label[rows][order], prepend=-1) != 0]
    last = order[np.diff(label[rows][order], append=-1) != 0]
    wait_us = arrival_us[last] - arrival_us[first]
    return np.asarray(rows[last][np.argsort(wait_us, kind="stable")][np.sort(wait_us) > 0])


def last_arrivers(evidence: Evidence, delays: Delays | None) -> tuple[LastArriver, ...]:
    """Return the ranks that arrive last most often, the most frequent first."""
    counts = Counter(evidence.matching.calls.rank[last_calls(evidence.run, evidence.matching)].tolist())
    table, steady = evidence.timing.table, delays.steady if delays else None
    late_us = dict(zip(table.ranks, table.excess_us().clip(0.0).mean(axis=1).tolist(), strict=True)) if table else {}
    phases = (
        dict(zip(steady.ranks, steady.phases, strict=True))
        if steady and len(evidence.timing.steady) >= STEPS_TO_RULE_OUT_CHANCE
        else {}
    )
    return tuple(
        LastArriver(
            rank=rank,
            last_count=counts[rank],
            late_us_per_step=late_us.get(rank),
            consistent=rank in phases,
            phase=PHASES[phases[rank]] if rank in phases and evidence.run.ranks[rank].trains else None,
        )
        for rank in sorted(counts, key=lambda rank: (-counts[rank], rank))[:_LISTED]
    )
