"""The kinds of file that are read. All take the same way: told by name and first bytes, read by a worker, cached.

A parser loads only when it is needed, since a report from the cache needs none.
"""

import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.loading.logdir import storage
from ddp_buckets_plugin.loading.logdir.files import StoredFile
from ddp_buckets_plugin.loading.logdir.outline import Outline, outline_of, rank_in_name
from ddp_buckets_plugin.model.crash import JobLog, NcclLog, OomMessage, SkippedOutput, Snapshot
from ddp_buckets_plugin.model.ending import EndingRecord, LoggedEnding, RankState
from ddp_buckets_plugin.model.history_format import SIGNATURE, SUFFIX
from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.model.side_files import Capture, LinkTest
from ddp_buckets_plugin.readers.sniff import (
    is_capture_name,
    log_may_make_run,
    may_be_dump,
    may_be_ending_record,
    may_be_job_log,
    may_be_link_test,
    may_be_probe_result,
    may_be_snapshot,
)
from ddp_buckets_plugin.readers.traces.sniff import HEAD_BYTES, has_trace_name, has_trace_suffix, may_be_trace
from ddp_buckets_plugin.readers.traces.source import Damage, text_blocks

#: What a file is besides a reader's: a trace that the profiler has not yet given its final name, or nothing of ours.
UNFINISHED, OTHER = "unfinished", "other"


class Contents(Struct, frozen=True):
    """What a file holds."""

    #: For the run as a whole.
    items: Sequence[object]
    #: A trace has one item for each rank in the file. Each has its place in a window, and a part that stays in the
    #: cache until that rank is shown.
    outlines: tuple[Outline, ...] = ()
    details: Sequence[object] = ()


class Reader(Struct, frozen=True, kw_only=True):
    name: str
    #: From a file's name and its first bytes.
    recognises: Callable[[str, bytes], bool]
    #: Gives None for a file that turns out to be something else, and may raise InputError for one that is unusable.
    #: A history has none, since it grows and is read from where it was left.
    read: Callable[[BinaryIO, str, Limits], Contents | Problem | None] | None
    #: The type of the items. Those of a trace are ``RankSummary``, which needs numpy.
    holds: object = None
    #: The largest file. None for a reader that streams, and keeps to its limits itself.
    limit_bytes: Callable[[Limits], int] | None = attrgetter("side_file_bytes")
    #: Whether such a file alone makes its folder a run.
    makes_run: bool = False
    #: It does so only if it holds an item of one of these types.
    run_items: tuple[type, ...] = (object,)
    #: A quick test of a whole short file, which is false if it can hold no such item.
    may_make_run: Callable[[bytes], bool] | None = None


def _read_trace(stream: BinaryIO, file: str, limits: Limits) -> Contents | Problem | None:
    from ddp_buckets_plugin.rank.summary import summarise_rank
    from ddp_buckets_plugin.readers.traces.reader import read_traces

    traces = read_traces(stream, file, limits)
    if not isinstance(traces, list):
        return traces
    summaries, details = zip(*map(summarise_rank, traces), strict=True)
    return Contents(summaries, tuple(map(outline_of, traces)), details)


def _read_capture(stream: BinaryIO, file: str, _: Limits) -> Contents:
    from ddp_buckets_plugin.readers.captures import read_capture

    return Contents([read_capture(stream.read(-1), file)])


def _read_snapshot(stream: BinaryIO, file: str, limits: Limits) -> Contents | None:
    from ddp_buckets_plugin.readers.snapshot import read_snapshot

    snapshot = read_snapshot(stream.read(-1), file, rank_in_name(file), limits)
    return Contents([snapshot]) if snapshot else None


def _read_dump(stream: BinaryIO, file: str, limits: Limits) -> Contents:
    from ddp_buckets_plugin.readers.ending.files import read_dump

    return Contents([read_dump(stream.read(-1), file, rank_in_name(file), limits)])


def _read_ending_record(stream: BinaryIO, file: str, _: Limits) -> Contents:
    from ddp_buckets_plugin.readers.ending.files import read_ending_record

    return Contents([read_ending_record(stream.read(-1), file)])


