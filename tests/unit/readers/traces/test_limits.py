import gzip
import json
import os
import subprocess
import sys

import pytest

from ddp_buckets_plugin.model.trace import Trace
from tests.support.kineto import Events
from tests.support.traces import read_data

START = b'{"traceEvents": ['
OPERATOR = b'{"ph": "X", "cat": "cpu_op", "name": "aten::add", "pid": 1, "tid": 1, "ts": 1, "dur": 1},'

#: The start of each file, what follows it for 1 GiB, and words of the refusal.
ENDLESS = {
    "blanks": (b"", b" ", "inflates"),
    "events": (START, OPERATOR, "inflates"),
    "empty events": (START, b"{},", "inflates"),
    "string": (START + b'{"name": "', b"}", "inflates"),
    "numbers": (START + b'{"args": [', b"0,", "inflates"),
    "arrays": (START + b'{"args": ', b"[", "nested"),
}
CAPPED_READER = """
import resource, sys
from ddp_buckets_plugin.readers.traces.reader import read_trace
resource.setrlimit(resource.RLIMIT_DATA, (500 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
problem = read_trace(open(sys.argv[1], "rb"), "big.json")
print(problem.id, problem.message)
"""
needs_caps = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")


def read_under_caps(path):
    command, env = [sys.executable, "-c", CAPPED_READER, path], os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout


def one_operator(args):
    events = Events()
    events.operator("torch::autograd::AccumulateGrad", args=args)
    events.operator("aten::add")
    return events.document()


@needs_caps
@pytest.mark.parametrize("kind", ENDLESS)
def test_a_gzip_bomb_is_refused_under_caps_on_memory_and_time(kind, tmp_path):
    start, filler, words = ENDLESS[kind]
    path = tmp_path / "bomb"
    path.write_bytes(gzip.compress(start) + gzip.compress(filler * ((4 << 20) // len(filler))) * 256)

    refusal = read_under_caps(path)

    assert refusal.startswith("over-limit big.json was not read")
    assert words in refusal or "64 MiB" in refusal


@needs_caps
def test_an_endless_string_is_refused_under_caps(tmp_path):
    path = tmp_path / "endless"
    with path.open("wb") as file:
        file.write(START + b'{"name": "')
        file.writelines([b"a" * (1 << 20)] * 70)

    assert "longer than the limit of 64 MiB (`--max-event-mib`)" in read_under_caps(path)


@pytest.mark.parametrize(
    ("limit", "passes", "fails"), [("trace_bytes", 11_000, 10_000), ("event_bytes", 11_000, 8_000)]
)
def test_a_size_limit_can_be_raised(limit, passes, fails):
    document = one_operator({"note": "x" * 10_000})

    assert isinstance(read_data(document, **{limit: passes}), Trace)
    assert read_data(document, **{limit: fails}).id == "over-limit"


@pytest.mark.parametrize("place", ["first event", "last event", "header"])
def test_nesting_is_refused_just_past_the_limit(place):
    def nested(depth):
        document = one_operator({"brackets in a string": "[" * 99})
        if place == "header":
            return {"x": json.loads("[" * (depth - 1) + "]" * (depth - 1)), **document}
        event = document["traceEvents"][0 if place == "first event" else -1]
        event["args"]["x"] = json.loads("[" * (depth - 4) + "]" * (depth - 4))
        return document

    assert isinstance(read_data(nested(64)), Trace)
    assert "64 levels" in read_data(nested(65)).message
    assert isinstance(read_data(nested(65), nesting=65), Trace)


@pytest.mark.parametrize(
    "shape", [[10**9, 10**9], [0, 10**30], [1] * 65, [2] * 400_000], ids=lambda shape: f"{len(shape)} sizes"
)
def test_an_absurd_shape_is_refused(shape):
    problem = read_data(one_operator({"Input Dims": [shape], "Input type": ["float"]}))

    assert (problem.id, "cannot be real" in problem.message) == ("over-limit", True)


def test_a_huge_but_real_shape_is_read():
    assert (
        read_data(one_operator({"Input Dims": [[10**9, 128]], "Input type": ["float"]})).tensors[0].size_bytes == 512e9
    )


@pytest.mark.parametrize("key", ["world_size", "rank"])
def test_an_absurd_job_is_refused(key):
    assert read_data({"distributedInfo": {key: 10**12}, **one_operator({})}).id == "over-limit"
    assert isinstance(read_data({"distributedInfo": {key: 100_000}, **one_operator({})}), Trace)
