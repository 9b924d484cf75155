"""What each collective of a trace was for."""

from collections.abc import Sequence

from ddp_buckets_plugin.analysis.buckets.cutting import Cut
from ddp_buckets_plugin.analysis.buckets.patterns import PassEvents
from ddp_buckets_plugin.model.collective import Collective
from ddp_buckets_plugin.model.reduction import Role, Setup
from ddp_buckets_plugin.model.trace import Phase, Trace

#: The most values that an all-reduce of losses or counters is taken to hold.
_METRIC_ELEMENTS = 64


def name_roles(
    trace: Trace, passes: Sequence[tuple[PassEvents, Cut]], setups: Sequence[Setup], forward_of: dict[int, Phase]
) -> tuple[Role, ...]:
    roles = [_own_role(call, index in forward_of) for index, call in enumerate(trace.collectives)]
    _name_joins(trace, roles, forward_of)
    for setup in setups:
        for index in setup.collectives:
            roles[index] = setup.kind
    for events, cut in passes:
        for call, index in zip(events.pattern.calls, events.collectives, strict=True):
            if call.in_hook:
                roles[index] = (
                    "bucket" if cut.nesting > 1 or cut.method == "unexplained" else "gradient_outside_buckets"
                )
        for position in cut.used_maps:
            roles[events.collectives[position]] = "used_parameter_map"
        for positions in cut.calls:
            for position in positions:
                roles[events.collectives[position]] = "bucket"
    return tuple(roles)


def _own_role(call: Collective, in_forward: bool) -> Role:
    if "SyncBatchNorm" in (call.caller or ""):
        return "sync_batch_norm"
    if call.operation == "all_reduce" and call.caller == "AccumulateGrad":
        return "gradient_outside_buckets"
    if call.operation == "broadcast" and in_forward and call.caller is None:
        return "buffers"
    small = call.elements is not None and call.elements <= _METRIC_ELEMENTS
    return "metric" if call.operation == "all_reduce" and small and call.caller is None else "other"


def _name_joins(trace: Trace, roles: list[Role], forward_of: dict[int, Phase]) -> None:
    """Under ``join()`` each forward opens with two all-reduces of one value."""
    calls_in: dict[Phase, list[int]] = {}
    for index, phase in sorted(forward_of.items()):
        calls_in.setdefault(phase, []).append(index)
    for calls in calls_in.values():
        singles = [index for index in calls if roles[index] == "metric" and trace.collectives[index].elements == 1]
        if len(singles) >= 2 and singles[0] == calls[0]:
            roles[singles[0]] = roles[singles[1]] = "join"
