import json
import subprocess
import sys

import pytest

from ddp_buckets_plugin.model.record import Record
from ddp_buckets_plugin.model.trace import CPU, NO_SIZE, Device, ProcessGroup, RankList
from ddp_buckets_plugin.records.codec import encode_record
from tests.support.kineto import BASE_NS, Events
from tests.support.nccl_traces import Job, Rank, build_traces, write_run
from tests.support.traces import read_data


def with_header(name="a.pt.trace.json", **header):
    events = Events(pid=321)
    events.operator("aten::add")
    return read_data(events.document(**header), name)


def test_the_header_tells_who_wrote_the_trace():
    own = Rank(host="b", pid=77, gpu_name="T4", gpu_bytes=16)
    header = read_data(build_traces(Job(first_step=0, ranks={1: own}))[1]).header

    assert (header.rank, header.world_size, header.backend, header.host, header.pid) == (1, 2, "nccl", "b", 77)
    assert header.devices == (Device(0, "T4", 16), Device(1, "T4", 16))
    assert header.groups == (ProcessGroup("0", 2, RankList.of((0, 1))),)
    assert header.origin_ns == BASE_NS + 4 * 10**15
    assert header.simulated


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        ({"rank": "3", "world_size": "8"}, (3, 8)),
        ({"rank": 3, "world_size": [], "pg_config": 5}, (3, None)),
        ({"rank": -1, "world_size": -1}, (None, None)),
        ({"rank": 9, "world_size": 2}, (9, None)),
        ("none", (None, None)),
    ],
)
def test_a_bad_value_costs_only_itself(info, expected):
    header = with_header(distributedInfo=info, deviceProperties={"a": 1}).header

    assert (header.rank, header.world_size) == expected


@pytest.mark.parametrize(
    ("name", "host"), [("x/gpu_a_321.17.pt.trace.json.gz", "gpu_a"), ("rank_3.17.pt.trace.json", None)]
)
def test_torchs_own_file_name_gives_the_host(name, host):
    assert with_header(name).header.host == host


@pytest.mark.parametrize(
    ("base_ns", "whole_us", "quote"),
    [(BASE_NS, 4458676524670, ""), (0, 1712195495519689, ""), (0, 1712195495519689, '"')],
)
def test_nanoseconds_survive_in_every_spelling_of_time(base_ns, whole_us, quote):
    events = ",".join(
        f'{{"cat": "cpu_op", "name": "aten::add", "ts": {quote}{whole_us}.{ns}{quote}, "dur": 0.001}}'
        for ns in ("047", "502")
    )
    trace = read_data(f'{{"traceEvents": [{events}], "baseTimeNanoseconds": {base_ns}}}'.encode())

    assert trace.compute.start_us.tolist() == [0.047, 0.502]
    assert trace.header.origin_ns == base_ns + 1000 * whole_us


def test_time_from_the_profilers_start_has_no_wall_clock():
    assert read_data([{"cat": "cpu_op", "name": "aten::add", "ts": 25501, "dur": 1}]).header.origin_ns is None


def test_memory_events_of_both_dialects():
    events = Events(zero_us=0)
    events.now_us = 5
    events.memory(-512, 1024, 2048, device=1)
    old = {"ph": "i", "name": "[memory]", "ts": 2, "args": {"Device Type": 0, "Device Id": -1, "Bytes": 4}}
    found = read_data([*events.all(), old]).allocations

    assert (found.time_us.tolist(), found.size_bytes.tolist(), found.device.tolist()) == ([0, 3], [4, -512], [CPU, 1])
    assert (found.allocated_bytes.tolist(), found.reserved_bytes.tolist()) == ([NO_SIZE, 1024], [NO_SIZE, 2048])


def test_the_record_is_read():
    record = Record(torch_version="2.13.0", batch_size=5)

    assert with_header(ddp_buckets=json.loads(encode_record(record))).record == record


@pytest.mark.parametrize("value", [{"v": 1, "pb": "!"}, {"v": 99, "pb": ""}, "text", None])
def test_a_bad_record_costs_only_the_record(value):
    trace = with_header(ddp_buckets=value)

    assert (trace.record, [problem.id for problem in trace.problems], trace.complete) == (None, ["bad-record"], True)


def test_sniffing_needs_no_numpy_and_a_plain_trace_no_protobuf(tmp_path):
    script = """
import sys
import ddp_buckets_plugin.readers.traces.sniff
assert "numpy" not in sys.modules
from ddp_buckets_plugin.readers.traces.reader import read_trace
assert read_trace(open(sys.argv[1], "rb"), "a").steps
assert "google.protobuf" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script, write_run(tmp_path)[0]], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
