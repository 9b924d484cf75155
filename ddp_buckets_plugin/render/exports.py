"""A run, or a comparison, as a file to download."""

import re
import unicodedata
import zlib

from msgspec import Struct

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.render.comparison_document import comparison_document
from ddp_buckets_plugin.render.csv_tables import comparison_csv, table_csv
from ddp_buckets_plugin.render.html_page import comparison_page, runs_page
from ddp_buckets_plugin.render.markdown import to_markdown
from ddp_buckets_plugin.render.run_document import run_document
from ddp_buckets_plugin.render.safe_text import encode_json
from ddp_buckets_plugin.report.queries import WHAT_IF_KEYS, AnalysedRun, Params, name_as_base, renamed
from ddp_buckets_plugin.review.comparison import compare_runs
from ddp_buckets_plugin.schema.report import Report

#: The file's extension and media type.
_FORMATS = {
    "html": ("html", "text/html; charset=utf-8"),
    "markdown": ("md", "text/markdown; charset=utf-8"),
    "json": ("json", "application/json"),
    "csv": ("csv", "text/csv; charset=utf-8"),
}
_LONGEST_NAME = 60
_KEPT_IN_A_PAGE = ("view", "rank", "step", "bucket", "call", "cause", *WHAT_IF_KEYS)


class Export(Struct, frozen=True):
    #: Only ASCII letters, digits, dots, hyphens and underscores, so it can stand in a header as it is.
    file_name: str
    media_type: str
    body: bytes


def export(
    format: str,
    analysed: AnalysedRun,
    base: AnalysedRun | None = None,
    table: str | None = None,
    place: Params | None = None,
) -> Export:
    """With a base it is the comparison, and a CSV table has the rows of both runs. A page opens at ``place``."""
    if format not in _FORMATS:
        raise UsageError(f"There is no format {format!r}. The formats are {', '.join(_FORMATS)}.")
    extension, media_type = _FORMATS[format]
    if format != "csv":
        table = None
    elif base is None:
        table = table or "communication"
    if base and base.report.name == analysed.report.name:
        base = renamed(base, name_as_base(base.report))
    body = _comparison(format, base, analysed, table) if base else _run(format, analysed, table, place or {})
    parts = ["ddp-buckets", analysed.report.name, base and f"vs-{base.report.name}", table]
    return Export(f"{'-'.join(_slug(part) for part in parts if part)}.{extension}", media_type, body)


def _run(format: str, run: AnalysedRun, table: str | None, place: Params) -> bytes:
    if table:
        return table_csv([run.report], table)
    if format == "html":
        return runs_page([run], 1, {key: place[key] for key in _KEPT_IN_A_PAGE if place.get(key)})
    if format == "json":
        return encode_json(Report(runs=(run.report,)))
    return to_markdown([run_document(run.report)]).encode()


def _comparison(format: str, base: AnalysedRun, run: AnalysedRun, table: str | None) -> bytes:
    if table:
        return table_csv([base.report, run.report], table)
    if format == "html":
        return comparison_page(base, run)
    comparison = compare_runs(base.report, run.report)
    if format == "csv":
        return comparison_csv(comparison)
    if format == "json":
        return encode_json(comparison)
    return to_markdown([comparison_document(comparison)]).encode()


def _slug(name: str) -> str:
    unaccented = "".join(each for each in unicodedata.normalize("NFKD", name) if not unicodedata.combining(each))
    slug = "-".join(re.findall(r"[A-Za-z0-9_]+", unaccented))[-_LONGEST_NAME:].strip("-") or "run"
    # Names that differ only in what was dropped must not share a file.
    return slug if name.isascii() else f"{slug}-{zlib.crc32(name.encode(errors='replace')):08x}"
