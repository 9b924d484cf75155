"""Plans for other ranks, links and strategies, against the simulated job run again and against arithmetic."""

import dataclasses
import itertools

import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.model.record import Record
from ddp_buckets_plugin.model.reduction import Slot
from ddp_buckets_plugin.model.tensor import Tensor
from ddp_buckets_plugin.report.queries import answer
from ddp_buckets_plugin.whatif.shards import find_units
from tests.support.nccl_traces import MIB, Job, Rank, write_run
from tests.support.nvidia_smi import stray_context_cards, table
from tests.support.planning import plan_of, simulate, traces_of
from tests.support.shared import DATA, needs_shared

#: Twelve layers of 4 MiB, with 8 ms forward, 16 ms backward and a link of 32 Gbit/s.
JOB = Job(shapes=((1024, 1024),) * 12, link_bytes_per_s=4e9, latency_us=150, profile_memory=True)
LAYER_BYTES, MODEL_BYTES = 4 * MIB, 48 * MIB


def changed(**fields):
    return dataclasses.replace(JOB, **fields)


def step_ms(job):
    step = traces_of(job)[0].steps[-1]
    return (step.end_us - step.start_us) / 1e3


def with_adam(traces):
    record = Record(torch_version="2.13.0", optimizer_bytes=2 * MODEL_BYTES)

    def holding_state(events):
        return replace(events, allocated_bytes=events.allocated_bytes + 2 * MODEL_BYTES)

    return {
        rank: replace(one, record=record, allocations=holding_state(one.allocations)) for rank, one in traces.items()
    }


def points(plan, strategy="ddp"):
    return {point.ranks: point for curve in plan.scale.curves if curve.strategy == strategy for point in curve.points}


@pytest.fixture(scope="module")
def run():
    return simulate(JOB, with_adam)


@pytest.mark.parametrize("ranks", [3, 8])
def test_the_step_on_other_ranks_is_that_of_running_them(run, ranks):
    plan, real_ms = plan_of(run, ranks=ranks), step_ms(changed(world_size=ranks))

    assert plan.step_ms + plan.step_change_ms == pytest.approx(real_ms, rel=0.002)
    assert points(plan)[ranks].samples_per_s == pytest.approx(32 * ranks / real_ms * 1e3, rel=0.002)
    assert (plan.memory_change_bytes, plan.code) == (0, None)


def test_the_runs_own_scale_changes_nothing(run):
    plan = plan_of(run, ranks=2, strategy="ddp", batch_size=32)

    assert (plan.step_change_ms, plan.uncertainty_ms, plan.memory_change_bytes, plan.code) == (0, 0, 0, None)
    assert plan_of(run).scale is None


def test_another_batch_combines_with_other_ranks(run):
    plan = plan_of(run, ranks=4, batch_size=64)

    real_ms = step_ms(changed(world_size=4, ranks=dict.fromkeys(range(4), Rank(batch_size=64))))
    assert plan.step_ms + plan.step_change_ms == pytest.approx(real_ms, rel=0.01)
    assert plan.memory_change_bytes == plan_of(run, batch_size=64).memory_change_bytes > 0


def test_the_chart_spans_1_to_4096_ranks_and_its_range_widens(run):
    curve = points(plan_of(run, ranks=24))

    assert list(curve) == [1, 2, 4, 8, 16, 24, 32, 64, 128, 256, 512, 1024, 2048, 4096]
    widths = [point.step_range_ms[1] - point.step_ms for ranks, point in curve.items() if ranks >= 2]
    assert widths[0] == 0
    assert all(near < far for near, far in itertools.pairwise(widths))


def test_the_link_between_hosts_counts_only_beyond_one_host(run):
    curve = points(plan_of(run, ranks_per_host=4, host_link_gbit=3200, network_gbit=8))

    assert curve[4].step_ms == pytest.approx(step_ms(changed(world_size=4, link_bytes_per_s=400e9)), rel=0.002)
    assert curve[8].step_ms == pytest.approx(step_ms(changed(world_size=8, link_bytes_per_s=1e9)), rel=0.002)


