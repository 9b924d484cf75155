"""What the run's communication comes to, over all ranks."""

from collections.abc import Sequence

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.job.step_table import of
from ddp_buckets_plugin.model.causes import COMMUNICATION, Key
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.questions.communication.bandwidth import bandwidth_by_size
from ddp_buckets_plugin.questions.time.arrivals import last_arrivers, why_no_arrivals
from ddp_buckets_plugin.questions.time.delays import Delays
from ddp_buckets_plugin.schema.communication import Communication
from ddp_buckets_plugin.schema.figures import RankReport


def summarise_communication(evidence: Evidence, ranks: Sequence[RankReport], delays: Delays | None) -> Communication:
    run, matching, table = evidence.run, evidence.matching, evidence.timing.table
    bandwidth = bandwidth_by_size(evidence, matching, evidence.timing.steady)
    typical = [rank.typical_step for rank in ranks if rank.typical_step]
    if not any(step.overlap_pct is not None for step in typical):
        table = None
    unknown = {}
    if not bandwidth:
        reasons = (row.unknown.get("algbw_bytes_per_s") for rank in ranks for row in rank.communication)
        unknown["bandwidth"] = next(filter(None, reasons), Reason.NO_COMMUNICATION)
    if not matching.matched:
        unknown["last_arrivers"] = why_no_arrivals(run)
    if table is None and ranks:
        reasons = (ranks[0].unknown.get(name) for name in ("overlap_pct", "typical_step"))
        unknown["exposed_us"] = next(filter(None, reasons), Reason.NO_STEP_COMMUNICATES)
    knows_waiting = all(step.wait_us is not None for step in typical)
    has_last_bucket = table and any(key.is_at("last_bucket") for key in table.keys)
    return Communication(
        bandwidth=bandwidth,
        matched=matching.matched,
        unmatched=matching.unmatched,
        last_arrivers=last_arrivers(evidence, delays),
        exposed_us=table.mean_us(of(*COMMUNICATION)) if table else None,
        exposed_wait_us=table.mean_us(of("waiting")) if table and knows_waiting else None,
        last_bucket_exposed_us=table.mean_us(_is_last_transfer) if table and has_last_bucket else None,
        on_gpu=any(own.has_kernels for own in run.ranks.values()),
        trains=any(own.trains for own in run.ranks.values()),
        unknown=unknown,
    )


def _is_last_transfer(key: Key) -> bool:
    return key.cause == "transfer" and key.is_at("last_bucket")
