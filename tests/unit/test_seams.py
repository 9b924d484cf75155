"""What it takes to add a strategy, a kind of file or a finding, and what the shared models guarantee."""

import ast
import gc
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from msgspec import Struct
from msgspec.structs import replace

import ddp_buckets_plugin
from ddp_buckets_plugin.advice.findings import registry as findings
from ddp_buckets_plugin.advice.findings.rule import Advice, finding
from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.job.link import link_from_tests
from ddp_buckets_plugin.loading import assembly
from ddp_buckets_plugin.loading.logdir import discovery, readers
from ddp_buckets_plugin.loading.logdir.readers import Contents, Reader
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.model.reduction import BucketContents
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.model.side_files import LinkSample, LinkTest
from ddp_buckets_plugin.model.trace import RankList
from ddp_buckets_plugin.rank.summary import RankDetail
from ddp_buckets_plugin.report.queries import answer
from ddp_buckets_plugin.review.gates import trigger_gate
from ddp_buckets_plugin.schema.buckets import Buckets
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.schema.report import RULES_VERSION
from ddp_buckets_plugin.strategies import registry as strategies
from ddp_buckets_plugin.strategies.strategy import Figure, Strategy, describe_bucket, recover_passes, whole_model
from ddp_buckets_plugin.whatif.hardware import measure_hardware
from tests.support import nccl_traces
from tests.support.command_line import ddp_buckets
from tests.support.logdirs import Job, only_report, reports_in
from tests.support.nvidia_smi import stray_context_cards, table
from tests.support.synthetic_runs import evidence_of, report_on


def test_a_new_strategy_is_a_declaration_and_a_line_in_the_table(tmp_path, monkeypatch):
    def one_unit(trace):
        unit = BucketContents(wrapper=0, size_bytes=4000, wire_bytes=4000, dtype="float32")
        return replace(recover_passes(trace), buckets=(unit,), roles=("bucket",) * len(trace.collectives))

    gossip = Strategy(
        name="gossip",
        id=None,
        recognises=lambda trace: trace.header.backend == "gloo",
        recover=one_unit,
        layout=lambda _, found, __: Buckets(observed=tuple(map(describe_bucket, found.buckets)), noun="unit"),
        holdings=lambda *both: replace(whole_model(*both), parameters=Figure(1234, "Its shard.")),
    )
    monkeypatch.setattr(strategies, "STRATEGIES", (gossip, *strategies.STRATEGIES))
    Job().write_all(tmp_path)

    report = only_report(tmp_path, use_cache=False)

    assert [bucket.bytes for bucket in report.buckets.observed] == [4000]
    assert [rank.memory.parameter_bytes for rank in report.ranks] == [1234, 1234]
    assert report.verdict in ddp_buckets("report", tmp_path, "--no-cache").stdout


class Note(Struct):
    text: str


def use_readers(monkeypatch, *table):
    for module in (readers, discovery):
        monkeypatch.setattr(module, "READERS", table)


def test_a_new_kind_of_file_is_a_reader_and_a_line_and_gets_the_cache_and_the_limit(tmp_path, monkeypatch):
    reads = []

    def read(stream, file, _):
        reads.append(file)
        return Contents([Note(stream.read(-1).decode())])

    notes = Reader(name="note", recognises=lambda name, _: name.endswith(".note"), read=read, holds=Note)
    use_readers(monkeypatch, *readers.READERS, notes)
    Job().write_all(tmp_path)
    (tmp_path / "a.note").write_text("warm")
    (tmp_path / "b.note").write_text("x" * 101)
    options = LoadOptions(limits=Limits(side_file_bytes=100))

    cold, warm = (load_run(str(tmp_path), options).evidence.run for _ in range(2))

    assert cold.all_of(Note) == warm.all_of(Note) == (Note("warm"),)
    assert reads == ["a.note"]
    assert [(problem.id, problem.file) for problem in warm.problems] == [("over-limit", "b.note")]


def test_a_reader_can_make_a_run_of_a_folder_without_traces(tmp_path, monkeypatch):
    use_readers(monkeypatch, *(replace(reader, makes_run=True) for reader in readers.READERS))
    Job().write_all(tmp_path / "traced")
    for folder in ("crashed", "traced/inside", "."):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "nvidia-smi.txt").write_text(table(stray_context_cards()))

    reports = reports_in(tmp_path, use_cache=False)

    assert sorted(reports) == ["crashed", "traced"]
    assert (reports["crashed"].traced, [gpu.index for gpu in reports["crashed"].gpus]) == (False, [0, 1])


