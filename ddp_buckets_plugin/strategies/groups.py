"""Tell a rank's tensor and pipeline axes from its data axis, by process group and by what the calls carry."""

import re
from bisect import bisect_left
from collections.abc import Sequence

from msgspec.structs import replace

from ddp_buckets_plugin.model.collective import POINT_TO_POINT, Collective, group_size
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.reduction import MODEL_ROLES, UNIT_ROLES, Axes, Reduction, Role
from ddp_buckets_plugin.model.trace import ProcessGroup, Trace

#: As Megatron describes its groups, and as people name the dimensions of a device mesh.
_DESCRIBED = re.compile(
    r"(?P<tensor>TENSOR_MODEL_PARALLEL|mesh_(tp|tensor\w*)$)"
    r"|(?P<pipeline>PIPELINE_MODEL_PARALLEL|mesh_(pp|pipe\w*)$)"
    r"|(?P<embedding>(POSITION_)?EMBEDDING_GROUP)"
    r"|(?P<context>CONTEXT_PARALLEL|mesh_(cp|sp|context\w*)$)"
    r"|(?P<expert>EXPERT_MODEL|mesh_ep$)"
)
_ROLES: dict[str, Role] = {
    "tensor": "tensor_parallel",
    "pipeline": "pipeline_parallel",
    "embedding": "pipeline_parallel",
}
_OF_LAYERS = ("all_reduce", "all_gather", "reduce_scatter")
#: The autograd nodes in which sharding libraries and comm hooks send parameters and gradients.
_NO_LAYER = re.compile("AccumulateGrad|PostBackward|PreBackward|SyncBatchNorm")


def with_axes(trace: Trace, reduction: Reduction) -> Reduction:
    """Add the rank's axes, and give a role to the unexplained calls of tensor and pipeline parallelism.

    A group's description names its axis, where there is one. Otherwise a tensor axis shows in collectives that layers
    make in both passes, and a pipeline in a receive before the backward pass. Any other traffic of activations, such as
    an all-to-all, only sets ``Axes.exchanges``.
    """
    # A strategy may have called this before it named its own calls, so the roles from that call are dropped.
    unnamed: list[Role] = ["other" if role in MODEL_ROLES else role for role in reduction.roles]
    calls = list(zip(trace.collectives, unnamed, strict=True))
    data = _data_size(trace, reduction)
    loose = [(call, role) for call, role in calls if role in ("other", "metric") and call.group_size != 1]
    exchanges = any(call.operation in ("all_to_all", "coalesced") for call, _ in loose)
    in_backward = [call for call, _ in loose if call.caller and not _NO_LAYER.search(call.caller)]
    # Calls in the forward pass belong to layers only if the backward pass has such calls too.
    plain = [call for call, role in loose if in_backward and role == "other" and call.caller is None]
    in_forward = [call for call in plain if trace.precedes_backward(call.launch_us)]
    messages = [call for call, _ in loose if call.operation in POINT_TO_POINT]
    described = {
        match.lastgroup or "": group
        for group in trace.header.groups
        if (match := _DESCRIBED.match(group.description or "")) and group.size != 1
    }
    axes = Axes(data=data, unknown=Reason.CONTEXT_PARALLEL if "context" in described else None)
    if (data or 1) == trace.header.world_size:  # Every rank is a replica.
        exchanges |= bool(in_forward or messages)
        return replace(reduction, roles=tuple(unnamed), axes=replace(axes, exchanges=exchanges))

    of_data = {call.group for call, role in calls if role in ("bucket", *UNIT_ROLES) and call.group}
    named = {group.name: _ROLES.get(kind, "other") for kind, group in described.items()}
    channels = _tensor_channels(in_forward, [call for call in in_backward if call.group not in of_data])
    if exchanges and not trace.header.groups:
        channels = set()  # Sharded tables scatter and gather too, and only the groups could tell them apart.
    has_stages = any(
        call.operation == "recv" and call.caller is None and trace.precedes_backward(call.launch_us)
        for call in messages
    )

    def purpose(call: Collective, role: Role) -> Role:
        if role not in ("other", "metric") or call.group_size == 1:
            return role
        if call.group in named:
            return named[call.group or ""]
        if call.operation in POINT_TO_POINT:
            return "pipeline_parallel" if has_stages else role
        return "tensor_parallel" if call.operation in _OF_LAYERS and _channel(call) in channels else role

    roles = tuple(purpose(call, role) for call, role in calls)
    split_layers = [call for call, role in zip(trace.collectives, roles, strict=True) if role == "tensor_parallel"]
    if split_layers or ("tensor" in described and in_backward):
        reduces = any(backward.sent_by for backward in reduction.passes)
        group = described.get("tensor") or _group_of(trace, split_layers[0], beside_data=data != 1 and reduces)
        members, rank = list(group.ranks or ()), trace.header.rank
        axes = replace(axes, tensor=group.size, tensor_rank=members.index(rank) if rank in members else None)
    if has_stages:
        stages = described["pipeline"].size if "pipeline" in described else None
        # A stage's input is a leaf with the shape of a message. Reentrant checkpoints have such leaves on any stage.
        leaves = {leaf.shape for leaf in trace.activation_leaves if not trace.checkpoints_per_pass}
        has_input = any(call.shape in leaves for call in messages)
        sends_back = any(call.operation == "send" and _follows_passes(trace, call.launch_us) for call in messages)
        axes = replace(axes, pipeline=stages, sends_back=sends_back, has_several_stages=not sends_back and has_input)
    if ("tensor" in described and axes.tensor == 1) or ("pipeline" in described and not has_stages):
        axes = replace(axes, unknown=Reason.SILENT_AXIS)
    exchanges |= bool(messages) and not has_stages
    exchanges |= bool(in_forward) and any(purpose(call, "other") == "other" for call in in_backward)
    return replace(reduction, roles=roles, axes=replace(axes, exchanges=exchanges))


