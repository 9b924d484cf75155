import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.model.causes import Key
from ddp_buckets_plugin.questions.time.delays import Delays
from tests.support.nccl_traces import MIB, Job, Rank
from tests.support.planning import balance_of, simulate, suggested
from tests.support.step_tables import synchronised
from tests.support.synthetic_runs import analysis_with, evidence_of

BIG, SMALL = 24576 * MIB, 12288 * MIB


def pair(big_slowdown, small_slowdown, mib_per_sample=100, **fields):
    """A 24 GB and a 12 GB card with 48 samples each."""
    ranks = {0: Rank(48, slowdown=big_slowdown, gpu_bytes=BIG), 1: Rank(48, slowdown=small_slowdown, gpu_bytes=SMALL)}
    fields = {"profile_memory": True, "optimizer_us": 1, "link_bytes_per_s": 200e9, **fields}
    return Job(ranks=ranks, activation_bytes_per_sample=mib_per_sample * MIB, **fields)


def following(job, sizes):
    ranks = {rank: dataclasses.replace(job.ranks[rank], batch_size=size) for rank, size in enumerate(sizes)}
    return simulate(dataclasses.replace(job, ranks=ranks))


def test_a_card_twice_as_fast_gets_two_thirds_and_the_step_shortens_as_predicted():
    job = pair(1, 2)

    balance = balance_of(simulate(job))

    assert (suggested(balance), balance.limit, balance.global_batch_size) == ([64, 32], "speed", 96)
    assert [share.loss_weight for share in balance.ranks] == pytest.approx([4 / 3, 2 / 3])
    assert "Split the batch as 64 + 32 instead of 48 + 48" in balance.summary
    assert "batch_sizes=[64, 32]" in balance.code
    after = balance_of(following(job, [64, 32]))
    assert balance.step_change_ms == pytest.approx(after.step_ms - balance.step_ms, rel=0.01)
    assert after.keep
    assert "loss_weight" in after.code


def test_a_fast_small_card_gets_what_fits():
    job = pair(2, 1, mib_per_sample=200)

    balance = balance_of(simulate(job))

    # 12,288 MiB, less a context and 120 MiB of state, would hold 57 samples of 200 MiB if the allocator wasted none.
    slow, fast = suggested(balance)
    assert (slow + fast, balance.limit) == (96, "memory")
    assert 49 <= fast <= 57
    assert [share.limit for share in balance.ranks] == ["speed", "memory"]
    assert f"by speed rank 1 would take 64, but its card fits {fast}" in balance.summary


def test_a_fast_card_that_is_full_keeps_its_batch():
    balance = balance_of(simulate(pair(2, 1, mib_per_sample=245)))

    assert (suggested(balance), balance.limit, balance.step_change_ms) == ([48, 48], "memory", 0)


def test_a_bigger_card_that_is_no_faster_gets_no_bigger_share():
    balance = balance_of(simulate(pair(1, 1)))

    assert (suggested(balance), balance.keep, balance.code) == ([48, 48], True, None)
    assert "24 GiB card is no faster" in balance.summary


def test_without_memory_events_it_warns_that_the_fit_was_not_checked():
    balance = balance_of(simulate(pair(1, 2, profile_memory=False)))

    assert suggested(balance) == [64, 32]
    assert "profile_memory=True" in balance.unknown["max_batch_size"]
    assert any("Memory was not checked" in note for note in balance.notes)


def test_without_shapes_it_gives_proportions():
    balance = balance_of(simulate(pair(1, 2, record_shapes=False)))

    assert suggested(balance) == [None, None]
    assert "66.7% + 33.3%" in balance.summary


def test_uneven_batches_on_like_cards_are_evened_out():
    assert suggested(balance_of(simulate(Job(ranks={0: Rank(16), 1: Rank(48)})))) == [32, 32]


def test_data_parallel_gets_a_split_by_device_and_the_way_to_one_process_each():
    def slow_second_gpu(traces):
        kernels = traces[0].compute
        end_us = np.where(kernels.device == 1, 2 * kernels.end_us - kernels.start_us, kernels.end_us)
        return {0: replace(traces[0], compute=replace(kernels, end_us=end_us))}

    job = Job(data_parallel=True, ranks={0: Rank(96)})

    balance = balance_of(simulate(job, slow_second_gpu))

    assert [(share.rank, share.batch_size) for share in balance.ranks] == [(0, 48), (1, 48)]
    assert suggested(balance) == [64, 32]
    assert "torchrun --nproc-per-node 2" in balance.code
    assert balance_of(simulate(job)).keep


@pytest.mark.parametrize(
    ("job", "change", "reason"),
    [
        (Job(world_size=1), dict, "only one device"),
        (Job(world_size=3), lambda traces: {0: traces[0], 2: traces[2]}, "some have no trace"),
        (pair(1, 2), lambda traces: {**traces, 1: replace(traces[1], complete=False)}, "cut short"),
        (pair(1, 2), lambda traces: {**traces, 1: replace(traces[1], has_kernels=False)}, "no GPU kernels"),
        (Job(), lambda traces: {}, "No trace"),
    ],
)
def test_without_the_evidence_there_is_no_advice(job, change, reason):
    balance = balance_of(simulate(job, change))

    assert (set(suggested(balance)) - {None}, balance.step_change_ms) == (set(), None)
    assert reason in balance.summary


@pytest.mark.parametrize(
    ("fast_ms", "slow_ms", "expected"),
    [
        ([50, 52, 49, 51, 50], [100, 103, 400, 99, 101], [64, 32]),
        ([50, 50, 50], [100, 101, 100], [64, 32]),
        ([50], [100], [48, 48]),
        ([50, 50], [60, 140], [48, 48]),
        ([50, 100, 50, 100, 50], [100, 50, 100, 50, 100], [48, 48]),
        ([50] * 6, [51] * 6, [48, 48]),
    ],
    ids=["one hiccup", "three like steps", "one step", "two unlike steps", "taking turns", "a small difference"],
)
def test_host_times_must_differ_clearly_and_steadily(fast_ms, slow_ms, expected):
    passes = Key("compute", "forward"), Key("compute", "backward")
    table = synchronised(*(dict.fromkeys(passes, np.array(times) / 2) for times in (fast_ms, slow_ms)))
    evidence = evidence_of(Job(ranks=dict.fromkeys((0, 1), Rank(batch_size=48))))
    analysis = analysis_with(evidence, delays=Delays(table, on_gpu=False), communication={"on_gpu": False})
    analysis.facts = replace(analysis.facts, evidence=replace(evidence, timing=replace(evidence.timing, table=table)))

    assert analysis.split.shares.suggested == expected


@pytest.mark.parametrize("activation_bytes", [64 << 10, 1 << 20, 8 << 20])
def test_the_largest_batch_fits_and_leaves_little_room_even_when_the_peak_moves(activation_bytes):
    def run_at(batch_size):
        ranks = dict.fromkeys((0, 1), Rank(batch_size=batch_size, gpu_bytes=8 << 30))
        return simulate(Job(profile_memory=True, activation_bytes_per_sample=activation_bytes, ranks=ranks))

    largest = balance_of(run_at(16)).ranks[0].max_batch_size

    assert 0.85 < run_at(largest).report.ranks[0].memory.peak_allocated_bytes / ((8 << 30) - (640 << 20)) <= 1


def test_a_stall_on_the_fast_rank_does_not_hide_the_slow_one():
    job = Job(steps=8, ranks={0: Rank(stall_us=300_000), 1: Rank(slowdown=1.5)})

    assert suggested(balance_of(simulate(job))) == [39, 25]