def test_a_new_finding_reaches_the_report_and_the_gates_by_its_declaration(tmp_path, monkeypatch):
    @finding("two-ranks", "plan", "warning", needs=("all_ranks",), since=RULES_VERSION, page="")
    def two_ranks(analysis):
        return Advice(severity="warning", title="Two", detail="", fix="") if analysis.facts.world_size == 2 else None

    monkeypatch.setitem(findings.RULES, two_ranks.id, two_ranks)
    for world_size in (2, 3):
        Job(world_size=world_size).write_all(tmp_path / str(world_size))

    two, three = reports_in(tmp_path, use_cache=False).values()

    assert [(found.id, found.view) for found in two.findings] == [("two-ranks", "plan")]
    statuses = [trigger_gate(run, "two-ranks").status for run in (two, three, replace(three, world_size=4))]
    assert statuses == ["fail", "pass", "undecided"]


@pytest.mark.parametrize("source", ["nominal", "tested"])
def test_the_planner_and_low_bandwidth_expect_the_same_of_a_link(source):
    # 1 Gbit/s is 125 bytes per µs, and a ring of two ranks sends each byte once.
    samples = tuple(LinkSample(1 << n, (1 << n) / 125) for n in range(16, 30))
    test = LinkTest(file="t.log", tool="nccl-tests", operation="all_reduce", world_size=2, samples=samples)
    evidence = evidence_of(nccl_traces.Job(), **{"link_gbit": 1} if source == "nominal" else {"link_tests": (test,)})
    point = report_on(evidence).communication.bandwidth[0].points[-1]
    link = link_from_tests(evidence.run.all_of(LinkTest), "all_reduce", 2, np.array([point.size_bytes]), None)

    planned = replace(measure_hardware(evidence, True), link=link, link_gbit=1).conditions(WhatIf(link_gbit=1))

    assert (point.expected_busbw_bytes_per_s, 1e6 / planned.us_per_byte) == pytest.approx((125e6, 125e6), rel=0.01)


@pytest.mark.parametrize("use_cache", [True, False])
def test_only_the_ranks_that_are_shown_are_unpacked(tmp_path, monkeypatch, use_cache):
    monkeypatch.setattr(assembly, "_MOST_PACKED_BYTES", 1)
    Job(world_size=30).write_all(tmp_path)

    def whole_traces():
        gc.collect()
        return sum(type(each) is RankDetail for each in gc.get_objects())

    before = whole_traces()
    run = load_run(str(tmp_path), LoadOptions(use_cache=use_cache))
    after_report = whole_traces()
    timeline = answer("timeline", run, {"rank": "29"})

    assert (after_report - before, whole_traces() - before) == (1, 2)
    assert (timeline.rank, len(timeline.transfers)) == (29, 2)


def test_a_trace_that_changes_before_its_rank_is_shown_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "_MOST_PACKED_BYTES", 1)
    Job().write_all(tmp_path)
    run = load_run(str(tmp_path), LoadOptions(use_cache=False))
    Job().write(tmp_path / "rank1.json", 1, steps=[5])

    with pytest.raises(InputError, match=r"rank1\.json changed"):
        answer("timeline", run, {"rank": "1"})


@pytest.mark.parametrize("ranks", [[4], [0, 1], [0, 8, 16, 17, 18, 3], [5, 5, 5], [3, 1, 2], list(range(7, 9000, 8))])
def test_a_list_of_ranks_reads_back_in_order(ranks):
    listed = RankList.of(ranks)

    assert list(listed) == [listed[position] for position in range(len(listed))] == ranks


def test_the_ranks_of_a_whole_world_take_constant_room():
    assert RankList.of(range(10_000)).stretches == ((0, 10_000, 1),)


def test_no_two_classes_share_a_name():
    sources = [path for path in Path(ddp_buckets_plugin.__file__).parent.rglob("*.py") if "_pb2" not in path.name]
    nodes = (node for path in sources for node in ast.parse(path.read_text(encoding="utf-8")).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef) and not node.name.startswith("_"))

    assert [name for name, count in names.items() if count > 1] == []


def test_nothing_keeps_a_run_alive_once_its_caller_drops_it(tmp_path):
    nccl_traces.write_run(tmp_path, nccl_traces.Job(link_bytes_per_s=1e9, profile_memory=True))
    run = load_run(str(tmp_path), LoadOptions(jobs=1))
    for route, params in (("plan", {"cap": "5"}), ("plan", {"ranks": "16"}), ("balance", {}), ("arrivals", {})):
        answer(route, run, params)
    parts = [weakref.ref(part) for part in (run.analysis, run.analysis.planner, run.evidence.timing.table)]

    del run
    gc.collect()

    assert [part() for part in parts] == [None] * 3
