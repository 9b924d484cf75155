"""How a finding is declared, and what a run's evidence cannot show, so that silence is not taken for health."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Literal

from msgspec import Struct, structs

from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.schema.balance import Balance
from ddp_buckets_plugin.schema.changes import Change, View
from ddp_buckets_plugin.schema.plan import Plan
from ddp_buckets_plugin.schema.report import Finding, RunReport, Severity

# A report from the cache needs this module's sentences, and must not wait for numpy.
if TYPE_CHECKING:
    from ddp_buckets_plugin.job.step_table import Gain, Ledger

#: Says why a run could not have raised a finding even if its cause were there.
Need = Callable[[RunReport], str | None]
_DAMAGE = {kind.id for kind in ProblemKind if kind.is_damage}
#: Times scatter so much that two steady steps can agree by chance.
STEPS_TO_RULE_OUT_CHANCE = 3
_DOUBT_OF_A_SAVING = 0.3


class Figures(Struct, frozen=True):
    """What the rules judge."""

    #: As yet without findings.
    report: RunReport
    balance: Balance | None = None
    #: Under the run's own settings or, for a job that sends its gradients by hand, under DDP's defaults.
    plan: Plan | None = None
    #: The changes of DDP's settings that the planner is sure of, the largest gain first.
    planned: tuple[Change, ...] = ()
    ledger: "Ledger | None" = None


class Advice(Struct, frozen=True, kw_only=True):
    """The part of a ``Finding`` that depends on the run."""

    severity: Severity
    ranks: tuple[int, ...] = ()
    title: str
    detail: str
    fix: str
    cost_us_per_step: float | None = None
    cost_bytes: int | None = None
    code: str | None = None
    change: Change | None = None
    #: The findings that, if the run has them, report the same time and explain it less well.
    covers: tuple[str, ...] = ()


class FindingRule(Struct, frozen=True):
    id: str
    view: View
    severities: tuple[Severity, ...]
    needs: Need
    #: Its page in the docs.
    page: str
    #: Its docstring is the finding's help text.
    advise: Callable[[Figures], Advice | None]

    def apply(self, figures: Figures) -> Finding | None:
        advice = self.advise(figures)
        if advice is None:
            return None
        change = advice.change
        if change and not change.id:
            change = structs.replace(change, id=self.id, view=self.view, code=advice.code)
        return Finding(id=self.id, view=self.view, **structs.asdict(structs.replace(advice, change=change)))


def finding(
    id: str, view: View, *severities: Severity, needs: Need, page: str
) -> Callable[[Callable[[Figures], Advice | None]], FindingRule]:
    """Declare a finding. The report, ``--fail-on``, ``compare`` and the docs' table all derive from this."""
    return partial(FindingRule, id, view, severities, needs, page)


def replayed(action: str, gain: "Gain", sure: bool = True) -> Change:
    certainty: Literal["likely", "at_most"] = "likely" if sure else "at_most"
    return Change(action=action, gain_us=gain.us, uncertainty_us=gain.uncertainty_us, certainty=certainty)


def saving(action: str, cost_us: float | None) -> Change | None:
    """For a cost that all ranks bear alike, and that the change removes."""
    return Change(action=action, gain_us=cost_us, uncertainty_us=_DOUBT_OF_A_SAVING * cost_us) if cost_us else None


def steady_count(report: RunReport) -> int:
    return sum(step.steady for step in report.steps)


def needs_causes(report: RunReport) -> str | None:
    if report.backend == "nccl" and not report.communication.on_gpu:
        return "Its traces have no GPU kernels: add `ProfilerActivity.CUDA` to the profiler's activities."
    is_timed = any(step.steady and step.duration_us for step in report.steps)
    return None if is_timed else "It has no timed steady step."


def damaged_files(report: RunReport) -> str | None:
    damage = [problem for problem in report.problems if problem.id in _DAMAGE]
    if not damage:
        return None if report.ranks and report.kind else "No trace could be read."
    return describe_problem(damage[0]) + (f" And {counted(len(damage) - 1, 'more problem')}." if damage[1:] else "")


def describe_problem(problem: Problem) -> str:
    named = problem.file is None or problem.file in problem.message
    return problem.message if named else f"`{problem.file}`: {problem.message}"


def missing_ranks(report: RunReport) -> str | None:
    present = len(report.ranks)
    if report.world_size is None or present >= report.world_size:
        return None
    return f"It has traces of {present:,} of {report.world_size:,} ranks."


def needs_ddp(report: RunReport) -> str | None:
    return None if report.kind == "ddp" else "Its traces show no DistributedDataParallel."


def needs_parameters(report: RunReport) -> str | None:
    if any(bucket.parameters for bucket in report.buckets.observed):
        return None
    return needs_ddp(report) or "Its traces do not show the parameters: profile with `record_shapes=True`."
