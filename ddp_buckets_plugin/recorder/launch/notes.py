"""What each process of a job has done so far, in a file of its own, so that it is known however the process ends."""

import contextlib
import json
import os
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from ddp_buckets_plugin.atomic import replacing


class TraceFile(NamedTuple):
    """A trace that a process has begun to write. Only the file itself shows that it succeeded."""

    name: str
    first_step: int
    step_count: int
    #: Whether it is only kept in case the job ends before its steady window.
    is_early: bool = False

    @property
    def steps(self) -> range:
        return range(self.first_step, self.first_step + self.step_count)


@dataclass
class Note:
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    #: None outside a process group.
    rank: int | None = None
    world_size: int = 1
    #: Whether it has built an optimizer or a DDP wrapper.
    trains: bool = False
    #: When it last wrote the note, which it does not do in every step.
    steps: int = 0
    has_ended: bool = False
    #: Whether an uncaught exception ended it.
    has_raised: bool = False
    #: The oldest first.
    traces: list[TraceFile] = field(default_factory=list)
    #: Why it last gave up a window, as a sentence.
    obstacle: str | None = None

    def write(self, scratch: Path) -> bool:
        """Return whether the launcher will hear of it, which it does not from another host."""
        try:
            with replacing(scratch / f"{self.host}.{self.pid}.note") as partial:
                partial.write_text(json.dumps(asdict(self)))
        except OSError:
            return False
        return True

    def is_running(self) -> bool:
        """Only Linux tells. A process that has exited has no command line, even before its parent has waited for it."""
        try:
            return self.host == socket.gethostname() and bool(Path(f"/proc/{self.pid}/cmdline").read_bytes())
        except OSError:
            return False

    def why_no_trace(self) -> str:
        if self.obstacle:
            return self.obstacle
        if not self.has_ended and self.is_running():
            return "the process is still running, and will say when it has written its trace."
        if self.traces:
            return "its trace could not be written, or has been removed."
        if self.has_raised:
            return "the script failed before the window, so there is no trace."
        if not self.has_ended:
            when = "before the end of the window" if self.steps else "before its first step ended"
            return f"the process was killed {when}, so there is no trace."
        if not self.steps:
            return "the script ended without completing a training step, so there is no trace."
        return (
            f"the script ended after {self.steps} step{'s' * (self.steps > 1)}, before the window, so there is no "
            f"trace. Pass --skip {self.steps - 1} or less."
        )


def read_notes(scratch: Path) -> list[Note]:
    """The oldest first."""
    files = sorted(scratch.glob("*.note"), key=lambda file: file.stat().st_mtime_ns)
    notes = [Note(**json.loads(file.read_text())) for file in files]
    for note in notes:
        note.traces = [TraceFile(*trace) for trace in note.traces]
    return notes


def ranks_among(notes: Sequence[Note], prefers_traces: bool = True) -> dict[int, Note]:
    """Where a job restarted its ranks, the latest stands for each. A process that trains alone is rank 0."""
    joined = [note for note in notes if note.rank is not None]
    chosen = joined if any(note.trains for note in joined) else [note for note in notes if note.trains] or joined
    chosen.sort(key=lambda note: (prefers_traces and bool(note.traces), note.trains))
    return {note.rank or 0: note for note in chosen}


def agree_to_go_on(scratch: Path, step: int, own: bool) -> bool:
    """Return whether a window takes this step too. The first rank of the host to ask decides for all, with no wait."""
    link = scratch / f"step-{step}"
    with contextlib.suppress(OSError):
        link.symlink_to(str(own))
    try:
        return str(link.readlink()) == str(True)
    except OSError:
        return own


def propose_length(scratch: Path, steps: int) -> None:
    """The ranks of a host agree on the steady window's length through files, which takes no collective."""
    with contextlib.suppress(OSError):
        (scratch / f"length-{steps}").touch()


def shortest_length(scratch: Path, own: int | None, most: int) -> int | None:
    return next((steps for steps in range(most) if steps == own or (scratch / f"length-{steps}").exists()), own)
