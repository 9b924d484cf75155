"""Finding the tensors in a model's inputs, its outputs or an optimizer's state, and summing them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass

import torch


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif is_dataclass(value):
        yield from tensors_in([getattr(value, field.name, None) for field in fields(value)])


def integer_sums(tensors: Iterable[torch.Tensor], count: int, device: torch.device) -> torch.Tensor:
    """Return each tensor's sum in 32 bits, on their device."""
    sums = torch.zeros(count, dtype=torch.int32, device=device)
    for tensor, total in zip(tensors, sums.unbind(), strict=True):
        torch.sum(tensor, dim=None, dtype=torch.int32, out=total)
    return sums
