"""What a run says about the layout and the step time under other settings, and when it cannot say."""

import math
from collections.abc import Callable
from typing import get_args

import numpy as np
from msgspec.structs import replace

from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.statistics import Estimate
from ddp_buckets_plugin.model.trace import Times
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.schema.buckets import Bucket
from ddp_buckets_plugin.schema.plan import PlannedStrategy, WhatIf
from ddp_buckets_plugin.strategies.ddp.prediction import PlannedBucket, can_predict, rebucket
from ddp_buckets_plugin.strategies.strategy import why_no_sizes
from ddp_buckets_plugin.whatif.hardware import WorstCase, hidden_share, measure_hardware
from ddp_buckets_plugin.whatif.passes import measure_passes
from ddp_buckets_plugin.whatif.refusals import is_one_graph, why_not_replayable, why_unfaithful
from ddp_buckets_plugin.whatif.replay import BucketSizes, MeasuredPasses, Replay, replay, without_contention
from ddp_buckets_plugin.whatif.settings import BUCKET_SETTINGS, current_settings, limits_of
from ddp_buckets_plugin.whatif.traffic import Traffic

#: The share of any change that is put down to what the replay leaves out.
_UNMODELLED_SHARE = 0.2


class Planner:
    """Measures a run once and remembers layouts, so that each further question is quick."""

    def __init__(self, facts: Facts) -> None:
        evidence, table = facts.evidence, facts.table
        self.trace, self.reduction, self.facts = evidence.reference.trace, evidence.reference.reduction, facts
        self.replayable = evidence.strategy is not None and evidence.strategy.replayable
        sends = self.reduction.has_reducer or self.reduction.buckets or (self.trace.collectives and not self.replayable)
        #: False for one process, whose step holds no transfers yet.
        self.has_other_ranks = bool(sends) and facts.world_size != 1
        #: Without them there is no layout to ask about.
        self.knows_parameters = can_predict(self.reduction.wrappers) and self.reduction.omissions is None
        self.hardware = measure_hardware(evidence, self.has_other_ranks)
        self.current = replace(
            current_settings(self.trace, self.reduction, facts.buckets.cap),
            link_gbit=self.hardware.link_gbit,
            ranks=facts.world_size if self.has_other_ranks else None,
            strategy=next((name for name in get_args(PlannedStrategy) if name == facts.strategy), None),
        )
        self.passes = measure_passes(evidence)
        self.step_us = table.mean_step_us if table else None
        #: The least change worth acting on.
        self.noise_us = facts.delays.step_noise_us() if facts.delays else 0.0
        self._own_layout = BucketSizes.of(self.reduction.buckets)
        self._layouts: dict[tuple[int, ...], BucketSizes] = {}
        #: Why the buckets cannot be replayed.
        self.refusal = why_not_replayable(facts) or (None if self.passes and self.step_us else Reason.NO_STEADY_PASS)
        self.refusal = self.refusal or (None if self.knows_parameters else why_no_sizes(self.trace))
        if self.reduction.has_reducer and self.hardware.link and self.step_us and not self.refusal:
            conditions = self.hardware.conditions(self.current)
            self.passes = [without_contention(each, self._own_layout, conditions) for each in self.passes]
            self.refusal = why_unfaithful(self.passes, self._own_layout, conditions, self.step_us)
        compiled = any(each.compiled for each in evidence.run.ranks.values())
        self._splits_graph = compiled and not is_one_graph(self.trace, self.reduction)
        #: The calls that the replay of buckets leaves out.
        self.traffic = self._ddp_traffic = None
        if self.hardware.link and table:
            own = self.hardware.fabric(self.current)
            roles = {role for role in self.reduction.roles if self.refusal or role != "bucket"}
            self.traffic = Traffic(evidence, table.steps, own, roles)
            self._ddp_traffic = Traffic(evidence, table.steps, own, roles & {"bucket", "buffers", "used_parameter_map"})

    def keeps_layout(self, settings: WhatIf) -> bool:
        """Whether these are the run's own limits, which need not be known for that."""
        if not (self.reduction.has_reducer and self.reduction.buckets):
            return False
        if self.current.bucket_cap_mb is None:
            return settings.bucket_cap_mb is None
        return limits_of(settings) == limits_of(self.current)

    def buckets(self, settings: WhatIf) -> tuple[Bucket, ...]:
        if self.keeps_layout(settings):
            return self.facts.buckets.observed
        return tuple(each.bucket for each in self._rebucket(limits_of(settings)))

    def layout(self, settings: WhatIf) -> BucketSizes:
        if self.keeps_layout(settings):
            return self._own_layout
        limits = limits_of(settings)
        if limits not in self._layouts:
            self._rebucket(limits)
        return self._layouts[limits]

    def why_no_time(self, settings: WhatIf) -> str | None:
        if settings.ranks != self.current.ranks and self.traffic and self.traffic.uses_subgroups:
            return Reason.SUBGROUPS
        if self.refusal:
            is_own = all(getattr(settings, name) == getattr(self.current, name) for name in BUCKET_SETTINGS)
            return None if self.traffic and is_own and self._changes_traffic(settings) else self.refusal
        if self._splits_graph and not np.array_equal(self.layout(settings).size_bytes, self._own_layout.size_bytes):
            return Reason.CAP_SPLITS_GRAPH
        return None if self.hardware.gbit(settings) or settings.ranks == 1 else Reason.NO_LINK

    def why_no_advice(self, settings: WhatIf) -> str | None:
        """Advice weighs all caps, so it needs a time for each."""
        return self.refusal or (Reason.CAP_SPLITS_GRAPH if self._splits_graph else self.why_no_time(settings))

    def _changes_traffic(self, settings: WhatIf) -> bool:
        moves = settings.strategy != self.current.strategy and self.current.compress is not None and bool(self.passes)
        return (
            moves
            or settings.host_link_gbit is not None
            or self.hardware.fabric(settings) != self.hardware.fabric(self.current)
        )

    def replay(self, passes: MeasuredPasses, settings: WhatIf, worst: WorstCase | None = None) -> Replay:
        return replay(passes, self.layout(settings), self.hardware.conditions(settings, worst))

    def estimate(
        self,
        settings: WhatIf,
        against: WhatIf | None = None,
        added_us: Callable[[WorstCase | None], float] | None = None,
    ) -> Estimate | None:
        """Return the change in step time from the measured step, or from the step under ``against``.

        ``added_us`` gives any further change, so that its error is counted with the rest.
        """
        if self.why_no_time(settings):
            return None
        baseline = against or (self.current if self.has_other_ranks and self.reduction.has_reducer else None)

        def total_us(changes_us: list[Times], worst: WorstCase | None) -> float:
            traffic_us = self.traffic_us(settings, worst) - self.traffic_us(against or self.current, worst)
            return _typical_us(changes_us) + traffic_us + (added_us(worst) if added_us else 0.0)

        likely_us = self._changes_us(settings, baseline, None)
        change_us = total_us(likely_us, None)
        errors_us = (
            *(
                total_us(self._changes_us(settings, baseline, worst), worst) - change_us
                for worst in get_args(WorstCase)
            ),
            *(float(each.std()) / math.sqrt(len(each)) for each in likely_us),
            change_us * _UNMODELLED_SHARE,
        )
        return Estimate(change_us, math.hypot(*errors_us))

    def traffic_us(self, settings: WhatIf, worst: WorstCase | None = None, of_ddp: bool = False) -> float:
        """Return the exposed time of the calls outside the replay, or only of those that DDP itself makes."""
        traffic = self._ddp_traffic if of_ddp else self.traffic
        if not traffic:
            return 0.0
        fabric, inner = map(self.hardware.fabric, (settings, replace(settings, ranks=self.current.ranks)))
        return traffic.exposed_us(fabric, inner, settings.host_link_gbit, hidden_share(worst))

    def _changes_us(self, settings: WhatIf, baseline: WhatIf | None, worst: WorstCase | None) -> list[Times]:
        """Both sides are replayed, so that what the model gets wrong about both cancels out."""
        if self.refusal:
            return []
        changes_us = []
        for passes in self.passes:
            # Without DDP the pass is over when it ends, or when the last call of a hand-written loop does.
            before_us = (
                np.fmax(passes.end_us, passes.arrived_us)
                if baseline is None
                else self.replay(passes, baseline, worst).finish_us
            )
            changes_us.append(passes.per_step * (self.replay(passes, settings, worst).finish_us - before_us))
        return changes_us

    def _rebucket(self, limits: tuple[int, ...]) -> list[PlannedBucket]:
        planned = rebucket(self.reduction, limits) or []
        self._layouts[limits] = BucketSizes.of([each.contents for each in planned])
        return planned


def _typical_us(changes_us: list[Times]) -> float:
    return sum(float(np.median(each)) for each in changes_us)
