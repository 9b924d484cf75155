import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.model.collective import Collective
from ddp_buckets_plugin.model.record import RecordedParameter, RecordedWrapper
from ddp_buckets_plugin.model.reduction import BucketContents, Slot
from ddp_buckets_plugin.model.units import MIB
from tests.support.memory import account, record, reduction, tensor_of
from tests.support.traces import make_trace

FIELDS = ("parameter_bytes", "gradient_bytes", "bucket_bytes", "optimizer_bytes")


def sizes_mib(reduced, **trace_fields):
    memory = account([make_trace(**trace_fields)], reduced=reduced).ranks[0]
    sizes = [getattr(memory, field) for field in FIELDS]
    for field, size in zip(FIELDS, sizes, strict=True):
        assert field in (memory.unknown if size is None else memory.sources)
    return [size and size / MIB for size in sizes]


def bucket(size_bytes, *slots):
    return BucketContents(wrapper=0, size_bytes=size_bytes, wire_bytes=None, dtype="float32", slots=slots)


@pytest.mark.parametrize(("views", "gradient_mib"), [(False, 500), (True, 0), (None, None)])
def test_gradients_depend_on_bucket_views(views, gradient_mib):
    assert sizes_mib(reduction(bucket_views=views)) == [500, gradient_mib, 500, None]


def test_a_plain_trace_says_that_it_covers_trained_parameters_only():
    assert "trained parameters only" in account([make_trace()]).ranks[0].notes[0]


def test_without_shapes_the_buckets_sizes_give_the_parameters():
    assert sizes_mib(reduction(parameters=(), buckets=(bucket(3 * MIB), bucket(MIB)))) == [4, 4, 4, None]


def test_without_any_size_nothing_is_made_up():
    assert sizes_mib(reduction(parameters=(), buckets=(bucket(None), bucket(MIB)))) == [None] * 4


def test_a_run_without_ddp_has_no_buckets():
    assert sizes_mib(reduction(has_reducer=False, buckets=(), bucket_views=None)) == [500, 500, 0, None]


def test_the_shapes_of_sharded_parameters_are_not_taken_for_memory():
    calls = tuple(Collective(name=name, operation=name, launch_us=0) for name in ("all_gather", "reduce_scatter"))
    assert sizes_mib(reduction(has_reducer=False, buckets=(), bucket_views=None), collectives=calls) == [
        None,
        None,
        0,
        None,
    ]


def test_unused_parameters_have_no_gradient_and_sparse_ones_no_bucket():
    used, unused = Slot(tensor=tensor_of(4), ready=0), Slot(tensor=tensor_of(2))
    sparse = Slot(tensor=tensor_of(64), ready=1, sparse=True)
    reduced = reduction(
        parameters=(used, sparse, unused), buckets=(bucket(None, sparse), bucket(6 * MIB, used, unused))
    )
    assert sizes_mib(replace(reduced, find_unused_parameters=True)) == [70, 4, 6, None]
    assert sizes_mib(reduced) == [70, 6, 6, None]


@pytest.mark.parametrize(("views", "gradient_mib"), [(False, 10), (True, 2)])
def test_the_record_adds_frozen_and_ignored_parameters_and_the_optimizer(views, gradient_mib):
    parameters = (
        RecordedParameter(name="trained", tensor=tensor_of(8)),
        RecordedParameter(name="frozen", tensor=tensor_of(32), trainable=False, in_reducer=False),
        RecordedParameter(name="ignored", tensor=tensor_of(2), in_reducer=False),
    )
    wrapper = RecordedWrapper(parameters=parameters, gradient_as_bucket_view=views)
    recorded = record(None, (), wrappers=(wrapper,), optimizer_bytes=20 * MIB)
    assert sizes_mib(reduction(8), record=recorded) == [42, gradient_mib, 8, 20]


@pytest.mark.parametrize(("views", "gradient_mib", "duplicate_mib"), [(False, 10, 8), (True, 2, 0)])
def test_a_gradient_outside_the_buckets_is_no_duplicate(views, gradient_mib, duplicate_mib):
    reduced, ignored = Slot(tensor=tensor_of(8), ready=0), Slot(tensor=tensor_of(2), ready=1)
    result = account([make_trace()], reduced=reduction(8, parameters=(reduced, ignored), bucket_views=views))
    assert result.ranks[0].gradient_bytes == gradient_mib * MIB
    assert result.summary.view_saving_bytes == duplicate_mib * MIB


def wrapper_of(**mib_by_name):
    parameters = (RecordedParameter(name=name, tensor=tensor_of(mib)) for name, mib in mib_by_name.items())
    return RecordedWrapper(parameters=tuple(parameters))


@pytest.mark.parametrize(("rewrapped", "mib"), [(True, 8), (False, 16)])
def test_equal_wrappers_are_two_models_unless_one_is_wrapped_repeatedly(rewrapped, mib):
    recorded = record(None, (), wrappers=(wrapper_of(weight=8), wrapper_of(weight=8)))
    assert sizes_mib(reduction(setups_repeat=rewrapped), record=recorded) == [mib, mib, mib, None]


def test_nested_wrappers_share_parameters_but_not_buckets():
    recorded = record(None, (), wrappers=(wrapper_of(weight=8), wrapper_of(**{"body.module.weight": 8, "head": 1})))
    assert sizes_mib(reduction(), record=recorded) == [9, 9, 17, None]
