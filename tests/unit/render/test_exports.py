import base64
import hashlib
import json
import re

import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.render import html_page
from ddp_buckets_plugin.render.exports import export
from ddp_buckets_plugin.render.html_page import run_responses
from ddp_buckets_plugin.render.safe_text import encode_json, plain
from ddp_buckets_plugin.report.queries import answer
from tests.support.exported_page import ExportedPage
from tests.support.nccl_traces import Job, write_run
from tests.support.run_reports import HOSTILE_NAMES, named_everywhere, run_report


@pytest.fixture(scope="module")
def analysed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs") / "run"
    write_run(folder, Job(profile_memory=True))
    return load_run(str(folder), LoadOptions())


def test_the_page_answers_as_the_server_would(analysed):
    page = ExportedPage(export("html", analysed).body)

    for response in page.data["responses"]:
        assert response["body"] == json.loads(encode_json(answer(response["route"], analysed, response["params"])))
    asked = {(each.get("rank"), each.get("step")) for each in page.requests("timeline")}
    assert asked == {(rank, step) for rank in (None, "0", "1") for step in (None, "5", "6", "7")}
    caps = {each.get("cap") for each in page.requests("plan")}
    assert caps == {
        None,
        "default",
        *(f"{point['bucket_cap_mb']:g}" for point in page.answer("plan", run="run")["curve"]),
    }
    assert len(caps) > 5


def test_details_stop_when_their_room_is_used_up(analysed):
    report, *details = run_responses(analysed, room_bytes=30_000)

    assert json.loads(report)["route"] == "run"
    assert sum(map(len, details[:-1])) < 30_000 <= sum(map(len, details))


def test_a_page_on_a_thousand_ranks_holds_only_some():
    page = ExportedPage(html_page.runs_page([run_report(rank_count=1024)], 1))

    assert len(page.answer("run", run="run")["ranks"]) == 32


def test_the_policy_allows_the_one_script_and_no_request():
    page = ExportedPage(html_page.runs_page([run_report()], 1))

    policy = next(each["content"] for _, each in page.elements if each.get("http-equiv") == "Content-Security-Policy")
    digest = base64.b64encode(hashlib.sha256(page.texts["module"].encode()).digest()).decode()
    sources = {source for directive in policy.split(";") for source in directive.split()[1:]}
    assert policy.startswith("default-src 'none';")
    assert sources == {"'none'", f"'sha256-{digest}'", "'unsafe-inline'", "data:"}


def test_text_in_the_bundle_cannot_end_its_script(monkeypatch):
    monkeypatch.setattr(html_page, "_bundle", lambda: 'let a = "<!--<script></SCRIPT>", b = 1 < 2 // end')

    script = ExportedPage(html_page.runs_page([run_report()], 1)).texts["module"]

    assert script.startswith('let a = "\\x3C!--\\x3Cscript>\\x3C/SCRIPT>", b = 1 < 2 // end\n')


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_a_name_stays_data_in_the_page(name):
    page = ExportedPage(html_page.comparison_page(run_report("base"), named_everywhere(name)))

    harmless = ExportedPage(html_page.comparison_page(run_report("base"), named_everywhere("harmless")))
    assert page.elements == harmless.elements
    assert "<" not in page.texts["application/json"]
    assert page.texts["title"] == f"{plain(name)} against base - DDP Buckets"
    assert page.answer("run", run=page.data["initial"]["run"])["name"] == name.replace("\udc80", "\\udc80")


@pytest.mark.parametrize("name", [*HOSTILE_NAMES, "../../etc/passwd", "日本", "x" * 1000])
def test_a_file_name_is_fit_for_a_header(analysed, name):
    named = replace(analysed, report=named_everywhere(name))

    assert re.fullmatch(r"ddp-buckets-[A-Za-z0-9_-]{1,130}\.csv", export("csv", named, named).file_name)


@pytest.mark.parametrize(
    ("format", "with_base", "table", "file_name", "start"),
    [
        ("json", False, None, "ddp-buckets-resume-run-2-24181b9f.json", b'{"schema":2,"runs":['),
        ("json", True, None, "ddp-buckets-resume-run-2-24181b9f-vs-run.json", b'{"schema":2,"base":"run"'),
        ("markdown", False, "ranks", "ddp-buckets-resume-run-2-24181b9f.md", b"### Run"),
        ("csv", False, None, "ddp-buckets-resume-run-2-24181b9f-communication.csv", b"run,rank,name,calls"),
        ("csv", True, None, "ddp-buckets-resume-run-2-24181b9f-vs-run.csv", b"id,label"),
        ("csv", True, "ranks", "ddp-buckets-resume-run-2-24181b9f-vs-run-ranks.csv", b"run,rank,file"),
    ],
)
def test_each_format_has_its_name_and_contents(analysed, format, with_base, table, file_name, start):
    run = replace(analysed, report=replace(analysed.report, name="résumé/run [2]"))

    exported = export(format, run, analysed if with_base else None, table)

    assert (exported.file_name, exported.body[: len(start)]) == (file_name, start)


def test_an_unknown_format_lists_the_real_ones(analysed):
    with pytest.raises(UsageError, match="html, markdown, json, csv"):
        export("pdf", analysed)
