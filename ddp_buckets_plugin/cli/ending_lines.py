"""What the launcher says of a job that waits, has hung or has crashed. It needs only the records of the ending."""

import contextlib
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.recorder.launch.ending import RECORD_PATTERN
from ddp_buckets_plugin.schema.ending import Ending


def read_ending(folder: Path) -> Ending:
    """Other hosts' records count too, where the folder is shared."""
    from ddp_buckets_plugin.questions.ending.judgement import judge_ending
    from ddp_buckets_plugin.questions.ending.scene import set_scene
    from ddp_buckets_plugin.readers.ending.files import read_ending_record

    records = []
    for file in folder.glob(RECORD_PATTERN):
        with contextlib.suppress(OSError, InputError):
            records.append(read_ending_record(file.read_bytes(), file.name))
    return judge_ending(set_scene(records, (), (), time.time()))


def ending_lines(ending: Ending) -> list[str]:
    from ddp_buckets_plugin.advice.ending import describe_ending, explain_ending

    if ending.cause is None:
        return [describe_ending(ending).summary]
    words = explain_ending(ending)
    return [f"{words.title}.", words.detail, words.fix]


class WaitAnnouncer:
    """Says who is stuck while the job still hangs, and takes it back when the steps resume."""

    def __init__(self, say: Callable[[Iterable[str]], None]) -> None:
        self._say = say
        self._told: object = None
        #: By its place, the longest wait that the job came out of. An evaluation in every epoch is told only once.
        self._survived_s: dict[object, float] = {}
        self._latest: tuple[object, float] | None = None

    def update(self, record: Path, is_overdue: bool) -> None:
        ending = read_ending(record.parent) if is_overdue else Ending()
        if ending.cause is None:
            if self._latest:
                place, quiet_s = self._latest
                self._survived_s[place] = max(quiet_s, self._survived_s.get(place, 0))
            if self._told and not is_overdue:
                self._say(["the wait is over, and the job goes on."])
            self._told, self._latest = self._told if is_overdue else None, None
            return
        place = (ending.cause, ending.ranks, ending.waiting_call and ending.waiting_call.line)
        self._latest = place, ending.quiet_s or 0
        if place != self._told and self._latest[1] >= 2 * self._survived_s.get(place, 0):
            self._told = place
            self._say(ending_lines(ending))
