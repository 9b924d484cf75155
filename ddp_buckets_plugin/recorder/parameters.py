"""A module's parameters as DDP sees them, and the order in which their gradients become ready."""

from collections.abc import Collection, Iterable
from functools import partial

import torch
from msgspec.structs import replace
from torch import nn

from ddp_buckets_plugin.model.record import RecordedParameter
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.recorder import internals


def list_parameters(module: nn.Module, ignored: Collection[str]) -> list[tuple[nn.Parameter, RecordedParameter]]:
    """Return each parameter once, in an order in which those of the reducer stand as they do there."""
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
