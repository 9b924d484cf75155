"""Findings about the bucket layout, and about how the job drives DDP's reducer."""

import math

from ddp_buckets_plugin.advice.findings.rule import Advice, Figures, finding, needs_ddp, needs_parameters, saving
from ddp_buckets_plugin.advice.frameworks import argument_code, framework_of
from ddp_buckets_plugin.model.units import MIB, counted, format_bytes, format_time, name_numbers
from ddp_buckets_plugin.schema.buckets import parameter_label
from ddp_buckets_plugin.schema.report import RunReport

#: The share of a step from which the search for unused parameters is worth a warning.
_COSTLY_SEARCH = 0.02
_NO_SYNC_LINES = """import contextlib
for index, batch in enumerate(batches):  # the micro-batches of one optimizer step
    with contextlib.nullcontext() if {condition} else model.no_sync():
        compute_loss(model, batch).backward()"""
_WRAP_ONCE = (
    "Call `DistributedDataParallel(model)` once, before the training loop, and do not copy the wrapper inside it. "
    "Accelerate, Lightning and the Trainer make that call themselves, so under them remove yours."
)
_MESSAGE = "“Reducer buckets have been rebuilt in this iteration”"


@finding("oversized-parameter", "buckets", "info", needs=needs_parameters, page="buckets.md#findings")
def oversized_parameter(figures: Figures) -> Advice | None:
    """A parameter is larger than the cap, so there are fewer buckets than the total over the cap."""
    buckets = figures.report.buckets
    parameters = [parameter for bucket in buckets.observed for parameter in bucket.parameters]
    if not parameters or not buckets.total_bytes or not buckets.cap.assumed_mb or buckets.agreement == "mismatch":
        return None
    cap_bytes, count = buckets.cap.assumed_mb * MIB, len(buckets.observed)
    expected = math.ceil(buckets.total_bytes / cap_bytes)
    oversized = [parameter for parameter in parameters if (parameter.bytes or 0) > cap_bytes]
    if not oversized or count >= expected:
        return None
    largest = max(oversized, key=lambda parameter: parameter.bytes or 0)
    several = f"{len(oversized):,} are larger than the cap: " if len(oversized) > 1 else ""
    assumed = "an assumed" if buckets.cap.source == "inferred" else "the"
    average = round(buckets.total_bytes / count)
    return Advice(
        severity="info",
        title=f"Why {counted(count, 'bucket')} and not {expected:,}",
        detail=(
            f"A parameter is never split, and {several}{parameter_label(largest)} alone is "
            f"{format_bytes(largest.bytes or 0)}. Dividing {format_bytes(buckets.total_bytes)} of gradients by "
            f"{assumed} {format_bytes(cap_bytes)} cap suggests {expected:,} all-reduces, but the cap is not a maximum: "
            "DDP adds parameters to a bucket until it reaches or passes the cap. The average size, "
            f"{format_bytes(average)} ({average / 1e6:,.1f} MB), is just the total divided by {count:,}."
        ),
        fix="Nothing is wrong. A smaller `bucket_cap_mb` cannot split that parameter; only a smaller layer would.",
    )


def _needs_prediction(report: RunReport) -> str | None:
    if report.buckets.agreement != "unknown":
        return None
    return needs_parameters(report) or report.buckets.unknown.get("predicted", "No layout could be predicted.")


