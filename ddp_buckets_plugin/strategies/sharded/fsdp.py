"""FSDP2 and FSDP1, with HSDP. Both label their work, so their calls are known and only the sizes are worked out."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.model.collective import group_size
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.reduction import BackwardPass, Reduction, Shards
from ddp_buckets_plugin.model.tensor import ELEMENT_BYTES, size_in_bytes, total_if_known
from ddp_buckets_plugin.model.trace import CPU, Label, LabelKind, Trace
from ddp_buckets_plugin.strategies.filling import (
    Padding,
    Sending,
    fill,
    padded_rows,
    parameter_gradients,
)
from ddp_buckets_plugin.strategies.passes import (
    backward_start_us,
    calls_between,
    hook_starts_us,
    may_be_activation,
    pass_starts_us,
)
from ddp_buckets_plugin.strategies.sharded.units import Gathered, gathered_elements, sharded_strategy, uses, with_units
from ddp_buckets_plugin.strategies.strategy import recover_passes

_FSDP2_RULE = (
    "Each call of `fully_shard` makes one unit, and the first dimension of each parameter is padded to a multiple of "
    "the rank count."
)
_FSDP1_RULE = "Each wrapped module is flattened into one parameter, which is padded to a multiple of the rank count."
_Units = tuple[list[list[Sending]], dict[int, Hashable], dict[Hashable, Gathered]]


def _calls_under(trace: Trace, kind: LabelKind, *operations: str) -> list[tuple[Label, list[int]]]:
    found = []
    for label in (label for label in trace.marks.labels if label.kind == kind):
        inside = calls_between(trace, label.start_us, label.end_us)
        if calls := [index for index in inside if trace.collectives[index].operation in operations]:
            found.append((label, calls))
    return found


def _sendings(trace: Trace, passes: Sequence[BackwardPass]) -> list[list[Sending]]:
    """Return each pass's reductions, keyed by their labels. Units that are not sharded are only all-reduced."""
    starts_us = pass_starts_us(trace, passes)
    sent: list[list[Sending]] = [[] for _ in passes]
    for label, (first, *rest) in _calls_under(trace, "reduce", "reduce_scatter", "all_reduce"):
        elements = trace.collectives[first].elements
        if number := bisect_right(starts_us, label.start_us):
            sent[number - 1].append(
                Sending(key=label.unit, calls=(first,), replica_calls=tuple(rest), elements=elements)
            )
    return sent


def _ranks(trace: Trace, calls: Iterable[int]) -> int | None:
    """Return how many ranks share the largest unit."""
    largest = max((trace.collectives[call] for call in calls), key=lambda call: call.elements or 0, default=None)
    return None if largest is None else 1 if largest.operation == "all_reduce" else group_size(largest)


def _owners(trace: Trace, backward: BackwardPass, edges: Sequence[Label]) -> dict[Hashable, list[int]]:
    """Return each unit's gradients: those that came while it was the innermost whose backward pass was running."""
    hooks_us = hook_starts_us(trace, backward).tolist()
    at = bisect_left(edges, backward_start_us(trace, backward), key=lambda label: label.start_us)
    owned: dict[Hashable, list[int]] = defaultdict(list)
    inside = ["root"]
    for ready, hook_us in enumerate(hooks_us):
        while at < len(edges) and edges[at].start_us <= hook_us:
            inside = [unit for unit in inside if unit != edges[at].unit]
            if edges[at].kind == "enter":
                inside.append(edges[at].unit)
            at += 1
        owned[inside[-1] if inside else None].append(ready)
    return owned


def _fsdp2_units(trace: Trace, passes: Sequence[BackwardPass]) -> _Units:
    sent, edges = _sendings(trace, passes), [one for one in trace.marks.labels if one.kind in ("enter", "leave")]
    gathers: dict[int, Hashable] = {}
    gathered: dict[Hashable, Gathered] = {}
    # Two models can have units of one name, so the size is part of a unit's identity.
    sizes: dict[Hashable, set[int]] = defaultdict(set)
    for label, (index, *_) in _calls_under(trace, "gather", "all_gather"):
        call = trace.collectives[index]
        gathers[index] = label.unit, call.output_elements or 0
        gathered[gathers[index]] = Gathered(label.unit, call.output_elements, call.dtype)
        sizes[label.unit].add(call.output_elements or 0)
    for backward, own in zip(passes, sent, strict=True):
        owned = _owners(trace, backward, edges)
        guesses = [replace(one, members=tuple(owned[one.key])) for one in own]
        filled = fill(
            trace, backward, guesses, lambda one: padded_rows(_ranks(trace, one.calls) or 1), latest_first=True
        )
        roots: Counter[Hashable] = Counter()
        for at, one in enumerate(filled):
            key = one.key, min(sizes[one.key], key=lambda size: (size < (one.elements or 0), size), default=0)
            unit = gathered.setdefault(key, Gathered(str(one.key), one.elements, trace.collectives[one.calls[0]].dtype))
            # If `fully_shard` was called on the blocks but not on the model, all are named "root", so number them.
            own[at] = replace(one, key=(*key, roots[key]) if roots[key] else key)
            gathered[own[at].key] = unit
            roots[key] += one.key == "root"
    return sent, gathers, gathered


