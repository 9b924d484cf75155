"""What a log says of how its job ended: tracebacks, NCCL's watchdog, gloo's abort, and the words of launchers."""

import re
import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from ddp_buckets_plugin.model.ending import MOST_RANKS, Call, CallStack, Error, Exit, LoggedEnding, RankState
from ddp_buckets_plugin.readers.ending.errors import CONSEQUENCES, describe_error
from ddp_buckets_plugin.readers.ending.frames import describe_stack
from ddp_buckets_plugin.readers.job_log.lines import line_start, lines_from
from ddp_buckets_plugin.readers.job_log.tracebacks import OPENING, read_traceback
from ddp_buckets_plugin.readers.traces.vocabulary import operation_of

_LINE_BYTES, _STACK_BYTES = 4096, 1 << 15
_GROUP = re.compile(r"\[(?:PG (?:ID \d+ PG )?(?:GUID )?(\w{1,64}) ?(?:\([^)]{0,80}\))? )?Rank (\d{1,7})\]")
_TIMEOUT = re.compile(
    r"WorkNCCL\((?:SeqNum=(\d{1,15}), )?OpType=_?(\w{1,40}?)(?:_BASE)?,(?: NumelIn=(\d{1,15}),)?.{0,200}?"
    r"Timeout\(ms\)=(\d{1,12})"
)
_FAILED_WORK = re.compile(r"(?:at work sequence id|at NCCL work|at work): (\d{1,15})")
_PROGRESS = re.compile(r"ast enqueued (?:NCCL )?work: (-?\d{1,15}),.{0,80}?last completed (?:NCCL )?work: (-?\d{1,15})")
_STACK_LINE = re.compile(r"#\d+ (\S{1,100}) from (.{1,400}):(\d{1,9})\s*")
#: What a rank waits in, by the part of torch that raised.
_BY_VIA = {"backward": "all_reduce", "buffers": "broadcast"}
_SIGNAL_WORDS = {
    "Killed": 9,
    "Out Of Memory": 9,
    "Segmentation fault": 11,
    "Aborted": 6,
    "Bus error": 7,
    "Terminated": 15,
}
_LAUNCHERS_ERRORS = ("ChildFailedError", "ProcessRaisedException", "ProcessExitedException")
_SUMMARY = re.compile(r"rank +: (\d{1,7}) \(local_rank.{0,300}?exitcode +: (-?\d{1,4}) \(pid: (\d{1,10})\)", re.DOTALL)
_FAILED = re.compile(r"(?:failed \(exitcode:|exits with return code =) (-?\d{1,4})")
_SPAWNED = re.compile(r"rocess (\d{1,7}) terminated with (?:signal (SIG\w+)|exit code (\d{1,4})|the following error)")
_MPI = re.compile(r"process rank (\d{1,7}) with PID .{0,200}?exited on signal (\d{1,2})")
_SRUN = re.compile(
    rf"srun: error: \S+: tasks? [\d,-]+: (?:({'|'.join(_SIGNAL_WORDS)})|Exited with exit code (\d{{1,4}}))"
)
_STOP = re.compile(r"Received (?:Signals\.)?(\w{1,12}) death signal|\*\*\* (?:JOB|STEP) .{0,120}CANCELLED AT")
_CLOSING = re.compile(r"Sending process (\d{1,10}) closing signal")
#: Without a rank's label, a traceback may be one that the job caught. It counts if the next fault follows this closely.
_NEAR_BYTES = 1 << 14
#: If this much output follows torchrun's `failed (exitcode` line, but no list of failures, it has restarted the job.
_RESTART_BYTES = 1 << 12
_MOST_PER_KEY = 8
_NCCL_ERROR_LINES = 4
_FAILURES = ("failed", "failure", "exit")

Kind = Literal[
    "error",  # An exception that ended its process.
    "maybe_error",  # A traceback that the job may have printed and survived.
    "timeout",  # NCCL's watchdog gave up on a call.
    "group",  # The watchdog names that call's process group,
    "stack",  # its stack,
    "progress",  # and the last calls that the rank began and finished.
    "exit",  # A launcher gives one rank's exit status.
    "closed",  # torchrun ended this process itself, after another had failed.
    "failed",  # torchrun saw a process fail, and may yet restart the job.
    "failure",  # A launcher gave up.
    "stop",  # A signal came from outside.
    "start",  # torchrun began.
    "spawned",  # `mp.spawn` names the rank whose traceback follows.
]


