"""What a rank notes as it goes, for when it dies without a moment to save anything.

Gloo aborts a rank whose call does not match, the kernel kills one that is out of memory, and torchrun then ends the
rest. So each rank overwrites a few bytes of a file in the scratch folder in every pass, which needs no signal handler.
"""

import ast
import contextlib
import mmap
import os
import pickle
import struct
import tempfile
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from time import time_ns
from typing import Any, NamedTuple

from ddp_buckets_plugin.readers.ending.calls import describe_call
from ddp_buckets_plugin.readers.ending.frames import Frame, Plain, describe_stack, owner_of, short_path

#: The tally of passes, the latest evaluation's stack, the training loop's, the backend, and the script's last calls.
TALLY_SLOT, EVALUATION_SLOT, STACKS_SLOT, BACKEND_SLOT, CALL_SLOTS = 0, 1, 2, 3, range(4, 8)
_SLOT_BYTES = 1 << 15
#: On NCCL the host runs ahead of its first open call, but by fewer passes than this.
KEPT_COUNTS = 512
#: After the slots comes a list of ``Counts`` with room for twice as many. When it is full, its first half goes.
_COUNTS, _LIST_START = struct.Struct("5q"), CALL_SLOTS.stop * _SLOT_BYTES
_HALF_BYTES = KEPT_COUNTS * _COUNTS.size
_FILE_BYTES = _LIST_START + 2 * _HALF_BYTES
_MOST_PASS_KINDS = 64
_SHARED_MEMORY = Path("/dev/shm")
#: A ``LOCAL_PASS`` runs under ``no_sync``. An entry that was never written has the event 0.
PASS, LOCAL_PASS, EVALUATION, STEP = range(1, 5)


class Counts(NamedTuple):
    """As of the start of a forward pass, or the end of a step."""

    event: int
    time_ns: int
    step: int
    passes: int
    #: The number of the default group's latest collective.
    number: int


class Tally(NamedTuple):
    """How many calls followed each synchronised pass, up to the next forward pass."""

    #: By that count of calls: how often it came, and last in which step.
    by_calls: dict[int, tuple[int, int]]
    #: The last pass that is included.
    passes: int

    def plus(self, counts: Sequence[Counts]) -> "Tally":
        by_calls, passes = dict(self.by_calls), self.passes
        for one, following in pairwise(one for one in counts if one.event != STEP):
            if one.event == PASS and one.passes > passes:
                calls, passes = following.number - one.number, one.passes
                if calls in by_calls or len(by_calls) < _MOST_PASS_KINDS:
                    by_calls[calls] = by_calls.get(calls, (0, 0))[0] + 1, one.step
        return Tally(by_calls, passes)

    def describe(self) -> list[Plain]:
        return [{"calls": calls, "count": count, "last_step": step} for calls, (count, step) in self.by_calls.items()]


class MarkFile:
    """It is mapped into memory, since a system call in each pass would cost a short step 1%.

    A write to a mapped file can end the process if the disk is full. So on Linux the file lies in memory too, with all
    its pages taken at the start, and the scratch folder has a link to it. Without a path, only this process sees it.
    """

    def __init__(self, path: Path | None = None) -> None:
        self._memory = _map_file(path) if path else mmap.mmap(-1, _FILE_BYTES)
        self._offset, self._tally = _LIST_START, Tally({}, 0)

    @property
    def counts(self) -> list[Counts]:
        return _counts_in(self._memory[_LIST_START : self._offset])

    @property
    def latest(self) -> Counts | None:
        last = self._offset - _COUNTS.size
        return Counts(*_COUNTS.unpack_from(self._memory, last)) if last >= _LIST_START else None

    @property
    def tally(self) -> Tally:
        counts = self.counts  # First, since the training thread may tally them at any moment.
        return self._tally.plus(counts)

    def count(self, event: int, step: int, passes: int, number: int) -> None:
        _COUNTS.pack_into(self._memory, self._offset, event, time_ns(), step, passes, number)
        self._offset += _COUNTS.size
        if self._offset >= _FILE_BYTES:
            self._make_room()

    def write(self, slot: int, value: object) -> None:
        if len(data := pickle.dumps(value, 4)) <= _SLOT_BYTES:
            self._memory[slot * _SLOT_BYTES : slot * _SLOT_BYTES + len(data)] = data

    def _make_room(self) -> None:
        self._tally = self.tally
        self.write(TALLY_SLOT, tuple(self._tally))
        self._memory[_LIST_START:] = self._memory[-_HALF_BYTES:] + bytes(_HALF_BYTES)
        self._offset = _LIST_START + _HALF_BYTES


