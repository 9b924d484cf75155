"""What ``rocm-smi`` and ``amd-smi`` print, as text, JSON or CSV. Their KB, MB and GB are powers of 1,024.

People save several commands into one file, so every form adds what it knows to one picture of the host.
"""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from ddp_buckets_plugin.model.side_files import Capture, CapturedGpu, CapturedProcess

_SIZE = r"\d{1,15}(?:\.\d{1,4})? ?[KMGT]?i?B"
_AMOUNT = re.compile(r"(\d{1,15}(?:\.\d{1,4})?) ?([KMGT]?)(i?B)?")
#: A GPU's fields, by their keys in either tool.
_FIELDS = {
    **dict.fromkeys(("vram total memory (b)", "total_vram", "vram_total"), "total"),
    **dict.fromkeys(("vram total used memory (b)", "used_vram", "vram_used"), "used"),
    **dict.fromkeys(("card series", "market_name"), "name"),
}
_SIGN = re.compile(r"vram|AMD-SMI", re.IGNORECASE)
_ROCM_FIELD = re.compile(r"GPU\[(\d{1,4})\]\s*: ([^:]+):\s*(.+)")
_ROCM_PROCESS = re.compile(r"(\d{1,10})\s+(\S.{0,63}?)\s+\d{1,4}\s+(\d{1,15})\s+(?:\d+|UNKNOWN)\s+(?:\d+|UNKNOWN)")
_ROCM_GPUS_OF = re.compile(r"PID (\d{1,10}) is using [1-9]\d* DRM device")
_KEY_VALUE = re.compile(r"(\w+): ?(.*)")
_TABLE_NAME = re.compile(r"\| [0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d +([^|]*)\|")
_TABLE_GPU = re.compile(r"\| +(\d{1,4}) [^|]*\|[^|]* (\d{1,9})/(\d{1,9}) ([MG]B) \|")
#: The table has the process's id before its name, and `monitor --process` after it, with one more size.
_TABLE_PROCESS = re.compile(rf"\| +(?P<gpu>\d{{1,4}}) +(?P<pid>\d{{1,10}}) +(?P<name>\S+) +{_SIZE} +(?P<size>{_SIZE}) ")
_MONITOR_PROCESS = re.compile(
    rf"(?P<gpu>\d{{1,4}}) +(?P<name>\S+) +(?P<pid>\d{{1,10}}) +{_SIZE} +{_SIZE} +(?P<size>{_SIZE}) "
)
_MONITOR_GPU = re.compile(r"(\d{1,4}) .* (\d{1,9}(?:\.\d)?)/ *(\d{1,9}(?:\.\d)?) ([MG]B)")
_NOT_SPLIT = (
    "{file} does not say how much a process holds on each of several GPUs, so such processes are left out. "
    "A recent `amd-smi process` does."
)


class _Host:
    def __init__(self) -> None:
        self.cards: defaultdict[int, dict[str, str]] = defaultdict(dict)
        #: By pid and GPU.
        self.held: defaultdict[int, dict[int, int]] = defaultdict(dict)
        self.names: dict[int, str] = {}
        #: ``rocm-smi`` gives a process's sum in one place, and its GPUs in another.
        self.sums: dict[int, int] = {}
        self.gpus_of: dict[int, list[int]] = {}
        self.lists_processes = False
        self._gpu: int | None = None
        self._pid: int | None = None
        self._name = ""

    def add_pair(self, key: str, value: str) -> None:
        """Take the next key of a nested report, in the order in which the tool writes them."""
        key, is_number = key.strip().lower(), bool(re.fullmatch(r"[0-9]{1,10}", value))
        self.lists_processes |= key in ("process_info", "process_list")
        if key in ("gpu", "device") and (number := re.fullmatch(r"(?:card)?([0-9]{1,4})", value)):
            self._gpu, self._pid = int(number[1]), None
        elif key == "name":
            self._name = value
        elif key == "pid" and is_number:
            self._pid = int(value)
        elif self._gpu is not None and key == "vram_mem" and self._pid is not None:
            self.add_process(self._gpu, self._pid, self._name, value)
        elif self._gpu is not None and key in _FIELDS:
            # `amd-smi` leaves the unit out of a CSV.
            in_mb = is_number and "_" in key and _FIELDS[key] != "name"
            self.cards[self._gpu][_FIELDS[key]] = f"{value} MB" if in_mb else value

    def add_process(self, gpu: int, pid: int, name: str, size: str) -> None:
        self.cards.setdefault(gpu, {})
        self.names[pid], self.lists_processes = name, True
        if (size_bytes := _bytes(size)) is not None:
            self.held[pid][gpu] = size_bytes

    def add_line(self, line: str, above: str) -> None:
        if found := _ROCM_FIELD.match(line):
            self.add_pair("gpu", found[1])
            self.add_pair(found[2], found[3].strip())
        elif (found := _ROCM_GPUS_OF.match(above)) and re.fullmatch(r"(?:[0-9]{1,4}(?: +|$))+", line):
            self.gpus_of[int(found[1])] = [int(number) for number in line.split()]
        elif found := _ROCM_PROCESS.fullmatch(line):
            self.names[int(found[1])], self.sums[int(found[1])] = found[2], int(found[3])
        elif found := _TABLE_PROCESS.match(line) or _MONITOR_PROCESS.match(line):
            self.add_process(int(found["gpu"]), int(found["pid"]), found["name"], found["size"])
        elif found := _TABLE_GPU.match(line) or _MONITOR_GPU.match(line):
            name = _TABLE_NAME.match(above)
            self.cards[int(found[1])] |= {"used": f"{found[2]} {found[4]}", "total": f"{found[3]} {found[4]}"}
            self.cards[int(found[1])] |= {"name": name[1].strip()} if name else {}
        elif found := _KEY_VALUE.fullmatch(line):
            self.add_pair(found[1], found[2])
        self.lists_processes |= "No running processes" in line or "No KFD PIDs" in line


