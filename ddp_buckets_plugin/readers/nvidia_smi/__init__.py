"""Read saved ``nvidia-smi`` output: the table, ``-q``, ``-q -x`` and the CSV queries."""

import re
from contextlib import suppress
from datetime import datetime, timezone

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.side_files import Capture
from ddp_buckets_plugin.readers.nvidia_smi.csv_query import read_csv_query
from ddp_buckets_plugin.readers.nvidia_smi.full_query import read_text_query, read_xml_query
from ddp_buckets_plugin.readers.nvidia_smi.table import read_tables
from ddp_buckets_plugin.readers.sniff import host_in_name
from ddp_buckets_plugin.readers.text import decode_text

_FAILURE = re.compile(
    r"NVIDIA-SMI has failed|Failed to initialize NVML|No devices were found|Unable to determine the device handle"
    r"|not found|No such file|is not recognized|is not a valid field|Invalid combination|couldn't find|^\s*error\b",
    re.IGNORECASE,
)
_CONTROL_CHARACTER = re.compile(r"[\x01-\x06\x10-\x19]")
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_CLOCK = r"(?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)"
#: Above a table, after gpustat's host or in a report; and in a CSV or gpustat's JSON.
#: A report has other dates too, such as that of its last fault.
_TIMESTAMPS = (
    re.compile(
        r"(?:^[ \t]*(?:Timestamp[ \t]+: )?|<timestamp>|^[\w.-]{1,64} +)[A-Z][a-z]{2} "
        rf"(?P<month>{'|'.join(_MONTHS)}) +(?P<day>\d\d?) {_CLOCK} (?P<year>\d{{4}})",
        re.MULTILINE,
    ),
    re.compile(
        rf'(?:^ *|[,;] ?|\t|"query_time": ?)"?(?P<year>\d{{4}})[/-](?P<month>\d\d)[/-](?P<day>\d\d)[ T]{_CLOCK}',
        re.MULTILINE,
    ),
)
_HOW_TO_SAVE = "Run `nvidia-smi > nvidia-smi.txt` on the training host while the job runs."


def read_capture(data: bytes, file: str) -> Capture:
    """Read every sample in a file, which may hold several forms. Raises InputError if it has no usable one."""
    text = decode_text(data)
    try:
        samples = [*read_tables(text), *read_text_query(text), *read_xml_query(text), *read_csv_query(text)]
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    if not samples:
        raise InputError(f"{file}: {_why_no_samples(text)} {_HOW_TO_SAVE}")
    return Capture(file=file, host=host_in_name(file), samples=tuple(samples), span_s=time_span_s(text))


def time_span_s(text: str) -> tuple[float, float] | None:
    times_s = []
    for found in (found for pattern in _TIMESTAMPS for found in pattern.finditer(text)):
        month = _MONTHS.index(found["month"]) + 1 if found["month"] in _MONTHS else int(found["month"])
        year, day, hour, minute, second = map(int, found.group("year", "day", "hour", "minute", "second"))
        with suppress(ValueError):
            times_s.append(datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc).timestamp())
    return (min(times_s), max(times_s)) if times_s else None


def _why_no_samples(text: str) -> str:
    if not text.strip():
        return "the file is empty."
    if _CONTROL_CHARACTER.search(text):
        return "the file is not text; a screenshot or an archive cannot be read."
    for line in text.split("\n"):
        if _FAILURE.search(line):
            return f'it holds an error message and no GPUs: "{line.strip()[:200]}".'
    return "it holds no table, `-q`, `-q -x` or `--query-compute-apps` output, or was cut short before one began."
