"""Read a measurement of the link: nccl-tests' table, or the probe's result."""

import re
import statistics
from collections import defaultdict
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.side_files import LinkSample, LinkTest
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.readers.sniff import FORMAT_KEY
from ddp_buckets_plugin.readers.text import decode_text

_NUMBER = r"\d{1,12}(?:[.,]\d{1,9})?(?:e[+-]?\d{1,2})?"
_ROW = re.compile(
    r"[\s|\"]*(?P<size>\d{1,15})\s+(?P<count>\d{1,15})\s+(?P<type>[a-z]\w*)\s+(?:(?P<redop>[a-z]+)\s+)?(?P<rest>-?\d.*)"
)
_FIGURE = re.compile(rf"-?{_NUMBER}")
#: Debug output of other threads lands in the middle of rows, between the size and the times.
_DEBUG_LINE = re.compile(r"(?<!\S)\S+:\d+:\d+ \[\d+\] (?:\S+ )?NCCL (?:INFO|WARN).*\n?|NCCL version \d.*\n?")
_RANK = re.compile(r"\bRank\s+(\d{1,7})\s+(?:Group\s+(\d+)\s+)?Pid\b(?:\s+\d+\s+on\s+(\S+))?")
_START = re.compile(r"\bnThreads?\b.*\bnGpus\b")
_PROGRAM = re.compile(r"\b([a-z_]{1,20})_perf(?:_mpi)?\b")
_HEAD = re.compile("|".join([_RANK.pattern, _START.pattern, _PROGRAM.pattern, r"algbw\s+busbw|\(us\)\s+\(GB/s\)"]))
_OPERATIONS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "sendrecv": "send_recv",
    "broadcast": "broadcast",
    "hypercube": "hypercube",
    "scatter": "scatter",
    "gather": "gather",
    "reduce": "reduce",
}
#: Bandwidths are printed to 0.01 GB/s.
_PRINTED_TO = 0.006
_LONGEST_LINE = 1000
#: How much debug output may lie between the start of a test and its last row. A test that failed has no end mark.
_TEST_REACH_BYTES = 16 * MIB
#: A test's head has at least one of these.
TEST_PHRASES = (b"# nThread 1", b"warmup iters", b"out-of-place", b"algbw   busbw")
_VERSION = 1
_Microseconds = Annotated[float, Meta(ge=1e-3, le=1e12)]


class _Row(Struct, frozen=True):
    size_bytes: int
    time_us: float
    algbw: float
    busbw: float
    reduces: bool
    has_root: bool


class _Table(Struct):
    program: str | None = None
    ranks: set[int] = set()
    hosts: set[str | None] = set()
    rows: list[_Row] = []


class ProbeTiming(Struct, frozen=True, kw_only=True):
    operation: str
    contents: str
    size_bytes: Annotated[int, Meta(gt=0, le=1 << 50)]
    #: The median of the timed calls, and their extremes.
    time_us: _Microseconds
    fastest_us: _Microseconds
    slowest_us: _Microseconds
    #: The first call of this size, which is not among the timed ones.
    first_us: _Microseconds


class ProbeResults(Struct, frozen=True, kw_only=True):
    version: int = msgspec.field(default=_VERSION, name=FORMAT_KEY)
    backend: str
    world_size: Annotated[int, Meta(ge=2, le=1 << 30)]
    timings: tuple[ProbeTiming, ...]


class PickedTests:
    """The lines of nccl-tests among a long log's. Decoding is slow, so it is kept for the blocks of a test."""

    def __init__(self) -> None:
        self.lines = bytearray()
        # A table without its head is found only at the start of a file.
        self._reach_bytes = 1

    @property
    def is_open(self) -> bool:
        return self._reach_bytes > 0

    def add(self, block: bytes) -> None:
        start, end = max(block.rfind(b"nThread"), block.rfind(b"(GB/s)")), block.rfind(b"Avg bus bandwidth")
        if start >= 0:
            self._reach_bytes = _TEST_REACH_BYTES
        if self.is_open:
            lines = _DEBUG_LINE.sub("", decode_text(block)).split("\n")
            self.lines += "".join(f"{line}\n" for line in lines if _is_of_test(line)).encode(errors="replace")
        self._reach_bytes = 0 if end > start else self._reach_bytes - len(block)


def _is_of_test(line: str) -> bool:
    return len(line) <= _LONGEST_LINE and bool(_HEAD.search(line) or _row(line))


def read_nccl_tests(text: str, file: str) -> tuple[LinkTest, ...]:
    """``text`` is what ``PickedTests`` kept. Raises InputError for a test that failed, or that cannot be told."""
    tables = [table for table in _tables(text) if table.rows]
    if not tables and (("busbw" in text and "algbw" in text and "(us)" in text) or _START.search(text)):
        raise InputError(f"{file} is a log of nccl-tests, but holds no timed message. Did the test fail?")
    return tuple(_as_test(table, file) for table in tables)


