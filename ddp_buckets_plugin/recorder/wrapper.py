"""What is learnt about one ``DistributedDataParallel``. It is held weakly, and nothing is stored on it."""

import inspect
import weakref
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.model.record import RecordedParameter, RecordedWrapper
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.recorder import internals, reducer
from ddp_buckets_plugin.recorder.frameworks import driving_framework
from ddp_buckets_plugin.recorder.gaps import Gaps

#: A reducer that rebuilds its buckets has reported the new layout by this many synchronised passes.
_PASSES_TO_SETTLE = 6


class WrapperWatch:
    def __init__(self, ddp: DistributedDataParallel, gaps: Gaps) -> None:
        self.ddp = weakref.ref(ddp)
        self._gaps = gaps
        listed = list_parameters(ddp.module, reducer.ignored_names(ddp))
        tensors = [tensor for tensor, _ in listed]
        self.device = tensors[0].device
        #: When it first and last ran, counted in forward passes of all wrappers.
        self.first_pass: int | None = None
        self.last_pass = 0
        self._synchronised_passes = 0
        self._last_pass_synchronised = False
        self._described = RecordedWrapper(
            parameters=tuple(parameter for _, parameter in listed),
            has_reducer=reducer.has_reducer(ddp),
            containers=tuple(name for name, module in ddp.module.named_modules() if _is_container(module)),
        )
        self._reduced = [position for position, (_, parameter) in enumerate(listed) if parameter.in_reducer]
        self._indices_agree = self._check_parameter_count(ddp)
        self._ready: ReadyOrder | None = None
        self._refresh()
        with gaps.attempt("the reducer's buckets"):
            self._read_initial_layout(ddp, tensors)

    @property
    def has_settled(self) -> bool:
        return self._synchronised_passes >= _PASSES_TO_SETTLE and self._ready is None

    @property
    def reduced_names(self) -> set[str]:
        return {self._described.parameters[position].name for position in self._reduced}

    @property
    def described(self) -> RecordedWrapper:
        """Without asking the reducer again."""
        return self._described

    def describe(self) -> RecordedWrapper:
        self._refresh()
        if self._described.ready_order or self._ready is None:
            return self._described
        return replace(self._described, ready_order=self._ready.positions)

    def before_forward(self, ddp: DistributedDataParallel, pass_number: int) -> None:
        if self.first_pass is None:
            marked = "accelerate" if getattr(ddp, "_is_accelerate_prepared", False) else None
            self._described = replace(self._described, framework=driving_framework() or marked)
        self.first_pass, self.last_pass = self.first_pass or pass_number, pass_number
        synchronised = bool(ddp.require_backward_grad_sync)
        if synchronised and self._synchronised_passes < _PASSES_TO_SETTLE:
            self._synchronised_passes += 1
            self._refresh()  # The wrapper may be gone by the time that a window closes.
        with self._gaps.attempt("the order in which gradients become ready"):
            self._follow_ready_order(ddp)
        self._last_pass_synchronised = synchronised

    def _follow_ready_order(self, ddp: DistributedDataParallel) -> None:
        """Hook the parameters only for a window that comes before the reducer reports the order itself.

        Even a hook that has been removed makes its parameter take the interpreter's lock in every backward pass.
        """
        if self._ready is None:
            if self._described.has_reducer and not self._described.ready_order and internals.is_profiling():
                tensors = dict(ddp.module.named_parameters())
                names = {position: self._described.parameters[position].name for position in self._reduced}
                self._ready = ReadyOrder((position, tensors[name]) for position, name in names.items())
                weakref.finalize(ddp, self._ready.close)
        elif not self._last_pass_synchronised:
            self._ready.restart()  # The reducer rebuilds from the order of its first synchronised pass.
        elif self._ready.positions:
            self._described = self.describe()
            self._ready.close()
            self._ready = None

    def _refresh(self) -> None:
        ddp = self.ddp()
        if ddp is None:
            return
        with self._gaps.attempt("DDP's arguments"):
            self._read_arguments(ddp)
        with self._gaps.attempt("the reducer's buckets"):
            self._read_logging_data(reducer.logging_data(ddp))

    def _read_arguments(self, ddp: DistributedDataParallel) -> None:
        passed_cap_bytes = reducer.passed_cap_bytes(ddp)
        self._described = replace(
            self._described,
            bucket_cap_mb=None if passed_cap_bytes is None else _shortest_mb(passed_cap_bytes),
            limits_bytes=reducer.limits_bytes(ddp),
            has_cap_list=bool(reducer.cap_list_bytes(ddp)),
            find_unused_parameters=bool(ddp.find_unused_parameters),
            skip_unused_buckets=bool(getattr(ddp, "skip_all_reduce_unused_params", False)),
            static_graph=bool(getattr(ddp, "static_graph", False)),
            gradient_as_bucket_view=bool(ddp.gradient_as_bucket_view),
            buffer_bytes=sum(buffer.numel() * buffer.element_size() for buffer in ddp.module.buffers()),
            other_arguments=reducer.other_arguments(ddp),
        )

    def _read_logging_data(self, data: dict[str, Any]) -> None:
        self._described = replace(self._described, comm_hook=data.get("comm_hook") or None)
        if not self._indices_agree or not self._described.has_reducer:
            return
        if order := _numbers(data.get("prev_iteration_grad_ready_order_indices", "")):
            self._described = replace(self._described, ready_order=self._positions(_last_occurrences(order)))
        if rebuilt := data.get("rebuilt_per_bucket_param_indices"):
            buckets = tuple(self._positions(_numbers(bucket)) for bucket in rebuilt.split(","))
            self._described = replace(self._described, buckets=buckets)

    def _read_initial_layout(self, ddp: DistributedDataParallel, tensors: Sequence[torch.Tensor]) -> None:
        """A reducer that never rebuilds reports only sizes. So repeat its assignment, and check the sizes."""
        if not (self._described.has_reducer and self._indices_agree and reducer.keeps_initial_layout(ddp)):
            return
        parameters = self._described.parameters
        indices = reducer.initial_buckets(
            [tensors[position] for position in self._reduced],
            self._described.limits_bytes,
            [parameters[position].sparse for position in self._reduced],
        )
        buckets = tuple(map(self._positions, indices))
        sizes = [_total_bytes([parameters[position] for position in bucket]) for bucket in buckets]
        if buckets and sizes == _numbers(reducer.logging_data(ddp).get("bucket_sizes", "")):
            self._described = replace(self._described, buckets=buckets)

    def _check_parameter_count(self, ddp: DistributedDataParallel) -> bool:
        count = len(self._reduced)
        with self._gaps.attempt("the reducer's buckets"):
            count = int(reducer.logging_data(ddp).get("num_parameter_tensors", count))
        if count != len(self._reduced):
            self._gaps.add(
                f"The reducer holds {count} parameters but the model now has {len(self._reduced)} to reduce, so its "
                "buckets were not recorded. Call `record` before parameters are frozen, added or replaced."
            )
        return count == len(self._reduced)

    def _positions(self, reducer_indices: Sequence[int]) -> tuple[int, ...]:
        return tuple(self._reduced[index] for index in reducer_indices)


