"""The report's tables as CSV: exact numbers, units in the column names, and an empty cell for an unknown."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest

from msgspec import Struct

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.causes import CAUSES
from ddp_buckets_plugin.render.safe_text import plain
from ddp_buckets_plugin.schema.communication import StepTimes
from ddp_buckets_plugin.schema.comparison import Comparison
from ddp_buckets_plugin.schema.report import RunReport

_Row = list[object]

_OPERATION = ("name", "calls", "total_bytes", "avg_bytes", "total_latency_us", "avg_latency_us", "transfer_us")
_OPERATION_RATES = ("avg_transfer_us", "algbw_bytes_per_s", "busbw_bytes_per_s", "lower_bound")
_BUCKET = ("wrapper", "bytes", "wire_bytes", "dtype", "parameter_count", "as_predicted")
_RANK = ("rank", "file", "complete", "host", "gpu", "device_name", "batch_size", "overlap_pct")
_STEP = ("duration_us", "transfer_us", "wait_us")
_CAUSES = tuple(f"cause_{cause}_us" for cause in CAUSES)
_TENSORS = ("parameter_bytes", "gradient_bytes", "bucket_bytes", "optimizer_bytes")
_MEMORY = (*_TENSORS, "peak_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "total_bytes", "scope")
_FINDING = ("id", "severity", "title", "detail", "fix", "cost_us_per_step", "cost_bytes")
_METRIC = ("id", "label", "unit", "base", "run", "change", "change_pct", "noise", "verdict", "note", "notable")


def _fields(item: Struct | None, names: Iterable[str]) -> _Row:
    return [None if item is None else getattr(item, name) for name in names]


def _times(step: StepTimes | None) -> _Row:
    return [*_fields(step, _STEP), *(step and round(step.time_of(cause), 3) for cause in CAUSES)]


def _communication(run: RunReport) -> Iterator[_Row]:
    for rank in run.ranks:
        for operation in rank.communication:
            yield [rank.rank, *_fields(operation, _OPERATION + _OPERATION_RATES)]


def _buckets(run: RunReport) -> Iterator[_Row]:
    layout = run.buckets
    for index, (observed, predicted) in enumerate(zip_longest(layout.observed, layout.predicted)):
        members = observed.parameters if observed else ()
        names = " ".join(each.name or f"[{'x'.join(map(str, each.shape))}]" for each in members)
        yield [index, *_fields(observed, _BUCKET), *_fields(predicted, ["bytes"]), names]


def _ranks(run: RunReport) -> Iterator[_Row]:
    for rank in run.ranks:
        yield [*_fields(rank, _RANK), *_times(rank.typical_step), *_fields(rank.memory, _MEMORY)]


def _steps(run: RunReport) -> Iterator[_Row]:
    steady: dict[int | None, bool] = {step.number: step.steady for step in run.steps}
    for rank in run.ranks:
        for step in rank.steps:
            yield [rank.rank, step.step, steady.get(step.step), *_times(step), step.overlap_pct]


def _findings(run: RunReport) -> Iterator[_Row]:
    for finding in run.findings:
        yield [*_fields(finding, _FINDING), " ".join(map(str, finding.ranks))]


_TABLES: dict[str, tuple[tuple[str, ...], Callable[[RunReport], Iterator[_Row]]]] = {
    "communication": (("rank", *_OPERATION, *_OPERATION_RATES), _communication),
    "buckets": (("bucket", *_BUCKET, "predicted_bytes", "parameters"), _buckets),
    "ranks": ((*_RANK, *_STEP, *_CAUSES, *_MEMORY), _ranks),
    "steps": (("rank", "step", "steady", *_STEP, *_CAUSES, "overlap_pct"), _steps),
    "findings": ((*_FINDING, "ranks"), _findings),
}

TABLE_NAMES = tuple(_TABLES)


def table_csv(runs: Iterable[RunReport], table: str) -> bytes:
    if table not in _TABLES:
        raise UsageError(f"There is no table {table!r}. The tables are {', '.join(TABLE_NAMES)}.")
    header, rows = _TABLES[table]
    lines = ([run.name, *row, bool(run.simulated)] for run in runs for row in rows(run))
    return _csv(["run", *header, "simulated"], lines)


def comparison_csv(comparison: Comparison) -> bytes:
    return _csv(_METRIC, (_fields(metric, _METRIC) for metric in comparison.metrics))


def _csv(header: Iterable[str], rows: Iterable[_Row]) -> bytes:
    text = io.StringIO()
    # Quoting all text keeps a cell whole in spreadsheets that also split at semicolons.
    csv.writer(text).writerow(header)
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows([_cell(value) for value in row] for row in rows)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    """A spreadsheet runs a cell that opens like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
