"""The public runs that shard their state."""

import json

from tests.support.shared import DATA, needs_shared
from tests.unit.report.test_public_runs import report_of

pytestmark = needs_shared


def truth_of(case):
    return json.loads((DATA / "cases" / case / "truth.json").read_text())


def test_fsdp2s_units_and_shards():
    report, truth = report_of("cases/fsdp2"), truth_of("fsdp2")

    assert report.strategy == "fsdp2"
    assert {unit.name: unit.bytes for unit in report.buckets.observed} == truth["unit_bytes"]
    assert {rank.memory.parameter_bytes for rank in report.ranks} == {truth["shard_bytes"]}
    assert [rank.memory.optimizer_bytes for rank in report.ranks] == truth["optimizer_bytes_by_rank"]
    # On the CPU, FSDP2 waits for each of its calls.
    assert max(rank.overlap_pct for rank in report.ranks) < 1


def test_zeros_state_by_rank():
    report, truth = report_of("cases/zero"), truth_of("zero")

    assert report.strategy == "zero_redundancy"
    assert [rank.memory.optimizer_bytes for rank in report.ranks] == truth["optimizer_bytes_by_rank"]
    assert [2 * size for size in report.sharding.predicted_owned_bytes] == truth["optimizer_bytes_by_rank"]
    assert [finding.id for finding in report.findings] == ["duplicate-gradients"]


def test_a_hand_written_sharded_optimizer_that_skips_every_other_step():
    report = report_of("sharded/nanogpt-h100-ws8")
    # Five embeddings and a vector one by one, and the rest stacked by shape and padded to eight ranks.
    stacks = [8 * 12 * 2, 16 * 6 * 12 * 2, *[16 * 3072 * 768 * 4] * 2]

    assert (report.strategy, report.sync.status, report.sharding.splits) == ("manual", "synced", ("optimizer state",))
    assert sorted(unit.bytes for unit in report.buckets.observed) == sorted([*[50304 * 768 * 2] * 5, 64 * 4, *stacks])
    assert sum(len(unit.parameters) for unit in report.buckets.observed) == 49
