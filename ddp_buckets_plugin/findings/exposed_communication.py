"""``exposed-communication``: transfers that no compute hides, beyond the last bucket, which nothing can hide."""

from ddp_buckets_plugin.model.units import format_bytes, format_rate, format_time
from ddp_buckets_plugin.schema.report import Finding, RunReport

#: Shares of the step.
_WORTH_SAYING = 0.10
_WORTH_WARNING = 0.20
_STEPS_TO_WARN = 2


def exposed_communication(report: RunReport, step_us: float) -> Finding | None:
    communication = report.communication
    # A run that only communicates, such as the probe's, has nothing to hide its transfers behind.
    if communication.exposed_us is None or not communication.trains:
        return None
    last_us = communication.last_bucket_exposed_us or 0.0
    avoidable_us = max(0.0, communication.exposed_us - (communication.exposed_wait_us or 0.0) - last_us)
    splittable = last_us >= _WORTH_WARNING * step_us and _last_bucket_is_most(report)
    cost_us = avoidable_us + (last_us if splittable else 0.0)
    if cost_us < _WORTH_SAYING * step_us:
        return None
    hosts = {rank.host for rank in report.ranks if rank.host}
    shares_cores = not communication.on_gpu and len(hosts) <= 1
    enough_steps = sum(step.steady for step in report.steps) >= _STEPS_TO_WARN
    warn = cost_us >= _WORTH_WARNING * step_us and enough_steps and not shares_cores
    return Finding(
        id="exposed-communication",
        severity="warning" if warn and communication.exposed_wait_us is not None else "info",
        title=f"{format_time(cost_us)} of each {format_time(step_us)} step is communication that no compute hides",
        detail=_detail(report, splittable, shares_cores),
        fix=_fix(report, splittable),
        view="buckets" if report.buckets.observed else "communication",
        cost_us_per_step=cost_us,
    )


def _last_bucket_is_most(report: RunReport) -> bool:
    """Whether a lower cap would move most of the last bucket's bytes into earlier ones."""
    buckets = report.buckets.observed
    if not buckets or not buckets[-1].bytes or not buckets[-1].parameters:
        return False
    largest = max(parameter.bytes or 0 for parameter in buckets[-1].parameters)
    return 2 * buckets[-1].bytes > sum(bucket.bytes or 0 for bucket in buckets) and 2 * largest <= buckets[-1].bytes


def _detail(report: RunReport, splittable: bool, shares_cores: bool) -> str:
    communication = report.communication
    last_us, wait_us = communication.last_bucket_exposed_us, communication.exposed_wait_us
    sentences = [
        f"In a typical step, {format_time(communication.exposed_us or 0)} of communication has no compute beside it."
    ]
    if last_us and splittable:
        size = format_bytes(report.buckets.observed[-1].bytes or 0)
        sentences.append(f"The last bucket holds most of the gradients, {size}, and takes {format_time(last_us)}.")
    elif last_us:
        sentences.append(f"The last bucket's {format_time(last_us)} is left out: it cannot start before backward ends.")
    if wait_us:
        sentences.append(f"{format_time(wait_us)} of waiting for other ranks is left out as well.")
    elif wait_us is None:
        sentences.append("Ranks are missing, so some of it may be waiting for a slower one.")
    if communication.bandwidth and (series := communication.bandwidth[0]).fit and not series.lower_bound:
        sentences.append(f"`{series.name}` runs at a bus bandwidth of {format_rate(series.fit.busbw_bytes_per_s)}.")
    if shares_cores:
        sentences.append("On one host's CPU, gloo shares its cores with the model, so some of this is normal.")
    return " ".join(sentences)


def _fix(report: RunReport, splittable: bool) -> str:
    if not report.buckets.observed:
        return (
            "Start the collectives with `async_op=True` and wait where the result is needed, and send small tensors "
            "together. For gradients, `DistributedDataParallel` does both."
        )
    if splittable:
        return "Lower `bucket_cap_mb`, so that gradients leave while backward still runs. The Plan view tries caps."
    return (
        "Send less or less often: `bf16_compress_hook`, a larger batch on each rank, or accumulation under "
        "`no_sync()`. The Plan view predicts what another cap, compression or a faster link would gain."
    )
