"""The stored form of a rank's history, version 1. The recorder uses it with the standard library alone.

After ``MAGIC`` a file is a sequence of 8-byte words. It only grows, so it can be read at any moment, and from any word.

A word whose first byte is below 128 is a step, in the layout of ``STEP_WORD``: its ``Trait``s, its duration, and where
each ``Part`` but the last ends, in 255ths of the duration. Steps are numbered on from the latest ``Value.STEP``.

Any other word is a ``Value`` of the step before it: its kind, then a 7-byte unsigned number. Numbers are little-endian.
A reader skips the kinds that it does not know.
"""

import enum
import json
import math
import struct
from collections.abc import Mapping, Sequence
from itertools import accumulate

SIGNATURE = b"DDPHIST"
VERSION = 1
MAGIC = SIGNATURE + bytes([VERSION])
SUFFIX = ".history"
WORD_BYTES = 8
STEP_WORD = struct.Struct("<BH5B")
#: A duration is stored as this many times the binary logarithm of its microseconds, which is exact to 0.02%.
TICKS_PER_DOUBLING = 1800
WHOLE_STEP = 255
#: A fingerprint has 32 bits, and the bits above them tell what it is of.
SUBJECT_SHIFT = 32


class Part(enum.IntEnum):
    """The parts of a step, each summed over its passes."""

    #: From the previous update to the forward pass, but for the wait for a DataLoader.
    BETWEEN = 0
    LOADER = 1
    FORWARD = 2
    BACKWARD = 3
    #: From the last gradient until the backward pass returns, which it does once the gradients are reduced.
    REDUCTION = 4
    OPTIMIZER = 5


class Trait(enum.IntFlag):
    #: The job was starting or a profiler ran, so the step is timed on the host and not in parts.
    UNMEASURED = 1
    #: A trace was being written in the background.
    WRITES_TRACE = 2
    STARTS_EPOCH = 4
    #: The model or a DataLoader ran without gradients.
    EVALUATES = 8
    #: After its profiler has stopped, which slows every launch.
    CUPTI_ATTACHED = 16


class Value(enum.IntEnum):
    #: The number of the next step.
    STEP = 128
    #: Seven bytes of a line of JSON. Each line is an object, and all add up to the rank's description.
    TEXT = 129
    #: Bytes: allocated on the GPU as the step ended, the most so far, and resident on the host.
    ALLOCATED = 130
    PEAK = 131
    HOST = 132
    #: Since the process began: the allocator's retries, and the microseconds for which it waited for a CPU core.
    RETRIES = 133
    CORE_WAIT = 134
    #: The first learning rate as a float32, below a checksum of all.
    RATES = 135
    #: Fingerprints. The first two are of before the step's update.
    WEIGHTS = 136
    OPTIMIZER_STATE = 137
    #: As the step's first forward pass begins. Older files have it as the step ends.
    BUFFER = 138
    BATCH = 139
    CLIPPED_NORM = 140
    #: Of the first indices that a shuffling sampler drew in an epoch.
    ORDER = 141
    #: Of all the model's inputs in the step.
    ELEMENTS = 142
    #: A fingerprint of what one optimizer holds outside the first DDP wrapper. Its subject stands for that optimizer.
    OTHER_WEIGHTS = 143


def step_word(traits: int, parts_us: Sequence[float]) -> bytes:
    *ends_us, total_us = accumulate(parts_us)
    total_us = max(total_us, 1.0)
    ticks = min(round(math.log2(total_us) * TICKS_PER_DOUBLING), 0xFFFF)
    return STEP_WORD.pack(traits, ticks, *[round(end_us * WHOLE_STEP / total_us) for end_us in ends_us])


def value_word(kind: Value, number: int) -> bytes:
    return (number << 8 | kind).to_bytes(WORD_BYTES, "little")


def text_words(description: Mapping[str, object]) -> bytes:
    line, size = json.dumps(description).encode() + b"\n", WORD_BYTES - 1
    return b"".join(bytes([Value.TEXT]) + line[at : at + size].ljust(size) for at in range(0, len(line), size))
