"""``exposed-communication``: transfers that no compute hides, beyond the last bucket, which nothing can hide."""

from ddp_buckets_plugin.analysis.gaps import STEPS_TO_RULE_OUT_CHANCE, ranks_share_cores
from ddp_buckets_plugin.model.units import format_bytes, format_rate, format_time
from ddp_buckets_plugin.schema.buckets import Bucket
from ddp_buckets_plugin.schema.report import Finding, RunReport

#: Shares of the step.
_WORTH_SAYING = 0.10
WORTH_WARNING = 0.20
_STEPS_TO_WARN = 2
#: On one host's CPU a transfer waits for a core, and the scheduler alone exposes tens of milliseconds in a step.
_SHARED_CORES_FLOOR_US = 100_000.0
#: No scheduler explains this much of a step, so a single step shows it.
_OVERWHELMING = 0.50

_OVERLAP_BY_HAND = (
    "Start the collectives with `async_op=True` and wait where the result is needed, and send small tensors together."
)


def exposed_communication(report: RunReport, step_us: float) -> Finding | None:
    communication = report.communication
    # A run that only communicates, such as the probe's, has nothing to hide its transfers behind.
    if communication.exposed_us is None or not communication.trains:
        return None
    last_us = communication.last_bucket_exposed_us or 0.0
    avoidable_us = max(0.0, communication.exposed_us - (communication.exposed_wait_us or 0.0) - last_us)
    splittable = last_us >= WORTH_WARNING * step_us and _last_bucket_is_most(report)
    cost_us = avoidable_us + (last_us if splittable else 0.0)
    costly, steps = cost_us >= WORTH_WARNING * step_us, sum(step.steady for step in report.steps)
    shares_cores = ranks_share_cores(report)
    convincing = cost_us >= _OVERWHELMING * step_us or (costly and steps >= STEPS_TO_RULE_OUT_CHANCE)
    beyond_noise = convincing and cost_us >= _SHARED_CORES_FLOOR_US
    if cost_us < _WORTH_SAYING * step_us or (shares_cores and not beyond_noise):
        return None
    warn = costly and steps >= _STEPS_TO_WARN and not shares_cores and communication.exposed_wait_us is not None
    culprit = None if splittable else _culprit_beside_buckets(report, avoidable_us)
    return Finding(
        id="exposed-communication",
        severity="warning" if warn else "info",
        title=f"{format_time(cost_us)} of each {format_time(step_us)} step is communication that no compute hides",
        detail=" ".join([*_accounting(report, splittable), *_causes(report, culprit, shares_cores)]),
        fix=_OVERLAP_BY_HAND if culprit else _fix(report, splittable),
        view="communication",
        cost_us_per_step=cost_us,
    )


def _last_bucket_is_most(report: RunReport) -> bool:
    """Whether a lower cap would move most of the last bucket's bytes into earlier ones."""
    buckets = report.buckets.observed
    if not buckets or not buckets[-1].bytes or not buckets[-1].parameters:
        return False
    largest = max(parameter.bytes or 0 for parameter in buckets[-1].parameters)
    return 2 * buckets[-1].bytes > sum(bucket.bytes or 0 for bucket in buckets) and 2 * largest <= buckets[-1].bytes


def _culprit_beside_buckets(report: RunReport, avoidable_us: float) -> str | None:
    """Name the longest of the other collectives, if DDP's buckets explain under half of the exposed time."""
    buckets, communication = report.buckets, report.communication
    # Bucket times are those of one backward pass, and so do not cover a step that sends them several times.
    if not buckets.observed or buckets.rebuilds.repeated or (buckets.syncs_per_step or 1) > 1:
        return None
    rank = next(r for r in report.ranks if r.typical_step and r.typical_step.exposed_us == communication.exposed_us)
    exposed_us = [times.exposed_us for times in rank.bucket_times if times.exposed_us is not None]
    if len(exposed_us) < len(buckets.observed):
        return None
    if 2 * (sum(exposed_us) - (communication.last_bucket_exposed_us or 0.0)) >= avoidable_us:
        return None
    others = [(row.name, role) for row in rank.communication for role in row.roles if role.role != "bucket"]
    if not others:
        return None
    name, role = max(others, key=lambda other: other[1].total_latency_us or 0.0)
    return f"`{name}`" if role.role == "other" else f"`{name}` ({role.label})"


def _accounting(report: RunReport, splittable: bool) -> list[str]:
    communication = report.communication
    last_us, wait_us = communication.last_bucket_exposed_us, communication.exposed_wait_us
    left_out = []
    if last_us and not splittable:
        left_out.append(f"{format_time(last_us)} for the last bucket, which cannot start before the backward pass ends")
    if wait_us:
        left_out.append(f"{format_time(wait_us)} of waiting for other ranks")
    sentences = ["During that time a rank only communicates, so the step is that much longer."]
    if left_out:
        sentences.append(f"Not counted here: {', and '.join(left_out)}.")
    if last_us and splittable:
        size = format_bytes(report.buckets.observed[-1].bytes or 0)
        sentences.append(
            f"The last bucket holds most of the gradients, {size}, and takes {format_time(last_us)} after the "
            "backward pass has ended."
        )
    if wait_us is None:
        sentences.append("Ranks are missing, so some of the time may be waiting for a slower one.")
    return sentences


def _causes(report: RunReport, culprit: str | None, shares_cores: bool) -> list[str]:
    sentences = []
    if culprit:
        sentences.append(f"Most of it is not DDP's buckets. Of the other calls, {culprit} takes longest.")
    if (bandwidth := report.communication.bandwidth) and (series := bandwidth[0]).fit and not series.lower_bound:
        sentences.append(f"`{series.name}` runs at a bus bandwidth of {format_rate(series.fit.busbw_bytes_per_s)}.")
    if shares_cores:
        sentences.append("The ranks are on one host's CPU, so the limit may be its cores and not the link.")
    return sentences


def _fix(report: RunReport, splittable: bool) -> str:
    if not report.buckets.observed:
        return f"{_OVERLAP_BY_HAND} For gradients, `DistributedDataParallel` does both with its buckets."
    if splittable:
        return "Lower `bucket_cap_mb`, so that gradients leave while backward still runs. The Plan view tries caps."
    remedies = "a larger batch on each rank, or accumulation under `no_sync()`"
    if any(map(_is_compressible, report.buckets.observed)):
        remedies = f"`bf16_compress_hook`, {remedies}"
    return (
        f"Send less for each sample: {remedies}. The Plan view predicts what another cap, compression or a faster "
        "link would gain."
    )


def _is_compressible(bucket: Bucket) -> bool:
    return bucket.dtype not in ("float16", "bfloat16") and bucket.wire_bytes in (None, bucket.bytes)
