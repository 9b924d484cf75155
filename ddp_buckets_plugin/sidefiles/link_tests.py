"""Find measurements of the link among a run's files."""

import re

from ddp_buckets_plugin.model.link import LinkTest
from ddp_buckets_plugin.sidefiles.nccl_tests import read_nccl_tests
from ddp_buckets_plugin.sidefiles.probe_results import FORMAT_KEY, read_probe_results
from ddp_buckets_plugin.sidefiles.text import decode_text

#: In a job's log the table can come after any amount of other output, so the name alone must be enough.
_LIKELY_NAME = re.compile(r"nccl|rccl|_perf|all[-_]?(reduce|gather)|sendrecv|^slurm-.*\.out$", re.IGNORECASE)
_OTHER_FORMAT = re.compile(r"\.(json|gz|py|sh|sbatch|xml)$|tfevents|^nvidia[-_]smi", re.IGNORECASE)
_NOT_A_LOG = re.compile(r"\s*(\{|\[\s*\{|#!)|.{0,256}[\x01-\x06]", re.DOTALL)
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ")
_SIGNS = ("nThread", "busbw", "Collective test starting", "NCCL INFO", "NCCL version", "ccl-tests", "_perf ")


def may_be_link_test(name: str, head: bytes) -> bool:
    text = decode_text(head)
    if _is_from_probe(text):
        return True
    name = name.rpartition("/")[2]
    # A trace can have any name, and names NCCL in its head.
    if not head or _NOT_A_LOG.match(text) or head.startswith(_ARCHIVES) or _OTHER_FORMAT.search(name):
        return False
    return bool(_LIKELY_NAME.search(name)) or any(sign in text for sign in _SIGNS)


def read_link_tests(data: bytes, file: str) -> tuple[LinkTest, ...]:
    """Return nothing for a file that is no such measurement. Raise ``InputError`` for one that is, but unusable."""
    text = decode_text(data)
    return read_probe_results(text, file) if _is_from_probe(text) else read_nccl_tests(text, file)


def _is_from_probe(text: str) -> bool:
    """A tool that reorders the keys may put the timings first."""
    return FORMAT_KEY in text[:256] or ('"timings"' in text[:256] and '"fastest_us"' in text[:1024])