def _read_job_log(stream: BinaryIO, file: str, limits: Limits) -> Contents:
    from ddp_buckets_plugin.readers.job_log import BLOCK_BYTES, read_job_log

    # A log that repeats one warning inflates far more than a trace may, so only its whole size is limited.
    most_bytes = max(_log_limit(limits), limits.trace_bytes)
    blocks = text_blocks(
        stream, replace(limits, trace_bytes=most_bytes, event_bytes=sys.maxsize), Damage(), BLOCK_BYTES
    )
    return Contents(read_job_log(blocks, file, limits, rank_in_name(file)))


def _read_link_tests(stream: BinaryIO, file: str, limits: Limits) -> Contents:
    """The file is not named as a job's log, so nothing else in it is taken for evidence of the job."""
    return Contents([item for item in _read_job_log(stream, file, limits).items if isinstance(item, _OF_LINK_TESTS)])


def _read_probe_result(stream: BinaryIO, file: str, _: Limits) -> Contents:
    from ddp_buckets_plugin.readers.link_tests import read_probe_results

    return Contents(read_probe_results(stream.read(-1), file))


def _log_limit(limits: Limits) -> int:
    return limits.log_bytes or limits.trace_bytes


_OF_LINK_TESTS = LinkTest | SkippedOutput
TRACES = Reader(name="trace", recognises=may_be_trace, read=_read_trace, limit_bytes=None, makes_run=True)
HISTORIES = Reader(
    name="history", recognises=lambda _, head: head.startswith(SIGNATURE), read=None, limit_bytes=None, makes_run=True
)
#: A file goes to the first that recognises it.
READERS = (
    HISTORIES,
    Reader(
        name="dump",
        recognises=may_be_dump,
        read=_read_dump,
        holds=RankState,
        limit_bytes=attrgetter("snapshot_bytes"),
        makes_run=True,
    ),
    TRACES,
    Reader(
        name="ending", recognises=may_be_ending_record, read=_read_ending_record, holds=EndingRecord, makes_run=True
    ),
    Reader(
        name="capture",
        recognises=lambda name, _: is_capture_name(name),
        read=_read_capture,
        holds=Capture,
        makes_run=True,
    ),
    Reader(
        name="snapshot",
        recognises=may_be_snapshot,
        read=_read_snapshot,
        holds=Snapshot,
        limit_bytes=attrgetter("snapshot_bytes"),
        makes_run=True,
    ),
    Reader(name="probe", recognises=may_be_probe_result, read=_read_probe_result, holds=LinkTest),
    Reader(
        name="job_log",
        recognises=may_be_job_log,
        read=_read_job_log,
        holds=JobLog | OomMessage | NcclLog | Capture | LinkTest | SkippedOutput | LoggedEnding,
        limit_bytes=_log_limit,
        makes_run=True,
        run_items=(OomMessage, Capture, NcclLog, LoggedEnding),
        may_make_run=log_may_make_run,
    ),
    Reader(
        name="link_test",
        recognises=may_be_link_test,
        read=_read_link_tests,
        holds=_OF_LINK_TESTS,
        limit_bytes=_log_limit,
    ),
)


def reader_of(file: StoredFile) -> Reader:
    return next(reader for reader in READERS if reader.name == file.kind)


def sniff_kind(file: StoredFile) -> str | None:
    """None if the file would not open. The commonest names decide alone, which spares a request for each file."""
    name = file.name.rpartition("/")[2]
    # macOS puts a ._ companion beside each file that it copies to a foreign disk or into an archive.
    if ".tfevents." in name or name.startswith("._"):
        return OTHER
    if has_trace_suffix(name):
        return TRACES.name
    try:
        return _kind_by_head(file, storage.read_start(file, HEAD_BYTES))
    except (OSError, InputError):
        return None


def kind_by_name(file: StoredFile) -> str:
    """For a file that would not open. If it is named like one of ours, reading it will say what is wrong."""
    if file.name.endswith(SUFFIX):
        return HISTORIES.name
    # An empty log and a broken link to one are passed over, but a log with anything in it is not.
    return _kind_by_head(file, b"\n" if file.size_bytes else b"")


def _kind_by_head(file: StoredFile, head: bytes) -> str:
    name = file.name.rpartition("/")[2]
    if name.lower().endswith(".tmp"):
        return UNFINISHED if may_be_trace(name[: -len(".tmp")], head) else OTHER
    otherwise = TRACES.name if has_trace_name(name) else OTHER
    return next((reader.name for reader in READERS if reader.recognises(name, head)), otherwise)
