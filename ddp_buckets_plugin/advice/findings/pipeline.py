"""The finding about a pipeline whose stages wait for each other."""

from ddp_buckets_plugin.advice.findings.rule import Advice, finding, priced
from ddp_buckets_plugin.model.limits import LARGE_SHARE
from ddp_buckets_plugin.model.statistics import Estimate
from ddp_buckets_plugin.model.units import format_time, name_ranks
from ddp_buckets_plugin.questions.time.bubble import measure_bubble
from ddp_buckets_plugin.whatif.analysis import Analysis


@finding(
    "pipeline-bubble",
    "time",
    "warning",
    needs=("all_ranks", "timed_steps"),
    since=4,
    page="strategies.md#tensor-and-pipeline-parallelism",
)
def pipeline_bubble(analysis: Analysis) -> Advice | None:
    """More micro-batches would shorten a pipeline's step by 10% or more."""
    facts, bubble = analysis.facts, measure_bubble(analysis.evidence)
    if bubble is None or facts.share_of_step(bubble.gain_us) < LARGE_SHARE:
        return None
    step_us, slow_us, fast_us = facts.pace.mean_step_us or bubble.idle_us, max(bubble.busy_us), min(bubble.busy_us)
    gain = f"up to {format_time(bubble.gain_us)}"
    action = f"Cut the batch into {bubble.advised:,} micro-batches instead of {bubble.micro_batches:,}"
    fix = f"{action}, which would gain {gain} a step. Smaller ones use the GPU less well, so time the change."
    if not bubble.keeps_batch:
        fix = (
            f"Run {bubble.advised:,} micro-batches of today's size in a step instead of {bubble.micro_batches:,}. That "
            f"makes the batch larger, and would gain {gain} for every {bubble.micro_batches:,} of them."
        )
    if facts.share_of_step(slow_us - fast_us) >= LARGE_SHARE:
        fix += f" Moving layers out of stage {bubble.slowest_stage} would gain more."
    return Advice(
        severity="warning",
        ranks=bubble.slowest_ranks,
        title=f"The pipeline's stages stand idle for {bubble.idle_us / step_us:.0%} of the step",
        detail=(
            f"Stage {bubble.slowest_stage} ({name_ranks(bubble.slowest_ranks)}) is the slowest: its passes take "
            f"{format_time(slow_us)}, and the quickest stage's {format_time(fast_us)}. Even it waits "
            f"{format_time(bubble.fill_us)} in each step, while the pipeline fills and drains."
        ),
        fix=fix,
        cost_us_per_step=bubble.idle_us,
        change=priced(action, Estimate(-bubble.gain_us, None), bubble.idle_us, sure=False)
        if bubble.keeps_batch
        else None,
    )
