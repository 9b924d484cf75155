"""A module's bucket layout before any job exists, from one forward and backward pass."""

import contextlib
import itertools
import math
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.reduction import Slot, Walk
from ddp_buckets_plugin.model.units import MIB, counted
from ddp_buckets_plugin.recorder import reducer
from ddp_buckets_plugin.recorder.tensors import tensors_in
from ddp_buckets_plugin.recorder.wrapper import ReadyOrder, list_parameters
from ddp_buckets_plugin.schema.buckets import Bucket
from ddp_buckets_plugin.strategies.ddp.prediction import describe_assignment
from ddp_buckets_plugin.strategies.ddp.rule import Rule, assign_buckets, limits_for


def predict(
    module: nn.Module,
    example_inputs: Any,
    *,
    bucket_cap_mb: float | None = None,
    bucket_cap_mb_list: Sequence[float] | None = None,
    find_unused_parameters: bool = False,
    static_graph: bool = False,
    torch_version: str | None = None,
) -> tuple[Bucket, ...]:
    """Return the buckets that ``DistributedDataParallel(module, ...)`` would keep, in launch order.

    ``example_inputs`` is a tuple of arguments, a mapping of keyword arguments, or the one argument. The module may be
    on the meta device. Its gradients and buffers, and the random generators, are left as they were.
    Call this under the job's own ``torch.autocast``, which changes the order of gradients.
    """
    if isinstance(module, DistributedDataParallel):
        raise UsageError("`predict` takes the module itself: pass the wrapper's `.module`.")
    limits = _limits(bucket_cap_mb, bucket_cap_mb_list, torch_version or str(torch.__version__))
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise UsageError("The module has lazy parameters, which DDP refuses: run one forward pass first.")
    listed = [entry for entry in list_parameters(module, reducer.ignored_names(module)) if entry[1].in_reducer]
    if not listed:
        raise UsageError("The module has no parameter that requires a gradient, so DDP would have nothing to send.")

    order = _ready_order(module, example_inputs, [tensor for tensor, _ in listed])
    ready = {position: place for place, position in enumerate(order)}
    slots = [
        Slot(tensor=parameter.tensor, name=parameter.name, ready=ready.get(position), sparse=parameter.sparse)
        for position, (_, parameter) in enumerate(listed)
    ]
    unused = [slot for slot in slots if slot.ready is None]
    if unused and not (find_unused_parameters or static_graph):
        raise UsageError(
            f"{counted(len(unused), 'parameter')} got no gradient, `{unused[0].name}` first, so DDP would fail in its "
            "second iteration. Pass `find_unused_parameters=True` or `static_graph=True`, or freeze them."
        )
    walk: Walk = "ready_reversed" if os.environ.get("DDP_SET_LAST_BUCKET_CAP") == "1" else "ready"
    if find_unused_parameters and not static_graph:
        walk = "definition"
    else:
        slots = [slots[position] for position in order] + unused
    return tuple(describe_assignment(slots, assignment) for assignment in assign_buckets(slots, Rule(limits, walk)))


def _limits(cap_mb: float | None, caps_mb: Sequence[float] | None, torch_version: str) -> tuple[int, ...]:
    if not all(0 <= cap < math.inf for cap in (*(caps_mb or ()), cap_mb or 0)):
        raise UsageError("A bucket cap is a finite number of MiB, and not negative.")
    return tuple(int(cap * MIB) for cap in caps_mb or ()) or limits_for(cap_mb, torch_version)


def _ready_order(module: nn.Module, inputs: Any, parameters: Sequence[torch.Tensor]) -> tuple[int, ...]:
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs if type(inputs) is tuple else (inputs,), {})
    if any(tensor.grad_fn is not None for tensor in tensors_in(inputs)):
        raise UsageError("Detach the example inputs, or the backward pass would go on into whatever made them.")
    if all(parameter.is_meta for parameter in parameters):
        args, kwargs = tuple(map(_on_meta, args)), {name: _on_meta(value) for name, value in kwargs.items()}
    with (
        _state_restored(module, list(tensors_in(inputs))),
        contextlib.closing(ReadyOrder(enumerate(parameters))) as order,
        torch.enable_grad(),
    ):
        outputs = _differentiable(module(*args, **kwargs))
        # A real backward pass rather than `autograd.grad`, which reentrant checkpointing does not allow.
        torch.autograd.backward([(output.abs() if output.is_complex() else output).sum() for output in outputs])
        return order.positions


def _on_meta(argument: Any) -> Any:
    return argument.to("meta") if isinstance(argument, torch.Tensor) else argument


def _differentiable(output: Any) -> list[torch.Tensor]:
    """A model that computes its own loss is trained on that alone. Otherwise every output counts."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = [tensor for tensor in tensors_in(output if loss is None else loss) if tensor.requires_grad]
    if not tensors:
        raise UsageError("The module returned no tensor that requires a gradient.")
    return tensors


@contextlib.contextmanager
def _state_restored(module: nn.Module, inputs: Sequence[torch.Tensor]) -> Iterator[None]:
    leaves = [tensor for tensor in itertools.chain(module.parameters(), inputs) if tensor.is_leaf]
    gradients = [tensor.grad for tensor in leaves]
    buffers = [
        (owner, name, buffer) for owner in module.modules() for name, buffer in owner.named_buffers(recurse=False)
    ]
    gpus = {tensor.device.index for tensor in leaves if tensor.is_cuda}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        for tensor in leaves:
            tensor.grad = None
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer.clone())
        with torch.random.fork_rng(devices=sorted(gpus)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for tensor, gradient in zip(leaves, gradients, strict=True):
            tensor.grad = gradient
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer)
