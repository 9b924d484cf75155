"""One small trace, saved or damaged in one way for each case."""

import codecs
import gzip
import json
import random
import re

import pytest

from ddp_buckets_plugin.readers.traces import reader
from ddp_buckets_plugin.readers.traces.sniff import HEAD_BYTES, may_be_trace
from tests.support.kineto import kineto_text
from tests.support.nccl_traces import SHAPES, Job, build_traces
from tests.support.traces import figures, read_data

DOCUMENT = build_traces(Job(steps=2, shapes=SHAPES[:3], profile_memory=True))[1]
TEXT = kineto_text(DOCUMENT)
CLEAN = figures(read_data(TEXT))


def swap(old, new):
    assert old in TEXT
    return TEXT.replace(old, new)


def named(name):
    return swap(b"aten::_foreach_add_", name)


def in_header(member):
    return swap(b'"schemaVersion": 1,', b'"schemaVersion": 1,\n  %b,' % member)


def in_args(member):
    return swap(b'"stream": 20,', b'"stream": 20, %b,' % member)


def problem_ids(trace):
    return [problem.id for problem in trace.problems]


SOUND = {
    "BOM": codecs.BOM_UTF8 + TEXT,
    "UTF-16": TEXT.decode().encode("utf-16"),
    "UTF-16 LE without a mark": TEXT.decode().encode("utf-16-le"),
    "UTF-16 BE without a mark": TEXT.decode().encode("utf-16-be"),
    "UTF-32": TEXT.decode().encode("utf-32"),
    "gzipped UTF-16": gzip.compress(TEXT.decode().encode("utf-16")),
    "CRLF": swap(b"\n", b"\r\n"),
    "blank lines around": b"\n \n" + TEXT + b"\n\n\x1a",
    "minified": json.dumps(DOCUMENT, separators=(",", ":")).encode(),
    "indented, sorted keys": json.dumps(DOCUMENT, indent="\t", sort_keys=True).encode(),
    "header after the events": json.dumps({"traceEvents": None} | DOCUMENT).encode(),
    "events shuffled": json.dumps(
        DOCUMENT | {"traceEvents": random.Random(1).sample(DOCUMENT["traceEvents"], len(DOCUMENT["traceEvents"]))}
    ).encode(),
    "gzip": gzip.compress(TEXT),
    "gzip members with padding": gzip.compress(TEXT[:3001]) + bytes(9) + gzip.compress(TEXT[3001:]) + bytes(5),
    "times as strings": re.sub(rb'("(?:ts|dur|pid|tid|correlation)": )([\d.]+)', rb'\1"\2"', TEXT),
    "sizes as decimals": re.sub(rb"(?<=\[\[)(\d+)", rb"\1.0", TEXT),
    "sizes as strings": re.sub(rb"(?<=\[\[)(\d+)", rb'"\1"', TEXT),
    "an inner traceEvents": in_header(b'"mine": {"traceEvents": [{"ts": 1}]}'),
    "structure in a name": named(rb"}, {\"ph\": [\\"),
    "an argument of another type": swap(b'"cbid": 211', b'"device": "cuda:0"').replace(
        b'"dtype"', b'"Seq": [], "dtype"'
    ),
}
REPAIRED = {
    "Windows path": named(rb"torch\nn\utils\clip.py(3): f"),
    "Windows folder": named(b"C:\\temp\\"),
    "Windows traceName": swap(b'"rank1.pt', rb'"C:\Users\me\rank1.pt'),
    "quotes": named(b'a "b" c'),
    "one quote": named(b'5" disk'),
    "a dictionary as a name": named(b'{"device": "cpu", "n": "1"}(0): <module>'),
    "control bytes": named(b"a\x00\x01\n\tb"),
    "invalid UTF-8": named(b"a\xff\xfe\xc3b"),
    "a lone surrogate": named(rb"a\ud800b"),
    "quotes in traceName": swap(b'"rank1.pt', b'"my "best" rank1.pt'),
    "quotes in a log": in_header(b'"WARNING": ["cannot open "a", giving up", "b\nc"]'),
    "quotes in metadata": in_header(b'"k": "say /"hi/""'),
    "a tab in metadata": in_header(b'"k": "a\tb"'),
    "invalid UTF-8 in metadata": in_header(b'"k": "\xff"'),
    **{
        f"bare {value}": in_args(b'"rate": ' + value.encode())
        for value in ("N/A", "inf", "-inf", "nan", "-nan(ind)", "NaN")
    },
    "no value": in_args(b'"Process Group Description": '),
    "no last value": swap(b'"default_pg"\n', b"  \n"),
    "no value in the header": swap(b'"pg_desc": "default_pg"', b'"pg_desc": '),
    "a comma after a key": swap(b"\n    }", b",\n    }"),
    "a comma after the last event": swap(b"}\n  ]", b"},\n  ]"),
    "a comma after the last key": swap(b'.json"\n}', b'.json",\n}'),
}


