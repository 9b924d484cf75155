import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from ddp_buckets_plugin.model.record import RecordedGpu
from ddp_buckets_plugin.model.trace import CPU, TraceHeader
from ddp_buckets_plugin.model.units import MIB
from tests.support.memory import (
    account,
    allocations,
    allocator,
    gpu_trace,
    parts,
    record,
    recorded_gpu,
    reduction,
    two_ranks,
)
from tests.support.nvidia_smi import Card, Process, stray_context_cards, table
from tests.support.traces import make_trace

TENSORS = [("parameters", 500), ("buckets", 500), ("gradients", 500)]
#: These traces have allocator events but no passes, so nothing says what their blocks are.
ALLOCATOR = [("temporaries", 2700), ("cache", 214)]


def first_rank(trace, cards=None, **options):
    return account([trace], cards and {"nvidia-smi.txt": table(cards)}, **options).ranks[0]


def test_every_mib_of_the_card_has_an_owner():
    cards = stray_context_cards()
    cards[0].processes.append(Process(9, 40, "Xorg", "G"))
    cards[0].unlisted_mib = 11
    memory = account(two_ranks(), {"nvidia-smi.txt": table(cards)}).ranks[0]
    beyond = [("outside_allocator", 700), ("extra_context", 575), ("other_processes", 40), ("unexplained", 11)]
    assert parts(memory) == ALLOCATOR + beyond
    assert (memory.scope, memory.capacity_bytes, memory.parts[3].rank) == ("gpu", 16384 * MIB, 1)
    assert "Xorg" in memory.parts[4].note


def test_without_a_capture_the_parts_end_at_what_is_reserved():
    memory = first_rank(gpu_trace(0, 1000))
    assert (parts(memory), memory.scope) == (ALLOCATOR, "allocator")
    assert (memory.peak_allocated_bytes, memory.peak_reserved_bytes) == (2700 * MIB, 2914 * MIB)


def test_without_allocator_events_the_rest_of_the_process_is_unexplained():
    memory = first_rank(gpu_trace(0, 1000, profiled=False), [Card(0, [Process(1000, 3614)])])
    assert parts(memory) == [*TENSORS, ("unexplained", 2114)]
    assert memory.peak_allocated_bytes is None
    assert "profile_memory=True" in memory.unknown["peak_allocated_bytes"]


@pytest.mark.parametrize("above_bytes", [0, 128 << 10])
def test_a_peak_below_torchs_own_since_the_start_says_by_how_much(above_bytes):
    stats = replace(allocator(), peak_allocated_bytes=2700 * MIB + above_bytes)
    memory = first_rank(gpu_trace(0, 1000, record=record(0, [recorded_gpu(Card(0, []), 0, allocator=stats)])))
    assert (memory.peak_allocated_bytes, memory.job_peak_allocated_bytes) == (2700 * MIB, stats.peak_allocated_bytes)
    assert re.findall("`max_memory_allocated` rose (.*?) higher", " ".join(memory.notes)) == ["128 KiB"][:above_bytes]


def test_the_record_stands_in_for_allocator_events():
    gpus = [recorded_gpu(Card(0, [Process(1000, 3614)]), 0, allocator=allocator())]
    memory = first_rank(gpu_trace(0, 1000, profiled=False, record=record(0, gpus)))
    assert parts(memory) == [*TENSORS, ("tensors", 1200), ("cache", 214), ("outside_allocator", 700)]
    assert memory.sources["peak_allocated_bytes"] == "recorded"


def test_an_allocator_that_uses_all_it_reserved_still_has_an_outside():
    trace = gpu_trace(0, 1000, allocations=allocations((0, 2000, 2000)))
    memory = first_rank(trace, [Card(0, [Process(1000, 2700)])])
    assert parts(memory) == [("temporaries", 2000), ("outside_allocator", 700)]


