"""The little of a trace that tells which job, rank and window it belongs to."""

from __future__ import annotations

import io
import re
import zlib
from bisect import bisect_right
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING

from msgspec import Struct

from ddp_buckets_plugin.loading.logdir.files import StoredFile
from ddp_buckets_plugin.loading.logdir.storage import read_start
from ddp_buckets_plugin.model.problem import Problem

if TYPE_CHECKING:
    from ddp_buckets_plugin.model.trace import Trace, TraceHeader

_KEPT_ALL_REDUCES = 128
#: The header can be long: it lists the process groups, and holds the recorder's record.
_PEEK_BYTES = (8 << 10, 128 << 10, 8 << 20)
#: After one of the words in the first group, a rank is not that of a process in the job.
_RANK_IN_NAME = re.compile(r"(?<![a-z])((?:local|node|machine|group|lora)[-_])?rank[-_.= ]?(\d{1,7})(?!\d)", re.I)


class Outline(Struct, frozen=True, kw_only=True):
    file: str
    rank: int | None = None
    world_size: int | None = None
    host: str | None = None
    pid: int | None = None
    complete: bool = True
    #: The profiler's first and last step; None without step marks.
    steps: tuple[int, int] | None = None
    #: Start and end in seconds since 1970, by its own host's clock.
    span_s: tuple[float, float] | None = None
    #: Likewise, the trace's own time 0.
    origin_s: float | None = None
    communicates: bool = False
    all_reduce_count: int = 0
    #: Start and end of an even sample of them, on the trace's own time axis.
    all_reduces_us: tuple[tuple[float, float], ...] = ()
    #: Whether every rank's trace must show the same ones: each is over the whole world, and none lost its times.
    all_reduces_shared: bool = False
    all_reduce_sizes: frozenset[int] = frozenset()
    #: A checksum of the step and size of each.
    all_reduce_order: int = 0
    #: Whether each step opens with two of one value, as under DDP's ``join()``. A rank that has run out of batches
    #: counts no steps, so the ranks' steps of one number may be different moments.
    may_join: bool = False


def outline_of(trace: Trace) -> Outline:
    header, steps = trace.header, trace.steps
    numbers = [step.number for step in steps] if trace.has_step_marks else []
    calls = [call for call in trace.collectives if call.operation == "all_reduce"]
    all_reduces = [(c.start_us, c.end_us) for c in calls if c.start_us is not None and c.end_us is not None]
    step_starts_us = [step.start_us for step in steps] if trace.has_step_marks else []
    order = [(bisect_right(step_starts_us, c.launch_us), c.elements) for c in calls]
    over_world = all(_spans_world(size, header) for size in {call.group_size for call in calls})
    return Outline(
        file=trace.file,
        rank=header.rank,
        world_size=header.world_size,
        host=header.host,
        pid=header.pid,
        complete=trace.complete,
        steps=(min(numbers), max(numbers)) if numbers else None,
        span_s=_span_s(trace),
        origin_s=None if header.origin_ns is None else header.origin_ns / 1e9,
        communicates=bool(trace.collectives) or len(trace.communication.start_us) > 0,
        all_reduce_count=len(all_reduces),
        all_reduces_us=tuple(all_reduces[:: len(all_reduces) // _KEPT_ALL_REDUCES + 1]),
        all_reduces_shared=over_world and len(all_reduces) == len(calls),
        all_reduce_sizes=frozenset(call.elements for call in calls if call.elements),
        all_reduce_order=zlib.crc32(repr(order).encode()),
        may_join=bool(numbers) and _opens_with_two_values(order),
    )


def _opens_with_two_values(order: list[tuple[int, int | None]]) -> bool:
    openings = [[elements for _, elements in calls][:2] for _, calls in groupby(order, itemgetter(0))]
    return bool(openings) and all(opening == [1, 1] for opening in openings)


def _spans_world(group_size: int | None, header: TraceHeader) -> bool:
    """Gloo's calls do not name their group, and older traces list no groups. Two ranks leave no room for another."""
    sizes = {group_size} if group_size else {group.size for group in header.groups}
    return (sizes or {2}) == {header.world_size}


def peek_outline(file: StoredFile) -> Outline | None:
    """Outline a trace from its first bytes. Only what is known at its start can be trusted."""
    from ddp_buckets_plugin.readers.traces.reader import read_trace

    for size_bytes in _PEEK_BYTES:
        try:
            trace = read_trace(io.BytesIO(read_start(file, size_bytes)), file.name)
        except Exception:
            # Reading the whole file will name the fault. It must not end the scan.
            return None
        if trace and not isinstance(trace, Problem):
            return outline_of(trace)
        if size_bytes >= file.size_bytes:
            break
    return None


def rank_in_name(path: str) -> int | None:
    """The number in ``rank3.json`` or ``rank_3/trace.json``."""
    numbers = [number for other_kind, number in _RANK_IN_NAME.findall(path) if not other_kind]
    return int(numbers[-1]) if numbers else None


def _span_s(trace: Trace) -> tuple[float, float] | None:
    if trace.header.origin_ns is None:
        return None
    times_us = [time_us for step in trace.steps for time_us in (step.start_us, step.end_us)]
    times_us += [call.launch_us for call in trace.collectives[:1] + trace.collectives[-1:]]
    times_us += [*trace.compute.start_us[:1].tolist(), *trace.compute.end_us[-1:].tolist()]
    origin_s = trace.header.origin_ns / 1e9
    return origin_s + min(times_us, default=0) / 1e6, origin_s + max(times_us, default=0) / 1e6
