"""How a finding is declared, and what a run's evidence cannot show, so that silence is not taken for health."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct, structs

from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.schema.balance import Balance
from ddp_buckets_plugin.schema.plan import Plan
from ddp_buckets_plugin.schema.report import Finding, RunReport, Severity, View

#: Says why a run could not have raised a finding even if its cause were there.
Need = Callable[[RunReport], str | None]
_DAMAGE = {kind.id for kind in ProblemKind if kind.is_damage}
#: Times scatter so much that two steady steps can agree by chance.
STEPS_TO_RULE_OUT_CHANCE = 3


class Figures(Struct, frozen=True):
    """What the rules judge."""

    #: As yet without findings.
    report: RunReport
    balance: Balance | None = None
    #: What DDP would do for a job that sends its gradients in another way.
    plan: Plan | None = None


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
        return Finding(id=self.id, view=self.view, **structs.asdict(advice)) if advice else None


def finding(
    id: str, view: View, *severities: Severity, needs: Need, page: str
) -> Callable[[Callable[[Figures], Advice | None]], FindingRule]:
    """Declare a finding. The report, ``--fail-on``, ``compare`` and the docs' table all derive from this."""
    return partial(FindingRule, id, view, severities, needs, page)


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