class _Event(NamedTuple):
    offset: int
    kind: Kind
    rank: int | None = None
    call: Call | None = None
    error: Error | None = None
    #: An exit's status, or the number of the last call that a rank began.
    number: int | None = None
    pid: int | None = None


class _Line(NamedTuple):
    text: bytes
    at: int
    offset: int
    #: Without its labels.
    words: str
    rank: int | None
    group: str


def _timeout(line: _Line) -> Iterator[_Event]:
    if found := _TIMEOUT.search(line.words):
        call = Call(
            backend="nccl",
            group=line.group,
            number=int(found[1] or 0),
            operation=operation_of(found[2]) or "collective",
            elements=int(found[3]) if found[3] else None,
            is_open=True,
            timeout_s=int(found[4]) / 1e3,
        )
        yield _Event(line.offset, "timeout", line.rank, call)


def _progress(line: _Line) -> Iterator[_Event]:
    """A rank that never made the call logs this too, once another has asked all for their dumps."""
    if failed := _FAILED_WORK.search(line.words):
        yield _Event(line.offset, "group", line.rank, Call(group=line.group, number=int(failed[1]), operation=None))
    if found := _PROGRESS.search(line.words):
        begun, done = max(int(found[1]), 0), max(int(found[2]), 0)
        call = Call(backend="nccl", group=line.group, number=done + 1, operation=None, is_open=begun > done)
        yield _Event(line.offset, "progress", line.rank, call, number=begun)


def _stack(line: _Line) -> Iterator[_Event]:
    frames = []
    for _, words in list(lines_from(line.text, line_start(line.text, line.at), _STACK_BYTES))[1:]:
        if not (found := _STACK_LINE.fullmatch(words)):
            break
        frames.append((found[2], int(found[3]), found[1]))
    stack = msgspec.convert(describe_stack(frames), CallStack)
    yield _Event(line.offset, "stack", line.rank, Call(number=0, operation=None, stack=stack))


def _fatal_message(line: _Line) -> Iterator[_Event]:
    """What C++ prints as it takes the process down. NCCL gives its reason on the lines that follow."""
    lines = [words for _, words in lines_from(line.text, line_start(line.text, line.at), _LINE_BYTES)]
    message = "\n".join([line.words, *lines[1 : _NCCL_ERROR_LINES if "NCCL error" in line.words else 1]])
    error = msgspec.convert(describe_error(None, message, ()), Error)
    if error.kind != "own" and "WorkNCCL" not in line.words:
        yield _Event(line.offset, "error", line.rank, error=error)


def _traceback(line: _Line) -> Iterator[_Event]:
    if not (found := read_traceback(line.text, line.at)):
        return
    # Three signs that nothing caught the exception. Torch puts the rank before the traceback of such a one.
    signs = found.is_rooted + found.is_last + (found.speaker.rank is not None)
    if found.error.type in _LAUNCHERS_ERRORS:
        yield _Event(line.offset, "failure")
    elif found.error.type == "SignalException":
        yield _Event(line.offset, "stop")
    # A launcher such as `accelerate` raises when the command that it started has failed.
    elif found.error.type == "CalledProcessError" and not (found.error.stack.line and found.speaker.rank is not None):
        yield from [_Event(line.offset, "failure")] * (signs > 1)
    elif signs:
        yield _Event(line.offset, "error" if signs > 1 else "maybe_error", line.rank, error=found.error)


