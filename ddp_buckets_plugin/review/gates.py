"""The gates of ``ddp-buckets check``. One that lacks its evidence is undecided, which is not a pass."""

import math
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.advice.evidence import damaged_files, describe_problem, missing_ranks
from ddp_buckets_plugin.advice.findings.registry import RULES, SPECIAL_CASES
from ddp_buckets_plugin.model.problem import ProblemKind
from ddp_buckets_plugin.model.statistics import LEAST_NOISE
from ddp_buckets_plugin.review.comparison import on_shared_ranks
from ddp_buckets_plugin.review.findings import blind_spot
from ddp_buckets_plugin.review.interference import caveat_on_time
from ddp_buckets_plugin.review.metrics import (
    format_quantity,
    fullest_memory,
    peak_change,
    sent_change,
    throughput_changes,
    total_change,
)
from ddp_buckets_plugin.review.models import are_different_models
from ddp_buckets_plugin.review.settings import changed_settings, is_same_work
from ddp_buckets_plugin.review.throughput import Throughput, compare_throughput, steps_to_settle
from ddp_buckets_plugin.schema.comparison import MetricChange
from ddp_buckets_plugin.schema.findings import SEVERITIES, at_least
from ddp_buckets_plugin.schema.report import RunReport

PROBLEM_IDS = tuple(sorted(kind.id for kind in ProblemKind))
#: Everything that ``--fail-on`` accepts.
TRIGGERS = (*SEVERITIES, *RULES, *PROBLEM_IDS)


class GateResult(Struct, frozen=True):
    gate: str
    status: Literal["pass", "fail", "undecided"]
    #: Sentences, the deciding one first.
    reasons: tuple[str, ...]


def trigger_gate(run: RunReport, trigger: str, allow_missing_ranks: bool = False) -> GateResult:
    """Fail on a finding or problem with this id, or on a finding of this severity or a higher one."""
    gate = f"--fail-on {trigger}"
    if hits := _hits(run, trigger):
        return GateResult(gate, "fail", hits)
    if trigger in PROBLEM_IDS:
        return GateResult(gate, "pass", (f"No `{trigger}` problem.",))
    if trigger in RULES and (blind := blind_spot(run, trigger)):
        return GateResult(gate, "undecided", (f"The run cannot show `{trigger}`. {blind}",))
    if trigger in RULES:
        return _pass_if_whole(gate, [f"No `{trigger}` finding."], {"run": run}, allow_missing_ranks)
    reasons = [f"No finding of severity {trigger} or above."]
    severe = SEVERITIES[SEVERITIES.index(trigger) :]
    if unseen := [
        f"`{id}`" for id, rule in RULES.items() if set(rule.severities) & set(severe) and blind_spot(run, id)
    ]:
        reasons.append(f"The evidence could not show {', '.join(unseen)}. Name an id to require its evidence.")
    return _pass_if_whole(gate, reasons, {"run": run}, allow_missing_ranks)


def ending_gates(run: RunReport) -> list[GateResult]:
    """A job that hung or crashed passes no check, whichever gates were asked for."""
    reasons = (run.ending.summary, *(one.detail for one in run.findings if one.id in ("hang", "crash")))
    return [GateResult("ending", "fail", reasons)] if run.ending.has_failed else []


def throughput_gate(base: RunReport, run: RunReport, limit_pct: float, allow_missing_ranks: bool = False) -> GateResult:
    """A drop past the limit never passes. If noise could explain it, the gate is undecided."""
    gate, sides = f"--max-throughput-drop {limit_pct:g}", {"base": base, "run": run}
    same_model = not are_different_models(base, run)
    throughput = compare_throughput(*on_shared_ranks(base, run), same_model)
    if not (throughput.base and throughput.run):
        side = "run" if throughput.base else "base"
        why = damaged_files(sides[side]) or "Profile steps after the first two."
        return GateResult(gate, "undecided", (f"The {side} has no timed steady step. {why}",))
    if throughput.measure == "steps" and not is_same_work(changed_settings(base, run)):
        lacks_shapes = any(one.id == "no-shapes" for side in (base, run) for one in side.problems)
        remedy = "Profile with `record_shapes=True`." if lacks_shapes else "Judge by the step times in `compare`."
        why = f"A step is not the same work in both runs, and its samples are unknown. {remedy}"
        return GateResult(gate, "undecided", (why,))
    metrics = throughput_changes(throughput)
    reasons = list(map(_describe, metrics))
    # Where both runs stall, a long evaluation must not water down a loss in the training steps.
    judged = metrics[: 2 if throughput.base.stalls and throughput.run.stalls else 1]
    over = [metric for metric in judged if -(metric.change_pct or 0) > limit_pct]
    if any(metric.verdict == "worse" for metric in over):
        return _fail_on_time(gate, reasons, base, run, throughput)
    if over:
        steps = steps_to_settle(throughput, -(over[0].change_pct or 0) / 100)
        why = f"That is past the limit, but noise could explain it. About {steps:,} steps on each side would settle it."
        return GateResult(gate, "undecided", (*reasons, why))
    room = limit_pct + (metrics[0].change_pct or 0)
    if metrics[0].change and 100 * (throughput.noise() or math.inf) > room:
        steps = steps_to_settle(throughput, max(room / 100, LEAST_NOISE))
        reasons.append(f"Noise could hide a drop past the limit. About {steps:,} steps on each side would settle it.")
    return _pass_if_whole(gate, reasons, sides, allow_missing_ranks)


