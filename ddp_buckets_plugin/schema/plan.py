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
    phase: PeakPhase
    #: None without a GPU of known size.
    fits: bool | None
    summary: str = ""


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
    #: What the peak may be.
    budget_bytes: int | None
    #: The first strategy that fits on ``ranks``.
    simplest_fit: str | None
    fit_summary: str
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
    #: The outcome as a sentence, and the lines that apply it.
    summary: str = ""
    code: str | None = None
    #: The replay under the run's own settings, and under the new ones.
    current_timeline: Timeline | None = None
    timeline: Timeline | None = None
    curve: tuple[CapPoint, ...] = ()
    recommendation: Recommendation | None = None
    #: Only if the what-if names ranks, a strategy, hosts, their links or their memory.
    scale: Scale | None = None
    notes: tuple[str, ...] = ()
    unknown: dict[str, str] = {}
