"""Where the job's threads are, as seen from a thread of ours. No frame is kept, since it would keep tensors alive."""

import gc
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from itertools import islice
from typing import Any

from ddp_buckets_plugin.readers.ending.frames import Frame
from ddp_buckets_plugin.recorder.flight_recorder import latest_numbers

_MOST_FRAMES = 100
#: The files from which Python enters a collective, or makes a group.
_NEAR_COLLECTIVES = re.compile(r"distributed|_ops\.py|autograd|recorder.(?:internals|patching)")
#: Far longer than a call takes to get from Python into the flight recorder.
_SETTLING_S = 0.05


def frames_from(frame: Any) -> list[Frame]:
    frames = islice(traceback.walk_stack(frame), _MOST_FRAMES)
    return [(each.f_code.co_filename, line or 0, each.f_code.co_name) for each, line in frames]


def stack_and_exception(thread: int | None) -> tuple[list[Frame], BaseException | None]:
    """Return a thread's stack and the exception that it is handling; or the main thread's, if that one has ended."""
    frames, exceptions = _of_other_threads(sys._current_frames), _of_other_threads(sys._current_exceptions)
    chosen = (thread if thread in frames else threading.main_thread().ident) or 0
    handled = exceptions.get(chosen)
    return frames_from(frames[chosen]) if chosen in frames else [], handled[1] if type(handled) is tuple else handled


def are_clear_of_collectives() -> bool:
    """Whether every thread that may be in a collective has stood still there for a while, with no new call.

    A thread of ours gets Python's lock just as another lets go of it to enter a call, so that moment is a likely one.
    """
    before, numbers = _positions(), latest_numbers()
    time.sleep(_SETTLING_S)
    now = _positions()
    return not now or (now <= before and latest_numbers() == numbers)


def _positions() -> set[tuple[int, ...]]:
    frames = _of_other_threads(sys._current_frames).items()
    near = ((thread, frame) for thread, frame in frames if _NEAR_COLLECTIVES.search(frame.f_code.co_filename))
    return {(thread, id(frame), id(frame.f_code), frame.f_lasti) for thread, frame in near}


def _of_other_threads(ask: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    # Up to Python 3.11.8, a collection inside these calls can deadlock.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        found = ask()
    finally:
        if was_collecting:
            gc.enable()
    found.pop(threading.get_ident(), None)
    return found
