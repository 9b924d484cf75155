"""Which framework drives the training, from the calls that are under way."""

import traceback

from ddp_buckets_plugin.model.record import FRAMEWORKS


def driving_framework() -> str | None:
    """Call inside a forward pass or an optimizer's step. Accelerate has no trainer, and shows only in the step."""
    callers = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None)]
    driving = (name for name in FRAMEWORKS if any(caller.startswith(f"{name}.trainer") for caller in callers))
    return next(driving, "accelerate" if "accelerate.optimizer" in callers else None)
