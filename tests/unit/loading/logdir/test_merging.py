import re
import shutil

import pytest

from tests.support.logdirs import Job, file_problems, files_by_rank, only_report, reports_in
from tests.support.nvidia_smi import Card, Process, table
from tests.support.shared import DATA, needs_shared


@pytest.mark.parametrize(
    "names",
    [
        ("rank0", "rank1"),
        ("0", "1"),
        ("worker_1", "worker_2"),
        ("ada", "grace"),
        ("host0/rank0", "host1/rank1"),
        ("rank0/profiler", "rank1/profiler"),
        ("rank0/version_0/plugins/profile/12_00_01", "rank1/version_0/plugins/profile/12_00_02"),
        ("ada/gpu0/traces", "grace/gpu0/traces"),
        ("node0/rank0", "node0/rank1", "node1/rank2"),
    ],
    ids=" ".join,
)
def test_a_folder_for_each_rank_is_one_run(tmp_path, names):
    for rank, name in enumerate(names):
        Job(len(names)).write(tmp_path / "job" / name / "trace.json", rank)

    reports = reports_in(tmp_path)

    assert list(reports) == ["job"]
    assert files_by_rank(reports["job"]) == {rank: f"{name}/trace.json" for rank, name in enumerate(names)}
    assert file_problems(reports["job"]) == set()


def test_a_folder_for_each_host_is_one_run_named_for_the_logdir(tmp_path):
    for rank in range(4):
        Job(world_size=4).write(
            tmp_path / f"logs/node{rank // 2}/{rank % 2}.json.gz",
            rank,
            host=f"h{rank // 2}",
            clock_error_s=rank // 2 * 20,
        )

    assert len(reports_in(tmp_path / "logs")["logs"].ranks) == 4


def test_a_capture_on_the_way_to_a_ranks_folder_belongs_to_the_run(tmp_path):
    Job().write_all(tmp_path, "host{0}/rank{0}/trace.json")
    (tmp_path / "host1/nvidia-smi.txt").write_text(table([Card(0, [Process(101, 500)])]))

    (gpu,) = only_report(tmp_path).gpus

    assert [(process.pid, process.rank) for process in gpu.processes] == [(101, 1)]


def test_rank_folders_are_joined_despite_a_wrong_clock_an_empty_file_and_a_neighbour(tmp_path):
    job = Job(world_size=3)
    job.write(tmp_path / "job/rank0/trace.json", 0)
    job.write(tmp_path / "job/rank1/trace.json", 1, host="other", clock_error_s=3600)
    job.write(tmp_path / "job/rank2/trace.json", 2).write_bytes(b"")
    Job(pid=500).write_all(tmp_path / "job/baseline")

    reports = reports_in(tmp_path)

    assert {name: len(report.ranks) for name, report in reports.items()} == {"job": 2, "job/baseline": 2}
    assert {file for _, file in file_problems(reports["job"])} == {"rank2/trace.json", None}


@pytest.mark.parametrize(
    "pattern",
    [
        "iteration_{step}/rank{{}}.json",
        "step{step}/rank{{}}/t.json",
        "rank{{}}/{step}/t.json",
        "rank{{}}/a/step{step}/b/t.json",
    ],
)
def test_a_folder_for_each_step_is_one_run_with_windows(tmp_path, pattern):
    for step in (9, 10, 100):
        Job().write_all(tmp_path / "job", pattern.format(step=step), steps=[step])

    reports = reports_in(tmp_path)

    assert list(reports) == ["job"]
    assert [(window.first_step, window.complete) for window in reports["job"].windows] == [
        (9, True),
        (10, True),
        (100, True),
    ]


