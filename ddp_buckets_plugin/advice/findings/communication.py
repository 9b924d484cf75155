"""Findings about transfers: those that no compute hides, and those that are slower than the link allows."""

from ddp_buckets_plugin.advice.findings.rule import (
    STEPS_TO_RULE_OUT_CHANCE,
    Advice,
    Figures,
    finding,
    missing_ranks,
    steady_count,
)
from ddp_buckets_plugin.advice.findings.sharding import keep_gathered, less_traffic
from ddp_buckets_plugin.advice.frameworks import hook_lines
from ddp_buckets_plugin.model.units import MIB, counted, format_bytes, format_rate, format_time
from ddp_buckets_plugin.schema.changes import Change, describe_gain
from ddp_buckets_plugin.schema.communication import Bandwidth, RoleStats, Yardstick
from ddp_buckets_plugin.schema.report import RankReport, RunReport, Setting
from ddp_buckets_plugin.whatif.hooks import compression_hook

#: Training shares the device and its memory with compute, so it falls somewhat short of an idle link. A nominal speed
#: is further off still: TCP reaches about 60% of it, and a link whose directions share the rate gives half.
_SHARE_OF_MEASURED_PCT = 50
_SHARE_OF_NOMINAL_PCT = 40
#: Shares of the step.
_LOSS_WORTH_SAYING = 0.01
_LOSS_WORTH_WARNING = 0.05
_WORTH_A_SETTING = 0.05
_WORTH_SAYING = 0.10
WORTH_WARNING = 0.20
#: Below this size a call is mostly latency on any link, so joining calls gains.
_SMALL_CALL_BYTES = MIB
_STEPS_TO_WARN = 2
_OTHERWISE = (
    "A larger batch on each rank, or accumulation under `no_sync()`, would also help, "
    "since gradients are then sent less often."
)
#: On one host's CPU a transfer waits for a core, and the scheduler alone exposes tens of milliseconds in a step.
_SHARED_CORES_FLOOR_US = 100_000.0
#: No scheduler explains this much of a step, so a single step shows it.
_OVERWHELMING = 0.50
#: From this share of a link test's speed, the link is the limit.
_AT_THE_LIMIT_PCT = 80


def _needs_link_speed(report: RunReport) -> str | None:
    judged = [series for series in report.communication.bandwidth if series.yardstick_pct is not None]
    if judged:
        return None
    return "There is nothing to judge its bandwidth by: pass `--link-gbit`, or save a link test in its folder."


@finding(
    "low-bandwidth", "communication", "info", "warning", needs=_needs_link_speed, page="communication.md#low-bandwidth"
)
def low_bandwidth(figures: Figures) -> Advice | None:
    """Transfers are much slower than the link test, or the link's nominal speed, for messages of that size."""
    report, step_us = figures.report, figures.report.summary.step_us
    if not step_us:
        return None
    slow = [series for series in report.communication.bandwidth if _is_slow(series, step_us)]
    worst = max(slow, key=lambda series: series.lost_us_per_step or 0, default=None)
    if worst is None or worst.yardstick is None or worst.lost_us_per_step is None:
        return None
    judged = [point for point in worst.points if not point.warmup and point.expected_busbw_bytes_per_s]
    point = max(judged, key=lambda point: point.calls * point.time_us)
    doubts = _doubts(worst, worst.yardstick)
    # Time on the link that compute hides costs nothing.
    cost_us = min(worst.lost_us_per_step, report.communication.exposed_us or 0.0)
    sentences = [
        f"Messages of {format_bytes(point.size_bytes)} reach a bus bandwidth of "
        f"{format_rate(point.busbw_bytes_per_s)}, against {format_rate(point.expected_busbw_bytes_per_s or 0)} "
        f"at that size for {worst.yardstick.label}.",
        f"The transfers take {format_time(worst.lost_us_per_step)} longer in each step than they would at that speed.",
        *(doubts or ["Warm-up and waiting for other ranks are not counted."]),
    ]
    return Advice(
        severity="warning" if cost_us >= _LOSS_WORTH_WARNING * step_us and not doubts else "info",
        title=f"`{worst.name}` reaches {worst.yardstick_pct:.2g}% of the link's speed",
        detail=" ".join(sentences),
        fix=_link_fix(worst, worst.yardstick),
        cost_us_per_step=cost_us,
        change=Change(action="Find out why the link is slow", gain_us=cost_us, certainty="at_most"),
    )


