"""Which stretch of host time launched each kernel."""

import numpy as np
from numpy.typing import NDArray

from ddp_buckets_plugin.analysis.intervals import Intervals
from ddp_buckets_plugin.model.columns import NO_INDEX
from ddp_buckets_plugin.model.trace import Activity


def launching_span(kernels: Activity, spans: Intervals) -> NDArray[np.intp]:
    """Return each kernel's position in ``spans``, which is not empty, or ``NO_INDEX``."""
    span = np.searchsorted(spans.start_us, kernels.launch_us, side="right") - 1
    return np.where((span >= 0) & (kernels.launch_us <= spans.end_us[span]), span, NO_INDEX)
