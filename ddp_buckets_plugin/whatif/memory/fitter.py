"""A job's peak under a set of settings, whether it then runs, and the largest batch that does."""

import math
from bisect import bisect_right
from functools import cached_property, lru_cache, partial

from msgspec.structs import replace

from ddp_buckets_plugin.model.limits import SMALL_SHARE
from ddp_buckets_plugin.model.numbers import LARGEST_SETTING
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.tensor import ELEMENT_BYTES, Tensor
from ddp_buckets_plugin.schema.figures import RankReport
from ddp_buckets_plugin.schema.plan import PlannedStrategy, WhatIf
from ddp_buckets_plugin.whatif.bucket_settings import hook_change_bytes
from ddp_buckets_plugin.whatif.memory.allocator import AllocatorOptions
from ddp_buckets_plugin.whatif.memory.graphs import GraphedStart
from ddp_buckets_plugin.whatif.memory.longest import longest_step_bytes, samples_differ, stretch_for
from ddp_buckets_plugin.whatif.memory.pairs import gathers_samples
from ddp_buckets_plugin.whatif.memory.playback import Peak, Playback, Reservation, Scaling
from ddp_buckets_plugin.whatif.memory.precision import HALF, SINGLE, Precision
from ddp_buckets_plugin.whatif.memory.room import allocator_options, card_bytes, room_bytes
from ddp_buckets_plugin.whatif.memory.sharding import FsdpSetup
from ddp_buckets_plugin.whatif.memory.step import are_kept_gradients
from ddp_buckets_plugin.whatif.memory.traced import sequence_length
from ddp_buckets_plugin.whatif.memory.trials import Trial, Trials
from ddp_buckets_plugin.whatif.memory.variants import Variant, Variants
from ddp_buckets_plugin.whatif.named_layers import name_layers
from ddp_buckets_plugin.whatif.planner import Planner
from ddp_buckets_plugin.whatif.shards import Owner, find_units, zero_owners

#: The share by which the search for the largest batch steps down.
_STRIDE = 0.01
#: Pieces of free memory never waste as much as the tensors take.
_WORST_WASTE = 2
#: These shard through Accelerate, whose FSDP2 keeps float32 shards and reduces only in a step's last pass.
ON_ACCELERATE = ("transformers", "accelerate")
_WHOLE = Owner(1.0, 1.0)


