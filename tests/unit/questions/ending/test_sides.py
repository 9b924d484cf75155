from ddp_buckets_plugin.model.ending import Call, CallStack, RankState
from ddp_buckets_plugin.questions.ending.scene import Scene
from ddp_buckets_plugin.questions.ending.waits import _sides, find_waits


def test_a_mark_of_ddps_call_sides_with_the_rank_that_reduces_gradients():
    lone = Call(number=29, operation="all_reduce", elements=2, dtype="Float", stack=CallStack(via="collective"))
    mark = Call(number=29, operation=None)
    bucket = Call(number=29, operation="all_reduce", elements=19012, dtype="Float", stack=CallStack(via="backward"))
    assert _sides({0: lone, 1: mark, 2: mark, 3: bucket}) == ((1, 2, 3), (0,))


def test_a_difference_that_one_rank_got_past_counts_though_the_other_has_an_earlier_call_open():
    """On real NCCL, a rank whose watchdog is handling an error no longer closes its finished calls."""

    def state(rank, *calls):
        made = (
            Call(backend="nccl", number=77 + at, operation=name, elements=9, is_open=is_open)
            for at, (name, is_open) in enumerate(calls)
        )
        return RankState(rank=rank, source="launcher", calls=tuple(made))

    ahead = state(0, ("all_reduce", False), ("broadcast", False), ("all_reduce", True))
    waits = find_waits(Scene(states={0: ahead, 1: state(1, ("all_reduce", True), ("barrier", True))}, world_size=2))
    assert (waits.kind, waits.calls[1].operation) == ("differ", "barrier")
