"""A run's status: the ranks' audits, set against their weights where the recorder took fingerprints of those."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.history import JobHistory
from ddp_buckets_plugin.model.ending import RankState
from ddp_buckets_plugin.model.record import TrainedParameter
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.tensor import Shape, Tensor, total_if_known
from ddp_buckets_plugin.model.trace import NO_INDEX, Trace
from ddp_buckets_plugin.rank.audit import Audit, audit_rank
from ddp_buckets_plugin.rank.summary import Weights
from ddp_buckets_plugin.schema.buckets import Parameter
from ddp_buckets_plugin.schema.sync import Sync, SyncCause
from ddp_buckets_plugin.strategies.passes import find_passes, is_batch, may_be_activation
from ddp_buckets_plugin.strategies.sharded.zero import weight_broadcasts

_CAUSE_BY_PLACE: dict[str, SyncCause] = {"idle": "bypass", "late": "unfrozen", "unwrapped": "outside_wrapper"}
#: For these reasons the weights differ by design.
_MEANT_TO_DIFFER = ("split_model", "averaged")
_SYNCED = Sync(status="synced", unsynced_bytes=0, parameter_count=0)


class _Proof(Struct, frozen=True):
    #: Positions in ``Record.trained``.
    differing: list[int]
    ranks: tuple[int, ...]
    #: Whether every parameter was compared on every rank, after at least one step.
    is_whole: bool


def judge_sync(evidence: Evidence) -> Sync:
    ranks = evidence.run.ranks
    if not ranks:
        return Sync(reason="no_trace")
    if evidence.run.world_size is None and len(ranks) == 1 and any(len(own.calls.kind) for own in ranks.values()):
        return Sync(reason="no_world_size")
    if evidence.split.data == 1:
        return _SYNCED
    if evidence.split.data is None and any(own.audit.status == "diverging" for own in ranks.values()):
        return Sync(reason="split_model", has_loose_gradients=True)
    return _judge_replicas(evidence)


def allow_for_local_sgd(sync: Sync, evidence: Evidence, job: JobHistory | None) -> Sync:
    """Under local SGD, weights are meant to differ between two averages. Learning rates must still agree."""
    if sync.status != "diverging" or (sync.parting and sync.parting.first == "learning_rates"):
        return sync
    trace = evidence.reference.trace if evidence.run.ranks else None
    if trace and (trace.marks.has_averager or (trace.record and trace.record.has_averager)):
        return Sync(reason="local_sgd", has_loose_gradients=sync.cause != "weights")
    if job and job.averages_weights():
        return Sync(reason="averaged", has_loose_gradients=sync.cause != "weights")
    return sync


def allow_for_join(sync: Sync, evidence: Evidence, job: JobHistory | None) -> Sync:
    """A rank that has run out of batches counts no steps, so from then on equal numbers are different moments."""
    has_joins = bool(evidence.run.ranks) and "join" in evidence.reference.reduction.roles
    is_uneven = job is not None and len({own.last_step for own in job.histories}) > 1
    seem_apart = sync.cause == "weights" or sync.reason == "unequal_steps"
    return Sync(reason="joined", steps=sync.steps) if seem_apart and has_joins and is_uneven else sync


def allow_for_skipped_updates(sync: Sync, states: Collection[RankState]) -> Sync:
    """A rank that never updates has no window, but the launcher counted its steps and its collectives."""
    ended = [state for state in states if state.has_ended and state.reached and state.step is not None]
    have_same_calls = all(state.reached == ended[0].reached for state in ended)
    is_uneven = have_same_calls and len({state.step for state in ended}) > 1
    return Sync(reason="unequal_steps") if is_uneven and sync.status == "synced" and not sync.proven else sync


def _judge_replicas(evidence: Evidence) -> Sync:
    """Set the audit of the worst rank's gradients against the weights, which prove a drift or refute it."""
    ranks = evidence.run.ranks
    diverging = tuple(rank for rank, own in ranks.items() if own.audit.status == "diverging")
    judged = [rank for rank, own in ranks.items() if own.audit.reason not in ("damaged", "no_operators", "no_step")]
    unsure = [rank for rank in judged if ranks[rank].audit.reason]
    rank = (diverging or unsure or judged or [evidence.reference_rank])[0]
    detail = evidence.run.detail(rank)
    audit, record = _audit(detail.trace, detail.reduction), detail.trace.record
    trained = record.trained if record else ()
    if record and any("localsgd" in (wrapper.comm_hook or "").lower() for wrapper in record.wrappers):
        return Sync(reason="local_sgd", has_loose_gradients=True)
    if audit.cause == "silent_hook" and not (audit.shares_weights or (record and record.wrappers)):
        return Sync(reason="unnamed_hook", has_loose_gradients=True)
    proof = _compare_weights(evidence, rank, trained, audit)
    differing = [trained[position] for position in proof.differing] if proof else []
    meant = [one for one in differing if one.place == "ignored"]  # DDP was told to leave these alone.
    faulty = [one for one in differing if one.place != "ignored"]
    unsynced, ignored = _name(audit, trained, differing)
    if unsynced and all(one.name is None and _is_input(detail.trace, one) for one in (*unsynced, *faulty)):
        return Sync(reason="trained_input", has_loose_gradients=True)
    if unsynced or (audit.status == "diverging" and not (trained and ignored)):
        found = _diverging(audit, unsynced, diverging, detail.reduction.has_reducer, proven=bool(faulty))
        if audit.shares_weights and not faulty:
            return replace(found, status="synced", has_loose_gradients=True)
        if proof and proof.is_whole and not differing:
            return Sync(reason="equal_weights", has_loose_gradients=True)
        if not faulty and weight_broadcasts(detail.trace):
            return Sync(reason="hidden_by_zero", has_loose_gradients=True)
        return found
    if proof and faulty:
        return _differing(audit, faulty, proof)
    parameters = tuple(map(_parameter, ignored or meant))
    if proof and proof.is_whole and audit.reason != "subgroup":
        return replace(_SYNCED, ignored=parameters, steps=audit.steps, proven=True)
    counts = {own.weights.optimizer_steps for own in ranks.values() if own.weights and not own.weights.iteration}
    if len(counts) > 1 or _some_skip_updates(evidence):
        return Sync(reason="unequal_steps")
    if audit.reason:
        return Sync(reason=audit.reason, has_loose_gradients=rank in (*unsure, *diverging))
    return replace(_SYNCED, ignored=parameters, steps=audit.steps)


