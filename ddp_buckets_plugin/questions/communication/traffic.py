"""Calls beside the gradients' that a job could do without: large buffers, many small tensors, and SyncBatchNorm."""

from typing import Literal

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.step_table import StepTable, is_idle
from ddp_buckets_plugin.model.limits import NOTABLE_BYTES, SMALL_CALL_BYTES, SMALL_SHARE
from ddp_buckets_plugin.model.reduction import Role

TrafficKind = Literal["buffers", "small", "sync_batch_norm"]
_ROLES: dict[TrafficKind, tuple[Role, ...]] = {
    "buffers": ("buffers",),
    "small": ("metric", "other"),
    "sync_batch_norm": ("sync_batch_norm",),
}
#: From this many in a step, small calls are worth joining.
_MANY_CALLS = 10


class SideTraffic(Struct, frozen=True, kw_only=True):
    roles: tuple[Role, ...]
    #: In one step of the rank that speaks for the run.
    calls: float
    size_bytes: float
    #: Its transfers that no compute hides, in the mean step. None without timed steady steps.
    exposed_us: float | None
    #: How long the GPU waits for the host's part of it, in the mean step.
    idle_us: float = 0.0
    #: The least that any rank waits in these calls. That comes from their number, and not from a slow rank.
    wait_us: float = 0.0


def side_traffic(evidence: Evidence) -> dict[TrafficKind, SideTraffic]:
    """Return the kinds of which the run has enough to matter."""
    if not evidence.timing.typical.get(evidence.reference_rank):
        return {}
    own, table = evidence.run.ranks[evidence.reference_rank], evidence.timing.table
    found = {kind: _measure(evidence, kind) for kind in _ROLES}
    matters: dict[TrafficKind, bool] = {
        # BatchNorm's statistics stay below this, and need their broadcast.
        "buffers": found["buffers"].size_bytes >= NOTABLE_BYTES,
        "small": own.trains and found["small"].calls >= _MANY_CALLS,
        "sync_batch_norm": table is not None
        and (found["sync_batch_norm"].exposed_us or 0) + found["sync_batch_norm"].idle_us
        >= SMALL_SHARE * table.median_step_us,
    }
    return {kind: traffic for kind, traffic in found.items() if matters[kind]}


def _measure(evidence: Evidence, kind: TrafficKind) -> SideTraffic:
    matching, table, roles = evidence.matching, evidence.timing.table, _ROLES[kind]
    rows, steps = matching.calls.rows[evidence.reference_rank], evidence.timing.typical[evidence.reference_rank]
    of_roles = np.array([call.role in roles and call.group_size != 1 for call in matching.calls.kinds[rows]], np.bool_)
    of_roles &= np.isin(matching.calls.step[rows], steps)
    sizes, transfer_us = np.nan_to_num(matching.calls.size_bytes[rows]), np.nan_to_num(matching.transfer_us[rows])
    chosen = of_roles & (sizes > 0) & (sizes <= SMALL_CALL_BYTES) if kind == "small" else of_roles
    # The table has these roles' calls of all sizes together.
    share = float(transfer_us[chosen].sum() / (transfer_us[of_roles].sum() or 1))
    return SideTraffic(
        roles=roles,
        calls=int(chosen.sum()) / len(steps),
        size_bytes=float(sizes[chosen].sum()) / len(steps),
        exposed_us=share * table.mean_us(lambda key: key.cause == "transfer" and key.is_at(*roles)) if table else None,
        idle_us=table.mean_us(lambda key: is_idle(key) and key.is_at(*roles)) if table else 0.0,
        wait_us=_least_wait_us(table, roles) if table and kind == "sync_batch_norm" else 0.0,
    )


def _least_wait_us(table: StepTable, roles: tuple[Role, ...]) -> float:
    return float(table.by_step(lambda key: key.cause == "waiting" and key.is_at(*roles)).mean(axis=1).min())
