"""The tables of ``nvidia-smi`` that a job printed among its other output."""

import re
from collections import deque
from itertools import islice

from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.crash import SkippedOutput, Speaker
from ddp_buckets_plugin.model.side_files import Capture
from ddp_buckets_plugin.readers.captures import read_capture
from ddp_buckets_plugin.readers.job_log.lines import line_start, lines_from

BANNER = b"| NVIDIA-SMI"
PHRASES = (BANNER, b"| Processes:")
#: Sixteen GPUs with a context of every rank on each take a third of this.
TABLE_BYTES = 1 << 17
#: Of a table that is printed again and again, those at the start and those before the end tell the most.
_MOST_TABLES = 64
_ROW = re.compile(r"(?:^|(?<=[\s:\]]))(?:\|[ =-]|\+[-=]{3}).*[|+](?=\s*$)")
_OPENING = re.compile(rb"\| NVIDIA-SMI +\d|\| Processes: +(?:GPU Memory )?\|")
_DATE = re.compile(r"[A-Z][a-z]{2} [A-Z][a-z]{2} +\d\d? \d\d:\d\d:\d\d \d{4}")
_LINES_ABOVE = 3
#: Other hosts print between the rows. With more than this for each row, the table is taken to have ended.
_LINES_PER_ROW = 100


class Tables:
    def __init__(self) -> None:
        self._first: list[tuple[str | None, str]] = []
        self._last: deque[tuple[str | None, str]] = deque(maxlen=_MOST_TABLES)
        #: The speakers whose table has begun, so that their next list of processes is no table of its own.
        self._begun: set[Speaker] = set()

    @property
    def has_first(self) -> bool:
        """Whether a further table is kept only if it turns out to be one of the last."""
        return len(self._first) == _MOST_TABLES

    def add(self, text: bytes, at: int) -> None:
        if not _OPENING.match(text, at):
            return
        start = line_start(text, at)
        speaker, _ = next(lines_from(text, start, at - start + 1))
        if text.startswith(BANNER, at):
            self._begun.add(speaker)
        elif speaker in self._begun:
            self._begun.remove(speaker)
            return
        rows, in_processes = _date_above(text, start), False
        for number, (whose, line) in enumerate(lines_from(text, start, TABLE_BYTES)):
            if number > _LINES_PER_ROW * len(rows):
                break
            if whose != speaker or not (row := _ROW.search(line)):
                continue
            if (len(rows) > 1 and row[0].startswith(BANNER.decode())) or (in_processes and "rocesses:" in row[0]):
                break
            rows.append(row[0])
            if in_processes and row[0].startswith("+"):
                break
            in_processes |= "rocesses:" in row[0]
        (self._first if len(self._first) < _MOST_TABLES else self._last).append((speaker.host, "\n".join(rows)))

    def results(self, file: str) -> list[Capture | SkippedOutput]:
        by_host: dict[str | None, list[Capture]] = {}
        failed = False
        for host, text in (*self._first, *self._last):
            try:
                by_host.setdefault(host, []).append(read_capture(text.encode(errors="replace"), file))
            except InputError:
                failed = True
        found: list[Capture | SkippedOutput] = [_joined(own, host) for host, own in by_host.items() if own]
        # The reader's own message quotes the row, and nothing of a log's text may reach a report.
        message = f"{file} has an `nvidia-smi` table that is cut short or garbled, so that table is left out."
        return found or ([SkippedOutput(file, message)] if failed else [])


def _date_above(text: bytes, start: int) -> list[str]:
    earliest = start
    for _ in range(_LINES_ABOVE):
        earliest = line_start(text, max(earliest - 2, 0))
    dates = (_DATE.search(line) for _, line in islice(lines_from(text, earliest, start - earliest), 2 * _LINES_ABOVE))
    return [next((date[0] for date in dates if date), "")]


def _joined(captures: list[Capture], host: str | None) -> Capture:
    times_s = [time_s for capture in captures for time_s in capture.span_s or ()]
    return replace(
        captures[0],
        host=host,
        samples=tuple(dict.fromkeys(sample for capture in captures for sample in capture.samples)),
        span_s=(min(times_s), max(times_s)) if times_s else None,
    )
