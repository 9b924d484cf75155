"""When one rank's device computed and communicated, and where its steps lie on that device's clock."""

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from ddp_buckets_plugin.analysis.intervals import Intervals
from ddp_buckets_plugin.model.columns import Times
from ddp_buckets_plugin.model.trace import Activity, Trace


class RankActivity(Struct, frozen=True, kw_only=True):
    compute: Intervals
    communication: Intervals
    #: One for each of ``Trace.steps``.
    step_start_us: Times
    step_end_us: Times

    def exposed_us(self, start_us: Times, end_us: Times) -> Times:
        """Return how much of each span no compute hides."""
        return np.maximum(end_us - start_us - self.compute.covered_us(start_us, end_us), 0.0)

    def exposed_part_us(self, spans: Intervals, start_us: Times, end_us: Times) -> Times:
        """Return how much of ``spans`` lies within each given stretch and has no compute beside it."""
        compute = self.compute
        either = Intervals.union(np.append(spans.start_us, compute.start_us), np.append(spans.end_us, compute.end_us))
        return either.covered_us(start_us, end_us) - compute.covered_us(start_us, end_us)


def rank_activity(trace: Trace) -> RankActivity:
    edges_us = np.array([(step.start_us, step.end_us) for step in trace.steps], np.float64).reshape(-1, 2)
    edges_us = on_device(trace, edges_us, trace.compute, trace.communication)
    return RankActivity(
        compute=Intervals.union(trace.compute.start_us, trace.compute.end_us),
        communication=Intervals.union(trace.communication.start_us, trace.communication.end_us),
        step_start_us=edges_us[:, 0],
        step_end_us=edges_us[:, 1],
    )


def on_device(trace: Trace, host_us: ArrayLike, *work: Activity) -> Times:
    """Return when the GPU reached each point of the program: once the work launched before that point was done."""
    times_us = np.asarray(host_us, np.float64)
    for kernels in work if trace.has_kernels else ():
        launch_us = np.where(np.isnan(kernels.launch_us), -np.inf, kernels.launch_us)
        order = np.argsort(launch_us, kind="stable")
        done_us = np.concatenate(([-np.inf], np.maximum.accumulate(kernels.end_us[order])))
        times_us = np.maximum(times_us, done_us[np.searchsorted(launch_us[order], host_us)])
    return times_us


def unshared_start_us(start_us: Times, end_us: Times) -> Times:
    """Cut each call's span down to the time after all earlier ones ended, so that no moment counts twice."""
    order = np.argsort(start_us, kind="stable")
    earlier_end_us = np.empty_like(end_us)
    earlier_end_us[order] = np.fmax.accumulate(np.concatenate(([-np.inf], end_us[order])))[:-1]
    return np.minimum(np.maximum(start_us, earlier_end_us), end_us)
