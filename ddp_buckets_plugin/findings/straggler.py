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
}


def straggler(report: RunReport, step_us: float) -> Finding | None:
    steps = sum(step.steady for step in report.steps)
    late = sorted(report.communication.last_arrivers, key=lambda one: -one.late_us_per_step)
    sure = [one for one in late if one.consistent and one.late_us_per_step >= _WORTH_WARNING * step_us]
    if sure:
        return _finding(report, sure, step_us, sure=True)
    # A short window can only hint, and on the CPU the scheduler alone makes delays of this size.
    hints = [one for one in late if one.phase and one.late_steps and one.late_us_per_step >= _WORTH_A_HINT * step_us]
    if hints and 0 < steps < _STEPS_TO_JUDGE and report.communication.on_gpu:
        return _finding(report, hints[:1], step_us, sure=False)
    return None


def _finding(report: RunReport, ranks: list[Straggler], step_us: float, sure: bool) -> Finding:
    worst, steps = ranks[0], sum(step.steady for step in report.steps) or len(report.steps)
    sentences = [
        f"Rank {worst.rank} arrives last at {worst.last_count:,} of {counted(report.communication.matched, 'collective')} "
        f"and is late in {worst.late_steps:,} of {counted(steps, 'step')}.",
        f"It spends {format_time(worst.phase_excess_us or 0)} longer than the others {_WHERE[worst.phase]}.",
        f"They wait for it inside their collectives, which looks like a slow link and costs "
        f"{worst.late_us_per_step / step_us:.0%} of the step.",
    ]
    if len(ranks) > 1:
        others = ", ".join(f"{one.rank} ({format_time(one.late_us_per_step)}, {one.phase})" for one in ranks[1:])
        sentences.append(f"Also late: rank{'s' if len(ranks) > 2 else ''} {others}.")
    if not sure:
        sentences.append(f"That may be chance: profile at least {_STEPS_TO_JUDGE} steps to tell.")
    return Finding(
        id="straggler",
        severity="warning" if sure else "info",
        ranks=tuple(one.rank for one in ranks),
        title=f"Rank {worst.rank} holds up each step by {format_time(worst.late_us_per_step)}, in the {worst.phase} phase",
        detail=" ".join(sentences),
        fix=_FIXES[worst.phase],
        view="communication",
        cost_us_per_step=worst.late_us_per_step,
    )
