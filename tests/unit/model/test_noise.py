import random
import statistics

import pytest

from ddp_buckets_plugin.model.statistics import noise_between


def stands_out(base, run):
    return abs(statistics.median(run) - statistics.median(base)) > noise_between(base, run)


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


def test_one_very_slow_step_in_the_slower_run_does_not_hide_the_regression():
    assert stands_out([100, 101, 99], [150, 151, 5000])


def test_perfectly_steady_runs_still_have_one_percent_of_noise():
    assert noise_between([200, 200, 200], [201, 201, 201]) == 2


def test_one_step_shows_no_noise():
    assert noise_between([100], [100, 101]) is None
