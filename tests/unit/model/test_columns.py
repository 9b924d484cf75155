import numpy as np
import pytest

from ddp_buckets_plugin.model.columns import among


@pytest.mark.parametrize("wanted", [[], [3], (7, -1, 7, 300), [np.nan, 2.5, 2.0], [np.inf]])
@pytest.mark.parametrize(
    "values", [np.empty(0), np.arange(-2, 9), np.array([2, 44, 255], np.uint8), np.array([np.nan, 2.5, np.inf, 3])]
)
def test_among_agrees_with_numpy(values, wanted):
    assert among(values, wanted).tolist() == np.isin(values, wanted).tolist()