#: The name of a row of the stats table, and its calls of one purpose.
_Calls = tuple[str, RoleStats]


def _is_slow(series: Bandwidth, step_us: float) -> bool:
    if series.yardstick is None or series.yardstick_pct is None:
        return False
    limit_pct = _SHARE_OF_NOMINAL_PCT if series.yardstick.source == "nominal" else _SHARE_OF_MEASURED_PCT
    return series.yardstick_pct < limit_pct and (series.lost_us_per_step or 0) >= _LOSS_WORTH_SAYING * step_us


def _doubts(series: Bandwidth, reference: Yardstick) -> list[str]:
    doubts = []
    if series.lower_bound:
        doubts.append("Some ranks have no trace, so the time may be spent waiting for one of them and not on the link.")
    if reference.world_size not in (None, series.group_size):
        doubts.append(
            f"The link test ran on {reference.world_size} ranks and these calls on {series.group_size}, "
            "so they may not have crossed the same links."
        )
    return doubts


def _link_fix(series: Bandwidth, reference: Yardstick) -> str:
    transport = (
        "Check that `GLOO_SOCKET_IFNAME` names the fast interface; on GPUs, use the NCCL backend."
        if series.name.startswith("gloo")
        else (
            "Run with `NCCL_DEBUG=INFO`: `via NET/Socket` in the log means that NCCL fell back to TCP, "
            "and with that log in the run's folder we say why."
        )
    )
    if reference.source == "nominal":
        return (
            f"{transport} To measure the idle link, run `torchrun ... -m ddp_buckets_plugin.probe` on the same ranks."
        )
    return f"{transport} Compare the hosts and their variables with those of the link test, and look for other traffic."


def _needs_exposed_time(report: RunReport) -> str | None:
    if report.communication.exposed_us is None:
        return report.communication.unknown.get("exposed_us", "It has no timed communication in a steady step.")
    if _ranks_share_cores(report) and (steady := steady_count(report)) < STEPS_TO_RULE_OUT_CHANCE:
        return f"It has {counted(steady, 'steady step')}, and on one host's CPU telling a cost from noise takes three."
    return None


@finding(
    "exposed-communication",
    "communication",
    "info",
    "warning",
    needs=_needs_exposed_time,
    page="communication.md#exposed-communication",
)
def exposed_communication(figures: Figures) -> Advice | None:
    """Transfers that no compute hides take a large share of the step."""
    report, step_us = figures.report, figures.report.summary.step_us
    if not step_us:
        return None
    communication = report.communication
    # A run that only communicates, such as the probe's, has nothing to hide its transfers behind.
    if communication.exposed_us is None or not communication.trains:
        return None
    last_us = communication.last_bucket_exposed_us or 0.0
    avoidable_us = max(0.0, communication.exposed_us - (communication.exposed_wait_us or 0.0) - last_us)
    splittable = last_us >= WORTH_WARNING * step_us and _last_bucket_is_most(report)
    cost_us = avoidable_us + (last_us if splittable else 0.0)
    costly, steps = cost_us >= WORTH_WARNING * step_us, steady_count(report)
    shares_cores = _ranks_share_cores(report)
    convincing = cost_us >= _OVERWHELMING * step_us or (costly and steps >= STEPS_TO_RULE_OUT_CHANCE)
    beyond_noise = convincing and cost_us >= _SHARED_CORES_FLOOR_US
    best = next(iter(figures.planned), None)
    if cost_us < _WORTH_SAYING * step_us or (shares_cores and not beyond_noise):
        if best is None or best.gain_us < _WORTH_A_SETTING * step_us or best.certainty != "likely":
            return None
        # The last bucket cannot be hidden, but the planner knows how to shorten it.
        splittable, cost_us = True, avoidable_us + last_us
    warn = costly and steps >= _STEPS_TO_WARN and not shares_cores and communication.exposed_wait_us is not None
    culprit = None if splittable else _culprit_beside_buckets(report, avoidable_us)
    what, (fix, code) = "communication", _fix(figures, splittable, culprit)
    if communication.exposed_wait_us is None:
        what, code = "communication or waiting", None
        fix = "First profile every rank, to tell a slow link from a slow rank."
        fix += f" If it is the link, {best.action[0].lower()}{best.action[1:]}." if best else ""
    share = f"{format_time(communication.exposed_us)} of each {format_time(step_us)} step"
    return Advice(
        severity="warning" if warn else "info",
        title=f"{share} is {what} that nothing overlaps",
        detail=" ".join([*_accounting(report, splittable), *_causes(report, culprit, shares_cores)]),
        fix=fix,
        code=code,
        cost_us_per_step=cost_us,
        change=None if culprit else best or keep_gathered(figures),
    )


