"""`SyncBatchNorm` runs only on GPUs, so its facts are made up here. The other traffic is tested on real jobs."""

import pytest

from ddp_buckets_plugin.advice.findings.traffic import sync_batch_norm
from ddp_buckets_plugin.questions.communication.traffic import SideTraffic
from tests.support.nccl_traces import Job
from tests.support.synthetic_runs import analysis_with, evidence_of, report_on


@pytest.mark.parametrize(("share", "severity"), [(0.03, "info"), (0.09, "warning")])
def test_sync_batch_norm_is_judged_by_its_exposed_time(share, severity):
    evidence = evidence_of(Job())
    time_us = share * report_on(evidence).summary.step_us
    traffic = SideTraffic(roles=("sync_batch_norm",), calls=106, size_bytes=1000, exposed_us=time_us)
    analysis = analysis_with(evidence)
    analysis.facts.side_traffic["sync_batch_norm"] = traffic

    found = sync_batch_norm.apply(analysis)

    assert (found.severity, found.cost_us_per_step) == (severity, time_us)
    assert "106 collectives" in found.title
