"""Findings about how the job drives DDP's reducer."""

from ddp_buckets_plugin.model.naming import name_numbers
from ddp_buckets_plugin.model.units import counted, format_bytes, format_time
from ddp_buckets_plugin.schema.report import Finding, RunReport

#: The share of a step from which the search for unused parameters is worth a warning.
_COSTLY_SEARCH = 0.02
_MESSAGE = "“Reducer buckets have been rebuilt in this iteration”"


def reducer_findings(report: RunReport) -> list[Finding]:
    rules = (_buckets_rebuilt, _repeated_rebuild, _unused_parameter_search, _redundant_sync)
    return [finding for rule in rules if (finding := rule(report))]


def _buckets_rebuilt(report: RunReport) -> Finding | None:
    buckets, rebuilds = report.buckets, report.buckets.rebuilds
    if not rebuilds.count or rebuilds.repeated:
        return None
    often = "once" if rebuilds.count == 1 else f"once for each of {rebuilds.count} wrappers"
    when = f" in {name_numbers('step', rebuilds.steps)}" if rebuilds.steps else ""
    change = ""
    if buckets.first_iteration and buckets.observed and len(buckets.first_iteration) != len(buckets.observed):
        change = f", going from {counted(len(buckets.first_iteration), 'bucket')} to {len(buckets.observed):,}"
    return Finding(
        id="buckets-rebuilt",
        severity="info",
        title=f"The buckets were rebuilt {often}, which is normal",
        detail=(
            "In the first iteration DDP notes the order in which gradients become ready. It regrouped them in that "
            f"order{when}{change}, and logged {_MESSAGE}. That happens once for each model wrapped in DDP, on one GPU "
            "too, and costs nothing afterwards."
        ),
        fix=(
            'To silence the message: `logging.getLogger("torch.nn.parallel.distributed").setLevel(logging.WARNING)`. '
            "Up to torch 1.11 it comes from the root logger."
        ),
        view="buckets",
    )


def _repeated_rebuild(report: RunReport) -> Finding | None:
    rebuilds = report.buckets.rebuilds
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
    return Finding(
        id="repeated-rebuild",
        severity="critical" if rebuilds.nested else "warning",
        title=f"The model was wrapped in DDP {counted(wrappers, 'time')} in {counted(len(report.steps), 'step')}",
        detail=f"A wrapper is meant to be made once, but this job keeps making or copying one. {effects}",
        fix="Call `DistributedDataParallel(model)` once, before the training loop, and do not copy or reset it inside.",
        view="buckets",
        cost_us_per_step=rebuilds.lost_us_per_step,
    )


def _unused_parameter_search(report: RunReport) -> Finding | None:
    unused, search_us = report.buckets.unused_parameters, report.buckets.unused_search_us
    if unused is None:
        return None
    costly = search_us is not None and search_us > _COSTLY_SEARCH * (report.summary.step_us or float("inf"))
    takes = f" ({format_time(search_us)} per step)" if search_us is not None else ""
    return Finding(
        id="unused-parameter-search",
        severity="warning" if costly and not unused else "info",
        title=f"DDP searches for unused parameters in every step and finds {f'{unused:,}' if unused else 'none'}",
        detail=(
            f"With `find_unused_parameters=True` DDP walks the whole autograd graph after each forward pass{takes}, "
            "sends one more all-reduce, and never reorders its buckets to follow the backward pass."
        ),
        fix=(
            "If the same parameters are unused in every step, freeze them or pass `static_graph=True` instead."
            if unused
            else "Remove `find_unused_parameters=True`, unless steps outside this window skip parts of the model."
        ),
        view="buckets",
        cost_us_per_step=search_us,
    )


def _redundant_sync(report: RunReport) -> Finding | None:
    buckets = report.buckets
    if (buckets.syncs_per_step or 0) < 2:
        return None
    size = f" That is {format_bytes(buckets.redundant_bytes)} more than needed." if buckets.redundant_bytes else ""
    wait = f" Waiting for it takes {format_time(buckets.redundant_us)} per step." if buckets.redundant_us else ""
    return Finding(
        id="redundant-sync",
        severity="warning",
        title=f"Gradients are all-reduced {buckets.syncs_per_step} times for each optimizer step",
        detail=f"Every backward pass sends the same buckets, though only the last before the update must.{size}{wait}",
        fix="Run all but the last forward and backward pass of each update inside `with ddp_model.no_sync():`.",
        view="buckets",
        cost_us_per_step=buckets.redundant_us,
    )
