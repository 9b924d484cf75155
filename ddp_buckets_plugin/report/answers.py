"""Is the job correct, where do its time and its memory go, and what should change first, each in a few words."""

import re
from collections import Counter
from collections.abc import Iterable

from ddp_buckets_plugin.advice.findings.rule import damaged_files, needs_causes
from ddp_buckets_plugin.job.step_table import Ledger, of
from ddp_buckets_plugin.model.causes import Cause
from ddp_buckets_plugin.model.units import format_bytes, format_time
from ddp_buckets_plugin.rank.causes import IN_GRAPH
from ddp_buckets_plugin.report.verdict import leading_change, stands_out
from ddp_buckets_plugin.schema.answers import Answer
from ddp_buckets_plugin.schema.changes import describe_gain
from ddp_buckets_plugin.schema.communication import CAUSE_NAMES
from ddp_buckets_plugin.schema.memory import PART_WORDS, PEAK_WORDS, MemoryPart, RankMemory
from ddp_buckets_plugin.schema.report import RunReport

_MOST_LISTED = 3
_LEAST_SHARE = 0.02
#: A job that computes for less of its step is not called fine.
_BUSY_SHARE = 0.75
_NOT_KNOWN = "Not known"
_NEEDS_TRACE = "That takes a profiler trace, and this run has none."
_TOTALS = {"gpu": "{} in use on the GPU", "allocator": "{} held by PyTorch", "tensors": "At least {}"}
#: A full stop inside code or a number ends nothing.
_FIRST_SENTENCE = re.compile(r"(?:`[^`]*`|[^`])*?[.?!](?=\s+[^a-z])")
_BESIDE_TENSORS = ("cache", "outside_allocator", "extra_context", "other_processes", "unexplained")
#: For findings that come without a timed change, which would have named the action.
_ACTIONS = {
    "unsynced-gradients": "Bring the replicas back in sync",
    "out-of-memory": "Make the job fit its memory",
    "extra-context": "Remove the extra CUDA contexts",
    "memory-growth": "Stop the memory from growing",
    "exposed-communication": "Shorten the exposed communication",
}
_CAUSE_WORDS: dict[Cause, str] = CAUSE_NAMES | {
    "transfer": "exposed transfer",
    "input": "the DataLoader",
    "allocator": "the allocator",
    "unknown": "unexplained gaps",
}


def answer_all(report: RunReport, ledger: Ledger | None) -> tuple[Answer, ...]:
    if report.kind is None and not report.summary.untraced:
        return ()
    return _correct(report), _time(report, ledger), _memory(report), _change(report, ledger)


def _correct(report: RunReport) -> Answer:
    sync = report.sync
    if sync.status == "unknown":
        detail = sync.summary if report.kind else _NEEDS_TRACE
        return Answer(question="correct", title=_NOT_KNOWN, detail=detail, mark="unknown", view="buckets")
    if sync.status == "diverging":
        title = "No: the replicas differ"
        return Answer(question="correct", title=title, detail=sync.summary, mark="critical", view="buckets")
    title = "The replicas are in sync" if report.summary.sync else "Nothing to keep in sync"
    return Answer(question="correct", title=title, detail=sync.summary, mark="good", view="buckets")


def _time(report: RunReport, ledger: Ledger | None) -> Answer:
    by_cause: Counter[str] = Counter()
    # Only the other ranks' traces tell a transfer from waiting for them.
    words = _CAUSE_WORDS | ({"transfer": "transfer or waiting"} if len(report.ranks) < (report.world_size or 0) else {})
    for one in ledger.largest(lambda _: True) if ledger else ():
        by_cause["gaps in CUDA graphs" if one.where == IN_GRAPH else words[one.cause]] += round(one.us * 1e3)
    if not ledger or not by_cause.total():
        reason = needs_causes(report) or damaged_files(report) or "Its ranks have no timed step in common."
        detail = reason if report.kind else _NEEDS_TRACE
        return Answer(question="time", title=_NOT_KNOWN, detail=detail, mark="unknown", view="communication")
    first, *rest = (f"{size / by_cause.total():.0%} to {name}" for name, size in _largest(by_cause))
    detail = f"Then {' and '.join(rest)}. " if rest else ""
    detail += f"The mean step takes {format_time(report.summary.mean_step_us or 0)}."
    return Answer(question="time", title=first.replace(" to ", " goes to ", 1), detail=detail, view="buckets")


