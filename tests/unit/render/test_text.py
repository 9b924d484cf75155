import io
import re

import pytest
from msgspec.structs import replace
from rich.console import Console

from ddp_buckets_plugin.render.comparison_document import comparison_document
from ddp_buckets_plugin.render.run_document import report_documents
from ddp_buckets_plugin.render.safe_text import plain
from ddp_buckets_plugin.render.text import print_text
from ddp_buckets_plugin.review.comparison import compare_runs
from ddp_buckets_plugin.schema.communication import CauseTime
from ddp_buckets_plugin.schema.ending import Ending
from ddp_buckets_plugin.schema.findings import Finding
from ddp_buckets_plugin.schema.report import Report
from tests.support.run_reports import HOSTILE_NAMES, bucket, memory, named_everywhere, operation, run_report, step_times


def printed(documents, width=120, colour=False):
    # This console would obey markup, to show that no name reaches it as a string.
    console = Console(
        file=io.StringIO(), width=width, force_terminal=colour, color_system="standard" if colour else None
    )
    print_text(console, documents)
    return console.file.getvalue()


def report_text(*runs, **options):
    return printed(report_documents(Report(runs=runs)), **options)


def row(text, first_cell):
    rows = (re.split(r"\s{2,}", line.strip()) for line in text.splitlines())
    return next(cells for cells in rows if cells[0] == first_cell)


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_a_name_shows_as_text_and_controls_nothing(name):
    run = named_everywhere(name)
    comparison = comparison_document(compare_runs(run_report(settings={name: "other"}), run))

    text = report_text(run, run, colour=True) + printed([comparison], colour=True)

    without_our_styles = re.sub(r"\x1b\[[\d;]*m", "", text)
    assert f"Run {plain(name)}" in without_our_styles
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e\ud800-\udfff]", without_our_styles)
    assert "\x1b[31mred" not in text


@pytest.mark.parametrize("width", [80, 120])
def test_the_eight_columns_fit_with_no_number_broken(width):
    large = {"calls": 2020, "total_bytes": 8_965_794_640, "avg_bytes": 896_579_464, "total_latency_us": 126_555.0}
    run = run_report(rank={"communication": (operation("nccl:_reduce_scatter_base", **large),)})

    text = report_text(run, width=width)

    assert max(map(len, text.splitlines())) <= width
    assert re.search(r"2,020 +8,550.4 MiB +855 MiB +127 ms +200 µs +400 µs +100 µs", text)
    assert "nccl:_reduce_scatter_base" in text
    assert not re.search(r" $", text, re.MULTILINE)


def test_a_bucket_that_differs_shows_both_sizes():
    run = run_report(buckets=[bucket((10,)), replace(bucket((1000,)), as_predicted=False)])
    predicted = (bucket((10,)), bucket((600,)), bucket((400,)))
    run = replace(run, buckets=replace(run.buckets, predicted=predicted, agreement="mismatch"))

    text = report_text(run)

    assert row(text, "0")[3:5] == ["40", "same"]
    assert row(text, "1")[3:5] == ["4,000", "2,400"]
    assert row(text, "2")[1:3] == ["none", "1,600"]


def test_an_unknown_is_no_zero_and_its_reason_is_given_once():
    unsized = operation(total_bytes=None, avg_bytes=None, unknown=dict.fromkeys(["total_bytes", "avg_bytes"], "Why."))

    text = report_text(run_report(rank={"communication": (unsized,)}))

    assert row(text, "gloo:all_reduce")[1:4] == ["4", "?", "?"]
    assert text.count("Why.") == 1


def test_many_ranks_show_their_spread_and_outliers():
    run = run_report(rank_count=500)
    ranks = list(run.ranks)
    ranks[123] = replace(ranks[123], typical_step=step_times(None, 300e3))
    ranks[456] = replace(ranks[456], memory=memory(700))

    text = report_text(replace(run, ranks=tuple(ranks), notable_ranks=(123, 456)))

    assert [row(text, label)[1] for label in ("median", "maximum", "123")] == ["100 ms", "300 ms", "300 ms"]
    assert row(text.partition("\nMemory\n")[2], "456")[-1] == "700 MiB"
    assert len(text.splitlines()) < 50


def test_a_simulated_run_is_labelled_in_the_list_and_on_top():
    text = report_text(run_report("real"), run_report("fake", simulated="All GPU times are made up."))

    assert "fake (simulated)" in text
    assert text.partition("Run fake")[2].splitlines()[2] == "- Simulated: All GPU times are made up."


def test_compute_is_the_same_in_the_table_of_ranks_and_in_that_of_causes():
    causes = (CauseTime("compute", "forward", 82_000, None), CauseTime("transfer", "backward", 10_000, None))
    step = replace(step_times(None, 100_000), causes=(*causes, CauseTime("host", "input", 8000, None)))

    text = report_text(run_report(rank={"typical_step": step})).partition("Time in the mean step")[2]

    assert row(text, "0")[1:6] == ["100 ms", "82.0 ms", "10.0 ms", "0 µs", "8.0 ms"]
    assert row(text, "compute")[2] == "82.0 ms"


@pytest.mark.parametrize(("status", "heading"), [("finished", "How it ended"), ("running", "Where it waits")])
def test_only_a_job_that_has_not_ended_is_said_to_wait(status, heading):
    words = dict.fromkeys(("title", "detail", "fix"), "Words.")
    warning = Finding(id="hang", severity="warning", view="overview", **words)
    run = run_report(ending=Ending(status=status, cause="calls_differ"), findings=(warning,))

    assert re.findall("How it ended|Where it waits", report_text(run)) == [heading]
