"""Findings about ranks that keep the others waiting."""

from ddp_buckets_plugin.findings.rule import (
    STEPS_TO_RULE_OUT_CHANCE,
    Advice,
    Figures,
    damaged_files,
    finding,
    missing_ranks,
)
from ddp_buckets_plugin.model.units import counted, format_time
from ddp_buckets_plugin.schema.communication import StepPhase, Straggler
from ddp_buckets_plugin.schema.report import RunReport

#: Shares of the step.
_WORTH_WARNING = 0.05
_WORTH_A_HINT = 0.20
_WHERE: dict[StepPhase | None, str] = {
    "input": "before the forward pass, where input is loaded",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in or after the optimizer's step",
    None: "between its collectives",
}
_COMPUTE_FIX = (
    "Check whether it gets larger or longer samples, shares its device, or is throttled by heat or a power "
    "limit. If its device is simply slower, `ddp-buckets balance` gives a batch split."
)
_FIXES: dict[StepPhase | None, str] = {
    "input": "Look at that rank's data loading: its storage, `num_workers`, and the CPU cores that it gets.",
    "forward": _COMPUTE_FIX,
    "backward": _COMPUTE_FIX,
    "optimizer": "Look for work that only that rank does at the end of a step, such as logging or saving checkpoints.",
    None: "Look for work that only that rank does, and check whether it shares its device or is throttled.",
}
_LEAST_GAIN_OF_STEP = 0.1


def _needs_all_ranks(report: RunReport) -> str | None:
    if reason := missing_ranks(report):
        return reason
    if not all(rank.complete for rank in report.ranks):
        return damaged_files(report)
    if len(report.ranks) > 1 and not report.communication.matched:
        return "No collective could be matched across its ranks."
    if (steady := sum(step.steady for step in report.steps)) < STEPS_TO_RULE_OUT_CHANCE:
        return f"It has {counted(steady, 'steady step')}, and telling a slow rank from chance takes three."
    return None


@finding("straggler", "communication", "info", "warning", needs=_needs_all_ranks, page="communication.md#straggler")
def straggler(figures: Figures) -> Advice | None:
    """A rank keeps the others waiting."""
    report, step_us = figures.report, figures.report.summary.step_us
    if not step_us:
        return None
    late = sorted(report.communication.last_arrivers, key=lambda one: -one.late_us_per_step)
    sure = [one for one in late if one.consistent and one.late_us_per_step >= _WORTH_WARNING * step_us]
    if sure:
        return _warning(report, sure, step_us)
    # A short window can only hint, and on the CPU the scheduler alone makes delays of this size.
    may_hint = report.communication.on_gpu and 0 < sum(step.steady for step in report.steps) < STEPS_TO_RULE_OUT_CHANCE
    if may_hint and late and late[0].late_steps and late[0].late_us_per_step >= _WORTH_A_HINT * step_us:
        return _hint(report, late[0])
    return None


def _warning(report: RunReport, ranks: list[Straggler], step_us: float) -> Advice:
    worst = ranks[0]
    detail = (
        f"{_evidence(report, worst)} They wait for it inside their collectives, which looks like a slow link and "
        f"costs {worst.late_us_per_step / step_us:.0%} of the step."
    )
    if len(ranks) > 1:
        others = ", ".join(f"{one.rank} ({format_time(one.late_us_per_step)}{_in_phase(one)})" for one in ranks[1:])
        detail += f" Also late: rank{'s' if len(ranks) > 2 else ''} {others}."
    return Advice(
        severity="warning",
        ranks=tuple(one.rank for one in ranks),
        title=f"Rank {worst.rank} is late by {format_time(worst.late_us_per_step)} a step{_in_phase(worst)}",
        detail=detail,
        fix=_FIXES[worst.phase],
        cost_us_per_step=worst.late_us_per_step,
    )


def _hint(report: RunReport, late: Straggler) -> Advice:
    detail = _evidence(report, late)
    if late.phase_excess_us is None:
        detail += " Its own work does not explain that: it may have begun the window later."
    return Advice(
        severity="info",
        ranks=(late.rank,),
        title=f"The others wait {format_time(late.late_us_per_step)} for rank {late.rank}, in too few steps to judge",
        detail=detail,
        fix=f"Profile at least {STEPS_TO_RULE_OUT_CHANCE} steps, to tell a slow rank from chance.",
        cost_us_per_step=late.late_us_per_step,
    )


def _in_phase(late: Straggler) -> str:
    return f", in the {late.phase} phase" if late.phase else ""


def _evidence(report: RunReport, late: Straggler) -> str:
    steps = sum(step.steady for step in report.steps) or len(report.steps)
    collectives = counted(report.communication.matched, "collective")
    text = (
        f"Rank {late.rank} arrives last at {late.last_count:,} of {collectives}, "
        f"and is late in {late.late_steps:,} of {counted(steps, 'steady step')}."
    )
    if late.phase_excess_us is None:
        return text
    return f"{text} It spends {format_time(late.phase_excess_us)} longer than the others {_WHERE[late.phase]}."


@finding("uneven-load", "plan", "warning", needs=_needs_all_ranks, page="planning.md#uneven-load")
def uneven_load(figures: Figures) -> Advice | None:
    """Another split of the batch would shorten the step by 10% or more."""
    report, balance = figures.report, figures.balance
    if balance is None:
        return None
    gain_ms = -(balance.step_change_ms or 0)
    on_cpu = all(rank.gpu is None for rank in report.ranks)
    if not balance.step_ms or gain_ms < _LEAST_GAIN_OF_STEP * balance.step_ms:
        return None
    if on_cpu and balance.step_count < STEPS_TO_RULE_OUT_CHANCE:
        return None
    by_time = sorted(balance.ranks, key=lambda share: share.compute_ms or 0)
    fastest, slowest = by_time[0], by_time[-1]
    slow_ms, fast_ms = slowest.compute_ms or 0, fastest.compute_ms or 0
    overloaded = tuple(share.rank for share in balance.ranks if (share.compute_ms or 0) > slow_ms - gain_ms / 2)
    noun = "GPU" if report.kind == "data_parallel" else "rank"
    fix = (
        "Give each rank its share with `UnevenSampler`, and multiply its loss by `sampler.loss_weight(step)`."
        if balance.global_batch_size
        else "Profile with `record_shapes=True` to get the batch sizes, and apply them with `UnevenSampler`."
    )
    if report.kind == "data_parallel":
        fix = f"`nn.DataParallel` always splits evenly, so run one process per GPU with DDP. {fix}"
    return Advice(
        severity="warning",
        ranks=() if report.kind == "data_parallel" else overloaded,
        title=(
            f"The load is uneven: {noun} {slowest.rank} computes {slow_ms / fast_ms:.1f}× as long as {noun} "
            f"{fastest.rank}, which costs {format_time(gain_ms * 1e3)} per step"
        ),
        detail=balance.summary,
        fix=f"{fix} The Plan view and `ddp-buckets balance` have the lines to paste.",
        cost_us_per_step=gain_ms * 1e3,
    )
