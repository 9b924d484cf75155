"""One rank's step under any combination of the settings."""

from functools import cached_property, lru_cache

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.rank.memory.blocks import allocator_blocks
from ddp_buckets_plugin.rank.memory.peak import MemoryTimeline, buffer_bytes
from ddp_buckets_plugin.rank.memory.usage import Usage, allocator_device
from ddp_buckets_plugin.rank.summary import RankDetail
from ddp_buckets_plugin.whatif.memory.checkpointing import (
    recomputes,
    with_checkpointing,
    without_checkpointing,
)
from ddp_buckets_plugin.whatif.memory.layers import FoundLayers, Layers, repeated_layers
from ddp_buckets_plugin.whatif.memory.placed_layers import place_layers
from ddp_buckets_plugin.whatif.memory.playback import Playback
from ddp_buckets_plugin.whatif.memory.precision import Precision, mixes_in_buffers, uses_autocast, with_precision
from ddp_buckets_plugin.whatif.memory.room import seems_to_expand
from ddp_buckets_plugin.whatif.memory.sharding import FsdpSetup, resharded, with_fsdp, with_owner
from ddp_buckets_plugin.whatif.memory.step import (
    OptimizerStep,
    with_one_pass,
    with_own_gradients,
    with_second_pass,
    with_views,
)
from ddp_buckets_plugin.whatif.memory.traced import traced_step
from ddp_buckets_plugin.whatif.named_layers import name_layers
from ddp_buckets_plugin.whatif.shards import Owner, Units

_KEPT_VARIANTS = 64


class Variant(Struct, frozen=True, kw_only=True):
    """What changes a step's blocks, apart from their scale. None keeps what the run did."""

    checkpointing: bool | None = None
    precision: Precision | None = None
    accumulates: bool | None = None
    views: bool | None = None
    keeps_gradients: bool = False
    #: For a job that is to get DDP, the size of each bucket.
    buckets: tuple[int, ...] = ()
    #: What a comm hook adds.
    hook_bytes: int = 0
    owner: Owner | None = None
    fsdp: FsdpSetup | None = None
    #: For a job that is sharded already, the size of each shard as a multiple of the run's.
    shard_ratio: float = 1.0


class Variants:
    def __init__(self, detail: RankDetail, usage: Usage, units: Units, own: Owner) -> None:
        trace, self._reduction, self._units, self._own = detail.trace, detail.reduction, units, own
        blocks = allocator_blocks(trace, allocator_device(trace))
        assert blocks, "The rank has a peak, so it has blocks."
        timeline = MemoryTimeline(blocks, trace, detail.reduction, usage.tensors, usage.on_gpu)
        self.seems_to_expand = usage.on_gpu and seems_to_expand(blocks)
        self.trace, self._on_gpu = trace, usage.on_gpu
        device = next((one for one in trace.header.devices if one.index == usage.ordinal), usage.device)
        self.step = traced_step(timeline, trace, detail.reduction, device) if trace.steps else None
        self._trained = [slot.tensor for slot in detail.reduction.parameters]
        self.playback = lru_cache(_KEPT_VARIANTS)(self._playback)
        self._computed = lru_cache(_KEPT_VARIANTS)(self._compute)

    @property
    def shows_operators(self) -> bool:
        return self.step is not None and self.step.operators is not None and not self.trace.compiled

    @cached_property
    def checkpointing(self) -> bool | None:
        return recomputes(self.step) if self.step and self.shows_operators else None

    @cached_property
    def autocast(self) -> bool | None:
        return uses_autocast(self.step) if self.step and self.step.operators else None

    @property
    def mixes_in_buffers(self) -> bool:
        step, size_bytes = self.step, buffer_bytes(self.trace, self._reduction)
        return step is not None and step.operators is not None and mixes_in_buffers(step, self._trained, size_bytes)

    @cached_property
    def _plain(self) -> tuple[OptimizerStep, Layers] | None:
        assert self.step
        return without_checkpointing(self.step) if self.checkpointing else (self.step, self._found.layers)

    @cached_property
    def _found(self) -> FoundLayers:
        assert self.step
        named = name_layers(self.trace.record)
        placed = place_layers(self.step, named, self._reduction.parameters) if named else None
        return placed or repeated_layers(self.step)

    @property
    def new_layers(self) -> FoundLayers | None:
        """What checkpointing would take, in a run without it."""
        return self._found if self.checkpointing is False else None

    @property
    def layers(self) -> Layers:
        """Those that are checkpointed, or would be."""
        return self._plain[1] if self.shows_operators and self._plain else ()

    def why_not(self, variant: Variant) -> str | None:
        if self.step is None:
            return Reason.NO_WHOLE_STEP
        if variant.accumulates is not None and len({len(one.hooks_us) for one in self.step.passes}) > 1:
            return Reason.PASSES_OVERLAP
        if variant.checkpointing is None and variant.precision is None:
            return None
        if not self.shows_operators:
            return Reason.OPERATORS_HIDDEN
        if variant.precision and (self.trace.marks.labels or not self._on_gpu):
            return Reason.PRECISION_ONLY_REPLICATED
        if self._plain is None:
            return Reason.RECOMPUTATION_UNMATCHED
        return Reason.NO_LAYERS if variant.checkpointing and not self.layers else None

    def _compute(self, checkpointing: bool | None, precision: Precision | None) -> OptimizerStep:
        """Apply the settings that follow the operators."""
        assert self.step
        if checkpointing is None and precision is None:
            return self.step
        assert self._plain
        step, layers = self._plain
        if self.checkpointing if checkpointing is None else checkpointing:
            step = self._computed(False, precision)
            return with_checkpointing(step, layers, self._trained)
        return with_precision(step, Precision(bool(self.autocast)), precision, self._trained) if precision else step

    def _playback(self, variant: Variant) -> Playback:
        checkpointing = (
            self.checkpointing if variant.checkpointing is None and variant.precision else variant.checkpointing
        )
        step = self._computed(checkpointing, variant.precision)
        if variant.views is not None or variant.accumulates is not None:
            step = self._with_gradients(step, variant)
        # The Trainer stops looking for unused parameters under checkpointing, and DDP then rebuilds its buckets.
        step = replace(
            step, state=(state := replace(step.state, rebuilds=step.state.rebuilds or bool(variant.checkpointing)))
        )
        if variant.buckets or variant.hook_bytes:
            buckets = np.array(variant.buckets, np.float64) if variant.buckets else state.buckets
            other_bytes = max(state.other_bytes + variant.hook_bytes, 0)
            step = replace(step, state=replace(state, buckets=buckets, other_bytes=other_bytes))
        if variant.fsdp:
            step = with_fsdp(step, self._units, self._own, variant.fsdp)
        elif variant.owner:
            step = with_owner(step, variant.owner, self._own, self._units)
        elif variant.shard_ratio != 1 and (shards := self._reduction.shards):
            step = resharded(step, variant.shard_ratio, "parameters" in shards.splits, "gradients" in shards.splits)
        return Playback(step)

    def _with_gradients(self, step: OptimizerStep, variant: Variant) -> OptimizerStep:
        """Set how many passes make the gradients, and where those are kept."""
        has_views = bool(self._reduction.bucket_views)
        if has_views:
            step = with_own_gradients(step)
        if variant.accumulates is not None:
            step = with_second_pass(step) if variant.accumulates else with_one_pass(step)
        return (
            with_views(step, variant.keeps_gradients)
            if (has_views if variant.views is None else variant.views)
            else step
        )
