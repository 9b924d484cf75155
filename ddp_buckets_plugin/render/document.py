"""What a written report says, apart from how a terminal or Markdown shows it.

Nothing here is escaped yet. Titles and cells are literal text; in a sentence, backticks mark code.
"""

import re
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from msgspec import Struct

Tone = Literal["good", "bad", "warning", "info", "quiet", "strong"]

CODE = re.compile(r"`([^`]+)`")
UNKNOWN = "?"
MOST_ITEMS = 12
LONGEST_NAME = 40

_T = TypeVar("_T")


class Cell(Struct, frozen=True):
    text: str
    tone: Tone | None = None


class Column(Struct, frozen=True):
    title: str
    #: Text may wrap; a bar is drawn in terminals only.
    kind: Literal["number", "text", "bar"] = "number"
    #: Where the terminal is narrow, the columns with the highest number here go first. Those with 0 stay.
    spare: int = 0


class Table(Struct, frozen=True):
    columns: Sequence[Column]
    rows: Sequence[Sequence[str | Cell]]


class Sentence(Struct, frozen=True):
    text: str
    tone: Tone | None = None


class Item(Struct, frozen=True):
    """An entry of a list."""

    sentence: Sentence
    tag: Cell | None = None
    details: Sequence[Sentence] = ()
    #: Lines to paste, which must not wrap.
    code: str | None = None


Block = Sentence | Item | Table


class Section(Struct, frozen=True):
    title: str | None
    blocks: Sequence[Block]
    #: Whether a pull-request comment shows it only on a click.
    folded: bool = False


class Document(Struct, frozen=True):
    title: str
    sections: Sequence[Section]


def shown(value: _T | None, write: Callable[[_T], str]) -> str:
    return UNKNOWN if value is None else write(value)


def first_of(items: Sequence[_T], most: int, noun: str) -> tuple[Sequence[_T], list[Block]]:
    """Cut a list short, and return with it the line that says so."""
    if len(items) <= most + 1:
        return items, []
    return items[:most], [Sentence(f"{len(items) - most:,} more {noun} are in the JSON.", "quiet")]


def known_columns(columns: Sequence[Column], rows: Sequence[Sequence[str | Cell]]) -> Table:
    """Make a table of the columns in which some row says something."""
    kept = [index for index in range(len(columns)) if any(row[index] not in ("", UNKNOWN) for row in rows)]
    return Table([columns[index] for index in kept], [[row[index] for index in kept] for row in rows])


def shortened(text: str, most: int) -> str:
    """Cut out the middle, since names differ at both ends."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[len(text) - (most - 1) // 2 :]}"


def as_cell(cell: str | Cell) -> Cell:
    return Cell(cell) if isinstance(cell, str) else cell
