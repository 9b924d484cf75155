"""Loops that average their gradients by hand, on gloo, against whether their ranks' weights really differ."""

from tests.support import hand_written as ways
from tests.support.gloo import run_ranks
from tests.support.random_loops import sync_of

#: By way and whether memory is profiled: whether the weights stay equal, and the reason or else the status.
EXPECTED = {
    (ways.quotient_assigned, True): (True, "synced"),
    (ways.quotient_dropped, True): (False, "discarded"),
    (ways.quotient_dropped, False): (False, "synced"),
    (ways.half_copied_back, True): (True, "synced"),
    (ways.half_dropped, False): (False, "discarded"),
    (ways.flat_copied_back, True): (True, "synced"),
    (ways.squares_logged, True): (True, "synced"),
    (ways.awaited_in_a_hook, False): (True, "synced"),
    (ways.unawaited, False): (False, "unawaited"),
    (ways.all_in_one_list, False): (True, "synced"),
    (ways.loss_in_place_of_bias, False): (False, "unexplained"),
    (ways.only_metrics, False): (False, "diverging"),
    (ways.largest_gathered, False): (True, "unexplained"),
    (ways.only_labels_gathered, False): (False, "diverging"),
}


def test_a_lost_result_is_found_where_it_shows_and_else_is_not_ruled_out(tmp_path):
    first, second = run_ranks(ways.trace_ways, 2, tmp_path, list(EXPECTED))

    found = [sync_of(tmp_path / str(number)) for number in range(len(EXPECTED))]

    verdicts = [(a == b, sync.reason or sync.status) for a, b, sync in zip(first, second, found, strict=True)]
    assert dict(zip(EXPECTED, verdicts, strict=True)) == EXPECTED
    assert all("cannot confirm" in sync.summary for sync in found if sync.status == "synced")
