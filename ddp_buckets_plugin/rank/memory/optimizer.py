"""The size of the optimizer's state, from the operators that its step ran and the parameters that they changed."""

import math
from bisect import bisect_right
from collections import defaultdict
from itertools import chain

from msgspec.structs import replace

from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.tensor import ELEMENT_BYTES, Tensor, size_in_bytes
from ddp_buckets_plugin.model.trace import Trace, Update
from ddp_buckets_plugin.strategies.strategy import Figure, TensorMemory

#: Tensors kept for each parameter, by optimizers whose operators could be taken for another's.
_BY_CLASS = {"adadelta": 2, "adamax": 2, "rprop": 2, "adagrad": 1, "asgd": 1, "muon": 1, "lion": 1}
#: Their state is factored, quantised or a history, so it is no multiple of the parameters.
_IRREGULAR = ("adafactor", "lbfgs", "8bit", "4bit", "fp8", "shampoo", "soap", "galore", "sparse")
#: All that SGD runs: with weight decay, momentum, or ``maximize``.
_PLAIN_VERBS = {"add", "sub", "mul", "neg", "clone"}
#: Updates, each with the name of its optimizer.
_Round = tuple[tuple[str, Update], ...]
_COUNT_WORDS = {0: "no tensor", 1: "one tensor", 2: "two tensors", 3: "three tensors"}


def derive_optimizer_state(trace: Trace, reduction: Reduction, parameter_bytes: int | None) -> Figure | None:
    """Return None if the window has no optimizer step. ``parameter_bytes`` is what the rank holds, if that is known."""
    labels = {phase.start_us: phase.label or "" for phase in trace.phases if phase.kind == "optimizer"}
    if not trace.updates or not trace.has_shapes:
        return None
    trained, shards = [slot.tensor for slot in reduction.parameters], reduction.shards
    # A script that writes to its 16-bit weights after each update may have updated float32 copies of them.
    if not shards and trace.follow_ups_us and any(ELEMENT_BYTES.get(one.dtype or "") == 2 for one in trained):
        return Figure(None, Reason.STATE_OF_COPIES)
    if shards and shards.updated_bytes == 0 and shards.owned_bytes:
        return Figure(0, Reason.NOTHING_TO_UPDATE)
    if shards and shards.updated_dtype:
        trained = [Tensor(tensor.shape, shards.updated_dtype) for tensor in trained]
    held_bytes = shards.updated_bytes if shards else min(sum(t.size_bytes or 0 for t in trained), parameter_bytes or 0)
    if not shards and any("ZeroRedundancy" in label for label in labels.values()):
        held_bytes = None
    found = [_of_round(updates, trained, held_bytes) for updates in _rounds(trace, reduction, labels)]
    if known := [figure for figure in found if figure]:
        return max(known, key=lambda figure: figure.size_bytes or 0)
    return Figure(None, Reason.STATE_NOT_DERIVED)


def without_offloaded(tensors: TensorMemory, trace: Trace) -> TensorMemory:
    """An optimizer that launches no kernel has its state on the host. Under FSDP, so are the shards that it updates."""
    launched = {phase.kind for phase in trace.phases if phase.device_start_us is not None}
    computes = any(update.verbs for update in trace.updates)
    if not (trace.complete and computes and "backward" in launched) or "optimizer" in launched:
        return tensors
    on_host = Figure(0, Reason.OFFLOADED)
    if trace.marks.labels:
        tensors = replace(tensors, parameters=on_host, gradients=on_host, notes=())
    return replace(tensors, optimizer=on_host, notes=(*tensors.notes, on_host.note))


def with_master_copy(state: Figure, reduction: Reduction) -> Figure:
    """DeepSpeed and Megatron update a copy of their share of the parameters. Offloaded state takes it along."""
    if not (state.size_bytes and reduction.shards and reduction.shards.master_bytes):
        return state
    note = f"{state.note} That includes the float32 copy of the parameters that it updates."
    return Figure(state.size_bytes + reduction.shards.master_bytes, note, state.source)


