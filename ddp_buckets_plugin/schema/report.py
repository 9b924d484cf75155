"""The report on a logdir."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.run import Window
from ddp_buckets_plugin.model.statistics import Spread
from ddp_buckets_plugin.schema.answers import Answer
from ddp_buckets_plugin.schema.buckets import AGREEMENT_WORDS, UNIT_AGREEMENT_WORDS, Bucket, Buckets, Sharding
from ddp_buckets_plugin.schema.changes import Change, View
from ddp_buckets_plugin.schema.communication import BucketTimes, Communication, OperationStats, StepTimes
from ddp_buckets_plugin.schema.logs import Logs
from ddp_buckets_plugin.schema.memory import Gpu, Memory, RankMemory
from ddp_buckets_plugin.schema.statistics import Source
from ddp_buckets_plugin.schema.sync import Sync, SyncStatus

Severity = Literal["info", "warning", "critical"]
#: From the mildest to the worst.
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")
RunKind = Literal["ddp", "data_parallel", "other_distributed", "single_process"]
StrategyId = Literal[
    "ddp", "manual", "zero_redundancy", "fsdp", "fsdp2", "deepspeed", "megatron", "data_parallel", "none"
]


class Finding(Struct, frozen=True, kw_only=True):
    id: str
    severity: Severity
    ranks: tuple[int, ...] = ()
    title: str
    detail: str
    fix: str
    #: The view that shows the evidence.
    view: View
    cost_us_per_step: float | None = None
    cost_bytes: int | None = None
    #: The lines that apply ``fix``, where a sentence cannot hold them.
    code: str | None = None
    #: What ``fix`` would gain, if it saves time.
    change: Change | None = None
    #: The ids of findings that would have reported the same time. A gate on one of them fails on this.
    covers: tuple[str, ...] = ()


class Setting(Struct, frozen=True):
    value: str
    source: Source


class StepInfo(Struct, frozen=True, kw_only=True):
    number: int
    #: False for the first iterations and the rebuild, which typical figures leave out.
    steady: bool
    #: The median over ranks.
    duration_us: float | None
    #: Over all ranks and backward passes. Elements are those of the model's input, which for text are tokens.
    samples: float | None = None
    elements: float | None = None


class RankReport(Struct, frozen=True, kw_only=True):
    rank: int
    file: str
    #: False when its trace was cut short; it then has no timings.
    complete: bool
    host: str | None
    pid: int | None
    #: Its GPU, by the host's numbering where that is known. None on the CPU.
    gpu: int | None
    device_name: str | None
    batch_size: int | None
    overlap_pct: float | None
    communication: tuple[OperationStats, ...]
    typical_step: StepTimes | None
    steps: tuple[StepTimes, ...]
    #: One for each observed bucket.
    bucket_times: tuple[BucketTimes, ...]
    memory: RankMemory
    #: Communication kernels that belong to no call: launched before the window, or without a process group.
    unmatched_kernels: int = 0
    unknown: dict[str, str] = {}


class RunSummary(Struct, frozen=True, kw_only=True):
    """A run's line in the list of runs."""

    rank_count: int = 0
    bucket_count: int | None = None
    step_us: float | None = None
    exposed_us: float | None = None
    #: Whose that is, in words that follow it: "on rank 1 (5.6 ms to 232 ms across ranks)".
    exposed_scope: str | None = None
    #: The largest ``total_bytes`` of any rank.
    peak_memory_bytes: int | None = None
    #: Whether some rank's total covers only its known tensors, which makes that peak a lower bound.
    memory_is_partial: bool = False
    worst_severity: Severity | None = None
    worst_finding: str | None = None
    problem_count: int = 0
    #: None for one process, which has no replicas.
    sync: SyncStatus | None = None
    #: Over the steady steps, so with the stalls that the median hides.
    mean_step_us: float | None = None
    #: For one optimizer step, over all ranks and accumulation passes.
    samples_per_step: int | None = None
    samples_per_s: float | None = None
    #: Only where the samples' lengths vary.
    elements_per_s: float | None = None
    #: For one optimizer step, on the rank that sends most.
    sent_bytes_per_step: int | None = None
    #: The share of the step that the worst finding costs.
    worst_cost_pct: float | None = None
    #: From the recorder: a step that no profiler slowed.
    unprofiled_step_us: float | None = None
    #: From the recorder: the largest share of the window in which a rank was ready to run but had no CPU core.
    cpu_wait_pct: float | None = None
    #: Whether it rests on a log, a snapshot or a capture alone.
    untraced: bool = False
    #: The name of the library that shards its state, if one does.
    sharded_by: str | None = None


