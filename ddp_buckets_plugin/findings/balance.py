"""The finding that ranks are steadily given unequal amounts of work."""

from ddp_buckets_plugin.model.units import format_time
from ddp_buckets_plugin.schema.balance import Balance
from ddp_buckets_plugin.schema.report import Finding, RunReport

_LEAST_GAIN_OF_STEP = 0.1
#: Host times scatter so much that two steps can agree by chance.
_LEAST_STEPS_ON_CPU = 3


def balance_findings(report: RunReport, balance: Balance) -> list[Finding]:
    gain_ms = -(balance.step_change_ms or 0)
    on_cpu = all(rank.gpu is None for rank in report.ranks)
    if not balance.step_ms or gain_ms < _LEAST_GAIN_OF_STEP * balance.step_ms:
        return []
    if on_cpu and balance.step_count < _LEAST_STEPS_ON_CPU:
        return []
    by_time = sorted(balance.ranks, key=lambda share: share.compute_ms or 0)
    fastest, slowest = by_time[0], by_time[-1]
    slow_ms, fast_ms = slowest.compute_ms or 0, fastest.compute_ms or 0
    overloaded = tuple(share.rank for share in balance.ranks if (share.compute_ms or 0) > slow_ms - gain_ms / 2)
    noun = "GPU" if report.kind == "data_parallel" else "rank"
    fix = (
        "Give each rank its share with `UnevenSampler`, and multiply its loss by `sampler.loss_weight(step)`."
        if balance.global_batch_size
        else "Profile with `record_shapes=True` to get the batch sizes, and apply them with `UnevenSampler`."
    )
    if report.kind == "data_parallel":
        fix = f"`nn.DataParallel` always splits evenly, so run one process per GPU with DDP. {fix}"
    return [
        Finding(
            id="uneven-load",
            severity="warning",
            ranks=() if report.kind == "data_parallel" else overloaded,
            title=(
                f"The load is uneven: {noun} {slowest.rank} computes {slow_ms / fast_ms:.1f}× as long as {noun} "
                f"{fastest.rank}, which costs {format_time(gain_ms * 1e3)} per step"
            ),
            detail=balance.summary,
            fix=f"{fix} The Plan view and `ddp-buckets balance` have the lines to paste.",
            view="plan",
            cost_us_per_step=gain_ms * 1e3,
        )
    ]
