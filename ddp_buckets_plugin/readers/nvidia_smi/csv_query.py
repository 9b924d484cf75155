"""The CSV of ``--query-compute-apps``, and of ``--query-gpu``, which adds each GPU's number and capacity."""

import csv
import re
from collections.abc import Iterator

from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.side_files import CapturedGpu, CapturedProcess, Sample
from ddp_buckets_plugin.readers.nvidia_smi.fields import (
    BUS_ID,
    WHOLE_NUMBER,
    is_size,
    is_unavailable,
    parse_bus_id,
    parse_size,
    parse_text,
    parse_whole_number,
    whole_samples,
)

#: The tool's names for the columns that we read, without units, and with underscores for dots.
_COLUMNS = {
    alias: column
    for column, aliases in {
        "pid": "pid",
        "size": "used_gpu_memory used_memory",
        "process_name": "process_name",
        "name": "name",
        "gpu_name": "gpu_name",
        "uuid": "gpu_uuid uuid",
        "bus_id": "gpu_bus_id pci_bus_id",
        "index": "index",
        "total": "memory_total",
        "used": "memory_used",
    }.items()
    for alias in aliases.split()
}
_HEADERS = ({"pid", "size"}, {"used", "total"}, {"index", "uuid"})
_COMMAND = re.compile(r"--query-(?:compute-apps|gpu)[= ]['\"]?([\w.,]+)")
_UUID = re.compile(r"(?:GPU|MIG)-[0-9a-f-]+", re.IGNORECASE)
_GPU_NAME = re.compile(r"(?:NVIDIA|Tesla|GeForce|Quadro|TITAN|GRID|A100|A40)\b")
_TIMESTAMP = re.compile(r"\d{4}[/-]\d\d[/-]\d\d[ T]")
_HEADERLESS_SIZE = re.compile(r"\d ?MiB$")
_ENDED_SIZE = re.compile(r"\d ?MiB|N/A")
_SERIAL_DIGITS = 10
_LONGEST_LINE = 8192
_QUERY = "`nvidia-smi --query-compute-apps=gpu_uuid,gpu_bus_id,pid,process_name,used_memory --format=csv`"

_Row = dict[str, str]


def read_csv_query(text: str) -> list[Sample]:
    """``-l`` prints the header once, so a sample ends where a row comes again."""
    samples: list[dict[tuple[str | None, ...], _Row]] = []
    try:
        for row in _rows(text):
            key = (*_gpu_key(row), row.get("pid")) if row else ()
            if not row or not samples or key in samples[-1]:
                samples.append({})
            if row:
                samples[-1][key] = row
    except _CutShortError:
        return whole_samples([*(_sample(list(rows.values())) for rows in samples[:-1]), None], "CSV")
    return [_sample(list(rows.values())) for rows in samples]


class _CutShortError(Exception):
    """The text ends within a row."""


def _rows(text: str) -> Iterator[_Row]:
    """Yield each row by column, and an empty one for a header."""
    header: list[str] | None = None
    delimiter = None
    with_units = False
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if len(line) > _LONGEST_LINE or line.lstrip().startswith(("|", "+", "<", "#")):
            continue
        if command := _COMMAND.search(line):
            # A prompt line tells the columns that ``noheader`` leaves out.
            names = [_column_name(cell) for cell in command[1].split(",")]
            header, delimiter = names if "noheader" in line and _is_header(names) else None, None
            continue
        own_delimiter = max(",;\t", key=line.count)
        if own_delimiter not in line and not with_units:
            continue
        names = [_column_name(cell) for cell in _cells(line, own_delimiter)]
        if _is_header(names):
            header, delimiter, with_units = names, own_delimiter, False
            yield {}
            continue
        cells = _cells(line, delimiter or own_delimiter)
        if number == len(lines) and with_units and _is_data(cells) and not _ENDED_SIZE.search(line):
            raise _CutShortError
        try:
            row = _row_by_header(cells, header) if header else _row_by_content(cells)
            if row:
                _gpu([row])  # so that a bad value is reported with its line
                with_units = row.get("size", "").endswith("MiB")
                yield row
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None


def _is_header(names: list[str]) -> bool:
    return any(columns <= set(names) for columns in _HEADERS)


