"""The runs for which a replay would give a time that cannot be trusted."""

from collections.abc import Sequence

import numpy as np

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.planning.passes import steady_passes
from ddp_buckets_plugin.analysis.planning.replay import Conditions, Layout, Passes, replay
from ddp_buckets_plugin.analysis.planning.settings import compresses
from ddp_buckets_plugin.model.units import format_time
from ddp_buckets_plugin.schema.report import RunReport

#: The share of the step by which the replay of the run's own settings may miss what happened.
_LARGEST_MISS = 0.25


def why_not_replayable(evidence: Evidence, report: RunReport) -> str | None:
    trace, reduction = evidence.run.traces[evidence.reference_rank], evidence.reductions[evidence.reference_rank]
    passes = steady_passes(trace, reduction).values()
    carriers = [len(positions) for backward in passes for positions in backward.sent_by]
    hook = report.settings["comm_hook"].value if "comm_hook" in report.settings else ""
    faults = (
        (not trace.complete, "The trace was cut short, so its times are incomplete. Profile the job again."),
        (
            any(each.compiled for each in evidence.run.traces.values()),
            "Under `torch.compile` the cap also decides where the graph is split, which moves the gradients' ready "
            "times. Time each cap and use `ddp-buckets compare`.",
        ),
        (
            report.kind in ("data_parallel", "other_distributed"),
            "The job shares its work between devices without DDP, so its gradients are not ready when they would be "
            "under DDP. Plan from a trace of one GPU.",
        ),
        (
            max(carriers, default=1) > 1 or compresses(reduction) is None or "powersgd" in hook.lower(),
            "A comm hook such as PowerSGD transforms the buckets before it sends them, which the replay does not "
            "model. Time each setting and use `ddp-buckets compare`.",
        ),
        (
            min(carriers, default=1) == 0,
            "Some buckets were not sent, and with another cap others would be skipped. Time each cap and use "
            "`ddp-buckets compare`.",
        ),
        (
            any(slot.sparse for bucket in reduction.buckets for slot in bucket.slots),
            "The trace does not say how many bytes a sparse gradient sends, and its transfer holds up the others.",
        ),
        (
            report.buckets.rebuilds.repeated,
            "The buckets are rebuilt again and again, so there is no steady step to replay. Wrap the model once.",
        ),
        (
            trace.header.backend == "nccl" and not trace.has_kernels,
            "The trace has no GPU kernels, and the host's times only show when work was queued. Add "
            "`ProfilerActivity.CUDA` to the profiler's activities.",
        ),
    )
    return next((reason for applies, reason in faults if applies), None)


def why_unfaithful(groups: Sequence[Passes], layout: Layout, conditions: Conditions, step_us: float) -> str | None:
    """Replay the run's own settings: what cannot reproduce the run cannot predict a change to it."""
    for passes in groups:
        misses_us = replay(passes, layout, conditions).end_us[:, -1] - passes.arrived_us
        misses_us = misses_us[~np.isnan(misses_us)]
        if len(misses_us) and (miss_us := abs(float(np.median(misses_us)))) > _LARGEST_MISS * step_us:
            return (
                f"A replay of the run's own settings misses the last bucket's arrival by {format_time(miss_us)} of a "
                f"{format_time(step_us)} step. Something besides size and ready time decides when buckets arrive, "
                "such as other traffic, a busy host or a rank whose trace is missing."
            )
    return None
