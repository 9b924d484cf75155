"""``straggler``: a rank that keeps the others waiting."""

from ddp_buckets_plugin.model.units import counted, format_time
from ddp_buckets_plugin.schema.communication import StepPhase, Straggler
from ddp_buckets_plugin.schema.report import Finding, RunReport

#: Shares of the step.
_WORTH_WARNING = 0.05
_WORTH_A_HINT = 0.20
#: With fewer steady steps than this, a delay cannot be told from chance.
_STEPS_TO_JUDGE = 3

_WHERE: dict[StepPhase | None, str] = {
    "input": "before the forward pass, where input is loaded",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in or after the optimizer's step",
    None: "between its collectives",
}
_COMPUTE_FIX = (
    "Check whether it gets larger or longer samples, shares its device, or is throttled (`nvidia-smi -q -d "
    "PERFORMANCE`). If its device is simply slower, `ddp-buckets balance` gives a batch split."
)
_FIXES: dict[StepPhase | None, str] = {
    "input": "Look at that rank's data loading: its storage, `num_workers`, and the CPU cores that it gets.",
    "forward": _COMPUTE_FIX,
    "backward": _COMPUTE_FIX,
    "optimizer": "Look for work that only that rank does at the end of a step, such as logging or saving checkpoints.",
    None: "Look for work that only that rank does, and check whether it shares its device or is throttled.",
}


def straggler(report: RunReport, step_us: float) -> Finding | None:
    late = sorted(report.communication.last_arrivers, key=lambda one: -one.late_us_per_step)
    sure = [one for one in late if one.consistent and one.late_us_per_step >= _WORTH_WARNING * step_us]
    if sure:
        return _warning(report, sure, step_us)
    # A short window can only hint, and on the CPU the scheduler alone makes delays of this size.
    may_hint = report.communication.on_gpu and 0 < sum(step.steady for step in report.steps) < _STEPS_TO_JUDGE
    if may_hint and late and late[0].late_steps and late[0].late_us_per_step >= _WORTH_A_HINT * step_us:
        return _hint(report, late[0])
    return None


def _warning(report: RunReport, ranks: list[Straggler], step_us: float) -> Finding:
    worst = ranks[0]
    detail = (
        f"{_evidence(report, worst)} They wait for it inside their collectives, which looks like a slow link and "
        f"costs {worst.late_us_per_step / step_us:.0%} of the step."
    )
    if len(ranks) > 1:
        others = ", ".join(f"{one.rank} ({format_time(one.late_us_per_step)}{_in_phase(one)})" for one in ranks[1:])
        detail += f" Also late: rank{'s' if len(ranks) > 2 else ''} {others}."
    return Finding(
        id="straggler",
        severity="warning",
        ranks=tuple(one.rank for one in ranks),
        title=f"Rank {worst.rank} is late by {format_time(worst.late_us_per_step)} a step{_in_phase(worst)}",
        detail=detail,
        fix=_FIXES[worst.phase],
        view="communication",
        cost_us_per_step=worst.late_us_per_step,
    )


def _hint(report: RunReport, late: Straggler) -> Finding:
    detail = _evidence(report, late)
    if late.phase_excess_us is None:
        detail += " Its own work does not explain that: it may have begun the window later."
    return Finding(
        id="straggler",
        severity="info",
        ranks=(late.rank,),
        title=f"The others wait {format_time(late.late_us_per_step)} for rank {late.rank}, in too few steps to judge",
        detail=detail,
        fix=f"Profile at least {_STEPS_TO_JUDGE} steps, to tell a slow rank from chance.",
        view="communication",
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
