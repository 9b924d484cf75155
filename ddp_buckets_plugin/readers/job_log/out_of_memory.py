"""Out-of-memory messages, in the wordings of torch 1.0 to 2.13. Only their numbers are kept."""

import re
from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from ddp_buckets_plugin.model.crash import ListedProcess, OomMessage, Speaker
from ddp_buckets_plugin.readers.job_log.lines import line_start, lines_from, rank_in

#: A message that lists a hundred processes is shorter than this.
_MESSAGE_BYTES = 8192
_MOST_LINES = 60
_UNITS = {"bytes": 1, "b": 1, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40}
#: Beyond any card, and small enough that sums fit 64 bits.
_MOST_BYTES = 1 << 60
_SIZE = r"\d{1,15}(?:[.,]\d{1,2})? ?(?:bytes|[KMGT]iB|B)"
_OPENING = re.compile(rf"out of memory\. Tried to allocate (?:(?P<requested>{_SIZE})|(?P<huge>more than 1EB))")
_UP_TO_2_0 = re.compile(
    rf" \(GPU (?P<gpu>\d{{1,4}}); (?P<total>{_SIZE}) total capacity; (?P<allocated>{_SIZE}) already allocated; "
    rf"(?P<free>{_SIZE}) free; (?:(?P<allowed>{_SIZE}) allowed; )?"
    rf"(?:(?P<cached>{_SIZE}) cached|(?P<reserved>{_SIZE}) res)"
)
#: Torch 2.3 prints the GPU's number as a raw byte.
_FROM_2_1 = re.compile(
    rf"\. GPU (?:(?P<gpu>\d{{1,4}})|(?P<byte>[\x01-\x1f])|\S)? ?has a total capaci?ty of (?P<total>{_SIZE})"
    rf"(?: of which (?P<free>{_SIZE}) is free\.)?"
)
_PROCESS = re.compile(
    rf" (?:Process (?P<pid>\d{{1,10}})|Including non- ?PyTorch memory, this process) "
    rf"has (?P<size>{_SIZE}) memory in use\."
)
_ALLOCATOR = re.compile(
    rf"(?: (?P<allowed>{_SIZE}) allowed;)? Of the allocated memory (?P<allocated>{_SIZE}) is allocated by PyTorch, "
    rf"(?:with (?P<pooled>{_SIZE}) allocated in private pools \([^)]*\), )?and (?P<unused>{_SIZE}) is reserved"
)
_ASYNC = re.compile(
    r"Allocation on device (?P<gpu>\d{1,4}) would exceed allowed memory\. \(out of memory\)"
    rf"(?: Currently allocated ?: (?P<allocated>{_SIZE}) Requested ?: (?P<requested>{_SIZE}) Device limit ?: "
    rf"(?P<total>{_SIZE}) Free \(according to \w+\) ?: (?P<free>{_SIZE}))?"
)
_GOES_ON = re.compile(r"memory\. Tried|would exceed")
_ENDING = re.compile(r"but unallocated|by PyTorch\)|cached\)")
_SPACES = re.compile(r"(?:[ \t\xa0]|\\n){2,}|[\t\xa0]|\\n")
_BARE = re.compile(r"Error: (?:(?:CUDA|HIP|XPU|MPS backend) out of memory|Allocation on device\b)")
_DRIVER = re.compile(
    r"(?:CUDA|HIP) (?:driver )?error: out of memory|cuda runtime error \(2\) ?: out of memory"
    r"|(?:Cuda|CUDA|HIP) failure (?:\d+ )?'out of memory'|error: CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED"
)
_HOST = re.compile(
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory: you tried to allocate (?P<requested>\d{1,15} bytes)?"
    r"|Detected [1-9]\d* oom[-_]kill event"
)
#: cuDNN's search for a plan, and trainers that skip a batch or look for its size, print the error and go on.
_CAUGHT = re.compile(r"\bwarn|Warning|\[W\d* |Plan failed|retry|skipping|recover", re.IGNORECASE)
_NOT_CAUGHT = re.compile(r"NCCL WARN")
#: Every message has one of these. The second is for a line that was wrapped within the first.
PHRASES = (
    b"out of memory",
    b"memory. Tried",
    b"Allocation on device",
    b"_ALLOC_FAILED",
    b"DefaultCPUAllocator",
    b"oom-kill event",
    b"oom_kill event",
)


