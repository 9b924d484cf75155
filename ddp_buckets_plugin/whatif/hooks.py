"""Which of torch's compressing hooks a job can use."""

from collections.abc import Collection

from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.whatif.planner import Planner

#: By the type that each one sends.
COMPRESSION_HOOKS = {"float16": "fp16_compress_hook", "bfloat16": "bf16_compress_hook"}


def compression_hook(dtypes: Collection[str | None], backend: str | None) -> str | None:
    """Prefer bfloat16, which keeps float32's range. float16 rounds small gradients to zero, the more with more ranks.

    torch allows bfloat16's hook only with NCCL, and float16 would overflow gradients that are bfloat16 already.
    """
    if not {"float32", "float64"}.intersection(dtypes) or any("complex" in (dtype or "") for dtype in dtypes):
        return None
    if "nccl" in (backend or ""):
        return COMPRESSION_HOOKS["bfloat16"]
    return None if "bfloat16" in dtypes else COMPRESSION_HOOKS["float16"]


def has_other_hook(planner: Planner) -> bool:
    """Whether the job has a hook that is none of the compressing ones. A wrapper takes only one."""
    if (record := planner.trace.record) and record.wrappers:
        return any(one.comm_hook not in (None, *COMPRESSION_HOOKS.values()) for one in record.wrappers)
    return planner.reduction.has_reducer and (
        planner.current.compress is None or planner.refusal == Reason.HOOK_NOT_MODELLED
    )


def hook_to_use(planner: Planner) -> str | None:
    """Return the compressing hook that the job has or could take. None if it can take none."""
    record = planner.trace.record
    own = record.wrappers[-1].comm_hook if record and record.wrappers else None
    if own in COMPRESSION_HOOKS.values():
        return own
    if has_other_hook(planner):
        return None
    sent = {
        call.dtype
        for call, role in zip(planner.trace.collectives, planner.reduction.roles, strict=True)
        if role == "bucket"
    }
    if planner.current.compress and len(sent) == 1:
        return COMPRESSION_HOOKS.get(sent.pop() or "")
    return compression_hook({slot.tensor.dtype for slot in planner.reduction.parameters}, planner.trace.header.backend)
