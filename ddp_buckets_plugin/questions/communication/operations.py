"""One rank's Communication Operations Stats, under torch-tb-profiler's column names and definitions."""

from collections import defaultdict

import numpy as np

from ddp_buckets_plugin.job.calls import rows_by_label
from ddp_buckets_plugin.job.matching import Matching
from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.reduction import ROLE_LABELS, UNIT_ROLES, Role
from ddp_buckets_plugin.model.statistics import rate_of
from ddp_buckets_plugin.model.trace import Numbers, Times
from ddp_buckets_plugin.rank.summary import RankSummary
from ddp_buckets_plugin.schema.communication import OperationStats, RoleStats, SizeStats

_MOST_SIZES = 8


def operation_stats(matching: Matching, rank: int, summary: RankSummary) -> tuple[OperationStats, ...]:
    """Return a row for each name, the one that takes longest first."""
    by_name: dict[str, list[int]] = defaultdict(list)
    own = matching.calls.rows[rank]
    for row, call in enumerate(matching.calls.kinds[own], own.start):
        by_name[call.name].append(row)
    table = [_row(matching, summary, name, np.array(rows)) for name, rows in by_name.items()]
    return tuple(sorted(table, key=lambda row: (-(row.total_latency_us or 0), -(row.total_bytes or 0), row.name)))


def _row(matching: Matching, summary: RankSummary, name: str, rows: Numbers) -> OperationStats:
    count = len(rows)
    total_bytes, latency_us = _total_bytes(matching, rows), _latency_us(matching, rows)
    transfer_us = _transfer_us(matching, rows)
    # A call that lacks a peer may hold waiting, and must not spoil the rate of those that do not.
    measured = rows[~np.isnan(matching.message_bytes[rows] + matching.transfer_us[rows])]
    whole = measured[matching.whole[measured]]
    basis = whole if len(whole) else measured
    basis_us = transfer_us
    if len(basis) < count:
        basis_us = _transfer_us(matching, basis)
    algbw = rate_of(matching.message_bytes[basis].sum(), basis_us or 0)
    return OperationStats(
        name=name,
        calls=count,
        total_bytes=total_bytes,
        avg_bytes=None if total_bytes is None else round(total_bytes / count),
        total_latency_us=latency_us,
        avg_latency_us=None if latency_us is None else latency_us / count,
        transfer_us=transfer_us,
        avg_transfer_us=None if transfer_us is None else transfer_us / count,
        algbw_bytes_per_s=algbw,
        busbw_bytes_per_s=rate_of(matching.bus_bytes[basis].sum(), basis_us or 0),
        lower_bound=transfer_us is not None and not matching.whole[rows].any(),
        roles=_roles(matching, rows, total_bytes, latency_us, transfer_us),
        notes=_notes(matching, rows, basis, latency_us, transfer_us),
        unknown=_unknown(matching, summary, rows, total_bytes, latency_us, algbw),
    )


def _roles(
    matching: Matching, rows: Numbers, total_bytes: int | None, latency_us: float | None, transfer_us: float | None
) -> tuple[RoleStats, ...]:
    by_role: dict[Role, list[int]] = defaultdict(list)
    for row in rows.tolist():
        by_role[matching.calls.kinds[row].role].append(row)
    return tuple(
        RoleStats(
            role=role,
            label=label,
            calls=len(own),
            blocking_calls=_blocking_calls(matching, own),
            transfer_us=transfer_us if len(by_role) == 1 else _transfer_us(matching, np.array(own)),
            sizes=()
            if matching.calls.is_bucket[own].any() or role in ("bucket", *UNIT_ROLES)
            else _sizes(matching, np.array(own)),
            total_bytes=total_bytes if len(by_role) == 1 else _total_bytes(matching, np.array(own)),
            total_latency_us=latency_us if len(by_role) == 1 else _latency_us(matching, np.array(own)),
        )
        for role, label in ROLE_LABELS.items()
        if (own := by_role.get(role))
    )


def _sizes(matching: Matching, rows: Numbers) -> tuple[SizeStats, ...]:
    sizes = np.nan_to_num(matching.calls.size_bytes[rows]).astype(np.int64)
    frequent = sorted(rows_by_label(-sizes), key=len, reverse=True)[:_MOST_SIZES]
    return tuple(
        SizeStats(
            calls=len(own),
            total_bytes=_total_bytes(matching, rows[own]),
            total_latency_us=_latency_us(matching, rows[own]),
            transfer_us=_transfer_us(matching, rows[own]),
        )
        for own in sorted(frequent, key=lambda own: -sizes[own[0]])
    )


def _transfer_us(matching: Matching, rows: Numbers) -> float | None:
    return _union_us(matching.transfer_start_us[rows], matching.transfer_end_us[rows])


def _blocking_calls(matching: Matching, rows: list[int]) -> int | None:
    flags = [matching.calls.kinds[row].is_async for row in rows]
    return None if None in flags else flags.count(False)


def _notes(
    matching: Matching, rows: Numbers, basis: Numbers, latency_us: float | None, transfer_us: float | None
) -> tuple[str, ...]:
    """Say why a row's figures do not follow from each other as they usually do."""
    notes = []
    if (transfer_us or 0) > (latency_us or 0) + 1:
        notes.append(Reason.TRANSFER_EXCEEDS_LATENCY)
    if 0 < len(basis) < len(rows):
        notes.append(Reason.RATE_OF_SOME_CALLS)
    if matching.message_bytes[basis].sum() > matching.calls.size_bytes[basis].sum():
        notes.append(Reason.RATE_OF_GATHERED)
    return tuple(notes)


def _total_bytes(matching: Matching, rows: Numbers) -> int | None:
    total = float(matching.calls.size_bytes[rows].sum())
    return int(total) if np.isfinite(total) else None


def _latency_us(matching: Matching, rows: Numbers) -> float | None:
    return _union_us(matching.calls.start_us[rows], matching.calls.end_us[rows])


def _union_us(start_us: Times, end_us: Times) -> float | None:
    timed = ~np.isnan(end_us)
    return round(Intervals.union(start_us[timed], end_us[timed]).length_us, 3) if timed.any() else None


def _unknown(
    matching: Matching,
    summary: RankSummary,
    rows: Numbers,
    total_bytes: int | None,
    latency_us: float | None,
    algbw: float | None,
) -> dict[str, str]:
    unknown: dict[str, str] = {}
    alone = Reason.GROUP_OF_ONE if (matching.group_size[rows] == 1).all() else None
    if total_bytes is None:
        unknown["total_bytes"] = unknown["avg_bytes"] = (
            Reason.CALL_WITHOUT_SIZE if summary.has_shapes else Reason.NO_SIZES
        )
    if latency_us is None:
        reason: str = alone or (Reason.NO_KERNELS if summary.complete else Reason.TRUNCATED)
        unknown |= dict.fromkeys(("total_latency_us", "avg_latency_us", "transfer_us", "avg_transfer_us"), reason)
    if algbw is None:
        reason = alone or next(iter(unknown.values()), Reason.ONE_SIDED if total_bytes else Reason.NO_DATA)
        unknown["algbw_bytes_per_s"] = unknown["busbw_bytes_per_s"] = reason
    return unknown
