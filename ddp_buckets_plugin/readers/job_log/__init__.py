"""Read a job's log as a stream. Logs hold secrets, so only numbers and names of known forms are taken from them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError, OverLimitError
from ddp_buckets_plugin.model.crash import JobLog, OomMessage, SkippedOutput
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.model.side_files import Capture
from ddp_buckets_plugin.readers.captures import read_capture
from ddp_buckets_plugin.readers.job_log import nccl, out_of_memory, tables
from ddp_buckets_plugin.readers.job_log.docker import plain_blocks
from ddp_buckets_plugin.readers.job_log.faults import FAULT_PHRASES, Faults
from ddp_buckets_plugin.readers.job_log.lines import LOOK_BACK_BYTES, Search, unwrapped
from ddp_buckets_plugin.readers.job_log.sieve import Sieve
from ddp_buckets_plugin.readers.link_tests import TEST_PHRASES, PickedTests, read_nccl_tests
from ddp_buckets_plugin.readers.sniff import OTHER_TOOL_SIGNS, is_link_test_name

#: Small enough that a block stays in the processor's cache while it is searched.
BLOCK_BYTES = 1 << 19
#: One for each rank of a large job, and a bound on the memory that a log can take.
_MOST_MESSAGES = 1 << 14
#: Once the first `nvidia-smi` tables are kept, only the last few of each block are read. A table has two phrases.
_TABLE_PHRASES_PER_BLOCK = 16
#: For an out-of-memory message whose other phrases a terminal has cut in two.
_WRAPPED_PHRASES = (b"Tried to allocate", b"OutOfMemoryError")
_SIEVE = Sieve(
    (
        *(*out_of_memory.PHRASES, *_WRAPPED_PHRASES, *nccl.PHRASES, *nccl.CHANNEL_PHRASES),
        *(*tables.PHRASES, *TEST_PHRASES, *FAULT_PHRASES),
    )
)


def read_job_log(blocks: Iterable[bytes], file: str, limits: Limits, rank: int | None = None) -> list[object]:
    """``blocks`` are the log in UTF-8, and ``rank`` is whose it is by its name.

    Raises InputError for a failed link test that is named as one.
    """
    messages, faults = _OomMessages(file, rank), Faults(rank)
    nccl_lines, printed, tests = nccl.NcclLines(), tables.Tables(), PickedTests()
    searches = [
        *(Search(phrase, messages.add) for phrase in out_of_memory.PHRASES),
        *(Search(phrase, messages.add_wrapped) for phrase in _WRAPPED_PHRASES),
        *(Search(phrase, nccl_lines.add) for phrase in nccl.PHRASES),
        *(Search(phrase, partial(faults.add, phrase)) for phrase in FAULT_PHRASES),
    ]
    items: list[object] = []
    for number, (text, start, end) in enumerate(_windows(plain_blocks(blocks))):
        phrases = _SIEVE.sift(text, start, end)
        faults.begin_block(start, end)
        for search in searches:
            if search.phrase in phrases:
                search.run(text, start, end)
        if not phrases.isdisjoint(nccl.CHANNEL_PHRASES):
            nccl_lines.add_channels(text, start, end)
        places = _places(text, start, end, phrases, tables.PHRASES)
        for at in places[-_TABLE_PHRASES_PER_BLOCK:] if printed.has_first and end < len(text) else places:
            printed.add(text, at)
        if tests.is_open or not phrases.isdisjoint(TEST_PHRASES):
            tests.add(text[start:end])
            if len(tests.lines) > limits.side_file_bytes:
                raise OverLimitError("its nccl-tests tables alone are past the limit (`--max-side-file-mib`)")
        if number == 0 and end == len(text):
            items += _saved_listing(text, file)
    ending = faults.result(file)
    # A collective that timed out leaves garbage in its output. A size taken from that fails as an absurd allocation.
    kept = [one for one in messages.kept.values() if not (faults.has_timeout and (one.requested_bytes or 0) >> 50)]
    items += [*kept, *printed.results(file), *filter(None, [nccl_lines.result(file), ending])]
    return [JobLog(file), *items, *_link_tests(tests, file, alone=not kept)]


def _windows(blocks: Iterable[bytes]) -> Iterator[tuple[bytes, int, int]]:
    """Yield text and the whole lines in it to look at, with enough around them for a message or a table."""
    text, start = b"", 0
    for block in blocks:
        if len(text) - start > tables.TABLE_BYTES + BLOCK_BYTES // 2:
            latest = len(text) - tables.TABLE_BYTES
            end = text.rfind(b"\n", start, latest) + 1 or latest
            yield text, start, end
            start = min(end, LOOK_BACK_BYTES)
            text = text[end - start :]
        # A log that was copied from a web page has no-break spaces.
        text += block.replace(b"\xc2\xa0", b" ") if b"\xc2" in block else block
    yield text, start, len(text)


def _places(text: bytes, start: int, end: int, present: set[bytes], phrases: Iterable[bytes]) -> list[int]:
    places = []
    for phrase in present.intersection(phrases):
        at = start - 1
        while (at := text.find(phrase, at + 1, end + len(phrase) - 1)) >= 0:
            places.append(at)
    return sorted(places)


class _OomMessages:
    """Each process's last message of a kind. A bare repeat, as in torchrun's summary, replaces no full one."""

    def __init__(self, file: str, rank: int | None) -> None:
        self._file, self._rank = file, rank
        self.kept: dict[object, OomMessage] = {}

    def add(self, text: bytes, at: int) -> bool:
        message = out_of_memory.read_message(text, at, self._file)
        return message is not None and self._keep(message)

    def add_wrapped(self, text: bytes, at: int) -> bool:
        line = unwrapped(text, at) or b""
        place = line.find(b"out of memory")
        whole = out_of_memory.read_message(line, place, self._file) if place >= 0 else None
        # Lines that were wrapped between words lose a space by this, and so a figure.
        return whole is not None and whole.reserved_bytes is not None and self._keep(whole)

    def _keep(self, message: OomMessage) -> bool:
        if message.speaker.rank is None:
            message = replace(message, speaker=replace(message.speaker, rank=self._rank))
        key = (message.speaker, message.gpu, message.kind, message.caught, message.total_bytes is None)
        is_new = key not in self.kept and len(self.kept) < _MOST_MESSAGES
        if is_new or key in self.kept:
            self.kept[key] = message
        return is_new


def _saved_listing(text: bytes, file: str) -> list[Capture]:
    """A short file may be what ``gpustat`` or an AMD tool printed, under a name that does not say so."""
    if any(sign in text for sign in OTHER_TOOL_SIGNS) and tables.BANNER not in text:
        with suppress(InputError):
            return [read_capture(text, file)]
    return []


def _link_tests(tests: PickedTests, file: str, alone: bool) -> list[object]:
    try:
        return list(read_nccl_tests(tests.lines.decode(), file))
    except InputError as error:
        if alone and is_link_test_name(file):
            raise
        return [SkippedOutput(file, str(error))]