@pytest.mark.parametrize(
    "folders",
    [
        pytest.param({"a": (Job(), [0, 1]), "b": (Job(pid=500), [1, 0])}, id="two whole jobs at one time"),
        pytest.param({"lr_1": (Job(), [0, 1]), "lr_2": (Job(), [0, 1])}, id="copies"),
        pytest.param({"cap_10": (Job(), [0, 1]), "cap_25": (Job(start_s=9), [0, 1])}, id="a sweep in one process"),
        pytest.param({"run1": (Job(), [0]), "run2": (Job(pid=500), [1])}, id="named as experiments"),
        pytest.param({"a": (Job(), [0]), "b": (Job(pid=500, start_s=10), [1])}, id="other ranks a little later"),
        pytest.param({"node0": (Job(), [0]), "node1": (Job(pid=500, start_s=900), [1])}, id="another time"),
        pytest.param({"rank0": (Job(), [0]), "rank1": (Job(world_size=4), [1])}, id="another world"),
        pytest.param(
            {"step_1": (Job(), [0, 1]), "step_2": (Job(pid=500, start_s=9), [0, 1])}, id="stages of a pipeline"
        ),
        pytest.param({"gpu0": (Job(None), [0]), "gpu1": (Job(None, pid=500), [0])}, id="single processes"),
        pytest.param({"a/profiler": (Job(), [0, 1]), "b/profiler": (Job(pid=500), [0, 1])}, id="nested whole jobs"),
        pytest.param({"a/rank0": (Job(), [0]), "b/rank1": (Job(pid=500, start_s=10), [1])}, id="nested, and later"),
        pytest.param({"run1/rank0": (Job(), [0]), "run2/rank1": (Job(pid=500), [1])}, id="ranks in experiments"),
        pytest.param({"rank0/run1": (Job(), [0]), "rank1/run2": (Job(pid=500), [1])}, id="experiments in ranks"),
    ],
)
def test_separate_jobs_stay_separate(tmp_path, folders):
    for name, (job, ranks) in folders.items():
        for position, rank in enumerate(ranks):
            job.write(tmp_path / name / f"{position}.json", rank)

    # A lone folder of a rank goes by its parent's name, as it will once the other ranks' arrive.
    assert list(reports_in(tmp_path)) == [re.sub(r"/rank\d$", "", name) for name in folders]


def test_a_long_header_does_not_hide_the_rank(tmp_path):
    for rank in (0, 1):
        path = Job().write(tmp_path / f"job/worker{rank}/trace.json", rank)
        path.write_text(path.read_text().replace('"host_name"', f'"notes": "{"x" * 200_000}", "host_name"'))

    assert list(reports_in(tmp_path)) == ["job"]


def test_two_jobs_that_profiled_different_steps_stay_separate(tmp_path):
    Job().write_all(tmp_path / "model_1", steps=[2, 3])
    Job(pid=500, start_s=60).write_all(tmp_path / "model_2", steps=[10, 11])

    assert list(reports_in(tmp_path)) == ["model_1", "model_2"]


@needs_shared
def test_real_traces_in_a_folder_for_each_worker(tmp_path):
    for number, trace in enumerate(sorted((DATA / "traces/ddp-dlrm-v100-ws8").glob("*.gz"))):
        (tmp_path / f"job/worker{number}").mkdir(parents=True)
        shutil.copy(trace, tmp_path / f"job/worker{number}")

    assert list(files_by_rank(reports_in(tmp_path)["job"])) == list(range(8))


def test_a_sweep_over_loras_rank_on_one_process_stays_apart(tmp_path):
    for rank in (8, 16):
        Job(None, pid=rank, start_s=rank * 100).write_all(tmp_path / f"lora_rank{rank}", "trace.json")

    assert list(reports_in(tmp_path)) == ["lora_rank8", "lora_rank16"]


def test_folders_named_for_node_ranks_are_one_run_like_those_of_nodes(tmp_path):
    for rank in range(4):
        path = tmp_path / f"node_rank{rank // 2}/{rank % 2}.json"
        Job(4).write(path, rank, host=f"h{rank // 2}", clock_error_s=rank // 2 * 20)

    assert len(only_report(tmp_path).ranks) == 4
