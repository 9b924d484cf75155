"""Move all of a trace's times to one origin at its start."""

import math

import numpy as np

from ddp_buckets_plugin.traces.collector import Collector

#: Some 300 years. Kineto writes larger values for events whose end it never saw.
_MAX_US = 1e16
#: A month. A longer span is a misread clock.
_MAX_DURATION_US = 2.6e12


def rebase(collected: Collector) -> int:
    """Shift the tables in place, and return the whole microsecond that became 0. Impossible times become NaN."""
    kernel_starts = collected.kernels["start"]
    kernel_starts[kernel_starts == 0] = np.nan
    spans = (collected.operators, collected.kernels, collected.modules)
    columns = [table["start"] for table in (*spans, collected.launches)] + [collected.memory["time"]]
    for column in columns:
        column[(column < -_MAX_US) | (column > _MAX_US)] = np.nan
    for table in spans:
        table["duration"][table["duration"] > _MAX_DURATION_US] = np.nan
    # The host's operators decide where they exist: a kernel from before the window then has a negative time.
    firsts_us = (np.fmin.reduce(column, initial=np.inf) for column in columns)
    origin_us = next((math.floor(first_us) for first_us in firsts_us if first_us < np.inf), 0)
    for column in columns:
        column -= origin_us
        # Traces count whole nanoseconds; this drops the error of holding them in a double.
        column.round(3, out=column)
    return collected.shift_us + origin_us
