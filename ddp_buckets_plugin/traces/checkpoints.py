"""The inputs of reentrant checkpoints. Autograd accumulates a gradient for each, just as for a parameter."""

from collections import Counter, defaultdict

import numpy as np

from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.trace import Phase
from ddp_buckets_plugin.traces.host import HostEvents
from ddp_buckets_plugin.traces.vocabulary import EventKind


def read_checkpoint_inputs(host: HostEvents, phases: tuple[Phase, ...]) -> tuple[Tensor, ...]:
    """Return each input as often as any one backward pass has it."""
    calls = host.spans(EventKind.CHECKPOINT)
    following = np.searchsorted(sorted(phase.end_us for phase in phases if phase.kind == "backward"), calls.start_us)
    by_pass: defaultdict[int, Counter[Tensor]] = defaultdict(Counter)
    for backward, inputs in zip(following.tolist(), host.inputs(calls.rows), strict=True):
        by_pass[backward].update(tensor for tensors in inputs for tensor in tensors)
    most: Counter[Tensor] = Counter()
    for counts in by_pass.values():
        most |= counts
    return tuple(most.elements())
