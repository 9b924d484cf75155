"""Every figure of every export equals the tab's, which is what the server's routes answer."""

import csv
import io
import json
import random

import pytest

from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.model.units import format_bytes, format_count, format_time
from ddp_buckets_plugin.render.exports import export
from ddp_buckets_plugin.render.safe_text import encode_json
from ddp_buckets_plugin.report.queries import answer
from ddp_buckets_plugin.review.comparison import compare_runs
from tests.support.exported_page import ExportedPage
from tests.support.nccl_traces import write_run
from tests.support.synthetic_runs import random_job
from tests.unit.review.test_mirror import EXAMPLES

FORMATS = {
    "us": format_time,
    "bytes": format_bytes,
    "per_s": format_count,
    "pct": "{:.1f}%".format,
    "count": "{:,.0f}".format,
}


@pytest.fixture(scope="module", params=[0, 1, 2, "vgg16"])
def runs(request, tmp_path_factory):
    """A base and a run."""
    folders = [EXAMPLES / "vgg16-cap25-views", EXAMPLES / "vgg16"]
    if request.param != "vgg16":
        chance, logdir = random.Random(request.param), tmp_path_factory.mktemp("logs")
        folders = [write_run(logdir / name, random_job(chance))[0].parent for name in ("base", "run")]
    return [load_run(str(folder), LoadOptions()) for folder in folders]


def in_tab(route, run, **params):
    return json.loads(encode_json(answer(route, run, params)))


def csv_rows(body):
    return list(csv.DictReader(io.StringIO(body.decode(), newline="")))


def markdown_rows(body):
    lines = (line for line in body.decode().splitlines() if line.startswith("| "))
    return [[cell.strip("* ") for cell in line[1:-1].split("|")] for line in lines]


def times_of(step):
    sums = dict.fromkeys((f"cause_{one['cause']}_us" for one in step["causes"]), 0)
    for one in step["causes"]:
        sums[f"cause_{one['cause']}_us"] += one["us"]
    return step | sums


def peak_of(rank):
    return (rank["memory"]["at_peak"] or {}).get("bytes")


def test_the_tables_of_a_run(runs):
    _, run = runs
    tab = in_tab("run", run)
    ranks, layout = tab["ranks"], tab["buckets"]
    expected = {
        "communication": [rank | row for rank in ranks for row in rank["communication"]],
        "buckets": [
            one | {"bucket": index, "predicted_bytes": layout["predicted"][index]["bytes"]}
            for index, one in enumerate(layout["observed"])
        ],
        "ranks": [
            times_of(rank["typical_step"]) | rank["memory"] | rank | {"peak_bytes": peak_of(rank)} for rank in ranks
        ],
        "steps": [rank | times_of(step) for rank in ranks for step in rank["steps"]],
        "findings": tab["findings"],
    }

    for table, items in expected.items():
        for row, item in zip(csv_rows(export("csv", run, table=table).body), items, strict=True):
            for column in row.keys() - {"run", "simulated", "steady", "parameters", "ranks"}:
                value = item.get(column, 0) if column.startswith("cause_") else item[column]
                if type(value) in (int, float):
                    assert float(row[column]) == pytest.approx(value, abs=1e-3, rel=0), (table, column)
                else:
                    assert row[column] == ("" if value is None else str(value)), (table, column)
    assert json.loads(export("json", run).body)["runs"] == [tab]


def test_the_markdown_of_a_run(runs):
    _, run = runs
    tab, rows = in_tab("run", run), markdown_rows(export("markdown", run).body)

    def has_row(first, *cells):
        return any(row[0] in (first, f"all {len(tab['ranks'])}") and set(cells) <= set(row) for row in rows)

    for rank in tab["ranks"]:
        step, held = times_of(rank["typical_step"]), rank["memory"]
        sizes = filter(None, (peak_of(rank), held["total_bytes"], held["parameter_bytes"], held["bucket_bytes"]))
        assert has_row(str(rank["rank"]), *map(format_time, (step["duration_us"], step["cause_compute_us"])))
        assert has_row(str(rank["rank"]), *map(format_bytes, sizes))
    for index, bucket in enumerate(tab["buckets"]["observed"]):
        assert has_row(str(index), format_bytes(bucket["bytes"]), f"{bucket['bytes']:,}")


def test_the_exports_of_a_comparison(runs):
    base, run = runs
    tab = json.loads(encode_json(compare_runs(base.report, run.report)))
    written = {row[0]: row[1:3] for row in markdown_rows(export("markdown", run, base).body)}

    assert json.loads(export("json", run, base).body) == tab
    for row, metric in zip(csv_rows(export("csv", run, base).body), tab["metrics"], strict=True):
        assert row == {column: "" if metric[column] is None else str(metric[column]) for column in row}
        if None not in (figures := (metric["base"], metric["run"])):
            assert written[metric["label"]] == list(map(FORMATS[metric["unit"]], figures))


def test_a_page_keeps_its_what_if(runs):
    _, run = runs
    what_if = {"cap": "7", "views": "1", "link": "3", "batch": "16"}

    page = ExportedPage(export("html", run, place={"view": "plan", "format": "html", **what_if}).body)

    assert page.data["initial"] == {"run": run.report.name, "view": "plan", **what_if}
    assert page.answer("plan", run=run.report.name, **what_if) == in_tab("plan", run, **what_if)
    assert page.answer("run", run=run.report.name) == in_tab("run", run)
