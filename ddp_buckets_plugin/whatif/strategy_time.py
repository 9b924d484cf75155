"""What ZeroRedundancyOptimizer, FSDP2 or another batch would add to the step that the planner replays for DDP."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.trace import Amounts
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.whatif.compute import PassWork
from ddp_buckets_plugin.whatif.hardware import CPU_TIME_ERROR, WorstCase
from ddp_buckets_plugin.whatif.memory.sharding import FsdpSetup
from ddp_buckets_plugin.whatif.planner import Planner
from ddp_buckets_plugin.whatif.replay import MeasuredPasses
from ddp_buckets_plugin.whatif.shards import Units

#: The host's work for FSDP2 in one pass, and for one of gloo's broadcasts: CPU times of jobs with tiny tensors.
_FSDP_UNIT_US = 5000.0
_FSDP_PARAMETER_US = 500.0
_GLOO_BROADCAST_US = 500.0
#: A unit is unpacked twice and its gradients are packed, where DDP only packs. Gloo also copies each message.
_FSDP_COPIES, _GLOO_COPIES = 3, 3


class Load(Struct, frozen=True):
    """How the work of a step differs from the run's."""

    added: PassWork = PassWork()
    #: As a multiple of the run's.
    passes: float = 1.0
    #: For a job that moves to FSDP2.
    sharding: FsdpSetup | None = None


