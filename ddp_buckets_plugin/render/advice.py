"""What the documents of `plan` and `balance` share."""

from collections.abc import Iterable, Sequence

from ddp_buckets_plugin.findings.coverage import damaged_files
from ddp_buckets_plugin.render.document import Block, Cell, Item, Section, Sentence
from ddp_buckets_plugin.render.terminal import plain
from ddp_buckets_plugin.schema.report import RunReport


def caveat_blocks(run: RunReport) -> list[Block]:
    """What a reader must know about the files before taking advice that rests on them."""
    caveats = {"Simulated:": run.simulated, "Damaged:": damaged_files(run)}
    return [Item(Sentence(text), Cell(tag, "warning")) for tag, text in caveats.items() if text]


def unknown_section(reasons: Iterable[str], summary: str) -> Section:
    """Give each reason once, and none that the summary has given already."""
    return Section("Not known", [Item(Sentence(reason)) for reason in dict.fromkeys(reasons) if reason != summary])


def notes_section(notes: Sequence[str]) -> Section:
    return Section("Notes", [Item(Sentence(note, "quiet")) for note in notes])


def pasteable(code: str) -> str:
    """Code is printed apart from its document, whose lines wrap."""
    return "\n".join(["", "To apply it:", *(f"    {plain(line)}" for line in code.splitlines())])
