from ddp_buckets_plugin.model.ending import Call, CallStack
from ddp_buckets_plugin.questions.ending.waits import _sides


def test_a_mark_of_ddps_call_sides_with_the_rank_that_reduces_gradients():
    lone = Call(number=29, operation="all_reduce", elements=2, dtype="Float", stack=CallStack(via="collective"))
    mark = Call(number=29, operation=None)
    bucket = Call(number=29, operation="all_reduce", elements=19012, dtype="Float", stack=CallStack(via="backward"))
    assert _sides({0: lone, 1: mark, 2: mark, 3: bucket}) == ((1, 2, 3), (0,))
