"""Tell traces from the other files of a logdir by their first bytes, without loading the reader."""

import io
import re

from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.readers.traces.source import Damage, text_blocks

HEAD_BYTES = 4096

_TRACE_SUFFIX = re.compile(r"\.pt\.trace\.json(\.gz)?$", re.I)
_TRACE_NAME = re.compile(r"(trace[^/\\]*|(^|[/\\])(rank|worker)[-_.\d]*)\.json(\.gz)?$", re.I)
#: Kineto's own top-level keys. Any of them may come first, and the events may start far into the file.
_TRACE_KEY = re.compile(
    rb'"(traceEvents|deviceProperties|distributedInfo|baseTimeNanoseconds|traceName|ddp_buckets(_simulated)?)"\s*:'
)
#: These may fill the whole head: sorted keys put Kineto's logs first.
_LONG_FIRST_KEY = re.compile(rb'\{\s*"(INFO|WARNING|ERROR)"\s*:\s*\[')
#: A trace cut shorter than this may not have reached any of its keys.
_TELLING_BYTES = 256
_EVENT_ARRAY = re.compile(rb'\[\s*\{.*"ph"\s*:', re.S)


def has_trace_suffix(name: str) -> bool:
    """Say whether a file is named as torch names its traces, so that any failure to read it is worth a message."""
    return _TRACE_SUFFIX.search(name) is not None


def has_trace_name(name: str) -> bool:
    """Say whether a file is named as people name traces, so that its being empty or cut is worth a message."""
    return _TRACE_NAME.search(name) is not None


def may_be_trace(name: str, head: bytes) -> bool:
    """Say whether a file that starts with ``head`` is worth giving to ``read_trace``."""
    if has_trace_suffix(name):
        return True
    text = b""
    for block in text_blocks(io.BytesIO(head), Limits(), Damage(), HEAD_BYTES):
        text += block
        if len(text) >= 8 * HEAD_BYTES:
            break
    text = text.strip()
    if has_trace_name(name) and len(text) < _TELLING_BYTES and not text.endswith((b"}", b"]")):
        return True
    if text.startswith(b"["):
        return _EVENT_ARRAY.match(text) is not None
    return text.startswith(b"{") and bool(_TRACE_KEY.search(text) or _LONG_FIRST_KEY.match(text))
