import numpy as np

from ddp_buckets_plugin.model.trace import CPU, NO_SIZE, Allocations, Step
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.questions.memory.curve import memory_curve
from tests.support.memory import allocations, evidence_of, gpu_trace


def curve_of(**fields):
    return memory_curve(evidence_of([gpu_trace(0, 1000, **fields)]), 0)


def test_the_curve_follows_the_ranks_own_gpu_from_the_start_of_the_window():
    curve = curve_of(allocations=allocations((0, 5, 20), (CPU, 99, 0), (0, 9, 20)), steps=(Step(7, -10, 50),))
    assert (curve.time_us, curve.allocated_bytes) == ((10, 12), (5 * MIB, 9 * MIB))
    assert curve.reserved_bytes == (20 * MIB, 20 * MIB)
    assert [(mark.kind, mark.time_us, mark.number) for mark in curve.marks] == [("step", 0, 7)]


def test_thinning_keeps_each_spike_and_dip():
    level = np.full(50_000, 100)
    level[[777, 31_234]], level[40_001] = (900, 800), 3
    curve = curve_of(allocations=allocations(*((0, mib, 1000) for mib in level)))
    assert len(curve.time_us) <= 3002
    points = dict(zip(curve.time_us, curve.allocated_bytes, strict=True))
    assert [points[time_us] // MIB for time_us in (777, 31_234, 40_001)] == [900, 800, 3]


def test_events_without_totals_give_the_change_above_the_lowest_point():
    unknown = np.full(3, NO_SIZE)
    curve = curve_of(
        allocations=Allocations(np.arange(3.0), np.array([4, -6, 5]), unknown, unknown, np.zeros(3, np.int32), unknown)
    )
    assert (curve.allocated_bytes, curve.reserved_bytes) == ((6, 0, 5), None)
    assert "no totals" in curve.notes[0]


def test_without_events_the_curve_names_the_setting():
    curve = curve_of(profiled=False)
    assert curve.time_us == ()
    assert "profile_memory=True" in curve.unknown
