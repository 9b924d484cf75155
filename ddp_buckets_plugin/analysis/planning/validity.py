"""The runs for which a replay would give a time that cannot be trusted."""

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.planning.passes import steady_passes
from ddp_buckets_plugin.schema.report import RunReport


def why_not_replayable(evidence: Evidence, report: RunReport) -> str | None:
    trace, reduction = evidence.run.traces[evidence.reference_rank], evidence.reductions[evidence.reference_rank]
    passes = steady_passes(trace, reduction).values()
    carriers = [len(positions) for backward in passes for positions in backward.sent_by]
    hook = report.settings.get("comm_hook")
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
            max(carriers, default=1) > 1 or (hook is not None and "powersgd" in hook.value.lower()),
            "A comm hook such as PowerSGD sends each bucket in several rounds with work between them, which the "
            "replay does not model. Time each setting and use `ddp-buckets compare`.",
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
