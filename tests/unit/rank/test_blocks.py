import numpy as np
import pytest

from ddp_buckets_plugin.model.trace import NO_SIZE, Allocations
from ddp_buckets_plugin.rank.memory.blocks import allocator_blocks
from tests.support.traces import make_trace


def blocks_of(*events, with_addresses=True):
    """Each event is a change in bytes and an address. 1,000 bytes are held from before the window."""
    change, address = np.array(events, np.int64).T
    address = address if with_addresses else np.full(len(events), NO_SIZE)
    totals = 1000 + np.cumsum(change)
    times, device = np.arange(len(events), dtype=float), np.zeros(len(events), np.int32)
    return allocator_blocks(make_trace(allocations=Allocations(times, change, totals, totals, device, address)), 0)


@pytest.mark.parametrize("with_addresses", [True, False])
def test_a_block_lives_from_its_allocation_to_its_free(with_addresses):
    blocks = blocks_of((-7, 9), (10, 1), (20, 2), (-10, 1), (30, 1), with_addresses=with_addresses)

    alive = [sorted(blocks.size_bytes[blocks.alive_at(event)].tolist()) for event in range(-1, 5)]

    assert alive == [[7], [], [10], [10, 20], [20], [20, 30]]


def test_freeing_a_block_sooner_lowers_the_peak_only_as_far_as_the_next_one():
    blocks = blocks_of((60, 1), (-60, 1), (50, 2), (40, 3), (-40, 3), (-50, 2))

    sooner = blocks.with_freed(blocks.size_bytes == 50, np.full(3, 3))

    assert (blocks.peak_bytes(), sooner.peak_bytes(), sooner.peak_bytes(first_event=2)) == (1090, 1060, 1050)