class RunReport(Struct, frozen=True, kw_only=True):
    name: str
    world_size: int | None
    #: None for a run without a readable trace.
    kind: RunKind | None
    verdict: str = ""
    backend: str | None = None
    #: Of the training script's checkout, from the recorder.
    commit: str | None = None
    #: What was made up, if anything was.
    simulated: str | None = None
    problems: tuple[Problem, ...] = ()
    #: What the recorder could not record, and why.
    record_gaps: tuple[str, ...] = ()
    #: The most severe first, and of those the one whose fix gains most.
    findings: tuple[Finding, ...] = ()
    #: Every change that would shorten the step, the largest gain first.
    changes: tuple[Change, ...] = ()
    #: Is the job correct, where do its time and its memory go, and what should change first.
    answers: tuple[Answer, ...] = ()
    summary: RunSummary = RunSummary()
    window: Window | None = None
    windows: tuple[Window, ...] = ()
    steps: tuple[StepInfo, ...] = ()
    #: By the name of the argument or variable; only those that are known.
    settings: dict[str, Setting] = {}
    #: None when it is not recognised.
    strategy: StrategyId | None = None
    sync: Sync = Sync()
    #: What the strategy sends as one: DDP's buckets, each call of a hand-written loop, or FSDP's gathered groups.
    units: tuple[Bucket, ...] = ()
    #: None for a job that is not known to shard its state or to use Megatron's buffers.
    sharding: Sharding | None = None
    buckets: Buckets = Buckets()
    communication: Communication = Communication()
    memory: Memory = Memory()
    logs: Logs = Logs()
    #: Every rank that has a trace. With many ranks the tab gets only some of them in ``ranks`` and ``gpus``.
    rank_numbers: tuple[int, ...] = ()
    #: The ranks to show where not all fit, the most telling first.
    notable_ranks: tuple[int, ...] = ()
    #: Over all ranks: ``step_us``, ``compute_us``, ``exposed_us``, ``wait_us`` and ``memory_bytes``.
    spread: dict[str, Spread] = {}
    ranks: tuple[RankReport, ...] = ()
    gpus: tuple[Gpu, ...] = ()


class Report(Struct, frozen=True, kw_only=True):
    schema: int = 1
    runs: tuple[RunReport, ...]


def at_least(finding: Finding, severity: Severity) -> bool:
    return SEVERITIES.index(finding.severity) >= SEVERITIES.index(severity)


def sent_layout(report: RunReport) -> Buckets:
    """Return DDP's buckets, or the units that a sharded strategy has in their place."""
    return report.sharding.layout if report.sharding and report.kind != "ddp" else report.buckets


def agreement_words(report: RunReport) -> str | None:
    """A match with the prediction reassures, so it is said only if no gradient is unaccounted for."""
    is_doubtful = report.sync.has_loose_gradients or report.sync.status == "diverging"
    layout = sent_layout(report)
    if is_doubtful and layout.agreement != "mismatch":
        return None
    return (AGREEMENT_WORDS if layout is report.buckets else UNIT_AGREEMENT_WORDS).get(layout.agreement)


def is_from_first_release(report: RunReport) -> bool:
    """Such a report has no sync status, causes or throughput."""
    return report.sync == Sync()
