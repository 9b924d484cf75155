"""What DDP and its reducer keep in private attributes, each with what happens on a release that lacks it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ddp_buckets_plugin.strategies.ddp.rule import DEFAULT_CAP_BYTES, FIRST_LIMIT_BYTES, always_limits_first_bucket


def ignored_names(module: torch.nn.Module) -> set[str]:
    """The names that a wrapper leaves out of its reducer, or that one built around this module would."""
    attribute = "_ddp_params_and_buffers_to_ignore"
    if isinstance(module, DistributedDataParallel):
        attribute = "parameters_to_ignore"
    return set(getattr(module, attribute, ()))


def has_reducer(ddp: DistributedDataParallel) -> bool:
    return hasattr(ddp, "reducer") and not getattr(ddp, "_use_python_reducer", False)


def first_limit_bytes() -> int:
    return int(getattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", FIRST_LIMIT_BYTES))


def cap_list_bytes(ddp: DistributedDataParallel) -> tuple[int, ...]:
    return tuple(getattr(ddp, "bucket_bytes_cap_list", None) or ())


def passed_cap_bytes(ddp: DistributedDataParallel) -> int | None:
    """None if ``bucket_cap_mb`` was left out, or gave way to a list. Before 2.4 its default was simply 25."""
    cap = _cap_bytes(ddp)
    left_out = not always_limits_first_bucket(torch.__version__) and _first_bucket_bytes(ddp, cap) != cap
    return None if left_out or cap_list_bytes(ddp) else cap


def limits_bytes(ddp: DistributedDataParallel) -> tuple[int, ...]:
    """The limits of the layout that the reducer keeps."""
    cap = _cap_bytes(ddp)
    first = _first_bucket_bytes(ddp, cap)
    if hasattr(ddp, "_bucket_config") and keeps_initial_layout(ddp):
        first = min(first, cap)
    return cap_list_bytes(ddp) or ((cap,) if first == cap else (first, cap))


def _cap_bytes(ddp: DistributedDataParallel) -> int:
    return int(getattr(ddp, "bucket_bytes_cap", DEFAULT_CAP_BYTES))


def _first_bucket_bytes(ddp: DistributedDataParallel, cap: int) -> int:
    configured = getattr(getattr(ddp, "_bucket_config", None), "first_bucket_bytes_cap", None)
    if configured is not None:
        return int(configured)
    # Releases before 2.4 lack the attribute and always apply the first limit.
    return first_limit_bytes() if getattr(ddp, "bucket_bytes_cap_default", True) else cap


def other_arguments(ddp: DistributedDataParallel) -> tuple[str, ...]:
    """The plain arguments that the record has no field for, where this release has them and they were changed."""
    defaults = {"dim": 0, "broadcast_buffers": True, "skip_all_reduce_unused_params": False, "batched_grad_copy": False}
    values = {name: getattr(ddp, name, default) for name, default in defaults.items()}
    return tuple(f"{name}={value}" for name, value in values.items() if value != defaults[name])


def keeps_initial_layout(ddp: DistributedDataParallel) -> bool:
    return bool(ddp.find_unused_parameters and not getattr(ddp, "static_graph", False))


def logging_data(ddp: DistributedDataParallel) -> dict[str, Any]:
    """What the reducer says of itself. It lags two iterations, and its indices count the reducer's parameters."""
    read = getattr(ddp, "_get_ddp_logging_data", None)
    return dict(read()) if read and getattr(ddp, "logger", None) else {}


def initial_buckets(parameters: Sequence[torch.Tensor], limits: Sequence[int], sparse: list[bool]) -> list[list[int]]:
    """Repeat the constructor's call, which allocates nothing. In launch order; empty if torch lacks the function."""
    assign = getattr(dist, "_compute_bucket_assignment_by_size", None)
    return list(reversed(assign(list(parameters), list(limits), sparse)[0])) if assign else []
