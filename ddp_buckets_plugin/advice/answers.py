"""The verdict and the four answers. All that they say of what to change comes from one ``Lead``."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.advice.causes import CAUSE_WORDS, describe_gain, gain_sentence
from ddp_buckets_plugin.advice.ending import describe_ending
from ddp_buckets_plugin.advice.evidence import damaged_files, lacks
from ddp_buckets_plugin.advice.findings.history import WRONG_TRAINING
from ddp_buckets_plugin.advice.layout import describe_layout
from ddp_buckets_plugin.advice.memory.account import describe_memory
from ddp_buckets_plugin.advice.sync import describe_sync
from ddp_buckets_plugin.job.step_table import of
from ddp_buckets_plugin.model.causes import PLACE_LABELS, Cause
from ddp_buckets_plugin.model.limits import DOMINANT_SHARE, LARGE_SHARE, MOST, SMALL_SHARE
from ddp_buckets_plugin.model.units import format_bytes, format_time, listed, name_numbers
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.schema.answers import Answer
from ddp_buckets_plugin.schema.findings import Change, Finding, View, at_least
from ddp_buckets_plugin.schema.memory import CATEGORY_WORDS, MemoryCategory, MemoryPart

_MOST_LISTED = 3
_NOT_KNOWN = "Not known"
_NEEDS_TRACE = "That takes a profiler trace, and this run has none."
_TOTALS = {"gpu": "{} in use on the GPU", "allocator": "{} held by PyTorch", "tensors": "At least {}"}
#: For findings that come without a timed change, which would have named the action.
_ACTIONS = {
    "hang": "Remove the cause of the wait",
    "crash": "Fix the first fault",
    "unsynced-gradients": "Bring the replicas back in sync",
    "out-of-memory": "Make the job fit its memory",
    "extra-context": "Remove the extra CUDA contexts",
    "memory-growth": "Stop the memory from growing",
    "host-memory-growth": "Stop the host's memory from growing",
    "slowing-down": "Find what makes the steps longer",
    "same-data": "Give each rank its own data",
    "repeated-epoch": "Shuffle anew in each epoch",
    "unsynced-buffers": "Update the buffers alike on all ranks",
    "local-clipping": "Clip by the norm of the whole model",
    "pipeline-bubble": "Run more micro-batches",
    "exposed-communication": "Shorten the exposed communication",
}


class Lead(Struct, frozen=True):
    """What to attend to first. Both are None for a run that needs nothing."""

    finding: Finding | None = None
    change: Change | None = None


def choose_lead(facts: Facts, findings: Sequence[Finding], changes: Sequence[Change]) -> Lead:
    """Take a wrong or failing job, then the largest gain if it is large or has a warning, then any other warning."""
    if findings and ((findings[0].severity == "critical" and not findings[0].change) or findings[0].id == "hang"):
        return Lead(findings[0])
    if wrong := _wrong_training(findings):
        return Lead(wrong)
    slowing = next((one for one in findings if one.id == "slowing-down"), None)
    if slowing and all(change.gain_us < (slowing.cost_us_per_step or 0) for change in changes):
        return Lead(slowing)
    if changes:
        warns = any(one.change and at_least(one, "warning") for one in findings)
        if warns or (changes[0].certainty == "likely" and facts.share_of_step(changes[0].gain_us) >= LARGE_SHARE):
            return Lead(next((one for one in findings if one.change == changes[0]), None), changes[0])
    # An `info` finding is unsure of its cause. It still leads if the time that it reports dominates the step.
    notable = (
        one for one in findings if one.severity != "info" or facts.share_of_step(one.cost_us_per_step) >= DOMINANT_SHARE
    )
    return Lead(next(notable, None))


def _wrong_training(findings: Sequence[Finding]) -> Finding | None:
    return next((one for one in findings if one.id in WRONG_TRAINING), None)


def write_verdict(facts: Facts, lead: Lead) -> str:
    if facts.sync.cause and not facts.ending.has_failed:
        return f"{describe_sync(facts).summary} Fix that before anything else."
    sentences = [f"{lead.finding.title}."] if lead.finding else []
    if lead.change:
        sentences.append(gain_sentence(lead.change, facts.pace.mean_step_us))
    if sentences or facts.traced:
        return " ".join(sentences) or describe_layout(facts).summary
    if not facts.is_untraced:
        return "No trace in this run could be read."
    if not (facts.ranks or facts.gpus or facts.memory.out_of_memory):
        return describe_ending(facts.ending).summary
    memory = describe_memory(facts)
    return memory.peak_summary or memory.summary


def answer_all(facts: Facts, findings: Sequence[Finding], lead: Lead, changes: Sequence[Change]) -> tuple[Answer, ...]:
    if not (facts.traced or facts.is_untraced):
        return ()
    answers = _correct(facts, findings), _time(facts), _memory(facts), _change(facts, lead, changes)
    return tuple(replace(answer, steps=_steps_behind(facts, answer)) for answer in answers)


def _steps_behind(facts: Facts, answer: Answer) -> tuple[int, int] | None:
    if answer.view == "overview":
        return None
    if facts.history and answer.view == "history":
        return facts.history.first_step, facts.history.last_step
    numbers = facts.table.steps if facts.table and answer.question == "time" else [step.number for step in facts.steps]
    if answer.question == "correct" and facts.history and facts.sync.checked_step is not None:
        numbers = [*numbers, facts.history.first_step, facts.sync.checked_step]
    return (min(numbers), max(numbers)) if numbers and answer.mark != "unknown" else None


def _correct(facts: Facts, findings: Sequence[Finding]) -> Answer:
    view: View = "history" if facts.sync.parting and facts.sync.cause == "weights" else "buckets"
    answer = partial(Answer, question="correct", detail=describe_sync(facts).summary, view=view)
    if facts.ending.has_failed:
        before = {"synced": "the replicas were in sync", "diverging": "the replicas differed too"}
        known = before.get(facts.sync.status) if facts.has_replicas else None
        detail = f"In the profiled steps {known}." if known else "Whether its replicas were in sync is not known."
        title = f"No: it likely {facts.ending.status}" if facts.ending.is_presumed else f"No: it {facts.ending.status}"
        return answer(title=title, detail=detail, mark="critical", view="overview")
    if facts.sync.cause:
        title = "No: the replicas differ" if facts.sync.status == "diverging" else "No: gradients are lost"
        return answer(title=title, mark="critical")
    if wrong := _wrong_training(findings):
        return answer(title=wrong.title, detail=wrong.detail, mark="warning", view=wrong.view, finding=wrong.id)
    if facts.sync.status == "unknown":
        return answer(title=_NOT_KNOWN, mark="unknown")
    return answer(title="The replicas are in sync" if facts.has_replicas else "Nothing to keep in sync", mark="good")


def _time(facts: Facts) -> Answer:
    table = facts.table
    if not (table and table.mean_step_us):
        reason = lacks(facts, ["timed_steps"]) or damaged_files(facts) or "Its ranks have no timed step in common."
        detail = reason if facts.traced else _NEEDS_TRACE
        return Answer(question="time", title=_NOT_KNOWN, detail=detail, mark="unknown", view="time")
    # Only the other ranks' traces tell a transfer from waiting for them.
    words = CAUSE_WORDS | ({"transfer": "transfer or waiting"} if facts.lacks_ranks else {})
    by_cause_us: dict[tuple[Cause, str], float] = defaultdict(float)
    for key, us in table.largest(lambda _: True):
        by_cause_us[key.cause, PLACE_LABELS["graph"] if key.is_at("graph") else words[key.cause]] += us
    ((cause, name), first_us), *rest = _largest(by_cause_us)
    shares = [f"{us / table.mean_step_us:.0%} to {other}" for (_, other), us in rest]
    detail = f"Then {listed(shares)}. " if shares else ""
    detail += f"The mean step takes {format_time(table.mean_step_us)}."
    if facts.delays and (stall := facts.delays.stall):
        detail += f" That includes a stall in {name_numbers('step', stall.steps)}."
    title = f"{first_us / table.mean_step_us:.0%} goes to {name}"
    return Answer(question="time", title=title, detail=detail, view="time", cause=cause)


def _memory(facts: Facts) -> Answer:
    answer = partial(Answer, question="memory", view="memory")
    if failures := [one for one in facts.memory.out_of_memory if not one.survived]:
        parts = failures[0].parts
        detail = f"The card held {_largest_parts(parts)}." if parts else "The log does not say what filled it."
        return answer(title="It ran out of memory", detail=detail, mark="critical")
    if (fullest := facts.fullest) and (memory := fullest.memory).scope and memory.total_bytes:
        title = _TOTALS[memory.scope].format(format_bytes(memory.total_bytes))
        if len({format_bytes(rank.memory.total_bytes or 0) for rank in facts.ranks}) > 1:
            title += f" (rank {fullest.rank})"
        detail = f"Largest: {_largest_parts(memory.parts)}."
        if memory.scope == "tensors":
            detail += f" {_how_to_see_the_rest(facts, fullest.rank)}"
        if growth := facts.memory.growth:
            detail = f"It grows by {format_bytes(growth.bytes_per_step)} a step. {detail}"
        return answer(title=title, detail=detail, mark="warning" if memory.tight or growth else "plain")
    if not facts.traced and (held_bytes := max((gpu.held_bytes for gpu in facts.gpus), default=0)):
        return answer(title=_TOTALS["gpu"].format(format_bytes(held_bytes)), detail=describe_memory(facts).summary)
    return answer(
        title=_NOT_KNOWN, detail="Profile with `record_shapes=True` and `profile_memory=True`.", mark="unknown"
    )


def _how_to_see_the_rest(facts: Facts, rank: int) -> str:
    own = facts.evidence.run.ranks.get(rank)
    if own and own.usage.lacks_totals:
        return "For the rest, profile with a current PyTorch."
    shapes = "" if own and own.has_shapes else " and `record_shapes=True`"
    return f"For the rest, set `profile_memory=True`{shapes}."


_Name = TypeVar("_Name")


def _largest(sizes: Mapping[_Name, float]) -> list[tuple[_Name, float]]:
    ordered = sorted(sizes.items(), key=lambda pair: -pair[1])[:_MOST_LISTED]
    return [(name, size) for name, size in ordered if size >= SMALL_SHARE * sum(sizes.values())]


def _largest_parts(parts: Iterable[MemoryPart]) -> str:
    sizes: dict[MemoryCategory, float] = defaultdict(float)
    for part in parts:
        sizes[part.category] += part.bytes
    return listed([f"{CATEGORY_WORDS[category]} ({format_bytes(size)})" for category, size in _largest(sizes)])


def _change(facts: Facts, lead: Lead, changes: Sequence[Change]) -> Answer:
    answer, finding, table = partial(Answer, question="change"), lead.finding, facts.table
    if finding:
        answer = partial(answer, mark="plain" if finding.severity == "info" else finding.severity, finding=finding.id)
        if not lead.change:
            return answer(title=_ACTIONS.get(finding.id, finding.title), detail=finding.fix, view=finding.view)
    if change := lead.change or next(iter(changes), None):
        gain = describe_gain(change, facts.pace.mean_step_us)
        detail = f"That would gain {gain}." if lead.change else f"This is optional, and would gain {gain}."
        return answer(title=change.action, detail=detail, view=change.view)
    if table is None:
        detail = "No fault shows, but the gain of a change is known only from timed steps."
        return answer(title=_NOT_KNOWN, detail=detail, mark="unknown", view="plan")
    if facts.has_replicas and not facts.uses_ddp and not facts.communication.trains:
        detail = "The window has no backward pass, so there is no training step to speed up."
        return answer(title="Nothing to judge", detail=detail, mark="unknown", view="communication")
    if (busy := table.mean_us(of("compute")) / (table.mean_step_us or 1)) < MOST:
        detail = f"Compute takes only {busy:.0%} of the step, but no change that we can test is sure to shorten it."
        return answer(title="No sure gain", detail=detail, view="time")
    detail = "The step is mostly compute, and no change that we model would gain more than the noise."
    return answer(title="Nothing to speed up", detail=detail, mark="good", view="plan")
