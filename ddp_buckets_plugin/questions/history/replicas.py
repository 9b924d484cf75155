"""The ranks' fingerprints, set against each other: what must be equal among replicas, and what must not."""

from collections import defaultdict
from functools import reduce
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.history import JobHistory
from ddp_buckets_plugin.model.history import Series
from ddp_buckets_plugin.model.history_format import SUBJECT_SHIFT, Value
from ddp_buckets_plugin.model.limits import MOST, STEPS_TO_RULE_OUT_CHANCE
from ddp_buckets_plugin.model.trace import Numbers
from ddp_buckets_plugin.schema.history import Difference
from ddp_buckets_plugin.schema.sync import Parting, Sync

#: Under these, what the ranks' optimizers hold may differ by design: between two averages, or because it is data.
_LOCAL_UPDATES = ("averaged", "local_sgd", "unnamed_hook", "trained_input")
#: A fingerprint's subject is a number for its tensor, below this. So a step and a subject fit into one integer key.
_SUBJECTS = 1 << 24
#: One check may see only the values that all ranks start from, as those of a latent code.
_CHECKS_OF_A_REPLICA = 2


class _Comparison(NamedTuple):
    #: The ranks that ever differ from the first of their group.
    ranks: list[int]
    #: The steps in which any two ranks were compared. Then the step and the subject of each difference.
    compared: Numbers
    differing: Numbers
    subjects: Numbers


def _compare(job: JobHistory, kind: Value, subject: int | None = None) -> _Comparison:
    """Fingerprints are compared if they are of the same step and subject."""
    series, ranks, compared, differing = job.series(kind), [], set[int](), set[int]()
    if subject is not None:
        chosen = {rank: own.values >> SUBJECT_SHIFT == subject for rank, own in series.items()}
        series = {rank: Series(own.steps[chosen[rank]], own.values[chosen[rank]]) for rank, own in series.items()}
    keys = {
        rank: own.steps * _SUBJECTS + (0 if kind == Value.RATES else own.values >> SUBJECT_SHIFT)
        for rank, own in series.items()
    }
    for group in job.replica_groups():
        first, *others = [rank for rank in group if rank in series] or [-1]
        for rank in others:
            shared, ours, theirs = np.intersect1d(keys[first], keys[rank], return_indices=True)
            differs = series[first].values[ours] != series[rank].values[theirs]
            compared.update(shared.tolist())
            differing.update(shared[differs].tolist())
            ranks += [rank] if differs.any() else []
    steps = np.array(sorted(compared), np.int64) // _SUBJECTS
    return _Comparison(sorted(ranks), steps, *np.divmod(np.array(sorted(differing), np.int64), _SUBJECTS))


def follow_sync(job: JobHistory, evidence: Evidence, sync: Sync) -> Sync:
    """Carry the window's status on over the whole job.

    DDP says which ranks and weights are replicas. Without it, the window must have compared all on all ranks.
    """
    are_replicas = job.has_ddp or (sync.proven and not sync.ignored and not evidence.split.has_model_axis)
    if not are_replicas or sync.reason in _LOCAL_UPDATES:
        return sync
    weights = _compare(job, Value.WEIGHTS)
    others, has_all = _compare_other_models(job, evidence, sync)
    if len(weights.compared):
        sync = replace(sync, checked_step=int(weights.compared[-1]), checked_one_wrapper=not has_all)
    weights = min((one for one in (weights, *others) if one.ranks), key=lambda one: one.differing[0], default=weights)
    rates = _compare(job, Value.RATES)
    rates_step = _first_other_rate(job, rates)
    # Where every trained parameter is a replica, other rates must give other weights, even before the next check.
    is_due = sync.proven and not sync.ignored and rates_step is not None and (sync.checked_step or 0) <= rates_step
    if not (weights.ranks or is_due):
        is_apart = sync.status == "synced" and len({one.replica_group for one in job.processes} - {None}) > 1
        return Sync(reason="subgroup") if is_apart and not evidence.reference.reduction.axes.is_split else sync
    parting = _parting(job, evidence, weights, rates_step)
    # The history samples the weights just after a backward pass, when a script may have perturbed them on purpose.
    if parting.first == "weights" and sync.proven and sync.status == "synced" and parting.step < _last_step(evidence):
        return Sync(reason="equal_again", steps=sync.steps)
    if sync.status == "diverging":
        return replace(sync, parting=parting)
    return Sync(
        status="diverging",
        cause="weights",
        ranks=tuple(weights.ranks or rates.ranks),
        proven=True,
        steps=sync.steps,
        parting=parting,
        checked_step=sync.checked_step,
    )


def _compare_other_models(job: JobHistory, evidence: Evidence, sync: Sync) -> tuple[list[_Comparison], bool]:
    """Return those outside the first wrapper that are replicas, and whether that leaves none out.

    Nothing says that they are meant to be. So they count only if they began alike, and stayed so past a sound window.
    """
    series = job.series(Value.OTHER_WEIGHTS).values()
    subjects = {subject for own in series for subject in np.unique(own.values >> SUBJECT_SHIFT).tolist()}
    if not subjects:
        # An older history has none, however many wrappers there were.
        buckets = evidence.reference.reduction.buckets if evidence.run.ranks else ()
        return [], len({bucket.wrapper for bucket in buckets}) < 2
    if sync.status != "synced" or sync.ignored or evidence.split.has_model_axis:
        return [], False

    def is_replica(one: _Comparison) -> bool:
        parted = one.differing[0] if one.ranks else np.inf
        return bool((one.compared < parted).sum() >= _CHECKS_OF_A_REPLICA and parted > _last_step(evidence))

    found = [_compare(job, Value.OTHER_WEIGHTS, subject) for subject in sorted(subjects)]
    replicas = list(filter(is_replica, found))
    return replicas, len(replicas) == len(found)


