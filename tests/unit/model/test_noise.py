import math
import random
import statistics

import pytest

from ddp_buckets_plugin.model.statistics import margin_of, noise_of


def stands_out(base, run):
    return abs(statistics.fmean(run) - statistics.fmean(base)) > math.hypot(noise_of(base), noise_of(run))


@pytest.mark.parametrize(("degrees", "student_t"), [(2, 4.303), (4, 2.776), (9, 2.262), (30, 2.042), (1000, 1.962)])
def test_the_margin_is_that_of_students_table(degrees, student_t):
    assert margin_of(1.0, degrees) == pytest.approx(student_t, rel=0.05)


@pytest.mark.parametrize("steps", [2, 3, 4, 5, 10])
def test_two_samples_of_one_job_rarely_differ_by_more_than_their_noise(steps):
    generator = random.Random(steps)

    def sample():
        return [100 * generator.lognormvariate(0, 0.2) for _ in range(steps)]

    assert sum(stands_out(sample(), sample()) for _ in range(2000)) / 2000 < 0.06


def test_a_slowdown_of_five_deviations_nearly_always_stands_out_with_five_steps():
    generator = random.Random(0)

    def sample(mean):
        return [generator.gauss(mean, 2) for _ in range(5)]

    assert sum(stands_out(sample(100), sample(110)) for _ in range(1000)) > 900


def test_one_step_shows_no_noise():
    assert noise_of([100]) is None
