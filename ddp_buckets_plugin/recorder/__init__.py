"""What runs inside the training process. Torch is imported only when one of these names is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ddp_buckets_plugin.recorder.prediction import predict
    from ddp_buckets_plugin.recorder.recording import record
    from ddp_buckets_plugin.recorder.sampler import UnevenSampler

__all__ = ["UnevenSampler", "predict", "record"]

_MODULES = {"UnevenSampler": "sampler", "predict": "prediction", "record": "recording"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
