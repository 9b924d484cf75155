"""The activations that a pipeline's stage receives. They get gradients as parameters do, which are sent back."""

from bisect import bisect_left
from collections import Counter

from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import NO_INDEX, Trace


def received_leaves(trace: Trace) -> tuple[Tensor, ...]:
    """Return one of each shape."""
    messages = [call for call in trace.collectives if call.operation in ("send", "recv")]
    received = {call.shape for call in messages if call.operation == "recv" and trace.precedes_backward(call.launch_us)}
    sends = [call for call in messages if call.operation == "send" and call.shape in received]
    sends_us = [call.launch_us for call in sends]
    passes = [phase for phase in trace.phases if phase.kind in ("backward", "optimizer")] if sends else []
    updated = dict(trace.updates[-1].shapes or ()) if trace.updates else {}
    most: Counter[Tensor] = Counter()
    for phase, following in zip(passes, [*passes[1:], None], strict=False):
        end = bisect_left(sends_us, following.start_us) if following else None
        sent = Counter(call.shape for call in sends[bisect_left(sends_us, phase.end_us) : end])
        numbers = trace.gradients.tensor[slice(*trace.gradients.start_us.searchsorted((phase.start_us, phase.end_us)))]
        for tensor, count in Counter(trace.tensors[at] for at in numbers.tolist() if at != NO_INDEX).items():
            # A weight can have the shape of a micro-batch. What else is sent then is the next forward pass's output.
            most[tensor] = max(most[tensor], min(count - updated.get(tensor.shape, 0), sent[tensor.shape], 1))
    return tuple(most.elements())