def _fsdp1_units(trace: Trace, passes: Sequence[BackwardPass]) -> _Units:
    """FSDP1's labels name no unit, so a unit's key is its size and its turn among those of that size.

    The forward pass gathers each unit once. The backward pass gathers and reduces them in the reverse order.
    """
    sent = _sendings(trace, passes)
    ranks = _ranks(trace, (one.calls[0] for own in sent for one in own)) or trace.header.world_size or 1
    forwards = [label for label in trace.marks.labels if label.kind == "forward"]
    gathers: dict[int, Hashable] = {}
    gathered: dict[Hashable, Gathered] = {}
    counts: Counter[Hashable] = Counter()

    def whole(index: int) -> int | None:
        return gathered_elements(trace.collectives[index], ranks)

    def is_of_unit(index: int) -> bool:
        """A layer's own all-gather has more dimensions, and the first step's check of the order sends integers."""
        call = trace.collectives[index]
        is_flat = len(call.shape or ()) <= 1 and not (call.dtype or "").startswith("int")
        return is_flat and "SyncBatchNorm" not in (call.caller or "")

    for _, calls in _calls_under(trace, "forward", "all_gather"):
        seen: Counter[Hashable] = Counter()
        for index in filter(is_of_unit, calls):
            gathers[index] = whole(index), seen[whole(index)]
            gathered[gathers[index]] = Gathered(None, whole(index), trace.collectives[index].dtype)
            seen[whole(index)] += 1
        counts |= seen
    for phase in (phase for phase in trace.phases if phase.kind == "backward" and forwards):
        left = counts.copy()
        for index in calls_between(trace, phase.start_us, phase.end_us):
            if trace.collectives[index].operation == "all_gather" and is_of_unit(index) and counts[whole(index)]:
                left[whole(index)] -= 1
                gathers[index] = whole(index), left[whole(index)] % counts[whole(index)]
    for backward, own in zip(passes, sent, strict=True):
        hooks_us = hook_starts_us(trace, backward)
        latest = [int(hooks_us.searchsorted(trace.collectives[one.calls[0]].launch_us, "right")) - 1 for one in own]
        guesses = [replace(one, members=(ready,)) for one, ready in zip(own, latest, strict=True)]
        filled = fill(trace, backward, guesses, lambda _: Padding(multiple=ranks), latest_first=True)
        left = counts.copy()
        for at, one in enumerate(filled):
            left[one.elements] -= 1
            own[at] = replace(one, key=(one.elements, left[one.elements]))
    return sent, gathers, gathered


def _ignored_bytes(trace: Trace, passes: Sequence[BackwardPass], sent: Sequence[Sequence[Sending]]) -> int:
    """Every rank holds the whole of a trained parameter that is in no unit."""
    backward, own = max(zip(passes, sent, strict=True), key=lambda pair: len(pair[1]), default=(None, ()))
    if not (backward and own and all(one.members for one in own)):
        return 0
    members = {ready for one in own for ready in one.members}
    gradients = parameter_gradients(trace, backward)
    outside = (one for at, one in gradients.items() if at not in members)
    return sum(one.size_bytes or 0 for one in outside if not may_be_activation(trace, one))


