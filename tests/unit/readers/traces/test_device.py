import numpy as np

from ddp_buckets_plugin.model.trace import Activity
from ddp_buckets_plugin.readers.traces.device import without_blocking_calls


def test_work_beside_no_blocking_call_is_kept_from_its_first_operator():
    start_us, end_us = np.array([10.0, 30.0]), np.array([20.0, 40.0])

    kept = without_blocking_calls(Activity(start_us, end_us, start_us, np.zeros(2, np.int32)), [])

    assert (kept.start_us.tolist(), kept.end_us.tolist()) == ([10, 30], [20, 40])
