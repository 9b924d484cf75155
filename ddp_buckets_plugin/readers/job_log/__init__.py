"""Read a job's log as a stream. Logs hold secrets, so only numbers and names of known forms are taken from them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from ddp_buckets_plugin.errors import InputError, OverLimitError
from ddp_buckets_plugin.model.crash import JobLog, OomMessage, SkippedOutput
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.model.side_files import Capture
from ddp_buckets_plugin.readers.captures import read_capture
from ddp_buckets_plugin.readers.job_log import nccl, out_of_memory, tables
from ddp_buckets_plugin.readers.job_log.lines import LOOK_BACK_BYTES
from ddp_buckets_plugin.readers.job_log.sieve import Sieve
from ddp_buckets_plugin.readers.link_tests import TEST_PHRASES, PickedTests, read_nccl_tests
from ddp_buckets_plugin.readers.sniff import OTHER_TOOL_SIGNS, is_link_test_name

#: It stays in the processor's cache while it is sifted.
BLOCK_BYTES = 1 << 19
#: One for each rank of a large job, and a bound on the memory that a log can take.
_MOST_MESSAGES = 1 << 14
#: A job that catches the error can print it in every step. The last ones of each block stand for the others.
_MOST_MESSAGES_PER_BLOCK = 2048
#: Each real table has two phrases and takes over 1 KiB.
_MOST_TABLES_PER_BLOCK = 1024
_SIEVE = Sieve((*out_of_memory.PHRASES, *nccl.PHRASES, *tables.PHRASES, *TEST_PHRASES))


def read_job_log(blocks: Iterable[bytes], file: str, limits: Limits, rank: int | None = None) -> list[object]:
    """``blocks`` are the log in UTF-8, and ``rank`` is whose it is by its name.

    Raises InputError for a failed link test that is named as one.
    """
    messages: dict[object, OomMessage] = {}
    nccl_lines, printed, tests = nccl.NcclLines(), tables.Tables(), PickedTests()
    items: list[object] = []
    for number, (text, start, end) in enumerate(_windows(blocks)):
        phrases = _SIEVE.sift(text, start, end)
        for at in _places(text, start, end, phrases, out_of_memory.PHRASES)[-_MOST_MESSAGES_PER_BLOCK:]:
            if message := out_of_memory.read_message(text, at, file):
                _keep(messages, message, rank)
        for at in _places(text, start, end, phrases, nccl.PHRASES):
            nccl_lines.add(text, at)
        for at in _places(text, start, end, phrases, tables.PHRASES)[-_MOST_TABLES_PER_BLOCK:]:
            printed.add(text, at)
        if tests.is_open or not phrases.isdisjoint(TEST_PHRASES):
            tests.add(text[start:end])
            if len(tests.lines) > limits.side_file_bytes:
                raise OverLimitError("its nccl-tests tables alone are past the limit (`--max-side-file-mib`)")
        if number == 0 and end == len(text):
            items += _saved_listing(text, file)
    items += [*messages.values(), *printed.results(file), *filter(None, [nccl_lines.result(file)])]
    return [JobLog(file), *items, *_link_tests(tests, file, alone=not messages)]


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


def _keep(messages: dict[object, OomMessage], message: OomMessage, rank: int | None) -> None:
    """Keep each process's last message of a kind. A bare repeat, as in torchrun's summary, replaces no full one."""
    if message.speaker.rank is None:
        message = replace(message, speaker=replace(message.speaker, rank=rank))
    key = (message.speaker, message.gpu, message.kind, message.caught, message.total_bytes is None)
    if key in messages or len(messages) < _MOST_MESSAGES:
        messages[key] = message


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