def _memory(report: RunReport) -> Answer:
    if failures := [one for one in report.memory.out_of_memory if not one.survived]:
        parts = failures[0].parts
        detail = f"The card held {_listed(_by_word(parts))}." if parts else "The log does not say what filled it."
        return Answer(question="memory", title="It ran out of memory", detail=detail, mark="critical", view="memory")
    fullest = max(report.ranks, key=lambda rank: _extent(rank.memory)[0], default=None)
    if fullest and (extent := _extent(memory := fullest.memory))[0]:
        title = extent[1].format(format_bytes(extent[0]))
        if len({format_bytes(_extent(rank.memory)[0]) for rank in report.ranks}) > 1:
            title += f" (rank {fullest.rank})"
        detail, growth = _explain(memory), report.memory.growth
        if grows := growth and any(one.id == "memory-growth" for one in report.findings):
            detail = f"It grows by {format_bytes(growth.bytes_per_step)} a step. {detail}"
        is_risky = memory.tight or grows
        return Answer(
            question="memory", title=title, detail=detail, mark="warning" if is_risky else "plain", view="memory"
        )
    if report.kind is None and report.summary.peak_memory_bytes:
        title = _TOTALS["gpu"].format(format_bytes(report.summary.peak_memory_bytes))
        return Answer(question="memory", title=title, detail=report.memory.summary, view="memory")
    detail = "Profile with `record_shapes=True` and `profile_memory=True`."
    return Answer(question="memory", title=_NOT_KNOWN, detail=detail, mark="unknown", view="memory")


def _extent(memory: RankMemory) -> tuple[int, str]:
    """Return the figure that says most about a rank, and the words for it."""
    if memory.at_peak and memory.scope != "gpu":
        return memory.at_peak.bytes, "A peak of {}"
    return memory.total_bytes or 0, _TOTALS[memory.scope or "tensors"]


def _explain(memory: RankMemory) -> str:
    """Name the parts of the figure that ``_extent`` gives."""
    rest = _by_word(part for part in memory.parts if part.category in _BESIDE_TENSORS)
    if memory.at_peak and memory.scope == "gpu" and 0 < rest.total() < (total_bytes := memory.total_bytes or 0):
        return f"Tensors take {format_bytes(total_bytes - rest.total())}, then come {_listed(rest)}."
    if memory.at_peak and memory.at_peak.bytes and memory.scope != "gpu":
        return f"Largest: {_listed(Counter({PEAK_WORDS[one.category]: one.bytes for one in memory.at_peak.parts}))}."
    lacks = " For the rest, set `profile_memory=True`." if memory.scope == "tensors" else ""
    return f"Largest: {_listed(_by_word(memory.parts))}.{lacks}"


def _by_word(parts: Iterable[MemoryPart]) -> Counter[str]:
    return sum((Counter({PART_WORDS[part.category]: part.bytes}) for part in parts), Counter())


def _largest(sizes: Counter[str]) -> list[tuple[str, int]]:
    return [(name, size) for name, size in sizes.most_common(_MOST_LISTED) if size >= _LEAST_SHARE * sizes.total()]


def _listed(sizes_bytes: Counter[str]) -> str:
    *others, last = [f"{name} ({format_bytes(size)})" for name, size in _largest(sizes_bytes)] or ["nothing"]
    return f"{', '.join(others)} and {last}" if others else last


def _change(report: RunReport, ledger: Ledger | None) -> Answer:
    """In the verdict's order: a wrong or failing job, then the largest gain, then any other warning."""
    worst = next((one for one in report.findings if one.severity != "info"), None)
    is_urgent = worst and worst.severity == "critical" and not worst.change
    change = None if is_urgent else leading_change(report) or (None if worst else next(iter(report.changes), None))
    if change:
        finding = next((one for one in report.findings if one.change == change), None)
        opening = "That" if leading_change(report) else "This is optional, and"
        gain = f"{opening} would gain {describe_gain(change, report.summary.mean_step_us)}."
        # Beside the verdict, which has the gain, there is room to say how.
        how = _first_sentence(finding.fix) if finding and leading_change(report) else ""
        return Answer(
            question="change",
            title=change.action,
            detail=how if how and not how.startswith(change.action) else gain,
            mark=finding.severity if finding and finding.severity != "info" else "plain",
            view=change.view,
            finding=finding.id if finding else None,
        )
    if notable := worst or next((one for one in report.findings if stands_out(one, report)), None):
        return Answer(
            question="change",
            title=_ACTIONS.get(notable.id, notable.title),
            detail=_first_sentence(notable.fix),
            mark="plain" if notable.severity == "info" else notable.severity,
            view=notable.view,
            finding=notable.id,
        )
    if ledger and report.kind == "other_distributed" and not report.communication.trains:
        detail = "The window has no backward pass, so there is no training step to speed up."
        return Answer(question="change", title="Nothing to judge", detail=detail, mark="unknown", view="communication")
    if ledger and (busy := ledger.table(of("compute")).sum() / (ledger.table(lambda _: True).sum() or 1)) < _BUSY_SHARE:
        detail = f"Compute takes only {busy:.0%} of the step, but no change that we can test is sure to shorten it."
        return Answer(question="change", title="No sure gain", detail=detail, view="plan")
    if ledger:
        detail = "The step is mostly compute, and no change that we model would gain more than the noise."
        return Answer(question="change", title="Nothing to speed up", detail=detail, mark="good", view="plan")
    detail = "No fault shows, but the gain of a change is known only from timed steps."
    return Answer(question="change", title=_NOT_KNOWN, detail=detail, mark="unknown", view="plan")


def _first_sentence(text: str) -> str:
    return first[0] if (first := _FIRST_SENTENCE.match(text)) else text
