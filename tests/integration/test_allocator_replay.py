"""Our replay of the caching allocator against torch's own, request for request, on the paper GPU."""

import random

import pytest

from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.whatif.memory.allocator import AllocatorOptions, CachingAllocator
from tests.support import paper_gpu
from tests.support.gloo import run_ranks

pytestmark = paper_gpu.needs_paper_gpu

#: So small that the requests use up the addresses of an expandable segment, and torch opens further ones.
CARD_MIB = 2000


def requests(seed):
    """Yield a large size and a stream to allocate, or None to free. Sizes repeat, so that equal pieces compete."""
    chance = random.Random(seed)
    sizes = [MIB + 512 * round(2 ** chance.uniform(7, 19)) for _ in range(60)]
    for _ in range(4000):
        yield (chance.choice(sizes), int(chance.random() < 0.2)) if chance.random() < 0.53 else None


def follow(seed, allocate, free, reserved_bytes):
    """Return, after each request, the size of its block or None if it failed, and what is reserved."""
    chance, alive, seen = random.Random(seed), [], []
    for request in requests(seed):
        if request:
            block, size_bytes = allocate(*request)
            seen.append((size_bytes, reserved_bytes()))
            alive += [] if block is None else [block]
        elif alive:
            free(alive.pop(chance.randrange(len(alive))))
    return seen


def by_torch(seed, configuration):
    import torch

    torch._C._accelerator_setAllocatorSettings(configuration)
    streams = [torch.cuda.current_stream(), torch.cuda.Stream()]
    limit_bytes, _ = torch.cuda.mem_get_info()

    def count(kind):
        return torch.cuda.memory_stats_as_nested_dict()[kind]["all"]["current"]

    def allocate(size_bytes, stream):
        before_bytes = count("allocated_bytes")
        try:
            address = torch.cuda.caching_allocator_alloc(size_bytes, stream=streams[stream])
        except torch.OutOfMemoryError:
            return None, None
        return address, count("allocated_bytes") - before_bytes

    return limit_bytes, follow(seed, allocate, torch.cuda.caching_allocator_delete, lambda: count("reserved_bytes"))


@pytest.mark.parametrize(
    ("seed", "configuration", "options"),
    [
        (1, "", AllocatorOptions()),
        (2, "expandable_segments:True", AllocatorOptions(expandable_segments=True, card_bytes=CARD_MIB * MIB)),
        (3, "max_split_size_mb:64", AllocatorOptions(max_split_bytes=64 * MIB)),
    ],
)
def test_every_block_and_failure_is_as_in_torch(seed, configuration, options):
    [(limit_bytes, expected)] = run_ranks(by_torch, 1, seed, configuration, gpus={"mib": CARD_MIB})
    allocator = CachingAllocator(limit_bytes, options)

    def allocate(size_bytes, stream):
        block = allocator.allocate(size_bytes, stream)
        return block, block and block[2] - block[1]

    assert follow(seed, allocate, allocator.free, lambda: allocator.reserved_bytes) == expected
    assert sum(size_bytes is None for size_bytes, _ in expected) > 10
