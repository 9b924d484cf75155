"""Whether the result of a script's own all-reduce can have reached the optimizer. DDP sees to that for its buckets.

A trace does not say which tensor a call was given, and neither ``work.wait()`` nor ``p.grad = result`` runs an
operator. So these are only signs of a lost result, and their absence proves nothing.
"""

from collections.abc import Sequence

import numpy as np

from ddp_buckets_plugin.model.collective import Collective
from ddp_buckets_plugin.model.tensor import ELEMENT_BYTES, Tensor
from ddp_buckets_plugin.model.trace import Trace, Update
from ddp_buckets_plugin.rank.memory.blocks import ROUNDING_BYTES, Blocks

#: These of torch's optimizers wait for no call. Another may do some work first, and wait only then.
_PLAIN = ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop")
_SCALING = ("aten::div_", "aten::mul_")


def is_unawaited(trace: Trace, calls: Sequence[Collective], update: Update) -> bool:
    """Whether an update was over before the last call, or had done some work before even the first had ended.

    Between those two, a hook or the optimizer may be waiting for the results one by one.
    """
    ends_us = [call.end_us for call in calls if call.is_async is not False and call.end_us is not None]
    launch_us, since_us = trace.compute.launch_us, max(update.start_us, calls[-1].launch_us)
    done_us = trace.compute.end_us[(launch_us > since_us) & (launch_us < update.end_us)] if ends_us else ()
    if not len(done_us):
        return False
    is_plain = any(phase.start_us == update.start_us and phase.label in _PLAIN for phase in trace.phases)
    # With a closure the update begins as the backward pass ends, and so takes in the script's own work.
    has_closure = any(phase.kind == "backward" and phase.end_us == update.start_us for phase in trace.phases)
    return bool(max(done_us) < max(ends_us) or (is_plain and not has_closure and min(done_us) < min(ends_us)))


def is_never_widened(trace: Trace, call: Collective, gradients: Sequence[Tensor], update: Update) -> bool:
    """Whether a call sent a narrower type than any gradient has, and no work followed that could cast it back."""
    width = ELEMENT_BYTES.get(call.dtype or "", np.inf)
    if trace.untimed_steps or not gradients or any(ELEMENT_BYTES.get(one.dtype or "", 0) <= width for one in gradients):
        return False
    launch_us = trace.compute.launch_us
    return call.launch_us < update.start_us and not ((launch_us > call.launch_us) & (launch_us < update.start_us)).any()


def is_freed_unread(trace: Trace, blocks: Blocks, call: Collective, members: Sequence[Tensor], update: Update) -> bool:
    """Whether a copy that was made for a call was freed before the update, with no operator having read it."""
    if not (trace.operators and call.size_bytes and call.operation == "all_reduce"):
        return False
    hook_us = trace.gradients.start_us[trace.gradients.start_us.searchsorted(call.launch_us) - 1]
    hook, launch, deadline = blocks.event_at([hook_us, call.launch_us, update.start_us])
    young = np.arange(*blocks.born.searchsorted([hook, launch]))
    spare_bytes = blocks.size_bytes[young] - call.size_bytes
    fits = (spare_bytes >= 0) & (spare_bytes <= ROUNDING_BYTES * trace.has_kernels) & (blocks.freed[young] >= launch)
    if not fits.any() or not blocks.seen_freed[copy := young[fits][-1]] or blocks.freed[copy] >= deadline:
        return False
    calls, sizes = trace.operators.calls, {call.elements, *(one.elements for one in members)}
    life = slice(*calls.start_us.searchsorted(blocks.time_us[[blocks.born[copy], blocks.freed[copy]]], "right"))
    operators = (trace.operators.signatures[number] for number in set(calls.signature[life].tolist()))
    # Kineto leaves out the inputs of an operator on a long list of tensors.
    return all(
        one.name in _SCALING or (one.inputs and sizes.isdisjoint(tensor.elements for tensor in one.inputs))
        for one in operators
    )
