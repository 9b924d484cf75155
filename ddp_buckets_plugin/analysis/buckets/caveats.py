"""What a reader must know about how far a recovered layout can be trusted."""

from collections.abc import Sequence

from ddp_buckets_plugin.analysis.buckets.cutting import Cut
from ddp_buckets_plugin.analysis.buckets.patterns import PassEvents
from ddp_buckets_plugin.analysis.buckets.steady import Layout
from ddp_buckets_plugin.model.reduction import Setup
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.model.units import counted

USE_RECORDER = "Add `record(ddp_model)` to the training script to get the reducer's own layout."

Passes = Sequence[tuple[PassEvents, Cut]]


def why_no_buckets(trace: Trace, passes: Passes, early: Passes) -> str:
    methods = {cut.method for _, cut in passes}
    own_calls = sum(call.caller == "AccumulateGrad" for call in trace.collectives)
    if any(own_calls >= len(events.pattern.tensors) > 1 for events, _ in passes) or (
        trace.record and any(not w.has_reducer for w in trace.record.wrappers)
    ):
        return "Each gradient is all-reduced on its own, as DDP's Python reducer does, so there are no buckets."
    if "unexplained" in methods:
        return (
            f"The all-reduces do not add up to the gradients, so a comm hook is changing what is sent. {USE_RECORDER}"
        )
    if early:
        return (
            "The window ends before DDP rebuilds its buckets, so it shows only the first layout. "
            "Profile from the fourth iteration on, for example with `schedule(wait=1, warmup=2, active=3)`."
        )
    if not trace.complete:
        return "The trace is cut off before a whole backward pass."
    if passes:
        return (
            "No backward pass in the window sent its gradients, as happens under `no_sync()`. "
            "Profile a window that includes an optimizer step."
        )
    return "The window has no backward pass. Profile whole training steps, with `ProfilerActivity.CPU` on."


def layout_gap(settled: Passes, layout: Layout) -> str | None:
    """Say so if the reducer has buckets that were never sent."""
    if not layout.wrappers or not any(events.pattern.searched_unused for events, _ in settled):
        return None
    placed = sum(slot.ready is None for bucket in layout.buckets for slot in bucket.slots)
    skipped = min(len(events.pattern.unused) for events, _ in settled) - placed
    if skipped <= 0:
        return None
    return (
        f"Only the buckets that were sent are known. Those that hold {counted(skipped, 'unused parameter')} were "
        f"skipped (`skip_all_reduce_unused_params`), and the trace does not show them. {USE_RECORDER}"
    )


def layout_notes(
    trace: Trace, settled: Passes, layout: Layout, setups: Sequence[Setup], source: str
) -> tuple[str, ...]:
    if not layout.buckets:
        return ()
    notes = []
    named = any(slot.name for slot in layout.buckets[0].slots)
    if source == "derived":
        notes.append(
            "The reducer had not reported its buckets yet; they follow from the recorded ready order by DDP's rule."
            if named
            else "The sizes are those of the allocations made while the buckets were rebuilt."
        )
    if any(len(calls) > 1 for _, cut in settled for calls in cut.calls):
        notes.append("A comm hook sends each bucket in several smaller all-reduces. Sizes are those of the buffers.")
    elif any(bucket.wire_bytes not in (None, bucket.size_bytes) for bucket in layout.buckets):
        notes.append("A comm hook compresses the buckets. Sizes are those of the buffers; fewer bytes are sent.")
    if any(cut.nesting > 1 for _, cut in settled):
        notes.append("The model is wrapped several times over. This is one wrapper's layout; each sends its own copy.")
    if any(slot.sparse for bucket in layout.buckets for slot in bucket.slots):
        notes.append("A sparse bucket is shown at its dense size. Only the rows that have a gradient are sent.")
    if source == "measured":
        notes += _plain_trace_notes(trace, settled, layout, setups)
    return tuple(notes)


def _plain_trace_notes(trace: Trace, settled: Passes, layout: Layout, setups: Sequence[Setup]) -> list[str]:
    notes = []
    if len(layout.wrappers) > 1:
        notes.append(
            f"The step has {len(layout.wrappers)} DDP wrappers. A trace does not label them, so they were told apart "
            "by the order and sizes of their buckets."
        )
    if any(not wrapper.exact_order for wrapper in layout.wrappers):
        notes.append("The sizes are measured, but which parameters fill each bucket was worked out from their sums.")
    order_shown = any(cut.method == "copy_back" for _, cut in settled)
    may_be_first = len(settled) <= 2 and not setups and trace.steps[0].number == 0
    if may_be_first and not order_shown and len(layout.buckets) == 1:
        notes.append(
            "If this window is the job's first iteration, its single bucket is not the layout that DDP keeps. "
            "Profile from the fourth iteration on to be sure."
        )
    return notes
