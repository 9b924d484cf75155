"""Findings about the bucket layout, and about how the job drives DDP's reducer."""

import math

from ddp_buckets_plugin.advice.findings.rule import Advice, finding, removing, warning_if
from ddp_buckets_plugin.advice.frameworks import accumulating_code, argument_code
from ddp_buckets_plugin.advice.layout import describe_cap, parameter_label
from ddp_buckets_plugin.job.step_table import is_idle, is_own, of
from ddp_buckets_plugin.model.limits import SMALL_SHARE
from ddp_buckets_plugin.model.units import MIB, counted, format_bytes, format_time, name_numbers
from ddp_buckets_plugin.whatif.analysis import Analysis

_WRAP_ONCE = (
    "Call `DistributedDataParallel(model)` once, before the training loop, and do not copy the wrapper inside it. "
    "Accelerate, Lightning and the Trainer make that call themselves, so under them remove yours."
)
_MESSAGE = "“Reducer buckets have been rebuilt in this iteration”"


@finding("oversized-parameter", "buckets", "info", needs=("ddp", "parameters"), since=1, page="buckets.md#findings")
def oversized_parameter(analysis: Analysis) -> Advice | None:
    """A parameter is larger than the cap, so there are fewer buckets than the total over the cap."""
    buckets = analysis.facts.buckets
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


@finding(
    "layout-mismatch", "buckets", "info", "warning", needs=("ddp", "prediction"), since=1, page="buckets.md#findings"
)
def layout_mismatch(analysis: Analysis) -> Advice | None:
    """The observed buckets are not the predicted ones."""
    buckets = analysis.facts.buckets
    if buckets.agreement != "mismatch" or not analysis.facts.uses_ddp:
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
            f"{describe_cap(buckets.cap)}.{difference} {causes} That does not harm training."
        ),
        fix=fixes.get(buckets.cap.source or "", "Start the job with `ddp-buckets run`, which records its settings."),
    )


@finding("buckets-rebuilt", "buckets", "info", needs=("ddp",), since=1, page="buckets.md#findings")
def buckets_rebuilt(analysis: Analysis) -> Advice | None:
    """The window holds the one rebuild that is normal for each wrapper."""
    facts = analysis.facts
    buckets, rebuilds = facts.buckets, facts.buckets.rebuilds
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


@finding(
    "repeated-rebuild",
    "buckets",
    "warning",
    "critical",
    needs=("ddp", "two_steps"),
    since=1,
    page="buckets.md#findings",
)
def repeated_rebuild(analysis: Analysis) -> Advice | None:
    """The model is wrapped in DDP, or its buckets are rebuilt, again and again."""
    facts = analysis.facts
    rebuilds = facts.buckets.rebuilds
    if not (rebuilds.nested or rebuilds.repeated):
        return None
    change = removing(facts, "Wrap the model once", lambda _: True, rebuilds.lost_us_per_step)
    if not rebuilds.repeated:
        return Advice(
            severity="critical",
            title=f"The model has {rebuilds.nesting} DDP wrappers, one around the other",
            detail="Each wrapper keeps buckets of its own and sends every gradient again.",
            fix=_WRAP_ONCE,
            cost_us_per_step=rebuilds.lost_us_per_step,
            change=change,
        )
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
        title=f"The model was wrapped in DDP {counted(wrappers, 'time')} in {counted(len(facts.steps), 'step')}",
        detail=f"A wrapper is meant to be made once, but this job keeps making or copying one. {effects}",
        fix=_WRAP_ONCE,
        cost_us_per_step=rebuilds.lost_us_per_step,
        change=change,
    )


@finding("unused-parameter-search", "buckets", "info", "warning", needs=("ddp",), since=3, page="buckets.md#findings")
def unused_parameter_search(analysis: Analysis) -> Advice | None:
    """`find_unused_parameters=True` walks the graph in every step."""
    facts = analysis.facts
    unused, search_us = facts.buckets.unused_parameters, facts.buckets.unused_search_us
    if unused is None:
        return None
    # The search runs on the host, so it costs nothing while a GPU has work queued.
    change = removing(
        facts, "Stop the search for unused parameters", is_idle if facts.communication.on_gpu else is_own, search_us
    )
    costly = change is not None and facts.share_of_step(change.gain_us) > SMALL_SHARE
    takes = f" ({format_time(search_us)} per step)" if search_us is not None else ""
    # The Trainer turns the search on unless it is told not to.
    arguments = {"find_unused_parameters": "False"} | ({"static_graph": "True"} if unused else {})
    return Advice(
        severity=warning_if(costly and not unused),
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
        code=argument_code(facts, **arguments),
        cost_us_per_step=search_us,
        change=change,
    )


@finding("redundant-sync", "buckets", "warning", needs=("ddp", "whole_update"), since=11, page="buckets.md#findings")
def redundant_sync(analysis: Analysis) -> Advice | None:
    """Gradients are all-reduced more than once for each optimizer step."""
    facts = analysis.facts
    buckets = facts.buckets
    if (buckets.syncs_per_step or 0) < 2 or not facts.uses_ddp:
        return None
    size = f" That is {format_bytes(buckets.redundant_bytes)} more than needed." if buckets.redundant_bytes else ""
    caveat = ""
    if has_static_graph := facts.evidence.reference.reduction.static_graph is not False:
        caveat = " With `static_graph=True` the process's first step must stay outside it, or torch fails an assertion."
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
        code=accumulating_code(facts, has_static_graph),
        cost_us_per_step=buckets.redundant_us,
        change=removing(facts, "Accumulate under `no_sync()`", of("transfer"), buckets.redundant_us),
    )
