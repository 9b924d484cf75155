"""The step clock: it counts the training steps of a script that does not say where they end."""

import functools
import math
import time
import weakref
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

import torch
from torch import is_grad_enabled
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.patching import PicklesAsNone, after_import, surround

#: Caches fill in these, and DDP's own logging waits for the GPU in each of its first ten iterations.
FIRST_STEPS = 10
#: A job may have an optimizer for each parameter, and watching thousands would slow it.
WATCHED_OPTIMIZERS = 16
#: The record gives the median time of this many unprofiled steps.
TIMED_STEPS = 50
#: It gets the count of steps, and the arguments of ``DistributedDataParallel.forward``, the wrapper first.
ForwardListener = Callable[[int, tuple[Any, ...], dict[str, Any]], None]


class _WeakStep:
    """Like a bound method, but it does not keep the optimizer alive. A scheduler needs ``__func__``."""

    def __init__(self, step: Callable[..., Any], optimizer: "weakref.ref[Optimizer]") -> None:
        self.__func__, self._optimizer = step, optimizer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self._optimizer(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy of an optimizer that saves all its attributes gets its class's method."""
        return getattr, (self._optimizer(), "step")


class StepClock(PicklesAsNone):
    """A step ends with the optimizer's update, so that loading the next batch belongs to the next step.

    With several optimizers it ends with the last of them. If the update was captured into a CUDA graph, a step ends
    with each replay. Listeners must not raise, and may be called on any thread, even inside a backward pass.

    A step leaves the CPU's caches cold, so each line of ours takes about a microsecond. Listeners that have work only
    now and then are therefore called only when a step is due, which any of them asks for with ``wake_at``.
    """

    def __init__(self) -> None:
        self.steps = 0
        #: Calls of any optimizer's ``step``. Nested ones count once, as when ZeRO's calls another's.
        self.updates = 0
        #: How many wrapped calls of ``step`` are under way.
        self.depth = 0
        #: For a job without an optimizer: whether a step ends as the forward pass after a synchronised one begins.
        self.counts_passes = False
        #: Forward passes with gradients, of any wrapper, and the wrapper that ran last.
        self.passes = 0
        self.wrapper: Callable[[], DistributedDataParallel | None] = type(None)
        #: As each of the latest steps ended: the count of steps, and ``perf_counter_ns``.
        self.ends: deque[tuple[int, int]] = deque(maxlen=TIMED_STEPS + 1)
        #: They get the count of steps.
        self.on_step: list[Callable[[int], None]] = []
        self.on_forward: list[ForwardListener] = []
        self.on_due_step: list[Callable[[], None]] = []
        self.on_due_forward: list[ForwardListener] = []
        self._due_step: float = 0
        #: Called as a profiler or the capture of a CUDA graph begins or ends.
        self.on_recording: list[Callable[[], None]] = []
        self.on_new_optimizer: list[Callable[[Optimizer], None]] = []
        #: The graph that is being captured. Graphs and optimizers are known by ``id``, which keeps none alive.
        self.capturing: int | None = None
        self._step_graphs: set[int] = set()
        self._optimizers: dict[int, weakref.ref[Optimizer]] = {}
        #: The optimizer whose update ends a step, and the step in which each other one last made an update.
        self._last: int | None = None
        self._updated_in: dict[int, int] = {}
        #: Those in the middle of a long round. Their updates are taken for granted.
        self._unwatched: set[int] = set()
        #: During this step, a new optimizer is taken to follow the others in every step.
        self._learning_step = 0
        #: Our wrappers of ``step``; those that their classes lack during a long round; and the step that removes them.
        self._counted_steps: weakref.WeakSet[Any] = weakref.WeakSet()
        self._set_aside: dict[Any, Any] = {}
        self._aside_at = 0
        self._is_inside_engine = False
        self._first_wrapper: weakref.ref[DistributedDataParallel] | None = None
        self._last_pass_synchronised = False
        self._note_update = internals.outside_compiler(self._update)
        self._current_compiler = internals.current_compiler_check()
        self._hooks: list[RemovableHandle] = []
        self._is_innermost = False

    def install(self) -> None:
        # Hooks see optimizers that exist already, as they do when a script calls `record`.
        is_compiling = internals.compiler_check()

        @internals.never_compiled
        def before_update(*_: object) -> None:
            if self is not None and not is_compiling():
                self._is_innermost = True

        @internals.never_compiled
        def after_update(optimizer: Optimizer, *_: object) -> None:
            if self is not None and not is_compiling() and id(optimizer) not in self._unwatched:
                counts, self._is_innermost = self._is_innermost, False
                self._note_update(optimizer, counts)

        self._hooks = [register_optimizer_step_pre_hook(before_update), register_optimizer_step_post_hook(after_update)]
        internals.call_before(DistributedDataParallel, "forward", self._before_forward)
        surround(torch.cuda.CUDAGraph, "capture_begin", after=self._capture_began)
        surround(torch.cuda.CUDAGraph, "capture_end", before=self._capture_ends)
        surround(torch.cuda.CUDAGraph, "replay", after=internals.outside_compiler(self._replayed))
        surround(Optimizer, "__init__", before=self.step_in)
        after_import("deepspeed.runtime.engine", self._wrap_deepspeed)

    def wrap_step(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """For the launcher, which can wrap every class of optimizer before its first use, in place of the hooks.

        A step then ends after the optimizer's range in the trace, and also if ``torch.compile`` leaves hooks out.
        """
        while self._hooks:
            self._hooks.pop().remove()
        self.counts_passes, is_compiling = False, internals.compiler_check()

        @functools.wraps(step)
        @internals.never_compiled
        def counted_step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            if self is None or is_compiling() or id(optimizer) in self._unwatched:
                return step(optimizer, *args, **kwargs)
            self.depth += 1
            try:
                result = step(optimizer, *args, **kwargs)
            finally:
                self.depth -= 1
            ends_step = id(optimizer) == self._last and not (self.depth or self._is_inside_engine)
            if ends_step and self._current_compiler() is None:  # The usual case, with two calls fewer.
                self.updates += 1
                self._end_step()
            else:
                self._note_update(optimizer, self.depth == 0)
            return result

        self._counted_steps.add(counted_step)
        return counted_step

    def _step_aside(self) -> None:
        """Even a wrapper that does nothing would cost thousands of small optimizers over 1%.

        So the classes of a long round get their own ``step`` back, and only the few watched optimizers keep ours, as an
        attribute, which is how torch's schedulers wrap it too.
        """
        watched = [one for key in self._updated_in.keys() - self._unwatched if (one := self._optimizers[key]())]
        for kind in {type(reference()) for key, reference in self._optimizers.items() if key in self._unwatched}:
            counted: Any = vars(kind).get("step")
            if counted not in self._counted_steps:
                continue
            for optimizer in (one for one in watched if type(one) is kind and "step" not in vars(one)):
                vars(optimizer)["step"] = _WeakStep(counted, weakref.ref(optimizer))
            counted.__wrapped__.hooked = True  # Or torch would annotate it a second time.
            cast(Any, kind).step, self._set_aside[kind] = counted.__wrapped__, counted

    def step_in(self, *_: object) -> None:
        """Wrap the classes again, since a new optimizer or a new round must be noticed."""
        while self._set_aside:
            kind, counted = self._set_aside.popitem()
            if vars(kind).get("step") is counted.__wrapped__:
                kind.step = counted
        self._aside_at = self.steps + 2

    def wake_at(self, step: float) -> None:
        """From any thread: be due from when that many steps have ended, until the end of a step that is due."""
        if step < self._due_step:
            self._due_step = step

    def recording_changes(self) -> None:
        for listener in self.on_recording:
            listener()

    def restart(self) -> None:
        """Count from 0 again, as a process becomes a rank."""
        self.steps = self.updates = self._due_step = 0
        self._begin_round(None)

    def _end_step(self) -> None:
        if self.capturing is not None:
            self._step_graphs.add(self.capturing)  # Nothing has run yet.
            return
        steps = self.steps = self.steps + 1
        self.ends.append((steps, time.perf_counter_ns()))
        if self._unwatched:
            self.updates += len(self._unwatched)
            if steps == self._aside_at:
                self._step_aside()
        for listener in self.on_step:
            listener(steps)
        if steps >= self._due_step:
            self._due_step = math.inf
            for due in self.on_due_step:
                due()

    def _update(self, optimizer: Optimizer, counts: bool) -> None:
        key = id(optimizer)
        if key not in self._optimizers:
            self._optimizers[key] = weakref.ref(optimizer, lambda _: self._forget(key))
            for listener in self.on_new_optimizer:
                listener(optimizer)
        self.updates += counts
        if counts and not self._is_inside_engine and (key == self._last or self._starts_new_round(key)):
            self._end_step()

    def _starts_new_round(self, key: int) -> bool:
        """A round is the optimizers that update in each step. Learn it, and notice when training moves to another."""
        previous, self._updated_in[key] = self._updated_in.get(key), self.steps
        # The first optimizer of all, or one that has come round again without the last.
        if self._last is None or previous == self.steps:
            self._begin_round(key)
            return True
        if previous is None and self.steps == self._learning_step:
            if len(self._updated_in) > WATCHED_OPTIMIZERS:
                self._unwatched.add(self._last)
            self._last, self._updated_in[key] = key, self.steps - 1
        return False

    def _begin_round(self, key: int | None) -> None:
        self.step_in()
        self._last, self._learning_step = key, self.steps + 1
        self._updated_in, self._unwatched = {} if key is None else {key: self.steps}, set()

    def _forget(self, key: int) -> None:
        del self._optimizers[key]
        self._updated_in.pop(key, None)
        self._unwatched.discard(key)
        if key == self._last:
            self._begin_round(None)

    def _before_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_grad_enabled():
            if self.counts_passes:
                self._end_step_by_passes(args[0])
            self.passes += 1
        if self.wrapper() is not args[0]:
            self.wrapper, self._due_step = weakref.ref(args[0]), 0
        if (steps := self.steps) >= self._due_step:
            for listener in self.on_due_forward:
                listener(steps, args, kwargs)
        for listener in self.on_forward:
            listener(steps, args, kwargs)

    def _end_step_by_passes(self, ddp: DistributedDataParallel) -> None:
        if self._first_wrapper is None or self._first_wrapper() is None:
            self._first_wrapper = weakref.ref(ddp)
        if self._first_wrapper() is ddp:
            if self._last_pass_synchronised:
                self._end_step()
            self._last_pass_synchronised = ddp.require_backward_grad_sync

    def _capture_began(self, graph: object, *_: object) -> None:
        self.capturing = id(graph)
        self._step_graphs.discard(id(graph))
        self.recording_changes()

    def _capture_ends(self, *_: object) -> None:
        self.capturing = None
        self.recording_changes()

    def _replayed(self, graph: object) -> None:
        if id(graph) in self._step_graphs:
            self._end_step()

    def _wrap_deepspeed(self, module: ModuleType) -> None:
        """Its engine calls the optimizer once for each group of parameters, and gathers the weights afterwards."""
        engine: Any = getattr(module, "DeepSpeedEngine", None)
        if (original := getattr(engine, "_take_model_step", None)) is None:
            return

        @functools.wraps(original)
        @internals.never_compiled
        def take_model_step(*args: Any, **kwargs: Any) -> Any:
            self._is_inside_engine, self.counts_passes = True, False
            try:
                result = original(*args, **kwargs)
            finally:
                self._is_inside_engine = False
            end_step()
            return result

        end_step = internals.outside_compiler(self._end_step)
        engine._take_model_step = take_model_step


@functools.cache
def process_clock() -> StepClock:
    clock = StepClock()
    clock.install()
    return clock
