"""The few sentences that open a report: is the job correct, what to change first, and what it sends and holds."""

import re

from ddp_buckets_plugin.advice.findings.communication import WORTH_WARNING
from ddp_buckets_plugin.schema.changes import Change, describe_gain
from ddp_buckets_plugin.schema.report import Finding, RunReport, at_least
from ddp_buckets_plugin.strategies.strategy import Strategy

#: The share of the step from which a gain leads the verdict even without a warning.
_WORTH_LEADING = 0.10
_ABOUT_BUCKETS = (
    "exposed-communication",
    "low-bandwidth",
    "redundant-sync",
    "repeated-rebuild",
    "unused-parameter-search",
)
#: Their cost is a median over steps and ranks, while a gain is a mean.
_WITH_USUAL_COST = ("input-bound", "launch-bound", "host-sync", "host-work")
_VISIBLY_MORE = 1.1


def write_verdict(report: RunReport, strategy: Strategy) -> str:
    if report.sync.status == "diverging":
        return f"{report.sync.summary} Fix that before anything else."
    # The other sentences say these already.
    told = {"layout-mismatch", *(["extra-context"] if report.memory.headline else [])}
    notable = [one for one in report.findings if one.id not in told and stands_out(one, report)]
    facts = [strategy.opening(report), report.memory.headline]
    if notable and notable[0].severity == "critical" and not notable[0].change:
        sentences = [f"{notable[0].title}.", *facts]
    elif first := leading_change(report):
        finding = next((one for one in report.findings if one.change == first), None)
        advice = f"{first.action} to gain {describe_gain(first, report.summary.mean_step_us)}{_why_more(finding)}."
        if finding and finding.id == "unbucketed-gradients":
            facts.pop(0)
        problem = f"{finding.title}." if finding else None
        if report.kind == "ddp" and finding and finding.id not in _ABOUT_BUCKETS:
            title = re.sub("^[A-Z](?![A-Z])", lambda initial: initial[0].lower(), finding.title)
            problem = f"Buckets are not the problem: {title}."
        sentences = [problem, advice, *facts]
    else:
        sentences = [*facts, *(f"{one.title}." for one in notable[:1])]
    return " ".join(filter(None, sentences))


def _why_more(finding: Finding | None) -> str:
    if not (finding and finding.id in _WITH_USUAL_COST and finding.change and finding.cost_us_per_step):
        return ""
    return ", as some steps or ranks lose more" * (finding.change.gain_us > _VISIBLY_MORE * finding.cost_us_per_step)


def leading_change(report: RunReport) -> Change | None:
    """Return the first change, if it is worth more than a note."""
    first = next(iter(report.changes), None)
    warns = any(one.change and at_least(one, "warning") for one in report.findings)
    is_large = first and first.gain_us >= _WORTH_LEADING * (report.summary.mean_step_us or float("inf"))
    return first if first and (warns or (is_large and first.certainty == "likely")) else None


def stands_out(finding: Finding, report: RunReport) -> bool:
    # A note says that the cause is in doubt, but the time is lost all the same.
    least_us = WORTH_WARNING * (report.summary.step_us or float("inf"))
    return finding.severity != "info" or (finding.cost_us_per_step or 0) >= least_us
