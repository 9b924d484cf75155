"""How much of its GPU a rank's allocator can have, and how that allocator is set up."""

import re

import numpy as np

from ddp_buckets_plugin.model.record import Record
from ddp_buckets_plugin.model.units import GIB, MIB
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.rank.memory.blocks import Blocks
from ddp_buckets_plugin.rank.memory.usage import recorded_gpu
from ddp_buckets_plugin.schema.figures import RankReport
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.whatif.memory.allocator import LARGEST_SMALL_BYTES, AllocatorOptions

#: Where nothing measured it, what CUDA's context and NCCL are taken to hold. It grows with the card's processors.
_LEAST_CONTEXT_BYTES, _CONTEXT_SHARE = 640 * MIB, 0.03
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_NOT_REPLAYED = re.compile(r"backend:cudaMallocAsync|roundup_power2|large_segment_size|per_process_memory_fraction")


def assumed_context_bytes(capacity_bytes: float) -> float:
    return max(_LEAST_CONTEXT_BYTES, _CONTEXT_SHARE * capacity_bytes)


def is_context_measured(rank: RankReport) -> bool:
    return bool(rank.memory.bytes_of("outside_allocator"))


def card_bytes(facts: Facts, rank: RankReport, memory_gib: float | None = None) -> float | None:
    # NVML's total includes what the driver keeps for itself, and CUDA's does not.
    devices, ordinal = facts.evidence.run.ranks[rank.rank].header.devices, facts.account.usages[rank.rank].ordinal
    totals = (rank.memory.capacity_bytes, *(one.total_bytes for one in devices if one.index == ordinal))
    return memory_gib * GIB if memory_gib else min(filter(None, totals), default=None)


def room_bytes(facts: Facts, rank: RankReport, settings: WhatIf, ranks_on_host: int | None = None) -> float | None:
    """``ranks_on_host`` is their number in a plan for other ranks."""
    memory, usage = rank.memory, facts.account.usages[rank.rank]
    own_capacity_bytes, capacity_bytes = card_bytes(facts, rank), card_bytes(facts, rank, settings.memory_gib)
    if capacity_bytes is None:
        return None
    context_bytes = memory.bytes_of("extra_context")
    own_bytes: float = memory.bytes_of("outside_allocator", "unexplained")
    if not is_context_measured(rank):
        own_bytes = max(own_bytes, assumed_context_bytes(capacity_bytes))
    outside_bytes = own_bytes + context_bytes + memory.bytes_of("other_processes")
    recorded = recorded_gpu(usage.record, usage.ordinal)
    if recorded and recorded.allocator and recorded.used_bytes and not usage.on_mig:
        # These two were read at one moment, and the peak may be of another.
        outside_bytes = max(outside_bytes, recorded.used_bytes - recorded.allocator.reserved_bytes)
    if own_capacity_bytes and memory.peak_reserved_bytes:
        outside_bytes = min(outside_bytes, own_capacity_bytes - memory.peak_reserved_bytes)
    neighbours = sum(other.host == rank.host for other in facts.ranks) - 1
    if ranks_on_host and neighbours:
        # A line that leaves a context from each of the run's ranks does so from each further one.
        outside_bytes += context_bytes * ((ranks_on_host - 1) / neighbours - 1)
    return max(capacity_bytes - outside_bytes, 0)


def seems_to_expand(blocks: Blocks) -> bool:
    """An expandable segment has an address range of more than the card to itself, with its blocks at the start.

    So the small blocks and the large ones lie further apart than all that is reserved, and each kind close together.
    """
    is_small, reserved_bytes = blocks.size_bytes <= LARGEST_SMALL_BYTES, blocks.reserved_bytes.max()
    if is_small.all() or not is_small.any() or blocks.address.min() < 0:
        return False
    gap_bytes = np.abs(blocks.address[is_small].min() - blocks.address[~is_small]).min()
    return bool(gap_bytes > reserved_bytes and np.ptp(blocks.address[is_small]) < reserved_bytes)


def allocator_options(record: Record | None) -> AllocatorOptions | None:
    """Return None for settings that are not replayed."""
    environment = record.environment if record else {}
    text = next((environment[name] for name in _VARIABLES if name in environment), "").replace(" ", "")
    if _NOT_REPLAYED.search(text) or environment.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
        return None
    split = re.search(r"max_split_size_mb:(\d{1,9})", text)
    return AllocatorOptions("expandable_segments:True" in text, int(split[1]) * MIB if split else float("inf"))
