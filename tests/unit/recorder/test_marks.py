"""What the launcher reads of a rank that could save nothing."""

import pytest

from ddp_buckets_plugin.recorder.launch.marks import (
    EVALUATION,
    KEPT_COUNTS,
    LOCAL_PASS,
    PASS,
    STEP,
    MarkFile,
    read_marks,
    remove_marks,
    state_from_marks,
)


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "marks"
    remove_marks(tmp_path)


@pytest.mark.parametrize("steps", [10, KEPT_COUNTS * 2 // 3 + 1, 5 * KEPT_COUNTS])
def test_every_synchronised_pass_is_counted_once_however_long_the_job(path, steps):
    """A step has a pass under no_sync and one with three buckets, but step 4 sends only one."""
    marks, number = MarkFile(path), 0
    for step in range(steps):
        marks.count(LOCAL_PASS, step, 2 * step + 1, number)
        marks.count(PASS, step, 2 * step + 2, number)
        number += 1 if step == 4 else 3
        marks.count(STEP, step + 1, 2 * step + 2, number)
    marks.count(EVALUATION, steps, 2 * steps, number)

    state = state_from_marks(read_marks(path))

    assert (state["step"], state["passes"]) == (steps, 2 * steps)
    assert state["pass_counts"] == [
        {"calls": 3, "count": steps - 1, "last_step": steps - 1},
        {"calls": 1, "count": 1, "last_step": 4},
    ]
    assert marks.tally.describe() == state["pass_counts"]


def test_a_rank_that_never_trained_has_no_step(path):
    MarkFile(path)
    assert state_from_marks(read_marks(path)) == {"source": "marks"}