def _last_step(evidence: Evidence) -> int:
    """Return the step in which the window closed. A script's own profiler may count micro-batches instead."""
    own = evidence.run.ranks[evidence.reference_rank]
    return min(own.steps[-1].number, own.weights.optimizer_steps) if own.steps and own.weights else 0


def _first_other_rate(job: JobHistory, rates: _Comparison) -> int | None:
    """Return the first step in which the ranks' learning rates may have differed.

    A rank notes a sudden change at once, so that step can lie before the first one that all ranks noted.
    """
    if not rates.ranks:
        return None
    since = rates.compared[rates.compared < rates.differing[0]].max(initial=-1)
    noted = np.concatenate([own.steps for own in job.series(Value.RATES).values()])
    return int(noted[noted > since].min())


def _parting(job: JobHistory, evidence: Evidence, weights: _Comparison, rates_step: int | None) -> Parting:
    step = int(weights.differing[0]) if weights.ranks else (rates_step or 0) + 1
    equal = weights.compared[weights.compared < step]
    parting = Parting(
        first="weights", step=step, weights_step=step, last_equal_step=int(equal[-1]) if len(equal) else None
    )
    if rates_step is not None and rates_step < step:
        return replace(parting, first="learning_rates", step=rates_step)
    state = _compare(job, Value.OPTIMIZER_STATE)
    is_sharded = evidence.strategy is not None and evidence.strategy.id == "zero_redundancy"
    if state.ranks and state.differing[0] < step and not is_sharded:
        return replace(parting, first="optimizer_state", step=int(state.differing[0]))
    return parting


def find_unsynced_buffers(job: JobHistory) -> Difference | None:
    found = _compare(job, Value.BUFFER)
    # A buffer that is filled once, from each rank's first batch, is the same everywhere after DDP's next broadcast.
    subjects, counts = np.unique(found.subjects, return_counts=True)
    if not len(subjects := subjects[counts > 1]):
        return None
    names = {subject: name for process in job.processes for subject, name in process.buffers.items()}
    return Difference(
        ranks=tuple(found.ranks),
        first_step=int(found.differing[np.isin(found.subjects, subjects)][0]),
        names=tuple(sorted(names.get(str(subject), "?") for subject in subjects)),
    )


def find_local_clipping(job: JobHistory, evidence: Evidence) -> Difference | None:
    if evidence.strategy is None or evidence.strategy.id != "fsdp" or evidence.split.has_model_axis:
        return None
    found = _compare(job, Value.CLIPPED_NORM)
    return Difference(ranks=tuple(job.ranks), first_step=int(found.differing[0])) if found.ranks else None


def find_same_data(job: JobHistory, evidence: Evidence) -> Difference | None:
    """Find replicas with equal batches. The ranks that hold parts of one model share theirs by design."""
    split, series = evidence.split, job.series(Value.BATCH)
    groups, most_alike = job.replica_groups(), 1
    if not (job.has_ddp and (split.has_model_axis or not evidence.run.ranks) and len(groups) > 1):
        is_unclear = any(own.axes.exchanges for own in evidence.run.ranks.values()) and not split.has_model_axis
        if is_unclear or (evidence.run.ranks and split.pipeline != 1) or not (job.has_ddp or split.data):
            return None
        most_alike = split.tensor or 1
    ranks: list[int] = []
    first_step = job.last_step
    for group in groups:
        present = [rank for rank in group if rank in series]
        steps = reduce(np.intersect1d, [series[rank].steps for rank in present]) if present else np.zeros(0, np.int64)
        alike = defaultdict(list)
        for rank in present:
            alike[tuple(series[rank].values[series[rank].steps.searchsorted(steps)].tolist())].append(rank)
        for batches, sharing in alike.items():
            # A benchmark that reuses one made-up batch has no data to share out. The first fingerprint may be of the
            # loader's whole batch, and the others of what the model got of it.
            if len(sharing) > most_alike and len(batches) >= STEPS_TO_RULE_OUT_CHANCE and len(set(batches[1:])) > 1:
                ranks, first_step = ranks + sharing, min(first_step, int(steps[0]))
    return Difference(ranks=tuple(sorted(ranks)), first_step=first_step) if ranks else None


def find_repeated_epoch(job: JobHistory) -> Difference | None:
    """An order is noted in the second step of its epoch."""
    found = {}
    for rank, orders in job.series(Value.ORDER).items():
        repeats = orders.values[1:] == orders.values[:-1]
        if len(repeats) and repeats.mean() >= MOST:
            found[rank] = int(orders.steps[1:][repeats][0]) - 1
    if len(found) < MOST * len(job.ranks):
        return None
    return Difference(ranks=tuple(found), first_step=min(found.values()))
