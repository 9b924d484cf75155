"""What another setting would do."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.schema.buckets import Bucket
from ddp_buckets_plugin.schema.memory import PeakPhase
from ddp_buckets_plugin.schema.timeline import Timeline

#: "default" leaves the argument out, which from torch 2.4 is not the same as passing 25.
CapChoice = float | Literal["default"]
#: From the simplest on.
PlannedStrategy = Literal["ddp", "zero_redundancy", "fsdp2"]


class WhatIf(Struct, frozen=True, kw_only=True):
    """None keeps the run's own setting."""

    bucket_cap_mb: CapChoice | None = None
    torch_version: str | None = None
    bucket_views: bool | None = None
    compress: bool | None = None
    link_gbit: float | None = None
    #: The samples on each rank in one forward pass.
    batch_size: int | None = None
    #: The forward and backward passes of one optimizer step.
    accumulation: int | None = None
    #: Of each sequence.
    length: int | None = None
    checkpointing: bool | None = None
    #: Under FSDP2, its mixed precision.
    autocast: bool | None = None
    #: ``zero_grad(set_to_none=False)``, which bucket views need under ``no_sync``.
    keep_gradients: bool | None = None
    expandable_segments: bool | None = None
    ranks: int | None = None
    strategy: PlannedStrategy | None = None
    ranks_per_host: int | None = None
    #: Between the ranks of one host, and between hosts. Each comes before ``link_gbit``.
    host_link_gbit: float | None = None
    network_gbit: float | None = None
    #: Of each GPU.
    memory_gib: float | None = None


class BatchFit(Struct, frozen=True, kw_only=True):
    """The peak of the fullest rank under a plan, beside the run's own."""

    rank: int
    batch_size: int
    own_batch_size: int
    peak_bytes: int
    own_peak_bytes: int
    phase: PeakPhase | None
    #: Whether it is sure to run. None where nothing can be promised.
    fits: bool | None
    #: What the allocator would take, if it fits, and the most that it can have.
    reserved_bytes: int | None = None
    room_bytes: int | None = None
    #: What one more sample adds to the peak.
    bytes_per_sample: int | None = None
    #: The largest batch with ``expandable_segments``, where that is larger.
    expandable_batch_size: int | None = None
    summary: str = ""


class FitOption(Struct, frozen=True, kw_only=True):
    """One set of settings that fits."""

    #: What it changes of the run's settings, and that in words.
    what_if: WhatIf
    label: str
    #: Whether each step has more samples than were asked for, which changes the training.
    adds_samples: bool = False
    reserved_bytes: int | None = None
    #: The parameters, gradients, buckets and optimizer state.
    state_bytes: int | None = None
    step_ms: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    code: str | None = None


class FitTable(Struct, frozen=True, kw_only=True):
    #: The fastest first. From a crash alone, the one to try comes first.
    options: tuple[FitOption, ...]
    #: Whether memory is the limit, so that the table comes before the rest of the plan.
    leads: bool
    #: Whether its first option is clearly faster than the plan's own settings.
    gains: bool = False
    room_bytes: int | None
    summary: str


class CapPoint(Struct, frozen=True, kw_only=True):
    bucket_cap_mb: float
    bucket_count: int
    step_change_ms: float | None
    uncertainty_ms: float | None


class Recommendation(Struct, frozen=True, kw_only=True):
    #: True when no cap beats the run's own by more than the noise.
    keep: bool
    bucket_cap_mb: float | None
    step_change_ms: float | None
    uncertainty_ms: float | None
    text: str
    #: The line to paste.
    code: str | None


class ScalePoint(Struct, frozen=True, kw_only=True):
    ranks: int
    step_ms: float | None
    #: The lowest and the highest that is likely.
    step_range_ms: tuple[float, float] | None
    samples_per_s: float | None
    samples_range_per_s: tuple[float, float] | None
    #: The communication that no compute hides.
    exposed_ms: float | None
    #: On the fullest rank. The state is its parameters, gradients, buckets and optimizer state.
    peak_bytes: int | None
    state_bytes: int | None
    fits: bool | None
    #: Only on the plan's own ranks.
    max_batch_size: int | None


class ScaleCurve(Struct, frozen=True, kw_only=True):
    #: That of the run, or one that it can move to.
    strategy: str
    label: str
    points: tuple[ScalePoint, ...]
    #: The fewest ranks on which over a tenth of the step is exposed communication. None if there are none.
    exposed_from_ranks: int | None


class Scale(Struct, frozen=True, kw_only=True):
    """The job on other rank counts and under other strategies, with the same batch on each rank."""

    #: What the plan is for.
    ranks: int
    strategy: str
    measured_ranks: int
    curves: tuple[ScaleCurve, ...]
    #: What was given, measured or assumed.
    ranks_per_host: int
    host_link_gbit: float | None
    network_gbit: float | None
    #: What the allocator can have.
    budget_bytes: int | None
    #: The first strategy that fits on ``ranks``.
    simplest_fit: str | None
    #: None where the plan's own summary says why nothing can be planned.
    fit_summary: str | None
    hiding_summary: str | None


class Plan(Struct, frozen=True, kw_only=True):
    schema: int = 1
    what_if: WhatIf
    #: The run's own settings, as far as they are known.
    current: WhatIf
    buckets: tuple[Bucket, ...]
    step_change_ms: float | None
    uncertainty_ms: float | None = None
    #: The measured step that the change applies to.
    step_ms: float | None = None
    memory_change_bytes: int | None = None
    max_batch_size: int | None = None
    fit: BatchFit | None = None
    table: FitTable | None = None
    #: The outcome as a sentence, and the lines that apply it.
    summary: str = ""
    code: str | None = None
    #: The replay under the run's own settings, and under the new ones.
    current_timeline: Timeline | None = None
    timeline: Timeline | None = None
    curve: tuple[CapPoint, ...] = ()
    recommendation: Recommendation | None = None
    #: Only if the what-if names ranks, a strategy, hosts or their links.
    scale: Scale | None = None
    notes: tuple[str, ...] = ()
    unknown: dict[str, str] = {}
