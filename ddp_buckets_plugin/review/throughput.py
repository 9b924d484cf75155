"""Two runs' throughput, which `compare` and the gate both judge by.

It rests on the mean step, so that a checkpoint or an evaluation counts. Such steps are priced apart from the others:
among them they would look like noise, and excuse any loss.
"""

import math
import statistics
from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.model.limits import LARGE_SHARE, STALL_SHARE, STEPS_TO_RULE_OUT_CHANCE, USUAL_QUANTILE
from ddp_buckets_plugin.model.statistics import LEAST_NOISE, noise_of
from ddp_buckets_plugin.schema.communication import StepTimes
from ddp_buckets_plugin.schema.history import HistoryPace
from ddp_buckets_plugin.schema.report import RunReport

Measure = Literal["samples", "elements", "steps"]
#: A stall that lasts longer than this many steps is taken for part of the job, and not for noise.
_UNMISTAKABLE_STEPS = 2


class Speed(Struct, frozen=True, kw_only=True):
    """One run's steady steps."""

    per_s: float
    mean_step_us: float
    #: Without the time by which the steps that are set apart exceed the others.
    training_per_s: float
    training_steps: int
    stalls: int
    stall_us_per_step: float
    #: Relative errors at about 95%: of ``per_s`` and ``training_per_s``. None from one training step.
    noise: float | None
    training_noise: float | None


class Throughput(Struct, frozen=True):
    measure: Measure
    base: Speed | None
    run: Speed | None
    #: Whether it is of the histories' steps, which are many and have no profiler in them.
    is_unprofiled: bool = False

    def noise(self, of: Literal["noise", "training_noise"] = "noise") -> float | None:
        """As a share. It is the same whichever run is the base."""
        shares = [getattr(side, of) if side else None for side in (self.base, self.run)]
        return None if None in shares else max(math.hypot(*filter(None, shares)), LEAST_NOISE)


def compare_throughput(base: RunReport, run: RunReport, same_model: bool) -> Throughput:
    samples, elements = (
        [work_by_step(report, measure) for report in (base, run)] for measure in ("samples", "elements")
    )
    measure: Measure = "samples" if all(samples) else "steps"
    if all(elements) and same_model:
        lengths = [
            sum(own.values()) / sum(count.values()) for own, count in zip(elements, samples, strict=True) if count
        ]
        vary = base.summary.elements_per_s or run.summary.elements_per_s
        if vary or not math.isclose(min(lengths, default=1), max(lengths, default=1), rel_tol=LEAST_NOISE):
            measure = "elements"
    work = [work_by_step(report, measure) for report in (base, run)]
    paces = [report.history.pace for report in (base, run) if report.history]
    # Two windows of one job share their history. And it does not count a step's work, so that must not vary.
    is_one_job = base.history and run.history and base.history.started_s == run.history.started_s
    if len(paces) == 2 and paces[0] and paces[1] and not is_one_job and all(len(set(own.values())) < 2 for own in work):
        before, after = _speed_in_history(base, paces[0], work[0]), _speed_in_history(run, paces[1], work[1])
        return Throughput(measure, before, after, is_unprofiled=True)
    return Throughput(measure, _speed(base, work[0]), _speed(run, work[1]))


def steady_steps(report: RunReport) -> dict[int, list[StepTimes]]:
    """Return, by their numbers, the steady steps that all timed ranks have, with each rank's times."""
    timed = [{step.step: step for step in rank.steps} for rank in report.ranks if rank.steps]
    numbers = [
        step.number for step in report.steps if step.steady and timed and all(step.number in own for own in timed)
    ]
    return {number: [own[number] for own in timed] for number in numbers}


def work_by_step(report: RunReport, measure: str) -> dict[int, float]:
    """Empty unless it is known for every steady step."""
    work = {step.number: getattr(step, measure, None) for step in report.steps if step.steady and step.duration_us}
    known = {number: amount for number, amount in work.items() if amount is not None}
    return known if any(known.values()) and len(known) == len(work) else {}


def _speed(report: RunReport, work: dict[int, float]) -> Speed | None:
    steps = [
        (statistics.fmean(own.duration_us for own in ranks), work.get(number, 1.0))
        for number, ranks in steady_steps(report).items()
    ]
    total_us, total_work = sum(us for us, _ in steps), sum(amount for _, amount in steps)
    if not (total_us and total_work):
        return None
    costs_us = sorted(us / amount for us, amount in steps if amount)
    limit_us = (1 + STALL_SHARE) * costs_us[int(len(costs_us) * USUAL_QUANTILE)]
    training = [(us, amount) for us, amount in steps if us <= limit_us * amount]
    if len(training) < 2:
        training, limit_us = steps, math.inf
    cost_us = sum(us for us, _ in training) / sum(amount for _, amount in training)
    stalls_us = [us - cost_us * amount for us, amount in steps if us > limit_us * amount]
    training_noise = noise = None
    if len(training) > 1:
        error_us = noise_of([us - cost_us * amount for us, amount in training]) or 0.0
        training_noise = error_us / statistics.fmean(us for us, _ in training)
        stall_error_us = _stall_error_us(report, stalls_us, cost_us * total_work / len(steps))
        noise = math.hypot(training_noise * cost_us * total_work, stall_error_us) / total_us
    return Speed(
        per_s=total_work / total_us * 1e6,
        mean_step_us=total_us / len(steps),
        training_per_s=1e6 / cost_us,
        training_steps=len(training),
        stalls=len(stalls_us),
        stall_us_per_step=sum(stalls_us) / len(steps),
        noise=noise,
        training_noise=training_noise,
    )


def _speed_in_history(report: RunReport, pace: HistoryPace, work: dict[int, float]) -> Speed:
    amount, stall_us = next(iter(work.values()), 1.0), pace.mean_us - pace.usual_us
    stalls_us = [stall_us * pace.steps / pace.slow_steps] * pace.slow_steps if pace.slow_steps else []
    stall_error_us = _stall_error_us(report, stalls_us, pace.usual_us) / pace.steps
    return Speed(
        per_s=amount / pace.mean_us * 1e6,
        mean_step_us=pace.mean_us,
        training_per_s=amount / pace.usual_us * 1e6,
        training_steps=pace.steps - pace.slow_steps,
        stalls=pace.slow_steps,
        stall_us_per_step=stall_us,
        noise=math.hypot(pace.noise_us or 0.0, stall_error_us) / pace.mean_us,
        training_noise=(pace.noise_us or 0.0) / pace.usual_us,
    )


def _stall_error_us(report: RunReport, stalls_us: list[float], step_us: float) -> float:
    """Return how far the stalls' total may be off: by a tenth of each, or by all of each if they may be chance."""
    is_explained = any(one.id in ("periodic-stall", "shifting-straggler") for one in report.findings)
    is_firm = is_explained or min(stalls_us, default=0) > _UNMISTAKABLE_STEPS * step_us
    return math.hypot(*stalls_us) * (LARGE_SHARE if is_firm else 1)


def steps_to_settle(throughput: Throughput, change: float) -> int:
    """Return how many steps on each side would bring the noise down to half of a change, given as a share."""
    steps = min(side.training_steps for side in (throughput.base, throughput.run) if side)
    needed = math.ceil(steps * (2 * (throughput.noise() or 0) / change) ** 2)
    return max(needed, steps + 1, STEPS_TO_RULE_OUT_CHANCE)
