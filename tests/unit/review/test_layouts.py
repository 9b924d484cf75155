from ddp_buckets_plugin.review.layouts import align_layouts
from ddp_buckets_plugin.schema.buckets import Bucket
from tests.support.run_reports import bucket

A, B, C, D = (("a", (4, 4)), ("b", (4, 4)), ("c", (8,)), ("d", (2, 3)))


def moves(alignment):
    return [
        (move.parameter.name or move.parameter.shape, move.base_bucket, move.run_bucket) for move in alignment.moved
    ]


def test_names_tell_apart_parameters_of_one_shape():
    alignment = align_layouts([bucket(A, C), bucket(B, D)], [bucket(B, C), bucket(A, D)])

    assert moves(alignment) == [("a", 0, 1), ("b", 1, 0)]


def test_without_names_equal_shapes_pair_in_launch_order():
    alignment = align_layouts([bucket((4, 4)), bucket((4, 4), (8,))], [bucket((4, 4), (4, 4)), bucket((8,))])

    assert moves(alignment) == [((4, 4), 1, 0)]
    flows = [(flow.base_bucket, flow.run_bucket, flow.bytes, flow.parameter_count) for flow in alignment.flows]
    assert flows == [(0, 0, 64, 1), (1, 0, 64, 1), (1, 1, 32, 1)]


def test_a_name_known_on_one_side_names_the_move():
    assert moves(align_layouts([bucket(C), bucket(D)], [bucket((8,), (2, 3))])) == [("d", 1, 0)]


def test_a_bucket_that_is_only_renumbered_has_not_moved_its_parameters():
    alignment = align_layouts([bucket(A), bucket(B), bucket(C, D)], [bucket(A, B), bucket(C, D)])

    assert moves(alignment) == [("b", 1, 0)]
    assert alignment.summary == "3 buckets became 2; 1 parameter (64 B) moved to another bucket."


def test_order_within_a_bucket_and_a_change_of_type_move_nothing():
    alignment = align_layouts([bucket((8,), (2, 3))], [bucket((2, 3), (8,), dtype="bfloat16")])

    assert alignment.moved == ()


def test_a_model_that_gained_a_layer_is_aligned():
    alignment = align_layouts([bucket(A, B), bucket(C)], [bucket(A, D), bucket(B, C)])

    assert moves(alignment) == [("b", 0, 1)]


def test_unrelated_models_are_not_aligned():
    alignment = align_layouts([bucket(A, B, C)], [bucket((8,), (5,)), bucket((7,))])

    assert (alignment.flows, alignment.moved) == ((), ())


def test_without_shapes_only_sizes_are_compared():
    bare = [Bucket(bytes=128, dtype="float32", parameters=())]

    alignment = align_layouts(bare, [bucket(A, B)])

    assert alignment.summary == "Both have 1 bucket, equal in size."
    assert "record_shapes=True" in alignment.caveat
