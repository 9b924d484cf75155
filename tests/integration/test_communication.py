"""Recorded runs of four gloo ranks, in which one sleeps at a known place."""

import gzip
import json

import pytest

from ddp_buckets_plugin import load
from ddp_buckets_plugin.job.matching import match_collectives
from tests.support.timed_runs import DELAY_S, SLOW_RANKS, TIMED_RUNS
from tests.support.traces import run_of


@pytest.fixture
def root():
    return TIMED_RUNS / "delays"


def with_shifted_clock(folder, target, rank, seconds):
    for path in folder.iterdir():
        document = json.loads(gzip.decompress(path.read_bytes()))
        for event in document["traceEvents"] if document["distributedInfo"]["rank"] == rank else ():
            if "ts" in event:
                event["ts"] += seconds * 1e6
        (target / path.stem).write_text(json.dumps(document))
    return target


def stragglers(folder):
    (run,) = load(str(folder)).runs
    return [finding for finding in run.findings if finding.id == "straggler"]


def test_a_delay_is_pinned_on_its_rank_and_phase_on_any_clock(root, tmp_path, subtests):
    for phase, rank in SLOW_RANKS.items():
        (tmp_path / phase).mkdir()
        for folder in (root / phase, with_shifted_clock(root / phase, tmp_path / phase, rank=2, seconds=3.5)):
            with subtests.test(folder=str(folder)):
                (found,) = stragglers(folder)

                assert (found.severity, found.ranks) == ("warning", (rank,))
                assert f"in the {phase} phase" in found.title
                assert found.cost_us_per_step == pytest.approx(DELAY_S * 1e6, rel=0.15)


def test_a_run_without_a_delay_has_no_straggler(root):
    assert stragglers(root / "healthy") == []


def test_unnamed_subgroups_are_told_apart(root):
    matching = match_collectives(run_of(root / "pairs"))

    assert matching.group_size.tolist() == [4, 2] * 4 * 4
    assert (matching.matched, matching.problems) == (3 * 4, ())


def test_a_receivers_wait_is_not_counted_as_transfer(root):
    (run,) = load(str(root / "send")).runs

    ((send,), (receive,)) = run.ranks[0].communication, run.ranks[3].communication
    assert (send.name, receive.name, send.total_bytes) == ("gloo:send", "gloo:recv", 4 << 20)
    assert send.transfer_us == pytest.approx(receive.transfer_us)
    assert receive.transfer_us < receive.total_latency_us / 4
