"""Documents as GitHub-flavoured Markdown that fits in a pull-request comment."""

import html
import re
from collections.abc import Iterable

from ddp_buckets_plugin.render.document import CODE, Block, Document, Item, Section, Sentence, Table, as_cell, shortened
from ddp_buckets_plugin.render.safe_text import plain

#: GitHub refuses a comment of more than 65,536 characters; the rest is left for what a CI job adds.
MOST_BYTES = 60_000

_LONGEST_CELL = 120
_LONGEST_SENTENCE = 1200
_CUT_SHORT = "*Cut short to fit in a comment. The JSON and the HTML export have the rest.*\n"
#: An underscore inside a word is no emphasis, and stays bare so that the source reads well.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|#$")
#: Forges link mentions, references, addresses and emoji after parsing, so only an invisible space stops them.
_LINKABLE = re.compile(r"@|#(?=\d)|:(?=//|[\w+\\-]+:)|www(?=\.)|\bGH(?=-\d)", re.IGNORECASE)
_BLOCK_START = re.compile(r"^(\d*)([-+=#.)])(?!\d)")
#: A code span shows these as they are, but a table or a lax renderer would not.
_UNFIT_FOR_CODE = re.compile(r"[<|]")


def to_markdown(documents: Iterable[Document]) -> str:
    parts: list[str] = []
    room = MOST_BYTES - len(_CUT_SHORT)
    for document in documents:
        heading = f"### {_literal(shortened(document.title, 2 * _LONGEST_CELL))}\n\n"
        for section in (each for each in document.sections if each.blocks):
            part = f"{heading}{_section(section)}\n\n"
            room -= len(part.encode())
            if room < 0:
                return "".join(parts) + _CUT_SHORT
            parts.append(part)
            heading = ""
    return "".join(parts).rstrip() + "\n"


def _section(section: Section) -> str:
    body = ""
    for previous, block in zip([None, *section.blocks], section.blocks, strict=False):
        if previous is not None:
            body += "\n" if isinstance(previous, Item) and isinstance(block, Item) else "\n\n"
        body += _block(block)
    if section.title is None:
        return body
    if section.folded:
        return f"<details><summary>{html.escape(plain(section.title))}</summary>\n\n{body}\n\n</details>"
    return f"#### {_literal(section.title)}\n\n{body}"


def _block(block: Block) -> str:
    if isinstance(block, Sentence):
        return _sentence(block)
    if isinstance(block, Table):
        return _table(block)
    tag = f"{_literal(block.tag.text)} " if block.tag else ""
    # An indented block, unlike a fenced one, cannot be closed by what it holds.
    code = "".join(f"\n      {plain(line)}" for line in (block.code or "").splitlines())
    return "  \n  ".join([f"- {tag}{_sentence(block.sentence)}", *map(_sentence, block.details)]) + (
        code and f"\n{code}"
    )


def _table(table: Table) -> str:
    kept = [index for index, column in enumerate(table.columns) if column.kind != "bar"]
    lines = [
        [_literal(table.columns[index].title) for index in kept],
        ["--:" if table.columns[index].kind == "number" else ":--" for index in kept],
    ]
    for row in table.rows:
        cells = [as_cell(row[index]) for index in kept]
        texts = [_literal(shortened(cell.text, _LONGEST_CELL)) for cell in cells]
        lines.append([_bold(text) if cell.tone == "bad" else text for cell, text in zip(cells, texts, strict=True)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _sentence(sentence: Sentence) -> str:
    pieces = CODE.split(shortened(sentence.text, _LONGEST_SENTENCE).strip())
    # Two spans that touch would read as one with a double backtick inside, so the second stays literal.
    text = "".join(
        _code(piece) if index % 2 and (index == 1 or pieces[index - 1]) else _literal(piece)
        for index, piece in enumerate(pieces)
    ).strip()
    return _bold(text) if sentence.tone in ("strong", "bad") else _BLOCK_START.sub(r"\1\\\2", text)


def _bold(text: str) -> str:
    return f"**{text.strip()}**" if text.strip() else text


def _code(text: str) -> str:
    return _literal(text) if _UNFIT_FOR_CODE.search(text) else f"`{plain(text)}`"


def _literal(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", html.escape(plain(text), quote=False))
    return _LINKABLE.sub(r"\g<0>&#8203;", escaped)
