"""`SyncBatchNorm` runs only on GPUs, so its report is built here. The other traffic is tested on real jobs."""

import pytest

from ddp_buckets_plugin.advice.findings.rule import Figures
from ddp_buckets_plugin.advice.findings.traffic import sync_batch_norm
from ddp_buckets_plugin.schema.communication import RoleStats
from tests.support.run_reports import operation, run_report


def found_with(transfer_us_per_step):
    """Three steps of 100 ms, with 53 layers that each gather in the forward pass and reduce in the backward pass."""
    times = dict.fromkeys(["total_latency_us", "transfer_us"], 1.5 * transfer_us_per_step)
    role = RoleStats(role="sync_batch_norm", label="", calls=3 * 53, total_bytes=1000, **times)
    rows = tuple(operation(name, roles=(role,)) for name in ("nccl:all_gather", "nccl:all_reduce"))
    return sync_batch_norm.apply(Figures(run_report(rank={"communication": rows})))


@pytest.mark.parametrize(("time_us", "severity"), [(3000, "info"), (9000, "warning")])
def test_sync_batch_norm_is_priced_over_both_passes(time_us, severity):
    found = found_with(time_us)

    assert (found.severity, found.cost_us_per_step) == (severity, time_us)
    assert "106 collectives" in found.title


def test_a_cheap_sync_batch_norm_is_not_mentioned():
    assert found_with(1000) is None
