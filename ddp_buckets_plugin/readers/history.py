"""Decodes a rank's history, or the words that were added to it since it was last read."""

from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.history import HistoryWords, Series, Steps
from ddp_buckets_plugin.model.history_format import MAGIC, SIGNATURE, VERSION, WORD_BYTES, Value

#: No job takes more steps, and a damaged number must not size an array.
_MOST_STEPS = 1 << 40


class Position(Struct, frozen=True):
    """Where reading goes on."""

    offset: int = len(MAGIC)
    next_step: int = 0
    #: The start of a line that has not been written to its end.
    text: bytes = b""


def check_version(head: bytes, file: str) -> None:
    if len(head) < len(MAGIC) or not head.startswith(SIGNATURE):
        raise InputError(f"{file} does not begin like a history.")
    if head[len(SIGNATURE)] != VERSION:
        raise InputError(f"{file} is a history of version {head[len(SIGNATURE)]}. Upgrade DDP Buckets to read it.")


def read_words(data: bytes, file: str, position: Position) -> tuple[HistoryWords, Position]:
    """``data`` begins at the position. A last word that is not whole is left for the next time."""
    words = np.frombuffer(data, "<u8", len(data) // WORD_BYTES)
    kinds = words.view(np.uint8)[::WORD_BYTES]
    is_step = kinds < Value.STEP
    others = np.flatnonzero(~is_step)
    kinds, values, steps_before = kinds[others], (words[others] >> 8).astype(np.int64), others - np.arange(len(others))

    # Each stretch of consecutive steps has its own difference between a step's number and its place in the file.
    step_words, is_start = words[is_step], kinds == Value.STEP
    starts = np.concatenate(([0], steps_before[is_start], [len(step_words)]))
    firsts = np.concatenate(([position.next_step], values[is_start]))
    ends = firsts + np.diff(starts)
    if (firsts[1:] < ends[:-1]).any() or ends[-1] > _MOST_STEPS or (step_words == 0).any():
        raise InputError(f"{file} is damaged: it has a hole, or its steps are out of order.")
    numbers = np.arange(len(step_words)) + np.repeat(firsts - starts[:-1], np.diff(starts))

    owners = np.concatenate(([position.next_step - 1], numbers))[steps_before]
    series: dict[Value, Series] = {
        kind: Series(owners[chosen], values[chosen])
        for kind in Value
        if kind not in (Value.STEP, Value.TEXT) and (chosen := (kinds == kind) & (owners >= 0)).any()
    }
    text = words[others[kinds == Value.TEXT]].view(np.uint8).reshape(-1, WORD_BYTES)[:, 1:].tobytes()
    *lines, rest = (position.text + text).split(b"\n")
    described: dict[str, Any] = {}
    try:
        for line in lines:
            described |= msgspec.json.decode(line, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{file} is damaged: its description cannot be read ({error}).") from None
    following = Position(position.offset + words.nbytes, int(ends[-1]), rest)
    return HistoryWords(described, Steps(numbers, step_words), series), following
