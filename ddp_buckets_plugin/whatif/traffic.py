"""The calls that the replay of buckets leaves out, and what another link or rank count would do to them."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.link import Fabric, nominal_link
from ddp_buckets_plugin.model.collective import POINT_TO_POINT, bus_factor, is_gathering
from ddp_buckets_plugin.model.reduction import DATA_ROLES, MODEL_ROLES, Role
from ddp_buckets_plugin.model.trace import Amounts, Times

#: With more of the bytes than this in smaller groups, the trace does not tell which group the new ranks would join.
_SUBGROUP_SHARE = 0.1


class _Calls(Struct, frozen=True):
    """Those of one operation, group size and kind of link, in all steady steps."""

    operation: str
    group_size: int
    #: Whether they stay within a host, in a job that also uses the network.
    within_host: bool
    #: Whether they stay within a replica, whose size no plan changes.
    within_replica: bool
    message_bytes: Amounts
    link_us: Times
    exposed_us: Times


class Traffic:
    def __init__(self, evidence: Evidence, steps: Collection[int], own: Fabric, roles: Collection[Role]) -> None:
        """``steps`` are the numbers of the steady ones, and ``own`` is the link as it was."""
        matching, rank = evidence.matching, evidence.run.ranks[evidence.reference_rank]
        rows, self._own, self._steps = matching.calls.rows[evidence.reference_rank], own, max(len(steps), 1)
        chosen = np.isin(matching.calls.step[rows], list(steps)) & (matching.link_us[rows] > 0)
        chosen &= (matching.group_size[rows] != 1) & np.array(
            [kind.role in roles for kind in matching.calls.kinds[rows]], np.bool_
        )
        kinds, within_host = defaultdict(list), matching.within_host & matching.across_hosts.any()
        for at in np.flatnonzero(chosen).tolist():
            row = rows.start + at
            kind, size = matching.calls.kinds[row], int(matching.group_size[row]) or own.ranks
            if evidence.split.has_model_axis and kind.role in DATA_ROLES and not kind.group_size:
                size = own.ranks  # gloo does not name the group.
            kinds[kind.operation, size, bool(within_host[row]), kind.role in MODEL_ROLES].append(at)
        sizes, link_us = np.nan_to_num(matching.message_bytes[rows]), matching.link_us[rows]
        exposed_us = np.minimum(np.nan_to_num(rank.calls.exposed_us), link_us)
        self._kinds = [_Calls(*kind, sizes[at], link_us[at], exposed_us[at]) for kind, at in kinds.items()]
        #: Beside DDP, an all-gather collects something from each rank. Under sharding it collects one model.
        self._gathers_grow = evidence.reference.reduction.has_reducer
        self._exposed_us = float(exposed_us[chosen].sum()) / self._steps
        steady = np.isin([step.number for step in rank.steps], list(steps))
        hidden_us = rank.activity.communication_us - rank.activity.exposed_us
        #: The compute that hides nothing yet.
        self._slack_us = max(float((rank.activity.compute_us - hidden_us)[steady].sum()), 0.0)

    def __bool__(self) -> bool:
        return bool(self._kinds)

    @property
    def uses_subgroups(self) -> bool:
        sizes = [0.0 if calls.within_replica else float(calls.message_bytes.sum()) for calls in self._kinds]
        apart = (size for size, calls in zip(sizes, self._kinds, strict=True) if not self._joins_all(calls))
        return sum(apart) > _SUBGROUP_SHARE * sum(sizes)

    def exposed_us(self, fabric: Fabric, inner: Fabric, host_link_gbit: float | None, hiding: float) -> float:
        """``inner`` is the link within a replica.

        ``hiding`` is the share of the free compute behind which calls that are hidden now can still grow.
        """
        blocking_us = hidden_us = 0.0
        for calls in self._kinds:
            link = inner if calls.within_replica else fabric
            change_us = _within_host_us(calls, host_link_gbit) if calls.within_host else self._changes_us(calls, link)
            # A call that grows may go on hiding if most of it is hidden now.
            is_hidden = (change_us > 0) & (2 * calls.exposed_us < calls.link_us)
            hidden_us += float(change_us[is_hidden].sum())
            blocking_us += float(np.maximum(change_us, -calls.exposed_us)[~is_hidden].sum())
        return self._exposed_us + (blocking_us + hidden_us - hiding * min(hidden_us, self._slack_us)) / self._steps

    def reloaded_us(self, stretch: float, passes: float, repeated: Collection[str]) -> float:
        """Return the change in exposed time, with the compute beside each call at ``stretch`` times its length.

        The operations in ``repeated`` are called in each pass, and a step has ``passes`` times as many of those.
        """
        change_us = 0.0
        for calls in self._kinds:
            # A call that is wholly hidden does not show how much shorter the compute could be.
            uncovered_us = calls.link_us - stretch * (calls.link_us - calls.exposed_us)
            exposed_us = np.maximum(uncovered_us, 0.0) * (calls.exposed_us > 0)
            change_us += float(
                exposed_us.sum() * (passes if calls.operation in repeated else 1) - calls.exposed_us.sum()
            )
        return change_us / self._steps

    def _joins_all(self, calls: _Calls) -> bool:
        return calls.group_size == self._own.ranks and not (calls.within_replica or calls.operation in POINT_TO_POINT)

    def _changes_us(self, calls: _Calls, fabric: Fabric) -> Times:
        own, operation = self._own, calls.operation
        if not self._joins_all(calls):
            own, fabric = replace(own, ranks=calls.group_size), replace(fabric, ranks=calls.group_size)
        if fabric.ranks == 1:
            return -calls.link_us
        growth = fabric.ranks / own.ranks if self._gathers_grow and is_gathering(operation) else 1.0
        ratio = growth * fabric.us_per_byte_of(operation) / own.us_per_byte_of(operation)
        # Time beyond that of its bytes is latency or waiting, and stays. A call that beat the buckets' rate keeps
        # that lead on a faster link, and loses it as a slower one becomes the limit.
        due_us = calls.message_bytes * own.us_per_byte_of(operation)
        lead_us = np.maximum(due_us - calls.link_us, 0.0)
        latency_us = fabric.latency_us_of(operation) - replace(fabric, ranks=own.ranks).latency_us_of(operation)
        return np.asarray(due_us * (ratio - 1) + lead_us * (1 - min(ratio, 1 / ratio)) + latency_us)


def _within_host_us(calls: _Calls, link_gbit: float | None) -> Times:
    """Return what another link within the hosts would change. The network does not matter to these calls."""
    if link_gbit is None:
        return np.zeros_like(calls.link_us)
    link = nominal_link(link_gbit, bus_factor(calls.operation, calls.group_size))
    return link.time_us(calls.operation, calls.message_bytes, calls.group_size) - calls.link_us