class StrategyTime:
    def __init__(self, planner: Planner, units: Units, measured: PassWork) -> None:
        self._planner, self._units, self._measured = planner, units, measured
        trace, reduction = planner.trace, planner.reduction
        steady = set(planner.facts.table.steps if planner.facts.table else ())
        steps = [step for step in trace.steps if step.number in steady]
        #: All backward passes, with or without ``no_sync``. FSDP gathers and reduces in each.
        self.passes_per_step = sum(trace.steps[one.step].number in steady for one in reduction.passes) / max(
            len(steps), 1
        )
        updates = [one for one in trace.phases if one.kind == "optimizer"]
        updates = [one for one in updates if any(step.start_us <= one.start_us < step.end_us for step in steps)]
        self.updates_per_step = len(Intervals.of((one.start_us, one.end_us) for one in updates).start_us) / max(
            len(steps), 1
        )
        spans = (
            (one.device_start_us, one.device_end_us) if trace.has_kernels else (one.start_us, one.end_us)
            for one in updates
        )
        busy = Intervals.of((start, end) for start, end in spans if start is not None and end is not None)
        sending = Intervals.union(trace.communication.start_us, trace.communication.end_us)
        #: The optimizer's own work in a step.
        self.optimizer_us = (busy.length_us - busy.overlap_us(sending)) / max(len(steps), 1)

    def beyond_compute_us(self, settings: WhatIf, load: Load, worst: WorstCase | None = None) -> float:
        """Return the time that the strategy of ``settings`` adds to compute, under ``load``."""
        planner = self._planner
        if load.sharding:
            return (
                self._fsdp_waiting_us(settings, load, worst)
                + self._fsdp_work_us(load, worst)
                - planner.traffic_us(settings, worst, of_ddp=True)
            )
        total_us = 0.0
        for passes in (self._loaded(each, load) for each in planner.passes if not planner.refusal):
            total_us += passes.per_step * float(
                np.median(planner.replay(passes, settings, worst).finish_us - passes.end_us)
            )
        return total_us + self._broadcasts_us(settings, worst)

    def exposed_us(self, settings: WhatIf, load: Load) -> float:
        """Return all of the step's waiting for the link."""
        planner = self._planner
        # The run's traffic has the broadcasts of its own strategy.
        total_us = planner.traffic_us(settings) + self._broadcasts_us(settings, None)
        total_us -= self._broadcasts_us(replace(settings, strategy=planner.current.strategy), None)
        if load.sharding:
            return total_us + self._fsdp_waiting_us(settings, load, None) - planner.traffic_us(settings, of_ddp=True)
        for passes in (self._loaded(each, load) for each in planner.passes if not planner.refusal):
            played = planner.replay(passes, settings)
            total_us += passes.per_step * max(float(np.median(played.end_us[:, -1] - played.backward_end_us)), 0.0)
        return total_us

    def _loaded(self, passes: MeasuredPasses, load: Load) -> MeasuredPasses:
        """A job that accumulates without ``no_sync`` sends in each of its passes."""
        factor = max(1 + load.added.backward_us / _backward_us(passes), 0.0)
        sends_each = passes.per_step > max(self.updates_per_step, 1) and not self._planner.reduction.accumulates
        per_step = passes.per_step * (load.passes if sends_each else 1)
        return replace(passes, ready_us=factor * passes.ready_us, end_us=factor * passes.end_us, per_step=per_step)

    def _broadcasts_us(self, settings: WhatIf, worst: WorstCase | None) -> float:
        """After each update, every parameter is sent by its owner in a call of its own."""
        if settings.strategy != "zero_redundancy":
            return 0.0
        fabric = self._planner.hardware.fabric(settings, worst)
        calls_us = fabric.time_us("broadcast", self._units.rows * self._units.row_bytes)
        return self.updates_per_step * float(
            (calls_us + _GLOO_BROADCAST_US * (fabric.on_gloo and fabric.ranks > 1)).sum()
        )

    def _fsdp_work_us(self, load: Load, worst: WorstCase | None) -> float:
        assert load.sharding
        hardware, units = self._planner.hardware, self._units
        copies = (_FSDP_COPIES + _GLOO_COPIES * hardware.on_gloo) * load.sharding.gathered_ratio - 1
        copying_us = copies * (hardware.copy_us_per_byte or 0.0) * (units.total_bytes + units.frozen_bytes.sum())
        python_us = _FSDP_UNIT_US * (len(units.first) + 1) + _FSDP_PARAMETER_US * len(units.rows)
        # On a GPU the kernels hide the host's work. Where they would not, `Scaler.why_no_time` refuses to give a time.
        pass_us = copying_us + python_us * hardware.on_cpu * (1 + CPU_TIME_ERROR * (worst == "contention"))
        return float(self.passes_per_step * load.passes * pass_us)

    def _fsdp_waiting_us(self, settings: WhatIf, load: Load, worst: WorstCase | None) -> float:
        assert load.sharding
        fabric, ratio = self._planner.hardware.fabric(settings, worst), load.sharding.gathered_ratio
        trained = np.append(*self._units.gathered_bytes(fabric.ranks)) * ratio
        gathered = trained + self._units.frozen_bytes * ratio
        gather_us = fabric.time_us("all_gather", gathered) * (gathered > 0)
        reduce_us = fabric.time_us("reduce_scatter", trained) * (trained > 0)
        passes = self.passes_per_step * load.passes
        reducing = min(passes, self.updates_per_step or passes) if load.sharding.reduces_once else passes
        sending_us, keeping_us = (self._pass_wait_us(gather_us, each, load) for each in (reduce_us, 0 * reduce_us))
        return reducing * sending_us + (passes - reducing) * keeping_us

    def _pass_wait_us(self, gather_us: Amounts, reduce_us: Amounts, load: Load) -> float:
        """The arrays have an entry for each unit, and then the root."""
        units = self._units
        # The root stays gathered between the passes, and nothing can hide either of its calls.
        waiting_us, gather_us, reduce_us = float(gather_us[-1] + reduce_us[-1]), gather_us[:-1], reduce_us[:-1]
        if self._planner.hardware.on_cpu or not len(units.first):
            # Without streams, each call holds up the one thread.
            return waiting_us + float((2 * gather_us + reduce_us).sum())
        passes = max(self._planner.passes, key=lambda each: each.ready_us.shape[1])
        # Only DDP marks its forward pass.
        forward_us, backward_us = float(np.median(passes.start_us)) or self._measured.forward_us, _backward_us(passes)
        edges_us = np.median(np.column_stack((passes.start_us, passes.ready_us)), axis=0)
        edges_us = edges_us[np.minimum(np.append(units.first[0], units.end), len(edges_us) - 1)]
        lead, shares = float(edges_us[0] - np.median(passes.start_us)) / backward_us, np.diff(edges_us) / backward_us
        forward_us, backward_us = forward_us + load.added.forward_us, backward_us + load.added.backward_us
        waiting_us += _pipeline_wait_us(shares[::-1] * forward_us, gather_us[::-1], 0 * reduce_us, 0.0)
        return waiting_us + _pipeline_wait_us(shares * backward_us, gather_us, reduce_us, lead * backward_us)


def _pipeline_wait_us(work_us: Amounts, gather_us: Amounts, reduce_us: Amounts, lead_us: float) -> float:
    """Units compute in turn. As one begins, the next is gathered; as it ends, it is reduced. The link takes one call
    at a time, and the first gather has a start of ``lead_us``.
    """
    device_us = 0.0
    link_us = arrived_us = float(gather_us[0]) - lead_us
    for work, following, reduce in zip(
        work_us.tolist(), [*gather_us[1:].tolist(), 0.0], reduce_us.tolist(), strict=True
    ):
        start_us = max(device_us, arrived_us)
        arrived_us, device_us = max(link_us, start_us) + following, start_us + work
        link_us = max(arrived_us, device_us) + reduce
    return link_us - float(work_us.sum())


def _backward_us(passes: MeasuredPasses) -> float:
    return max(float(np.median(passes.end_us - passes.start_us)), 1.0)