def _audit(trace: Trace, reduction: Reduction) -> Audit:
    audit = audit_rank(trace, reduction)
    is_open = audit.unsynced and all(_may_be_untrained(trace, reduction, tensor) for tensor, _ in audit.unsynced)
    return Audit(status="unknown", reason="unused", steps=audit.steps) if is_open else audit


def _may_be_untrained(trace: Trace, reduction: Reduction, tensor: Tensor | None) -> bool:
    """Whether a gradient has an activation's shape, and nothing shows that an optimizer holds its tensor.

    A gradient penalty leaves one on the critic's input, and a loss that is computed in chunks on the last hidden state.
    """
    if tensor is None or not may_be_activation(trace, tensor):
        return False
    shapes = {shape for update in trace.updates for shape, _ in update.shapes or ()}
    shapes.update(one.tensor.shape for one in (trace.record.trained if trace.record else ()))
    # Without shards, the audit has already set the number of updated parameters against the gradients.
    is_counted = not reduction.shards and any(update.count for update in trace.updates)
    return tensor.shape not in shapes and not is_counted


def _is_input(trace: Trace, trained: TrainedParameter) -> bool:
    """Whether it has the shape of the batch, and some backward pass stores a gradient for it alone."""
    patterns = (events.pattern.tensors for events in find_passes(trace))
    return is_batch(trace, trained.tensor) and (trained.tensor,) in patterns


def _some_skip_updates(evidence: Evidence) -> bool:
    """Whether ranks with the same steps and passes differ in their updates, as when only rank 0 makes any."""
    updates: dict[Hashable, set[int]] = defaultdict(set)
    for rank, own in evidence.run.ranks.items():
        if own.has_step_marks and own.audit.reason in (None, "no_step"):
            numbers = tuple(step.number for step in own.steps)
            updates[evidence.split.stages.get(rank), numbers, own.work.passes.tobytes()].add(own.audit.steps)
    return any(len(counts) > 1 for counts in updates.values())


