"""What a file in a logdir is, going by its name and its first bytes."""

from typing import Literal

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.runs import storage
from ddp_buckets_plugin.runs.files import StoredFile
from ddp_buckets_plugin.traces.sniff import HEAD_BYTES, has_trace_name, may_be_trace

Kind = Literal["trace", "unfinished", "capture", "link_test", "other"]


def sniff_kind(file: StoredFile) -> Kind | None:
    """None if the file would not open. The commonest names decide alone, which spares a request for each file."""
    name = file.name.rpartition("/")[2]
    # macOS puts a ._ companion beside each file that it copies to a foreign disk or into an archive.
    if ".tfevents." in name or name.startswith("._"):
        return "other"
    if has_trace_name(name):
        return "trace"
    try:
        return kind_by_head(file, storage.read_start(file, HEAD_BYTES))
    except (OSError, InputError):
        return None


def kind_by_head(file: StoredFile, head: bytes) -> Kind:
    # Imported here because these modules bring their parsers, which a folder of traces does not need.
    from ddp_buckets_plugin.sidefiles.link_tests import may_be_link_test
    from ddp_buckets_plugin.sidefiles.nvidia_smi import is_capture_name

    name = file.name.rpartition("/")[2]
    if name.lower().endswith(".tmp"):
        return "unfinished" if may_be_trace(name[: -len(".tmp")], head) else "other"
    if may_be_trace(name, head):
        return "trace"
    if is_capture_name(name):
        return "capture"
    return "link_test" if may_be_link_test(name, head) else "other"
