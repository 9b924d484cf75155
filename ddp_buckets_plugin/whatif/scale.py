"""The step, the samples a second and the peak on any number of ranks, under each strategy that the job could use."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.statistics import Estimate
from ddp_buckets_plugin.model.units import GIB
from ddp_buckets_plugin.questions.memory.account import peak_saving_bytes
from ddp_buckets_plugin.questions.memory.room import budget_bytes, largest_batch, peak_moment
from ddp_buckets_plugin.rank.memory.peak import Moment
from ddp_buckets_plugin.schema.plan import PlannedStrategy, ScalePoint, WhatIf
from ddp_buckets_plugin.whatif.footprint import Footprint
from ddp_buckets_plugin.whatif.hardware import WorstCase
from ddp_buckets_plugin.whatif.planner import BUCKET_SETTINGS, Planner
from ddp_buckets_plugin.whatif.shards import Owner, find_units, zero_owners
from ddp_buckets_plugin.whatif.strategy_time import StrategyTime

#: Stragglers and congestion are not modelled. Each doubling of the ranks adds this share of the step to the range.
_ERROR_PER_DOUBLING = 0.03
#: The share by which compute may miss its proportion to the batch, and the optimizer's work that to its shard.
_PROPORTION_ERROR = 0.4
_WHOLE = Owner(1.0, 1.0)


class Projection(Struct, frozen=True, kw_only=True):
    point: ScalePoint
    estimate: Estimate | None
    moment: Moment | None
    memory_change_bytes: int | None


class Scaler:
    """In its ``settings``, the strategy is None for one that the job has and that cannot be planned for others."""

    def __init__(self, planner: Planner) -> None:
        self._evidence, self.planner, facts = planner.facts.evidence, planner, planner.facts
        self.own_ranks = facts.world_size or 1
        self.split = split = self._evidence.split
        self.can_move = planner.replayable and planner.knows_parameters and not split.has_model_axis
        self.units = find_units(planner.reduction.parameters)
        self._time = StrategyTime(planner, self.units)
        assert facts.highest_peak, "A run with a trace has a rank."
        self.fullest = facts.highest_peak
        self._owners = lru_cache(maxsize=64)(
            partial(zero_owners, [slot.tensor for slot in planner.reduction.parameters])
        )
        self._own = self._owner(planner.current.strategy, self.own_ranks) if self.can_move else _WHOLE
        state = [rank.memory.optimizer_bytes for rank in facts.ranks]
        #: Of the whole model.
        self._state_bytes = None if None in state else max(filter(None, state), default=0) / self._own.share

    @property
    def strategies(self) -> tuple[PlannedStrategy | None, ...]:
        return get_args(PlannedStrategy) if self.can_move else (self.planner.current.strategy,)

    @cached_property
    def _footprint(self) -> Footprint | None:
        has_peak = self._evidence.run.ranks[self.fullest.rank].usage.peak is not None
        return Footprint(self._evidence, self.fullest.rank, self.units) if has_peak else None

    def budget_bytes(self, settings: WhatIf) -> float | None:
        if settings.memory_gib:
            capacity_bytes = max(round(settings.memory_gib * GIB), 1)
            return budget_bytes(replace(self.fullest.memory, capacity_bytes=capacity_bytes, peak_allocated_bytes=None))
        return min(filter(None, (budget_bytes(rank.memory) for rank in self.planner.facts.ranks)), default=None)

    def why_not(self, settings: WhatIf) -> str | None:
        """Return why there is neither a time nor a peak."""
        if settings.strategy not in self.strategies:
            return Reason.SPLIT_KEEPS_STRATEGY if self.split.has_model_axis else Reason.CANNOT_CHANGE_STRATEGY
        if self.planner.has_other_ranks and self.planner.facts.world_size is None:
            return Reason.NO_WORLD_SIZE
        ranks = settings.ranks or self.own_ranks
        if ranks != self.own_ranks and self.split.unknown:
            return self.split.unknown
        if ranks % self.planner.hardware.ranks_per_replica:
            return Reason.NOT_WHOLE_REPLICAS
        if self._adds_replicas(settings):
            if self._gradient_bytes is None:
                return Reason.REPLICAS_NEED_SIZES
        elif self.planner.facts.strategy in (None, "none", "data_parallel") and not self.can_move:
            reason = Reason.CANNOT_CHANGE_STRATEGY if self.planner.replayable else Reason.DIVISION_UNKNOWN
            return reason if ranks != self.own_ranks else None
        sharding = self.planner.facts.sharding
        if (
            sharding
            and sharding.splits
            and sharding.ranks != (self.split.data or self.own_ranks)
            and settings.ranks != self.own_ranks
        ):
            return Reason.SHARDS_OVER_PART
        if settings.strategy == "fsdp2" and self.can_move and len(self.planner.passes) > 1:
            return Reason.SEVERAL_MODELS
        return Reason.NO_BATCH_SIZE if settings.batch_size and not self.fullest.batch_size else None

    def why_no_time(self, settings: WhatIf) -> str | None:
        planner = self.planner
        if reason := self.why_not(settings):
            return reason
        if not planner.step_us:
            return Reason.NO_STEADY_STEP
        if planner.refusal and self.factor(settings) != 1:
            return Reason.BATCH_TIME_NEEDS_REPLAY
        if planner.refusal and self._moves(settings) and not planner.passes:
            return planner.refusal
        changes_job = self._moves(settings) or settings.ranks != planner.current.ranks
        if changes_job and not planner.hardware.knows_link(settings):
            return Reason.LINK_NEEDS_RANKS
        return None if self._is_as_run(settings) else planner.why_no_time(settings)

    def why_no_memory(self, settings: WhatIf, added_bytes: int | None) -> str | None:
        if reason := self.why_not(settings):
            return reason
        if self._adds_replicas(settings):
            return Reason.REPLICAS_ADD_MEMORY
        if added_bytes is None and self.can_move and settings.strategy != "fsdp2":
            return Reason.VIEWS_UNKNOWN
        if self._moves(settings) or (self._is_sharded and settings.ranks != self.planner.current.ranks):
            if self._state_bytes is None and settings.strategy != "ddp":
                return Reason.STATE_UNKNOWN
            if self._footprint is None and (settings.strategy == "fsdp2" or not self.can_move):
                return Reason.PEAK_NEEDS_EVENTS
        return Reason.PEAK_NEEDS_EVENTS if self._footprint is None and self.factor(settings) != 1 else None

    def factor(self, settings: WhatIf) -> float:
        return settings.batch_size / self.fullest.batch_size if settings.batch_size and self.fullest.batch_size else 1.0

    def outcome(self, settings: WhatIf, added_bytes: int | None) -> Projection:
        """``added_bytes`` is what the settings of the buckets change."""
        facts, ranks, factor = self.planner.facts, self.planner.hardware.ranks_of(settings), self.factor(settings)
        step_us, estimate = self.planner.step_us, None if self.why_no_time(settings) else self._estimate(settings)
        times_ms = paces = exposed_ms = None
        if estimate and step_us:
            likely_ms = max(step_us + estimate.change_us, 1.0) / 1e3
            # The range is a ratio either way, so that a wide one does not reach down to nothing.
            ratio = 1 + (estimate.uncertainty_us or 0.0) / 1e3 / likely_ms
            times_ms = likely_ms, likely_ms / ratio, likely_ms * ratio
            exposed_ms = min(
                max((self._time.exposed_us(settings, factor) + self._averaging_us(settings)) / 1e3, 0.0), likely_ms
            )
            if facts.pace.samples_per_s:
                pace = facts.pace.samples_per_s * step_us / 1e3 * factor * ranks / self.own_ranks
                paces = [pace / each for each in times_ms]
        is_known = self.why_no_memory(settings, added_bytes) is None
        moments = self._moments(settings, added_bytes or 0) if is_known else ()
        moment, budget = peak_moment(moments, factor) if moments else None, self.budget_bytes(settings)
        state_bytes = None if self.why_not(settings) else self._state(settings, added_bytes)
        change_bytes = None
        if moment and self.fullest.memory.at_peak:
            change_bytes = moment.at(factor) - self.fullest.memory.at_peak.bytes
        elif is_known:
            owner = self._owner(settings.strategy, ranks) if self.can_move else self._own
            change_bytes = (added_bytes or 0) + round((self._state_bytes or 0) * (owner.share - self._own.share))
        point = ScalePoint(
            ranks=ranks,
            step_ms=times_ms[0] if times_ms else None,
            step_range_ms=(times_ms[1], times_ms[2]) if times_ms else None,
            samples_per_s=paces[0] if paces else None,
            samples_range_per_s=(paces[2], paces[1]) if paces else None,
            exposed_ms=exposed_ms,
            peak_bytes=moment.at(factor) if moment else None,
            state_bytes=state_bytes,
            fits=moment.at(factor) <= budget if moment and budget is not None else None,
            max_batch_size=largest_batch(moments, self.fullest.batch_size, budget),
        )
        return Projection(point=point, estimate=estimate, moment=moment, memory_change_bytes=change_bytes)

    @property
    def _is_sharded(self) -> bool:
        sharding = self.planner.facts.sharding
        return bool(sharding and sharding.splits)

    @property
    def _split_bytes(self) -> tuple[int, int]:
        """The parameters and the gradients of which the rank holds only a shard."""
        memory, sharding = self.fullest.memory, self.planner.facts.sharding
        splits = sharding.splits if sharding else ()
        parameter_bytes, gradient_bytes = memory.parameter_bytes or 0, memory.gradient_bytes or 0
        return parameter_bytes * ("parameters" in splits), gradient_bytes * ("gradients" in splits)

    @cached_property
    def _gradient_bytes(self) -> int | None:
        """Of the first stage, whose backward pass ends last."""
        firsts = (rank for rank in self.planner.facts.ranks if self.split.stages.get(rank.rank) == 0)
        return max((rank.memory.gradient_bytes or 0 for rank in firsts), default=0) or None

    def _adds_replicas(self, settings: WhatIf) -> bool:
        """Whether a model that is split over all ranks gets a data axis."""
        return self.split.has_model_axis and self.split.data == 1 and self.planner.hardware.replicas_of(settings) > 1

    def _averaging_us(self, settings: WhatIf, worst: WorstCase | None = None) -> float:
        """The run does not show how much of a new all-reduce would hide, so this is the midpoint, or else all of it."""
        if not self._adds_replicas(settings):
            return 0.0
        time_us = self.planner.hardware.fabric(settings, worst).time_us("all_reduce", np.array(self._gradient_bytes))
        return float(time_us) * (1.0 if worst == "contention" else 0.5)

    def _moves(self, settings: WhatIf) -> bool:
        return self.can_move and settings.strategy != (self.planner.current.strategy or "ddp")

    def _is_as_run(self, settings: WhatIf) -> bool:
        current, hardware = self.planner.current, self.planner.hardware
        kept = (*BUCKET_SETTINGS, "strategy")
        is_same = all(getattr(settings, name) == getattr(current, name) for name in kept) and self.factor(settings) == 1
        if not self.planner.has_other_ranks:
            return is_same and settings.ranks == 1
        return is_same and hardware.fabric(settings) == hardware.fabric(current)

    def _owner(self, strategy: PlannedStrategy | None, ranks: int) -> Owner:
        if not self.can_move:
            return Owner(*[self.own_ranks / ranks if self._is_sharded else 1.0] * 2)
        if strategy == "fsdp2":
            return Owner(*[self.units.share(ranks)] * 2)
        return self._owners(ranks)[0] if strategy == "zero_redundancy" else _WHOLE

    def _estimate(self, settings: WhatIf) -> Estimate | None:
        if self._is_as_run(settings):
            return Estimate(0.0, 0.0)
        planner, time, factor = self.planner, self._time, self.factor(settings)
        ranks, staying = planner.hardware.ranks_of(settings), replace(settings, strategy=planner.current.strategy)
        optimizer_us = time.optimizer_us * (self._owner(settings.strategy, ranks).share / self._own.share - 1)
        compute_us = (factor - 1) * time.compute_us if factor != 1 else 0.0

        def added_us(worst: WorstCase | None) -> float:
            if not self._moves(settings) and factor == 1:
                return optimizer_us + self._averaging_us(settings, worst)
            moving_us = time.beyond_compute_us(settings, factor, worst) - time.beyond_compute_us(staying, 1.0, worst)
            return optimizer_us + compute_us + moving_us

        if (estimate := planner.estimate(settings, added_us=added_us)) is None:
            return None
        step_us = (planner.step_us or 0.0) + estimate.change_us
        distance_us = _ERROR_PER_DOUBLING * abs(math.log2(ranks / self.own_ranks)) * step_us
        errors_us = (
            estimate.uncertainty_us or 0.0,
            distance_us,
            _PROPORTION_ERROR * math.hypot(optimizer_us, compute_us),
        )
        return Estimate(estimate.change_us, math.hypot(*errors_us))

    def _moments(self, settings: WhatIf, added_bytes: int) -> Sequence[Moment]:
        footprint, ranks, current = self._footprint, self.planner.hardware.ranks_of(settings), self.planner.current
        if footprint is None:
            return ()
        if not self.can_move:
            return footprint.resharded(self._owner(None, ranks).share, *self._split_bytes)
        if settings.strategy == "fsdp2":
            return footprint.sharded(ranks, self._state_bytes or 0, self._own)
        with_views = bool(settings.bucket_views) and current.bucket_views is False
        if with_views and (saving_bytes := peak_saving_bytes(self.planner.facts.account.usages.values())) is not None:
            added_bytes += saving_bytes  # The blocks tell what views save at each moment.
        owners: Sequence[Owner] = self._owners(ranks) if settings.strategy == "zero_redundancy" else [_WHOLE]
        if settings.strategy == (current.strategy or "ddp") and (ranks == self.own_ranks or not self._is_sharded):
            return footprint.replicated(added_bytes, with_views, None, self._own, self._own)
        return [
            moment
            for owner in dict.fromkeys(owners)
            for moment in footprint.replicated(added_bytes, with_views, self._state_bytes, owner, self._own)
        ]

    def _state(self, settings: WhatIf, added_bytes: int | None) -> int | None:
        memory = self.fullest.memory
        share = self._owner(settings.strategy, self.planner.hardware.ranks_of(settings)).share
        if memory.parameter_bytes is None or self._state_bytes is None:
            return None
        if not self.can_move:
            held_bytes = memory.parameter_bytes + (memory.gradient_bytes or 0) + (memory.bucket_bytes or 0)
            return round(held_bytes + sum(self._split_bytes) * (share - 1) + self._state_bytes * share)
        if settings.strategy == "fsdp2":
            return round((memory.parameter_bytes + self.units.total_bytes + self._state_bytes) * share)
        gradient_bytes = self.units.total_bytes if memory.gradient_bytes is None else memory.gradient_bytes
        whole_bytes = memory.parameter_bytes + gradient_bytes + (memory.bucket_bytes or 0) + (added_bytes or 0)
        return round(whole_bytes + self._state_bytes * share)
