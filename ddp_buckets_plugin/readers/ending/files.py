"""Read a flight recorder's dump, and the launcher's record of how a job ended."""

import gc
import json
import re

import msgspec

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.ending import EndingRecord, RankState
from ddp_buckets_plugin.model.labels import ENDING_KEY, ENDING_VERSION
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.readers.ending.calls import MALFORMED, describe_calls
from ddp_buckets_plugin.readers.plain_pickle import NotPlainError, load_plain

#: Torch appends the rank to a prefix, and a dump does not hold it.
_LAST_NUMBER = re.compile(r"(\d{1,7})\D*$")


def read_dump(data: bytes, file: str, named_rank: int | None, limits: Limits) -> RankState:
    """Raises InputError or OverLimitError."""
    number = _LAST_NUMBER.search(file.rpartition("/")[2])
    if named_rank is None and number is None:
        raise InputError(
            f"{file} is a flight recorder's dump, whose rank only its name can tell. End it with the rank."
        )
    if not data:
        raise InputError(f"{file} is empty: its rank ended before it had written its dump.")
    rank = int(number[1]) if named_rank is None and number else named_rank
    was_collecting = gc.isenabled()
    gc.disable()  # A dump is thousands of small containers, and collecting them would double the time.
    try:
        dump = load_plain(data, limits.nesting) if data.startswith(b"\x80") else _load_json(data)
        return msgspec.convert({"rank": rank, "source": "dump", **describe_calls(dump)}, RankState)
    except NotPlainError as error:
        raise InputError(f"{file} was refused: the pickle {error}.") from None
    except msgspec.ValidationError as error:
        raise InputError(f"{file} is not a usable flight recorder's dump: {error}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise InputError(f"{file} is a flight recorder's dump that is cut short or damaged. Copy it again.") from None
    except MALFORMED:
        raise InputError(f"{file} is not a usable flight recorder's dump: its entries are not torch's.") from None
    finally:
        if was_collecting:
            gc.enable()


def read_ending_record(data: bytes, file: str) -> EndingRecord:
    """Raises InputError."""
    try:
        record = _load_json(data)
        if not isinstance(record, dict) or record.get(ENDING_KEY) != ENDING_VERSION:
            raise InputError(f"{file} is from a later release of DDP Buckets, or is damaged. Upgrade to read it.")
        return msgspec.convert(record, EndingRecord)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{file}, the launcher's record of how the job ended, is damaged: {error}.") from None


def _load_json(data: bytes) -> object:
    """A shell on Windows may have saved it again."""
    encoding = json.detect_encoding(data)
    return msgspec.json.decode(data if encoding == "utf-8" else data.decode(encoding))
