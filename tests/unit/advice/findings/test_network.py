"""The advice on NCCL's transport and on where ranks are placed. ``benchmarks.gpu_advice`` applies it."""

import re

import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.advice.findings.registry import RULES
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.schema.communication import RoleStats
from tests.support.crashes import all_nccl, finding_of, nccl, report_on, write_files
from tests.support.logdirs import only_report
from tests.support.nccl_traces import Group, Job, Rank, write_run
from tests.support.run_reports import operation
from tests.support.step_tables import with_transfer
from tests.support.synthetic_runs import analysis_with, evidence_of

SOCKETS = {"network": "Socket", "via": "[send] via NET/Socket/0", "first_pid": 1000}
ONE_HOST, TWO_HOSTS = all_nccl(**SOCKETS), all_nccl(per_host=2, **SOCKETS)
NO_DEVICE, ADAPTERS = "NET/IB : No device found.", "NCCL_IB_HCA set to mlx4"
INTERFACE = "NCCL_SOCKET_IFNAME set by environment to eth1"
P2P, SHM, IB = (f"NCCL_{name}_DISABLE set by environment to 1." for name in ("P2P", "SHM", "IB"))


def said(*lines):
    return "".join(f"node0:1000:900 [0] NCCL INFO {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("log", "named"),
    [
        (ONE_HOST + said(P2P, SHM, NO_DEVICE), "NCCL_P2P_DISABLE NCCL_SHM_DISABLE --shm-size"),
        (ONE_HOST + said(NO_DEVICE), "--ipc=host"),
        (TWO_HOSTS + said(P2P, SHM, IB), "NCCL_P2P_DISABLE NCCL_SHM_DISABLE --shm-size NCCL_IB_DISABLE"),
        (TWO_HOSTS + said(SHM, IB, "Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM"), "NCCL_IB_DISABLE"),
        (nccl(0, per_host=1, **SOCKETS) + said(SHM, IB), "NCCL_SHM_DISABLE --shm-size NCCL_IB_DISABLE"),
        (TWO_HOSTS + said(ADAPTERS, NO_DEVICE), "NCCL_IB_HCA ibv_devinfo"),
        (TWO_HOSTS + said(NO_DEVICE), "ibv_devinfo NCCL_SOCKET_IFNAME"),
        (TWO_HOSTS + said(NO_DEVICE, INTERFACE), "ibv_devinfo"),
        (TWO_HOSTS, "NCCL_NET libibverbs ibv_devinfo NCCL_SOCKET_IFNAME"),
    ],
    ids=[
        "disabled within a host",
        "a container for each rank",
        "all disabled",
        "shared memory is not needed",
        "the log of one host of four",
        "other adapters",
        "no adapter",
        "the interface is chosen",
        "no reason",
    ],
)
def test_the_fix_names_all_that_can_keep_the_job_on_sockets_and_no_more(tmp_path, log, named):
    found = finding_of(report_on(tmp_path, log), "slow-transport")

    assert re.findall("`([^`]+)`", found.fix) == named.split()


@pytest.mark.parametrize(
    ("bytes_per_s", "line", "severity", "is_first"),
    [(1e9, IB, "warning", True), (1e9, NO_DEVICE, "warning", False), (100e9, NO_DEVICE, "info", False)],
    ids=["the job's own setting", "there may be nothing faster", "compute hides them"],
)
def test_sockets_weigh_as_much_as_they_cost(tmp_path, bytes_per_s, line, severity, is_first):
    write_run(tmp_path, Job(world_size=4, link_bytes_per_s=bytes_per_s))

    report = report_on(tmp_path, TWO_HOSTS + said(line))

    assert finding_of(report, "slow-transport").severity == severity
    assert ([change.id for change in report.changes[:1]] == ["slow-transport"]) == is_first


@pytest.mark.parametrize(
    ("log", "opening"),
    [
        ("", "Run with `NCCL_DEBUG=INFO`"),
        (TWO_HOSTS, "First see the finding `slow-transport`"),
        (all_nccl(per_host=2, via="[send] via NET/IB/0", first_pid=1000), "To measure the idle link"),
    ],
    ids=["no log", "sockets", "InfiniBand"],
)
def test_a_slow_link_asks_for_nccls_log_only_if_it_is_not_there(tmp_path, log, opening):
    write_run(write_files(tmp_path, {"train.log": log}), Job(world_size=4, link_bytes_per_s=1e9))

    report = only_report(tmp_path, assumptions=Assumptions(link_gbit=100))

    assert finding_of(report, "low-bandwidth").fix.startswith(opening)


@pytest.mark.parametrize(("pairs", "crosses"), [(((0, 1), (2, 3)), False), (((0, 2), (1, 3)), True)])
def test_tensor_groups_are_sent_into_one_host_only_if_they_span_two(pairs, crosses):
    ranks = {rank: Rank(host=f"node{rank // 2}") for rank in range(4)}
    evidence = evidence_of(Job(world_size=4, gpus_per_host=2, groups=tuple(map(Group, pairs)), ranks=ranks))
    # The made-up job splits no layer, so the calls of its pairs are declared to. Its buckets cross the network anyway.
    kinds = evidence.matching.calls.kinds
    kinds[:] = [replace(kind, role="tensor_parallel") if kind.group_size == 2 else kind for kind in kinds]
    evidence = with_transfer(evidence, "tensor_parallel", 30_000)
    row = operation(
        "nccl:all_reduce",
        roles=(
            RoleStats(
                role="tensor_parallel", label="", calls=3, total_bytes=None, total_latency_us=None, blocking_calls=None
            ),
        ),
    )
    first, *others = analysis_with(evidence).facts.ranks

    found = RULES["exposed-communication"].apply(
        analysis_with(evidence, ranks=(replace(first, communication=(row,)), *others))
    )

    assert (found.fix.startswith("Each split layer"), "within one host" in found.fix) == (True, crosses)
