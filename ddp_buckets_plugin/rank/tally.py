"""Counts the gradients that an optimizer used though no collective carried them. Only their shapes tell them apart."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain

from msgspec.structs import replace

from ddp_buckets_plugin.model.reduction import BackwardPass, Reduction
from ddp_buckets_plugin.model.tensor import Shape, Tensor, total_if_known
from ddp_buckets_plugin.model.trace import NO_INDEX, ReducerAction, Trace, Update
from ddp_buckets_plugin.strategies.carrying import Carried, gradient_tensors
from ddp_buckets_plugin.strategies.passes import is_batch
from ddp_buckets_plugin.strategies.sharded.zero import weight_broadcasts

#: The backward passes before each optimizer step, and its updates.
Rounds = Sequence[tuple[range, list[Update]]]


class _Tally:
    """The gradients of one shape since an optimizer last used them. Passes are taken to meet the same ones again."""

    def __init__(self) -> None:
        #: Those whose last accumulation was carried, and those whose was not.
        self.clean = self.dirty = 0
        #: The most clean ones that a pass did not reach. They may have no gradient, and then no update.
        self.unreached = 0
        #: The most that any pass left, and all that the passes carried.
        self.most_left = self.ever_carried = 0
        self.left: list[Tensor | None] = []
        #: Once one that was left had been cleared before, as an optimizer's ``zero_grad`` does: how many had not.
        self.uncleared: int | None = None

    def add(self, carried: int, unreached: int, left: list[Tensor | None], uncleared: int) -> None:
        met, self.unreached = carried + len(left), max(self.unreached, unreached)
        self.clean, self.dirty = max(self.clean - met, 0) + carried, max(self.dirty - met, 0) + len(left)
        self.most_left, self.ever_carried = max(self.most_left, len(left)), self.ever_carried + carried
        self.left = max(left, self.left, key=len)
        if uncleared < len(left):
            self.uncleared = uncleared if self.uncleared is None else min(uncleared, self.uncleared)

    def settle(self, used: int | None, counts_unused: bool) -> tuple[int, bool]:
        """Return how many of the ``used`` gradients are sure to be unsynced, and whether more may be.

        ZeRO's broadcasts also count the parameters that have no gradient.
        """
        if used is None:
            sure = 0 if self.uncleared is None else max(self.dirty - self.uncleared, 0)
            return sure, sure < self.dirty
        unsynced = min(max(used - self.clean, 0), self.most_left)
        if unsynced > self.dirty and (counts_unused or self.ever_carried >= used):
            return self.dirty, True
        # Gradients that pile up, while the optimizer's own are cleared, belong to no optimizer.
        most = used - self.clean + self.unreached if self.uncleared is None else used
        return unsynced, unsynced < min(self.dirty, most)


def count_unsynced(
    trace: Trace, reduction: Reduction, followed: Sequence[Carried], rounds: Rounds
) -> tuple[Counter[Tensor | None], bool]:
    if not any(one.left for one in followed):
        return Counter(), False
    shapes: set[Shape] = {tensor.shape for tensor in trace.tensors} if trace.has_shapes else {None}
    never_cleared, is_zero = _is_never_cleared(trace), bool(weight_broadcasts(trace))
    tallies: dict[Shape, _Tally] = defaultdict(_Tally)
    most: Counter[Tensor | None] = Counter()
    may_be_more = False
    lasting = set() if never_cleared else _outlasting_steps(trace, reduction, followed, rounds)
    for passes, updates in rounds:
        used = None if reduction.shards and not reduction.has_reducer else _used(updates, shapes)
        # If nothing is cleared and the optimizer's parameters do not show, those left out may belong to no optimizer.
        sends_some = any(followed[number].in_buckets or followed[number].by_hand for number in passes)
        are_trained = never_cleared and not (used is None and sends_some)
        inputs = 0 if trace.has_shapes else _count_inputs(trace, reduction.passes[passes[-1]], followed[passes[-1]])
        if len(passes) == 1 < len(updates) and inputs > trace.checkpoints_per_pass:
            inputs = 0  # Two optimizers may clear their gradients in two ways, which looks the same.
        for number in passes:
            carried = _without_inputs(trace, reduction.passes[number], followed[number], inputs)
            _enter(tallies, trace, reduction.passes[number], carried, are_trained, used is None)
        unsynced: Counter[Tensor | None] = Counter()
        held_back = lasting - {shape for shape in lasting if tallies[shape].ever_carried}
        due = [shape for shape in tallies if (shape not in held_back if used is None else used[shape])]
        settled, is_open = {shape: tallies.pop(shape) for shape in due}, False
        for shape, tally in settled.items():
            count, may_be_used = tally.settle(None if used is None else used[shape], is_zero)
            unsynced.update(tally.left[:count])
            is_open |= may_be_used
        # Without shapes, a lone gradient may be the input's, and a checkpoint's inputs cannot be told either.
        if used is None and not inputs and 0 < unsynced[None] <= 1 + trace.checkpoints_per_pass:
            unsynced, is_open = Counter(), True
        is_countable = (is_open or (unsynced and used is None)) and not (held_back or reduction.shards)
        if is_countable and (known := _settle_by_count(trace, updates, list(settled.values()))) is not None:
            # Where the count clears gradients that looked unsynced, one of the two signs misleads.
            unsynced, is_open = (unsynced | known, False) if known else (Counter(), bool(unsynced))
        most |= unsynced
        may_be_more |= is_open
    return most, may_be_more


def _count_inputs(trace: Trace, backward: BackwardPass, carried: Carried) -> int:
    """Count the unsent gradients that are new in a pass which adds to all the sent ones, as an input's always is."""
    added = trace.gradients.added[backward.first_gradient : backward.end_gradient]
    sent = [*(carried.in_buckets or ()), *chain(*carried.by_hand.values())]
    count = sum(not added[ready] for ready in carried.left)
    return count if sent and added[sent].all() and count <= 1 + trace.checkpoints_per_pass else 0