def _is_data(cells: list[str]) -> bool:
    """Tell a row from a prompt, a title or an empty row."""
    return any(_UUID.match(cell) or BUS_ID.match(cell) or _TIMESTAMP.match(cell) or is_size(cell) for cell in cells)


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _column_name(cell: str) -> str:
    return _COLUMNS.get(re.sub(r"[ .-]", "_", cell.partition("[")[0].strip().lower()), "")


def _row_by_header(cells: list[str], header: list[str]) -> _Row | None:
    if not _is_data(cells):
        return None
    while len(cells) > len(header) and not cells[-1]:
        cells.pop()
    name_at = next((at for at, name in enumerate(header) if name in ("process_name", "name")), None)
    if len(cells) > len(header) and name_at is not None:
        # The tool does not quote, and a command line can hold commas.
        end = name_at + 1 + len(cells) - len(header)
        cells[name_at:end] = [", ".join(cells[name_at:end])]
    if len(cells) > len(header) or any(header[len(cells) :]):
        raise InputError(f"the row has {len(cells)} values and the header {len(header)}. Is it wrapped or cut short?")
    return dict(zip(header, cells, strict=False))


def _row_by_content(cells: list[str]) -> _Row | None:
    """Without a header, tell the columns by their values. Of two bare numbers the pid is taken to come first."""
    row: _Row = {}
    numbers, sizes = [], []
    for cell in filter(None, cells):
        if WHOLE_NUMBER.fullmatch(cell) and len(cell) < _SERIAL_DIGITS:
            numbers.append(cell)
        elif _HEADERLESS_SIZE.search(cell):
            sizes.append(cell)
        elif column := _column_by_content(cell):
            row.setdefault(column, cell)
    names_gpu = "uuid" in row or "bus_id" in row
    if len(cells) < 2 or not numbers or not (names_gpu or sizes):
        return None
    unavailable = any(map(is_unavailable, filter(None, cells)))
    if len(numbers + sizes) > 2 or (len(numbers + sizes) < 2 and not unavailable):
        raise InputError(f"without a header, the row's process id and memory cannot be told apart. Run {_QUERY}.")
    return (
        row | {"pid": numbers[0], "size": [*sizes, *numbers[1:], "N/A"][0]} | ({"assumed": ""} if numbers[1:] else {})
    )


def _column_by_content(cell: str) -> str | None:
    for column, pattern in (("uuid", _UUID), ("bus_id", BUS_ID), ("gpu_name", _GPU_NAME)):
        if pattern.match(cell):
            return column
    return None if cell.isdigit() or is_unavailable(cell) or _TIMESTAMP.match(cell) else "process_name"


def _gpu_key(row: _Row) -> tuple[str | None, ...]:
    key = parse_text(row.get("uuid")), parse_bus_id(row.get("bus_id")), parse_text(row.get("index"))
    if not any(key):
        raise InputError(f"the row does not say which GPU it is about. Run {_QUERY}.")
    return key


def _sample(rows: list[_Row]) -> Sample:
    by_gpu: dict[tuple[str | None, ...], list[_Row]] = {}
    for row in rows:
        by_gpu.setdefault(_gpu_key(row), []).append(row)
    return tuple(map(_gpu, by_gpu.values()))


def _gpu(rows: list[_Row]) -> CapturedGpu:
    first = rows[0]
    uuid, bus_id, index = _gpu_key(first)
    gpu = CapturedGpu(
        index=None if index is None else parse_whole_number(index, "GPU number"),
        uuid=uuid,
        bus_id=bus_id,
        # A column called "name" is the process's in one query and the GPU's in the other.
        name=parse_text(first.get("gpu_name", None if "pid" in first else first.get("name"))),
        total_bytes=parse_size(first.get("total")),
        used_bytes=parse_size(first.get("used")),
    )
    return replace(gpu, processes=tuple(map(_process, rows))) if "pid" in first else gpu


def _process(row: _Row) -> CapturedProcess:
    return CapturedProcess(
        pid=parse_whole_number(row["pid"], "process id"),
        name=parse_text(row.get("process_name", row.get("name"))),
        size_bytes=parse_size(row.get("size")),
        order_assumed="assumed" in row,
    )
