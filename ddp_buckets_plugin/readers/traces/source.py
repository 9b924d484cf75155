"""A file's bytes as blocks of UTF-8 text, whatever its compression and encoding, and the damage met on the way."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, BinaryIO

from ddp_buckets_plugin.errors import OverLimitError
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.model.units import counted, format_bytes, name_numbers
from ddp_buckets_plugin.readers.text import encoding_of

if TYPE_CHECKING:
    import zlib
else:
    try:
        from isal import isal_zlib as zlib
    except ImportError:
        import zlib

GZIP_MAGIC = b"\x1f\x8b"
#: Real traces inflate 10 to 60 times; one event repeated without end, 200 times or more.
MAX_INFLATION = 150
_GZIP_WINDOW = 31
_MARK_BYTES = 4


@dataclass
class Damage:
    #: Events, or runs of top-level keys, that were not valid JSON but could be mended.
    repairs: int = 0
    #: Events and top-level keys that could not be.
    losses: int = 0
    #: Stretches that were overwritten or never written.
    holes: int = 0
    untimed_kernels: int = 0
    #: Events are missing all through it, as after sampling.
    thinned: bool = False
    #: The numbers of the steps whose kernels are missing.
    steps_without_kernels: tuple[int, ...] = ()
    #: The JSON stops before its closing bracket.
    truncated: bool = False
    #: The gzip stream is invalid or fails its checksum, so any byte that came out of it may be wrong.
    corrupt: bool = False

    @property
    def complete(self) -> bool:
        return not (self.truncated or self.corrupt or self.holes or self.thinned)

    def problems(self, file: str) -> list[Problem]:
        found = []
        if self.corrupt:
            message = f"{file} is damaged gzip data, so its timings are not judged. Copy it again."
            found.append(ProblemKind.CORRUPT.at(file, message))
        elif self.holes:
            message = (
                f"{file} has zeros or noise where events should be, in {counted(self.holes, 'place')}, so its timings "
                "are not judged. Copy it again."
            )
            found.append(ProblemKind.CORRUPT.at(file, message))
        elif self.truncated:
            message = (
                f"{file} stops before its end: it is still being written, or the job or a copy was interrupted. "
                "What it holds is shown, but its timings are not judged."
            )
            found.append(ProblemKind.TRUNCATED.at(file, message))
        if self.repairs:
            message = f"{file} is not valid JSON in {counted(self.repairs, 'place')}, which was mended while reading."
            found.append(ProblemKind.REPAIRED.at(file, message))
        if self.losses:
            message = f"{file} is damaged beyond repair in {counted(self.losses, 'place')}. The rest of it is shown."
            found.append(ProblemKind.LOST_EVENTS.at(file, message))
        if self.thinned:
            message = (
                f"Events are missing all through {file}, as after a tool that samples or filters a trace, so its "
                "buckets and timings are not judged. Use the file that the profiler wrote."
            )
            found.append(ProblemKind.LOST_EVENTS.at(file, message))
        if self.steps_without_kernels:
            message = (
                f"{file} lacks the GPU kernels of {name_numbers('step', self.steps_without_kernels)}, so no time is "
                "given there. Either `ProfilerActivity.CUDA` was not among the activities, or the profiler's buffer "
                "filled up: then profile fewer steps."
            )
            found.append(ProblemKind.MISSING_KERNELS.at(file, message))
        if self.untimed_kernels:
            message = (
                f"{file} has {counted(self.untimed_kernels, 'kernel')} with no timestamp, left out of all timings. "
                "Some CUPTI releases write these; profile again with another CUDA version."
            )
            found.append(ProblemKind.ZERO_TIMESTAMPS.at(file, message))
        return found


def text_blocks(stream: BinaryIO, limits: Limits, damage: Damage, block_bytes: int) -> Iterator[bytes]:
    head, blocks = _peek(iter(lambda: stream.read(block_bytes), b""))
    if head.startswith(GZIP_MAGIC):
        head, blocks = _peek(_inflated(blocks, limits, damage, block_bytes))
    if (encoding := encoding_of(head)) != "utf-8":
        blocks = (text.encode() for text in codecs.iterdecode(blocks, encoding, "replace"))
    total_bytes = 0
    for block in blocks:
        total_bytes += len(block)
        if total_bytes > limits.trace_bytes:
            limit = format_bytes(limits.trace_bytes)
            raise OverLimitError(f"it holds more than the limit of {limit} of JSON (`--max-trace-gib`)")
        yield block


def _peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Return enough of the start to hold any magic number, and the blocks again with that as the first."""
    head = b""
    while len(head) < _MARK_BYTES and (block := next(blocks, None)) is not None:
        head += block
    return head, chain([head], blocks)


def _inflated(blocks: Iterator[bytes], limits: Limits, damage: Damage, block_bytes: int) -> Iterator[bytes]:
    inflater = zlib.decompressobj(_GZIP_WINDOW)
    packed_bytes = inflated_bytes = 0
    for data in blocks:
        packed_bytes += len(data)
        while True:
            if inflater.eof:
                # Another member may follow, after padding.
                data = data.lstrip(b"\0")
                if not data or not GZIP_MAGIC.startswith(data[:2]):
                    break
                inflater = zlib.decompressobj(_GZIP_WINDOW)
            try:
                text = inflater.decompress(data, block_bytes)
            except zlib.error:
                damage.corrupt = True
                return
            inflated_bytes += len(text)
            if inflated_bytes > max(limits.event_bytes, MAX_INFLATION * packed_bytes):
                raise OverLimitError(
                    f"it inflates to more than {MAX_INFLATION} times its size and past "
                    f"{format_bytes(limits.event_bytes)} (`--max-event-mib`), which no profiler's trace does"
                )
            yield text
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if not data and not text:
                break
