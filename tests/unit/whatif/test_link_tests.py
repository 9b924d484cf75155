"""Saved link tests reach the planner and the yardsticks, group by group."""

import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.model.side_files import LinkSample, LinkTest
from tests.support.nccl_traces import Group, Job, Rank
from tests.support.planning import analyse, plan_of, simulate
from tests.support.synthetic_runs import evidence_of, report_on

NVLINK, NETWORK = 200e9, 2e9


def measured(bytes_per_s, world_size, spans_hosts):
    job = Job(world_size=world_size, link_bytes_per_s=bytes_per_s)
    return LinkTest(
        file="network.log" if spans_hosts else "nvlink.log",
        tool="nccl-tests",
        operation="all_reduce",
        world_size=world_size,
        samples=tuple(LinkSample(1 << power, job.transfer_us(1 << power)) for power in range(10, 31)),
        spans_hosts=spans_hosts,
    )


def test_a_trace_of_one_gpu_and_a_link_test_predict_the_step_on_four():
    alone = analyse(evidence_of(Job(world_size=1), link_tests=(measured(NETWORK, 4, False),)).run)
    real = simulate(Job(world_size=4, link_bytes_per_s=NETWORK)).report.summary

    plan = plan_of(alone, ranks=4)

    assert 1e3 * (plan.step_ms + plan.step_change_ms) == pytest.approx(real.mean_step_us, rel=0.05)


@pytest.mark.parametrize(("inner_bytes_per_s", "is_low"), [(NVLINK, False), (5 * NETWORK, True)])
def test_each_group_is_judged_by_the_link_that_it_uses(inner_bytes_per_s, is_low):
    job = Job(
        world_size=4,
        link_bytes_per_s=NETWORK,
        ranks={rank: Rank(host=f"node{rank // 2}") for rank in range(4)},
        groups=tuple(Group(ranks, 64 << 20, inner_bytes_per_s) for ranks in ((0, 1), (2, 3))),
    )

    report = report_on(evidence_of(job, link_tests=(measured(NVLINK, 2, False), measured(NETWORK, 4, True))))

    labels = {series.group_size: series.yardstick.label for series in report.communication.bandwidth}
    assert labels == {2: "nccl-tests (nvlink.log)", 4: "nccl-tests (network.log)"}
    assert any(one.id == "low-bandwidth" for one in report.findings) == is_low


def test_a_link_test_on_one_gpu_says_nothing_of_any_link():
    job, test = Job(world_size=4), replace(measured(NVLINK, 2, False), world_size=1)

    tested, plain = (report_on(evidence_of(job, link_tests=tests)) for tests in ((test,), ()))

    assert (tested.communication, tested.findings) == (plain.communication, plain.findings)
