"""Tell the traffic of tensor and pipeline parallelism from that of data parallelism, by process group."""

import re
from collections.abc import Sequence
from typing import cast

from ddp_buckets_plugin.model.collective import POINT_TO_POINT, Collective
from ddp_buckets_plugin.model.reduction import Role
from ddp_buckets_plugin.model.trace import Trace

#: As Megatron describes its groups, and as people name the dimensions of a device mesh.
_DESCRIBED = re.compile(
    r"(?P<tensor_parallel>TENSOR_MODEL_PARALLEL|mesh_(tp|tensor\w*)$)"
    r"|(?P<pipeline_parallel>PIPELINE_MODEL_PARALLEL|(POSITION_)?EMBEDDING_GROUP|mesh_(pp|pipe\w*)$)"
    r"|(?P<other>CONTEXT_PARALLEL|EXPERT_MODEL|mesh_(cp|ep)$)"
)
_OF_LAYERS = ("all_reduce", "all_gather", "reduce_scatter")
#: The autograd nodes in which sharding libraries and comm hooks send parameters and gradients.
_NO_LAYER = re.compile("AccumulateGrad|PostBackward|PreBackward|SyncBatchNorm")


def name_parallel_traffic(trace: Trace, roles: Sequence[Role]) -> tuple[Role, ...]:
    """Return ``roles``, with a purpose for those of the unexplained calls that carry activations."""
    groups, world_size = trace.header.groups, trace.header.world_size or 0
    described: dict[str | None, Role] = {
        group.name: cast(Role, match.lastgroup)
        for group in groups
        if (match := _DESCRIBED.match(group.description or "")) and group.size != 1
    }
    if not described and not any(1 < (group.size or 0) < world_size for group in groups):
        return tuple(roles)
    calls = list(zip(trace.collectives, roles, strict=True))
    of_data = {call.group for call, role in calls if role not in ("other", "metric") and call.group}
    # Only a layer communicates inside an autograd node. Its forward pass uses the same group and sizes.
    of_layers = {
        _channel(call)
        for call, role in calls
        if role == "other" and call.operation in _OF_LAYERS and call.caller and not _NO_LAYER.search(call.caller)
    }

    def purpose(call: Collective, role: Role) -> Role:
        if role not in ("other", "metric") or call.group in of_data:
            return role
        if call.group in described:
            return described[call.group]
        if call.operation in POINT_TO_POINT:
            return "pipeline_parallel" if len(trace.gradients.start_us) else role
        is_layers = call.operation in _OF_LAYERS and _channel(call) in of_layers
        return "tensor_parallel" if is_layers and (call.group or call.elements or call.caller) else role

    return tuple(purpose(call, role) for call, role in calls)


def _channel(call: Collective) -> str | int:
    """gloo does not say which group a call is on, so there the size of the whole tensor stands in."""
    return call.group or max(call.elements or 0, call.output_elements or 0)