def test_communication_stops_hiding_where_the_slow_link_joins(run):
    scale = plan_of(run, host_link_gbit=3200, network_gbit=8).scale
    fast = plan_of(run, host_link_gbit=3200, network_gbit=3200).scale

    assert (scale.curves[0].exposed_from_ranks, fast.curves[0].exposed_from_ranks) == (16, None)
    assert "stops hiding at 16 ranks" in scale.hiding_summary


def test_a_fast_link_within_a_host_is_not_taken_for_the_network():
    plan = plan_of(simulate(changed(link_bytes_per_s=200e9, latency_us=10)), ranks=16)

    assert (plan.scale.host_link_gbit, plan.scale.network_gbit) == (pytest.approx(1600, abs=1), 100)
    assert any("assumes 100 Gbit/s between hosts" in note for note in plan.notes)


def test_zero_shares_out_the_state_and_broadcasts_each_parameter(run):
    plan = plan_of(run, strategy="zero_redundancy")

    broadcasts_ms = MODEL_BYTES / 4e9 * 1e3 + 12 * 0.15
    assert plan.step_change_ms == pytest.approx(broadcasts_ms - JOB.optimizer_us / 2e3, rel=0.01)
    assert plan.memory_change_bytes == -MODEL_BYTES


def test_fsdp2_has_no_time_where_its_python_may_take_as_long_as_the_kernels(run):
    # Thirteen units in a step of 25 ms leave the host 2 ms for each.
    plan = plan_of(run, strategy="fsdp2", link_gbit=3200)

    assert plan.step_change_ms is None
    assert "The host may set" in plan.unknown["step_change_ms"]


def test_fsdp2_on_gpus_is_bound_by_the_link_or_hides_all_but_the_edges():
    run = simulate(changed(forward_us_per_sample=500, backward_us_per_sample=1000), with_adam)

    slow, fast = (points(plan_of(run, strategy="fsdp2", link_gbit=gbit), "fsdp2")[2] for gbit in (0.08, 3200))

    # Eleven units are gathered twice and the rest once, and all are reduced. Half of each crosses the link.
    assert slow.step_ms == pytest.approx(35 * LAYER_BYTES / 2 / 1e7 * 1e3, rel=0.01)
    assert fast.exposed_ms == pytest.approx(4 * 0.15, abs=0.1)


def test_the_simplest_strategy_that_fits_follows_the_card(run):
    def scale_on(mib):
        return plan_of(run, ranks=8, memory_gib=(640 + mib) / 1024).scale

    scales = [scale_on(mib) for mib in range(1000, 0, -20)]

    assert list(dict.fromkeys(scale.simplest_fit for scale in scales)) == ["ddp", "zero_redundancy", "fsdp2", None]
    for scale in (scale for scale in scales if scale.simplest_fit):
        [curve] = (curve for curve in scale.curves if curve.strategy == scale.simplest_fit)
        assert next(point.peak_bytes for point in curve.points if point.ranks == 8) <= scale.budget_bytes
    assert "More ranks do not help" in scale_on(1).fit_summary


def test_what_the_trace_does_not_tell_is_null_with_a_reason():
    no_memory = plan_of(simulate(changed(profile_memory=False), with_adam), strategy="fsdp2")
    unseen = simulate(JOB, lambda traces: {rank: replace(trace, updates=()) for rank, trace in traces.items()})
    no_state = plan_of(unseen, strategy="zero_redundancy")

    assert (no_memory.memory_change_bytes, no_state.memory_change_bytes) == (None, None)
    assert "profile_memory=True" in no_memory.unknown["memory_change_bytes"]
    assert "optimizer's state" in no_state.unknown["memory_change_bytes"]
    assert points(no_memory, "fsdp2")[4].state_bytes == MODEL_BYTES


def test_one_process_is_planned_for_a_given_link():
    run = simulate(changed(world_size=1, latency_us=0))

    plan = plan_of(run, ranks=4, link_gbit=32)

    assert plan.step_ms + plan.step_change_ms == pytest.approx(step_ms(changed(world_size=4, latency_us=0)), rel=0.002)
    assert "--link-gbit" in plan_of(run, ranks=4).unknown["step_change_ms"]