def _rounds(trace: Trace, reduction: Reduction, labels: dict[float, str]) -> list[_Round]:
    """Return the different sets of updates that each hold all of the job's optimizers.

    Usually those follow one backward pass. A GAN's models each have a pass of their own, perhaps not in every step.
    """
    backward_ends_us = [phase.end_us for phase in trace.phases if phase.kind == "backward"]
    by_pass: dict[int, _Round] = defaultdict(tuple)
    for update in trace.updates:
        untimed = replace(update, start_us=0.0, end_us=0.0)
        by_pass[bisect_right(backward_ends_us, update.end_us)] += ((labels.get(update.start_us, ""), untimed),)
    rounds = list(dict.fromkeys(by_pass.values()))
    counts = (one.end_gradient - one.first_gradient for one in reduction.passes)
    takes_turns = any(count < len(reduction.parameters) for count in counts)
    return [tuple(chain(*rounds))] if takes_turns else rounds


def _of_round(updates: _Round, trained: list[Tensor], held_bytes: int | None) -> Figure | None:
    """``held_bytes`` is the most that the updates change."""
    counts = [_tensors_per_parameter(label.lower(), dict(update.verbs)) for label, update in updates]
    known = [count for count in counts if count is not None]
    if len(known) < len(counts):
        return None
    trained_bytes = sum(tensor.size_bytes or 0 for tensor in trained)
    sizes = [size for _, update in updates if (size := _changed_bytes(update, trained))]
    names = " and ".join(dict.fromkeys(label for label, _ in updates))
    # Some optimizers run the operator that is counted twice for each parameter.
    if len(sizes) == len(updates) and (sum(sizes) <= trained_bytes or not trained_bytes):
        size_bytes = sum(count * size for count, size in zip(known, sizes, strict=True))
    elif len(set(known)) == 1 and held_bytes:
        size_bytes = known[0] * held_bytes
    else:
        return None
    kept = f"{_COUNT_WORDS[known[0]]} for each parameter" if len(set(known)) == 1 else "these tensors"
    return Figure(size_bytes, f"The operators of {names} show that it keeps {kept}.")


def _tensors_per_parameter(label: str, verbs: dict[str, int]) -> int | None:
    if label == "fusedadam":  # Its one kernel has no operator.
        return 2
    if not verbs or any(word in label for word in _IRREGULAR):
        return None
    if label in _BY_CLASS:
        return _BY_CLASS[label]
    if label == "rmsprop":
        # It scales its average, and its momentum if it has one. Only the centred form interpolates.
        return 1 + ("lerp" in verbs) + (verbs.get("mul", 0) > verbs.get("addcmul", 0))
    if verbs.keys() & {"fused_adam", "fused_adamw"} or ("addcmul" in verbs and ("lerp" in verbs or "adam" in label)):
        return 2 + ("maximum" in verbs)
    if "fused_sgd" in verbs:
        return None
    if label == "sgd" or (verbs.keys() <= _PLAIN_VERBS and "zeroredundancy" in label):
        # The first step copies the gradient into the momentum, and the later ones scale it.
        return int("mul" in verbs or "clone" in verbs)
    return None


def _changed_bytes(update: Update, trained: list[Tensor]) -> int | None:
    if not update.shapes or not trained:
        return None
    dtypes = {tensor.shape: tensor.dtype for tensor in trained}
    usual = max(trained, key=lambda tensor: tensor.elements).dtype
    total = 0
    for shape, count in update.shapes:
        size_bytes = None if shape is None else size_in_bytes(math.prod(shape), dtypes.get(shape, usual))
        if size_bytes is None:
            return None
        # A count of steps is updated like a parameter.
        total += count * size_bytes if shape or shape in dtypes else 0
    return total
