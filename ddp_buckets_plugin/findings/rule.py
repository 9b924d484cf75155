"""How a finding is declared."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct, structs

from ddp_buckets_plugin.schema.balance import Balance
from ddp_buckets_plugin.schema.report import Finding, RunReport, Severity, View

#: Says why a run could not have raised a finding even if its cause were there.
Need = Callable[[RunReport], str | None]


class Figures(Struct, frozen=True):
    """What the rules judge."""

    #: As yet without findings.
    report: RunReport
    balance: Balance | None = None


class Advice(Struct, frozen=True, kw_only=True):
    """The part of a ``Finding`` that depends on the run."""

    severity: Severity
    ranks: tuple[int, ...] = ()
    title: str
    detail: str
    fix: str
    cost_us_per_step: float | None = None
    cost_bytes: int | None = None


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
