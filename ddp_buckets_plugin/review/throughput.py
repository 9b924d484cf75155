"""Two runs' throughput, which `compare` and the gate both judge by.

It rests on the mean step, so that a checkpoint or an evaluation counts. Such steps are priced apart from the others:
among them they would look like noise, and excuse any loss.
"""

import math
import statistics
from collections import defaultdict
from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.model.statistics import LEAST_NOISE
from ddp_buckets_plugin.schema.report import RunReport

Measure = Literal["samples", "elements", "steps"]
#: A step is set apart if it takes this many times as long as the quicker ones, for the same work.
_STALL_FACTOR = 1.5
#: How far a stall is taken to vary, and the length in steps from which it is no accident.
_NOISE_OF_A_STALL = 0.1
_UNMISTAKABLE_STEPS = 2
#: Samples count as equally long within this share.
_SAME_LENGTH = 0.01


class Pace(Struct, frozen=True, kw_only=True):
    """One run's steady steps."""

    per_s: float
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
    base: Pace | None
    run: Pace | None

    def noise(self, of: Literal["noise", "training_noise"] = "noise") -> float | None:
        """As a share. It is the same whichever run is the base."""
        shares = [getattr(side, of) if side else None for side in (self.base, self.run)]
        return None if None in shares else max(math.hypot(*filter(None, shares)), LEAST_NOISE)


def compare_throughput(base: RunReport, run: RunReport, same_model: bool) -> Throughput:
    samples, elements = ([_work(report, measure) for report in (base, run)] for measure in ("samples", "elements"))
    if not all(samples):
        # A report from before passes were counted has only each rank's batch size.
        samples = [_batches(report) for report in (base, run)]
    measure: Measure = "samples" if all(samples) else "steps"
    if all(elements) and same_model:
        lengths = [
            sum(own.values()) / sum(count.values()) for own, count in zip(elements, samples, strict=True) if count
        ]
        vary = base.summary.elements_per_s or run.summary.elements_per_s
        if vary or not math.isclose(min(lengths, default=1), max(lengths, default=1), rel_tol=_SAME_LENGTH):
            measure = "elements"
    work = elements if measure == "elements" else samples if measure == "samples" else [{}, {}]
    return Throughput(measure, _pace(base, work[0]), _pace(run, work[1]))


def _work(report: RunReport, measure: str) -> dict[int, float]:
    work = {step.number: getattr(step, measure) for step in report.steps if step.steady and step.duration_us}
    return work if any(work.values()) and None not in work.values() else {}


def _batches(report: RunReport) -> dict[int, float]:
    sizes = [rank.batch_size for rank in report.ranks if rank.batch_size]
    return {step.number: statistics.fmean(sizes) * (report.world_size or 1) for step in report.steps if sizes}


def _pace(report: RunReport, work: dict[int, float]) -> Pace | None:
    by_step: dict[int | None, list[float]] = defaultdict(list)
    for step in (step for rank in report.ranks for step in rank.steps):
        by_step[step.step].append(step.duration_us)
    numbers = [step.number for step in report.steps if step.steady and by_step[step.number]]
    steps = [(statistics.fmean(by_step[number]), work.get(number, 1.0)) for number in numbers]
    total_us, total_work = sum(us for us, _ in steps), sum(amount for _, amount in steps)
    if not (total_us and total_work):
        return None
    costs_us = sorted(us / amount for us, amount in steps if amount)
    limit_us = _STALL_FACTOR * costs_us[len(costs_us) // 4]
    training = [(us, amount) for us, amount in steps if us <= limit_us * amount]
    if len(training) < 2:
        training, limit_us = steps, math.inf
    cost_us = sum(us for us, _ in training) / sum(amount for _, amount in training)
    stalls_us = [us - cost_us * amount for us, amount in steps if us > limit_us * amount]
    training_noise = noise = None
    if len(training) > 1:
        error_us = _error_of_sum([us - cost_us * amount for us, amount in training])
        training_noise = error_us / sum(us for us, _ in training)
        # A slow step that nothing in the trace explains may be the machine's doing.
        is_explained = any("periodic-stall" in (one.id, *one.covers) for one in report.findings)
        is_firm = is_explained or min(stalls_us, default=0) > _UNMISTAKABLE_STEPS * cost_us * total_work / len(steps)
        stall_error_us = math.hypot(*stalls_us) * (_NOISE_OF_A_STALL if is_firm else 1)
        noise = math.hypot(training_noise * cost_us * total_work, stall_error_us) / total_us
    return Pace(
        per_s=total_work / total_us * 1e6,
        training_per_s=1e6 / cost_us,
        training_steps=len(training),
        stalls=len(stalls_us),
        stall_us_per_step=sum(stalls_us) / len(steps),
        noise=noise,
        training_noise=training_noise,
    )


def _error_of_sum(values: list[float]) -> float:
    students_t = 2 + 10 / (len(values) - 1) ** 2
    return students_t * statistics.stdev(values) * math.sqrt(len(values))


def steps_to_settle(throughput: Throughput, change: float) -> int:
    """Return how many steps on each side would bring the noise down to half of a change, given as a share."""
    steps = min(side.training_steps for side in (throughput.base, throughput.run) if side)
    return max(math.ceil(steps * (2 * (throughput.noise() or 0) / change) ** 2), steps + 1, 5)
