"""The finding about transfers that no compute hides."""

from collections import defaultdict
from collections.abc import Iterator

from ddp_buckets_plugin.advice.causes import describe_gain
from ddp_buckets_plugin.advice.findings.rule import Advice, finding, of_the_step, warning_if
from ddp_buckets_plugin.advice.findings.sharding import keep_gathered, less_traffic
from ddp_buckets_plugin.advice.findings.traffic import KEEP_BROADCAST, sends_by_hand
from ddp_buckets_plugin.advice.frameworks import hook_lines
from ddp_buckets_plugin.advice.plans.plan import planned_changes
from ddp_buckets_plugin.job.step_table import StepTable, of
from ddp_buckets_plugin.model.causes import PlaceKind
from ddp_buckets_plugin.model.limits import (
    CROWDED_HOST_US,
    DOMINANT_SHARE,
    LARGE_SHARE,
    MOST,
    NOTABLE_SHARE,
    STEPS_TO_RULE_OUT_CHANCE,
)
from ddp_buckets_plugin.model.reduction import Role
from ddp_buckets_plugin.model.units import format_bytes, format_rate, format_time
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.schema.communication import Bandwidth, RoleStats
from ddp_buckets_plugin.schema.findings import Change
from ddp_buckets_plugin.strategies.ddp.rule import FIRST_LIMIT_BYTES
from ddp_buckets_plugin.whatif.analysis import Analysis
from ddp_buckets_plugin.whatif.hooks import compression_hook

_OTHERWISE = (
    "A larger batch on each rank, or accumulation under `no_sync()`, would also help, "
    "since gradients are then sent less often."
)
#: The name of a row of the stats table, and its calls of one purpose.
_Calls = tuple[str, RoleStats]


@finding(
    "exposed-communication",
    "communication",
    "info",
    "warning",
    needs=("exposed_time", "three_cpu_steps"),
    since=3,
    page="communication.md#exposed-communication",
)
def exposed_communication(analysis: Analysis) -> Advice | None:
    """Transfers that no compute hides take a large share of the step."""
    facts, table = analysis.facts, analysis.facts.table
    communication = facts.communication
    # A run that only communicates, such as the probe's, has nothing to hide its transfers behind.
    if not (table and communication.exposed_us and communication.trains) or facts.buckets.rebuilds.nested:
        return None
    by_role_us = _unreported_transfers_us(facts, table)
    cost_us, last_us = sum(by_role_us.values()), by_role_us["last_bucket"]
    # The last bucket starts only as the backward pass ends, so its time counts only if a lower cap would split it.
    splittable = facts.share_of_step(last_us) >= DOMINANT_SHARE and _last_bucket_is_most(facts)
    avoidable_us = cost_us if splittable else cost_us - last_us
    share, shares_cores = facts.share_of_step(avoidable_us), _ranks_share_cores(facts)
    # Ranks on one host's CPU wait for cores, which looks like a slow transfer. There the cost must exceed what both
    # ends of a transfer can lose that way, and take a fifth of the step over several steps, or else half of it.
    is_steady = share >= DOMINANT_SHARE and facts.steady_count >= STEPS_TO_RULE_OUT_CHANCE
    least_us = 2 * CROWDED_HOST_US if shares_cores else 0.0
    is_clear = not shares_cores or (avoidable_us >= least_us and (is_steady or 2 * share >= 1))
    best = next(iter(planned_changes(analysis)), None)
    if share < LARGE_SHARE or not is_clear:
        is_sure = best and best.certainty == "likely" and facts.share_of_step(best.gain_us) >= NOTABLE_SHARE
        if not is_sure or cost_us < least_us:
            return None
        # The last bucket cannot be hidden, but the planner knows how to shorten it.
        splittable = True
    knows_waiting = communication.exposed_wait_us is not None
    others_us = {role: us for role, us in by_role_us.items() if role not in (None, "bucket", "last_bucket")}
    is_mostly_others = not splittable and 2 * sum(others_us.values()) > avoidable_us
    culprit = _calls_of(facts, max(others_us, key=others_us.__getitem__)) if is_mostly_others else None
    what, (fix, code) = "communication", _fix(analysis, best, splittable, culprit)
    if not knows_waiting:
        what, code = "communication or waiting", None
        fix = "First profile every rank, to tell a slow link from a slow rank."
        fix += f" If it is the link, this would help. {best.action}." if best else ""
    return Advice(
        severity=warning_if(share >= DOMINANT_SHARE and facts.steady_count > 1 and not shares_cores and knows_waiting),
        title=f"{of_the_step(facts, cost_us)} is {what} that nothing overlaps",
        detail=" ".join(_details(facts, last_us, splittable, culprit if facts.uses_ddp else None)),
        fix=fix,
        code=code,
        cost_us_per_step=cost_us,
        change=(None if culprit else best) if facts.uses_ddp else keep_gathered(facts),
    )


