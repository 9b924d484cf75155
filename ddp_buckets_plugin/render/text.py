"""Documents on a terminal."""

from collections.abc import Iterable

from rich.cells import cell_len
from rich.console import Console, Group, JustifyMethod, RenderableType
from rich.rule import Rule
from rich.segment import Segment, SegmentLines
from rich.table import Table as RichTable
from rich.text import Text

from ddp_buckets_plugin.render.document import CODE, Block, Document, Item, Sentence, Table, Tone, as_cell, shortened
from ddp_buckets_plugin.render.safe_text import plain

_STYLES: dict[Tone | None, str] = {
    None: "",
    "good": "green",
    "bad": "bold red",
    "warning": "bold yellow",
    "info": "bold blue",
    "quiet": "dim",
    "strong": "bold",
}
#: Longer lines are hard to read, however wide the terminal.
_WIDEST = 120
_LONGEST_CELL = 200
_LONGEST_SENTENCE = 4000
_NARROWEST_TEXT = 12


def print_text(console: Console, documents: Iterable[Document]) -> None:
    width = min(console.width, _WIDEST)
    for position, document in enumerate(documents):
        if position:
            console.line(2)
        title = Text(plain(document.title), "bold")
        _print(console, title, width)
        _print(console, Rule(characters="-" if console.options.ascii_only else "─", style="dim"), width)
        for index, section in enumerate(each for each in document.sections if each.blocks):
            if index:
                console.line()
            if section.title:
                _print(console, Text(plain(section.title), "bold underline"), width)
            for block in section.blocks:
                _print(console, _block(block, width), width)


def _print(console: Console, renderable: RenderableType, width: int) -> None:
    """Print without the spaces that rich pads lines with, which clutter logs and wrap when pasted."""
    lines = console.render_lines(renderable, console.options.update_width(width), pad=False)
    for line in lines:
        while line and not line[-1].text.strip():
            line.pop()
        line[-1:] = [Segment(last.text.rstrip(), last.style) for last in line[-1:]]
    console.print(SegmentLines(lines, new_lines=True), crop=False)


def _block(block: Block, width: int) -> RenderableType:
    if isinstance(block, Sentence):
        return _sentence(block)
    return _item(block) if isinstance(block, Item) else _table(block, width)


def _sentence(sentence: Sentence) -> Text:
    text = Text(plain(shortened(sentence.text, _LONGEST_SENTENCE)), _STYLES[sentence.tone], overflow="fold")
    text.highlight_regex(CODE.pattern, "cyan")
    return text


def _item(item: Item) -> RichTable:
    head = _sentence(item.sentence)
    if item.tag:
        head = Text.assemble((plain(item.tag.text), _STYLES[item.tag.tone]), " ", head, overflow="fold")
    grid = RichTable.grid(padding=(0, 1))
    grid.add_column(width=1)
    grid.add_column(overflow="fold")
    grid.add_row("-", head)
    for detail in item.details:
        grid.add_row("", _sentence(detail))
    for line in (item.code or "").splitlines():
        grid.add_row("", Text(f"    {plain(line)}"))
    return grid


def _table(table: Table, width: int) -> Group:
    cells = [[as_cell(cell) for cell in row] for row in table.rows]
    rows = [[Text(plain(shortened(cell.text, _LONGEST_CELL)), _STYLES[cell.tone]) for cell in row] for row in cells]
    widths, gap = _fit(table, rows, width)

    def grid(show_header: bool) -> RichTable:
        drawn = RichTable(box=None, padding=(0, gap, 0, 0), pad_edge=False, header_style="dim", show_header=show_header)
        for index, column_width in widths.items():
            column = table.columns[index]
            justify: JustifyMethod = "right" if column.kind == "number" else "left"
            drawn.add_column(Text(column.title), justify=justify, width=column_width, overflow="fold")
        return drawn

    current = grid(show_header=True)
    parts: list[RenderableType] = [current]
    for name, *rest in rows:
        # A name too long for its column gets a line of its own, where it can still be read and searched for.
        if name.cell_len > widths.get(0, name.cell_len):
            current = grid(show_header=False)
            parts += [name, current]
            name = Text()
        current.add_row(*([name, *rest][index] for index in widths))
    return Group(*parts)


def _fit(table: Table, rows: list[list[Text]], width: int) -> tuple[dict[int, int], int]:
    """Choose the columns, their widths and the gap. Titles wrap first, then columns go, then text wraps."""

    def natural(index: int, title_lines: list[str]) -> int:
        return max([1, *map(cell_len, title_lines), *(row[index].cell_len for row in rows)])

    def excess(gap: int) -> int:
        return sum(widths.values()) + gap * (len(widths) - 1) - width

    columns = dict(enumerate(table.columns))
    widths = {index: natural(index, [column.title]) for index, column in columns.items()}
    if excess(2) > 0:
        widths = {index: natural(index, column.title.split()) for index, column in columns.items()}
    for index in sorted((index for index in columns if columns[index].spare), key=lambda index: -columns[index].spare):
        if excess(2) > 0:
            del widths[index]
    gap = 1 if excess(2) > 0 >= excess(1) else 2
    texts = [index for index in widths if columns[index].kind == "text"]
    while excess(gap) > 0 and (wide := [index for index in texts if widths[index] > _NARROWEST_TEXT]):
        widths[0 if 0 in wide else max(wide, key=widths.__getitem__)] -= 1
    return widths, 1 if excess(gap) > 0 else gap
