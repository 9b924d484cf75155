"""What ``gpustat`` prints, as text or as JSON. Its MB are MiB."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.side_files import Capture, CapturedGpu, CapturedProcess, Sample
from ddp_buckets_plugin.model.units import MIB

_HEADER = re.compile(r"(?P<host>[\w.-]{1,64}) +(?:[A-Z][a-z]{2} [A-Z][a-z]{2} +\d|\d{4}-\d\d-\d\d )")
_GPU = re.compile(
    r"\[(?P<index>\d{1,4})\] (?:(?P<name>[^|]*)\|)?[^|]*\| *(?P<used>\d{1,9}|\?+) */ *(?P<total>\d{1,9}|\?+) MB"
    r"(?P<listed> *\|(?P<processes>.*))?"
)
#: The user and the command, then the pid, are each there only under a flag.
_PROCESS = re.compile(r" *(?P<owner>[^()]{0,200}?)(?:/(?P<pid>\d{1,10}))?\((?P<size>\d{1,9}|\?)M\)")
_NO_PIDS = "{file} has no process ids, so its processes cannot be told apart. Save it with `gpustat -cp`."
_Count = Annotated[int, Meta(ge=0, le=1 << 32)]


class _JsonProcess(Struct):
    pid: _Count
    command: str | None = None
    gpu_memory_usage: _Count | None = None


class _JsonGpu(Struct):
    index: _Count
    used: _Count | None = field(name="memory.used")
    total: _Count | None = field(name="memory.total")
    name: str | None = None
    uuid: str | None = None
    processes: list[_JsonProcess] | None = None


class _Json(Struct):
    gpus: list[_JsonGpu]
    hostname: str | None = None


def read_gpustat(text: str, file: str) -> Capture | None:
    """Return None if the text is not gpustat's. Raises InputError if a line of it is cut."""
    if text.lstrip().startswith("{"):
        return _from_json(text, file)
    samples: list[dict[int, CapturedGpu]] = []
    host, above, lacks_pids = None, "", False
    for line in filter(None, map(str.strip, text.split("\n"))):
        if found := _GPU.match(line):
            index, rows = int(found["index"]), _rows(found["processes"] or "", file)
            if not samples or index in samples[-1]:
                samples.append({})
                host = host or (header[1] if (header := _HEADER.match(above)) else None)
            has_pids = all(row["pid"] for row in rows)
            lacks_pids |= not has_pids
            listed = found["listed"] and has_pids and "Not Supported" not in found["processes"]
            samples[-1][index] = CapturedGpu(
                index=index,
                name=(found["name"] or "").strip().lstrip("…") or None,
                used_bytes=_size(found["used"]),
                total_bytes=_size(found["total"]),
                processes=tuple(map(_process, rows)) if listed else None,
            )
        above = line
    if not samples:
        return None
    whole: list[Sample] = [tuple(gpus.values()) for gpus in samples]
    return Capture(file=file, host=host, samples=tuple(whole), note=_NO_PIDS.format(file=file) if lacks_pids else None)


def _rows(text: str, file: str) -> list[re.Match[str]]:
    rows: list[re.Match[str]] = []
    while row := _PROCESS.match(text, rows[-1].end() if rows else 0):
        rows.append(row)
    if text[rows[-1].end() if rows else 0 :].strip() not in ("", "(Not Supported)"):
        raise InputError(f"{file}: a list of processes is cut short or wrapped. Save the whole output.")
    return rows


def _process(row: re.Match[str]) -> CapturedProcess:
    return CapturedProcess(
        pid=int(row["pid"]), name=row["owner"].rpartition(":")[2] or None, size_bytes=_size(row["size"])
    )


def _size(mib: str | int | None) -> int | None:
    return int(mib) * MIB if mib is not None and str(mib).isdigit() else None


def _from_json(text: str, file: str) -> Capture | None:
    try:
        listing = msgspec.json.decode(text, type=_Json, strict=False)
    except (msgspec.MsgspecError, RecursionError):
        return None
    gpus = tuple(
        CapturedGpu(
            index=gpu.index,
            uuid=gpu.uuid,
            name=gpu.name,
            used_bytes=_size(gpu.used),
            total_bytes=_size(gpu.total),
            processes=None
            if gpu.processes is None
            else tuple(
                CapturedProcess(pid=p.pid, name=p.command, size_bytes=_size(p.gpu_memory_usage)) for p in gpu.processes
            ),
        )
        for gpu in listing.gpus
    )
    return Capture(file=file, host=listing.hostname or None, samples=(gpus,)) if gpus else None
