"""Read a measurement of the link, whichever tool made it."""

from ddp_buckets_plugin.model.link import LinkTest
from ddp_buckets_plugin.sidefiles.nccl_tests import read_nccl_tests
from ddp_buckets_plugin.sidefiles.probe_results import read_probe_results
from ddp_buckets_plugin.sidefiles.sniff import is_from_probe
from ddp_buckets_plugin.sidefiles.text import decode_text


def read_link_tests(data: bytes, file: str) -> tuple[LinkTest, ...]:
    """Return nothing for a file that is no such measurement. Raise ``InputError`` for one that is, but unusable."""
    text = decode_text(data)
    return read_probe_results(text, file) if is_from_probe(text) else read_nccl_tests(text, file)
