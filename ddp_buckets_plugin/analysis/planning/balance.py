"""The split of the same global batch that evens out time and fits each card."""

from collections.abc import Sequence

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.gaps import missing_ranks
from ddp_buckets_plugin.analysis.planning.balance_wording import lines_to_apply, share_notes, summarise_shares
from ddp_buckets_plugin.analysis.planning.shares import Shares, work_out_shares
from ddp_buckets_plugin.analysis.planning.split import loss_weights
from ddp_buckets_plugin.analysis.planning.workload import Worker, device_workers, rank_workers
from ddp_buckets_plugin.analysis.statistics import median_of
from ddp_buckets_plugin.schema.balance import Balance, RankShare
from ddp_buckets_plugin.schema.report import RunReport

_NO_BATCH_SIZE = "The batch sizes are not known, and are taken to be equal."
_NO_MEMORY = "The largest batch that fits needs a GPU trace with `record_shapes=True` and `profile_memory=True`."


def make_balance(evidence: Evidence, report: RunReport) -> Balance:
    if not evidence.run.traces:
        return _without_advice([], "No trace of this run could be read.")
    trace = evidence.run.traces[evidence.reference_rank]
    data_parallel = report.kind == "data_parallel"
    workers = device_workers(trace, report) if data_parallel else rank_workers(evidence, report)
    if reason := _why_no_advice(evidence, report, workers):
        return _without_advice(workers, reason)
    steps = sorted(set.intersection(*(set(worker.compute_us) for worker in workers)))
    step_us = median_of(step.duration_us for step in report.steps if step.number in steps)
    if not step_us:
        return _without_advice(workers, "No steady step was timed everywhere. Profile a few steps after the third.")
    shares = work_out_shares(workers, steps, step_us, trace.has_kernels)
    remedy = "Add `record(ddp_model)`." if trace.has_shapes else "Profile with `record_shapes=True`."
    unknown = {} if shares.sizes_known else {"suggested_batch_size": f"{_NO_BATCH_SIZE} {remedy}"}
    if any(worker.max_batch_size is None for worker in workers):
        unknown["max_batch_size"] = _NO_MEMORY
    return Balance(
        ranks=_rank_shares(workers, shares),
        global_batch_size=sum(shares.current) if shares.sizes_known else None,
        keep=shares.suggested == shares.current,
        step_count=len(steps),
        step_ms=step_us / 1e3,
        step_change_ms=-shares.gain_us / 1e3 or 0.0,
        limit="memory" if shares.memory_binds else "speed",
        summary=summarise_shares(workers, shares, step_us, "GPU" if data_parallel else "rank"),
        code=lines_to_apply(shares, data_parallel),
        notes=share_notes(workers, shares, data_parallel),
        unknown=unknown,
    )


def _why_no_advice(evidence: Evidence, report: RunReport, workers: Sequence[Worker]) -> str | None:
    traces = evidence.run.traces.values()
    if not all(trace.complete for trace in traces):
        return "A trace was cut short, so its times are incomplete. Profile the job again."
    if report.kind not in ("ddp", "data_parallel"):
        return "The run uses neither `DistributedDataParallel` nor `nn.DataParallel`, so it has no batch to split."
    if gap := missing_ranks(report):
        return f"A split needs the speed of every rank. {gap}"
    if any(not trace.has_kernels and (trace.header.backend == "nccl" or report.kind != "ddp") for trace in traces):
        return "The trace has no GPU kernels to time. Add `ProfilerActivity.CUDA` to the profiler's activities."
    if len(workers) < 2:
        return "The run has only one device, so there is nothing to split."
    if any(each.operation == "all_to_all" for each in evidence.run.traces[evidence.reference_rank].collectives):
        return "The ranks exchange activations with all-to-all, so a rank's work does not follow its own batch size."
    return None


def _without_advice(workers: Sequence[Worker], reason: str) -> Balance:
    ranks = tuple(
        RankShare(rank=w.number, batch_size=w.batch_size, suggested_batch_size=None, loss_weight=None, device=w.device)
        for w in workers
    )
    return Balance(ranks=ranks, summary=reason, unknown={"suggested_batch_size": reason})


def _rank_shares(workers: Sequence[Worker], shares: Shares) -> tuple[RankShare, ...]:
    weights, predicted_us = loss_weights(shares.suggested), shares.predicted_us
    return tuple(
        RankShare(
            rank=worker.number,
            batch_size=worker.batch_size,
            suggested_batch_size=shares.suggested[index] if shares.sizes_known else None,
            loss_weight=weights[index] if shares.sizes_known else None,
            device=worker.device,
            compute_ms=shares.compute_us[index] / 1e3,
            predicted_compute_ms=predicted_us[index] / 1e3,
            max_batch_size=worker.max_batch_size,
            limit="memory" if _held_back(worker, shares.by_speed[index]) else "speed",
        )
        for index, worker in enumerate(workers)
    )


def _held_back(worker: Worker, by_speed: int) -> bool:
    return worker.max_batch_size is not None and by_speed > worker.max_batch_size
