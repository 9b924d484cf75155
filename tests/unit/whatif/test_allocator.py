"""The caching allocator's rules, on requests whose outcome is arithmetic."""

import pytest

from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.whatif.memory.allocator import AllocatorOptions, CachingAllocator


@pytest.mark.parametrize(("card_mib", "segments"), [(1600, 2), (2400, 1)])
def test_an_expandable_segment_ends_at_nine_eighths_of_the_card(card_mib, segments):
    allocator = CachingAllocator(1500 * MIB, AllocatorOptions(expandable_segments=True, card_bytes=card_mib * MIB))
    first, (_, _, pinned_end) = allocator.allocate(800 * MIB), allocator.allocate(100 * MIB)
    allocator.free(first)

    _, start, _ = allocator.allocate(1000 * MIB)

    assert (start == pinned_end, allocator.reserved_bytes) == (segments == 1, 1100 * MIB)


def test_giving_back_a_segment_that_is_too_large_to_split_counts_as_a_retry():
    allocator = CachingAllocator(300 * MIB, AllocatorOptions(max_split_bytes=64 * MIB))
    allocator.free(allocator.allocate(250 * MIB))

    allocator.allocate(100 * MIB)

    assert (allocator.retries, allocator.reserved_bytes) == (1, 100 * MIB)
