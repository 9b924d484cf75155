import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.report.thinning import notable_ranks, thin_balance, thin_report
from ddp_buckets_plugin.schema.balance import Balance, RankShare
from ddp_buckets_plugin.schema.findings import Finding
from ddp_buckets_plugin.schema.memory import Gpu, GpuProcess, RankMemory
from tests.support.logdirs import Job, only_report
from tests.support.run_reports import step_times


@pytest.fixture(scope="module")
def with_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    Job().write_all(folder)
    report = only_report(folder)

    def with_ranks(count, changes=None):
        ranks = [replace(report.ranks[0], rank=rank, **(changes or {}).get(rank, {})) for rank in range(count)]
        gpus = [
            Gpu(
                host=f"h{rank}",
                index=0,
                name=None,
                total_bytes=None,
                processes=(GpuProcess(pid=1, rank=rank, bytes=1),),
            )
            for rank in range(count)
        ]
        return replace(report, ranks=tuple(ranks), gpus=tuple(gpus), rank_numbers=tuple(range(count)))

    return with_ranks


def test_up_to_32_ranks_all_are_kept(with_ranks):
    assert thin_report(with_ranks(32)) == with_ranks(32)
    assert len(thin_report(with_ranks(33)).ranks) == 32


def test_the_outliers_and_the_asked_rank_are_kept_beside_an_even_sample(with_ranks):
    slow = step_times(None, 1e9)
    changes = {101: {"typical_step": slow}, 503: {"memory": RankMemory(total_bytes=1 << 40)}, 707: {"complete": False}}
    findings = [
        Finding(id="x", severity="info", ranks=ranks, title="", detail="", fix="", view="memory")
        for ranks in (tuple(range(1024)), (909,))
    ]

    report = replace(with_ranks(1024, changes), findings=tuple(findings))

    thinned = thin_report(replace(report, notable_ranks=notable_ranks(report, findings)), asked_rank=1001)

    kept = [rank.rank for rank in thinned.ranks]
    assert {101, 503, 707, 909, 1001} <= set(kept)
    assert (len(kept), kept) == (33, sorted(kept))
    assert {rank // 128 for rank in kept} == set(range(8))
    assert [gpu.host for gpu in thinned.gpus] == [f"h{rank}" for rank in kept]
    assert len(thinned.rank_numbers) == 1024


def test_ranks_that_a_finding_singles_out_come_before_the_extremes(with_ranks):
    findings = [
        Finding(id="x", severity="info", ranks=ranks, title="", detail="", fix="", view="memory")
        for ranks in (tuple(range(20)), (13, 99))
    ]
    report = replace(with_ranks(20, {7: {"memory": RankMemory(total_bytes=1 << 40)}}), findings=tuple(findings))

    assert notable_ranks(report, findings)[:2] == (13, 7)


def test_a_thin_balance_keeps_the_largest_changes_and_then_the_slowest():
    suggested = {500: 4, 700: 10}
    shares = tuple(
        RankShare(rank=rank, batch_size=8, suggested_batch_size=suggested.get(rank, 8), loss_weight=1, compute_ms=rank)
        for rank in range(1000)
    )
    balance = Balance(ranks=shares, code="all of them")

    thinned = thin_balance(balance, wanted=True)

    assert [share.rank for share in thinned.ranks] == [500, 700, *range(999, 969, -1)]
    assert thinned.code == "all of them"
    assert thin_balance(balance, wanted=None) == balance