def _unreported_transfers_us(facts: Facts, table: StepTable) -> dict[PlaceKind | None, float]:
    """Return the exposed transfer time of each role, less that of the calls that another finding reports."""
    told: list[Role] = ["gradient_outside_buckets"] if sends_by_hand(facts) else []
    by_role_us: dict[PlaceKind | None, float] = defaultdict(float)
    for key, us in table.largest(of("transfer")):
        by_role_us[key.place.kind if key.place else None] += 0.0 if key.is_at(*told) else us
    for traffic in facts.side_traffic.values():
        whole_us = sum(by_role_us[role] for role in traffic.roles)
        for role in traffic.roles:
            by_role_us[role] *= 1 - (traffic.exposed_us or 0.0) / (whole_us or 1)
    return by_role_us


def _calls_of(facts: Facts, role: PlaceKind | None) -> _Calls | None:
    calls = [(row.name, own) for row in facts.ranks[0].communication for own in row.roles if own.role == role]
    return max(calls, key=lambda one: one[1].total_latency_us or 0.0, default=None)


def _details(facts: Facts, last_us: float, splittable: bool, culprit: _Calls | None) -> Iterator[str]:
    yield "During that time a rank only communicates, so the step is that much longer."
    if last_us and splittable:
        size = format_bytes(facts.buckets.observed[-1].bytes or 0)
        yield f"The last bucket, {size}, takes {format_time(last_us)} after the backward pass has ended."
    elif last_us:
        yield f"It includes {format_time(last_us)} for the last bucket, which starts only as the backward pass ends."
    if facts.communication.exposed_wait_us is None:
        yield "Some ranks have no trace, so all of the time may be waiting for a slower one."
    if culprit:
        name, role = culprit
        calls = f"`{name}`" if role.role == "other" else f"`{name}` ({role.label})"
        yield f"Most of it is not DDP's buckets. Of the other calls, {calls} takes longest."
    if (bandwidth := facts.communication.bandwidth) and (series := bandwidth[0]).fit and not series.lower_bound:
        yield f"`{series.name}` runs at a bus bandwidth of {format_rate(series.fit.busbw_bytes_per_s)}."
    if full := _at_the_limit(facts):
        yield f"The link is the limit: that is {full.yardstick_pct:.0f}% of what it can carry."
    if _ranks_share_cores(facts) and not facts.lacks_ranks:
        yield "All ranks share one host's CPU, so its cores may be the limit, and the gain smaller."


def _last_bucket_is_most(facts: Facts) -> bool:
    """Whether a lower cap would move most of the last bucket's bytes into earlier ones."""
    buckets = facts.buckets.observed
    if not facts.uses_ddp or not buckets or not buckets[-1].bytes or not buckets[-1].parameters:
        return False
    largest = max(parameter.bytes or 0 for parameter in buckets[-1].parameters)
    return 2 * buckets[-1].bytes > sum(bucket.bytes or 0 for bucket in buckets) and 2 * largest <= buckets[-1].bytes