def _diverging(
    audit: Audit, named: Sequence[TrainedParameter], ranks: tuple[int, ...], has_reducer: bool, proven: bool
) -> Sync:
    count = len(named) or sum(count for _, count in audit.unsynced)
    parameters = tuple(map(_parameter, named))
    size_bytes = total_if_known(one.bytes for one in parameters) if parameters else None
    places = {one.place for one in named}
    # A model with a pass of its own looks like a last micro-batch, but the record knows that no reducer has it.
    is_open = audit.cause == "outside_wrapper" or (audit.cause == "last_pass" and has_reducer)
    cause = _CAUSE_BY_PLACE.get(places.pop()) if len(places) == 1 and is_open else None
    return Sync(
        status="diverging",
        unsynced_bytes=size_bytes,
        parameters=parameters,
        parameter_count=count,
        cause=cause or audit.cause,
        ranks=ranks,
        proven=proven,
        steps=audit.steps,
    )


def _differing(audit: Audit, differing: Sequence[TrainedParameter], proof: _Proof) -> Sync:
    parameters = tuple(map(_parameter, differing))
    # Where the audit could not follow some gradients, differing weights show that no collective carried them.
    lost = audit.reason in ("unused", "unexplained")
    unsynced_bytes = None if audit.reason else 0
    if lost:
        unsynced_bytes = total_if_known(one.bytes for one in parameters)
    return Sync(
        status="diverging",
        unsynced_bytes=unsynced_bytes,
        parameters=parameters,
        parameter_count=len(parameters),
        cause="outside_wrapper" if lost else "weights",
        ranks=proof.ranks,
        proven=True,
        steps=audit.steps,
    )


def _compare_weights(evidence: Evidence, rank: int, trained: Sequence[TrainedParameter], audit: Audit) -> _Proof | None:
    ranks, world_size = evidence.run.ranks, evidence.run.world_size
    own, is_ddp = ranks[rank].weights, evidence.run.detail(rank).reduction.has_reducer
    if own is None:
        return None
    # Without a wrapper no forward pass is counted, and then only the optimizer's steps tell the moment.
    alike = {
        other: weights
        for other, summary in ranks.items()
        if (weights := summary.weights) and weights.model == own.model and len(weights.fingerprint) == len(trained)
        if weights.iteration == own.iteration and (own.iteration or weights.optimizer_steps == own.optimizer_steps)
    }
    if len(alike) < 2:
        return None
    comparable = own.fingerprint != NO_INDEX
    if audit.reason in _MEANT_TO_DIFFER or (ranks[rank].axes.exchanges and not is_ddp):
        comparable &= np.array([one.place == "reduced" and audit.reason == "split_model" for one in trained])
    differs, differing_ranks = np.zeros(len(trained), np.bool_), []
    firsts: dict[Hashable, Weights] = {}
    for other, weights in alike.items():
        # Only the ranks that hold the same part of the model are replicas of each other.
        part = evidence.split.stages.get(other), ranks[other].axes.tensor_rank
        first = firsts.setdefault((weights.replica_group.tobytes(), other if None in part else part), weights)
        if (unlike := comparable & (weights.fingerprint != first.fingerprint)).any():
            differs |= unlike
            differing_ranks.append(other)
    is_whole = bool(comparable.all()) and own.optimizer_steps > 0 and len(firsts) < len(alike) == world_size
    return _Proof(np.flatnonzero(differs).tolist(), tuple(differing_ranks), is_whole)


def _name(
    audit: Audit, trained: Sequence[TrainedParameter], differing: Sequence[TrainedParameter]
) -> tuple[list[TrainedParameter], list[TrainedParameter]]:
    """Return the unsynced parameters and, apart, those that DDP was told to ignore.

    The audit knows only their shapes. They get names where the record has just as many candidates of that shape.
    """
    # The likeliest first: those whose weights differ, and then those that no reducer holds.
    suspects = {id(one) for one in differing}
    by_shape: dict[Shape, list[TrainedParameter]] = defaultdict(list)
    for one in trained:
        for shape in (one.tensor.shape, None):
            by_shape[shape].append(one)
    found: list[TrainedParameter] = []
    for tensor, count in audit.unsynced:
        alike = by_shape[tensor.shape if tensor else None]
        choices = (
            [one for one in alike if id(one) in suspects],
            [one for one in alike if one.place != "reduced"],
            alike,
        )
        if named := next((choice for choice in choices if len(choice) == count), None):
            found += named
        elif tensor:
            found += [TrainedParameter(tensor=tensor, place="unknown")] * count
    return [one for one in found if one.place != "ignored"], [one for one in found if one.place == "ignored"]


def _parameter(trained: TrainedParameter) -> Parameter:
    return Parameter(name=trained.name, shape=trained.tensor.shape, bytes=trained.tensor.size_bytes)