def read_amd(text: str, file: str) -> Capture | None:
    """Return None if the text gives no memory in the forms of these tools."""
    if not _SIGN.search(text):
        return None
    host = _Host()
    for key, value in (*_json_pairs(text), *_csv_pairs(text)):
        host.add_pair(key, value)
        if (pid := re.fullmatch(r"PID([0-9]{1,10})", key)) and (
            found := re.match(r"(.*), \d+, ([0-9]{1,15}), ", value)
        ):
            host.names[int(pid[1])], host.sums[int(pid[1])] = found[1], int(found[2])
    lines = [line for line in map(str.strip, text.split("\n")) if 0 < len(line) < 400]
    for line, above in zip(lines, ["", *lines], strict=False):
        host.add_line(line, above)
    unsplit = _place_processes(host)
    gpus = tuple(_gpu(host, index) for index in sorted(host.cards))
    if not any(gpu.processes or gpu.used_bytes is not None for gpu in gpus):
        return None
    return Capture(file=file, host=None, samples=(gpus,), note=_NOT_SPLIT.format(file=file) if unsplit else None)


def _place_processes(host: _Host) -> bool:
    """Return whether any process had to be left out."""
    unsplit = False
    for pid, size_bytes in host.sums.items():
        gpus = host.gpus_of.get(pid) or (list(host.cards) if len(host.cards) == 1 else [])
        if len(gpus) == 1 and pid not in host.held:
            host.add_process(gpus[0], pid, host.names[pid], str(size_bytes))
        unsplit |= size_bytes > 0 and pid not in host.held
    # Some releases of `amd-smi` repeat a process's sum under every GPU.
    for pid, held in list(host.held.items()):
        if len(held) == len(host.cards) > 1 and len(set(held.values())) == 1 and any(held.values()):
            del host.held[pid]
            unsplit = True
    return unsplit


def _gpu(host: _Host, index: int) -> CapturedGpu:
    card = host.cards[index]
    processes = tuple(
        CapturedProcess(
            pid=pid, name=None if host.names[pid] in ("", "N/A") else host.names[pid], size_bytes=held[index]
        )
        for pid, held in host.held.items()
        if held.get(index)
    )
    return CapturedGpu(
        index=index,
        name=card.get("name"),
        used_bytes=_bytes(card.get("used", "")),
        total_bytes=_bytes(card.get("total", "")),
        processes=processes if host.lists_processes else None,
    )


def _bytes(text: str) -> int | None:
    found = _AMOUNT.fullmatch(text)
    return min(round(float(found[1]) * 1024 ** " KMGT".index(found[2] or " ")), 1 << 50) if found else None


def _json_pairs(text: str) -> list[tuple[str, str]]:
    """A warning may come before a document, and another document after it."""
    pairs, end = [], 0
    for start in re.finditer(r'^(?:\[\s*)?\{\s*"', text, re.MULTILINE):
        if start.start() >= end:
            try:
                document, end = json.JSONDecoder().raw_decode(text, start.start())
                pairs += list(_flattened("", document))
            except (ValueError, RecursionError):
                break
    return [(key, value.encode(errors="replace").decode()) for key, value in pairs]


def _flattened(key: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value.keys() == {"value", "unit"}:
        yield key, f"{value['value']} {value['unit']}"
    elif isinstance(value, dict):
        yield ("gpu", key) if key.startswith("card") else (key, "")
        for inner, member in sorted(value.items(), key=_owners_first):
            yield from _flattened(inner, member)
    elif isinstance(value, list):
        for member in value:
            yield from _flattened(key, member)
    elif value is not None:
        yield key, str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _owners_first(pair: tuple[str, object]) -> bool:
    """Keys and columns can come in any order, and a size must follow the GPU and the process that it is of."""
    return pair[0] not in ("gpu", "device", "name", "pid")


def _csv_pairs(text: str) -> Iterator[tuple[str, str]]:
    columns: list[str] = []
    separator = ","
    for line in text.split("\n"):
        header = re.match(r' *"?(?:device|gpu)"? *([,;\t])', line, re.IGNORECASE)
        separator = header[1] if header else separator
        with suppress(csv.Error):
            cells = [cell.strip() for row in csv.reader([line], delimiter=separator) for cell in row]
            if header:
                columns = [cell.lower() for cell in cells]
            elif len(cells) == len(columns):
                yield from sorted(zip(columns, cells, strict=True), key=_owners_first)
