"""One HTML file that holds the tab's own code and the answers that it would ask the server for."""

import base64
import hashlib
import html
import re
from collections.abc import Iterable
from importlib import resources

from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.render.json_text import encode_json
from ddp_buckets_plugin.render.responses import PAGE_ROOM_BYTES, comparison_responses, report_of, run_responses
from ddp_buckets_plugin.render.terminal import plain
from ddp_buckets_plugin.report.analysed import AnalysedRun
from ddp_buckets_plugin.schema.report import RunReport

#: What would end a script element early, or keep its real end from being seen.
_ENDS_SCRIPT = re.compile(r"<(?=/?script|!--)", re.IGNORECASE)

_PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title} - DDP Buckets</title>
</head>
<body>
<noscript>This report needs JavaScript. It makes no network request.</noscript>
<script type="application/json" id="ddp-buckets-data">{data}</script>
<script type="module">{script}</script>
</body>
</html>
"""


def runs_page(runs: Iterable[AnalysedRun | RunReport], run_count: int) -> bytes:
    """Takes the runs one at a time, so that only one run's traces need be in memory."""
    reports: list[RunReport] = []
    responses: list[bytes] = []
    for run in runs:
        reports.append(report_of(run))
        responses += run_responses(run, PAGE_ROOM_BYTES // run_count)
    responses += comparison_responses(reports, PAGE_ROOM_BYTES // 4)
    title = reports[0].name if len(reports) == 1 else counted(len(reports), "run")
    return _page(title, {"run": reports[0].name, "view": "overview"}, responses)


def comparison_page(base: AnalysedRun | RunReport, run: AnalysedRun | RunReport) -> bytes:
    before, after = report_of(base), report_of(run)
    sides = [run] if before.name == after.name else [run, base]
    responses = [response for side in sides for response in run_responses(side, PAGE_ROOM_BYTES // 2)]
    responses += comparison_responses([before, after], PAGE_ROOM_BYTES)
    initial = {"run": after.name, "base": before.name, "view": "compare"}
    return _page(f"{after.name} against {before.name}", initial, responses)


def _page(title: str, initial: dict[str, str], responses: list[bytes]) -> bytes:
    data = b'{"initial":%b,"responses":[%b]}' % (encode_json(initial), b",".join(responses))
    script = _ENDS_SCRIPT.sub(r"\\x3C", _bundle()) + "\n;globalThis.ddpBucketsRender();\n"
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    safe_data = data.replace(b"<", rb"\u003c").decode()
    return _PAGE.format(policy=policy, title=html.escape(plain(title)), data=safe_data, script=script).encode()


def _bundle() -> str:
    return (resources.files("ddp_buckets_plugin") / "static" / "index.js").read_text(encoding="utf-8")