def sent_gate(base: RunReport, run: RunReport, limit_pct: float, allow_missing_ranks: bool = False) -> GateResult:
    gate, metric, sides = f"--max-sent-increase {limit_pct:g}", sent_change(base, run), {"base": base, "run": run}
    if metric.base is None or metric.run is None:
        side = "base" if metric.base is None else "run"
        why = damaged_files(sides[side]) or "Profile whole steps with `record_shapes=True`."
        return GateResult(gate, "undecided", (f"What the {side} sends is not known. {why}",))
    if 100 * (metric.run - metric.base) > metric.base * limit_pct:
        return GateResult(gate, "fail", (_describe(metric),))
    return _pass_if_whole(gate, [_describe(metric)], sides, allow_missing_ranks)


def memory_gate(base: RunReport, run: RunReport, limit_pct: float, allow_missing_ranks: bool = False) -> GateResult:
    """Judge the fullest rank's total and its allocator's peak, each where both runs have it in the same sense."""
    gate = f"--max-memory-regression {limit_pct:g}"
    total, peak = total_change(base, run), peak_change(base, run)
    judged = [metric for metric in (total, peak) if metric.change_pct is not None]
    if over := [metric for metric in judged if (metric.change_pct or 0) > limit_pct]:
        return GateResult(gate, "fail", tuple(map(_describe, over)))
    reasons = [_describe(metric) for metric in judged]
    sides = {"base": base, "run": run}
    for side, peak_bytes in (("base", peak.base), ("run", peak.run)):
        # The known tensors leave out the activations, so they can fail the gate but not pass it.
        if peak_bytes is None and fullest_memory(sides[side]).scope in (None, "tensors"):
            why = damaged_files(sides[side]) or "Profile it with `profile_memory=True`."
            return GateResult(gate, "undecided", (f"The {side}'s memory was not measured. {why}", *reasons))
    if fullest_memory(base).scope != fullest_memory(run).scope or not judged:
        return GateResult(gate, "undecided", (f"{total.label}: {total.note}", *reasons))
    return _pass_if_whole(gate, reasons, sides, allow_missing_ranks)


def _fail_on_time(
    gate: str, reasons: Iterable[str], base: RunReport, run: RunReport, throughput: Throughput
) -> GateResult:
    """A caveat does not undo the failure: a job can crowd its own cores, or slow down only after its first steps."""
    caveat = caveat_on_time(base, run, throughput, is_same_work(changed_settings(base, run)))
    return GateResult(gate, "fail", (*reasons, f"But {caveat}. Run it again.") if caveat else tuple(reasons))


def _hits(run: RunReport, trigger: str) -> tuple[str, ...]:
    ids = (trigger, *SPECIAL_CASES.get(trigger, ()))
    severity = next((each for each in SEVERITIES if each == trigger), None)
    findings = [each for each in run.findings if each.id in ids or (severity and at_least(each, severity))]
    problems = [problem for problem in run.problems if problem.id == trigger]
    return (
        *(f"{finding.title.rstrip('.')} (`{finding.id}`, {finding.severity}). {finding.fix}" for finding in findings),
        *map(describe_problem, problems),
    )


def _pass_if_whole(
    gate: str, reasons: Iterable[str], sides: dict[str, RunReport], allow_missing_ranks: bool
) -> GateResult:
    blocking, allowed = [], []
    for side, report in sides.items():
        if reason := damaged_files(report):
            blocking.append(f"The {side} is incomplete. {reason}")
        elif (reason := missing_ranks(report)) and allow_missing_ranks:
            allowed.append(f"The {side} is incomplete. {reason}")
        elif reason:
            blocking.append(f"The {side} is incomplete. {reason} To judge by those, pass `--allow-missing-ranks`.")
    return GateResult(gate, "undecided" if blocking else "pass", (*blocking, *reasons, *allowed))


def _describe(metric: MetricChange) -> str:
    before, after = (format_quantity(value or 0, metric.unit) for value in (metric.base, metric.run))
    noise = ""
    if metric.unit in ("us", "per_s") and metric.noise is not None and metric.base:
        noise = f", noise ±{100 * metric.noise / metric.base:.1f}%"
    change = "" if metric.change_pct is None else f" ({metric.change_pct:+.1f}%{noise})"
    return f"{metric.label}: {before} to {after}{change}."
