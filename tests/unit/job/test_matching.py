import numpy as np
import pytest

from ddp_buckets_plugin.job.matching import match_collectives
from ddp_buckets_plugin.model.trace import Phase
from tests.support.calls import STEP_US, Script
from tests.support.shared import DATA, needs_shared
from tests.support.traces import cut_short, run_of

TRANSFERS_US = [100, 200, 300, 400]
SHIFTS_US = {1: 7e6, 2: -3.5e6}


def transfers(matching, rank):
    return matching.transfer_us[matching.calls.rows[rank]].round(3).tolist()


@pytest.mark.parametrize("shifts_us", [None, SHIFTS_US])
def test_transfer_is_the_shortest_duration_whatever_the_clocks_say(shifts_us):
    matching = match_collectives(Script(3).jittered(2, TRANSFERS_US).run(shifts_us))

    assert [transfers(matching, rank) for rank in range(3)] == [TRANSFERS_US * 2] * 3
    assert (matching.matched, matching.unmatched, matching.problems) == (8, 0, ())
    assert matching.offsets_us == pytest.approx({0: 0, 1: 0, 2: 0} | (shifts_us or {}))


@pytest.mark.parametrize("marks", [True, False], ids=["steps", "no steps"])
@pytest.mark.parametrize("lost", range(1, 11))
@pytest.mark.parametrize("loser", [0, 2])
def test_a_lost_call_among_identical_ones_costs_only_itself(loser, lost, marks):
    script = Script(3, groups=[(0, 1, 2)] * (lost % 2)).jittered(3, TRANSFERS_US)
    del script.calls[loser][lost]

    matching = match_collectives(script.run(SHIFTS_US, has_step_marks=marks))

    expected = [us for position, us in enumerate(TRANSFERS_US * 3) if position != lost]
    assert transfers(matching, loser) == expected
    assert np.delete(matching.transfer_us[matching.calls.rows[(loser + 1) % 3]], lost).round(3).tolist() == expected
    assert (matching.matched, matching.unmatched) == (12, 1)
    assert [(p.id, p.file) for p in matching.problems] == [("unmatched-collectives", f"rank{loser}.json")]


def test_an_extra_call_keeps_its_own_duration():
    script = Script(2).jittered(2, TRANSFERS_US)
    script.call(1, 30_000, 30_777)

    matching = match_collectives(script.run({1: 5e6}))

    assert transfers(matching, 1) == [100, 777, 200, 300, 400, *TRANSFERS_US]
    assert "rank 1 calls `nccl:all_reduce` in step 0 and the trace of rank 0" in matching.problems[0].message


def test_sequence_numbers_decide_where_times_would_mislead():
    script = Script(2)
    script.call(0, 0, 500, group="0", sequence=1)
    script.call(0, 1000, 1900, group="0", sequence=2)
    script.call(1, 0, 300, group="0", sequence=2)
    script.call(1, 1000, 1100, group="0", sequence=3)

    assert transfers(match_collectives(script.run()), 0) == [500, 300]


def test_windows_that_differ_match_in_the_steps_they_share_and_are_no_problem():
    run = Script(2).jittered(4, TRANSFERS_US).run({1: 9e6}, steps={0: range(3), 1: range(1, 4)})

    matching = match_collectives(run)

    assert transfers(matching, 0)[4:] == transfers(matching, 1)[:8] == TRANSFERS_US * 2
    assert matching.whole[matching.calls.rows[0]].tolist() == [False] * 4 + [True] * 8
    assert matching.problems == ()


def test_windows_without_step_marks_are_lined_up_by_their_ends():
    run = Script(2).jittered(8, TRANSFERS_US).run({1: 9e6}, {0: range(7), 1: range(1, 8)}, has_step_marks=False)

    matching = match_collectives(run)

    assert transfers(matching, 1)[:24] == TRANSFERS_US * 6
    assert (matching.matched, matching.problems) == (24, ())


def test_a_last_step_that_outlasts_the_others_window_is_no_problem():
    script = Script(2, "gloo").jittered(2, TRANSFERS_US)
    script.call(1, 1.9 * STEP_US, 2.5 * STEP_US, size_bytes=4)

    assert match_collectives(script.run()).problems == ()


def test_missing_ranks_are_no_problem_of_matching_but_leave_no_call_whole():
    matching = match_collectives(Script(4).jittered(2, TRANSFERS_US).run(only=[0, 2]))

    assert (matching.matched, matching.problems) == (8, ())
    assert not matching.whole.any()


def test_a_truncated_trace_takes_no_part():
    script = Script(2)
    script.collective({0: 0, 1: 900}, 100)
    run = script.run()
    run = cut_short(run, 1)

    matching = match_collectives(run)

    assert transfers(matching, 0) == [1000]
    assert np.isnan(matching.transfer_us[matching.calls.rows[1]]).all()
    assert (matching.matched, matching.problems, matching.whole.any()) == (0, (), False)


