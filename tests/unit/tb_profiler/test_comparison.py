import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.tb_profiler.table import TbProfilerOperation, TbProfilerReading, compare_tables
from tests.support.run_reports import operation, run_report

AGREEING = {
    "Calls": 4,
    "Total Size": 4000,
    "Avg Size": 1000,
    "Total Latency": 800.3,
    "Avg Latency": 200,
    "Data Transfer Time": 400,
    "Avg Data Transfer Time": 100,
}


def table(ours, cells=None, dropped_ranks=(), **facts):
    values = tuple((AGREEING | (cells or {})).values())
    theirs = TbProfilerOperation(
        name=ours.name, values=values, **{"host_calls": 4, "host_calls_with_shapes": 4} | facts
    )
    reading = TbProfilerReading(operations=(theirs,), known_names=(ours.name,), dropped_ranks=dropped_ranks)
    return compare_tables(replace(run_report().ranks[0], communication=(ours,)), reading)


def explanations(tb_profiler_table):
    return {cell.column: cell.explanation for cell in tb_profiler_table.rows[-1].cells if cell.explanation}


def test_cells_that_agree_need_no_explanation():
    assert explanations(table(operation())) == {}


@pytest.mark.parametrize(
    ("name", "column", "value", "facts", "cause"),
    [
        ("nccl:all_reduce", "Total Size", 0, {"host_calls_with_shapes": 0}, "4 of these 4 calls lack"),
        ("nccl:all_reduce", "Total Size", 0, {"gpu_copies": 4}, "GPU's copy"),
        ("gloo:all_reduce", "Total Size", 0, {"unsized_types": ("double",)}, "`double`"),
        ("nccl:all_reduce", "Total Latency", 50, {}, "only the host's launch"),
        ("nccl:all_reduce", "Total Latency", 810, {"gpu_copies": 4}, "GPU's annotation"),
        ("nccl:all_reduce", "Total Latency", 900, {"calls_with_kernels": 4}, "as well as its kernel"),
        ("gloo:all_reduce", "Calls", 3, {}, "`External id`"),
        ("gloo:all_reduce", "Data Transfer Time", 300, {"mispaired_calls": 2}, "2 of 4 met a call of another"),
        ("gloo:all_reduce", "Data Transfer Time", 800, {"dropped_ranks": (1,)}, "could not read 1 rank"),
    ],
)
def test_a_known_fault_is_named_with_which_to_believe(name, column, value, facts, cause):
    found = explanations(table(operation(name), {column: value}, **facts))

    assert list(found) == [column]
    assert cause in found[column]
    assert "Believe ours" in found[column]


@pytest.mark.parametrize("column", list(AGREEING)[1:])
def test_a_difference_without_evidence_is_not_explained_away(column):
    assert explanations(table(operation(), {column: 7}))[column].startswith("The cause is not known")


def test_a_size_that_neither_knows_is_not_zero():
    unsized = operation(total_bytes=None, avg_bytes=None)

    found = explanations(table(unsized, {"Total Size": 0, "Avg Size": 0}, host_calls_with_shapes=0))

    assert found["Total Size"].endswith("The true total is unknown.")


def test_an_operation_that_it_does_not_know_has_only_our_cells():
    rank = replace(run_report().ranks[0], communication=(operation(), operation("gloo:send")))
    theirs = TbProfilerOperation(
        name="gloo:all_reduce", values=tuple(AGREEING.values()), host_calls=4, host_calls_with_shapes=4
    )

    result = compare_tables(rank, TbProfilerReading(operations=(theirs,), known_names=("gloo:all_reduce",)))

    assert [cell.theirs for cell in result.rows[1].cells] == [None] * 7
    assert "leaves `gloo:send` out" in explanations(result)["Calls"]


@pytest.mark.parametrize(
    ("reading", "why"),
    [
        (TbProfilerReading(failure="TypeError: list"), "cannot read `rank0.json`: TypeError"),
        (TbProfilerReading(call_counts={0: 0, 1: 0}), "none of the calls"),
        (TbProfilerReading(call_counts={0: 12, 1: 10}), "from 10 to 12"),
    ],
)
def test_no_table_comes_with_its_reason(reading, why):
    assert why in compare_tables(run_report().ranks[0], reading).unknown
