"""The step clock: it counts the training steps of a script that does not say where they end."""

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.patching import PicklesAsNone, after_import, surround

#: Caches fill in these, and DDP's own logging waits for the GPU in each of its first ten iterations.
FIRST_STEPS = 10


class StepClock(PicklesAsNone):
    """A step ends with the optimizer's update, so that loading the next batch belongs to the next step.

    With several optimizers it ends with the last of them. If the update was captured into a CUDA graph, a step ends
    with each replay. Listeners must not raise, and may be called on any thread, even inside a backward pass.
    """

    def __init__(self) -> None:
        self.steps = 0
        #: Calls of any optimizer's ``step``. One that only calls another's does not count.
        self.updates = 0
        #: For a job without an optimizer: whether a step ends as the forward pass after a synchronised one begins.
        self.counts_passes = False
        self.on_step: list[Callable[[], None]] = []
        self.on_new_optimizer: list[Callable[[Optimizer], None]] = []
        #: These get the arguments of ``DistributedDataParallel.forward``, the wrapper first.
        self.on_forward: list[Callable[[tuple[Any, ...], dict[str, Any]], None]] = []
        #: The graph that is being captured. Graphs and optimizers are known by ``id``, which keeps none alive.
        self.capturing: int | None = None
        self._step_graphs: set[int] = set()
        self._optimizers: dict[int, weakref.ref[Optimizer]] = {}
        #: The step in which each optimizer last made an update, and the optimizer whose update ends a step.
        self._updated_in: dict[int, int] = {}
        self._last: int | None = None
        #: During this step, a new optimizer is taken to follow the others in every step.
        self._learning_step = 0
        self._is_innermost = self._is_inside_engine = False
        self._first_wrapper: weakref.ref[DistributedDataParallel] | None = None
        self._last_pass_synchronised = False
        self.note_update = internals.outside_compiler(self._note_update)

    def install(self) -> None:
        is_compiling = internals.compiler_check()

        @internals.never_compiled
        def before_update(*_: object) -> None:
            if self is not None and not is_compiling():
                self._is_innermost = True

        @internals.never_compiled
        def after_update(optimizer: Optimizer, *_: object) -> None:
            if self is None or is_compiling():
                return
            # A job may have an optimizer for each parameter, so one that keeps its turn must cost very little.
            key = id(optimizer)
            if self._is_innermost and key != self._last and self._updated_in.get(key) == self.steps - 1:
                self._is_innermost, self._updated_in[key] = False, self.steps
                self.updates += 1
            else:
                self.note_update(optimizer, self._is_innermost)

        register_optimizer_step_pre_hook(before_update)
        register_optimizer_step_post_hook(after_update)
        internals.call_before(DistributedDataParallel, "forward", self._before_forward)
        surround(torch.cuda.CUDAGraph, "capture_begin", after=self._capture_began)
        surround(torch.cuda.CUDAGraph, "capture_end", before=self._capture_ends)
        surround(torch.cuda.CUDAGraph, "replay", after=internals.outside_compiler(self._replayed))
        after_import("deepspeed.runtime.engine", self._wrap_deepspeed)

    def restart(self) -> None:
        """Count from 0 again, as a process becomes a rank."""
        self.steps = self.updates = 0
        self._last, self._updated_in = None, {}

    def _end_step(self) -> None:
        if self.capturing is not None:
            self._step_graphs.add(self.capturing)  # Nothing has run yet.
            return
        self.steps += 1
        for listener in self.on_step:
            listener()

    def _note_update(self, optimizer: Optimizer, is_innermost: bool) -> None:
        """Of nested calls only the innermost counts. ZeRO's ``step`` calls another's, and a subclass's its parent's."""
        key = id(optimizer)
        if key not in self._optimizers:
            self._optimizers[key] = weakref.ref(optimizer, lambda _: self._forget(key))
            for listener in self.on_new_optimizer:
                listener(optimizer)
        self._is_innermost = False
        self.updates += is_innermost
        if is_innermost and not self._is_inside_engine and self._ends_step(key):
            self._end_step()

    def _ends_step(self, key: int) -> bool:
        previous, self._updated_in[key] = self._updated_in.get(key), self.steps
        if key == self._last:
            return True
        # The first optimizer, or one that has come round again without the last: a new phase of training has begun.
        if self._last is None or previous == self.steps:
            self._last, self._updated_in, self._learning_step = key, {key: self.steps}, self.steps + 1
            return True
        if previous is None and self.steps == self._learning_step:
            self._last, self._updated_in[key] = key, self.steps - 1
        return False

    def _forget(self, key: int) -> None:
        del self._optimizers[key]
        self._updated_in.pop(key, None)
        if key == self._last:
            self._last = None

    def _before_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ddp: DistributedDataParallel = args[0]
        if self.counts_passes and torch.is_grad_enabled():
            if self._first_wrapper is None or self._first_wrapper() is None:
                self._first_wrapper = weakref.ref(ddp)
            if self._first_wrapper() is ddp:
                if self._last_pass_synchronised:
                    self._end_step()
                self._last_pass_synchronised = ddp.require_backward_grad_sync
        for listener in self.on_forward:
            listener(args, kwargs)

    def _capture_began(self, graph: object, *_: object) -> None:
        self.capturing = id(graph)
        self._step_graphs.discard(id(graph))

    def _capture_ends(self, *_: object) -> None:
        self.capturing = None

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