def _last_bucket_is_most(report: RunReport) -> bool:
    """Whether a lower cap would move most of the last bucket's bytes into earlier ones."""
    buckets = report.buckets.observed
    if not buckets or not buckets[-1].bytes or not buckets[-1].parameters:
        return False
    largest = max(parameter.bytes or 0 for parameter in buckets[-1].parameters)
    return 2 * buckets[-1].bytes > sum(bucket.bytes or 0 for bucket in buckets) and 2 * largest <= buckets[-1].bytes


def _culprit_beside_buckets(report: RunReport, avoidable_us: float) -> _Calls | None:
    """Return the longest of the other collectives, if DDP's buckets explain under half of the exposed time."""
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
    return _longest_calls(rank)


def _longest_calls(rank: RankReport) -> _Calls | None:
    others = [(row.name, role) for row in rank.communication for role in row.roles if role.role != "bucket"]
    return max(others, key=lambda other: other[1].total_latency_us or 0.0, default=None)


def _accounting(report: RunReport, splittable: bool) -> list[str]:
    communication = report.communication
    last_us, wait_us = communication.last_bucket_exposed_us, communication.exposed_wait_us
    left_out = []
    if last_us and not splittable:
        left_out.append(f"{format_time(last_us)} for the last bucket, which cannot start before the backward pass ends")
    if wait_us:
        left_out.append(f"{format_time(wait_us)} in which a rank only waits for others")
    sentences = ["During that time a rank only communicates, so the step is that much longer."]
    if left_out:
        sentences.append(f"It includes {', and '.join(left_out)}.")
    if last_us and splittable:
        size = format_bytes(report.buckets.observed[-1].bytes or 0)
        sentences.append(f"The last bucket, {size}, takes {format_time(last_us)} after the backward pass has ended.")
    if wait_us is None:
        sentences.append("Some ranks have no trace, so all of the time may be waiting for a slower one.")
    return sentences


def _causes(report: RunReport, culprit: _Calls | None, shares_cores: bool) -> list[str]:
    sentences = []
    if culprit:
        name, role = culprit
        calls = f"`{name}`" if role.role == "other" else f"`{name}` ({role.label})"
        sentences.append(f"Most of it is not DDP's buckets. Of the other calls, {calls} takes longest.")
    if (bandwidth := report.communication.bandwidth) and (series := bandwidth[0]).fit and not series.lower_bound:
        sentences.append(f"`{series.name}` runs at a bus bandwidth of {format_rate(series.fit.busbw_bytes_per_s)}.")
    if full := _at_the_limit(report):
        sentences.append(f"The link is the limit: that is {full.yardstick_pct:.0f}% of what it can carry.")
    if shares_cores and not missing_ranks(report):
        sentences.append("All ranks share one host's CPU, so its cores may be the limit, and the gain smaller.")
    return sentences