def _map_file(path: Path) -> mmap.mmap:
    if os.access(_SHARED_MEMORY, os.W_OK) and path.parent.is_dir() and not path.exists():
        descriptor, name = tempfile.mkstemp(prefix=f"{path.parent.name}.", dir=_SHARED_MEMORY)
        os.close(descriptor)
        path.symlink_to(name)
    with path.open("w+b") as file:
        file.write(bytes(_FILE_BYTES))
        file.flush()
        return mmap.mmap(file.fileno(), 0)


def _counts_in(data: bytes) -> list[Counts]:
    return [Counts(*fields) for fields in _COUNTS.iter_unpack(data) if fields[0]]


def remove_marks(scratch: Path) -> None:
    """By their names, since the job may have removed the links."""
    for file in _SHARED_MEMORY.glob(f"{scratch.name}.*"):
        file.unlink(missing_ok=True)


class Marks(NamedTuple):
    slots: dict[int, Any]
    counts: list[Counts]

    @property
    def time_s(self) -> float:
        """When the latest pass or step was marked. A write through a mapping leaves the file's own time as it is."""
        return self.counts[-1].time_ns / 1e9 if self.counts else 0


def read_marks(path: Path) -> Marks:
    """The scratch folder is the launcher's own, and no other user can write to it or to the marks."""
    marks = Marks({}, [])
    with contextlib.suppress(OSError, struct.error):
        data = path.read_bytes()
        for slot in range(CALL_SLOTS.stop):
            with contextlib.suppress(Exception):  # It was never written, or is being written.
                marks.slots[slot] = pickle.loads(data[slot * _SLOT_BYTES :])
        marks.counts.extend(_counts_in(data[_LIST_START:]))
    return marks


def state_from_marks(marks: Marks) -> Plain:
    """The last call has no operation if the rank may have been in a call of DDP's, which no mark tells of."""
    if not marks.counts:
        return {"source": "marks"}
    slots, counts = marks.slots, marks.counts[-1]
    noted = sorted(slots[slot] for slot in CALL_SLOTS if slot in slots)
    calls = [describe_call(entry, describe_stack(frames)) | extras for _, entry, frames, extras in noted]
    if slots.get(BACKEND_SLOT) == "gloo" and counts.event != STEP:
        is_evaluating = counts.event == EVALUATION
        number = max([counts.number, *(one["number"] for one in calls if one["group"] == "0")])
        stack = describe_stack(slots.get(EVALUATION_SLOT, ()) if is_evaluating else slots.get(STACKS_SLOT, [()])[0])
        calls.append(
            {
                **{"backend": "gloo", "number": number + 1, "operation": None, "is_open": True},
                **standing(counts),
                "stack": stack | {"via": "buffers" if is_evaluating else None},
            }
        )
    tally = Tally(*slots.get(TALLY_SLOT, ({}, 0))).plus(marks.counts)
    progress = {"step": counts.step, "passes": counts.passes, "pass_counts": tally.describe()}
    return {"source": "marks", "calls": calls, **progress}


def standing(counts: Counts) -> Plain:
    return {"step": counts.step, "passes": counts.passes, "in_evaluation": counts.event == EVALUATION}


def training_loop(forward: Sequence[Frame], step: Sequence[Frame]) -> Plain | None:
    """Return the job's innermost loop around both stacks. A rank whose call lies outside it has run out of batches."""
    for path, line, _ in step:
        for first, last in _loops_around(path, line) if owner_of(path) == "job" else ():
            if not forward or any(other == path and first <= at <= last for other, at, _ in forward):
                return {"file": short_path(path), "first_line": first, "last_line": last}
    return None


def _loops_around(path: str, line: int) -> Iterator[tuple[int, int]]:
    return (loop for loop in sorted(_loops(path), reverse=True) if loop[0] <= line <= loop[1])


@lru_cache(32)
def _loops(path: str) -> list[tuple[int, int]]:
    try:
        nodes = ast.walk(ast.parse(Path(path).read_bytes()))
    except (OSError, SyntaxError, ValueError):
        return []
    return [(node.lineno, node.end_lineno or node.lineno) for node in nodes if isinstance(node, ast.For | ast.While)]
