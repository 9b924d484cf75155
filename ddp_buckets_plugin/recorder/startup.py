"""Finds the line of a script that made each CUDA context, by looking after every call during start-up."""

import atexit
import inspect
import site
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from ddp_buckets_plugin.model.record import RecordedContext
from ddp_buckets_plugin.recorder.gaps import Guard, describe_error, tell
from ddp_buckets_plugin.recorder.gpus import process_contexts

_OWN_FOLDER = str(Path(__file__).parents[1])
_TAKES_ANY_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class StartupWatch:
    """Only the main thread is watched. A context that another thread makes is blamed on the main thread's line."""

    def __init__(self, is_wanted: bool) -> None:
        """Even if it is not wanted, it notes the contexts that exist already."""
        self._contexts = process_contexts()
        self._contexts.poll("start")
        self.is_running, self._is_over = False, not is_wanted
        folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), _OWN_FOLDER)
        self._library_prefixes = (*(str(Path(folder, "_"))[:-1] for folder in folders), "<")
        # A process that never trains, such as torchrun, would still be watched while Python takes torch apart.
        atexit.register(self.pause)

    def start(self) -> None:
        if not self._is_over:
            self.is_running = True
            sys.setprofile(self._after_event)

    def pause(self) -> None:
        self.is_running = False
        if sys.getprofile() == self._after_event:
            sys.setprofile(None)

    def stop(self, own_device: int | None) -> None:
        self._is_over = True
        self.pause()
        for ordinal, context in self._contexts.seen.items():
            if ordinal != own_device and context.location:
                tell(f"a context on GPU {ordinal} first appeared at {context.location}, in {context.call}")

    def _after_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event not in ("return", "c_return", "c_exception"):
            return
        with Guard(self._fail):  # The error would surface in whatever the script was calling.
            for ordinal in self._contexts.new_ordinals():
                self._contexts.seen[ordinal] = self._blame(frame, None if event == "return" else argument)

    def _fail(self, error: Exception) -> None:
        self.pause()
        tell(f"stopped watching start-up: {describe_error(error)}")

    def _blame(self, frame: FrameType, builtin: Any) -> RecordedContext:
        """Name the innermost line outside installed libraries, and the function that it called."""
        call = _builtin_name(builtin) if builtin else "an operator"
        callers: list[tuple[FrameType, str]] = []
        caller: FrameType | None = frame
        while caller is not None:
            callers.append((caller, call))
            if not _is_decorator_wrapper(caller.f_code):
                call = _function_name(caller)
            caller = caller.f_back
        own = [entry for entry in callers if not entry[0].f_code.co_filename.startswith(self._library_prefixes)]
        # A program that is itself installed has no such line, so fall back on its `__main__`.
        main = [entry for entry in callers if entry[0].f_globals.get("__name__") == "__main__"]
        blamed, call = (own or main or callers)[0]
        location = f"{_shortened(blamed.f_code.co_filename)}:{blamed.f_lineno}"
        return RecordedContext(stage="startup", iteration=0, location=location, call=call)


def _is_decorator_wrapper(code: CodeType) -> bool:
    """A closure that takes any arguments. Each collective of ``torch.distributed`` is behind one named ``wrapper``."""
    is_closure = bool(set(code.co_freevars) - {"__class__"})  # Any method that uses `super()` has `__class__`.
    return is_closure and code.co_flags & _TAKES_ANY_ARGUMENTS == _TAKES_ANY_ARGUMENTS


def _function_name(frame: FrameType) -> str:
    # Before Python 3.11 a method's code does not know its class.
    return f"{frame.f_globals.get('__name__')}.{getattr(frame.f_code, 'co_qualname', frame.f_code.co_name)}"


def _builtin_name(function: Any) -> str:
    module = getattr(function, "__module__", None)
    return f"{module}.{function.__name__}" if module else str(function.__qualname__)


def _shortened(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file