def _fix(figures: Figures, splittable: bool, culprit: _Calls | None) -> tuple[str, str | None]:
    """Return the advice, and its code if it has any. Rules of thumb are for runs that the planner cannot replay."""
    report, buckets = figures.report, figures.report.buckets.observed
    if report.sharding and report.kind != "ddp" and (fix := less_traffic(report, report.sharding)):
        return fix, None
    if calls := culprit or (None if buckets else _longest_calls(report.ranks[0])):
        return _fix_by_hand(report, *calls), None
    if report.kind != "ddp":
        return "Send less, or less often, as a larger batch on each rank does.", None
    if best := next(iter(figures.planned), None):
        gain = describe_gain(best, report.summary.mean_step_us)
        return f"{best.action}, which would gain {gain}. {_OTHERWISE}", best.code
    if figures.plan and figures.plan.recommendation:
        return f"Neither another cap nor compression would gain much. {_OTHERWISE}", None
    if splittable:
        return "Try a lower `bucket_cap_mb`, so that gradients leave while the backward pass still runs.", None
    is_hooked = any(bucket.wire_bytes not in (None, bucket.bytes) for bucket in buckets)
    is_hooked |= report.settings.get("comm_hook", Setting("none", "derived")).value != "none"
    hook = None if is_hooked else compression_hook({bucket.dtype for bucket in buckets}, report.backend)
    fix = (
        f"Send less, or less often: {f'`{hook}`, ' if hook else ''}a larger batch on each rank, or accumulation under "
        "`no_sync()`. The Plan view predicts what another cap, compression or a faster link would gain."
    )
    return fix, "\n".join(hook_lines(report, hook)) if hook else None


def _fix_by_hand(report: RunReport, name: str, calls: RoleStats) -> str:
    """Offer only what the job does not do already."""
    if calls.role == "buffers":
        return "If the module's buffers never change, pass `broadcast_buffers=False` to `DistributedDataParallel`."
    if calls.role == "parameter_broadcast":
        if calls.calls > len(report.steps) * (report.world_size or 1):
            return "Pass `parameters_as_bucket_view=True` to `ZeroRedundancyOptimizer`, so that each rank sends once."
        return "Accumulate gradients over several batches, so that the updated parameters are sent less often."
    if calls.role == "tensor_parallel":
        return "Each split layer waits for these calls. Keep each tensor-parallel group within one host, or shrink it."
    if calls.role == "pipeline_parallel":
        return "A stage waits for its neighbours. Use more micro-batches, and give the stages equal work."
    remedies = []
    if calls.blocking_calls != 0 and calls.role != "sync_batch_norm":
        where = "the calls" if calls.blocking_calls else "any call that blocks"
        remedies.append(f"Start {where} with `async_op=True`, and wait only where the result is needed.")
    if calls.calls > len(report.steps) and 0 < (calls.total_bytes or 0) < _SMALL_CALL_BYTES * calls.calls:
        remedies.append("The tensors are small, so send them together.")
    if report.strategy == "manual" and calls.role == "gradient_outside_buckets":
        remedies.append("For gradients, `DistributedDataParallel` overlaps and joins the calls by itself.")
    return " ".join(remedies) or (
        f"The `{name}` calls already run in the background. Put work that does not need their result between each "
        "call and its wait, or send less."
    )


def _ranks_share_cores(report: RunReport) -> bool:
    """Whether all ranks are on one host's CPU, where the scheduler's noise looks like exposed communication."""
    on_one_host = len({rank.host for rank in report.ranks if rank.host}) <= 1
    return not report.communication.on_gpu and on_one_host and not _at_the_limit(report)


def _at_the_limit(report: RunReport) -> Bandwidth | None:
    series = next(iter(report.communication.bandwidth), None)
    return series if series and not series.lower_bound and (series.yardstick_pct or 0) >= _AT_THE_LIMIT_PCT else None
