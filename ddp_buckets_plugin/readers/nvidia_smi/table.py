"""The table that plain ``nvidia-smi`` prints. Its column widths differ by driver, so rows are read by their words."""

import re

from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.side_files import CapturedGpu, CapturedProcess, Sample
from ddp_buckets_plugin.readers.nvidia_smi.fields import (
    WHOLE_NUMBER,
    parse_bus_id,
    parse_size,
    parse_text,
    whole_samples,
)

_BANNER = re.compile(r"\|\s*NVIDIA-SMI\s", re.IGNORECASE)
_PROCESS_TITLE = re.compile(r"\|\s*(?:Compute )?processes:", re.IGNORECASE)
_BORDER = re.compile(r"\+[-+–—]{3,}")
_MEMORY_USAGE = re.compile(r"([0-9]{1,9} ?Mi?B) */ *([0-9]{1,9} ?Mi?B)")
#: The word after a GPU's name: persistence mode on Linux, the driver model on Windows.
_MODES = {"On", "Off", "N/A", "WDDM", "TCC", "MCDM"}
#: GPU, the two MIG ids from driver 450 on, pid, type, name and size, with single spaces between them.
_PROCESS_ROW = re.compile(
    r"(?P<gpu>[0-9]{1,4}) (?:(?:N/A|-|\d+) (?:N/A|-|\d+) )?(?P<pid>[0-9]{1,10}) (?:(?P<type>[CGMO](?:\+[CGMO])*) )?"
    r"(?:(?P<name>.*) )?(?P<size>\d+ ?Mi?B|N/A|Not Supported)"
)


def read_tables(text: str) -> list[Sample]:
    return whole_samples([_read_table(lines) for lines in _split_tables(text)], "table")


def _split_tables(text: str) -> list[list[str]]:
    """A table starts at its banner, or at its list of processes where only that was saved."""
    tables: list[list[str]] = []
    awaits_processes = False
    for line in map(str.strip, text.split("\n")):
        is_banner, is_title = bool(_BANNER.match(line)), bool(_PROCESS_TITLE.match(line))
        if is_banner or (is_title and not awaits_processes):
            tables.append([])
        if is_banner or is_title:
            awaits_processes = is_banner
        if tables and line.startswith(("|", "+")):
            tables[-1].append(line)
    return tables


def _read_table(lines: list[str]) -> Sample | None:
    title = next((at for at, line in enumerate(lines) if _PROCESS_TITLE.match(line)), len(lines))
    end = next((at for at in range(title, len(lines)) if _BORDER.match(lines[at])), None)
    if end is None:
        return None
    gpus = _read_gpus(lines[:title])
    rows = [" ".join(line.strip("|").split()) for line in lines[title:end]]
    listed = _read_processes(rows)
    # In a container the list can be empty without saying that there are no processes: they are hidden.
    shown = bool(listed) or any("no running" in row.lower() for row in rows)
    for index in sorted(gpus.keys() | listed.keys()):
        processes = listed.get(index, []) if shown else None
        gpu = gpus.get(index, CapturedGpu(index=index))
        gpus[index] = replace(gpu, processes=None if processes is None else tuple(processes))
    return tuple(gpus[index] for index in sorted(gpus))


def _read_gpus(lines: list[str]) -> dict[int, CapturedGpu]:
    gpus: dict[int, CapturedGpu] = {}
    for line, next_line in zip(lines, [*lines[1:], ""], strict=False):
        first_cell, _, rest = line.strip("|").partition("|")
        words = first_cell.split()
        # The rows of MIG devices also start with a GPU's number, but have no bus id.
        bus_id = parse_bus_id(rest)
        if bus_id and words and WHOLE_NUMBER.fullmatch(words[0]):
            usage = _MEMORY_USAGE.search(next_line)
            gpus[int(words[0])] = CapturedGpu(
                index=int(words[0]),
                bus_id=bus_id,
                name=parse_text(" ".join(words[1:-1] if words[-1] in _MODES else words[1:])),
                used_bytes=parse_size(usage[1]) if usage else None,
                total_bytes=parse_size(usage[2]) if usage else None,
            )
    return gpus


def _read_processes(rows: list[str]) -> dict[int, list[CapturedProcess] | None]:
    """Return the processes by GPU; None for a GPU whose driver does not list them."""
    listed: dict[int, list[CapturedProcess] | None] = {}
    for row in rows:
        first_word, _, rest = row.partition(" ")
        if not WHOLE_NUMBER.fullmatch(first_word):
            continue
        if rest == "Not Supported":
            listed[int(first_word)] = None
            continue
        found = _PROCESS_ROW.fullmatch(row)
        if not found:
            raise InputError(f'the process row "{row[:120]}" cannot be read. Was the line wrapped or cut?')
        process = CapturedProcess(
            pid=int(found["pid"]),
            name=parse_text(found["name"]),
            size_bytes=parse_size(found["size"]),
            graphics_only=found["type"] == "G",
        )
        processes = listed[int(first_word)] = listed.get(int(first_word)) or []
        processes.append(process)
    return listed
