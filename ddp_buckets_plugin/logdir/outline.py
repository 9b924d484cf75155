"""The few facts about a trace that tell which job, window and rank it belongs to."""

from __future__ import annotations

import io
import re
from typing import TYPE_CHECKING

from msgspec import Struct

from ddp_buckets_plugin.logdir.files import StoredFile
from ddp_buckets_plugin.logdir.storage import read_start
from ddp_buckets_plugin.model.problem import Problem

if TYPE_CHECKING:
    from ddp_buckets_plugin.model.trace import Trace

_KEPT_ALL_REDUCES = 128
#: The header can be long: it lists the process groups, and holds the recorder's record.
_PEEK_BYTES = (8 << 10, 128 << 10, 8 << 20)
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!local[-_])rank[-_.= ]?(\d{1,7})(?!\d)", re.IGNORECASE)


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
    communicates: bool = False
    all_reduce_count: int = 0
    #: Start and end of an even sample of them, on the trace's own time axis.
    all_reduces_us: tuple[tuple[float, float], ...] = ()


def outline_of(trace: Trace) -> Outline:
    header, steps = trace.header, trace.steps
    numbers = [step.number for step in steps] if trace.has_step_marks else []
    all_reduces = [
        (call.start_us, call.end_us)
        for call in trace.collectives
        if call.operation == "all_reduce" and call.start_us is not None and call.end_us is not None
    ]
    return Outline(
        file=trace.file,
        rank=header.rank,
        world_size=header.world_size,
        host=header.host,
        pid=header.pid,
        complete=trace.complete,
        steps=(min(numbers), max(numbers)) if numbers else None,
        span_s=_span_s(trace),
        communicates=bool(trace.collectives) or len(trace.communication.start_us) > 0,
        all_reduce_count=len(all_reduces),
        all_reduces_us=tuple(all_reduces[:: len(all_reduces) // _KEPT_ALL_REDUCES + 1]),
    )


def peek_outline(file: StoredFile) -> Outline | None:
    """Outline a trace from its first bytes. Only what is known at its start can be trusted."""
    from ddp_buckets_plugin.traces.reader import read_trace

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
    numbers = _RANK_IN_NAME.findall(path)
    return int(numbers[-1]) if numbers else None


def _span_s(trace: Trace) -> tuple[float, float] | None:
    if trace.header.origin_ns is None:
        return None
    times_us = [time_us for step in trace.steps for time_us in (step.start_us, step.end_us)]
    times_us += [call.launch_us for call in trace.collectives[:1] + trace.collectives[-1:]]
    times_us += [*trace.compute.start_us[:1].tolist(), *trace.compute.end_us[-1:].tolist()]
    origin_s = trace.header.origin_ns / 1e9
    return origin_s + min(times_us, default=0) / 1e6, origin_s + max(times_us, default=0) / 1e6
