"""Who waits for whom, from the flight recorder's dumps alone."""

import json
import os
import pickle

import pytest

from tests.support.crashes import report_on, write_files
from tests.support.dumps import BUCKETS, STEP, buffers, dump, dump_files, entry, history, script_call
from tests.support.logdirs import file_problems, only_report, reports_in
from tests.support.shared import DATA, needs_shared

WAITS, BARRIER = history(STEP), script_call("barrier", 1, 90)


def outcome(folder, entries_by_rank, world_size=None, **groups):
    ending = report_on(folder, dump_files(entries_by_rank, world_size, **groups)).ending
    return ending.status, ending.cause, ending.ranks


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([WAITS, history(), WAITS], ("hung", "stuck", (1,))),
        ([WAITS, WAITS, WAITS], ("hung", "link", ())),
        ([history(STEP[:1], steps=0)] * 2, ("hung", "first_collective", ())),
        ([history(), history()], ("unknown", None, ())),
        ([history((script_call("all_reduce", 1, 77), *STEP)), WAITS], ("hung", "calls_differ", (0,))),
        ([history([BARRIER]), history([script_call("broadcast", 1, 91)])], ("hung", "calls_differ", ())),
        ([history([BARRIER]), history([buffers(line=70)])], ("hung", "lone_forward", (1,))),
        ([history([BARRIER]), WAITS], ("hung", "calls_differ", (0,))),
        ([WAITS, history((STEP[0], *STEP))], ("hung", "link", ())),
    ],
    ids=[
        "one never came",
        "all came",
        "nothing was ever carried",
        "nothing is open",
        "a lone call",
        "two calls that are both new",
        "a lone evaluation",
        "a batch fewer looks the same but for its line",
        "a difference behind an open call",
    ],
)
def test_the_cause_and_the_rank(tmp_path, entries, expected):
    assert outcome(tmp_path, dict(enumerate(entries))) == expected


def test_a_missing_dump_is_evidence_only_where_most_are_there(tmp_path):
    assert outcome(tmp_path / "one", dict.fromkeys((0, 1, 3), WAITS), 4) == ("hung", "silent", (2,))
    assert outcome(tmp_path / "a host", dict.fromkeys((0, 1), WAITS), 4) == ("hung", "timeout", ())


def test_waits_are_followed_across_groups_and_through_a_receive(tmp_path):
    gather = script_call("all_gather", 8, 50)
    entries = {
        0: [entry(4, STEP[1], is_open=True)],
        1: [entry(0, ("recv 0<-1", 64, []), is_open=True, group="1")],
        2: [entry(7, gather, is_open=True, group="2")],
        3: [entry(6, gather, group="2")],
    }

    ending = report_on(tmp_path, dump_files(entries, g1=[1, 2], g2=[2, 3])).ending

    assert (ending.cause, ending.ranks) == ("stuck", (3,))


@needs_shared
@pytest.mark.parametrize(("name", "cause", "ranks"), [("locked", "stuck", (9, 14)), ("gpu-error", "behind", (12, 14))])
def test_real_dumps_of_megatron_name_their_two_ranks(name, cause, ranks):
    report = only_report(DATA / "dumps" / name)

    assert (report.world_size, report.ending.cause, report.ending.ranks) == (16, cause, ranks)


def test_the_picture_of_many_ranks_has_a_row_for_each_kind(tmp_path):
    files = dump_files({0: history(STEP[:2], steps=1), 77: history((), steps=1)}, 200)
    files |= {f"nccl_trace_rank_{rank}": files["nccl_trace_rank_0"] for rank in range(200) if rank not in (77, 150)}

    groups = report_on(tmp_path, files).ending.groups

    assert [(group.role, group.count) for group in groups] == [("at_fault", 1), ("silent", 1), ("waits", 198)]
    assert [call.elements for call in groups[2].before] == list(BUCKETS[1:])


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("rank_{}.json", lambda one: json.dumps(one).encode("utf-16")),
        ("trace-{}.pkl", lambda one: pickle.dumps(one, 5)),
    ],
)
def test_a_dump_is_known_by_its_contents(tmp_path, name, write):
    files = {name.format(rank): write(dump(entries, 2)) for rank, entries in enumerate([WAITS, history()])}

    assert report_on(tmp_path, files).ending.ranks == (1,)


@pytest.mark.parametrize(
    "data",
    [b"", pickle.dumps(dump(WAITS, 3), 2)[:900], pickle.dumps(dump([7], 3)), pickle.dumps({"pg_config": print})],
    ids=["empty", "cut", "other entries", "names a function"],
)
def test_a_bad_dump_costs_only_itself(tmp_path, data):
    write_files(tmp_path, dump_files({0: WAITS, 1: history()}, 3) | {"nccl_trace_rank_2": data})

    (report,) = reports_in(tmp_path).values()

    assert (file_problems(report), report.ending.ranks) == ({("unreadable", "nccl_trace_rank_2")}, (1,))


def dumped_after(folder, waited_s, entries):
    write_files(folder, dump_files(dict(enumerate(entries))))
    made_s = entries[0][-1]["time_created_ns"] / 1e9
    for file in folder.iterdir():
        os.utime(file, (made_s + waited_s,) * 2)
    return only_report(folder)


@pytest.mark.parametrize(
    ("waited_s", "entries", "expected"),
    [
        (90, [history([BARRIER]), history()], ("unknown", (1,), ["warning"])),
        (601, [history([BARRIER]), history()], ("hung", (1,), ["critical"])),
        (0.2, [WAITS, WAITS], ("unknown", (), [])),
        (90, [history([BARRIER]), WAITS], ("hung", (0,), ["critical"])),
    ],
    ids=["a slow evaluation", "its timeout", "in the middle of a step", "calls that can never match"],
)
def test_dumps_from_before_a_timeout_prove_no_hang(tmp_path, waited_s, entries, expected):
    report = dumped_after(tmp_path, waited_s, entries)
    assert (report.ending.status, report.ending.ranks, [one.severity for one in report.findings]) == expected


@pytest.mark.parametrize(
    ("waited_s", "other", "opening"),
    [(610, history(), "The job hung"), (9000, history(), "The job likely hung"), (9000, WAITS, "The job hung")],
    ids=["written at the timeout", "copied later", "calls that can never match"],
)
def test_dumps_that_lost_their_times_only_suggest_a_timeout(tmp_path, waited_s, other, opening):
    (found,) = dumped_after(tmp_path, waited_s, [history([BARRIER]), other]).findings

    assert (found.title.partition(":")[0], "may have gone on" in found.detail) == (opening, "likely" in opening)


def test_an_open_call_on_gloo_has_not_timed_out_whatever_the_files_time(tmp_path):
    entries = [[{**one, "profiling_name": "gloo:barrier"} for one in own] for own in (history([BARRIER]), history())]
    report = dumped_after(tmp_path, 10_000, entries)
    assert report.verdict.startswith("The job was waiting when its dumps were taken: rank 1 had not yet made the call")