def read_message(text: bytes, at: int, file: str) -> OomMessage | None:
    """Read the message that has a phrase at ``at``, or return None if that is only talk of one."""
    start = line_start(text, at)
    if text.startswith(b"memory. Tried", at):
        if text.endswith(b"out of ", 0, at):
            return None
        start = line_start(text, max(start - 2, 0))
    lines = lines_from(text, start, at - start + _MESSAGE_BYTES)
    speaker, first = next(lines)
    own = (line for whose, line in islice(lines, _MOST_LINES) if whose in (speaker, Speaker()))
    message = _flowing([first, *islice(own, 1)])
    # Following a wrapped message is slow, and a job that catches the error can print it in every step.
    if _GOES_ON.search(message) and not _ENDING.search(first):
        message = _flowing([message, *own])
    # Ranks that fail together can write into one line.
    earlier = text.count(b"out of memory. Tried", start, at)
    reach = len(first) + len(" out of memory")
    opening = next(islice(_OPENING.finditer(message), earlier, None), None)
    if opening and opening.start() <= reach:
        found, lead = _allocator_message(opening, message, file), message[: opening.start()]
    elif other := next(_other_messages(message, reach, file), None):
        found, lead = other
    else:
        return None
    if (rank := rank_in(lead)) is not None:
        speaker = replace(speaker, rank=rank)
    return replace(found, speaker=speaker, caught=bool(_CAUGHT.search(lead) and not _NOT_CAUGHT.search(lead)))


def _flowing(lines: list[str]) -> str:
    return _SPACES.sub(" ", " ".join(lines))


def _other_messages(message: str, reach: int, file: str) -> Iterator[tuple[OomMessage, str]]:
    """Yield each with the text that leads up to it."""
    for pattern, kind in ((_ASYNC, "allocator"), (_BARE, "allocator"), (_DRIVER, "driver"), (_HOST, "host")):
        if (found := pattern.search(message)) and found.start() < reach - len(" out of memory"):
            yield replace(_with_figures(OomMessage(file=file), found), kind=kind), message[: found.start()]


def _allocator_message(opening: re.Match[str], message: str, file: str) -> OomMessage:
    found = OomMessage(file=file, requested_bytes=_MOST_BYTES if opening["huge"] else _size(opening["requested"]))
    if old := _UP_TO_2_0.match(message, opening.end()):
        found = _with_figures(found, old)
        cached = (found.allocated_bytes or 0) + _size(old["cached"]) if old["cached"] else None
        return replace(found, reserved_bytes=cached or found.reserved_bytes)
    if not (card := _FROM_2_1.match(message, opening.end())):
        return found
    found, at, processes = _with_figures(found, card), card.end(), []
    while process := _PROCESS.match(message, at):
        processes.append(ListedProcess(int(process["pid"]) if process["pid"] else None, _size(process["size"])))
        at = process.end()
    found = replace(found, gpu=ord(card["byte"]) if card["byte"] else found.gpu, processes=tuple(processes))
    if not (own := _ALLOCATOR.match(message, at)):
        return found
    # The free blocks of private pools are counted as allocated there.
    found, stated_bytes = _with_figures(found, own), _size(own["allocated"])
    return replace(
        found,
        allocated_bytes=max(stated_bytes - found.pooled_bytes, 0),
        reserved_bytes=stated_bytes + _size(own["unused"]),
    )


def _with_figures(message: OomMessage, found: re.Match[str]) -> OomMessage:
    groups = {name: text for name, text in found.groupdict().items() if text}
    sizes = {f"{name}_bytes": _size(text) for name, text in groups.items() if hasattr(message, f"{name}_bytes")}
    return replace(message, gpu=int(groups["gpu"]) if "gpu" in groups else message.gpu, **sizes)


def _size(text: str) -> int:
    number = text.rstrip("bytesKMGTiB ")
    return min(round(float(number.replace(",", ".")) * _UNITS[text[len(number) :].strip().lower()]), _MOST_BYTES)
