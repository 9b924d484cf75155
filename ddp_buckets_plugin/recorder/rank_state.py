"""Describes a rank as it waits, fails or ends, in the shape of ``RankState`` in ``model/ending.py``.

Any thread may do so. Nothing here asks DDP's reducer, whose lock the training thread holds while it waits.
"""

import math
import signal
import time
import traceback
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING

from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.readers.ending.calls import describe_calls
from ddp_buckets_plugin.readers.ending.errors import describe_error, first_of_chain
from ddp_buckets_plugin.readers.ending.frames import Plain
from ddp_buckets_plugin.recorder import flight_recorder

if TYPE_CHECKING:
    from ddp_buckets_plugin.model.record import RecordedParameter, RecordedWrapper

_MOST_CHAINED = 8
_LONGEST_NAME = 200


def own_calls() -> Plain:
    """Return ``calls``, ``reached`` and ``groups``, over both backends."""
    found = [describe_calls(dump) for dump in flight_recorder.dumps()]
    return {
        "calls": sorted((call for own in found for call in own["calls"]), key=lambda call: call["time_s"] or 0),
        "reached": {name: number for own in found for name, number in own["reached"].items()},
        "groups": flight_recorder.group_members(),
    }


def describe_exception(exception: BaseException, wrapper: DistributedDataParallel | None) -> Plain | None:
    """Return None for one that is no failure: an exit with status 0, or the end of an iteration."""
    if isinstance(exception, StopIteration | GeneratorExit) or (
        isinstance(exception, SystemExit) and not exception.code
    ):
        return None
    error = first_of_chain([_describe(one) for one in islice(_chain(exception), _MOST_CHAINED)])
    if error["kind"] in ("unused", "ready_twice") and wrapper is not None and not error["parameters"]:
        names = [_name(parameter) for parameter in _reduced_parameters(wrapper)]
        error["parameters"] = [names[index] for index in error["numbers"] if index < len(names)]
    return error | {"time_s": time.time()}


def _chain(exception: BaseException | None) -> Iterator[BaseException]:
    while exception is not None:
        yield exception
        exception = exception.__cause__ or exception.__context__


def _describe(exception: BaseException) -> Plain:
    walked = traceback.walk_tb(exception.__traceback__)
    frames = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in walked]
    # Its `__str__` could be the job's own code.
    message = " ".join(argument for argument in exception.args if isinstance(argument, str))
    error = describe_error(type(exception).__name__, message, frames[::-1])
    if isinstance(exception, SystemExit):
        error["numbers"] = [exception.code & 0xFF if isinstance(exception.code, int) else 1]
        # As a shell would report the signal that the script's handler caught.
        error["kind"] = "interrupt" if error["numbers"][0] - 128 in (signal.SIGINT, signal.SIGTERM) else "exit"
    return error


def _reduced_parameters(wrapper: DistributedDataParallel) -> list["RecordedParameter"]:
    try:
        from ddp_buckets_plugin.recorder.reducer import ignored_names
        from ddp_buckets_plugin.recorder.wrapper import list_parameters
    except ImportError:  # The job's environment lacks this package's dependencies.
        return []
    listed = list_parameters(wrapper.module, ignored_names(wrapper)) if hasattr(wrapper, "module") else []
    return [parameter for _, parameter in listed if parameter.in_reducer]


def _name(parameter: "RecordedParameter") -> str:
    return "".join(
        letter if letter.isprintable() and letter != "`" else "?" for letter in parameter.name[-_LONGEST_NAME:]
    )


def describe_parameters(wrapper: DistributedDataParallel) -> list[Plain]:
    return [{"name": _name(one), "shape": one.tensor.shape} for one in _reduced_parameters(wrapper)]


def describe_buckets(wrappers: Sequence["RecordedWrapper"]) -> list[Plain]:
    buckets = ([wrapper.parameters[at] for at in bucket] for wrapper in wrappers for bucket in wrapper.buckets or ())
    return [
        {
            "elements": sum(math.prod(one.tensor.shape) for one in bucket),
            "size_bytes": sum(one.tensor.size_bytes or 0 for one in bucket),
            "parameters": [_name(one) for one in bucket],
        }
        for bucket in buckets
    ]
