import pytest

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.job.evidence import gather_evidence
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.questions.time.timeline import ranks_timeline, step_timeline
from tests.support.calls import Script
from tests.support.nccl_traces import Job, Rank
from tests.support.synthetic_runs import evidence_of
from tests.support.traces import cut_short

JOB = Job(world_size=3, ranks={2: Rank(delay_us=1000, clock_shift_us=6e6)})
#: Each of the 8 parameters takes an eighth of 32 samples at 500 µs.
GRADIENT_US = 2000


@pytest.fixture(scope="module")
def evidence():
    return evidence_of(JOB)


def test_a_bucket_fills_waits_and_transfers(evidence):
    timeline = step_timeline(evidence, 0, 6)

    first, second, last = timeline.transfers
    assert [(t.bucket, t.role, t.bytes) for t in timeline.transfers] == [
        (number, "bucket", size) for number, size in enumerate(JOB.bucket_bytes)
    ]
    assert second.ready_us - second.first_gradient_us == pytest.approx((len(JOB.buckets[1]) - 1) * GRADIENT_US)
    assert first.transfer_start_us - first.start_us == pytest.approx(1000, abs=1)
    assert last.end_us - last.transfer_start_us == pytest.approx(JOB.transfer_us(last.bytes), abs=0.01)
    assert (first.exposed, first.exposed_us) == ((), 0)
    assert last.exposed_us == pytest.approx(last.end_us - last.start_us)


def test_phases_fill_the_step_on_the_gpus_clock(evidence):
    timeline = step_timeline(evidence, 0, None)

    lengths_us = {phase.kind: phase.end_us - phase.start_us for phase in timeline.phases}
    # What comes before the DataLoader's label is left over from the previous update.
    assert [phase.kind for phase in timeline.phases] == ["optimizer", "input", "forward", "backward", "optimizer"]
    assert (lengths_us["forward"], lengths_us["backward"]) == pytest.approx((8000, 16_000), rel=0.01)
    assert sum(phase.end_us - phase.start_us for phase in timeline.phases) == pytest.approx(timeline.duration_us)


def test_without_shapes_a_bucket_fills_with_the_gradients_since_the_one_before(evidence):
    bare = step_timeline(evidence_of(Job(world_size=3, record_shapes=False)), 0, 6).transfers[1]

    assert bare.ready_us - bare.first_gradient_us == pytest.approx((len(JOB.buckets[1]) - 1) * GRADIENT_US)


def test_with_a_rank_missing_the_start_of_the_transfer_is_unknown():
    timeline = step_timeline(evidence_of(JOB, only=[0]), 0, None)

    assert {transfer.transfer_start_us for transfer in timeline.transfers} == {None}
    assert "waiting cannot be told from transfer" in timeline.notes[0]


def test_lanes_end_their_collectives_together_despite_a_shifted_clock(evidence):
    timeline = ranks_timeline(evidence, 6)

    ends_us = [[transfer.end_us for transfer in lane.transfers] for lane in timeline.lanes]
    assert ends_us[2] == pytest.approx(ends_us[0], abs=0.01)
    assert min(lane.phases[0].start_us for lane in timeline.lanes) == pytest.approx(0, abs=0.01)
    assert timeline.duration_us < 40_000


def test_of_many_ranks_the_latest_gets_a_lane():
    script = Script(100)
    script.collective(dict.fromkeys(range(100), 0) | {57: 800}, 100)

    timeline = ranks_timeline(gather_evidence(script.run()), None)

    assert (len(timeline.lanes), timeline.rank_count) == (16, 100)
    assert 57 in [lane.rank for lane in timeline.lanes]


def test_of_thousands_of_calls_the_longest_are_drawn():
    script = Script(2)
    for number in range(2000):
        script.collective(dict.fromkeys((0, 1), number * 400), 300 if number == 5 else 10)

    timeline = step_timeline(gather_evidence(script.run()), 0, 0)

    assert len(timeline.transfers) == 500
    assert timeline.transfers[0].end_us == 2300
    assert timeline.notes == (Reason.LONGEST_CALLS_DRAWN,)


def test_a_truncated_trace_has_no_timeline(evidence):
    cut = gather_evidence(cut_short(evidence.run, 1))

    assert "cut short" in step_timeline(cut, 1, None).notes[0]
    assert [lane.rank for lane in ranks_timeline(cut, None).lanes] == [0, 2]


@pytest.mark.parametrize(("rank", "step", "message"), [(9, None, "no trace of rank 9"), (0, 99, "no step 99")])
def test_an_unknown_rank_or_step_is_named(evidence, rank, step, message):
    with pytest.raises(UsageError, match=message):
        step_timeline(evidence, rank, step)