def _without_inputs(trace: Trace, backward: BackwardPass, carried: Carried, count: int) -> Carried:
    new = [ready for ready in reversed(carried.left) if not trace.gradients.added[backward.first_gradient + ready]]
    inputs = set(new[:count])
    return replace(carried, left=tuple(ready for ready in carried.left if ready not in inputs))


def _settle_by_count(
    trace: Trace, updates: Sequence[Update], tallies: Sequence[_Tally]
) -> Counter[Tensor | None] | None:
    """Return the unsynced gradients, if the number of updated parameters says that all or none of those left are."""
    updated, clean = total_if_known(one.count for one in updates), sum(one.clean - one.unreached for one in tallies)
    left = Counter(tensor for tally in tallies for tensor in tally.left[: tally.dirty])
    if updated == clean:
        return Counter()
    # With a search for unused parameters, the buckets may also carry what earlier passes left.
    if updated is None or trace.reducer.are(ReducerAction.SEARCH_UNUSED).any():
        return None
    if not trace.has_shapes and clean < updated <= clean + left.total():
        return Counter({None: updated - clean})
    return left if updated == clean + left.total() else None


def _is_never_cleared(trace: Trace) -> bool:
    """Whether no parameter's gradient is ever set to None. An input that requires one is new in every pass."""
    first = set(trace.gradients.tensor[~trace.gradients.added].tolist())
    leaves = set(trace.activation_leaves)
    return NO_INDEX not in first and all(
        trace.tensors[number] in leaves or is_batch(trace, trace.tensors[number]) for number in first
    )


def _outlasting_steps(trace: Trace, reduction: Reduction, followed: Sequence[Carried], rounds: Rounds) -> set[Shape]:
    """Return the shapes whose optimizer sits some steps out: their gradients outlast a step, and are sent later."""
    kept: dict[Shape, bool] = defaultdict(lambda: True)
    for passes, _ in rounds:
        backward = reduction.passes[passes[0]]
        tensors = gradient_tensors(trace, backward)
        for ready in chain(*followed[passes[0]].by_hand.values()):
            if tensor := tensors[ready]:
                kept[tensor.shape] &= bool(trace.gradients.added[backward.first_gradient + ready])
    return {shape for shape, is_kept in kept.items() if is_kept}


def _used(updates: Sequence[Update], gradient_shapes: set[Shape]) -> Counter[Shape] | None:
    """Return the parameters that the optimizers changed, unless they work on other tensors, such as shards."""
    used: Counter[Shape] = Counter()
    for update in updates:
        if update.shapes is None:
            return None
        used.update(dict(update.shapes))
    return used if used.keys() - {()} and used.keys() - {()} <= gradient_shapes else None


def _enter(
    tallies: dict[Shape, _Tally],
    trace: Trace,
    backward: BackwardPass,
    carried: Carried,
    are_trained: bool,
    skip_batch: bool,
) -> None:
    tensors = gradient_tensors(trace, backward)
    sent = [
        tensors[ready] for ready in chain(carried.in_buckets or (), *carried.by_hand.values()) if ready < len(tensors)
    ]
    # A parameter that this pass did not reach still sends what earlier passes gave it.
    slots = (slot for bucket in backward.buckets for slot in bucket.slots if slot.ready is None and trace.has_shapes)
    unreached: Counter[Shape] = Counter(slot.tensor.shape for slot in slots)
    counts = Counter(tensor.shape if tensor else None for tensor in sent) + unreached
    batch = next((r for r in reversed(carried.left) if skip_batch and is_batch(trace, tensors[r])), None)
    left: dict[Shape, list[int]] = defaultdict(list)
    for ready in carried.left:
        if ready != batch:
            left[tensor.shape if (tensor := tensors[ready]) else None].append(ready)
    for shape in dict.fromkeys([*left, *counts]):
        # After a pass that was sent, whatever is added to the same gradients is the optimizer's too.
        are_held = are_trained or (not counts[shape] and tallies[shape].clean > 0)
        added = sum(bool(trace.gradients.added[backward.first_gradient + ready]) for ready in left[shape])
        unsent = [tensors[ready] for ready in left[shape]]
        tallies[shape].add(counts[shape], unreached[shape], unsent, 0 if are_held else added)