def test_the_forward_pass_of_one_process_hides_fsdp2s_gathers_for_as_long_as_it_was_measured():
    def exposed_ms(forward_us):
        run = simulate(changed(world_size=1, latency_us=0, forward_us_per_sample=forward_us))
        return points(plan_of(run, ranks=2, strategy="fsdp2", link_gbit=2), "fsdp2")[2].exposed_ms

    # The link is always busy, so it hides all that the forward pass grows by, but for the last unit and the root.
    assert exposed_ms(100) - exposed_ms(400) == pytest.approx(32 * 0.3 * 10 / 12, rel=0.02)


def test_under_the_compiler_there_is_a_time_while_the_splits_stay():
    run = simulate(JOB, lambda traces: {rank: replace(trace, compiled=True) for rank, trace in traces.items()})

    plan = plan_of(run, link_gbit=8)

    assert plan.step_change_ms == pytest.approx(step_ms(changed(link_bytes_per_s=1e9)) - step_ms(JOB), abs=0.01)
    assert plan.recommendation is None
    assert "`torch.compile`" in plan_of(run, bucket_cap_mb=100).unknown["step_change_ms"]


@pytest.mark.parametrize(
    ("shapes", "edges", "block_elements"),
    [
        ([(9, 4), *[(4,), (4, 8), (8, 4)] * 3, (50, 4)], [(1, 4), (4, 7), (7, 10)], 68),
        ([(9,), (9, 4), (4,), (4, 8), (8,), (8, 2)], [(2, 4), (4, 6)], None),
        ([(4, 4)] * 3, [(1, 2), (2, 3)], None),
        ([(4, 4)], [], None),
    ],
    ids=["blocks", "layers", "equal layers", "one layer"],
)
def test_units_are_the_repeated_blocks_or_else_the_layers(shapes, edges, block_elements):
    units = find_units([Slot(tensor=Tensor(shape, "float32"), ready=at) for at, shape in enumerate(shapes)])

    assert (list(zip(units.first, units.end, strict=True)), units.block_elements) == (edges, block_elements)


@pytest.mark.parametrize(
    "params",
    [{"ranks": "0"}, {"ranks": "2.5"}, {"ranks": "1e9"}, {"strategy": "zero"}, {"network": "0"}, {"memory": "0"}],
    ids=str,
)
def test_an_impossible_scale_is_refused(run, params):
    with pytest.raises(UsageError):
        answer("plan", run, params)


@needs_shared
def test_another_batch_has_no_time_where_the_gpu_waits_much_for_its_host():
    run = load_run(str(DATA / "traces/single-resnet50-2020-12"), LoadOptions())

    plan = plan_of(run, batch_size=3 * plan_of(run).current.batch_size)

    assert plan.step_change_ms is None
    assert "The host may set" in plan.unknown["step_change_ms"]


@needs_shared
def test_another_batch_multiplies_only_the_compute():
    run = load_run(str(DATA / "cases/gc"), LoadOptions())
    compute_ms = max(
        sum(part.us for part in rank.typical_step.causes if part.cause == "compute") / 1e3 for rank in run.report.ranks
    )

    plan = plan_of(run, batch_size=3 * plan_of(run).current.batch_size)

    assert 0 < plan.step_change_ms <= 2.2 * compute_ms


def test_more_ranks_leave_more_extra_contexts_and_all_cards_give_one_answer(tmp_path):
    write_run(tmp_path, Job(profile_memory=True, activation_bytes_per_sample=25 * MIB))
    (tmp_path / "nvidia-smi.txt").write_text(table(stray_context_cards()))
    run = load_run(str(tmp_path), LoadOptions())

    two, many = (plan_of(run, ranks=ranks, bucket_cap_mb=1) for ranks in (2, 64))

    assert two.scale.budget_bytes - many.scale.budget_bytes == 6 * 575 * MIB
    assert points(many, "ddp")[64].max_batch_size == many.max_batch_size < two.max_batch_size
    assert points(many, "ddp")[64].step_ms == pytest.approx(many.step_ms + many.step_change_ms)
    assert many.step_change_ms != plan_of(run, ranks=64).step_change_ms
