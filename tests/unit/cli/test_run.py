"""The launcher's last lines on a host that shares its folder with other hosts' launchers."""

from ddp_buckets_plugin.cli import run
from ddp_buckets_plugin.recorder.launch.notes import Note, TraceFile
from ddp_buckets_plugin.recorder.launch.outcome import Outcome

EARLY, STEADY = 1, 2


def name_of(rank, window):
    return f"rank{rank}.{window}.pt.trace.json.gz"


def outcome_of_rank_0(folder, world_size, others):
    note = Note(rank=0, world_size=world_size, trains=True, traces=[TraceFile(name_of(0, STEADY), 20, 5)])
    traces = [folder / name_of(*each) for each in [(0, STEADY), *others]]
    for trace in traces:
        trace.touch()
    return Outcome(notes=[note], traces=traces)


def test_the_early_traces_of_other_hosts_are_not_counted(tmp_path):
    outcome = outcome_of_rank_0(tmp_path, 3, [(rank, window) for rank in (1, 2) for window in (EARLY, STEADY)])

    assert list(run._summary(outcome, "logs"))[-1] == "other hosts wrote traces of ranks 1 and 2 to logs"


def test_an_early_trace_does_not_stand_in_for_a_missing_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_verdict", lambda *_, **__: ["A verdict."])
    others = [(1, EARLY), (1, STEADY)]

    told = [list(run._next_steps(outcome_of_rank_0(tmp_path, size, others), str(tmp_path), 0)) for size in (2, 3)]

    assert ["A verdict." in lines for lines in told] == [True, False]


def test_a_trace_that_its_launcher_has_just_removed_is_no_sign_of_another_job(tmp_path):
    outcome = outcome_of_rank_0(tmp_path, 2, [(1, EARLY), (1, STEADY)])
    (tmp_path / name_of(1, EARLY)).unlink()

    lines = list(run._next_steps(outcome, str(tmp_path), 0))

    assert lines[-1].startswith("open the tab")
    assert not any("another job" in line for line in lines)