class Fitter:
    """In its ``settings``, the strategy is None for a job that stays as it runs."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._facts = planner, planner.facts
        facts, record, parameters = planner.facts, planner.trace.record, planner.reduction.parameters
        assert facts.highest_peak, "A run with a trace has a rank."
        self.fullest, self.own_ranks = facts.highest_peak, facts.world_size or 1
        self.can_move = planner.replayable and planner.knows_parameters and not facts.evidence.split.has_model_axis
        self.own_peak_bytes = self.fullest.memory.at_peak.bytes if self.fullest.memory.at_peak else 0
        self.on_accelerate = facts.framework in ON_ACCELERATE
        wrappers = record.wrappers if record else ()
        frozen = [one for wrapper in wrappers for one in wrapper.parameters if not one.trainable]
        self.units = find_units(parameters, frozen, name_layers(record), self.on_accelerate)
        self._owners = lru_cache(64)(partial(zero_owners, [slot.tensor for slot in parameters]))
        self.own = self.owner(planner.current.strategy, self.own_ranks) if self.can_move else _WHOLE
        self._variants: dict[object, Variants] = {}
        self._trials = Trials()

    def variants_of(self, rank: RankReport) -> Variants | None:
        """Ranks with the same peak are taken to have the same blocks."""
        run = self._facts.evidence.run
        if rank.rank not in run.ranks or (usage := run.ranks[rank.rank].usage).peak is None:
            return None
        key = rank.batch_size, usage.peak.at_peak.parts
        if key not in self._variants:
            self._variants[key] = Variants(run.detail(rank.rank), usage, self.units, self.own)
        return self._variants[key]

    @cached_property
    def variants(self) -> Variants | None:
        return self.variants_of(self.fullest)

    @property
    def has_blocks(self) -> bool:
        return self.variants is not None

    @cached_property
    def current(self) -> WhatIf:
        """The run's own settings."""
        facts, variants, run = self._facts, self.variants, self._facts.evidence.run
        autocast = variants and variants.autocast
        if facts.strategy in ("fsdp", "fsdp2") and (shards := self._planner.reduction.shards):
            autocast = autocast or any(
                unit.dtype != (shards.updated_dtype or unit.dtype) for unit in facts.buckets.observed
            )
        step, record = variants and variants.step, self._planner.trace.record
        keeps_gradients = None
        if step and self._planner.current.bucket_views:
            keeps_gradients = self._planner.reduction.accumulates and not are_kept_gradients(step).any()
        return replace(
            self._planner.current,
            batch_size=self.fullest.batch_size,
            accumulation=run.ranks[self.fullest.rank].work.passes_per_update,
            length=sequence_length(variants.trace if variants else self._planner.trace),
            checkpointing=variants.checkpointing if variants else None,
            autocast=autocast if isinstance(autocast, bool) else None,
            keep_gradients=keeps_gradients,
            expandable_segments=self._own_options.expandable_segments
            if self._own_options and (step or record)
            else None,
        )

    @cached_property
    def _own_options(self) -> AllocatorOptions | None:
        record, variants = self._planner.trace.record, self.variants
        return allocator_options(record) if record else AllocatorOptions(bool(variants and variants.seems_to_expand))

    def owner(self, strategy: PlannedStrategy | None, ranks: int) -> Owner:
        """Return the optimizer's share on the fullest rank."""
        if not self.can_move:
            sharding = self._facts.sharding
            return Owner(*[self.own_ranks / ranks if sharding and sharding.splits else 1.0] * 2)
        if strategy == "fsdp2":
            return Owner(*[self.units.share(ranks)] * 2)
        return self._owners(ranks)[0] if strategy == "zero_redundancy" else _WHOLE

    def ranks_of(self, settings: WhatIf) -> int:
        return settings.ranks or self.own_ranks

    def sharding(self, settings: WhatIf) -> FsdpSetup | None:
        """Return how FSDP2 would be set up, for a job that moves to it."""
        if not (self.can_move and settings.strategy == "fsdp2"):
            return None
        hardware, width = self._planner.hardware, self._weight_width
        is_mixed = bool(settings.autocast) and not hardware.on_cpu and width in (HALF, SINGLE)
        return FsdpSetup(
            ranks=self.ranks_of(settings),
            gathered_ratio=HALF / width if is_mixed else 1.0,
            kept_ratio=SINGLE / width if is_mixed and self.on_accelerate else 1.0,
            reduces_once=self.on_accelerate,
            on_gloo=hardware.on_gloo or hardware.on_cpu,
            on_gpu=not hardware.on_cpu,
        )

    @cached_property
    def keeps_autocast(self) -> bool:
        """Whether a plain script needs it beside FSDP2's mixed precision."""
        return not self._facts.framework and self.variants is not None and self.variants.mixes_in_buffers

    @cached_property
    def _weight_width(self) -> int:
        """The bytes of each value of the largest trained parameter."""
        tensors = (slot.tensor for slot in self._planner.reduction.parameters)
        return ELEMENT_BYTES.get(
            max(tensors, key=lambda tensor: tensor.elements, default=Tensor((), None)).dtype or "", 0
        )

    @property
    def has_half_weights(self) -> bool:
        return self._weight_width == HALF

    def _variant(self, settings: WhatIf) -> Variant:
        planner, current, ranks = self._planner, self.current, self.ranks_of(settings)
        fsdp, precision, accumulates = self.sharding(settings), None, (settings.accumulation or 1) > 1
        if fsdp and settings.autocast and fsdp.on_gpu:
            precision = Precision(self.keeps_autocast, weight_width=HALF)
        elif bool(settings.autocast) != bool(current.autocast):
            precision = Precision(bool(settings.autocast))
        variant = Variant(
            checkpointing=None
            if bool(settings.checkpointing) == bool(current.checkpointing)
            else settings.checkpointing,
            precision=precision,
            accumulates=None if accumulates == ((current.accumulation or 1) > 1) else accumulates,
        )
        if not self.can_move:
            return replace(variant, shard_ratio=self.owner(None, ranks).share)
        if fsdp or settings.strategy is None:
            return replace(variant, fsdp=fsdp)
        layout, owner = planner.layout(settings), self.owner(settings.strategy, ranks)
        views = bool(settings.bucket_views), bool(settings.keep_gradients)
        return replace(
            variant,
            views=None if views == (bool(current.bucket_views), bool(current.keep_gradients)) else views[0],
            keeps_gradients=views[1],
            buckets=() if planner.reduction.has_reducer else tuple(layout.size_bytes.tolist()),
            hook_bytes=hook_change_bytes(planner, settings, layout),
            owner=None if owner == self.own else owner,
        )

    def scaling(self, settings: WhatIf) -> Scaling:
        current = self.current
        batch = settings.batch_size / current.batch_size if settings.batch_size and current.batch_size else 1.0
        return Scaling(batch, settings.length / current.length if settings.length and current.length else 1.0)

    def why_no_peak(self, settings: WhatIf) -> str | None:
        variants, current = self.variants, self.current
        if variants is None:
            return Reason.PEAK_NEEDS_EVENTS
        variant = self._variant(settings)
        if variant.accumulates is not None and self._facts.evidence.split.has_model_axis:
            return Reason.PASSES_OVERLAP
        if self.ranks_of(settings) != self.own_ranks and variants.step and gathers_samples(variants.step.blocks):
            return Reason.GATHERED_SAMPLES_GROW
        if (variant.fsdp or variant.owner or variant.shard_ratio != 1) and self.fullest.memory.optimizer_bytes is None:
            return Reason.STATE_UNKNOWN
        if variant.views is not None and current.bucket_views is None and self._planner.reduction.has_reducer:
            return Reason.VIEWS_UNKNOWN
        return variants.why_not(variant)

    def peak(self, settings: WhatIf) -> Peak:
        """The change is that of the replayed step, so that what the replay misses of both cancels out."""
        variants = self.variants
        assert variants
        variant, scaling = self._variant(settings), self.scaling(settings)
        # Under ZeRO the rank with the largest parameter may need more for the update than the one with the most.
        owners = (
            self._owners(self.ranks_of(settings)) if variant.owner and settings.strategy == "zero_redundancy" else ()
        )
        rivals = [replace(variant, owner=owner) for owner in owners] or [variant]
        peak = max((variants.playback(one).peak(scaling) for one in rivals), key=lambda one: one.size_bytes)
        own = variants.playback(self._variant(self.current)).peak(Scaling())
        missed_bytes = self.own_peak_bytes - own.size_bytes
        if peak.large_blocks < own.large_blocks and not self._planner.hardware.on_cpu:
            missed_bytes = missed_bytes * peak.large_blocks // own.large_blocks  # It is their rounding.
        return Peak(peak.size_bytes + missed_bytes, peak.phase)

    def room_bytes(self, settings: WhatIf, rank: RankReport | None = None) -> float | None:
        """Return what the allocator can have, by default on the rank with the least room."""
        on_host = None
        if self.ranks_of(settings) != self.own_ranks or settings.ranks_per_host:
            on_host = min(self.ranks_of(settings), settings.ranks_per_host or self._planner.hardware.ranks_per_host)
        return room_bytes(self._facts, rank or self._tightest, settings, on_host)

    @cached_property
    def _tightest(self) -> RankReport:
        """The rank whose room holds the fewest samples."""

        def samples(rank: RankReport) -> float:
            peak = self._facts.account.usages[rank.rank].peak
            room = room_bytes(self._facts, rank, WhatIf())
            if not (peak and peak.growing_bytes and rank.batch_size) or room is None:
                return math.inf
            return rank.batch_size * (1 + (room - peak.at_peak.bytes) / peak.growing_bytes)

        return min((self.fullest, *self._facts.ranks), key=samples)

    @property
    def _has_growing_blocks(self) -> bool:
        peak = self._facts.account.usages[self.fullest.rank].peak
        return bool(peak and peak.growing_bytes)

    def why_no_promise(self, settings: WhatIf) -> str | None:
        if reason := self.why_no_peak(settings):
            return reason
        faults = (
            (self.room_bytes(settings) is None, Reason.NO_CARD),
            (not self.current.batch_size, Reason.NO_BATCH_SIZE),
            (not self._has_growing_blocks, Reason.NOTHING_GROWS),
            (self._own_options is None, Reason.OTHER_ALLOCATOR),
            (self._facts.memory.growth is not None, Reason.MEMORY_GROWS),
            (self._facts.outgrew_its_trace, Reason.OUTGREW_TRACE),
        )
        return next((reason for applies, reason in faults if applies), None)

    def _played(self, settings: WhatIf) -> tuple[Playback | GraphedStart, RankReport]:
        """Return the blocks, and the rank whose they are."""
        # Where samples differ, a given length is set against that of the fullest rank.
        variant, owner = self._variant(settings), self.fullest if self.samples_differ else self._tightest
        if (variants := self.variants_of(owner)) is None or variants.why_not(variant):
            variants, owner = self.variants, self.fullest
        assert variants
        return variants.playback(variant), owner

    @cached_property
    def samples_differ(self) -> bool:
        return samples_differ(self._facts)

    @cached_property
    def _stretch(self) -> float:
        playback, owner = self._played(self.current)
        traced_bytes = owner.memory.at_peak.bytes if owner.memory.at_peak else 0
        more_bytes = longest_step_bytes(self._facts) - traced_bytes
        if self.samples_differ and isinstance(playback, Playback) and more_bytes > SMALL_SHARE * traced_bytes:
            return stretch_for(playback, more_bytes)
        return 1.0

    def stretch(self, settings: WhatIf) -> float:
        """Return the longest samples that must fit, as a multiple of the traced ones. A given length is the longest."""
        return self._stretch if settings.length == self.current.length else self.scaling(settings).length

    def _trial(self, settings: WhatIf, rank: RankReport | None = None) -> Trial:
        """The blocks are always those of the tightest rank. Another rank brings only its room."""
        playback, owner = self._played(settings)
        options = replace(
            self._own_options or AllocatorOptions(),
            expandable_segments=bool(settings.expandable_segments),
            card_bytes=card_bytes(self._facts, rank or self._tightest, settings.memory_gib) or 0,
        )
        room, length = self.room_bytes(settings, rank) or 0.0, self.stretch(settings)
        is_modelled = self._variant(settings) != self._variant(self.current)
        return Trial(playback, length, owner.batch_size or 1, room, options, is_modelled, self.samples_differ)

    def _is_as_run(self, trial: Trial, rank: RankReport | None = None) -> bool:
        """Whether only the batch can differ from what the run shows to work."""
        own = self._trial(self.current, rank)
        options = replace(trial.options, card_bytes=own.options.card_bytes)
        return trial.room_bytes >= own.room_bytes and replace(trial, room_bytes=own.room_bytes, options=options) == own

    def _batch_of(self, settings: WhatIf, trial: Trial) -> int:
        """Ranks keep their own batches, which may differ, unless another is named."""
        return trial.batch_size if settings.batch_size == self.current.batch_size else settings.batch_size or 1

    def fits(self, settings: WhatIf) -> bool:
        trial = self._trial(settings)
        has_plenty = _WORST_WASTE * trial.peak_bytes(self._batch_of(settings, trial)) < trial.room_bytes
        return has_plenty or self.reservation(settings) is not None

    def reservation(self, settings: WhatIf, may_retry: bool = True) -> Reservation | None:
        """Return None unless the job is sure to run. ``may_retry`` lets it give its cache back in every step."""
        trial = self._trial(settings)
        batch_size, memory = self._batch_of(settings, trial), self._tightest.memory
        if batch_size == trial.batch_size and self._is_as_run(trial):
            size_bytes = memory.peak_reserved_bytes or memory.peak_allocated_bytes or 0
            keeps_retrying = self._facts.memory.fragmentation is not None
            return Reservation(size_bytes, keeps_retrying) if may_retry or not keeps_retrying else None
        return self._trials.likeliest(trial, batch_size) if self._trials.runs(trial, batch_size, may_retry) else None

    def largest_batch(self, settings: WhatIf, rank: RankReport | None = None, more_bytes: int = 0) -> int:
        """Return 0 if not even one sample fits. ``more_bytes`` is room that the job could win."""
        trial = self._trial(settings, rank)
        low = ((rank or self._tightest).batch_size or 0) * self._is_as_run(trial, rank)
        trial, high = replace(trial, room_bytes=trial.room_bytes + more_bytes), trial.batch_size
        while trial.peak_bytes(high) <= trial.room_bytes and high < LARGEST_SETTING:
            high *= 2
        high = bisect_right(range(high), trial.room_bytes, key=trial.peak_bytes) - 1
        # A batch can fail where a larger one runs, so this walks down from the most that the tensors alone allow.
        while high > low and not self._trials.runs(trial, high):
            high -= math.ceil(high * _STRIDE)
        return max(high, low)
