"""What a run says about the layout and the step time under other settings."""

import math
import statistics

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.analysis.buckets.rebucket import PlannedBucket, rebucket
from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.planning.cost import LinkCost, bus_gbit, fit_cost, nominal_cost
from ddp_buckets_plugin.analysis.planning.passes import measure_passes
from ddp_buckets_plugin.analysis.planning.rates import measure_copying, measure_transfers
from ddp_buckets_plugin.analysis.planning.replay import Conditions, Layout, Passes, Replay, replay
from ddp_buckets_plugin.analysis.planning.settings import current_settings, limits_of
from ddp_buckets_plugin.analysis.planning.validity import why_not_replayable
from ddp_buckets_plugin.analysis.statistics import median_of
from ddp_buckets_plugin.model.columns import Times
from ddp_buckets_plugin.schema.buckets import Bucket
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.schema.report import RunReport

#: The size of the job that a trace of one process is planned for. From 8 on, the ring's traffic hardly grows.
ASSUMED_RANKS = 8

#: Gloo has two worker threads; NCCL has one stream.
_GLOO_CHANNELS = 2
#: Latencies that are high but common, for the uncertainty alone.
_HIGH_LATENCY_US = {"gloo": 3000.0, "other": 200.0}
#: Without every rank's trace, a transfer's time may still hold waiting.
_RATE_DOUBT_WITH_RANKS_MISSING = 0.3
#: The share of any change that the replay may miss, chiefly since compute slows while it overlaps a transfer.
_UNMODELLED_SHARE = 0.2
#: A compressing hook reads and writes a bucket twice, each time three quarters of the bytes that a copy does.
_COPIES_TO_COMPRESS = 1.5
#: The share of the step by which the replay of the run's own settings may miss what happened.
_LARGEST_MISS = 0.25


class Estimate(Struct, frozen=True):
    change_us: float
    uncertainty_us: float


