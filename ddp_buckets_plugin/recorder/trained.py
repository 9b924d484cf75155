"""The optimizers' parameters: where each stands in DDP, and a fingerprint that the viewer compares across ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ddp_buckets_plugin.model.labels import RECORDER_LABEL
from ddp_buckets_plugin.model.record import TrainedParameter
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.recorder import internals, reducer
from ddp_buckets_plugin.recorder.live_objects import instances_of, subclasses
from ddp_buckets_plugin.recorder.optimizers import parameters_of
from ddp_buckets_plugin.recorder.tensors import integer_sums
from ddp_buckets_plugin.recorder.wrapper import WrapperWatch

_WORD_BYTES = 4


def describe_trained(
    optimizers: Iterable[Optimizer],
    wrappers: Iterable[DistributedDataParallel],
    watches: Iterable[WrapperWatch],
    has_fingerprints: bool,
) -> tuple[TrainedParameter, ...]:
    """``wrappers`` are all that are known to exist, and ``watches`` follow those that were recorded or have run."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    parameters = list({id(each): each for group in groups for each in group["params"] if each.requires_grad}.values())
    watch_of = {watch.ddp(): watch for watch in watches}
    places: dict[int, tuple[str, str, int]] = {}
    for ddp in wrappers:
        watch = watch_of.get(ddp)
        group = min(dist.get_process_group_ranks(ddp.process_group)) if dist.is_initialized() else 0
        reduced, ignored = watch.reduced_names if watch else set(), reducer.ignored_names(ddp)
        for name, parameter in ddp.module.named_parameters():
            if name in ignored or f".{name}" in ignored:
                place = "ignored"
            elif watch and watch.first_pass:
                place = "reduced" if name in reduced else "late"
            else:
                place = "idle"
            if place == "reduced" or id(parameter) not in places:
                places[id(parameter)] = name, place, group
    described = []
    fingerprints = _fingerprints(parameters) if has_fingerprints else [None] * len(parameters)
    for parameter, fingerprint in zip(parameters, fingerprints, strict=True):
        own_name, place, own_group = places.get(id(parameter), (None, "unwrapped", None))
        tensor = Tensor(tuple(parameter.shape), str(parameter.dtype).removeprefix("torch."))
        described.append(
            TrainedParameter(
                name=own_name, tensor=tensor, place=place, replica_group=own_group, fingerprint=fingerprint
            )
        )
    return tuple(described)


def count_frozen_bytes(optimizers: Iterable[Optimizer], device: torch.device) -> int | None:
    """Return None if no model is found that holds the optimizers' parameters."""
    trained = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    with torch.profiler.record_function(RECORDER_LABEL):
        held = parameters_of_models(lambda parameter: id(parameter) in trained)
        parts = [part for one in held if not one.requires_grad for part in internals.local_tensors(one)]
        return sum(part.nbytes for part in parts if part.device.type == device.type) if held else None


def parameters_of_models(is_wanted: Callable[[torch.Tensor], bool]) -> list[torch.Tensor]:
    """Return those of each outermost module in the process that has a wanted one, in the order of their definition."""
    built = [module for module in instances_of(subclasses(torch.nn.Module)) if "_modules" in vars(module)]
    children = {id(child) for module in built for child in module.children()}
    models = (list(module.parameters()) for module in built if id(module) not in children)
    return list({id(one): one for model in models if any(map(is_wanted, model)) for one in model}.values())


def _fingerprints(parameters: Sequence[torch.Tensor]) -> list[int | None]:
    """Integer sums do not depend on the order of adding, so equal weights give equal sums on any device."""
    by_device: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
    found: list[int | None] = [None] * len(parameters)
    with torch.profiler.record_function(RECORDER_LABEL), torch.no_grad():
        for position, parameter in enumerate(parameters):
            if type(parameter.data) is torch.Tensor and parameter.layout == torch.strided and not parameter.is_meta:
                by_device[parameter.device][position] = parameter.data
        for device, tensors in by_device.items():
            # One wait for each device.
            totals = integer_sums(map(_words, tensors.values()), len(tensors), device).tolist()
            for position, total in zip(tensors, totals, strict=True):
                found[position] = total % (1 << 32)
    return found


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """View the data as integers. Only a tensor with gaps is copied, so channels-last weights are not."""
    data = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).reshape(-1)
    data = data.contiguous().view(torch.uint8) if data.numel() else data.new_zeros(0, dtype=torch.uint8)
    aligned = data.numel() % _WORD_BYTES == data.storage_offset() % _WORD_BYTES == 0
    return data.view(torch.int32) if aligned and data.numel() else data
