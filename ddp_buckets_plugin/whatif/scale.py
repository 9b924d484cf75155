"""The step, the samples a second and the memory under any set of settings, on any number of ranks."""

import math
from functools import lru_cache
from typing import get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.job.step_table import is_idle
from ddp_buckets_plugin.model.limits import GUESS_ERROR, LARGE_SHARE, NOTABLE_SHARE
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.statistics import Estimate
from ddp_buckets_plugin.schema.plan import PlannedStrategy, ScalePoint, WhatIf
from ddp_buckets_plugin.whatif.bucket_settings import memory_change_of
from ddp_buckets_plugin.whatif.compute import Compute, PassWork
from ddp_buckets_plugin.whatif.hardware import WorstCase, hidden_share
from ddp_buckets_plugin.whatif.memory.fitter import Fitter
from ddp_buckets_plugin.whatif.memory.playback import Peak
from ddp_buckets_plugin.whatif.planner import Planner
from ddp_buckets_plugin.whatif.settings import BUCKET_SETTINGS, asks_about_scale, with_changes
from ddp_buckets_plugin.whatif.strategy_time import Load, StrategyTime

#: Stragglers and congestion are not modelled. Each doubling of the ranks adds this share of the step to the range.
_ERROR_PER_DOUBLING = 0.03
_KEPT_ESTIMATES = 64


class Projection(Struct, frozen=True, kw_only=True):
    #: Without the largest batch, which takes a search.
    point: ScalePoint
    estimate: Estimate | None
    peak: Peak | None
    memory_change_bytes: int | None


