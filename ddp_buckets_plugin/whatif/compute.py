"""What another batch, length, checkpointing or FSDP2's mixed precision would do to the compute of a pass.

Only the run's own kernels are scaled, repeated or left out. Waiting and idle time stay as they are.
"""

import numpy as np
from msgspec import Struct

from ddp_buckets_plugin.model.causes import BACKWARD, FORWARD, INPUT, LONG_US
from ddp_buckets_plugin.model.columns import take
from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.operators import OperatorCalls
from ddp_buckets_plugin.model.trace import Flags, Indices, Times, Trace
from ddp_buckets_plugin.rank.memory.categories import inside, label_spans
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.whatif.memory.checkpointing import recomputed_calls
from ddp_buckets_plugin.whatif.memory.fitter import Fitter
from ddp_buckets_plugin.whatif.memory.variants import Variants
from ddp_buckets_plugin.whatif.planner import Planner

#: With fewer kernels than this ahead of it, a launch does not wait for room in CUDA's queue.
_SHORT_QUEUE = 512
#: FSDP2's Python for one unit and pass costs the host about as much as this many launches. This enters no predicted
#: time. It only decides whether the host would set the pace, in which case no time is given.
_UNIT_LAUNCHES = 80


class PassWork(Struct, frozen=True):
    forward_us: float = 0.0
    backward_us: float = 0.0

    @property
    def total_us(self) -> float:
        return self.forward_us + self.backward_us


class _Kernels(Struct, frozen=True, kw_only=True):
    """Those of one step's passes. On the CPU, its operators."""

    #: A share of the compute of its phase.
    share: Times
    in_backward: Flags
    #: Whether it works on weights and their gradients, or else on scores, whose number is the length's square.
    is_fixed: Flags
    is_square: Flags
    #: Whether it works on a score for each pair of samples.
    is_pairwise: Flags
    #: Fused attention has no scores in memory, and its time grows with the length or up to its square.
    is_fused: Flags
    is_cast: Flags
    #: Whether a checkpoint repeats it, or would.
    is_recomputed: Flags


class Compute:
    def __init__(self, planner: Planner, fitter: Fitter) -> None:
        self._fitter, table = fitter, planner.facts.table
        #: Of the rank that computes longest. None where the trace does not time it.
        self.measured: PassWork | None = None
        if (
            table
            and planner.trace.complete
            and table.passes.any()
            and (planner.trace.has_kernels or planner.trace.header.backend != "nccl")
        ):
            by_rank = table.by_phase(lambda key: key.cause == "compute" and not key.is_left_over).sum(axis=1)
            by_rank /= np.maximum(table.passes.sum(axis=1), 1)[:, None]
            # What runs before the model, such as a frozen teacher or encoder, follows the batch too.
            by_rank[:, FORWARD] += by_rank[:, INPUT]
            self.measured = PassWork(*max(by_rank[:, [FORWARD, BACKWARD]].tolist(), key=sum))
        self._kernels = _kernels(fitter.variants) if fitter.variants and fitter.variants.step else None
        #: The kernels between a step's last pass and its update, such as those that clip the gradients.
        self.clipping_us = 0.0
        if planner.trace.has_kernels and fitter.variants and (step := fitter.variants.step):
            work = fitter.variants.trace.compute
            clips = (step.passes[-1].end_us < work.launch_us) & (work.launch_us < step.update_us[0])
            self.clipping_us = float((work.end_us - work.start_us)[clips].sum())
        self._launch_us = _launch_us(planner.trace)
        self._launches = len(planner.trace.compute.launch_us) / max(len(planner.reduction.passes), 1)

    def change(self, settings: WhatIf, fused_power: int = 2) -> PassWork:
        """Return what the settings add to each pass, if fused attention follows that power of the length."""
        fitter, kernels, measured = self._fitter, self._kernels, self.measured or PassWork()
        scaling = fitter.scaling(settings)
        if kernels is None:
            growth = scaling.batch * scaling.length**fused_power - 1  # Any kernel may be attention's.
            return PassWork(growth * measured.forward_us, growth * measured.backward_us)
        before_us = kernels.share * np.where(kernels.in_backward, measured.backward_us, measured.forward_us)
        power = np.where(kernels.is_fused, fused_power, 1 + kernels.is_square)
        after_us = before_us * np.where(
            kernels.is_fixed, 1, scaling.batch ** (1 + kernels.is_pairwise) * scaling.length**power
        )
        turn = self._turn(settings) * kernels.is_recomputed
        if (sharding := fitter.sharding(settings)) and sharding.gathered_ratio < 1:
            # Of autocast's casts only the weights' stay, each on a shard: for both gathers, and after the reduction.
            reductions = ~kernels.is_recomputed / ((settings.accumulation or 1) if sharding.reduces_once else 1)
            casts = np.where(kernels.in_backward, reductions, 2) * kernels.is_fixed / sharding.ranks
            after_us, turn = after_us * np.where(kernels.is_cast, casts, 1), turn * ~kernels.is_cast
        change_us = after_us - before_us
        return PassWork(
            float(change_us[~kernels.in_backward].sum()),
            float(change_us[kernels.in_backward].sum() + (turn * after_us).sum()),
        )

    def launching_us(self, settings: WhatIf) -> float:
        """Return the time that the host needs to launch a pass."""
        recomputed = float(self._kernels.is_recomputed.mean()) if self._kernels else 0.0
        units = len(self._fitter.units.first) + 1 if self._fitter.sharding(settings) else 0
        return self._launch_us * (self._launches * (1 + self._turn(settings) * recomputed) + _UNIT_LAUNCHES * units)

    def _turn(self, settings: WhatIf) -> int:
        return bool(settings.checkpointing) - bool(self._fitter.current.checkpointing)


