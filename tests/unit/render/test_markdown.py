import re

import pytest
from markdown_it import MarkdownIt

from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.render.comparison_document import comparison_document
from ddp_buckets_plugin.render.markdown import to_markdown
from ddp_buckets_plugin.render.run_document import report_documents, run_document
from ddp_buckets_plugin.render.safe_text import plain
from ddp_buckets_plugin.review.comparison import compare_runs
from ddp_buckets_plugin.schema.report import Report, RunSummary
from tests.support.run_reports import HOSTILE_NAMES, bucket, finding, named_everywhere, run_report

GITHUB_COMMENT_LIMIT = 65_536
PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def documents(name):
    run = named_everywhere(name)
    base = run_report(name, buckets=[bucket((name, (10,)), (f"{name}2", (20,)))], settings={name: "other"})
    return [*report_documents(Report(runs=(run, run))), comparison_document(compare_runs(base, run))]


def structure(markdown):
    """Every token but text and code, with its raw HTML."""
    tokens = [each for token in PARSER.parse(markdown) for each in (token, *(token.children or ()))]
    kept = [token for token in tokens if token.type not in ("text", "code_inline", "inline")]
    return [(token.type, token.content) for token in kept]


def texts(markdown):
    inlines = [token for token in PARSER.parse(markdown) if token.type == "inline"]
    return ["".join(child.content for child in token.children if child.type == "text") for token in inlines]


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_a_name_adds_no_markup_and_reads_as_it_is(name):
    markdown = to_markdown(documents(name))

    assert structure(markdown) == structure(to_markdown(documents("harmless")))
    assert f"Run {plain(name)}" in [text.replace("\u200b", "") for text in texts(markdown)]
    assert not re.search(r"<(?!/?details|/?summary)|[\x00-\x09\x0b-\x1f\x7f-\x9f]", markdown)
    assert not re.search(r"@\w|#\d|GH-\d|:smile:|://|www\.", " ".join(texts(markdown)))


def test_the_verdict_and_findings_show_and_the_tables_are_folded():
    markdown = to_markdown([run_document(run_report(findings=(finding("straggler", fix="Call `f(a_b)`."),)))])

    shown, _, folded = markdown.partition("<details>")
    assert "**Two all-reduces per step.**" in shown
    assert "Call `f(a_b)`." in shown
    assert "| gloo:all_reduce | 4 | 3.9 KiB | 1,000 B | 800 µs | 200 µs | 400 µs | 100 µs |" in folded


def test_a_thousand_ranks_and_buckets_make_a_short_comment():
    problems = tuple(Problem("repaired", f"rank{rank}.json", "A quote was escaped.") for rank in range(1024))
    run = run_report(rank_count=1024, buckets=[bucket((size,)) for size in range(1, 1000)], problems=problems)

    markdown = to_markdown([run_document(run)])

    assert len(markdown) < 8000
    assert "1,012 more problems" in markdown
    assert "| all 1,024 | 100 ms |" in markdown


def test_hundreds_of_runs_fit_with_the_worst_first_and_every_fold_closed():
    runs = [run_report(f"run{number}") for number in range(400)]
    runs.append(run_report("bad", findings=(finding("straggler"),), summary=RunSummary(worst_severity="warning")))

    markdown = to_markdown(report_documents(Report(runs=tuple(runs))))

    assert len(markdown) < GITHUB_COMMENT_LIMIT
    assert re.findall(r"### Run (\w+)", markdown)[:2] == ["bad", "run0"]
    assert markdown.count("<details>") == markdown.count("</details>")
    assert markdown.splitlines()[-1].startswith("*Cut short")


def test_enormous_names_still_fit():
    markdown = to_markdown(documents("<@" * 50_000))

    assert "Problems with the evidence" in markdown
    assert len(markdown) < GITHUB_COMMENT_LIMIT
