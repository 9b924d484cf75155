"""The written picture of who waits for whom."""

from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.render.document import Block, Cell, Column, Section, Sentence, known_columns
from ddp_buckets_plugin.schema.ending import Ending, RankGroup, ShownCall

_ROLES: dict[str, Cell] = {
    "at_fault": Cell("at fault", "bad"),
    "waits": Cell("waiting"),
    "silent": Cell("nothing known", "warning"),
    "apart": Cell("not waiting", "quiet"),
}


def waits_section(ending: Ending) -> Section:
    columns = [Column(title, "text") for title in ("Ranks", "State", "Call", "Line")]
    columns.insert(2, Column("Last call before", "text", spare=1))
    blocks: list[Block] = [known_columns(columns, list(map(_row, ending.groups)))] if ending.groups else []
    if ending.ungrouped:
        blocks.append(Sentence(f"Not shown: {counted(ending.ungrouped, 'more rank')} in other calls.", "quiet"))
    return Section("Who waits for whom", blocks)


def _row(group: RankGroup) -> list[str | Cell]:
    call = _call(group.call) if group.call else "" if group.role == "silent" else "none"
    return [group.label, _ROLES[group.role], "".join(map(_call, group.before[-1:])), call, group.line or ""]


def _call(call: ShownCall) -> str:
    return call.label + ("" if call.elements is None else f" ({counted(call.elements, 'element')})")