def _launch_us(trace: Trace) -> float:
    """Return the host's time from one launch to the next, where nothing held it up."""
    launch_us = np.sort(trace.compute.launch_us[~np.isnan(trace.compute.launch_us)])
    queued = np.arange(len(launch_us)) - np.sort(trace.compute.end_us).searchsorted(launch_us)
    gaps_us = np.diff(launch_us)[queued[1:] < _SHORT_QUEUE]
    gaps_us = gaps_us[gaps_us < LONG_US]
    return float(gaps_us.mean()) if trace.has_kernels and len(gaps_us) else 0.0


def _kernels(variants: Variants) -> _Kernels | None:
    trace, step = variants.trace, variants.step
    assert step
    operators = step.operators
    if trace.has_kernels:
        launch_us, length_us = trace.compute.launch_us, trace.compute.end_us - trace.compute.start_us
    elif operators:
        launch_us, length_us = (
            (operators.calls.start_us + operators.calls.end_us) / 2,
            operators.calls.end_us - operators.calls.start_us,
        )
    else:
        return None
    is_own = inside(Intervals.of((one.start_us, one.end_us) for one in step.passes), launch_us)
    launch_us, length_us = launch_us[is_own], length_us[is_own]
    in_backward = inside(Intervals.of((one.backward_us, one.end_us) for one in step.passes), launch_us)
    totals_us = np.bincount(in_backward, length_us, 2)
    if not totals_us.all():
        return None
    is_fixed = _moves_weights(trace, launch_us)
    is_square, is_pairwise, is_cast, is_recomputed = np.zeros((4, len(launch_us)), bool)
    is_fused = ~is_fixed
    if operators:
        call, blocks = operators.calls.around(launch_us), step.blocks
        family = np.array([*(one.family for one in operators.signatures), ""])[np.r_[operators.calls.signature, -1]]
        is_square = np.isin(call, blocks["call"][blocks["length_power"] == 2])
        is_pairwise = np.isin(call, blocks["call"][blocks["batch_power"] == 2])
        is_fused = (family[call] == "attention") & ~is_square
        cast = _signatures_at(operators.casts, launch_us)
        is_fixed |= np.isin(cast, blocks["cast"][(blocks["batch_power"] == 0) & (blocks["cast"] >= 0)])
        # Those that the model's own code makes stay in any precision.
        is_cast = (cast >= 0) & (family[np.where(in_backward, take(operators.maker, call, -1), call)] != "cast")
        if variants.checkpointing:
            is_recomputed = take(operators.recomputation, call, -1) >= 0
        else:
            is_recomputed = np.isin(
                call, [one for layer in variants.layers for one in recomputed_calls(operators, layer)]
            )
    return _Kernels(
        share=length_us / totals_us[in_backward.astype(np.intp)],
        in_backward=in_backward,
        is_fixed=is_fixed,
        is_square=is_square,
        is_pairwise=is_pairwise,
        is_fused=is_fused,
        is_cast=is_cast,
        is_recomputed=is_recomputed,
    )


def _moves_weights(trace: Trace, launch_us: Times) -> Flags:
    """Say which kernels accumulate gradients, or copy them or the parameters for DDP or FSDP."""
    spans = [Intervals.union(table.start_us, table.end_us) for table in (trace.gradients, trace.reducer)]
    spans += [label_spans(trace, kind) for kind in ("gather", "unpack", "reduce")]
    return np.asarray(np.any([inside(each, launch_us) for each in spans], axis=0))


def _signatures_at(calls: OperatorCalls, time_us: Times) -> Indices:
    return take(calls.signature, calls.around(time_us), -1)