def _recover(trace: Trace) -> Reduction:
    base, is_second = recover_passes(trace), "fsdp2" in trace.marks.libraries
    sent, gathers, gathered = (_fsdp2_units if is_second else _fsdp1_units)(trace, base.passes)
    units = {one.key: one for own in sent for one in own}
    ranks, world_size = _ranks(trace, [one.calls[0] for one in units.values()] or gathers), trace.header.world_size
    across = [trace.collectives[call] for one in units.values() for call in one.replica_calls or one.calls]
    across = [call for call in across if call.operation == "all_reduce"]
    replicas = (across[0].group_size or (world_size and ranks and world_size // ranks)) if across else 1
    sent_dtypes = (trace.collectives[one.calls[0]].dtype for one in units.values())
    dtype = trace.marks.shard_dtype or next(sent_dtypes, None) or next((one.dtype for one in gathered.values()), None)
    if not trace.has_shapes and dtype != "float32":
        dtype = None  # Only the shapes of a cast show whether 16 bits are kept, or just sent.
    ignored_bytes = _ignored_bytes(trace, base.passes, sent)

    def shard_bytes(sizes: Iterable[tuple[Hashable, int | None]]) -> int | None:
        """A unit may be spread over fewer ranks than the others, as experts are."""
        own = ((size, _ranks(trace, units[key].calls) if key in units else ranks) for key, size in sizes)
        size_bytes = size_in_bytes(total_if_known(size and over and size // over for size, over in own) or None, dtype)
        return size_bytes and size_bytes + ignored_bytes

    trained = {key: one.elements for key, one in units.items()}
    # Float8 is gathered as bytes, mixed with wider types, so its count is not that of the parameters.
    held = trained | {key: one.elements for key, one in gathered.items() if one.dtype != "uint8"}
    parameter_bytes, trained_bytes = shard_bytes(held.items()), shard_bytes(trained.items())
    if is_second and parameter_bytes:
        parameter_bytes = _with_frozen_type(trace, parameter_bytes, trained_bytes or 0, dtype, gathered.values())
    name = "FSDP2" if is_second else "FSDP"
    shards = Shards(
        name=f"Hybrid {name} (HSDP)" if across and ranks != 1 else name,
        noun="unit",
        ranks=ranks,
        replicas=replicas,
        splits=() if ranks == 1 else ("parameters", "gradients", "optimizer state"),
        rule=_FSDP2_RULE if is_second else _FSDP1_RULE,
        parameter_bytes=parameter_bytes,
        gradient_bytes=trained_bytes,
        updated_bytes=trained_bytes,
        updated_dtype=dtype,
        notes=() if is_second else (Reason.FLAT_PARAMETER,),
    )
    reduction = with_units(trace, base, sent, gathers, gathered, shards)
    return _without_padding(trace, reduction) if is_second and not ignored_bytes else reduction


def _with_frozen_type(
    trace: Trace, size_bytes: int, trained_bytes: int, dtype: str | None, gathered: Iterable[Gathered]
) -> int:
    """Correct ``size_bytes``, which assumes that frozen shards have the same type as trained ones.

    If the GPU ever held less than that, they have the type that is gathered, as 16-bit weights under LoRA do.
    """
    events = trace.allocations
    on_gpu_bytes = events.allocated_bytes[(events.device != CPU) & (events.size_bytes > 0)]
    widths = [ELEMENT_BYTES[one.dtype] for one in gathered if one.dtype in ELEMENT_BYTES]
    if not (len(on_gpu_bytes) and widths and 0 < on_gpu_bytes.min() < size_bytes):
        return size_bytes
    return trained_bytes + (size_bytes - trained_bytes) * max(widths) // ELEMENT_BYTES[dtype or ""]


def _without_padding(trace: Trace, reduction: Reduction) -> Reduction:
    """FSDP2's optimizer gets only the rows that exist, so the last ranks of a group have fewer."""
    shards, rank = reduction.shards, trace.header.rank
    is_known = all(unit.slots or unit.wire_bytes == 0 for unit in reduction.buckets)
    if not (shards and shards.ranks and rank is not None and is_known):
        return reduction
    if shards.ranks * (shards.replicas or 1) != trace.header.world_size:
        return reduction  # The rank's place in its group is not known.
    padding = padded_rows(shards.ranks)
    for unit in (unit for unit in reduction.buckets if unit.predicted_bytes):
        if size_in_bytes(padding.elements(slot.tensor for slot in unit.slots), unit.dtype) != unit.size_bytes:
            return reduction  # Some parameters are not split by rows.
    elements = 0
    for rows, *rest in (slot.tensor.shape or (1,) for unit in reduction.buckets for slot in unit.slots):
        each = -(-rows // shards.ranks)
        elements += min(max(rows - rank % shards.ranks * each, 0), each) * math.prod(rest)
    return replace(reduction, shards=replace(shards, updated_bytes=size_in_bytes(elements, shards.updated_dtype)))


FSDP2 = sharded_strategy(
    name="fsdp2", id="fsdp2", recognises=lambda trace: uses(trace, "fsdp2"), recover=_recover, splits_batch_over="rank"
)
FSDP1 = replace(FSDP2, name="fsdp", id="fsdp", recognises=lambda trace: uses(trace, "fsdp"))
