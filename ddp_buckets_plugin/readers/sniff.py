"""Tell side files by their names and first bytes, without loading their parsers."""

import re

from ddp_buckets_plugin.model.labels import ENDING_KEY
from ddp_buckets_plugin.readers.text import decode_characters, decode_text
from ddp_buckets_plugin.readers.traces.source import GZIP_MAGIC

FORMAT_KEY = "ddp_buckets_probe"
CAPTURE_NAME = re.compile(r"(?:(?:nvidia|rocm|amd)[-_]smi|gpustat)[-_. ]*(.*)", re.IGNORECASE | re.DOTALL)
#: Parts of a file name that tell its form rather than its host.
_FORM_WORDS = {
    "txt",
    "log",
    "out",
    "csv",
    "tsv",
    "xml",
    "json",
    "md",
    "table",
    "query",
    "apps",
    "q",
    "output",
    "process",
}
#: What ``gpustat``, ``rocm-smi`` and ``amd-smi`` print.
OTHER_TOOL_SIGNS = (b" MB |", b"VRAM Total", b"VRAM USED", b"VRAM_MEM", b"_VRAM: ", b'"memory.used"')
#: A log with none of these tells of no failure, no use of NCCL and no GPU.
_RUN_SIGNS = (
    b"out of",
    b"Allocation on",
    b"_ALLOC_FAILED",
    b"CPUAllocator",
    b"kill event",
    b"NVIDIA-SMI",
    b"| Processes:",
    b"to allocate",
    b"NCCL",
    b"Traceback (most",
    b"op.preamble",
    b"exitcode",
    b"death signal",
    b"CANCELLED AT",
    b"srun: error",
    b"return code",
    b"exited on signal",
)
#: Also as rotated and compressed, and as PBS, ``screen``, ``script`` and container runtimes name them.
_LOG_NAME = re.compile(
    r"(?:\.(?:log|out|err|txt|stdout|stderr|[oe]\d+)|^(?:std(?:out|err)|out(?:put)?|err|logs?|screenlog|typescript))"
    r"(?:[-._]\d[\d_:T.-]*)?(?:\.gz)?$",
    re.IGNORECASE,
)
_ENDING_NAME = re.compile(r"ending(?:\.(?:from-)?rank\d+)?\.json", re.IGNORECASE)
_DUMP_NAME = re.compile(r"(?:nccl|comm_lib|fr)_trace_(?:rank_?)?\d+(?:\.json|\.pkl|\.pickle)?$")
_DUMP_START = re.compile(
    rb'(?:\x80[\x02-\x05]|\s*(?:\[\s*)?\{\s*").*?'
    rb"(?:pg_config|pg_status|profiling_name|collective_seq_id|entries.{1,24}frames)",
    re.DOTALL,
)
_LINK_TEST_NAME = re.compile(r"ccl[-_]?test|_perf|all[-_]?(?:reduce|gather)|reduce[-_]?scatter|sendrecv", re.IGNORECASE)
_SNAPSHOT_NAME = re.compile(
    r"(?:oom[-_.].*|rank[-_]?\d+\.|snapshot(?:[-_.]*rank[-_]?\d+)?\.|.*(?:mem|cuda|alloc).*snapshot.*)p(?:ickle|kl)",
    re.IGNORECASE,
)
_SNAPSHOT_START = re.compile(
    rb"\x80[\x02-\x05](?:.{0,24}segments.*total_size|.*(?:device_traces|allocator_settings|segment_type))", re.DOTALL
)
_PROGRAM_SUFFIXES = (".sh", ".py", ".exe", ".bat", ".ps1", ".sbatch")
_OTHER_FORMAT = re.compile(r"\.(json|gz|py|sh|sbatch|xml)$|tfevents|^nvidia[-_]smi", re.IGNORECASE)
_NOT_A_LOG = re.compile(r"\s*(\{|\[\s*\{|#!)|.{0,256}[\x01-\x06]", re.DOTALL)
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"BZh", b"\xfd7zXZ")
_SIGNS = re.compile("nThread|busbw|Collective test starting|NCCL INFO|NCCL version|ccl-tests|_perf ")


def is_capture_name(name: str) -> bool:
    file_name = name.rpartition("/")[2]
    return bool(CAPTURE_NAME.match(file_name)) and not file_name.lower().endswith(_PROGRAM_SUFFIXES)


def host_in_name(file: str) -> str | None:
    found = CAPTURE_NAME.match(file.rpartition("/")[2])
    parts = found[1].split(".") if found else []
    return ".".join(part for part in parts if part and part.lower() not in _FORM_WORDS) or None


def may_be_snapshot(name: str, head: bytes) -> bool:
    """A file that is named like one but is empty or damaged counts too, so that reading it names the fault."""
    # Jobs also pickle or `torch.save` their own results under names such as `rank0.pkl`.
    is_other_data = head.startswith((b"\x80", b"PK")) and b"segments" not in head
    is_named = _SNAPSHOT_NAME.fullmatch(name) and not is_other_data
    return not name.endswith(".part") and bool(_SNAPSHOT_START.match(head) or is_named)


def may_be_dump(name: str, head: bytes) -> bool:
    """Tell a flight recorder's dump. Without its zeros and its byte order mark, UTF-16 is ASCII."""
    narrow = head if head.startswith(b"\x80") else head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")
    is_dump = _DUMP_START.match(narrow) and b'"traceEvents"' not in narrow and b'"distributedInfo"' not in narrow
    return not name.endswith(".part") and bool(is_dump or _DUMP_NAME.search(name))


def may_be_ending_record(name: str, head: bytes) -> bool:
    return not name.endswith(".part") and (ENDING_KEY.encode() in head or bool(_ENDING_NAME.fullmatch(name)))


def may_be_job_log(name: str, head: bytes) -> bool:
    is_program = head.startswith((b"\x7fELF", *_ARCHIVES)) and not head.startswith(GZIP_MAGIC)
    return bool(head and _LOG_NAME.search(name)) and not is_program


def log_may_make_run(data: bytes) -> bool:
    """Look for signs in the bytes, without decoding them. Without its zeros, UTF-16 is ASCII."""
    narrow = data.replace(b"\0", b"").replace(b"\xc2\xa0", b" ")
    return data.startswith(GZIP_MAGIC) or any(sign in narrow for sign in (*_RUN_SIGNS, *OTHER_TOOL_SIGNS))


def is_link_test_name(name: str) -> bool:
    return bool(_LINK_TEST_NAME.search(name.rpartition("/")[2]))


def may_be_link_test(name: str, head: bytes) -> bool:
    """For the output of nccl-tests under a name that is not a log's. Its table can come after much other output."""
    if not head or head.startswith(_ARCHIVES) or _OTHER_FORMAT.search(name):
        return False
    is_likely = "ccl" in name.lower() or is_link_test_name(name) or _SIGNS.search(decode_characters(head))
    # A trace can have any name, and names NCCL in its head.
    return bool(is_likely) and not _NOT_A_LOG.match(decode_text(head))


def may_be_probe_result(_: str, head: bytes) -> bool:
    """A tool that reorders the keys may put the timings first."""
    text = decode_characters(head)
    return f'"{FORMAT_KEY}"' in text[:256] or ('"timings"' in text[:256] and '"fastest_us"' in text)
