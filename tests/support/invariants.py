"""What must hold of every run. Each function yields a sentence for each place where it does not."""

import csv
import io
import json
import math
import re
import statistics

import numpy as np
from msgspec.structs import replace

from ddp_buckets_plugin.advice.plans.plan import make_plan
from ddp_buckets_plugin.model.statistics import median_of
from ddp_buckets_plugin.model.units import format_time
from ddp_buckets_plugin.render.exports import export
from ddp_buckets_plugin.report.queries import answer
from ddp_buckets_plugin.review.comparison import compare_runs
from tests.support.planning import balance_of, plan_of

_DDPS_OPTIONS = re.compile(
    r"DistributedDataParallel|bucket_cap_mb|gradient_as_bucket_view|find_unused_parameters|broadcast_buffers"
    r"|ddp_model|comm_hook|compress_hook|(?<!FSDP's `model\.)no_sync|(with|under|Let|in) DDP"
)
_DELAYS = ("straggler", "uneven-load", "shifting-straggler", "periodic-stall")
_CAUSE_OF = {"input-bound": "input", "launch-bound": "launch", "host-sync": "host_sync"}


def _differ(one, other, relative=1e-6, absolute=0.02):
    if one is None or other is None:
        return one != other
    return not math.isclose(one, other, rel_tol=relative, abs_tol=absolute)


def _timelines(run):
    return [answer("timeline", run, {"rank": str(rank.rank)}) for rank in run.report.ranks[:2]]


def _step_faults(step):
    if _differ(sum(cause.us for cause in step.causes), step.duration_us, absolute=0.1):
        yield "the causes of"
    if step.wait_us is not None and step.time_of("waiting") > step.wait_us + 1:
        yield "the waiting in"


def parts_add_up(run):
    for rank in run.report.ranks:
        spans = run.evidence.run.ranks[rank.rank].activity
        if rank.steps and _differ(
            sum(step.duration_us for step in rank.steps), (spans.end_us - spans.start_us).sum(), 1e-4
        ):
            yield f"the steps of rank {rank.rank}"
        for step in filter(None, (rank.typical_step, *rank.steps)):
            yield from (f"{what} step {step.step} on rank {rank.rank}" for what in _step_faults(step))
        if sum(part.bytes for part in rank.memory.parts) != (rank.memory.total_bytes or 0):
            yield f"the memory of rank {rank.rank}"
        for row in rank.communication:
            sizes = [role.total_bytes for role in row.roles]
            if sum(role.calls for role in row.roles) != row.calls or (
                None not in sizes and sum(sizes) != row.total_bytes
            ):
                yield f"the purposes of {row.name}"
    buckets = run.report.buckets
    # A sharded strategy's units are padded.
    for bucket in (*buckets.observed, *buckets.predicted) if run.report.uses_ddp else ():
        if bucket.parameters and sum(parameter.bytes for parameter in bucket.parameters) != bucket.bytes:
            yield "a bucket's parameters"
    if buckets.total_bytes not in (None, sum(bucket.bytes or 0 for bucket in buckets.observed)):
        yield "the buckets' total"


def a_rate_is_size_over_time(run):
    shown = []
    for rank in run.report.ranks:
        for row in rank.communication:
            # A row whose notes name another size or time says so beside the rate.
            if not any(note.startswith("Bandwidth") for note in row.notes):
                shown.append((row.name, row.algbw_bytes_per_s, row.total_bytes, row.transfer_us))
            if (row.transfer_us or 0) > (row.total_latency_us or 0) + 1 and not row.notes:
                yield f"{row.name} transfers for longer than it runs"
        for bucket, times in zip(
            run.report.buckets.observed if run.report.uses_ddp else (), rank.bucket_times, strict=False
        ):
            shown.append(("a bucket", times.algbw_bytes_per_s, bucket.wire_bytes or bucket.bytes, times.transfer_us))
    for series in run.report.communication.bandwidth:
        shown += [(series.name, point.algbw_bytes_per_s, point.size_bytes, point.time_us) for point in series.points]
    for one in (one for timeline in _timelines(run) for one in timeline.transfers):
        if one.role == "bucket" and one.transfer_start_us is not None:
            shown.append(("the timeline", one.algbw_bytes_per_s, one.bytes, one.end_us - one.transfer_start_us))
    yield from (name for name, rate, size, us in shown if rate and _differ(rate, size / us * 1e6, 1e-4))


def parameters_cover_the_gradients_sent(run):
    trace, reduction = run.evidence.reference.trace, run.evidence.reference.reduction
    memory = next(rank.memory for rank in run.report.ranks if rank.rank == run.evidence.reference_rank)
    calls = zip(trace.collectives, reduction.roles, strict=True)
    outside = sum(call.size_bytes or 0 for call, role in calls if role == "gradient_outside_buckets")
    sent_bytes = ((run.report.uses_ddp and run.report.buckets.total_bytes) or 0) + outside / max(
        len(reduction.passes), 1
    )
    if memory.parameter_bytes is not None and memory.parameter_bytes < sent_bytes:
        yield f"{memory.parameter_bytes:,} bytes of parameters for {sent_bytes:,.0f} sent"