def test_a_capture_that_hides_its_processes_is_listed_and_charged_to_no_rank():
    cards = [Card(0, None, unlisted_mib=4189), Card(1, None, unlisted_mib=3614)]
    result = account(two_ranks(), {"nvidia-smi.txt": table(cards)})
    assert (parts(result.ranks[0]), result.ranks[1].extra_contexts) == (ALLOCATOR, None)
    assert [gpu.used_bytes for gpu in result.gpus] == [4189 * MIB, 3614 * MIB]


def test_a_display_server_explains_a_gap():
    cards = [Card(gpu, [Process(1000 + gpu, 3614)]) for gpu in range(2)]
    cards[0].processes.append(Process(9, 575, "Xorg", "G"))
    summary = account(two_ranks(), {"nvidia-smi.txt": table(cards)}).summary
    assert "the difference of 575 MiB is held by process 9 (Xorg)." in summary.summary


def test_a_capture_from_before_training_says_so():
    memory = first_rank(gpu_trace(0, 1000), [Card(0, [Process(1000, 1800)])])
    assert parts(memory) == [*TENSORS, ("unexplained", 300)]
    assert "from another time" in memory.notes[-1]


def test_tensors_that_exceed_the_peak_are_not_stacked():
    gpus = [RecordedGpu(ordinal=0, allocator=allocator())]
    memory = first_rank(gpu_trace(0, 1000, profiled=False, record=record(0, gpus)), reduced=reduction(1000))
    assert parts(memory) == [("tensors", 2700), ("cache", 214)]


def test_a_mig_instance_is_not_charged_with_its_neighbours():
    trace = gpu_trace(0, 1000, visible=1, name="NVIDIA A100 MIG 3g.20gb")
    memory = first_rank(trace, [Card(0, [Process(1000, 3614), Process(7, 30000)], "NVIDIA A100", 81920)])
    assert (memory.total_bytes, memory.capacity_bytes) == (3614 * MIB, 16384 * MIB)


def test_the_peak_on_the_cpu_is_what_the_window_allocated_on_top_of_the_model():
    memory = first_rank(make_trace(header=TraceHeader(), allocations=allocations((CPU, 700, 0))))
    assert parts(memory) == [*TENSORS[:2], ("temporaries", 700)]
    assert (memory.peak_allocated_bytes, memory.peak_reserved_bytes) == (1700 * MIB, None)


def test_host_memory_does_not_pass_for_a_gpus():
    assert first_rank(gpu_trace(0, 1000, allocations=allocations((CPU, 700, 0)))).peak_allocated_bytes is None


@pytest.mark.parametrize(("peak_mib", "tight"), [(15000, True), (9000, False)])
def test_memory_is_tight_by_what_is_needed_and_not_by_the_cache(peak_mib, tight):
    assert first_rank(gpu_trace(0, 1000, allocations=allocations((0, peak_mib, 16000)))).tight is tight


def test_a_retried_allocation_shows_that_memory_is_tight():
    gpus = [recorded_gpu(Card(0, []), 0, allocator=allocator(retries=1))]
    assert first_rank(gpu_trace(0, 1000, record=record(0, gpus))).tight


MIBS = st.integers(0, 5000)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(1, 2000), MIBS, MIBS, st.sampled_from([1000, 70]), st.none() | MIBS, st.none() | MIBS, MIBS)
def test_parts_add_up_to_the_card_whatever_the_figures(model, peak, cache, pid, own, stray, unlisted):
    cards = [
        Card(0, [Process(pid, own), Process(pid + 1, stray)], unlisted_mib=unlisted),
        Card(1, [Process(pid + 1, 6000)]),
    ]
    traces = [gpu_trace(rank, 1000 + rank, allocations=allocations((rank, peak, peak + cache))) for rank in range(2)]
    memory = account(traces, {"nvidia-smi.txt": table(cards)}, reduced=reduction(model)).ranks[0]
    assert memory.total_bytes == (cards[0].used_mib if memory.scope == "gpu" else peak + cache) * MIB
