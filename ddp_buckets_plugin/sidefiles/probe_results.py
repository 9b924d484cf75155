"""The file in which the probe leaves its timings."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.link import LinkSample, LinkTest
from ddp_buckets_plugin.sidefiles.sniff import FORMAT_KEY

_VERSION = 1

_Microseconds = Annotated[float, Meta(ge=1e-3, le=1e12)]


class ProbeTiming(Struct, frozen=True, kw_only=True):
    operation: str
    contents: str
    size_bytes: Annotated[int, Meta(gt=0, le=1 << 50)]
    #: The median of the timed calls, and their extremes.
    time_us: _Microseconds
    fastest_us: _Microseconds
    slowest_us: _Microseconds
    #: The first call of this size, which is not among the timed ones.
    first_us: _Microseconds


class ProbeResults(Struct, frozen=True, kw_only=True):
    version: int = msgspec.field(default=_VERSION, name=FORMAT_KEY)
    backend: str
    world_size: Annotated[int, Meta(ge=2, le=1 << 30)]
    timings: tuple[ProbeTiming, ...]


def encode_probe_results(results: ProbeResults) -> bytes:
    return msgspec.json.format(msgspec.json.encode(results), indent=1) + b"\n"


def read_probe_results(text: str, file: str) -> tuple[LinkTest, ...]:
    """Return a test for each operation, with the buffers that are most like gradients."""
    try:
        results = msgspec.json.decode(text, type=ProbeResults)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InputError(f"{file} is not a usable result of the probe: {error}.") from error
    if results.version != _VERSION:
        raise InputError(f"{file} was written by a later version of the probe. Upgrade DDP Buckets to read it.")
    tests = []
    for operation in dict.fromkeys(timing.operation for timing in results.timings):
        timings = [timing for timing in results.timings if timing.operation == operation]
        contents = "random" if any(timing.contents == "random" for timing in timings) else timings[0].contents
        times_us = {timing.size_bytes: timing.time_us for timing in timings if timing.contents == contents}
        samples = tuple(LinkSample(size, time_us) for size, time_us in sorted(times_us.items()))
        tests.append(
            LinkTest(
                file=file,
                tool="probe",
                operation=operation,
                world_size=results.world_size,
                samples=samples,
                contents=contents,
            )
        )
    return tuple(tests)
