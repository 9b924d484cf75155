"""How a finding is declared."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct, structs

from ddp_buckets_plugin.advice.evidence import Need
from ddp_buckets_plugin.job.step_table import Choice
from ddp_buckets_plugin.model.statistics import Estimate
from ddp_buckets_plugin.model.units import format_time
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.schema.findings import Change, Finding, Severity, View
from ddp_buckets_plugin.whatif.analysis import Analysis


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
    #: Where the evidence is, if that is not in the rule's own view.
    view: View | None = None


class FindingRule(Struct, frozen=True):
    id: str
    view: View
    severities: tuple[Severity, ...]
    #: Without these, a run could not raise the finding even if its cause were there.
    needs: tuple[Need, ...]
    #: The ``RULES_VERSION`` in which it last changed.
    since: int
    #: Its page in the docs.
    page: str
    #: Its docstring is the finding's help text.
    advise: Callable[[Analysis], Advice | None]

    def apply(self, analysis: Analysis) -> Finding | None:
        advice = self.advise(analysis)
        if advice is None:
            return None
        change, view = advice.change, advice.view or self.view
        if change and not change.id:
            change = structs.replace(change, id=self.id, view=view, code=change.code or advice.code)
        return Finding(id=self.id, **structs.asdict(structs.replace(advice, change=change, view=view)))


def finding(
    id: str, view: View, *severities: Severity, needs: tuple[Need, ...], since: int, page: str
) -> Callable[[Callable[[Analysis], Advice | None]], FindingRule]:
    """Declare a finding. The report, ``--fail-on``, ``compare`` and the docs' table all derive from this."""
    return partial(FindingRule, id, view, severities, needs, since, page)


def priced(action: str, estimate: Estimate, cost_us: float, sure: bool = True) -> Change:
    """Return a change that gains what the replay says, but at most ``cost_us``.

    A replay also wins back the waiting that a cost causes on other ranks, and only the cost itself is promised.
    """
    return Change(
        action=action,
        gain_us=min(max(estimate.gain_us, 0.0), cost_us),
        uncertainty_us=estimate.uncertainty_us,
        certainty="likely" if sure else "at_most",
    )


def removing(facts: Facts, action: str, choice: Choice, most_us: float | None, sure: bool = True) -> Change | None:
    """Price a change that takes up to ``most_us`` of the chosen keys out of the mean step."""
    return priced(action, facts.table.without(choice, most_us), most_us, sure) if facts.table and most_us else None


def stack_hint(facts: Facts) -> str:
    return "" if facts.evidence.reference.trace.has_stacks else " Profile with `with_stack=True` to see the line."


def warning_if(condition: bool) -> Severity:
    return "warning" if condition else "info"


def of_the_step(facts: Facts, cost_us: float) -> str:
    return f"{format_time(cost_us)} of the {format_time(facts.pace.mean_step_us or 0)} step"