class Scaler:
    """In its ``settings``, the strategy is None for a job that keeps one which cannot be planned, or has none."""

    def __init__(self, planner: Planner, fitter: Fitter) -> None:
        self.planner, self.fitter, facts = planner, fitter, planner.facts
        self.own_ranks, self.can_move, self.split = fitter.own_ranks, fitter.can_move, facts.evidence.split
        self._compute = Compute(planner, fitter)
        self._time = StrategyTime(planner, fitter.units, self._compute.measured or PassWork())
        #: How long a GPU waits for its own host in a step.
        self._starved_us = facts.table.mean_us(is_idle) if facts.table and planner.trace.has_kernels else 0.0
        self.estimate = lru_cache(_KEPT_ESTIMATES)(self._estimate)
        state = [rank.memory.optimizer_bytes for rank in facts.ranks]
        #: Of the whole model.
        self._state_bytes = None if None in state else max(filter(None, state), default=0) / fitter.own.share

    @property
    def strategies(self) -> tuple[PlannedStrategy | None, ...]:
        return get_args(PlannedStrategy) if self.can_move else (self.planner.current.strategy,)

    def settings(self, what_if: WhatIf) -> WhatIf:
        """Return all of the settings, with the run's own where ``what_if`` names none."""
        fitter = self.fitter
        settings = with_changes(fitter.current, what_if)
        if self.can_move and asks_about_scale(what_if):
            ranks = self.planner.hardware.ranks_of(settings)
            settings = replace(settings, strategy=settings.strategy or "ddp", ranks=ranks)
        # With 16-bit weights autocast leaves no mark, and these frameworks usually have it on.
        is_usual = settings.strategy == "fsdp2" and fitter.has_half_weights and fitter.on_accelerate and self.can_move
        return replace(settings, autocast=True) if is_usual and what_if.autocast is None else settings

    def why_not(self, settings: WhatIf) -> str | None:
        """Return why there is neither a time nor a peak."""
        current = self.fitter.current
        if settings.batch_size and not current.batch_size:
            return Reason.NO_BATCH_SIZE
        if settings.length and not current.length:
            return Reason.NO_LENGTH
        if settings.accumulation and not current.accumulation:
            return Reason.NO_WHOLE_STEP
        is_in_place = (settings.strategy, settings.ranks) == (current.strategy, current.ranks)
        return None if is_in_place else self._why_not_moved(settings)

    def _why_not_moved(self, settings: WhatIf) -> str | None:
        facts, ranks = self.planner.facts, self.fitter.ranks_of(settings)
        if settings.strategy not in self.strategies:
            return Reason.SPLIT_KEEPS_STRATEGY if self.split.has_model_axis else Reason.CANNOT_CHANGE_STRATEGY
        if self.planner.has_other_ranks and facts.world_size is None:
            return Reason.NO_WORLD_SIZE
        if ranks != self.own_ranks and self.split.unknown:
            return self.split.unknown
        if ranks % self.planner.hardware.ranks_per_replica:
            return Reason.NOT_WHOLE_REPLICAS
        if self._adds_replicas(settings):
            if self._gradient_bytes is None:
                return Reason.REPLICAS_NEED_SIZES
        elif facts.strategy in (None, "none", "data_parallel") and not self.can_move:
            reason = Reason.CANNOT_CHANGE_STRATEGY if self.planner.replayable else Reason.DIVISION_UNKNOWN
            return reason if ranks != self.own_ranks else None
        shards_over = facts.sharding.ranks if facts.sharding and self._is_sharded else None
        if self._is_sharded and shards_over != (self.split.data or self.own_ranks) and ranks != self.own_ranks:
            return Reason.SHARDS_OVER_PART
        is_ambiguous = settings.strategy == "fsdp2" and self.can_move and len(self.planner.passes) > 1
        return Reason.SEVERAL_MODELS if is_ambiguous else None

    def why_no_time(self, settings: WhatIf) -> str | None:
        """The time of another strategy or other work is given only where the run's kernels decide it."""
        keeps_batch = replace(settings, batch_size=self.fitter.current.batch_size)
        is_new = self._moves(settings) or self.changes_work(keeps_batch)
        if not (is_new or self.changes_work(settings)) or (step_us := self._kernel_step_us(settings)) is None:
            return self._why_no_estimate(settings)
        if is_new and self.planner.trace.replays_graphs:
            return Reason.GRAPHS_FIX_SETTINGS
        load = self._load(settings)
        # Fused attention grows with something between the length and its square.
        attention_error_us = abs(load.added.total_us - self._compute.change(settings, fused_power=1).total_us)
        if self._time.passes_per_step * load.passes * attention_error_us > NOTABLE_SHARE * step_us:
            return Reason.ATTENTION_UNTIMED
        # The host has the same work at any batch, so it can take back no more than the kernels' change.
        is_near = not is_new and self._time.passes_per_step * abs(load.added.total_us) <= NOTABLE_SHARE * step_us
        is_starved = self._starved_us > LARGE_SHARE * (step_us - self._starved_us)
        # What another setting costs the host is a guess, and the GPU must stay busy even if that is too low.
        may_starve = self._host_us(settings) > (1 - GUESS_ERROR * is_new) * step_us
        if (is_starved or may_starve) and not is_near:
            return Reason.HOST_SETS_PACE
        is_replayed = self._replays(settings) or not self.planner.trace.has_kernels
        is_exposed = (self.planner.facts.communication.exposed_us or 0.0) > LARGE_SHARE * step_us
        return Reason.HIDING_UNTIMED if is_new and is_exposed and not is_replayed else None

    def _kernel_step_us(self, settings: WhatIf) -> float | None:
        estimate = self.estimate(settings)
        return max((self.planner.step_us or 0.0) + estimate.change_us, 1.0) if estimate else None

    def _host_us(self, settings: WhatIf) -> float:
        """Return the time that the host needs to launch a step on a GPU."""
        return self._time.passes_per_step * self._load(settings).passes * self._compute.launching_us(settings)

    def rough_pace(self, settings: WhatIf) -> float:
        """Return a measure of the samples a second that is good for ranking settings, also those without a time."""
        if (step_us := self._kernel_step_us(settings)) is None:
            return 0.0
        samples = (settings.batch_size or 1) * (settings.accumulation or 1)
        return samples / max(step_us - self._starved_us, self._host_us(settings), 1.0)

    def _why_no_estimate(self, settings: WhatIf) -> str | None:
        planner = self.planner
        if reason := self.why_not(settings) or (None if planner.step_us else Reason.NO_STEADY_STEP):
            return reason
        if reason := self._why_no_compute(settings):
            return reason
        if planner.refusal and self._moves(settings) and not planner.passes:
            return planner.refusal
        changes_job = self._moves(settings) or settings.ranks != planner.current.ranks
        if changes_job and not planner.hardware.knows_link(settings):
            return Reason.LINK_NEEDS_RANKS
        return None if self._keeps_traffic(settings) else planner.why_no_time(settings)

    def _why_no_compute(self, settings: WhatIf) -> str | None:
        fitter, current = self.fitter, self.fitter.current
        # FSDP2 computes in the weights' type, so its products are in 16 bits if either has them so.
        was_half, is_half = (bool(each.autocast) or fitter.has_half_weights for each in (current, settings))
        if was_half != is_half:
            return Reason.FASTER_IN_16_BITS if is_half else Reason.SLOWER_IN_32_BITS
        if bool(settings.checkpointing) != bool(current.checkpointing) and (reason := fitter.why_no_peak(settings)):
            return reason
        if self.changes_work(settings) and self.planner.reduction.axes.is_split:
            return Reason.ACTIVATIONS_TRAVEL
        return Reason.NO_COMPUTE_TIME if self.changes_work(settings) and not self._compute.measured else None

    def why_no_memory(self, settings: WhatIf) -> str | None:
        if reason := self.why_not(settings):
            return reason
        if self._adds_replicas(settings):
            return Reason.REPLICAS_ADD_MEMORY
        if self.fitter.has_blocks:
            return self.fitter.why_no_peak(settings)
        # Without blocks, only what the settings add to the state is known.
        if self._added_bytes(settings) is None:
            return Reason.VIEWS_UNKNOWN
        reshards = self._moves(settings) or (self._is_sharded and settings.ranks != self.planner.current.ranks)
        if reshards and self._state_bytes is None and settings.strategy != "ddp":
            return Reason.STATE_UNKNOWN
        needs_blocks = reshards and (settings.strategy == "fsdp2" or not self.can_move)
        return Reason.PEAK_NEEDS_EVENTS if needs_blocks or self.changes_work(settings) else None

    def why_no_promise(self, settings: WhatIf) -> str | None:
        return self.why_no_memory(settings) or self.fitter.why_no_promise(settings)

    def changes_work(self, settings: WhatIf) -> bool:
        current = self.fitter.current
        sizes, switches = ("batch_size", "accumulation", "length"), ("checkpointing", "autocast")
        return any(getattr(settings, name) != getattr(current, name) for name in sizes) or any(
            bool(getattr(settings, name)) != bool(getattr(current, name)) for name in switches
        )

    def outcome(self, settings: WhatIf) -> Projection:
        fitter, step_us, ranks = self.fitter, self.planner.step_us, self.fitter.ranks_of(settings)
        estimate = None if self.why_no_time(settings) else self.estimate(settings)
        times_ms = paces = exposed_ms = None
        if estimate and step_us:
            likely_ms, load = max(step_us + estimate.change_us, 1.0) / 1e3, self._load(settings)
            # The range is a ratio either way, so that a wide one does not reach down to nothing.
            ratio = 1 + (estimate.uncertainty_us or 0.0) / 1e3 / likely_ms
            times_ms = likely_ms, likely_ms / ratio, likely_ms * ratio
            exposed_ms = min(max(self._exposed_us(settings, load) / 1e3, 0.0), likely_ms)
            if own_pace := self.planner.facts.pace.samples_per_s:
                samples = own_pace * step_us / 1e3 * fitter.scaling(settings).batch * load.passes
                paces = [samples * ranks / self.own_ranks / each for each in times_ms]
        peak = change_bytes = None
        if self.why_no_memory(settings) is None:
            peak = fitter.peak(settings) if fitter.has_blocks else None
            change_bytes = (
                self._state_change_bytes(settings) if peak is None else peak.size_bytes - fitter.own_peak_bytes
            )
        point = ScalePoint(
            ranks=ranks,
            step_ms=times_ms[0] if times_ms else None,
            step_range_ms=(times_ms[1], times_ms[2]) if times_ms else None,
            samples_per_s=paces[0] if paces else None,
            samples_range_per_s=(paces[2], paces[1]) if paces else None,
            exposed_ms=exposed_ms,
            peak_bytes=peak.size_bytes if peak else None,
            state_bytes=None if self.why_not(settings) else self._state(settings),
            fits=None if self.why_no_promise(settings) else fitter.fits(settings),
            max_batch_size=None,
        )
        return Projection(point=point, estimate=estimate, peak=peak, memory_change_bytes=change_bytes)

    @property
    def _is_sharded(self) -> bool:
        sharding = self.planner.facts.sharding
        return bool(sharding and sharding.splits)

    @property
    def _gradient_bytes(self) -> int | None:
        """Of the first stage, whose backward pass ends last."""
        firsts = (rank for rank in self.planner.facts.ranks if self.split.stages.get(rank.rank) == 0)
        return max((rank.memory.gradient_bytes or 0 for rank in firsts), default=0) or None

    def _adds_replicas(self, settings: WhatIf) -> bool:
        """Whether a model that is split over all ranks gets a data axis."""
        return self.split.has_model_axis and self.split.data == 1 and self.planner.hardware.replicas_of(settings) > 1

    def _averaging_us(self, settings: WhatIf, worst: WorstCase | None = None) -> float:
        """Return the exposed time of the all-reduce that a first data axis would add."""
        if not self._adds_replicas(settings):
            return 0.0
        time_us = self.planner.hardware.fabric(settings, worst).time_us("all_reduce", np.array(self._gradient_bytes))
        return float(time_us) * (1 - hidden_share(worst))

    def _moves(self, settings: WhatIf) -> bool:
        return self.can_move and (settings.strategy or "ddp") != (self.planner.current.strategy or "ddp")

    def _keeps_traffic(self, settings: WhatIf) -> bool:
        """Whether the same calls go over the same link."""
        current, hardware = self.planner.current, self.planner.hardware
        is_same = all(getattr(settings, name) == getattr(current, name) for name in (*BUCKET_SETTINGS, "strategy"))
        if not self.planner.has_other_ranks:
            stays_alone = settings.ranks == 1 or not (settings.ranks or hardware.gbit(settings))
            return settings.strategy is None or (is_same and stays_alone)
        return is_same and hardware.fabric(settings) == hardware.fabric(current)

    def _load(self, settings: WhatIf) -> Load:
        passes = (settings.accumulation or 1) / (self.fitter.current.accumulation or 1)
        return Load(self._compute.change(settings), passes, self.fitter.sharding(settings))

    def _replays(self, settings: WhatIf) -> bool:
        """Whether the strategy's calls can be played again beside other compute."""
        planner = self.planner
        has_calls = planner.has_other_ranks or settings.strategy is not None
        return bool(has_calls and not planner.why_no_time(settings) and (not planner.refusal or self._moves(settings)))

    def _exposed_us(self, settings: WhatIf, load: Load) -> float:
        if self._replays(settings) or not self._keeps_traffic(settings):
            return self._time.exposed_us(settings, load) + self._averaging_us(settings)
        return (self.planner.facts.communication.exposed_us or 0.0) + self._reloading_us(load)

    def _reloading_us(self, load: Load) -> float:
        """Return what other passes change in the exposed time of calls that are not replayed."""
        traffic, measured, sharding = self.planner.traffic, self._compute.measured, self.planner.facts.sharding
        if not (traffic and measured and measured.total_us):
            return 0.0
        repeated: tuple[str, ...] = ()
        if sharding and "parameters" in sharding.splits:
            repeated = ("all_gather",) if self.fitter.on_accelerate else ("all_gather", "reduce_scatter")
        return traffic.reloaded_us(1 + load.added.total_us / measured.total_us, load.passes, repeated)

    def _estimate(self, settings: WhatIf) -> Estimate | None:
        """Return the change in the step by the kernels and the link, with the GPU's idle time as it is."""
        if self._why_no_estimate(settings):
            return None
        planner, fitter, time, load = self.planner, self.fitter, self._time, self._load(settings)
        ranks, changes_work = fitter.ranks_of(settings), self.changes_work(settings)
        share = fitter.owner(settings.strategy, ranks).share * (load.sharding.kept_ratio if load.sharding else 1)
        optimizer_us = time.optimizer_us * (share / fitter.own.share - 1)
        if load.sharding:
            optimizer_us += time.updates_per_step * self._compute.clipping_us * (share - 1)
        pass_us = self._compute.measured.total_us if self._compute.measured else 0.0
        compute_us = time.passes_per_step * (load.passes * (pass_us + load.added.total_us) - pass_us)
        replays = self._replays(settings) and (self._moves(settings) or changes_work)

        def added_us(worst: WorstCase | None) -> float:
            if not replays:
                return optimizer_us + compute_us + self._averaging_us(settings, worst) + self._reloading_us(load)
            staying = replace(settings, strategy=planner.current.strategy)
            moving_us = time.beyond_compute_us(settings, load, worst) - time.beyond_compute_us(staying, Load(), worst)
            return optimizer_us + compute_us + moving_us

        if self._keeps_traffic(settings) and not replays:
            # How much of the calls other compute would hide is only estimated.
            exposed_us = planner.facts.communication.exposed_us or 0.0
            estimate: Estimate | None = Estimate(added_us(None), min(exposed_us, abs(compute_us)))
        else:
            estimate = planner.estimate(settings, added_us=added_us)
        if estimate is None:
            return None
        step_us = (planner.step_us or 0.0) + estimate.change_us
        distance_us = _ERROR_PER_DOUBLING * abs(math.log2(ranks / self.own_ranks)) * step_us
        # Compute is only assumed to grow in proportion to the batch, and the optimizer's work to its shard.
        proportion_us = GUESS_ERROR * math.hypot(optimizer_us, compute_us)
        return Estimate(estimate.change_us, math.hypot(estimate.uncertainty_us or 0.0, distance_us, proportion_us))

    def _added_bytes(self, settings: WhatIf) -> int | None:
        """Return what the settings of the buckets change."""
        if not self.can_move or settings.strategy in (None, "fsdp2"):
            return 0
        return memory_change_of(self.planner, settings, self.planner.layout(settings))

    def _state_change_bytes(self, settings: WhatIf) -> int:
        fitter = self.fitter
        owner = fitter.owner(settings.strategy, fitter.ranks_of(settings)) if self.can_move else fitter.own
        return (self._added_bytes(settings) or 0) + round((self._state_bytes or 0) * (owner.share - fitter.own.share))

    def _state(self, settings: WhatIf) -> int | None:
        fitter, memory, sharding = self.fitter, self.fitter.fullest.memory, self.planner.facts.sharding
        share, trained_bytes = (
            fitter.owner(settings.strategy, fitter.ranks_of(settings)).share,
            fitter.units.total_bytes,
        )
        if memory.parameter_bytes is None or self._state_bytes is None:
            return None
        if not self.can_move:
            sizes = {"parameters": memory.parameter_bytes, "gradients": memory.gradient_bytes or 0}
            split_bytes = sum(size for name, size in sizes.items() if sharding and name in sharding.splits)
            held_bytes = sum(sizes.values()) + (memory.bucket_bytes or 0)
            return round(held_bytes + split_bytes * (share - 1) + self._state_bytes * share)
        if fsdp := fitter.sharding(settings):
            kept_bytes = (2 * trained_bytes + self._state_bytes) * fsdp.kept_ratio
            return round((memory.parameter_bytes - trained_bytes + kept_bytes) * share)
        gradient_bytes = trained_bytes if memory.gradient_bytes is None else memory.gradient_bytes
        whole_bytes = memory.parameter_bytes + gradient_bytes + (memory.bucket_bytes or 0)
        return round(whole_bytes + (self._added_bytes(settings) or 0) + self._state_bytes * share)