class Planner:
    """Measures a run once and remembers layouts, so that each further question is quick."""

    def __init__(self, evidence: Evidence, report: RunReport) -> None:
        rank = evidence.reference_rank
        self.trace, self.reduction = evidence.run.traces[rank], evidence.reductions[rank]
        self.report = report
        #: False for one process, whose step holds no transfers yet.
        self.has_peers = self.reduction.is_ddp and report.world_size != 1
        self.ranks = (report.world_size if self.has_peers else None) or ASSUMED_RANKS
        self.ranks_missing = self.has_peers and sum(t.complete for t in evidence.run.traces.values()) < self.ranks
        self.on_gloo = self.has_peers and not self.trace.has_kernels
        self.steps_us = [step.duration_us for step in report.steps if step.steady and step.duration_us]
        self.step_us = median_of(self.steps_us)
        self.passes = measure_passes(evidence)
        self.copy_us_per_byte = measure_copying(evidence)
        self.cost = self._fit_cost(evidence)
        link_gbit = evidence.assumptions.link_gbit or (bus_gbit(self.cost, self.ranks) if self.cost else None)
        self.current = replace(current_settings(self.trace, self.reduction, report), link_gbit=link_gbit)
        self._own_layout = Layout.of(self.reduction.buckets)
        self._layouts: dict[tuple[int, ...], Layout | None] = {}
        self._refusal = why_not_replayable(evidence, report) or self._why_no_passes() or self._why_unfaithful()

    def keeps_layout(self, settings: WhatIf) -> bool:
        """Whether these are the run's own limits, which need not be known for that."""
        if not self.reduction.buckets:
            return False
        if self.current.bucket_cap_mb is None:
            return settings.bucket_cap_mb is None
        return limits_of(settings) == limits_of(self.current)

    def buckets(self, settings: WhatIf) -> tuple[Bucket, ...] | None:
        if self.keeps_layout(settings):
            return self.report.buckets.observed
        planned = rebucket(self.trace, self.reduction, limits_of(settings))
        self._remember(limits_of(settings), planned)
        return tuple(each.bucket for each in planned) if planned else None

    def layout(self, settings: WhatIf) -> Layout | None:
        if self.keeps_layout(settings):
            return self._own_layout
        limits = limits_of(settings)
        if limits not in self._layouts:
            self._remember(limits, rebucket(self.trace, self.reduction, limits))
        return self._layouts[limits]

    def why_no_time(self, settings: WhatIf) -> str | None:
        if self._refusal is None and self.cost is None and settings.link_gbit is None:
            return "The run has no timed transfer to learn the link's speed from. Give that speed (`--link-gbit`)."
        return self._refusal

    def estimate(self, settings: WhatIf, against: WhatIf | None = None) -> Estimate | None:
        """Return the change in step time from the measured step, or from the step under ``against``."""
        if self.why_no_time(settings) or self.layout(settings) is None:
            return None
        baseline = against or (self.current if self.has_peers else None)

        def changes_us(slow: bool = False, laggy: bool = False) -> list[Times]:
            return [
                passes.per_step
                * (self._finish_us(passes, settings, slow, laggy) - self._finish_us(passes, baseline, slow, laggy))
                for passes in self.passes
            ]

        def total_us(changes: list[Times]) -> float:
            return sum(float(np.median(each)) for each in changes)

        likely = changes_us()
        change_us = total_us(likely)
        doubts_us = (
            total_us(changes_us(slow=True)) - change_us,
            total_us(changes_us(laggy=True)) - change_us,
            change_us * _UNMODELLED_SHARE,
            *(float(each.std()) / math.sqrt(len(each)) for each in likely),
        )
        return Estimate(change_us, math.hypot(*doubts_us))

    def replay(self, passes: Passes, settings: WhatIf, slow: bool = False, laggy: bool = False) -> Replay:
        """``slow`` and ``laggy`` take the rate and the latency at the bad end of what the run allows."""
        layout = self.layout(settings)
        assert layout is not None
        cost = self.cost or nominal_cost(settings.link_gbit or 0, self.ranks)
        # A new link is taken to reach the same share of its speed as the measured one.
        speedup = (settings.link_gbit or 1) / (self.current.link_gbit or 1) if self.cost else 1
        latency_us = cost.latency_us or 0.0
        high_latency_us = max(2 * latency_us, _HIGH_LATENCY_US["gloo" if self.on_gloo else "other"])
        copies = (not settings.bucket_views) + _COPIES_TO_COMPRESS * bool(settings.compress)
        conditions = Conditions(
            latency_us=high_latency_us if laggy else latency_us,
            us_per_byte=cost.us_per_byte / speedup * (1 + cost.rate_doubt * slow),
            channels=_GLOO_CHANNELS if self.on_gloo else 1,
            compress=bool(settings.compress),
            copy_us_per_byte=copies * (self.copy_us_per_byte or 0.0),
        )
        return replay(passes, layout, conditions)

    @property
    def noise_us(self) -> float:
        """The least change worth acting on: the standard error of the step time, and at least 1% of it."""
        count = len(self.steps_us)
        error_us = statistics.stdev(self.steps_us) / math.sqrt(count) if count > 1 else 0.0
        return max(error_us, (self.step_us or 0) / 100)

    def _remember(self, limits: tuple[int, ...], planned: list[PlannedBucket] | None) -> None:
        self._layouts[limits] = Layout.of([each.contents for each in planned]) if planned else None

    def _finish_us(self, passes: Passes, settings: WhatIf | None, slow: bool, laggy: bool) -> Times:
        return passes.end_us if settings is None else self.replay(passes, settings, slow, laggy).finish_us

    def _fit_cost(self, evidence: Evidence) -> LinkCost | None:
        cost = fit_cost(measure_transfers(evidence, self.on_gloo)) if self.has_peers else None
        if cost is not None and self.ranks_missing:
            return replace(cost, rate_doubt=max(cost.rate_doubt, _RATE_DOUBT_WITH_RANKS_MISSING))
        return cost

    def _why_no_passes(self) -> str | None:
        if self.passes and self.step_us and (self.reduction.buckets or not self.reduction.is_ddp):
            return None
        return "The window has no steady backward pass with ready times. Profile a few steps after the third."

    def _why_unfaithful(self) -> str | None:
        """Replay the run's own settings: what cannot reproduce the run cannot predict a change to it."""
        if self.cost is None or not self._own_layout.last_gradient.any():
            return None
        for passes in self.passes:
            misses_us = self.replay(passes, self.current).end_us[:, -1] - passes.arrived_us
            miss_us = median_of(float(miss) for miss in misses_us if not np.isnan(miss)) or 0.0
            if abs(miss_us) > _LARGEST_MISS * (self.step_us or 0):
                return (
                    "A replay of the run's own settings misses the last bucket's arrival by more than a quarter of "
                    "the step, so something other than size and ready time decides when buckets arrive: a rank "
                    "whose trace is missing, other traffic or a busy host."
                )
        return None
