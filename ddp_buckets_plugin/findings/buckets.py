"""Findings about the bucket layout."""

import math

from ddp_buckets_plugin.analysis.buckets.describe import parameter_label
from ddp_buckets_plugin.model.units import MIB, counted, format_bytes
from ddp_buckets_plugin.schema.buckets import Buckets
from ddp_buckets_plugin.schema.report import Finding, RunReport


def bucket_findings(report: RunReport) -> list[Finding]:
    return [finding for rule in (_oversized_parameter, _layout_mismatch) if (finding := rule(report.buckets))]


def _oversized_parameter(buckets: Buckets) -> Finding | None:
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
    return Finding(
        id="oversized-parameter",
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
        view="buckets",
    )


def _layout_mismatch(buckets: Buckets) -> Finding | None:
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
    return Finding(
        id="layout-mismatch",
        # With no cap known, the job may be using DDP exactly as meant.
        severity="info" if buckets.cap.source == "default" else "warning",
        title="The buckets are not the predicted ones",
        detail=(
            f"The job sent {counted(len(observed), 'bucket')}; DDP's rule gives {len(predicted):,} with "
            f"{buckets.cap.description}.{difference} {causes}"
        ),
        fix=fixes.get(
            buckets.cap.source or "", "Add `record(ddp_model)` to the training script to record its settings."
        ),
        view="buckets",
    )
