"""One file that holds several ranks gives the report of those ranks' own files."""

import json

import pytest

from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from tests.support.kineto import kineto_text
from tests.support.nccl_traces import Job, Rank, build_traces

DOCUMENTS = build_traces(Job(world_size=3, ranks={1: Rank(delay_us=20_000)}))


def merged(ranks):
    """The ranks' correlation ids collide, and their events are mixed."""
    events = [
        event | {"args": event.get("args", {}) | {"rank": rank}}
        for rank in ranks
        for event in DOCUMENTS[rank]["traceEvents"]
    ]
    return {"traceEvents": sorted(events, key=lambda event: event["ts"])}


def figures(run):
    report = run.report
    ranks = [
        (rank.rank, rank.communication, len(run.analysis.facts.evidence.run.detail(rank.rank).trace.collectives))
        for rank in report.ranks
    ]
    return report.world_size, report.buckets.observed, ranks, [(one.id, one.ranks) for one in report.findings]


@pytest.mark.parametrize("ranks", [(0, 1, 2), (0, 1)])
@pytest.mark.parametrize("use_cache", [False, True])
def test_a_merged_file_reads_as_its_ranks_own_files_do(tmp_path, ranks, use_cache):
    for folder in ("apart", "merged"):
        (tmp_path / folder).mkdir()
    for rank in ranks:
        (tmp_path / "apart" / f"rank{rank}.pt.trace.json").write_text(json.dumps(DOCUMENTS[rank]))
    (tmp_path / "merged" / "all.pt.trace.json").write_bytes(kineto_text(merged(ranks)))

    options = LoadOptions(use_cache=use_cache, jobs=1)
    apart, first, again = (figures(load_run(str(tmp_path / name), options)) for name in ("apart", "merged", "merged"))

    assert apart == first == again
    assert (apart[0], len(apart[2])) == (3, len(ranks))
