"""The moments at which the profiler may be started or stopped.

Its state belongs to one thread. Autograd restores that state after each node of a backward pass, and so do torch's own
threads after each callback, so a change made there is undone and the next stop crashes. During the capture of a CUDA
graph, waiting for the GPU would fail the capture. Inside an optimizer's ``step``, its range in the trace is still open.

A safe point is therefore on a Python thread, outside all of those. Work that falls due waits for the next one.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.clock import StepClock
from ddp_buckets_plugin.recorder.patching import PicklesAsNone


class SafePoints(PicklesAsNone):
    def __init__(self, clock: StepClock, work: Callable[[], bool]) -> None:
        """``work`` returns False if it has to be done on another thread."""
        self._clock, self._work = clock, work
        self.is_due = True
        #: How many calls of an optimizer's ``step`` are under way.
        self._depth = 0
        self._reach_uncompiled = internals.outside_compiler(self._reach)
        self._follows_backward = False
        self._module_hooks: list[RemovableHandle] = []
        clock.on_step.append(self._step_ended)
        clock.on_forward.insert(0, self._before_forward)

    def wrap_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Add a safe point after an optimizer's ``step``."""
        is_compiling = internals.compiler_check()

        @functools.wraps(step)
        @internals.never_compiled
        def step_with_safe_point(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self is None or is_compiling():
                return step(optimizer, *args, **kwargs)
            updates = self._clock.updates
            self._depth += 1
            try:
                result = step(optimizer, *args, **kwargs)
            finally:
                self._depth -= 1
            if self._clock.updates == updates:  # `step` was compiled, which leaves the clock's hooks out.
                self._clock.note_update(optimizer, True)
            if self.is_due:
                self._reach_uncompiled()
            return result

        return step_with_safe_point

    def interrupt(self) -> None:
        """From any thread: do the work when the next module is called, through a hook that then goes again."""
        self.is_due = True
        if not self._module_hooks:
            hook = internals.outside_compiler(self._before_module)
            self._module_hooks.append(register_module_forward_pre_hook(hook))

    def is_here(self) -> bool:
        ident = threading.get_ident()
        # Python lists a thread that it did not start as a "dummy".
        threads = (thread for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread")
        is_outside = self._clock.capturing is None and not internals.is_inside_backward()
        return is_outside and any(thread.ident == ident for thread in threads)

    def _step_ended(self) -> None:
        self.is_due = True
        if internals.is_inside_backward() and not self._follows_backward:
            self._follows_backward = True
            # This pass is already under way, so the first such safe point comes after the next.
            internals.after_backward(self._reach)
        self._reach()

    def _before_forward(self, *_: object) -> None:
        if self.is_due and torch.is_grad_enabled():
            self._reach()

    def _before_module(self, *_: object) -> None:
        if not internals.is_being_traced():
            self._remove_module_hooks()
            self._reach()

    def _remove_module_hooks(self) -> None:
        while self._module_hooks:
            self._module_hooks.pop().remove()

    def _reach(self) -> None:
        if self.is_due and not self._depth and self.is_here():
            self._remove_module_hooks()
            self.is_due = not self._work()