def _data_size(trace: Trace, reduction: Reduction) -> int | None:
    """Return how many ranks share the gradients, by the groups that carry them.

    Under HSDP it is the product of two groups' sizes. Experts may use a smaller group, so the largest one counts.
    """
    carriers = {index for backward in reduction.passes for indices in backward.sent_by for index in indices}
    sizes: dict[bool, int] = {}
    for index, (call, role) in enumerate(zip(trace.collectives, reduction.roles, strict=True)):
        if index in carriers or role == "bucket":
            if not (size := _group_of(trace, call).size):
                return None
            sizes[role == "replica_reduce"] = max(size, sizes.get(role == "replica_reduce", 1))
    return sizes.get(False, 1) * sizes.get(True, 1) if sizes else None


def _tensor_channels(in_forward: Sequence[Collective], in_backward: Sequence[Collective]) -> set[str | int]:
    """Return the channels that split layers use. Such a layer communicates in both passes, and sums in at least one.

    Gathering in the forward pass and scattering in the backward pass is what sharded parameters do instead.
    """
    forward = {(_channel(call), call.operation) for call in in_forward}
    return {
        _channel(call)
        for call in in_backward
        for operation in (_OF_LAYERS if call.operation == "all_reduce" else ("all_reduce", "reduce_scatter"))
        if call.operation in _OF_LAYERS and (_channel(call), operation) in forward
    }


def _channel(call: Collective) -> str | int:
    """gloo does not say which group a call is on, so there the size of the whole tensor stands in."""
    return call.group or max(call.elements or 0, call.output_elements or 0)


def _group_of(trace: Trace, call: Collective, beside_data: bool = False) -> ProcessGroup:
    """Where the call does not name its group, say what all groups that it could be on have in common."""
    header, size = trace.header, call.group_size if call.operation == "all_reduce" else group_size(call)
    fitting = [one for one in header.groups if (one.name == call.group if call.group else (one.size or 0) > 1)]
    fitting = [one for one in fitting if size in (None, one.size)]
    subgroups = [one for one in fitting if one.size != header.world_size]
    if beside_data and len({one.ranks for one in subgroups}) > 1:
        fitting = subgroups  # Each of the two axes has one.
    sizes, members = {one.size for one in fitting}, {one.ranks for one in fitting}
    if not header.groups and (header.world_size or 4) < 4:
        sizes = {header.world_size}  # So few ranks leave no room for two axes.
    size = size or (sizes.pop() if len(sizes) == 1 else None)
    return ProcessGroup(call.group or "", size, members.pop() if len(members) == 1 else None)


def _follows_passes(trace: Trace, time_us: float) -> bool:
    """Whether a moment lies between the last backward pass and its optimizer's step."""
    earlier = reversed(range(bisect_left(trace.phases, time_us, key=lambda phase: phase.start_us)))
    kinds = (kind for at in earlier if (kind := trace.phases[at].kind) in ("backward", "optimizer"))
    return next(kinds, None) == "backward" and not trace.precedes_backward(time_us)
