import json
import os
import pickle
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.readers.plain_pickle import load_plain
from ddp_buckets_plugin.readers.snapshot import read_snapshot
from tests.support.command_line import ddp_buckets, flowing
from tests.support.crashes import finding_of, pickled, report_on, snapshot, write_files
from tests.support.logdirs import Job, file_problems, only_report
from tests.support.shared import DATA, needs_shared

LEAVES = (
    st.none() | st.booleans() | st.integers(-(1 << 70), 1 << 70) | st.floats(allow_nan=False) | st.text(max_size=300)
)
PLAIN = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=15,
)


@settings(max_examples=40)
@given(PLAIN, st.integers(2, 5))
def test_plain_data_loads_as_python_loads_it_with_lists_for_tuples(value, protocol):
    assert load_plain(pickle.dumps([value, value], protocol), 64) == json.loads(json.dumps([value, value]))


def test_snapshots_are_ranks_side_by_side_with_their_lines(tmp_path):
    report = report_on(tmp_path, {"rank0.pickle": pickled(), "memory.rank1.pkl": pickled(activation_mib=500, device=1)})

    peak = report.ranks[1].memory.at_peak
    assert (report.traced, [rank.memory.peak_allocated_bytes / MIB for rank in report.ranks]) == (False, [500, 700])
    assert {part.category: part.bytes / MIB for part in peak.parts} == {
        "parameters": 100,
        "gradients": 100,
        "activations": 500,
    }
    assert {(group.line, group.operator) for group in peak.blocks} == {
        ("net.py:40", "forward"),
        ("train.py:12", "_apply"),
        (None, "MmBackward0"),
    }
    assert "200 MiB above rank 0's, and the largest difference is 200 MiB of activations" in report.verdict
    assert report.findings == ()


def test_among_python_stacks_a_block_without_one_is_of_the_backward_pass(tmp_path):
    whole = snapshot()
    whole["device_traces"][0][3]["frames"] = []

    peak = report_on(tmp_path, {"rank0.pickle": pickle.dumps(whole)}).ranks[0].memory.at_peak

    assert (peak.phase, [part.category for part in peak.parts]) == (
        "backward",
        ["parameters", "gradients", "activations"],
    )


def test_a_history_that_lost_its_start_still_counts_the_older_blocks():
    whole = snapshot()
    whole["device_traces"][0][:3] = []

    assert read_snapshot(pickle.dumps(whole), "a.pickle", 0, Limits()).peak_allocated_bytes == 500 * MIB


@pytest.mark.parametrize(("unused_mib", "ids"), [(20, ["out-of-memory"]), (400, ["out-of-memory", "fragmentation"])])
def test_a_failure_in_a_snapshot_is_a_finding_with_the_largest_line(tmp_path, unused_mib, ids):
    report = report_on(tmp_path, {"oom-rank3.pickle": pickled(failure=(256, 10), unused_mib=unused_mib)})

    assert [finding.id for finding in report.findings] == [ids[0], "crash", *ids[1:]]
    assert (report.findings[0].ranks, "`net.py:40` held the most: 300 MiB" in report.findings[0].detail) == ((3,), True)


def test_a_failure_that_the_job_survived_is_none(tmp_path):
    survived = snapshot(failure=(256, 10))
    survived["device_traces"][0].append({"action": "alloc", "addr": 300 * MIB, "size": MIB})

    assert report_on(tmp_path, {"rank0.pickle": pickle.dumps(survived)}).findings == ()


def test_the_launchers_snapshot_tells_of_the_failure_without_a_history(tmp_path):
    data = pickle.dumps({"segments": snapshot()["segments"], "device_traces": [[]]})

    assert finding_of(report_on(tmp_path, {"oom-rank0.pickle": data}), "out-of-memory").severity == "critical"


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_a_pickle_that_names_a_class_is_refused_and_nothing_in_it_runs(tmp_path, protocol):
    data = pickle.dumps({"segments": [Trap(tmp_path / "ran")]}, protocol)

    finished = ddp_buckets("report", write_files(tmp_path / "run", {"rank0.pickle": data}))

    assert (finished.status, (tmp_path / "ran").exists()) == (2, False)
    assert ("rank0.pickle was refused: the pickle names a class" if protocol else "is no pickle") in flowing(
        finished.stderr
    )
    pickle.loads(data)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pickled()[:-40], "cut short"),
        (b"\x80\x04}r\xff\xff\xff\x7f.", "damaged"),
        (b"\x80\x04\x8d" + bytes([255] * 7) + b"\x7f.", "cut short"),
        (b"\x80\x04})" + b"\x85" * 5000 + b"Ns.", "keys"),
        (b"\x80\x04" + b"(" * 100, "nested"),
        (b"\x80\x04" + b"}" * 200_000, "containers"),
        (pickle.dumps({"segments": [{"total_size": 1, "blocks": [{"size": 1}] * 3000}] * 3000}), "repeat"),
        (pickle.dumps({"segments": [{"total_size": "1", "blocks": []}]}), "`total_size`"),
    ],
    ids=["cut", "huge memo", "huge string", "deep key", "deep marks", "containers", "references", "text for a size"],
)
def test_a_damaged_or_hostile_pickle_is_named_with_its_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        read_snapshot(data, "a.pickle", 0, Limits())


def test_other_pickles_beside_the_traces_are_no_problem(tmp_path):
    Job().write_all(tmp_path)
    (tmp_path / ".oom-rank1.pickle.part").write_bytes(pickled()[:200])
    (tmp_path / "rank1.pkl").write_bytes(pickle.dumps({"predictions": np.zeros(3)}))

    report = report_on(tmp_path, {"args.pkl": pickle.dumps(tmp_path), "rank0.pickle": pickle.dumps({"entries": []})})

    assert file_problems(report) == set()


@needs_shared
@pytest.mark.parametrize("name", ["fsdp2/rank0.pickle", "cross-entropy/vanilla.pickle"])
def test_the_totals_of_real_snapshots_are_those_of_torchs_viewer(name):
    from torch.cuda import _memory_viz as viewer

    class NoClasses(pickle.Unpickler):
        def find_class(self, *_):
            raise AssertionError("the sample names a class")

    path = DATA / "snapshots" / name
    with path.open("rb") as stream, pytest.MonkeyPatch.context() as patch:
        patch.setattr(viewer.Bytes, "__repr__", lambda size: str(size.value))
        theirs = dict(re.findall(r"total_(\w+): (\d+)", viewer.segsum(NoClasses(stream).load())))

    ours = only_report(path.parent).ranks[0].memory.snapshot

    assert (ours.allocated_bytes, ours.reserved_bytes) == (int(theirs["allocated"]), int(theirs["reserved"]))


@needs_shared
def test_the_peak_of_the_real_fsdp2_snapshot():
    memory = only_report(DATA / "snapshots" / "fsdp2").ranks[0].memory

    assert (memory.peak_allocated_bytes, memory.peak_reserved_bytes) == (2_737_563_660, 2_866_806_784)
    assert sum(part.bytes for part in memory.at_peak.parts) == 2_737_563_660
