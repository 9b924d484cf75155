"""Where each training step ends, in a script that does not say."""

import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.recorder import internals
from ddp_buckets_plugin.recorder.patching import after_import, surround


class StepBoundaries:
    """A step ends as the optimizer's ``step`` returns, so that loading the next batch belongs to the next step.

    With several optimizers it is the last of their round. With none, it is the next forward pass of the first wrapper.
    Where that moment is captured into a CUDA graph, it comes with each replay of the graph.
    """

    def __init__(
        self, on_first_forward: Callable[[], None], on_boundary: Callable[[], None], on_work: Callable[[], None]
    ) -> None:
        """``on_work`` is for any pass or replay, whether or not it trains. None is called during a capture."""
        self._on_first_forward, self._on_boundary, self._on_work = on_first_forward, on_boundary, on_work
        self._has_optimizer = False
        self._depth = 0
        self._round: list[weakref.ref[object]] = []
        self._round_is_known = False
        self._stepped_since_boundary: set[int] = set()
        self._first_wrapper: weakref.ref[DistributedDataParallel] | None = None
        self._last_pass_synchronised = False
        #: Graphs are known by ``id``, which holds none alive. A later one of the same id is captured before it runs.
        self._capturing: int | None = None
        self._step_graphs: set[int] = set()

    def install(self) -> None:
        """The optimizers' steps are for the caller to wrap."""
        after_import("deepspeed.runtime.engine", self._wrap_deepspeed)
        surround(torch.cuda.CUDAGraph, "capture_begin", after=self._capture_began)
        surround(torch.cuda.CUDAGraph, "capture_end", before=self._capture_ends)
        surround(torch.cuda.CUDAGraph, "replay", after=internals.outside_compiler(self._replayed))

    def before_forward(self, ddp: DistributedDataParallel) -> None:
        if self._capturing is None:
            self._on_work()
        if not torch.is_grad_enabled():
            return
        if self._first_wrapper is None and self._capturing is None:
            self._on_first_forward()
        if self._first_wrapper is None or self._first_wrapper() is None:
            self._first_wrapper = weakref.ref(ddp)
        if self._first_wrapper() is ddp:
            if self._last_pass_synchronised and not self._has_optimizer:
                self._boundary()
            self._last_pass_synchronised = ddp.require_backward_grad_sync

    def _boundary(self) -> None:
        if self._capturing is None:
            self._on_boundary()
        else:
            # Nothing has run, and a profiler that stopped now would wait for the GPU, which fails the capture.
            self._step_graphs.add(self._capturing)

    def _capture_began(self, graph: object, *_: object) -> None:
        self._capturing = id(graph)
        self._step_graphs.discard(id(graph))

    def _capture_ends(self, *_: object) -> None:
        self._capturing = None

    def _replayed(self, graph: object) -> None:
        if id(graph) in self._step_graphs:
            self._boundary()
        elif self._capturing is None:
            self._on_work()

    def _wrap_deepspeed(self, module: ModuleType) -> None:
        """Its engine steps the optimizer once for each group of parameters, and gathers the weights afterwards."""
        engine: Any = getattr(module, "DeepSpeedEngine", None)
        if hasattr(engine, "_take_model_step"):
            engine._take_model_step = self.wrap_step(engine._take_model_step, is_in_use=False)

    def wrap_step(self, step: Callable[..., Any], is_in_use: bool = True) -> Callable[..., Any]:
        self._has_optimizer |= is_in_use
        enter, leave = internals.outside_compiler(self._enter), internals.outside_compiler(self._leave)
        stepped = internals.outside_compiler(self._stepped)

        @functools.wraps(step)
        @internals.never_compiled
        def bounded_step(optimizer: object, *args: Any, **kwargs: Any) -> Any:
            enter()
            try:
                result = step(optimizer, *args, **kwargs)
            finally:
                leave()
            stepped(optimizer)
            return result

        return bounded_step

    def _enter(self) -> None:
        self._depth += 1

    def _leave(self) -> None:
        self._depth -= 1

    def _stepped(self, optimizer: object) -> None:
        # An optimizer may step another inside its own step, as ZeRO does.
        if self._depth == 0 and self._ends_round(optimizer):
            self._stepped_since_boundary.clear()
            self._boundary()

    def _ends_round(self, optimizer: object) -> bool:
        # The last of the round may have been dropped, or merely left behind by a later phase of training.
        if not self._round or self._round[-1]() is None or id(optimizer) in self._stepped_since_boundary:
            self._round, self._round_is_known = [weakref.ref(optimizer)], False
            return True
        if not self._round_is_known and all(known() is not optimizer for known in self._round):
            self._round.append(weakref.ref(optimizer))
            return False
        self._round_is_known = True
        self._stepped_since_boundary.add(id(optimizer))
        return self._round[-1]() is optimizer
