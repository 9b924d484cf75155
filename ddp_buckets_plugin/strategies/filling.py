"""Which gradients of a backward pass each of its reductions held, by how the strategy pads them."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.reduction import BackwardPass
from ddp_buckets_plugin.model.tensor import Tensor, total_if_known
from ddp_buckets_plugin.model.trace import NO_INDEX, Trace
from ddp_buckets_plugin.strategies.passes import METRIC_ELEMENTS, hook_starts_us

#: Gradients by their place in the ready order.
Waiting = dict[int, Tensor]

#: Bounds the search for the gradients that go without padding, in elements.
_MOST_PADDING = 1 << 24


class Padding(Struct, frozen=True):
    """A unit has ``each`` elements for every gradient, and their sum is rounded up to ``multiple``."""

    each: Callable[[Tensor], int] = lambda tensor: tensor.elements
    multiple: int = 1
    #: Whether a gradient may also go without its padding.
    is_optional: Callable[[Tensor], bool] = lambda _: False

    def elements(self, tensors: Iterable[Tensor]) -> int:
        return round_up(sum(map(self.each, tensors)), self.multiple)

    def may_come_to(self, tensors: Sequence[Tensor], elements: int | None) -> bool:
        """Whether the gradients have that size once some of them go without their padding."""
        paddings = [self.each(tensor) - tensor.elements for tensor in tensors if self.is_optional(tensor)]
        missing = self.elements(tensors) - (elements or 0)
        if not 0 <= missing <= min(sum(paddings), _MOST_PADDING):
            return False
        sums = 1  # Bit n is set if some of the paddings add up to n.
        for padding in (padding for padding in paddings if 0 < padding <= missing):
            sums = (sums | sums << padding) & ((2 << missing) - 1)
        return bool(sums >> missing)


class Sending(Struct, frozen=True, kw_only=True):
    """One reduction of one unit's gradients."""

    #: Equal whenever the same unit is sent.
    key: Hashable
    #: Positions in ``Trace.collectives``.
    calls: tuple[int, ...]
    elements: int | None
    #: The all-reduce across replicas that follows under HSDP.
    replica_calls: tuple[int, ...] = ()
    #: The gradients that it held, by their places in the ready order.
    members: tuple[int, ...] = ()
    #: What the strategy's rule makes of ``members``.
    predicted_elements: int | None = None
    #: Whether ``members`` were picked because they fit, which makes the prediction a consistency check.
    is_fitted: bool = False


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def padded_rows(ranks: int) -> Padding:
    """Pad each tensor's first dimension to a multiple of the ranks, as FSDP2 does.

    Under ``shard_placement_fn`` it may split another dimension instead, but only one that needs no padding.
    """
    return Padding(
        lambda tensor: round_up(math.prod(tensor.shape[:1]), ranks) * math.prod(tensor.shape[1:]),
        is_optional=lambda tensor: any(length % ranks == 0 for length in tensor.shape[1:]),
    )


def neighbours(waiting: Waiting, elements: int, padding: Padding) -> tuple[int, ...]:
    """Return the earliest run of consecutive gradients whose padded size is ``elements``, as long as it can be."""
    places, totals = list(waiting), [0, *accumulate(map(padding.each, waiting.values()))]
    for start, total in enumerate(totals):
        end = bisect_right(totals, total + elements) - 1
        if end > start and round_up(totals[end] - total, padding.multiple) == elements:
            return tuple(sorted(places[start:end]))
    return ()


def parameter_gradients(trace: Trace, backward: BackwardPass, apart_from: Container[int] = ()) -> Waiting:
    """Return a pass's gradients, without undefined or empty ones and those of reentrant checkpoints' inputs."""
    inputs, found = Counter(trace.activation_leaves), {}
    for ready, number in enumerate(trace.gradients.tensor[backward.first_gradient : backward.end_gradient].tolist()):
        if number == NO_INDEX or ready in apart_from:
            continue
        tensor = trace.tensors[number]
        if inputs[tensor]:
            inputs[tensor] -= 1
        elif tensor.elements:
            found[ready] = tensor
    return found


def fill(
    trace: Trace,
    backward: BackwardPass,
    sendings: Sequence[Sending],
    padding: Callable[[Sending], Padding],
    latest_first: bool = False,
) -> list[Sending]:
    """Find the gradients that each of a pass's sendings held. Its present ``members`` are kept if they add up."""
    gradients = parameter_gradients(trace, backward)
    coming, hooks_us = list(reversed(gradients)), hook_starts_us(trace, backward)
    waiting: Waiting = {}
    filled = []
    for one in sendings:
        while coming and hooks_us[coming[-1]] <= trace.collectives[one.calls[0]].launch_us:
            ready = coming.pop()
            waiting[ready] = gradients[ready]
        rule, named = padding(one), tuple(ready for ready in one.members if ready in waiting)
        members, tensors = named, [waiting[ready] for ready in named]
        if is_fitted := rule.elements(tensors) != one.elements:
            order = dict(reversed(waiting.items())) if latest_first else waiting
            members = neighbours(order, one.elements or 0, rule)
            if rule.may_come_to(tensors, one.elements):
                # If other members fit as well, the size does not tell whether padding or a gradient is missing.
                members = () if members else named
        for ready in members:
            del waiting[ready]
        predicted = one.elements if members else None
        filled.append(
            replace(one, members=members, predicted_elements=predicted, is_fitted=is_fitted and bool(members or named))
        )
    return filled


def keep_gradient_calls(gradients: Waiting, filled: Sequence[Sending], padding: Padding) -> tuple[list[Sending], bool]:
    """Drop the calls of ``filled`` that hold no gradients, such as metrics.

    Also return whether the calls that are kept add up to the gradients only as a whole, so that no members are known.
    """
    kept: list[Sending] = []
    missing = len(gradients)
    for one in filled:
        if (missing or not gradients) and (one.members or (one.elements or math.inf) > METRIC_ELEMENTS):
            kept.append(one)
            missing -= len(one.members)
    if all(one.members for one in kept) or not gradients:
        return kept, False
    # The library takes the parameters in the order of their definition, which need not be that of their gradients.
    wanted = sum(map(padding.each, gradients.values()))
    for count in range(1, len(filled) + 1):
        if 0 <= (total_if_known(one.elements for one in filled[:count]) or 0) - wanted < count * padding.multiple:
            return [replace(one, members=(), predicted_elements=None) for one in filled[:count]], True
    return kept, False


def numbered(sendings: Iterable[Sending], seen: Counter[Hashable]) -> list[Sending]:
    """Units without names are told apart by their size, and then by their order."""
    keyed = []
    for one in sendings:
        keyed.append(replace(one, key=(one.elements, seen[one.elements])))
        seen[one.elements] += 1
    return keyed
