"""Values that all forms of ``nvidia-smi`` output spell alike."""

import re

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.side_files import Sample
from ddp_buckets_plugin.model.units import GIB, MIB

BUS_ID = re.compile(r"([0-9a-f]{4,8}):([0-9a-f]{2}:[0-9a-f]{2}\.[0-9a-f])", re.IGNORECASE)
#: A process id or a GPU's number.
WHOLE_NUMBER = re.compile(r"[0-9]{1,10}")
#: Spreadsheets add thousands separators and zero decimals. The tool itself prints whole MiB only.
_SIZE = re.compile(
    r"([0-9]{1,9}|[0-9]{1,3}(?:[,.' \u202f][0-9]{3}){1,2})(?:[.,]0{1,2})?\s*(MiB|MB|GiB)?", re.IGNORECASE
)
_UNAVAILABLE = re.compile(
    r"\[.*\]|-?|N/A|ERR!|None|Not (?:available|supported|found).*|Insufficient Permissions|Unknown Error|GPU is lost",
    re.IGNORECASE,
)


def is_unavailable(text: str) -> bool:
    return bool(_UNAVAILABLE.fullmatch(text.strip()))


def is_size(text: str) -> bool:
    return bool(_SIZE.fullmatch(text.strip()))


def parse_text(text: str | None) -> str | None:
    return None if text is None or is_unavailable(text) else " ".join(text.split())


def parse_size(text: str | None) -> int | None:
    """Return the bytes of a value such as ``575 MiB``, or None where the driver gave none."""
    if text is None or is_unavailable(text):
        return None
    found = _SIZE.fullmatch(text.strip())
    if not found:
        raise InputError(f'"{text.strip()[:60]}" is not a memory size such as "575 MiB".')
    return int(re.sub(r"\D", "", found[1])) * (GIB if (found[2] or "").lower() == "gib" else MIB)


def parse_whole_number(text: str | None, meaning: str) -> int:
    digits = (text or "").strip()
    if not WHOLE_NUMBER.fullmatch(digits):
        raise InputError(f'"{digits[:60]}" is not a {meaning}.')
    return int(digits)


def parse_bus_id(text: str | None) -> str | None:
    """Return a PCI address in one spelling: old drivers write its domain with four digits, new ones with eight."""
    found = BUS_ID.search(text or "")
    return f"{found[1]:0>8}:{found[2]}".upper() if found else None


def whole_samples(samples: list[Sample | None], form: str) -> list[Sample]:
    """Drop the samples that were cut short, given as None. Stopping ``-l`` often leaves one, which costs nothing."""
    whole = [sample for sample in samples if sample is not None]
    if samples and not whole:
        raise InputError(f"the {form} is cut short, so processes may be missing from it. Save the whole output.")
    return whole
