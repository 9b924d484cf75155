"""Tell apart the collectives of different groups, where calls do not name their group, as on gloo."""

from collections import Counter, defaultdict

import numpy as np

from ddp_buckets_plugin.analysis.communication.calls import Calls, Numbers, rows_by_label
from ddp_buckets_plugin.analysis.communication.channels import Channel
from ddp_buckets_plugin.model.columns import Times
from ddp_buckets_plugin.model.run import Run

#: Subgroups are believed when their ends lie this much closer together than those of all ranks.
_TIGHTER = 4
#: Ends that differ by less than this share of the transfer are no reason to look for subgroups.
_HARMLESS_SPREAD = 0.25


def split_subgroups(run: Run, calls: Calls, channel: Channel, rows: Numbers, label: Numbers, end_us: Times) -> None:
    """Relabel the collectives in ``rows`` that are really several. ``end_us`` is on one clock for all ranks."""
    alike: dict[tuple[object, ...], list[Numbers]] = defaultdict(list)
    seen: Counter[tuple[object, ...]] = Counter()
    for own in rows_by_label(label[rows]):
        members = rows[own]
        if len(members) > 2 and not np.isnan(end_us[members]).any():
            call, step = calls.collectives[members[0]], int(calls.step[members[0]])
            kind = call.operation, call.elements, calls.rank[members].tobytes()
            # One line of the program makes the nth such call of every step, and so names the same group.
            seen[step, kind] += 1
            alike[kind, seen[step, kind]].append(members)
    for repeats in alike.values():
        table = np.array(repeats)
        for columns in _parts(run, calls, channel, table, end_us):
            label[table[:, columns]] = table[:, columns[:1]]


def subgroup_sizes(run: Run, calls: Calls, rows: Numbers, label: Numbers) -> Numbers:
    """Return the size of the group behind each of ``rows``: that of a subgroup, or 0 for the whole world."""
    ranks = {int(rank) for rank in np.unique(calls.rank[rows])}
    listed = {group.ranks for rank in ranks for group in run.traces[rank].header.groups}
    parts = rows_by_label(label[rows])
    members = [tuple(calls.rank[rows[own]].tolist()) for own in parts]
    repeats = Counter(members)
    steps = {rank: {step.number for step in run.traces[rank].steps} for rank in ranks}
    shared_steps = set.intersection(*steps.values())
    sizes = np.zeros(len(rows), np.int64)
    for own, present in zip(parts, members, strict=True):
        if listed - {None}:
            is_group = present in listed
        else:
            # Old traces list no groups. There, a few ranks that keep meeting while the others are profiled are one.
            is_group = 1 < len(present) < len(ranks) and repeats[present] > 1
            is_group = is_group and calls.step[rows[own[0]]] in shared_steps
        sizes[own] = len(present) if is_group else 0
    return sizes


def _parts(run: Run, calls: Calls, channel: Channel, table: Numbers, end_us: Times) -> list[list[int]]:
    """Return the columns of each group in a table of rows, which has a line per repeat and a column per rank."""
    ends_us = end_us[table]
    ranks = calls.rank[table[0]].tolist()
    if channel.size is not None:
        by_end = np.argsort(np.median(ends_us - ends_us[:, :1], axis=0), kind="stable").tolist()
        return [sorted(by_end[first : first + channel.size]) for first in range(0, len(ranks), channel.size)]

    def spread_us(columns: list[int]) -> float:
        return float(np.median(np.ptp(ends_us[:, columns], axis=1)))

    whole_us = spread_us(list(range(len(ranks))))
    transfer_us = float(np.median((calls.end_us[table] - calls.start_us[table]).min(axis=1)))
    if not calls.symmetric[table[0, 0]] or whole_us <= _HARMLESS_SPREAD * transfer_us + channel.slack_us:
        return []
    column = {rank: position for position, rank in enumerate(ranks)}
    listed = {group.ranks for rank in ranks for group in run.traces[rank].header.groups if group.ranks}
    inside = [[column[rank] for rank in group] for group in listed if len(group) > 1 and column.keys() > set(group)]
    parts: list[list[int]] = []
    left = set(range(len(ranks)))
    for columns in sorted(inside, key=lambda columns: (-len(columns), spread_us(columns))):
        if left.issuperset(columns) and spread_us(columns) * _TIGHTER < whole_us:
            parts.append(columns)
            left.difference_update(columns)
    return [] if left else parts
