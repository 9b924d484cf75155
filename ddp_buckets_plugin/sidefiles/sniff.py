"""Tell side files by their names and first bytes, without loading their parsers."""

import re
from pathlib import PurePosixPath

from ddp_buckets_plugin.sidefiles.text import decode_text

FORMAT_KEY = "ddp_buckets_probe"
CAPTURE_NAME = re.compile(r"nvidia[-_]smi[-_. ]*(.*)", re.IGNORECASE | re.DOTALL)
_PROGRAM_SUFFIXES = (".sh", ".py", ".exe", ".bat", ".ps1", ".sbatch")
#: In a job's log the table can come after any amount of other output, so the name alone must be enough.
_LIKELY_NAME = re.compile(r"nccl|rccl|_perf|all[-_]?(reduce|gather)|sendrecv|^slurm-.*\.out$", re.IGNORECASE)
_OTHER_FORMAT = re.compile(r"\.(json|gz|py|sh|sbatch|xml)$|tfevents|^nvidia[-_]smi", re.IGNORECASE)
_NOT_A_LOG = re.compile(r"\s*(\{|\[\s*\{|#!)|.{0,256}[\x01-\x06]", re.DOTALL)
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ")
_SIGNS = ("nThread", "busbw", "Collective test starting", "NCCL INFO", "NCCL version", "ccl-tests", "_perf ")


def is_capture_name(name: str) -> bool:
    file_name = PurePosixPath(name).name
    return bool(CAPTURE_NAME.match(file_name)) and not file_name.lower().endswith(_PROGRAM_SUFFIXES)


def may_be_link_test(name: str, head: bytes) -> bool:
    text = decode_text(head)
    if is_from_probe(text):
        return True
    name = name.rpartition("/")[2]
    # A trace can have any name, and names NCCL in its head.
    if not head or _NOT_A_LOG.match(text) or head.startswith(_ARCHIVES) or _OTHER_FORMAT.search(name):
        return False
    return bool(_LIKELY_NAME.search(name)) or any(sign in text for sign in _SIGNS)


def is_from_probe(text: str) -> bool:
    """A tool that reorders the keys may put the timings first."""
    return FORMAT_KEY in text[:256] or ('"timings"' in text[:256] and '"fastest_us"' in text[:1024])
