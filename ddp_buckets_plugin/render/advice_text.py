"""What the documents of `plan` and `balance` share."""

from ddp_buckets_plugin.analysis.gaps import damaged_files
from ddp_buckets_plugin.render.document import Block, Cell, Item, Sentence
from ddp_buckets_plugin.render.terminal import plain
from ddp_buckets_plugin.schema.report import RunReport


def caveat_blocks(run: RunReport) -> list[Block]:
    """What a reader must know about the files before taking advice that rests on them."""
    caveats = {"Simulated:": run.simulated, "Damaged:": damaged_files(run)}
    return [Item(Sentence(text), Cell(tag, "warning")) for tag, text in caveats.items() if text]


def pasteable(code: str) -> str:
    """Code is printed apart from its document, whose lines wrap."""
    return "\n".join(["", "To apply it:", *(f"    {plain(line)}" for line in code.splitlines())])
