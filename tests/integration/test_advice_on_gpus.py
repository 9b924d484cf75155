"""The habits that a busy host cannot decide. ``python -m benchmarks.gpu_advice`` runs all."""

import pytest

from tests.support.following_advice import follow_the_advice
from tests.support.habits import PAUSE_S
from tests.support.paper_gpu import needs_paper_gpu

pytestmark = needs_paper_gpu


def test_a_gpu_that_stands_still_with_work_queued_is_put_down_to_another_process(tmp_path):
    outcome = follow_the_advice("shares_its_gpu_at_times", tmp_path)

    assert (outcome.fault, outcome.found.ranks) == (None, (1,))
    assert outcome.found.cost_us_per_step == pytest.approx(1e6 * PAUSE_S, rel=0.2)


def test_the_lines_that_wrap_a_model_on_a_gpu_need_no_other_name_of_the_script(tmp_path):
    assert follow_the_advice("averages_by_hand", tmp_path).fault is None