class ReadyOrder:
    """Watches gradients arrive, without holding the parameters, until it is closed."""

    def __init__(self, parameters: Iterable[tuple[int, torch.Tensor]]) -> None:
        self._positions: dict[int, None] = {}
        note = internals.outside_compiler(self._note)
        self._handles = [
            parameter.register_post_accumulate_grad_hook(partial(note, position))  # type: ignore[no-untyped-call]
            for position, parameter in parameters
            if parameter.requires_grad
        ]

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(self._positions)

    def _note(self, position: int, _parameter: torch.Tensor) -> None:
        # Under reentrant checkpointing a gradient can arrive in parts. It is ready at the last.
        self._positions.pop(position, None)
        self._positions[position] = None

    def restart(self) -> None:
        self._positions.clear()

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def _is_container(module: nn.Module) -> bool:
    """This runs none of the module's own code, such as a descriptor of a scripted one."""
    return inspect.getattr_static(module, "forward") is vars(nn.Module)["forward"]


def _numbers(text: str) -> list[int]:
    return [int(number) for number in text.replace(",", " ").split()]


def _last_occurrences(indices: list[int]) -> list[int]:
    return list(dict.fromkeys(reversed(indices)))[::-1]


def _total_bytes(parameters: Sequence[RecordedParameter]) -> int:
    return sum(parameter.tensor.size_bytes or 0 for parameter in parameters)


def _shortest_mb(cap_bytes: int) -> float:
    """DDP keeps only ``int(cap * MIB)``. Return the 0.1 that was passed rather than 0.0999994."""
    rounded = (round(cap_bytes / MIB, digits) for digits in range(8))
    return next((cap for cap in rounded if int(cap * MIB) == cap_bytes), cap_bytes / MIB)


def list_parameters(module: nn.Module, ignored: Collection[str]) -> list[tuple[nn.Parameter, RecordedParameter]]:
    """Return each parameter once. Those that the reducer holds come in the reducer's order."""
    listed: dict[int, tuple[nn.Parameter, RecordedParameter]] = {}
    for owner_name, owner in module.named_modules():
        for own_name, parameter in owner.named_parameters(recurse=False):
            # As in DDP, a parameter of the root is ignored only under a name with a leading dot.
            path = f"{owner_name}.{own_name}"
            described = RecordedParameter(
                name=path.removeprefix("."),
                tensor=Tensor(tuple(parameter.shape), str(parameter.dtype).removeprefix("torch.")),
                trainable=parameter.requires_grad,
                in_reducer=parameter.requires_grad and path not in ignored,
                sparse=isinstance(owner, nn.Embedding | nn.EmbeddingBag) and owner.sparse,
            )
            if id(parameter) not in listed:
                listed[id(parameter)] = parameter, described
            elif described.in_reducer and not listed[id(parameter)][1].in_reducer:
                # A tied parameter that is ignored under its first name is still reduced under another.
                listed[id(parameter)] = parameter, replace(described, name=listed.pop(id(parameter))[1].name)
    return list(listed.values())
