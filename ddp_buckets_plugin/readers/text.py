"""Turn a tool's output, saved in whatever way, back into the text that the tool printed."""

import json
import re

_TERMINAL_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-9A-B]|[=>78c])")
_INVISIBLE = re.compile("[\x00\x1a\ufeff\u200b]")
_FENCE = re.compile(r"\s*(?:```|~~~)[`~]*[\w-]*\s*")

#: What loggers and forums put before every line.
_MARGINS = (
    re.compile(r">(?: |$)"),
    re.compile(r"\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?(?: |$)"),
)
#: What launchers put before each line to tell whose it is: srun -l, torchrun, mpirun, docker compose, kubectl, Ray.
_TASK_LABELS = (
    re.compile(r" *(\d+):(?: |$)"),
    re.compile(r"\[(rank\d+)\]: ?"),
    re.compile(r"\[([a-z]+\d+)\]:"),
    re.compile(r"\[(\d+,\d+)\]<std(?:out|err)>:"),
    re.compile(r"([\w.-]+) +\|(?: |$)"),
    re.compile(r"\[(pod/[\w./-]+)\](?: |$)"),
    re.compile(r"\(([\w.]* ?pid=\d+(?:, ip=[\d.]+)?)\)(?: |$)"),
)
#: As pdsh and clush write it. Lines of ``key: value`` look the same, except that their keys do not repeat.
_HOST_LABEL = re.compile(r"([\w.-]+):(?: |$)")
_LINES_PER_HOST = 2


def decode_text(data: bytes) -> str:
    """Undo encodings, line endings, terminal escapes, code fences and the prefixes of launchers and loggers.

    The lines of tasks that printed at the same time are put back together, one task after another.
    """
    lines = decode_characters(data).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for margin in _MARGINS:
        if _starts_most(margin, lines):
            lines = [line[found.end() :] if (found := margin.match(line)) else line for line in lines]
    return "\n".join("" if _FENCE.fullmatch(line) else line for line in _without_labels(lines))


def decode_characters(data: bytes) -> str:
    """The quick part of ``decode_text``, and enough to look for a word."""
    return without_escapes(data.decode(encoding_of(data), "replace")).replace("\xa0", " ")


def encoding_of(head: bytes) -> str:
    """A log that was emptied while its job held it open begins with zeros, which would pass for UTF-32."""
    return json.detect_encoding(head) if any(head[:4]) else "utf-8"


def without_escapes(text: str) -> str:
    return _INVISIBLE.sub("", _TERMINAL_ESCAPE.sub("", text))


def _starts_most(prefix: re.Pattern[str], lines: list[str]) -> bool:
    filled = [line for line in lines if line.strip() and not _FENCE.fullmatch(line)]
    return 2 * sum(1 for line in filled if prefix.match(line)) > len(filled)


def _without_labels(lines: list[str]) -> list[str]:
    for label in (*_TASK_LABELS, _HOST_LABEL):
        if not _starts_most(label, lines):
            continue
        by_task: dict[str | None, list[str]] = {}
        for line in lines:
            found = label.match(line)
            by_task.setdefault(found[1] if found else None, []).append(line[found.end() :] if found else line)
        labelled = [len(own) for task, own in by_task.items() if task is not None]
        if label is not _HOST_LABEL or sum(labelled) >= _LINES_PER_HOST * len(labelled):
            return [line for own in by_task.values() for line in own]
    return lines
