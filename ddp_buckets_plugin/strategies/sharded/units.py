"""What all sharded strategies share: from each pass's sendings to the job's units, its holdings and its layout."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from statistics import median_high

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.collective import Collective
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.reduction import BackwardPass, BucketContents, Reduction, Shards, Slot
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.model.tensor import size_in_bytes, total_if_known
from ddp_buckets_plugin.model.trace import NO_INDEX, Library, Trace
from ddp_buckets_plugin.model.units import format_bytes
from ddp_buckets_plugin.schema.buckets import Agreement, Bucket, Buckets, Sharding
from ddp_buckets_plugin.strategies.carrying import gradient_tensors
from ddp_buckets_plugin.strategies.filling import Sending
from ddp_buckets_plugin.strategies.passes import step_at
from ddp_buckets_plugin.strategies.strategy import (
    Figure,
    Strategy,
    TensorMemory,
    describe_bucket,
    observed_layout,
    optimizer_figure,
    why_no_sizes,
)

_TIMES = {1: "once", 2: "twice"}


class Gathered(Struct, frozen=True):
    """A unit whose parameters are gathered as one, and so give it its size."""

    name: str | None
    elements: int | None
    dtype: str | None


def with_units(
    trace: Trace,
    base: Reduction,
    sent: Sequence[Sequence[Sending]],
    gathers: Mapping[int, Hashable],
    gathered: Mapping[Hashable, Gathered],
    shards: Shards,
) -> Reduction:
    """Return ``base`` with the job's units as its buckets, and with the roles of their calls.

    ``sent`` has an entry for each of ``base.passes``. ``gathers`` maps each all-gather to the key of its unit, or to
    None. ``gathered`` describes the units by that key, frozen ones included.
    """
    roles = list(base.roles)
    units: dict[Hashable, BucketContents] = {}
    contents = [
        [_contents(trace, backward, one, gathered.get(one.key)) for one in own]
        for backward, own in zip(base.passes, sent, strict=True)
    ]
    # The latest of the passes that send most gives the order.
    for number in sorted(range(len(sent)), key=lambda number: (-len(sent[number]), -number)):
        for one, unit in zip(sent[number], contents[number], strict=True):
            units.setdefault(one.key, unit)
            for call in (*one.calls, *one.replica_calls):
                roles[call] = "unit_reduce" if call in one.calls else "replica_reduce"
    for key, frozen in gathered.items():
        size_bytes = size_in_bytes(frozen.elements, frozen.dtype)
        units.setdefault(
            key, BucketContents(wrapper=0, size_bytes=size_bytes, wire_bytes=0, dtype=frozen.dtype, name=frozen.name)
        )
    for call in gathers:
        roles[call] = "unit_gather"
    position = {key: number for number, key in enumerate(units)}
    passes = tuple(
        replace(
            backward,
            buckets=tuple(own_units),
            sent_by=tuple((*one.calls, *one.replica_calls) for one in own),
            steady=bool(own),
            positions=tuple(position[one.key] for one in own),
        )
        for backward, own, own_units in zip(base.passes, sent, contents, strict=True)
    )
    shards = replace(
        shards,
        gathers={call: position[key] for call, key in gathers.items() if key in position},
        is_fitted=shards.is_fitted or any(one.is_fitted for own in sent for one in own),
    )
    # The wrappers are dropped so that the planner offers no DDP layout for a sharded job.
    return replace(base, passes=passes, buckets=tuple(units.values()), roles=tuple(roles), wrappers=(), shards=shards)


def _contents(trace: Trace, backward: BackwardPass, sent: Sending, gathered: Gathered | None) -> BucketContents:
    call, first = trace.collectives[sent.calls[0]], backward.first_gradient
    unit = gathered or Gathered(None, sent.elements, call.dtype)
    rows = [first + ready for ready in sent.members]
    slots = tuple(
        Slot(tensor=trace.tensors[tensor], ready=ready, module=None if module == NO_INDEX else trace.modules[module])
        for ready, tensor, module in zip(
            sent.members, trace.gradients.tensor[rows].tolist(), trace.gradients.module[rows].tolist(), strict=True
        )
    )
    return BucketContents(
        wrapper=0,
        name=unit.name,
        size_bytes=size_in_bytes(unit.elements, unit.dtype),
        wire_bytes=size_in_bytes(sent.elements, call.dtype),
        dtype=unit.dtype,
        slots=slots,
        parameter_count=len(slots) or None,
        # A unit that gathers more than it reduces has frozen parameters, whose shapes no trace shows.
        predicted_bytes=size_in_bytes(sent.predicted_elements, unit.dtype) if unit.elements == sent.elements else None,
    )


def gathered_elements(call: Collective, ranks: int | None) -> int | None:
    """Return the size of an all-gather's result. A trace may show only this rank's piece."""
    return call.output_elements or (call.elements and ranks and call.elements * ranks)


def uses(trace: Trace, *libraries: Library) -> bool:
    """One process shards nothing, whatever it imports."""
    is_distributed = (trace.header.world_size or 0) > 1 or (trace.header.world_size is None and bool(trace.collectives))
    return is_distributed and any(library in trace.marks.libraries for library in libraries)


def gradient_dtype(trace: Trace, reduction: Reduction) -> str | None:
    """Return the type of the largest gradient."""
    tensors = (tensor for one in reduction.passes[-1:] for tensor in gradient_tensors(trace, one) if tensor)
    return next((tensor.dtype for tensor in sorted(tensors, key=lambda tensor: -tensor.elements)), None)


def holdings(trace: Trace, reduction: Reduction) -> TensorMemory:
    shards = reduction.shards
    assert shards

    def figure(size_bytes: int | None, what: str, whole: str) -> Figure:
        if size_bytes is None:
            return Figure(None, why_no_sizes(trace))
        return Figure(size_bytes, f"A rank holds only its shard of the {what}." if what in shards.splits else whole)

    parameters = figure(shards.parameter_bytes, "parameters", Reason.WHOLE_PARAMETERS)
    whole = Reason.WHOLE_GRADIENTS if shards.gradient_bytes else Reason.GRADIENTS_IN_BUFFERS
    kept = Reason.PADDED_BUFFERS if shards.buffer_bytes else Reason.NO_LASTING_BUFFER
    return TensorMemory(
        parameters=parameters,
        gradients=figure(shards.gradient_bytes, "gradients", whole),
        buckets=Figure(shards.buffer_bytes, why_no_sizes(trace) if shards.buffer_bytes is None else kept),
        optimizer=optimizer_figure(trace.record),
        duplicate_bytes=None,
        notes=(parameters.note,) if parameters.size_bytes else (),
    )


def describe_sharding(trace: Trace, reduction: Reduction) -> Sharding | None:
    shards = reduction.shards
    if shards is None:
        return None
    # Only the backward pass makes a call from inside an autograd node.
    regathered = (
        reduction.buckets[unit].size_bytes or 0 for at, unit in shards.gathers.items() if trace.collectives[at].caller
    )
    steps = max(len({one.step for one in reduction.passes}), 1)
    return Sharding(
        name=shards.name,
        ranks=shards.ranks,
        replicas=shards.replicas,
        splits=shards.splits,
        rule=shards.rule,
        regathered_bytes=sum(regathered) // steps,
        owned_bytes=shards.owned_bytes,
        predicted_owned_bytes=shards.predicted_owned_bytes,
    )


def _layout(trace: Trace, reduction: Reduction, assumptions: Assumptions) -> Buckets:
    if (shards := reduction.shards) is None:
        return observed_layout(trace, reduction, assumptions)
    gathers = Counter(
        (unit, step_at(trace, trace.collectives[call].launch_us)) for call, unit in shards.gathers.items()
    )
    sends = Counter((unit, one.step) for one in reduction.passes for unit in one.positions)

    steps = {one.step for one in reduction.passes} or set(range(len(trace.steps)))

    def usual(counts: Counter[tuple[int, int]], unit: int) -> int:
        return median_high([counts[unit, step] for step in steps if counts[unit, step]] or [0])

    def how_it_moves(number: int, unit: BucketContents) -> str:
        verbs = (("gathered", usual(gathers, number)), ("reduced", usual(sends, number)))
        moves = " and ".join(f"{verb} {_TIMES.get(count, f'{count} times')}" for verb, count in verbs if count)
        busy = sum(sends[number, step] > 0 for step in steps)
        when = f"{busy:,} of the {len(steps):,} steps" if 0 < busy < len(steps) else "a step"
        return " ".join(filter(None, (moves and f"It is {moves} in {when}.", _rest_of(unit, shards))))

    units = reduction.buckets
    observed = tuple(
        replace(
            describe_bucket(unit),
            as_predicted=None if unit.predicted_bytes is None else unit.predicted_bytes == unit.size_bytes,
            reason=how_it_moves(number, unit),
        )
        for number, unit in enumerate(units)
    )
    checks = [one.as_predicted for one in observed if one.as_predicted is not None]
    is_unexplained = any(unit.wire_bytes != 0 and not unit.slots for unit in units)
    agreement: Agreement = "mismatch" if not all(checks) else "consistent" if shards.is_fitted else "exact"
    unknown: dict[str, str] = {}
    if is_unexplained:
        unknown["parameters"] = Reason.UNIT_MEMBERS_HIDDEN if trace.has_shapes else Reason.NO_SHAPES
    if any(unit.size_bytes is None for unit in units):
        unknown["bytes"] = Reason.BUCKET_WITHOUT_SIZE
    if not units:
        unknown["observed"] = Reason.NO_STEP_SENDS
    return Buckets(
        noun=shards.noun,
        observed=observed,
        predicted=tuple(Bucket(bytes=one.predicted_bytes, dtype=one.dtype, parameters=()) for one in units if checks),
        agreement=agreement if checks and not is_unexplained else "unknown",
        total_bytes=total_if_known(unit.size_bytes for unit in units) if units else None,
        syncs_per_step=max((usual(sends, number) for number in range(len(units))), default=0) or None,
        notes=shards.notes,
        sources={"observed": "measured"} if units else {},
        unknown=unknown,
    )


def _rest_of(unit: BucketContents, shards: Shards) -> str | None:
    """Say what it holds besides its gradients."""
    if unit.wire_bytes == 0:
        return "It gets no gradients."
    held_bytes = size_in_bytes(sum(slot.tensor.elements for slot in unit.slots), unit.dtype)
    if not (held_bytes and unit.size_bytes and unit.size_bytes > held_bytes):
        return None
    rest = "padding" if unit.predicted_bytes or shards.by_hand else "padding and parameters without a gradient"
    return f"It has {format_bytes(unit.size_bytes - held_bytes)} of {rest}."


#: Declares a strategy whose ``recover`` ends in ``with_units``.
sharded_strategy: Callable[..., Strategy] = partial(Strategy, holdings=holdings, layout=_layout)