def _summary(line: _Line) -> Iterator[_Event]:
    """One entry of torchrun's list of failures, which gives the rank in the whole job."""
    entry = "\n".join(words for _, words in lines_from(line.text, line_start(line.text, line.at), _LINE_BYTES // 8))
    if found := _SUMMARY.search(entry):
        yield _Event(line.offset, "exit", _rank(found[1]), number=int(found[2]), pid=int(found[3]))
        yield _Event(line.offset, "failure")


def _launcher(line: _Line) -> Iterator[_Event]:
    words, offset = line.words, line.offset
    if found := _CLOSING.search(words):
        yield _Event(offset, "closed", pid=int(found[1]))
    elif found := _FAILED.search(words):
        yield _Event(offset, "failed" if "exitcode" in found[0] else "failure", number=int(found[1]))
    elif found := _STOP.search(words):
        yield _Event(offset, "stop", number=_by_signal(found[1] or "SIGTERM"))
    elif found := _SRUN.search(words):
        yield _Event(offset, "failure", number=int(found[2]) if found[2] else -_SIGNAL_WORDS[found[1]])
    elif found := _MPI.search(words):
        yield _Event(offset, "exit", _rank(found[1]), number=-int(found[2]))
    elif found := _SPAWNED.search(words):
        status = _by_signal(found[2]) if found[2] else int(found[3] or 1)
        yield _Event(offset, "exit" if found[2] or found[3] else "spawned", _rank(found[1]), number=status)


def _start(line: _Line) -> Iterator[_Event]:
    yield _Event(line.offset, "start")


def _by_signal(name: str) -> int | None:
    return -int(name) if name.isdecimal() else -signal.Signals[name] if name in signal.Signals.__members__ else None


def _rank(digits: str) -> int:
    return min(int(digits), MOST_RANKS - 1)


_READERS = {
    OPENING.encode(): _traceback,
    b"Watchdog caught collective": _timeout,
    b"ast enqueued ": _progress,
    b"Stack trace of the failed collective:": _stack,
    b"op.preamble.length": _fatal_message,
    b"terminated with exception": _fatal_message,
    b"watchdog got stuck": _fatal_message,
    b"(local_rank: ": _summary,
    b"Setting OMP_NUM_THREADS environment": _start,
    **dict.fromkeys((b" closing signal", b"failed (exitcode", b"exits with return code", b" death signal"), _launcher),
    **dict.fromkeys((b"CANCELLED AT ", b"srun: error: ", b"exited on signal", b" terminated with "), _launcher),
}
FAULT_PHRASES = tuple(_READERS)


class Faults:
    def __init__(self, rank: int | None) -> None:
        """``rank`` is whose the log is by its name."""
        self._rank = rank
        #: A log can repeat an event without end, so of each kind and rank only the first and last few are kept.
        self._events: dict[object, list[_Event]] = defaultdict(list)
        #: Where the current block's text begins in the log, and where its last line ends.
        self._base = self._end = 0
        self.has_timeout = False

    def begin_block(self, start: int, end: int) -> None:
        self._base, self._end = self._end - start, self._end + end - start

    def add(self, phrase: bytes, text: bytes, at: int) -> bool:
        """Return whether it told something new."""
        start = line_start(text, at)
        speaker, words = next(lines_from(text, start, at - start + _LINE_BYTES))
        # Ranks that fail together can write into one line, so the label is the last before the phrase.
        before = text[start:at].decode(errors="replace")
        label = [None, *_GROUP.finditer(before)][-1]
        group = label[1] if label and label[1] else "?"
        # In another group than the default one, the label counts within the group.
        ranks = (speaker.rank, self._rank, int(label[2]) if label and group in ("?", "0") else None)
        rank = next((min(one, MOST_RANKS - 1) for one in ranks if one is not None), None)
        is_new = False
        for event in _READERS[phrase](_Line(text, at, self._base + at, words, rank, group)):
            key = event.kind, event.rank, event.pid, event.call and event.call.group
            if key in self._events or len(self._events) < MOST_RANKS // 4:
                is_new |= key not in self._events
                self._events[key].append(event)
                del self._events[key][_MOST_PER_KEY // 2 : -_MOST_PER_KEY // 2]
        return is_new

    def result(self, file: str) -> LoggedEnding | None:
        events = sorted((one for own in self._events.values() for one in own), key=attrgetter("offset"))
        events = _attributed(_last_attempt(events, self._end))
        self.has_timeout = any(event.kind == "timeout" for event in events)
        closed = {event.pid for event in events if event.kind == "closed"}
        by_rank: dict[int | None, list[_Event]] = defaultdict(list)
        for event in events:
            if event.call or event.error or (event.kind == "exit" and event.pid not in closed):
                by_rank[event.rank].append(event)
        failures = [event for event in events if event.kind in _FAILURES]
        stop = next((event for event in events if event.kind == "stop"), None)
        if not (failures or stop or self.has_timeout or any(event.error for event in events)):
            return None
        pids = {event.pid for event in events} - {None}
        world_size = max(len(pids), *(event.rank + 1 for event in events if event.rank is not None), 0)
        status = next((event.number for event in failures if event.number is not None), None)
        return LoggedEnding(
            file=file,
            ranks=tuple(_state(rank, own) for rank, own in by_rank.items()),
            world_size=world_size or None,
            pids=tuple(sorted(filter(None, pids))),
            failure=Exit(status=status, time_s=failures[0].offset) if failures else None,
            stop=Exit(status=stop.number, time_s=stop.offset) if stop else None,
        )


def _last_attempt(events: Sequence[_Event], end: int) -> list[_Event]:
    """A job can be started again into the same log, by hand or by torchrun."""
    kept: list[_Event] = []
    failed_at, dead = None, set[int | None]()
    for event in events:
        is_fault = event.kind in ("error", "timeout") and event.rank is not None
        if event.kind == "start" or (is_fault and failed_at is not None and event.rank in dead):
            kept, failed_at, dead = [], None, set()
        if event.kind == "failed":
            failed_at, dead = event.offset, {one.rank for one in kept if one.kind in ("error", "timeout")}
        elif event.kind == "failure":
            failed_at = None
        kept.append(event)
    went_on = failed_at is not None and failed_at == kept[-1].offset and end - failed_at > _RESTART_BYTES
    return [] if went_on else kept


def _attributed(events: Sequence[_Event]) -> list[_Event]:
    """Leave out the tracebacks that the job survived, and give a rank to one that a launcher accounts for.

    A ``maybe_error`` is kept only if a fault follows it closely, and no labelled error or signal explains the ending.
    """
    kept: list[_Event] = []
    is_labelled = any(event.error and event.rank is not None for event in events if event.kind == "error")
    status = next((event.number for event in events if event.kind in _FAILURES and event.number), 1)
    is_explained = is_labelled or (status < 0 and not any(event.kind == "timeout" for event in events))
    for before, event in reversed(list(pairwise([None, *events]))):
        assert event
        if before and before.kind == "spawned" and event.error:
            event = event._replace(kind="error", rank=before.rank)
        is_near = kept and kept[-1].offset - event.offset < _NEAR_BYTES and kept[-1].kind != "stop"
        # Of several such tracebacks in a row only the last counts, unless all are one error on several ranks.
        is_alike = is_near and (not kept[-1].error or not event.error or _is_same(event.error, kept[-1].error))
        if event.kind != "maybe_error" or (is_alike and not is_explained):
            kept.append(event)
    kept.reverse()
    # Python exits with 1 after an exception, so a single such exit tells whose a single traceback is.
    errors = [event for event in kept if event.error and event.error.type]
    exits = [event for event in kept if event.kind == "exit" and event.number == 1]
    if len(errors) == len(exits) == 1 and errors[0].rank is None:
        return [event._replace(rank=exits[0].rank) if event is errors[0] else event for event in kept]
    return kept


def _is_same(error: Error, later: Error) -> bool:
    return later.kind in CONSEQUENCES or (error.type, error.stack) == (later.type, later.stack)


def _state(rank: int | None, events: Sequence[_Event]) -> RankState:
    errors = [replace(event.error, time_s=event.offset) for event in events if event.error]
    errors += [Error(kind="timeout", time_s=event.offset) for event in events if event.kind == "timeout"][:1]
    error = min(errors, key=lambda one: one.time_s, default=None)
    if rank is None and error and error.kind == "peer_lost":
        # Ranks without labels are all in one, and the one that failed may print last.
        error = next((one for one in errors if one.kind not in CONSEQUENCES), error)
    exit = next((Exit(status=event.number, time_s=event.offset) for event in events if event.kind == "exit"), None)
    calls = _timed_out_calls(events)
    progress = [(event.call, event.number) for event in events if event.kind == "progress" and event.call]
    calls = calls or [call for call, _ in progress if call.is_open][:1]
    if not calls and error and error.kind in ("timeout", "peer_lost") and error.stack.via:
        operation = _BY_VIA.get(error.stack.via) or error.stack.operation or "collective"
        calls = [Call(group="?", number=0, operation=operation, is_open=True, stack=error.stack)]
    reached = {f"nccl:{call.group}": number or 0 for call, number in progress}
    return RankState(rank=rank, source="log", calls=tuple(calls), reached=reached, error=error, exit=exit)


def _timed_out_calls(events: Sequence[_Event]) -> list[Call]:
    """Up to torch 2.7 only the next line names the group. The line after that opens the call's stack."""
    groups = {event.call.number: event.call.group for event in events if event.call and event.kind == "group"}
    calls: dict[int, Call] = {}
    for event in events:
        if event.call and event.kind == "timeout":
            call = event.call
            calls.setdefault(
                call.number, replace(call, group=groups.get(call.number, "?")) if call.group == "?" else call
            )
        elif event.call and event.kind == "stack" and calls:
            number, call = calls.popitem()
            stack = event.call.stack
            if not (stack.places or stack.via) and call.operation == "all_reduce":
                stack = CallStack(via="backward")  # A GPU's backward pass runs on a thread without Python.
            calls[number] = replace(call, stack=stack)
    return list(calls.values())
