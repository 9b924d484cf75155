"""What another setting would do."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.schema.buckets import Bucket
from ddp_buckets_plugin.schema.memory import PeakPhase
from ddp_buckets_plugin.schema.timeline import Timeline

#: "default" leaves the argument out, which from torch 2.4 is not the same as passing 25.
CapChoice = float | Literal["default"]


class WhatIf(Struct, frozen=True, kw_only=True):
    """None keeps the run's own setting."""

    bucket_cap_mb: CapChoice | None = None
    torch_version: str | None = None
    bucket_views: bool | None = None
    compress: bool | None = None
    link_gbit: float | None = None
    #: The samples on each rank in one forward pass.
    batch_size: int | None = None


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
    #: The first of the run's ranked changes, whatever the what-if.
    headline: str | None = None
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
    notes: tuple[str, ...] = ()
    unknown: dict[str, str] = {}