def a_figure_is_the_same_everywhere(run):
    report = run.report
    compared = {metric.id: metric.run for metric in compare_runs(report, report).metrics}
    (saved,) = json.loads(export("json", run).body)["runs"]
    steps = {"compare": compared["step_time"], "JSON": saved["summary"]["mean_step_us"]}
    for name, result in (("plan", plan_of(run)), ("balance", balance_of(run))):
        steps[name] = result.step_ms and 1e3 * result.step_ms
    yield from (f"the step in {name}" for name, us in steps.items() if us and _differ(us, report.summary.mean_step_us))
    if (
        report.summary.mean_step_us
        and format_time(report.summary.mean_step_us) not in export("markdown", run).body.decode()
    ):
        yield "the step in Markdown"
    overlap_pct = median_of(rank.overlap_pct for rank in report.ranks)
    if _differ(compared.get("overlap"), overlap_pct):
        yield "the overlap in compare"
    if (
        report.summary.exposed_us
        and compared.get("exposed")
        and _differ(compared["exposed"], report.summary.exposed_us)
    ):
        yield "the exposed time in compare"
    rows = csv.DictReader(io.StringIO(export("csv", run, table="communication").body.decode("utf-8-sig")))
    calls = [row.calls for rank in report.ranks for row in rank.communication]
    if [int(row["calls"]) for row in rows] != calls:
        yield "the calls in CSV"
    for rank in report.ranks[:2]:
        curve = answer("memory_curve", run, {"rank": str(rank.rank)})
        if (
            rank.memory.sources.get("peak_allocated_bytes") == "measured"
            and max(curve.allocated_bytes) != rank.memory.peak_allocated_bytes
        ):
            yield "the peak in the curve"


def costs_gains_and_rate_are_of_the_same_steps(run):
    report, summary = run.report, run.report.summary
    typical = [rank.typical_step for rank in report.ranks if rank.typical_step]
    if not (typical and report.steady_count):
        return
    if _differ(statistics.fmean(step.duration_us for step in typical), summary.mean_step_us, 1e-4):
        yield "the bars and the mean step"
    samples = [step.samples for step in report.steps if step.steady and step.duration_us]
    if summary.samples_per_s and _differ(statistics.fmean(samples) / summary.mean_step_us * 1e6, summary.samples_per_s):
        yield "the rate and the mean step"
    has_delays = any(one.id in _DELAYS for one in report.findings)
    for one in report.findings:
        # The planner's gains come from its own replay.
        if one.change and one.change.id == one.id and one.change.gain_us > one.cost_us_per_step + 1:
            yield f"{one.id} promises more than it costs"
        if one.id in _CAUSE_OF and not has_delays:
            in_bars_us = statistics.fmean(step.time_of(_CAUSE_OF[one.id]) for step in typical)
            if _differ(one.cost_us_per_step, in_bars_us, 1e-4):
                yield f"{one.id} and the bars"


def the_runs_own_settings_change_nothing(run):
    if run.report.uses_ddp and run.report.buckets.observed:
        own = plan_of(run).current
        for what_if in (own, replace(own, ranks=None, strategy=None)):
            plan = make_plan(run.analysis, what_if)
            if plan.step_change_ms or plan.memory_change_bytes or plan.code:
                yield f"{plan.step_change_ms} ms, {plan.memory_change_bytes} bytes, {plan.code!r}"
        if plan.buckets and [one.bytes for one in plan.buckets] != [one.bytes for one in run.report.buckets.observed]:
            yield "other buckets"


def no_rate_exceeds_the_link(run, link_bytes_per_s):
    rated = [row for rank in run.report.ranks for row in (*rank.communication, *rank.bucket_times)]
    rated += [point for series in run.report.communication.bandwidth for point in series.points]
    yield from (repr(one) for one in rated if (one.busbw_bytes_per_s or 0) > link_bytes_per_s)


def the_peak_does_not_grow(run):
    """The last two steady steps against the first two, in a job whose memory does not grow."""
    curve = answer("memory_curve", run, {})
    steady = {step.number for step in run.report.steps if step.steady}
    starts_us = [mark.time_us for mark in curve.marks if mark.kind == "step" and mark.number in steady]
    if len(starts_us) >= 4:
        time_us, level = np.array(curve.time_us), np.array(curve.allocated_bytes)
        early = level[(starts_us[0] <= time_us) & (time_us < starts_us[2])].max()
        if (late := level[time_us >= starts_us[-2]].max()) > 1.01 * early:
            yield f"from {early:,} to {late:,} bytes"


