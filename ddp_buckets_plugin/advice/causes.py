"""Causes and gains in words, so that every finding, the verdict and the plan say them alike."""

from typing import TYPE_CHECKING

from ddp_buckets_plugin.model.causes import Cause, Key, Place, StepPhase
from ddp_buckets_plugin.model.limits import NOTABLE_SHARE, SMALL_SHARE
from ddp_buckets_plugin.model.units import format_time
from ddp_buckets_plugin.schema.communication import CAUSE_NAMES
from ddp_buckets_plugin.schema.findings import Change

if TYPE_CHECKING:
    from ddp_buckets_plugin.questions.time.steps import Pace

_DOING: dict[Cause, str] = {
    "compute": "it computes",
    "input": "it waits for its DataLoader",
    "launch": "its GPU waits for kernel launches",
    "host_sync": "its GPU idles after a synchronisation",
    "copy": "its GPU idles after a blocking copy",
    "allocator": "it allocates or frees GPU memory",
    "gc": "Python collects garbage",
    "compile": "it compiles",
    "host": "the host is busy",
    "unknown": "its GPU stands still with work queued",
}
#: The causes as they are named within a sentence.
CAUSE_WORDS: dict[Cause, str] = CAUSE_NAMES | {
    "input": "the DataLoader",
    "launch": "kernel launches",
    "allocator": "the allocator",
    "unknown": "gaps that the trace does not explain",
}
IN_PHASE: dict[StepPhase | None, str] = {
    "input": "before the forward pass",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in or after the optimizer's step",
    None: "between its collectives",
}


def name_place(place: Place) -> str:
    """Write "in `aten::item`" or "before `aten::linear`". A name from a trace must not end the code span."""
    if place.name:
        name = place.name.replace("`", "'")
        return f"before `{name}`" if place.kind == "before" else f"in `{name}`"
    return place.label if place.kind == "window_end" else f"in {place.label}"


def describe_cause(key: Key) -> str:
    """Say what a rank does, as a clause."""
    if key.place and key.is_at("before", "window_end"):
        return f"it waits or runs Python outside any operator, {name_place(key.place)}"
    is_placed = key.cause not in ("compute", "launch", "input", "gc")
    return f"{_DOING[key.cause]} {name_place(key.place) if key.place and is_placed else IN_PHASE[key.phase]}"


def describe_gain(change: Change, step_us: float | None) -> str:
    step_us = change.step_us or step_us
    share = f" ({min(change.gain_us / step_us, 1):.0%})" if step_us else ""
    return f"{'up to' if change.certainty == 'at_most' else 'about'} {format_time(change.gain_us)} a step{share}"


def gain_sentence(change: Change, step_us: float | None) -> str:
    return f"{change.action} to gain {describe_gain(change, step_us)}."


def describe_step_time(pace: "Pace", on_gpu: bool) -> str | None:
    if not (mean_us := pace.mean_step_us):
        return None
    others = []
    if pace.step_us and abs(pace.step_us - mean_us) > NOTABLE_SHARE * mean_us:
        others.append(f"median {format_time(pace.step_us)}")
    if on_gpu and pace.host_step_us and abs(pace.host_step_us - mean_us) > SMALL_SHARE * mean_us:
        others.append(f"by the GPU's clock; `ProfilerStep` takes {format_time(pace.host_step_us)} on the host")
    return f"mean step {format_time(mean_us)}" + (f" ({', '.join(others)})" if others else "")
