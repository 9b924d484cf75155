"""The replay of a recorded capture, on blocks whose outcome is arithmetic."""

from types import SimpleNamespace

import pytest

from ddp_buckets_plugin.model.record import FirstBlocks, Record, TrainedParameter
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.whatif.memory.allocator import AllocatorOptions
from ddp_buckets_plugin.whatif.memory.graphs import graphed_start
from ddp_buckets_plugin.whatif.memory.playback import Scaling

#: 24 MiB, which a batch of 4 has too if its length is 768.
WEIGHT = TrainedParameter(tensor=Tensor((3072, 2048), "float32"), place="reduced")


def capture_of(*blocks, emptied=(), length=100, trained=(WEIGHT,)):
    """Each block has its MiB, its life and its pool, of which 1 is a graph's."""
    sizes, lives, pools = zip(*blocks, strict=True)
    recorded = FirstBlocks(
        size_bytes=tuple(size * MIB for size in sizes),
        lives=lives,
        pools=pools,
        of_state=(False,) * len(blocks),
        private_pools=(1,),
        emptied=emptied,
    )
    record = Record(torch_version="2.14", first_blocks=recorded, trained=trained, sample_shape=(length,))
    trace = SimpleNamespace(record=record, first_input=None, header=SimpleNamespace(devices=()))
    return graphed_start(SimpleNamespace(trace=trace), batch_size=4)


@pytest.mark.parametrize(
    ("blocks", "emptied", "expected_mib"),
    [
        ([(100, 1, 0), (120, 1, 0)], (), 240),
        ([(100, 1, 0), (120, 1, 1)], (), None),
        ([(100, 1, 0), (120, 1, 1)], (1,), 240),
        ([(100, 1, 1), (120, 1, 0)], (1,), None),
    ],
    ids=["a retry", "none for a graph", "an emptied cache", "a graph keeps its pool"],
)
def test_only_the_common_cache_is_given_back_and_not_during_a_capture(blocks, emptied, expected_mib):
    reservation = capture_of(*blocks, emptied=emptied).reserve(Scaling(2), 300 * MIB, AllocatorOptions())

    assert (reservation and reservation.size_bytes / MIB) == expected_mib


@pytest.mark.parametrize(("length", "expected_mib"), [(100, 24 + 3 * 40), (768, 3 * 24 + 3 * 40)])
def test_a_block_as_large_as_a_weight_grows_only_if_the_samples_make_that_size_too(length, expected_mib):
    capture = capture_of((24, 2, 1), (40, 1, 1), length=length)

    assert capture.peak(Scaling(3)).size_bytes == expected_mib * MIB


@pytest.mark.parametrize(("count", "growth"), [(6, 1), (7, 3), (5, 3)], ids=["all casts", "one more", "one fewer"])
def test_blocks_that_the_samples_could_make_keep_their_size_if_there_are_just_as_many_as_casts(count, growth):
    # Each of these three has two casts of 2 MiB, a size that no activation has. Those of WEIGHT have 12 MiB.
    other = TrainedParameter(tensor=Tensor((1024, 1024), "float32"), place="reduced")
    sizes = [2] * 6 + [12] * count
    blocks = [(size, len(sizes) - at, 1) for at, size in enumerate(sizes)]

    capture = capture_of(*blocks, length=768, trained=(WEIGHT, other) * 3)

    assert capture.peak(Scaling(3)).size_bytes == (6 * 2 + count * 12 * growth) * MIB
