"""What each process of a job has done so far, in a file of its own, so that it is known however the process ends."""

import json
import os
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path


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
    trace: str | None = None
    trace_first_step: int = 0
    trace_steps: int = 0
    #: Why it gave up profiling, as a sentence.
    obstacle: str | None = None
    snapshot: str | None = None

    def write(self, folder: str | None) -> bool:
        """Return whether that could be done: another host may not share the folder."""
        if folder is None:
            return False
        partial = Path(folder, f"{self.host}.{self.pid}.part")
        try:
            partial.write_text(json.dumps(asdict(self)))
            partial.replace(partial.with_suffix(".note"))
        except OSError:
            return False
        return True

    def why_no_trace(self) -> str:
        if self.obstacle:
            return self.obstacle
        if not self.has_ended:
            when = "before the end of the window" if self.steps else "before its first step ended"
            return f"the process was killed {when}, so there is no trace."
        if not self.steps:
            return "the script ended without completing a training step, so there is no trace."
        return (
            f"the script ended after {self.steps} step{'s' * (self.steps > 1)}, before the window, so there is no "
            f"trace. Pass --skip {self.steps - 1} or less."
        )


def read_notes(folder: str) -> list[Note]:
    """The oldest first."""
    files = sorted(Path(folder).glob("*.note"), key=lambda file: file.stat().st_mtime_ns)
    return [Note(**json.loads(file.read_text())) for file in files]


def python_releases(folder: str) -> list[str]:
    """Those in which ``sitecustomize`` ran."""
    return sorted(file.name.removeprefix("python-") for file in Path(folder).glob("python-*"))


def ranks_among(notes: Sequence[Note]) -> dict[int, Note]:
    """Where a job restarted its ranks, the last that wrote a trace speaks for each. One that trains alone is rank 0."""
    joined = [note for note in notes if note.rank is not None]
    chosen = joined if any(note.trains for note in joined) else [note for note in notes if note.trains] or joined
    return {note.rank or 0: note for note in sorted(chosen, key=lambda note: (note.trace is not None, note.trains))}


def remove_bystanders_traces(notes: Sequence[Note]) -> None:
    """A process outside every group is profiled in case it is the whole job. Beside real ranks, it was not."""
    if any(note.rank is not None and note.trains for note in notes):
        for note in notes:
            if note.rank is None and note.trace:
                Path(note.trace).unlink(missing_ok=True)
                note.trace = None