@finding("layout-mismatch", "buckets", "info", "warning", needs=_needs_prediction, page="buckets.md#findings")
def layout_mismatch(figures: Figures) -> Advice | None:
    """The observed buckets are not the predicted ones."""
    buckets = figures.report.buckets
    if buckets.agreement != "mismatch":
        return None
    observed, predicted = buckets.observed, buckets.predicted
    index = next((index for index, bucket in enumerate(observed) if not bucket.as_predicted), len(observed))
    difference = ""
    if index < min(len(observed), len(predicted)):
        seen, expected = observed[index].bytes or 0, predicted[index].bytes or 0
        difference = (
            f" Bucket {index} is the first to differ: {seen:,} bytes were observed and {expected:,} predicted."
            if seen != expected
            else f" Bucket {index} is the first to differ: it has the predicted size but holds other parameters."
        )
    order = "the gradients became ready in another order when the buckets were rebuilt"
    if buckets.rank:
        order = f"rank 0, whose layout all ranks take, has another gradient order than rank {buckets.rank}"
    causes = {
        "given": f"Either the job used another cap, or {order}.",
        "recorded": f"Most likely {order}.",
    }.get(buckets.cap.source or "", f"No single cap gives it either: the job may use `bucket_cap_mb_list`, or {order}.")
    fixes = {
        "given": "Check the job's `bucket_cap_mb`, or give none to have it inferred.",
        "recorded": "Trust the observed layout. If the model's path varies from step to step, expect less overlap.",
    }
    return Advice(
        # With no cap known, the job may be using DDP exactly as meant.
        severity="info" if buckets.cap.source == "default" else "warning",
        title="The buckets differ from our prediction",
        detail=(
            f"The job sent {counted(len(observed), 'bucket')}; we predicted {len(predicted):,} with "
            f"{buckets.cap.description}.{difference} {causes} That does not harm training."
        ),
        fix=fixes.get(buckets.cap.source or "", "Start the job with `ddp-buckets run`, which records its settings."),
    )


@finding("buckets-rebuilt", "buckets", "info", needs=needs_ddp, page="buckets.md#findings")
def buckets_rebuilt(figures: Figures) -> Advice | None:
    """The window holds the one rebuild that is normal for each wrapper."""
    report = figures.report
    buckets, rebuilds = report.buckets, report.buckets.rebuilds
    if not rebuilds.count or rebuilds.repeated:
        return None
    often = "once" if rebuilds.count == 1 else f"once for each of {rebuilds.count} wrappers"
    when = f" in {name_numbers('step', rebuilds.steps)}" if rebuilds.steps else ""
    change = ""
    if buckets.first_iteration and buckets.observed and len(buckets.first_iteration) != len(buckets.observed):
        change = f", going from {counted(len(buckets.first_iteration), 'bucket')} to {len(buckets.observed):,}"
    return Advice(
        severity="info",
        title=f"The buckets were rebuilt {often}, which is normal",
        detail=(
            "In the first iteration DDP notes the order in which gradients become ready. It regrouped them in that "
            f"order{when}{change}, and logged {_MESSAGE}. That happens once for each model wrapped in DDP, on one GPU "
            "too, and costs nothing afterwards."
        ),
        fix=(
            'To silence the message: `logging.getLogger("torch.nn.parallel.distributed").setLevel(logging.WARNING)`. '
            "Up to torch 1.11, set the root logger's level instead."
        ),
    )


def _needs_two_steps(report: RunReport) -> str | None:
    return needs_ddp(report) or (None if len(report.steps) > 1 else "Its window has one step: profile several.")


@finding("repeated-rebuild", "buckets", "warning", "critical", needs=_needs_two_steps, page="buckets.md#findings")
def repeated_rebuild(figures: Figures) -> Advice | None:
    """The model is wrapped in DDP, or its buckets are rebuilt, again and again."""
    report = figures.report
    rebuilds = report.buckets.rebuilds
    if rebuilds.nested and not rebuilds.repeated:
        return Advice(
            severity="critical",
            title=f"The model has {rebuilds.nesting} DDP wrappers, one around the other",
            detail="Each wrapper keeps buckets of its own and sends every gradient again.",
            fix=_WRAP_ONCE,
            cost_us_per_step=rebuilds.lost_us_per_step,
            change=saving("Wrap the model once", rebuilds.lost_us_per_step),
            covers=("exposed-communication",),
        )
    if not rebuilds.repeated:
        return None
    wrappers = max(rebuilds.wrappers_built, rebuilds.count)
    effects = (
        f"Buckets were rebuilt {counted(rebuilds.count, 'time')}, each logging {_MESSAGE}."
        if rebuilds.count
        else "None of them lives long enough to rebuild its buckets, so no all-reduce overlaps the backward pass."
    )
    if rebuilds.nested:
        effects += (
            " Each new wrapper goes around the last, so every step sends the gradients once more than the one before."
        )
    if rebuilds.lost_us_per_step is not None:
        effects += f" That costs at least {format_time(rebuilds.lost_us_per_step)} per step."
    return Advice(
        severity="critical" if rebuilds.nested else "warning",
        title=f"The model was wrapped in DDP {counted(wrappers, 'time')} in {counted(len(report.steps), 'step')}",
        detail=f"A wrapper is meant to be made once, but this job keeps making or copying one. {effects}",
        fix=_WRAP_ONCE,
        cost_us_per_step=rebuilds.lost_us_per_step,
        change=saving("Wrap the model once", rebuilds.lost_us_per_step),
        covers=("exposed-communication",) if rebuilds.nested else (),
    )


