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
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ddp_buckets_plugin.readers.ending.calls import describe_call
from ddp_buckets_plugin.readers.ending.frames import Frame, Plain, describe_stack, owner_of, short_path

#: How many calls followed a pass, the training loop's stacks, and the script's last few calls in turn.
COUNTS_SLOT, STACKS_SLOT, CALL_SLOTS = 0, 1, range(2, 6)
_SLOT_BYTES = 1 << 15
#: After the slots: the fields of ``Counts``, and an entry of ``pass_counts``.
_COUNTS, _COUNTS_OFFSET = struct.Struct("<qd6q"), CALL_SLOTS.stop * _SLOT_BYTES
_SHARED_MEMORY = Path("/dev/shm")
PASS, EVALUATION, STEP = range(3)


class Counts(NamedTuple):
    """As of the start of the latest forward pass, or the end of the latest step."""

    #: ``PASS``, ``EVALUATION`` or ``STEP``.
    event: int
    time_s: float
    step: int
    passes: int
    #: The number of the default group's latest collective.
    number: int


class MarkFile:
    """It is mapped into memory, since a system call in each pass would cost a short step 1%.

    A write to a mapped file can end the process if the disk is full. So on Linux the file lies in memory too, with all
    its pages taken at the start, and the scratch folder has a link to it.
    """

    def __init__(self, path: Path) -> None:
        if os.access(_SHARED_MEMORY, os.W_OK) and path.parent.is_dir() and not path.exists():
            descriptor, name = tempfile.mkstemp(prefix=f"{path.parent.name}.", dir=_SHARED_MEMORY)
            os.close(descriptor)
            path.symlink_to(name)
        with path.open("w+b") as file:
            file.write(bytes(_COUNTS_OFFSET + _COUNTS.size))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), 0)
        #: Takes the fields of ``Counts``, and the latest entry of ``pass_counts``, which changes in every pass.
        self.write_counts = partial(_COUNTS.pack_into, self._memory, _COUNTS_OFFSET)

    def write(self, slot: int, value: tuple[Any, ...]) -> None:
        if len(data := pickle.dumps(value, 4)) <= _SLOT_BYTES:
            self._memory[slot * _SLOT_BYTES : slot * _SLOT_BYTES + len(data)] = data

    def close(self) -> None:
        self._memory.close()


def remove_marks(scratch: Path) -> None:
    """By their names, since the job may have removed the links."""
    for file in _SHARED_MEMORY.glob(f"{scratch.name}.*"):
        file.unlink(missing_ok=True)


def read_marks(path: Path) -> dict[int, Any]:
    """The scratch folder is the launcher's own, and no other user can write to it or to the marks."""
    marks: dict[int, Any] = {}
    with contextlib.suppress(OSError, struct.error):
        data = path.read_bytes()
        for slot in range(CALL_SLOTS.stop):
            with contextlib.suppress(Exception):  # It was never written, or is being written.
                marks[slot] = pickle.loads(data[slot * _SLOT_BYTES :])
        if COUNTS_SLOT in marks:
            *fields, calls, count, last_step = _COUNTS.unpack_from(data, _COUNTS_OFFSET)
            pass_counts, *rest = marks[COUNTS_SLOT]
            latest = {calls: (count, last_step)} if count else {}
            marks[COUNTS_SLOT] = fields, pass_counts | latest, *rest
    return marks


def marked_s(marks: dict[int, Any]) -> float:
    """When the latest pass or step was marked. A write through a mapping leaves the file's own time as it is."""
    return Counts(*marks[COUNTS_SLOT][0]).time_s if COUNTS_SLOT in marks else 0


def state_from_marks(marks: dict[int, Any]) -> Plain:
    """The last call has no operation if the rank may have been in a call of DDP's, which no mark tells of."""
    if COUNTS_SLOT not in marks:
        return {"source": "marks"}
    fields, pass_counts, evaluation, is_gloo = marks[COUNTS_SLOT]
    counts, noted = Counts(*fields), sorted(marks[slot] for slot in CALL_SLOTS if slot in marks)
    calls = [describe_call(entry, describe_stack(frames)) | extras for _, entry, frames, extras in noted]
    if is_gloo and counts.event != STEP:
        is_evaluating = counts.event == EVALUATION
        number = max([counts.number, *(one["number"] for one in calls if one["group"] == "0")])
        stack = describe_stack(evaluation if is_evaluating else marks.get(STACKS_SLOT, [()])[0])
        calls.append(
            {
                **{"backend": "gloo", "number": number + 1, "operation": None, "is_open": True},
                **{"step": counts.step, "passes": counts.passes, "in_evaluation": is_evaluating},
                "stack": stack | {"via": "buffers" if is_evaluating else None},
            }
        )
    progress = {"step": counts.step, "passes": counts.passes, "pass_counts": describe_pass_counts(pass_counts)}
    return {"source": "marks", "calls": calls, **progress}


def describe_pass_counts(counts: dict[int, tuple[int, int]]) -> list[Plain]:
    return [{"calls": calls, "count": count, "last_step": step} for calls, (count, step) in counts.items()]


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
