"""What a run says about the layout and the step time under other settings."""

import math
import statistics
from typing import get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.analysis.buckets.rebucket import PlannedBucket, can_predict, rebucket
from ddp_buckets_plugin.analysis.comparison.noise import LEAST_NOISE
from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.planning.hardware import Doubt, measure_hardware
from ddp_buckets_plugin.analysis.planning.passes import measure_passes
from ddp_buckets_plugin.analysis.planning.replay import Layout, Passes, Replay, replay, without_drag
from ddp_buckets_plugin.analysis.planning.settings import current_settings, limits_of
from ddp_buckets_plugin.analysis.planning.validity import why_not_replayable, why_unfaithful
from ddp_buckets_plugin.analysis.statistics import median_of
from ddp_buckets_plugin.model.columns import Times
from ddp_buckets_plugin.schema.buckets import Bucket
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.schema.report import RunReport

#: The share of any change that is put down to what the replay leaves out.
_UNMODELLED_SHARE = 0.2
#: One step shows no scatter, so this share of it stands in.
_NOISE_OF_ONE_STEP = 0.03
_NO_PASSES = "The window has no steady backward pass with ready times. Profile a few steps after the third."
_NO_LINK = "The run has no timed transfer to learn the link's speed from. Give that speed (`--link-gbit`)."


class Estimate(Struct, frozen=True):
    change_us: float
    uncertainty_us: float


class Planner:
    """Measures a run once and remembers layouts, so that each further question is quick."""

    def __init__(self, evidence: Evidence, report: RunReport) -> None:
        rank = evidence.reference_rank
        self.trace, self.reduction, self.report = evidence.run.traces[rank], evidence.reductions[rank], report
        #: False for one process, whose step holds no transfers yet.
        self.has_peers = self.reduction.is_ddp and report.world_size != 1
        #: Without them there is no layout to ask about.
        self.knows_parameters = can_predict(self.reduction.wrappers) and self.reduction.gap is None
        self.hardware = measure_hardware(evidence, self.has_peers)
        self.current = replace(current_settings(self.trace, self.reduction, report), link_gbit=self.hardware.link_gbit)
        self.passes = measure_passes(evidence)
        steps_us = [step.duration_us for step in report.steps if step.steady and step.duration_us]
        self.step_us = median_of(steps_us)
        #: The least change worth acting on.
        self.noise_us = _noise_us(steps_us)
        self._own_layout = Layout.of(self.reduction.buckets)
        self._layouts: dict[tuple[int, ...], Layout] = {}
        self._refusal = why_not_replayable(evidence, report) or (None if self.passes and self.step_us else _NO_PASSES)
        if self.knows_parameters and self.hardware.cost and self.step_us and not self._refusal:
            conditions = self.hardware.conditions(self.current)
            self.passes = [without_drag(each, self._own_layout, conditions) for each in self.passes]
            self._refusal = why_unfaithful(self.passes, self._own_layout, conditions, self.step_us)

    def keeps_layout(self, settings: WhatIf) -> bool:
        """Whether these are the run's own limits, which need not be known for that."""
        if not self.reduction.buckets:
            return False
        if self.current.bucket_cap_mb is None:
            return settings.bucket_cap_mb is None
        return limits_of(settings) == limits_of(self.current)

    def buckets(self, settings: WhatIf) -> tuple[Bucket, ...]:
        if self.keeps_layout(settings):
            return self.report.buckets.observed
        return tuple(each.bucket for each in self._rebucket(limits_of(settings)))

    def layout(self, settings: WhatIf) -> Layout:
        if self.keeps_layout(settings):
            return self._own_layout
        limits = limits_of(settings)
        if limits not in self._layouts:
            self._rebucket(limits)
        return self._layouts[limits]

    def why_no_time(self, settings: WhatIf) -> str | None:
        return self._refusal or (None if settings.link_gbit else _NO_LINK)

    def replay(self, passes: Passes, settings: WhatIf, doubt: Doubt | None = None) -> Replay:
        return replay(passes, self.layout(settings), self.hardware.conditions(settings, doubt))

    def estimate(self, settings: WhatIf, against: WhatIf | None = None) -> Estimate | None:
        """Return the change in step time from the measured step, or from the step under ``against``."""
        if self.why_no_time(settings):
            return None
        baseline = against or (self.current if self.has_peers else None)
        likely_us = self._changes_us(settings, baseline, None)
        change_us = _typical_us(likely_us)
        doubts_us = (
            *(_typical_us(self._changes_us(settings, baseline, doubt)) - change_us for doubt in get_args(Doubt)),
            *(float(each.std()) / math.sqrt(len(each)) for each in likely_us),
            change_us * _UNMODELLED_SHARE,
        )
        return Estimate(change_us, math.hypot(*doubts_us))

    def _changes_us(self, settings: WhatIf, baseline: WhatIf | None, doubt: Doubt | None) -> list[Times]:
        """Both sides are replayed, so that what the model gets wrong about both cancels out."""
        changes_us = []
        for passes in self.passes:
            before_us = passes.end_us if baseline is None else self.replay(passes, baseline, doubt).finish_us
            changes_us.append(passes.per_step * (self.replay(passes, settings, doubt).finish_us - before_us))
        return changes_us

    def _rebucket(self, limits: tuple[int, ...]) -> list[PlannedBucket]:
        planned = rebucket(self.trace, self.reduction, limits) or []
        self._layouts[limits] = Layout.of([each.contents for each in planned])
        return planned


def _typical_us(changes_us: list[Times]) -> float:
    return sum(float(np.median(each)) for each in changes_us)


def _noise_us(steps_us: list[float]) -> float:
    if len(steps_us) < 2:
        return _NOISE_OF_ONE_STEP * sum(steps_us)
    return max(statistics.stdev(steps_us) / math.sqrt(len(steps_us)), LEAST_NOISE * statistics.median(steps_us))
