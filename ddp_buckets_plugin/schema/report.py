"""The report on a logdir."""

from msgspec import Struct

from ddp_buckets_plugin.model.run import Window
from ddp_buckets_plugin.model.statistics import Spread
from ddp_buckets_plugin.schema.answers import Answer
from ddp_buckets_plugin.schema.ending import EndingStatus
from ddp_buckets_plugin.schema.figures import Figures, RankReport
from ddp_buckets_plugin.schema.findings import Change, Finding, Severity
from ddp_buckets_plugin.schema.statistics import Source
from ddp_buckets_plugin.schema.sync import SyncStatus

__all__ = ["Finding", "RankReport", "Report", "RunReport", "RunSummary", "Setting"]

#: Rises when a release changes what a finding reports. Each rule names the version in which it last changed.
RULES_VERSION = 11


class Setting(Struct, frozen=True):
    value: str
    source: Source


class Model(Struct, frozen=True, kw_only=True):
    """What tells one model from another, on the rank that speaks for the run."""

    #: The elements of the parameters that get gradients.
    trained_elements: int | None = None
    #: Each shape of weight that a layer is given, frozen or not, and how often in a forward pass.
    weights: tuple[tuple[tuple[int, ...], float], ...] = ()


class RunSummary(Struct, frozen=True, kw_only=True):
    """A run's line in the list of runs."""

    rank_count: int = 0
    bucket_count: int | None = None
    #: The typical step, over all ranks' steady steps. Every cost, gain and rate is of this one.
    mean_step_us: float | None = None
    #: The median of the same steps, which a stall does not move.
    step_us: float | None = None
    #: Their mean between the profiler's marks on the host. That is shorter while the host gets ahead of its GPU.
    host_step_us: float | None = None
    #: Those three in words, the last two only where they differ from the first.
    step_words: str | None = None
    exposed_us: float | None = None
    #: The largest ``total_bytes`` of any rank.
    peak_memory_bytes: int | None = None
    #: Whether some rank's total covers only its known tensors, which makes that peak a lower bound.
    memory_is_partial: bool = False
    worst_severity: Severity | None = None
    worst_finding: str | None = None
    problem_count: int = 0
    #: None for one process, which has no replicas.
    sync: SyncStatus | None = None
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
    ending: EndingStatus = "unknown"
    finding_ids: tuple[str, ...] = ()
    #: The name of the window that these figures are of.
    window: str | None = None


class RunReport(Figures, frozen=True, kw_only=True):
    #: The version of the rules that judged the run. A finding compares only if its rule is the same in both reports.
    rules: int = RULES_VERSION
    #: What matters most about the run: its worst fault, its largest gain, or else what it sends.
    verdict: str = ""
    #: Of the training script's checkout, from the recorder.
    commit: str | None = None
    #: What was made up, if anything was.
    simulated: str | None = None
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
    #: By the name of the argument or variable; only those that are known.
    settings: dict[str, Setting] = {}
    model: Model = Model()
    #: The steady steps that stall, or take half as long again as the median.
    slow_steps: tuple[int, ...] = ()
    #: Every rank that has a trace. With many ranks the tab gets only some of them in ``ranks`` and ``gpus``.
    rank_numbers: tuple[int, ...] = ()
    #: The ranks to show where not all fit, the most telling first.
    notable_ranks: tuple[int, ...] = ()
    #: Over all ranks: ``step_us``, ``compute_us``, ``exposed_us``, ``wait_us`` and ``memory_bytes``.
    spread: dict[str, Spread] = {}


class Report(Struct, frozen=True, kw_only=True):
    schema: int = 2
    runs: tuple[RunReport, ...]
