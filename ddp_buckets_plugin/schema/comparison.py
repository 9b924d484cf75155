"""Two runs side by side, and our stats table beside torch-tb-profiler's."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.model.causes import Cause
from ddp_buckets_plugin.model.run import Window
from ddp_buckets_plugin.schema.buckets import Bucket, Parameter
from ddp_buckets_plugin.schema.findings import Finding
from ddp_buckets_plugin.schema.sync import SyncStatus

#: "changed": a real difference that is neither good nor bad, or that cannot be set against noise.
MetricVerdict = Literal["better", "worse", "same", "changed", "within_noise", "unknown"]
Outcome = Literal["better", "worse", "mixed", "same", "unclear"]


class SettingChange(Struct, frozen=True, kw_only=True):
    """A setting that is known for both runs. None stands for an environment variable that was not set."""

    name: str
    base: str | None
    run: str | None


class MetricChange(Struct, frozen=True, kw_only=True):
    id: str
    label: str
    unit: Literal["us", "bytes", "pct", "count", "per_s"]
    base: float | None
    run: float | None
    change: float | None
    change_pct: float | None
    #: The change that step-to-step variation alone could explain.
    noise: float | None
    verdict: MetricVerdict
    note: str | None = None
    #: For a part of the mean step.
    cause: Cause | None = None
    #: Whether it moved enough to be shown at first sight. Such rows come first, and of the causes the largest.
    notable: bool = False


class MovedParameter(Struct, frozen=True, kw_only=True):
    parameter: Parameter
    base_bucket: int
    run_bucket: int


class BucketFlow(Struct, frozen=True, kw_only=True):
    """The parameters that a bucket of the base and a bucket of the run share."""

    base_bucket: int
    run_bucket: int
    bytes: int
    parameter_count: int


class Comparison(Struct, frozen=True, kw_only=True):
    schema: int = 2
    base: str
    run: str
    #: One sentence: the change and its reason.
    verdict: str
    #: How far the two can be compared.
    caveats: tuple[str, ...]
    #: Those that people choose come first.
    settings: tuple[SettingChange, ...]
    metrics: tuple[MetricChange, ...]
    base_buckets: tuple[Bucket, ...]
    run_buckets: tuple[Bucket, ...]
    flows: tuple[BucketFlow, ...]
    moved: tuple[MovedParameter, ...]
    new_findings: tuple[Finding, ...]
    resolved_findings: tuple[Finding, ...]
    #: The word that ``verdict`` opens with.
    outcome: Outcome = "unclear"
    #: False if the runs are seen to train different models. Nothing is then judged.
    same_model: bool = True
    #: How the layout changed, as a sentence.
    layout_summary: str = ""
    base_sync: SyncStatus = "unknown"
    run_sync: SyncStatus = "unknown"
    #: Where and how each side was measured, whether or not that differs.
    context: tuple[SettingChange, ...] = ()
    run_window: Window | None = None
    base_window: Window | None = None
    base_windows: tuple[Window, ...] = ()


class TbProfilerCell(Struct, frozen=True, kw_only=True):
    column: str
    unit: Literal["us", "bytes", "count"]
    ours: float | None
    theirs: float | None
    #: Why they differ and which to believe; None when they agree.
    explanation: str | None


class TbProfilerRow(Struct, frozen=True, kw_only=True):
    name: str
    cells: tuple[TbProfilerCell, ...]


class TbProfilerTable(Struct, frozen=True, kw_only=True):
    rank: int
    rows: tuple[TbProfilerRow, ...] = ()
    #: How far the two tables agree, as a sentence.
    summary: str = ""
    #: Why torch-tb-profiler gave no table.
    unknown: str | None = None
