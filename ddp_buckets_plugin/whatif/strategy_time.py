"""What ZeroRedundancyOptimizer, FSDP2 or another batch would add to the step that the planner replays for DDP."""

import numpy as np
from msgspec.structs import replace

from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.trace import Amounts
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.whatif.hardware import WorstCase
from ddp_buckets_plugin.whatif.planner import Planner
from ddp_buckets_plugin.whatif.replay import MeasuredPasses
from ddp_buckets_plugin.whatif.shards import Units

#: The host's work for FSDP2 in one pass, and for one of gloo's broadcasts: CPU times of jobs with tiny tensors.
_FSDP_UNIT_US = 5000.0
_FSDP_PARAMETER_US = 500.0
_GLOO_BROADCAST_US = 500.0
#: A unit is unpacked for each pass. Gloo also copies each of its three messages.
_FSDP_COPIES, _GLOO_COPIES = 2, 3
#: A forward pass takes about this share of its backward pass.
_FORWARD_SHARE = 0.5


class StrategyTime:
    def __init__(self, planner: Planner, units: Units) -> None:
        self._planner, self._units = planner, units
        trace, reduction = planner.trace, planner.reduction
        steady = set(planner.facts.table.steps if planner.facts.table else ())
        steps = [step for step in trace.steps if step.number in steady]
        #: All backward passes, with or without ``no_sync``. FSDP gathers and reduces in each.
        self._passes_per_step = sum(trace.steps[one.step].number in steady for one in reduction.passes) / max(
            len(steps), 1
        )
        updates = [one for one in trace.phases if one.kind == "optimizer"]
        updates = [one for one in updates if any(step.start_us <= one.start_us < step.end_us for step in steps)]
        self._updates_per_step = len(Intervals.of((one.start_us, one.end_us) for one in updates).start_us) / max(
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

    @property
    def compute_us(self) -> float:
        """The forward and backward passes of a step."""
        groups = self._planner.passes
        repeats = self._passes_per_step / sum(passes.per_step for passes in groups)
        return repeats * sum(passes.per_step * sum(_forward_and_backward_us(passes)) for passes in groups)

    def beyond_compute_us(self, settings: WhatIf, factor: float, worst: WorstCase | None = None) -> float:
        """Return the time that the strategy of ``settings`` adds to compute, with ``factor`` times the batch."""
        planner = self._planner
        if settings.strategy == "fsdp2":
            return (
                self._fsdp_waiting_us(settings, factor, worst)
                + self._fsdp_work_us(worst)
                - planner.traffic_us(settings, worst, of_ddp=True)
            )
        total_us = 0.0
        for passes in (_stretched(each, factor) for each in planner.passes if not planner.refusal):
            total_us += passes.per_step * float(
                np.median(planner.replay(passes, settings, worst).finish_us - passes.end_us)
            )
        return total_us + self._broadcasts_us(settings, worst)

    def exposed_us(self, settings: WhatIf, factor: float) -> float:
        """Return all of the step's waiting for the link."""
        planner = self._planner
        # The run's traffic has the broadcasts of its own strategy.
        total_us = planner.traffic_us(settings) + self._broadcasts_us(settings, None)
        total_us -= self._broadcasts_us(replace(settings, strategy=planner.current.strategy), None)
        if settings.strategy == "fsdp2" != planner.current.strategy:
            return total_us + self._fsdp_waiting_us(settings, factor, None) - planner.traffic_us(settings, of_ddp=True)
        for passes in (_stretched(each, factor) for each in planner.passes if not planner.refusal):
            played = planner.replay(passes, settings)
            total_us += passes.per_step * max(float(np.median(played.end_us[:, -1] - played.backward_end_us)), 0.0)
        return total_us

    def _broadcasts_us(self, settings: WhatIf, worst: WorstCase | None) -> float:
        """After each update, every parameter is sent by its owner in a call of its own."""
        if settings.strategy != "zero_redundancy":
            return 0.0
        fabric = self._planner.hardware.fabric(settings, worst)
        calls_us = fabric.time_us("broadcast", self._units.rows * self._units.row_bytes)
        return self._updates_per_step * float(
            (calls_us + _GLOO_BROADCAST_US * (fabric.on_gloo and fabric.ranks > 1)).sum()
        )

    def _fsdp_work_us(self, worst: WorstCase | None) -> float:
        hardware, units = self._planner.hardware, self._units
        copies = _FSDP_COPIES + _GLOO_COPIES * hardware.on_gloo
        copying_us = copies * (hardware.copy_us_per_byte or 0.0) * units.total_bytes
        python_us = _FSDP_UNIT_US * (len(units.first) + 1) + _FSDP_PARAMETER_US * len(units.rows)
        # On a GPU, kernels hide the host's work unless the host is the slower of the two.
        return self._passes_per_step * (copying_us + python_us * (hardware.on_cpu + 0.25 * (worst == "contention")))

    def _fsdp_waiting_us(self, settings: WhatIf, factor: float, worst: WorstCase | None) -> float:
        hardware, units = self._planner.hardware, self._units
        fabric = hardware.fabric(settings, worst)
        sizes, root_bytes = units.gathered_bytes(fabric.ranks)
        sizes = np.append(sizes, root_bytes)
        gather_us, reduce_us = (fabric.time_us(name, sizes) * (sizes > 0) for name in ("all_gather", "reduce_scatter"))
        # The root stays gathered between the passes, and nothing can hide either of its calls.
        waiting_us = float(gather_us[-1] + reduce_us[-1])
        if hardware.on_cpu or not len(units.first):
            # Without streams, each call holds up the one thread.
            return self._passes_per_step * (waiting_us + float((2 * gather_us + reduce_us)[:-1].sum()))
        passes = max(self._planner.passes, key=lambda each: each.ready_us.shape[1])
        forward_us, backward_us = _forward_and_backward_us(passes)
        edges_us = np.median(np.column_stack((passes.start_us, passes.ready_us)), axis=0)
        edges_us = edges_us[np.minimum(np.append(units.first[0], units.end), len(edges_us) - 1)]
        lead_us, work_us = factor * float(edges_us[0] - np.median(passes.start_us)), factor * np.diff(edges_us)
        gather_us, reduce_us = gather_us[:-1], reduce_us[:-1]
        waiting_us += _pipeline_wait_us(work_us[::-1] * forward_us / backward_us, gather_us[::-1], 0 * reduce_us, 0.0)
        return self._passes_per_step * (waiting_us + _pipeline_wait_us(work_us, gather_us, reduce_us, lead_us))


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


def _forward_and_backward_us(passes: MeasuredPasses) -> tuple[float, float]:
    """Only DDP marks its forward pass."""
    backward_us = max(float(np.median(passes.end_us - passes.start_us)), 1.0)
    return float(np.median(passes.start_us)) or _FORWARD_SHARE * backward_us, backward_us


def _stretched(passes: MeasuredPasses, factor: float) -> MeasuredPasses:
    return replace(passes, ready_us=factor * passes.ready_us, end_us=factor * passes.end_us)