def the_peak_adds_up(run):
    for rank in run.report.ranks[:2]:
        memory = rank.memory
        if (peak := memory.at_peak) is None:
            continue
        if sum(part.bytes for part in peak.parts) != peak.bytes or min(part.bytes for part in peak.parts) <= 0:
            yield f"the parts of rank {rank.rank}'s peak"
        if peak.bytes != memory.peak_allocated_bytes:
            yield f"{peak.bytes:,} bytes at the peak against the allocator's {memory.peak_allocated_bytes:,}"
        step = answer("memory_curve", run, {"rank": str(rank.rank)}).peak_step
        if max(map(sum, zip(*(layer.bytes for layer in step.layers), strict=True))) != peak.bytes:
            yield "the top of the stacked step"
    if run.report.traced and (fit := plan_of(run).fit) is not None:
        shares = [share.max_batch_size for share in balance_of(run).ranks if share.max_batch_size]
        if plan_of(run).max_batch_size != min(shares, default=plan_of(run).max_batch_size):
            yield "the largest batch in the plan and the balance"
        half, double = (
            plan_of(run, batch_size=size).fit.peak_bytes for size in (max(fit.batch_size // 2, 1), 2 * fit.batch_size)
        )
        if not half <= plan_of(run, batch_size=fit.batch_size).fit.peak_bytes <= double:
            yield "a larger batch with a smaller peak"


def every_kernel_has_a_call_or_is_reported(run):
    for rank in run.report.ranks[:2]:
        trace = run.evidence.run.detail(rank.rank).trace
        spans = [(call.start_us, call.end_us) for call in trace.collectives if call.end_us is not None]
        edges = {edge for span in spans for edge in span}
        kernels = zip(trace.communication.start_us.tolist(), trace.communication.end_us.tolist(), strict=True)
        loose = [one for one in kernels if one[0] not in edges and not any(a <= one[0] < b for a, b in spans)]
        if len(loose) != rank.unmatched_kernels:
            yield f"{len(loose)} without a call on rank {rank.rank}, and {rank.unmatched_kernels} reported"


def all_advice_agrees(run):
    report, plan = run.report, plan_of(run)
    gains = [change.gain_us for change in report.changes]
    if gains != sorted(gains, reverse=True):
        yield "the list is not ranked"
    for severity in ("info", "warning", "critical"):
        own = [one.change.gain_us for one in report.findings if one.severity == severity and one.change]
        if own != sorted(own, reverse=True):
            yield f"the findings of severity {severity} are not ranked"
    if report.changes and report.sync.status != "diverging":
        first, *rest = (change.action for change in report.changes)
        is_urgent = any(one.severity == "critical" and not one.change for one in report.findings)
        warns = any(one.severity == "warning" and one.change in report.changes for one in report.findings)
        if any(action in report.verdict for action in rest) or (
            warns and not is_urgent and first not in report.verdict
        ):
            yield "the verdict leads with another change"
    if len(report.answers) != 4:
        yield "the first screen lacks an answer"
    elif any(change.action in report.verdict and change.action != report.answers[3].title for change in report.changes):
        yield "the first screen leads with another change"
    elif report.answers[3].mark == "good" and any(one.severity != "info" for one in report.findings):
        yield "the first screen reassures beside a warning"
    advised = {
        cap
        for one in report.findings
        for cap in re.findall(r"bucket_cap_mb(?:=([\d.]+))?`", one.fix)
        if one.id == "exposed-communication"
    }
    if plan.recommendation and advised - (
        set() if plan.recommendation.keep else {f"{plan.recommendation.bucket_cap_mb:g}"}
    ):
        yield "a finding advises another cap than the plan"


def only_ddp_gets_ddps_advice(run):
    """One process, `nn.DataParallel`, a model that was never wrapped and a loop of all-reduces are told to take DDP."""
    report = run.report
    is_split = report.sharding or (report.strategy is None and run.evidence.reference.reduction.axes.is_split)
    if report.uses_ddp or not is_split:
        return
    plan, balance = plan_of(run), balance_of(run)
    texts = [report.verdict, report.sync.summary, plan.summary, plan.code, *plan.notes, balance.code]
    texts += [report.memory.summary, *(text for rank in report.ranks for text in rank.memory.unknown.values())]
    texts += [text for one in report.findings for text in (one.title, one.detail, one.fix, one.code)]
    texts += [text for one in report.changes for text in (one.action, one.code)]
    yield from (text for text in texts if _DDPS_OPTIONS.search(text or ""))
    if report.buckets.cap.source or plan.buckets or plan.curve:
        yield "a layout of DDP's buckets"


OF_ANY_RUN = (
    only_ddp_gets_ddps_advice,
    parts_add_up,
    a_rate_is_size_over_time,
    parameters_cover_the_gradients_sent,
    a_figure_is_the_same_everywhere,
    costs_gains_and_rate_are_of_the_same_steps,
    the_runs_own_settings_change_nothing,
    every_kernel_has_a_call_or_is_reported,
    all_advice_agrees,
    the_peak_adds_up,
)


def violations(run, memory_grows=False, link_bytes_per_s=math.inf):
    checks = {check.__name__: check(run) for check in OF_ANY_RUN}
    checks["no_rate_exceeds_the_link"] = no_rate_exceeds_the_link(run, link_bytes_per_s)
    checks["the_peak_does_not_grow"] = () if memory_grows else the_peak_does_not_grow(run)
    return {name: found for name, check in checks.items() if (found := list(check))}
