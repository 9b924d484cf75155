"""Find the gradient reductions of a library that labels none of its calls."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from itertools import groupby, pairwise

from msgspec.structs import replace

from ddp_buckets_plugin.model.collective import group_size
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.tensor import total_if_known
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.strategies.carrying import OPEN_ROLES, reduces
from ddp_buckets_plugin.strategies.filling import (
    Padding,
    Sending,
    fill,
    keep_gradient_calls,
    numbered,
    parameter_gradients,
)
from ddp_buckets_plugin.strategies.passes import METRIC_ELEMENTS, pass_starts_us


def open_calls(trace: Trace, base: Reduction, *operations: str) -> list[int]:
    """Return the calls on flat tensors that have no purpose yet."""
    return [
        index
        for index, (call, role) in enumerate(zip(trace.collectives, base.roles, strict=True))
        if call.operation in operations and role in OPEN_ROLES and call.group_size != 1 and len(call.shape or ()) <= 1
    ]


def data_ranks(trace: Trace, base: Reduction) -> int | None:
    """Return the size of the group that shares the gradients."""
    calls = (
        trace.collectives[index] for index in open_calls(trace, base, "reduce_scatter", "all_gather", "all_reduce")
    )
    sized = [call for call in calls if group_size(call) and (call.elements or 0) > METRIC_ELEMENTS]
    if sized:
        return group_size(max(sized, key=lambda call: call.elements or 0))
    described = (one.size for one in trace.header.groups if (one.description or "").startswith("DATA_PARALLEL_GROUP"))
    return next(described, trace.header.world_size)


def find_buckets(
    trace: Trace, base: Reduction, padding: Padding, once_per_update: bool = False
) -> tuple[Reduction, list[list[Sending]]]:
    """Return ``base`` with ``sends_all`` set for its passes, and the sendings of each pass.

    With ``once_per_update``, buckets of equal size in different passes of one optimizer step are different buckets.
    """
    passes, sent, update_starts_us = [], [], [update.start_us for update in trace.updates]
    seen: dict[int, Counter[Hashable]] = defaultdict(Counter)
    for number, (backward, candidates) in enumerate(zip(base.passes, _candidates(trace, base), strict=True)):
        filled = fill(trace, backward, candidates, lambda _: padding)
        kept, by_total = keep_gradient_calls(parameter_gradients(trace, backward), filled, padding)
        update = bisect_left(update_starts_us, trace.gradients.start_us[backward.first_gradient])
        sent.append(numbered(kept, seen[update if once_per_update and trace.updates else number]))
        passes.append(replace(backward, sends_all=by_total))
    return replace(base, passes=tuple(passes)), sent


def _candidates(trace: Trace, base: Reduction) -> Iterator[list[Sending]]:
    """Return, for each pass, the reductions up to the next pass or optimizer step."""
    calls = open_calls(trace, base, "all_reduce", "reduce_scatter", "reduce")
    launches_us = [trace.collectives[index].launch_us for index in calls]
    starts_us = [*pass_starts_us(trace, base.passes), math.inf]
    updates_us = [*(update.start_us for update in trace.updates), math.inf]

    def bucket_of(index: int) -> Hashable:
        """A bucket that is reduced to each of its owners in turn takes several calls, all from one hook."""
        call = trace.collectives[index]
        hooks = (column.searchsorted(call.launch_us) for column in (trace.gradients.start_us, trace.gradients.end_us))
        return tuple(hooks) if call.operation == "reduce" else index

    for start_us, next_us in pairwise(starts_us):
        end_us = min(next_us, updates_us[bisect_right(updates_us, start_us)])
        own = calls[bisect_left(launches_us, start_us) : bisect_left(launches_us, end_us)]
        grouped = (tuple(group) for _, group in groupby((i for i in own if reduces(trace.collectives[i])), bucket_of))
        yield [
            Sending(key=None, calls=group, elements=total_if_known(trace.collectives[i].elements for i in group))
            for group in grouped
        ]


def limit_note(option: str, low: float, high: float, default: int) -> tuple[str, bool]:
    """Say which limits, above ``low`` and up to ``high`` elements, give a layout, and if the default is one of them."""
    if low < default <= high:
        return f"The default `{option}` of {default:,} elements gives these buckets.", True
    if low >= high:
        return f"No single `{option}` gives these buckets in the order in which their gradients arrived.", False
    bounds = f"from {low + 1:,.0f} to {high:,.0f}" if math.isfinite(high) else f"of {low + 1:,.0f} or more"
    return f"These buckets follow from a `{option}` {bounds} elements.", False
