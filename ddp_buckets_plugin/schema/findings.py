"""What is wrong with a job, and what a change would gain."""

from typing import Literal

from msgspec import Struct

Severity = Literal["info", "warning", "critical"]
#: From the mildest to the worst.
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")


View = Literal["overview", "buckets", "memory", "time", "communication", "history", "plan"]


class Change(Struct, frozen=True, kw_only=True):
    #: The id of the finding behind it; for a plan, ``bucket-cap``, ``compression`` or ``checkpointing``.
    id: str = ""
    #: What to do, in a few words.
    action: str
    #: By how much it would shorten the mean step. The gains of several changes need not add up.
    gain_us: float
    uncertainty_us: float | None = None
    #: The step that it would shorten, if that is the history's and not the window's.
    step_us: float | None = None
    #: "at_most" if the gain takes for granted that the whole cost goes away, which the trace cannot show.
    certainty: Literal["likely", "at_most"] = "likely"
    code: str | None = None
    #: The view that shows the evidence.
    view: View = "plan"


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


def at_least(finding: Finding, severity: Severity) -> bool:
    return SEVERITIES.index(finding.severity) >= SEVERITIES.index(severity)