@pytest.fixture(params=[reader.BLOCK_BYTES, 701])
def _any_block_size(request, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", request.param)


@pytest.mark.usefixtures("_any_block_size")
@pytest.mark.parametrize("form", SOUND)
def test_sound_forms_read_as_if_clean_under_any_name(form):
    trace = read_data(SOUND[form], "EXPORT.GZ")

    assert may_be_trace("EXPORT.GZ", SOUND[form][:HEAD_BYTES])
    assert (figures(trace), trace.problems) == (CLEAN, ())


@pytest.mark.usefixtures("_any_block_size")
@pytest.mark.parametrize("fault", REPAIRED)
def test_known_faults_are_repaired_with_the_same_figures(fault):
    trace = read_data(REPAIRED[fault])

    assert (figures(trace), problem_ids(trace)) == (CLEAN, ["repaired"])


@pytest.mark.usefixtures("_any_block_size")
@pytest.mark.parametrize("wreck", [b'{"ph": "X", "name" 5 [[ }', b'{"name": {"a": 1}, "ts": 1}', b"null"])
def test_an_event_beyond_repair_costs_only_itself(wreck):
    trace = read_data(TEXT.replace(b"},\n  {", b"},\n" + wreck + b",\n  {", 1))

    assert (figures(trace), problem_ids(trace)) == (CLEAN, ["lost-events"])


def test_a_key_beyond_repair_does_not_cost_the_rank():
    trace = read_data(in_header(b'"k": 1 2 : : ]'))

    assert (trace.header.rank, problem_ids(trace)) == (1, ["lost-events"])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_file_is_named_and_gives_what_it_has(pack):
    data = pack(TEXT)
    trace = read_data(data[: len(data) * 87 // 100], "cut.json")

    assert (trace.complete, problem_ids(trace), trace.header.rank) == (False, ["truncated"], 1)
    assert "cut.json" in trace.problems[0].message
    assert 0 < len(trace.compute.start_us) < len(CLEAN["compute"]["start_us"])


@pytest.mark.parametrize("data", [TEXT[:-1], TEXT[:-10], TEXT[:-3000] + bytes(3000)], ids=["brace", "key", "zeros"])
def test_a_file_without_its_end_is_truncated(data):
    assert problem_ids(read_data(data)) == ["truncated"]


def test_a_wrong_checksum_makes_the_trace_incomplete(monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 4096)
    packed = gzip.compress(TEXT)
    trace = read_data(packed[:-8] + bytes(4) + packed[-4:])

    assert (trace.complete, problem_ids(trace)) == (False, ["corrupt"])


@pytest.mark.parametrize("lost", [{"ts": 0, "dur": 0}, {"dur": 0}], ids=["start and end", "end"])
def test_kernels_with_zero_timestamps_are_named_and_left_out(lost):
    events = [e | lost if e["name"].startswith("ncclDev") else e for e in DOCUMENT["traceEvents"]]
    trace = read_data(DOCUMENT | {"traceEvents": events})

    assert problem_ids(trace) == ["zero-timestamps"]
    assert [call.duration_us for call in trace.collectives] == [None] * 4
    assert figures(trace)["compute"] == CLEAN["compute"]


def test_a_legacy_export_gives_its_host_events_once():
    host = [{**event, "pid": "CPU functions", "args": {}} for event in DOCUMENT["traceEvents"] if "dur" in event]
    host = [
        {k: v for k, v in event.items() if k != "cat"}
        for event in host
        if event["cat"] in ("cpu_op", "user_annotation")
    ]
    trace = read_data(host + [{**event, "pid": "CUDA functions"} for event in host])

    assert problem_ids(trace) == ["legacy-export"]
    assert (len(trace.steps), len(trace.collectives), len(trace.gradients.tensor)) == (2, 4, 6)


@pytest.mark.parametrize(
    ("data", "problem", "words"),
    [
        (b"", "truncated", "is empty"),
        (gzip.compress(b""), "truncated", "is empty"),
        (TEXT[:200], "truncated", "before its first operator"),
        (b"\x1f\x8b" + bytes(range(99)), "unreadable", "damaged gzip"),
        (random.Random(0).randbytes(5000), "unreadable", "neither JSON"),
        (b'{"traceEvents": []}', "unreadable", "no PyTorch operators"),
    ],
    ids=["empty", "empty gzip", "header only", "bad gzip", "noise", "no events"],
)
def test_a_trace_with_nothing_in_it_is_named_with_the_cause(data, problem, words):
    name = "A.PT.TRACE.JSON"
    found = read_data(data, name)

    assert may_be_trace(name, data[:HEAD_BYTES])
    assert (found.id, found.file) == (problem, name)
    assert words in found.message
    # Under another name, only the profiler's own keys show that it was meant to be a trace.
    assert (read_data(data, "notes.txt") is None) == (b"deviceProperties" not in data)


@pytest.mark.parametrize("name", ["config.json", "a.pt.trace.json"])
@pytest.mark.parametrize("value", [{"lr": 0.1}, {}, [], [1, 2], [{"name": "a", "ts": 1, "dur": 2}]], ids=str)
def test_json_that_is_no_trace_is_ignored(name, value):
    assert read_data(value, name) is None


def test_another_profilers_trace_is_ignored():
    event = {"ph": "X", "pid": 701, "tid": 1, "ts": 5, "dur": 2, "name": "EagerExecute"}

    assert read_data({"displayTimeUnit": "ns", "traceEvents": [event]}, "host.trace.json.gz") is None


@pytest.mark.parametrize(
    ("name", "head", "expected"),
    [
        ("my_trace.json", b"", True),
        ("rank3.json.gz", gzip.compress(TEXT)[:12], True),
        ("x", b'[{"name": "aten::add", "ph": "X"', True),
        ("config.json", b"", False),
        ("trace_settings.json", b'{"lr": 0.1}', False),
        ("train.log", b'wrote {"traceEvents": []}', False),
        ("data.gz", gzip.compress(bytes(10**6)), False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sniffing(name, head, expected):
    assert may_be_trace(name, head) == expected
