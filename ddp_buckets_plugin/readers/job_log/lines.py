"""The lines around a place in a log, without what launchers and terminals added to them."""

import re
from collections.abc import Callable, Iterator

from ddp_buckets_plugin.model.crash import Speaker
from ddp_buckets_plugin.readers.text import without_escapes

#: How far before a place its line may begin.
LOOK_BACK_BYTES = 2048
#: One label or timestamp. Launchers nest, so a line can start with several.
_PREFIX = re.compile(
    r" *(?:\[rank(?P<rank>\d{1,7})\]: ?"
    r"|\[\d+,(?P<mpi>\d{1,7})\] ?<std(?:out|err)>: ?"
    r"|(?P<task>\d{1,7}):(?: |$)"
    r"|\[[a-z]{0,20}(?P<local>\d{1,7})\](?::| (?=\S+:\d+:\d+ |\[rank))"
    r"|\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?(?: |$)"
    r"|(?P<host>[a-z][a-z0-9.-]{0,60}\d[a-z0-9.-]{0,60})(?<!error):(?: |$)"  # `cv2.error` is no host.
    r"|[\w.-]{1,60} +\|(?: |$)"
    r"|std(?:out|err) [FP](?: |$)"
    r"|\[pod/[\w./-]{1,200}\](?: |$)"
    r"|\([\w.]{0,60} ?pid=\d{1,10}(?:, ip=[\d.]{7,15})?\)(?: |$)"
    r"|>(?: |$))"
)
_MOST_PREFIXES = 5
_MOST_REPEATS, _REPEATS_PER_BLOCK = 256, 3
_TERMINAL_WIDTHS = range(40, 320)
_RANK_IN_TEXT = re.compile(r"\[rank ?(\d{1,7})\]", re.IGNORECASE)
_LINE_END = re.compile(rb"\r*\n|\r")


def line_start(text: bytes, at: int) -> int:
    """A progress bar ends its line with a bare carriage return."""
    earliest = max(at - LOOK_BACK_BYTES, 0)
    return max(text.rfind(b"\n", earliest, at), text.rfind(b"\r", earliest, at), earliest - 1) + 1


def lines_from(text: bytes, start: int, most_bytes: int) -> Iterator[tuple[Speaker, str]]:
    end = min(start + most_bytes, len(text))
    while start < end:
        found = _LINE_END.search(text, start, end)
        yield split_prefixes(without_escapes(text[start : found.start() if found else end].decode(errors="replace")))
        start = found.end() if found else end


def split_prefixes(line: str) -> tuple[Speaker, str]:
    labels: dict[str, str] = {}
    for _ in range(_MOST_PREFIXES):
        if not (found := _PREFIX.match(line)):
            break
        inner = {name: value for name, value in found.groupdict().items() if value}
        # `torchrun --role rank --tee 3` puts the local rank before torch's own label, and in the same form.
        labels = labels | inner if "rank" in inner else inner | labels
        line = line[found.end() :]
    rank, task = labels.get("rank") or labels.get("mpi"), labels.get("task") or labels.get("local")
    return Speaker(rank=int(rank) if rank else None, task=int(task) if task else None, host=labels.get("host")), line


def rank_in(text: str) -> int | None:
    """For a label that follows a progress bar, or that a logger wrote in its own way."""
    ranks = _RANK_IN_TEXT.findall(text)
    return int(ranks[-1]) if ranks else None


class Search:
    """Finds a phrase in each block of a log, and reads only a sample of it once it has stopped telling anything new.

    A job that catches an error can print it in every step, and reading each would be thirty times slower than the rest.
    """

    def __init__(self, phrase: bytes, read: Callable[[bytes, int], bool]) -> None:
        """``read`` is given the text and the place, and says whether that told something new."""
        self.phrase, self._read = phrase, read
        self._repeats_left = _MOST_REPEATS

    def run(self, text: bytes, start: int, end: int) -> None:
        is_last = end == len(text)
        self._repeats_left = _MOST_REPEATS if is_last else max(self._repeats_left, _REPEATS_PER_BLOCK)
        at, stop = start - 1, end + len(self.phrase) - 1
        while self._repeats_left > 0:
            if (at := text.find(self.phrase, at + 1, stop)) < 0:
                return
            self._repeats_left -= not self._read(text, at)
        latest: list[int] = []
        while len(latest) < (_MOST_REPEATS if is_last else _REPEATS_PER_BLOCK):
            if (stop := text.rfind(self.phrase, at + 1, stop)) < 0:
                break
            latest.append(stop)
        for at in reversed(latest):
            self._read(text, at)


def unwrapped(text: bytes, at: int) -> bytes | None:
    """Return the line at ``at`` in one piece, if a terminal seems to have cut it into lines of one width."""
    start = line_start(text, at)
    above = line_start(text, max(start - 2, 0))
    first, *lines = text[above : start + LOOK_BACK_BYTES].splitlines()
    if above == start or (lines and len(first) == len(lines[0])):
        lines.insert(0, first)
    width = len(lines[0]) if lines else 0
    full = next((count for count, line in enumerate(lines) if len(line) != width), len(lines))
    is_wrapped = full > 1 or (full < len(lines) and 0 < len(lines[full]) < width)
    return b"".join(lines[: full + 1]) if is_wrapped and width in _TERMINAL_WIDTHS else None