def test_a_call_whose_kernel_was_lost_is_matched_but_not_whole():
    script = Script(2).jittered(1, TRANSFERS_US)
    script.calls[1][2] = (script.calls[1][2][0], None, script.calls[1][2][2])

    matching = match_collectives(script.run())

    assert matching.whole[matching.calls.rows[0]].tolist() == [True, True, False, True]
    assert matching.problems == ()


def test_all_to_all_matches_although_sizes_differ_by_rank():
    script = Script(2)
    script.call(0, 0, 900, "all_to_all", 4000)
    script.call(1, 800, 900, "all_to_all", 64)

    assert transfers(match_collectives(script.run()), 0) == [100]


def test_a_rank_without_shapes_still_matches():
    script = Script(2)
    script.call(0, 0, 900, size_bytes=None)
    script.call(1, 800, 900)

    assert transfers(match_collectives(script.run()), 0) == [100]


@pytest.mark.parametrize(
    ("backend", "listed", "named", "second_pair_at_us"),
    [
        pytest.param("nccl", True, True, 100_000, id="named"),
        pytest.param("nccl", False, False, 300_000, id="old nccl"),
        pytest.param("gloo", True, False, 100_000, id="gloo, at once"),
        pytest.param("gloo", True, False, 300_000, id="gloo, apart"),
    ],
)
def test_subgroups_are_matched_within_themselves(backend, listed, named, second_pair_at_us):
    script = Script(4, backend, [(0, 1, 2, 3), (0, 1), (2, 3)] * listed)
    for at_us in range(0, 3 * STEP_US, STEP_US):
        world, first, second = ({"group": str(n)} if named else {} for n in range(3))
        script.collective({rank: at_us + 100 * rank for rank in range(4)}, 500, **world)
        script.collective({0: at_us + 100_000, 1: at_us + 100_300}, 1000, **first)
        script.collective({2: at_us + second_pair_at_us, 3: at_us + second_pair_at_us + 200}, 50_000, **second)

    matching = match_collectives(script.run())

    assert transfers(matching, 0) == [500, 1000] * 3
    assert transfers(matching, 3) == [500, 50_000] * 3
    assert matching.group_size[matching.calls.rows[3]].tolist() == [4, 2] * 3
    assert (matching.whole.all(), matching.problems) == (True, ())


def test_clocks_are_tied_through_ranks_in_between():
    script = Script(3, groups=[(0, 1, 2), (0, 2), (1, 2)])
    script.collective({0: 0, 2: 50}, 100, group="1")
    script.collective({1: 1000, 2: 1500}, 100, group="2")

    assert match_collectives(script.run(SHIFTS_US)).offsets_us == pytest.approx({0: 0} | SHIFTS_US)


@pytest.mark.parametrize("peers", [True, False], ids=["with peers", "without peers"])
def test_a_send_is_timed_to_the_receivers_end(peers):
    script = Script(3, "gloo", [(0, 1, 2)]).jittered(1, TRANSFERS_US)
    script.call(2, 200_000, 260_000, "recv", peer=0 if peers else None)
    script.call(0, 250_000, 251_000, "send", peer=2 if peers else None)

    matching = match_collectives(script.run(SHIFTS_US))

    assert transfers(matching, 0)[-1] == transfers(matching, 2)[-1] == 10_000


def test_a_late_receiver_does_not_make_the_link_look_slow():
    script = Script(2, "gloo")
    script.call(0, 0, 59_000, "send")
    script.call(1, 50_000, 60_000, "recv")

    assert transfers(match_collectives(script.run()), 0) == [10_000]


def test_messages_alone_are_timed_within_their_calls_under_a_shifted_clock():
    script = Script(2, "gloo")
    for at_us in range(0, 500_000, 100_000):
        script.call(1, at_us, at_us + 60_000, "recv")
        script.call(0, at_us + 50_000, at_us + 59_500, "send")

    assert transfers(match_collectives(script.run({1: 4e6})), 0) == [9500] * 5


@pytest.mark.parametrize(
    ("backend", "backward_end_us", "cause"),
    [("gloo", 9000, "comm hook"), ("gloo", 4000, "different code"), ("nccl", 9000, "different code")],
)
def test_a_hooks_round_that_only_one_gloo_rank_recorded_is_not_blamed_on_the_job(backend, backward_end_us, cause):
    script = Script(2, backend).jittered(1, TRANSFERS_US)
    script.collective({0: 1000, 1: 1000}, 500, size_bytes=400)
    script.call(1, 5000, 5500, size_bytes=800)

    (problem,) = match_collectives(script.run(phases=(Phase("backward", 0, backward_end_us),))).problems

    assert cause in problem.message


@needs_shared
@pytest.mark.parametrize(("name", "causes"), [("small_join", []), ("small_hook_powersgd", [True])])
def test_join_matches_in_full_and_powersgd_lacks_only_its_later_rounds(name, causes):
    problems = match_collectives(run_of(DATA / "ddp" / name)).problems

    assert ["comm hook" in problem.message for problem in problems] == causes