def _fix(analysis: Analysis, best: Change | None, splittable: bool, culprit: _Calls | None) -> tuple[str, str | None]:
    """Return the advice, and its code if it has any. Rules of thumb are for runs that the planner cannot replay."""
    facts, buckets = analysis.facts, analysis.facts.buckets.observed
    if facts.sharding and not facts.uses_ddp and (advice := less_traffic(facts, facts.sharding)):
        return advice
    if culprit:
        return _fix_by_hand(facts, *culprit), None
    if not facts.uses_ddp:
        return "Send less, or less often, as a larger batch on each rank does.", None
    if best:
        gain = describe_gain(best, facts.pace.mean_step_us)
        return f"{best.action}, which would gain {gain}. {_OTHERWISE}", best.code
    if analysis.planner.knows_parameters and not analysis.planner.why_no_advice(analysis.planner.current):
        return f"Neither another cap nor compression would gain much. {_OTHERWISE}", None
    if splittable:
        return "Try a lower `bucket_cap_mb`, so that gradients leave while the backward pass still runs.", None
    is_hooked = any(bucket.wire_bytes not in (None, bucket.bytes) for bucket in buckets)
    record = facts.evidence.reference.trace.record
    is_hooked |= record is not None and any(wrapper.comm_hook for wrapper in record.wrappers)
    hook = None if is_hooked else compression_hook({bucket.dtype for bucket in buckets}, facts.backend)
    fix = (
        f"Send less, or less often: {f'`{hook}`, ' if hook else ''}a larger batch on each rank, or accumulation under "
        "`no_sync()`. The Plan view predicts what another cap, compression or a faster link would gain."
    )
    return fix, "\n".join(hook_lines(facts, hook)) if hook else None


def _fix_by_hand(facts: Facts, name: str, calls: RoleStats) -> str:
    """Offer only what the job does not do already."""
    if calls.role == "buffers" and facts.evidence.reference.trace.writes_buffers:
        return KEEP_BROADCAST
    if calls.role == "buffers":
        return "If the module's buffers never change, pass `broadcast_buffers=False` to `DistributedDataParallel`."
    # Smaller than the smallest bucket that DDP finds worth sending.
    are_small = 0 < (calls.total_bytes or 0) < FIRST_LIMIT_BYTES * calls.calls
    if calls.role == "parameter_broadcast":
        if are_small and calls.calls > len(facts.steps) * (facts.world_size or 1):
            return "Pass `parameters_as_bucket_view=True` to `ZeroRedundancyOptimizer`, so that each rank sends once."
        return "Accumulate gradients over several batches, so that the updated parameters are sent less often."
    if calls.role == "tensor_parallel":
        return f"Each split layer waits for these calls. {_placing_tensor_groups(facts)}"
    if calls.role == "pipeline_parallel":
        return "The activations take long to cross between stages. Cut the model where they are small."
    remedies = []
    if calls.blocking_calls != 0 and calls.role != "sync_batch_norm":
        where = "the calls" if calls.blocking_calls else "any call that blocks"
        remedies.append(f"Start {where} with `async_op=True`, and wait only where the result is needed.")
    if calls.calls > len(facts.steps) and are_small:
        remedies.append("The tensors are small, so send them together.")
    if facts.strategy == "manual" and calls.role == "gradient_outside_buckets":
        remedies.append("For gradients, `DistributedDataParallel` overlaps and joins the calls by itself.")
    return " ".join(remedies) or (
        f"The `{name}` calls already run in the background. Put work that does not need their result between each "
        "call and its wait, or send less."
    )


def _placing_tensor_groups(facts: Facts) -> str:
    matching = facts.evidence.matching
    rows = [row for row, kind in enumerate(matching.calls.kinds) if kind.role == "tensor_parallel"]
    if matching.across_hosts[rows].any():
        return "They cross the network: keep each tensor-parallel group within one host, if need be by shrinking it."
    is_unseen = facts.lacks_ranks and not matching.within_host[rows].any()
    return f"Shrink the tensor-parallel groups{', or keep each within one host' if is_unseen else ''}."


def _ranks_share_cores(facts: Facts) -> bool:
    """Whether all ranks are on one host's CPU, where the scheduler's noise looks like exposed communication."""
    on_one_host = len({rank.host for rank in facts.ranks if rank.host}) <= 1
    return not facts.communication.on_gpu and on_one_host and not _at_the_limit(facts)


def _at_the_limit(facts: Facts) -> Bandwidth | None:
    series = next(iter(facts.communication.bandwidth), None)
    return series if series and not series.lower_bound and (series.yardstick_pct or 0) >= 100 * MOST else None