@finding("unused-parameter-search", "buckets", "info", "warning", needs=needs_ddp, page="buckets.md#findings")
def unused_parameter_search(figures: Figures) -> Advice | None:
    """`find_unused_parameters=True` walks the graph in every step."""
    report = figures.report
    unused, search_us = report.buckets.unused_parameters, report.buckets.unused_search_us
    if unused is None:
        return None
    costly = search_us is not None and search_us > _COSTLY_SEARCH * (report.summary.step_us or float("inf"))
    takes = f" ({format_time(search_us)} per step)" if search_us is not None else ""
    # The Trainer turns the search on unless it is told not to.
    arguments = {"find_unused_parameters": "False"} | ({"static_graph": "True"} if unused else {})
    return Advice(
        severity="warning" if costly and not unused else "info",
        title=f"DDP searches for unused parameters in every step and finds {f'{unused:,}' if unused else 'none'}",
        detail=(
            f"With `find_unused_parameters=True` DDP walks the whole autograd graph after each forward pass{takes}, "
            "sends one more all-reduce, and never reorders its buckets to follow the backward pass."
        ),
        fix=(
            "If the same parameters are unused in every step, remove the flag, "
            "and either freeze them or pass `static_graph=True`. The Buckets view marks them."
            if unused
            else "Remove `find_unused_parameters=True`, unless steps outside this window skip parts of the model."
        ),
        code=argument_code(report, **arguments),
        cost_us_per_step=search_us,
        change=saving("Stop the search for unused parameters", search_us),
    )


def _needs_sync_count(report: RunReport) -> str | None:
    if report.buckets.syncs_per_step is not None:
        return None
    return needs_ddp(report) or "Its window holds no whole optimizer step: profile more steps."


@finding("redundant-sync", "buckets", "warning", needs=_needs_sync_count, page="buckets.md#findings")
def redundant_sync(figures: Figures) -> Advice | None:
    """Gradients are all-reduced more than once for each optimizer step."""
    report = figures.report
    buckets = report.buckets
    if (buckets.syncs_per_step or 0) < 2:
        return None
    size = f" That is {format_bytes(buckets.redundant_bytes)} more than needed." if buckets.redundant_bytes else ""
    static, condition, caveat = report.settings.get("static_graph"), "index == len(batches) - 1", ""
    if static is None or static.value == "True":
        condition = f"step == 0 or {condition}"
        caveat = (
            " With `static_graph=True` the process's first step (`step == 0` below) must stay outside it, "
            "or torch fails an assertion."
        )
    wait = f" Waiting for it takes {format_time(buckets.redundant_us)} per step." if buckets.redundant_us else ""
    return Advice(
        severity="warning",
        title=f"Gradients are all-reduced {buckets.syncs_per_step} times for each optimizer step",
        detail=f"Every backward pass sends the same buckets, though only the last before the update must.{size}{wait}",
        fix=(
            f"Run all but the last forward and backward pass of each update inside `model.no_sync()`.{caveat} Under "
            "Accelerate use `with accelerator.accumulate(model):` instead, under Lightning `accumulate_grad_batches`, "
            "and under the Trainer `gradient_accumulation_steps`."
        ),
        code=None if framework_of(report) else _NO_SYNC_LINES.format(condition=condition),
        cost_us_per_step=buckets.redundant_us,
        change=saving("Accumulate under `no_sync()`", buckets.redundant_us),
    )
