"""The moments at which the profiler may be started or stopped.

Its state belongs to one thread. Autograd restores that state after each node of a backward pass, and so do torch's own
threads after each callback, so a change made there is undone and the next stop crashes. During the capture of a CUDA
graph, waiting for the GPU would fail the capture. Inside an optimizer's ``step``, its range in the trace is still open.

A safe point is therefore on a Python thread, outside all of those. Work that falls due waits for the next one.
"""

import threading
from collections.abc import Callable

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.clock import StepClock


class SafePoints:
    def __init__(self, clock: StepClock, work: Callable[[], float]) -> None:
        """``work`` returns the count of steps at which it is next due."""
        self._clock, self._work = clock, work
        self.due_step: float = 0
        self._follows_backward = False
        self._module_hooks: list[RemovableHandle] = []
        clock.on_due_step.append(self._reach)
        clock.on_due_forward.insert(0, self._before_forward)

    def interrupt(self) -> None:
        """From any thread: do the work when the next module is called, through a hook that then goes again."""
        self.due_step = 0
        self._clock.wake_at(0)
        if not self._module_hooks:
            hook = internals.outside_compiler(self._before_module)
            self._module_hooks.append(register_module_forward_pre_hook(hook))

    def is_here(self) -> bool:
        ident = threading.get_ident()
        # Python lists a thread that it did not start as a "dummy".
        threads = (thread for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread")
        is_outside = self._clock.capturing is None and not self._clock.depth and not internals.is_inside_backward()
        return is_outside and any(thread.ident == ident for thread in threads)

    def _before_forward(self, *_: object) -> None:
        if torch.is_grad_enabled():
            self._reach()

    def _before_module(self, *_: object) -> None:
        if not internals.is_being_traced():
            self._remove_module_hooks()
            self._reach()

    def _remove_module_hooks(self) -> None:
        while self._module_hooks:
            self._module_hooks.pop().remove()

    def _reach(self) -> None:
        is_due = self._clock.steps >= self.due_step
        if is_due and self.is_here():
            self._remove_module_hooks()
            self.due_step = self._work()
        elif is_due and internals.is_inside_backward() and not self._follows_backward:
            # Optimizers are stepped from gradient hooks. This pass is under way, so the patch applies from the next.
            self._follows_backward = True
            internals.after_backward(self._reach)
        self._clock.wake_at(self.due_step)