def _tables(text: str) -> list[_Table]:
    tables = [_Table()]
    for line in text.splitlines():
        if row := _row(line):
            tables[-1].rows.append(row)
            continue
        program, rank = _PROGRAM.search(line), _RANK.search(line)
        if tables[-1].rows and (_START.search(line) or "algbw" in line or (program and "concluded" not in line)):
            tables.append(_Table())
        if program and not tables[-1].rows:
            tables[-1].program = program[1]
        # Split into groups, the test runs in each at once, and the first one's size is what counts.
        if rank and int(rank[2] or 0) == 0:
            tables[-1].ranks.add(int(rank[1]))
            tables[-1].hosts.add(rank[3])
    return tables


def _row(line: str) -> _Row | None:
    found = _ROW.match(line.replace("|", " "))
    if not found or not int(found["size"]):
        return None
    words = found["rest"].split()
    for first in (1, 0):
        figures = words[first : first + 3]
        if len(words) < first + 4 or not all(_FIGURE.fullmatch(word) for word in figures):
            continue
        if first and not words[0].lstrip("-").isdigit():
            continue
        time_us, algbw, busbw = (float(word.replace(",", ".")) for word in figures)
        size_bytes = int(found["size"])
        if time_us > 0 and abs(size_bytes / time_us / 1e3 - algbw) <= _PRINTED_TO + 0.05 * algbw:
            reduces = found["redop"] not in (None, "none")
            return _Row(size_bytes, time_us, algbw, busbw, reduces, has_root=bool(first) and words[0] != "-1")
    return None


def _as_test(table: _Table, file: str) -> LinkTest:
    times_us = defaultdict(list)
    for row in table.rows:
        times_us[row.size_bytes].append(row.time_us)
    fastest = max(table.rows, key=lambda row: row.algbw)
    world_size = len(table.ranks) or None
    # On one GPU, the default, a test only copies. Its bus bandwidth is then 0, and says nothing of the operation.
    if fastest.busbw == 0 and fastest.algbw > 4 * _PRINTED_TO:
        world_size = 1
    operation = _named(table.program or "")
    if world_size != 1:
        operation = operation or _inferred(fastest, world_size, _named(file.rpartition("/")[2]))
    if operation is None and world_size != 1:
        raise InputError(
            f"{file} is a log of nccl-tests, but does not say of which test. Put the test's name, such as "
            "all_gather, in the file's name."
        )
    return LinkTest(
        file=file,
        tool="nccl-tests",
        operation=operation,
        world_size=world_size or _world_size(operation, fastest),
        spans_hosts=len(table.hosts) > 1 if table.hosts and None not in table.hosts else None,
        samples=tuple(LinkSample(size, statistics.median(own)) for size, own in sorted(times_us.items())),
    )


def _named(name: str) -> str | None:
    letters = re.sub("[^a-z]", "", name.lower())
    return next((operation for word, operation in _OPERATIONS.items() if word in letters), None)


def _inferred(row: _Row, world_size: int | None, by_file_name: str | None) -> str | None:
    """Old logs do not name the test. Its columns and the ratio of its two bandwidths narrow it down."""
    below_one = row.busbw < row.algbw - 2 * _PRINTED_TO
    if row.reduces and not (by_file_name == "send_recv" and not below_one):
        if row.has_root:
            return "reduce"
        if below_one:
            return "reduce_scatter"
        # Newer releases print "sum" for send/recv too. Its two bandwidths are equal, whereas from three ranks on an
        # all-reduce's bus bandwidth is at least 4/3 of the other.
        equal = row.busbw < row.algbw + 2 * _PRINTED_TO < 4 / 3 * row.algbw - 2 * _PRINTED_TO
        return "send_recv" if equal and (world_size or 2) > 2 else "all_reduce"
    if by_file_name not in (None, "all_reduce", "reduce_scatter", "reduce"):
        return by_file_name
    if row.has_root:
        return None if below_one else "broadcast"
    return "all_gather" if below_one else None


def _world_size(operation: str | None, row: _Row) -> int | None:
    """Recover the number of ranks from the bus factor, for a table that was pasted without its head."""
    share = row.busbw / row.algbw / (2 if operation == "all_reduce" else 1) if row.algbw else 1.0
    if not 0.45 < share < 1:
        return None
    ranks = 1 / (1 - share)
    return round(ranks) if ranks**2 * _PRINTED_TO / row.algbw < 0.25 else None


def encode_probe_results(results: ProbeResults) -> bytes:
    return msgspec.json.format(msgspec.json.encode(results), indent=1) + b"\n"


def read_probe_results(data: bytes, file: str) -> tuple[LinkTest, ...]:
    """Return a test for each operation, with the buffers that are most like gradients."""
    try:
        results = msgspec.json.decode(decode_text(data), type=ProbeResults)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InputError(f"{file} is not a usable result of the probe: {error}.") from error
    if results.version != _VERSION:
        raise InputError(f"{file} was written by a later version of the probe. Upgrade DDP Buckets to read it.")
    tests = []
    for operation in dict.fromkeys(timing.operation for timing in results.timings):
        timings = [timing for timing in results.timings if timing.operation == operation]
        contents = "random" if any(timing.contents == "random" for timing in timings) else timings[0].contents
        times_us = {timing.size_bytes: timing.time_us for timing in timings if timing.contents == contents}
        samples = tuple(LinkSample(size, time_us) for size, time_us in sorted(times_us.items()))
        tests.append(
            LinkTest(
                file=file,
                tool="probe",
                operation=operation,
                world_size=results.world_size,
                samples=samples,
            )
        )
    return tuple(tests)
