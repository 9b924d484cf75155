"""The memory findings, from files in a folder to the report."""

import json
import re
import shutil
from pathlib import Path

import msgspec
import pytest

import ddp_buckets_plugin
from ddp_buckets_plugin.model.record import RECORD_KEY, RecordedContext, RecordedGpu
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.records.codec import encode_record
from tests.support import logdirs
from tests.support.memory import allocator, record, recorded_gpu
from tests.support.nccl_traces import Job, Rank, write_run
from tests.support.nvidia_smi import FORMS, Card, Process, apps_csv, query, stray_context_cards, table
from tests.support.paper_gpu import CONTEXT_MIB
from tests.support.shared import DATA, needs_shared

EXAMPLE = Path(ddp_buckets_plugin.__file__).parent / "examples" / "extra-context-simulated"


def report_of(folder, job=None, capture=None, headers=None, devices=None, gpu_mib=Card.total_mib, **options):
    """``job`` holds fields of ``Job``; ``headers`` and ``devices`` have an entry for each rank."""
    size = (job or {}).get("world_size", 2)
    ranks = {
        rank: Rank(gpu_name=Card.name, gpu_bytes=gpu_mib * MIB, header=header, device=device)
        for rank, (header, device) in enumerate(zip(headers or [{}] * size, devices or [None] * size, strict=True))
    }
    write_run(folder, Job(steps=2, ranks=ranks, **job or {}), **options)
    if capture:
        (folder / "nvidia-smi.txt").write_text(capture)
    return load(folder)


def load(folder):
    [run] = ddp_buckets_plugin.load(folder, cache=False).runs
    assert run.ranks, run.verdict
    return run


def finding(run, finding_id="extra-context"):
    found = [each for each in run.findings if each.id == finding_id]
    assert len(found) <= 1
    return found[0] if found else None


def with_record(rank, gpus, **fields):
    return {RECORD_KEY: json.loads(encode_record(record(rank, gpus, pid=1000 + rank, **fields)))}


def assert_the_classic_case(run):
    found = finding(run)
    assert (found.title, found.ranks, found.severity) == ("Rank 1 holds 575 MiB on GPU 0", (1,), "warning")
    assert "they are equal on all ranks" in found.detail
    assert "set_device" in found.fix
    assert [[(c.gpu, c.bytes) for c in rank.memory.extra_contexts] for rank in run.ranks] == [[], [(0, 575 * MIB)]]
    assert [rank.memory.total_bytes for rank in run.ranks] == [4189 * MIB, 3614 * MIB]
    assert run.verdict == "Rank 1 holds 575 MiB on GPU 0."
    assert "575 MiB is a CUDA context that rank 1 holds" in run.memory.summary


@pytest.mark.parametrize("form", FORMS)
def test_4189_against_3614_from_a_capture(tmp_path, form):
    assert_the_classic_case(report_of(tmp_path, capture=FORMS[form](stray_context_cards())))


@pytest.mark.parametrize("pids", [(1000, 1001), (70, 71)], ids=["own-pids", "host-pids"])
def test_4189_against_3614_from_the_record(tmp_path, pids):
    def gpus(rank):
        for card in stray_context_cards(*pids):
            stats = allocator() if card.index == rank else None
            yield recorded_gpu(card, card.index, has_context=card.index in (0, rank), allocator=stats)

    assert_the_classic_case(report_of(tmp_path, headers=[with_record(rank, gpus(rank)) for rank in range(2)]))


def test_the_bundled_example_shows_the_case_and_says_that_it_is_simulated():
    run = load(EXAMPLE)
    assert (finding(run).title, finding(run).ranks) == (f"Rank 1 holds {CONTEXT_MIB} MiB on GPU 0", (1,))
    assert "made up" in run.simulated
    assert run.buckets.summary.startswith("6 all-reduces per step, exactly as predicted")
    assert all(part.category != "unexplained" for rank in run.ranks for part in rank.memory.parts)


@needs_shared
def test_eight_real_ranks_and_a_capture(tmp_path):
    for path in (DATA / "traces" / "ddp-dlrm-v100-ws8").glob("*.gz"):
        shutil.copyfile(path, tmp_path / path.name)
    pids = range(59811, 59819)
    cards = [Card(gpu, [Process(pid, 3614)], "Tesla V100-SXM2...", 32768) for gpu, pid in enumerate(pids)]
    cards[0].processes += [Process(pid, 575) for pid in pids[1:]]
    (tmp_path / "nvidia-smi.txt").write_text(table(cards))
    run = load(tmp_path)
    found = finding(run)
    assert (found.title, found.ranks) == ("Ranks 1–7 hold 4,025 MiB on GPU 0", (1, 2, 3, 4, 5, 6, 7))
    assert "575 MiB each" in found.detail
    assert "they are equal on all ranks" in found.detail
    assert [process.rank for process in run.gpus[0].processes] == list(range(8))


def test_a_context_of_unknown_size_is_reported_without_one(tmp_path):
    def gpus(rank):
        return [RecordedGpu(ordinal=gpu, has_context=gpu in (0, rank)) for gpu in range(2)]

    found = finding(report_of(tmp_path, headers=[with_record(rank, gpus(rank)) for rank in range(2)]))
    assert (found.title, found.cost_bytes) == ("Rank 1 holds a CUDA context on GPU 0", None)


@pytest.mark.parametrize(
    ("pids", "only_ranks", "severity"),
    [((70, 71), None, "info"), ((1000, 71), [0], "warning")],
    ids=["container", "trace-missing"],
)
def test_a_process_on_two_gpus_is_reported_without_a_rank(tmp_path, pids, only_ranks, severity):
    found = finding(report_of(tmp_path, capture=table(stray_context_cards(*pids)), only_ranks=only_ranks))
    assert (found.title, found.ranks, found.severity) == ("Process 71 holds 575 MiB on GPU 0", (), severity)
    assert "could not be attributed" in found.detail


AFTER_THE_JOB = [Card(0, [Process(9, 900, "Xorg", "G")]), Card(1, [], unlisted_mib=60)]
OTHER_PIDS = stray_context_cards(70, 71)
STRANGE_CAPTURES = {
    "other-cards": table([Card(card.index, card.processes, name="NVIDIA A10G") for card in OTHER_PIDS]),
    "after-the-job": table(AFTER_THE_JOB),
    "after-the-job-on-more-gpus": table([*AFTER_THE_JOB, Card(2, [])]),
    "a-job-on-one-gpu": query([Card(0, [Process(70, 9000)]), Card(1, [])]),
    "container": table(OTHER_PIDS),
}


def assert_not_of_this_run(run):
    found = finding(run)
    assert found is None or (found.severity, found.ranks) == ("info", ())
    assert re.search("not attributed|nothing is attributed", run.memory.notes[0])
    assert "gpu" not in {rank.memory.scope for rank in run.ranks}
    assert {process.rank for gpu in run.gpus for process in gpu.processes} == {None}


@pytest.mark.parametrize("job", [{}, {"profile_memory": True}, {"record_shapes": False}], ids=str)
@pytest.mark.parametrize("case", STRANGE_CAPTURES)
def test_a_capture_of_another_job_is_only_listed(tmp_path, case, job):
    assert_not_of_this_run(report_of(tmp_path, job, STRANGE_CAPTURES[case]))


def test_a_job_on_the_cpu_is_not_blamed_for_what_the_gpus_hold(tmp_path):
    logdirs.Job().write_all(tmp_path)
    (tmp_path / "nvidia-smi.txt").write_text(apps_csv(OTHER_PIDS))
    assert_not_of_this_run(load(tmp_path))


def test_a_healthy_capture_that_may_be_of_another_job_gives_no_all_clear(tmp_path):
    cards = [Card(gpu, [Process(70 + gpu, 12000)]) for gpu in range(2)]
    run = report_of(tmp_path, {"profile_memory": True}, table(cards))
    assert [rank.memory.extra_contexts for rank in run.ranks] == [None, None]
    assert "not recorded" in run.memory.summary


def test_processes_that_may_be_of_another_job_do_not_make_the_verdict(tmp_path):
    cards = [Card(0, [Process(70, 3614), Process(99, 575)]), Card(1, [Process(71, 3614), Process(99, 3000)])]
    run = report_of(tmp_path, capture=table(cards))
    assert (finding(run).severity, run.verdict) == ("info", run.buckets.summary)
    assert "another job" in finding(run).detail


def test_a_larger_capture_of_another_job_gives_way_to_the_runs_own(tmp_path):
    larger = [Card(gpu, [Process(70 + gpu, 9000)]) for gpu in range(2)]
    (tmp_path / "nvidia-smi.log").write_text(table(larger))
    run = report_of(tmp_path, {"profile_memory": True}, table(stray_context_cards()))
    assert finding(run).title == "Rank 1 holds 575 MiB on GPU 0"
    assert "nvidia-smi.log lists no process of this run, so it is not used." in run.memory.notes


@needs_shared
def test_a_real_capture_is_joined_by_its_process_ids_alone(tmp_path):
    for path in (DATA / "sharded" / "nanogpt-h100-ws8").glob("*.gz"):
        (tmp_path / path.name).symlink_to(path)
    capture = (DATA / "sharded" / "capture" / "h100-seven-contexts.txt").read_text()
    (tmp_path / "nvidia-smi.txt").write_text(capture)
    own = load(tmp_path)
    (tmp_path / "nvidia-smi.txt").write_text(re.sub(r"  (\d\d +C )", r"41\1", capture))

    assert finding(own).title == "Ranks 1–7 hold 4,298 MiB on GPU 0"
    assert_not_of_this_run(load(tmp_path))


def test_an_amd_run_is_not_sent_to_nvidias_tool(tmp_path):
    run = report_of(tmp_path, headers=[{"hip_runtime_version": 60443482}] * 2)
    assert "amd-smi" in run.memory.summary
    assert b"nvidia-smi" not in msgspec.json.encode(run)


def test_a_barriers_context_is_met_with_set_device_which_works_on_every_torch(tmp_path):
    context = RecordedContext(stage="startup", location="train.py:3", call="torch.distributed.barrier")
    gpus = [RecordedGpu(ordinal=gpu, has_context=True, context=context) for gpu in range(2)]
    found = finding(report_of(tmp_path, headers=[{}, with_record(1, gpus)]))
    assert found.fix.startswith("Call `torch.cuda.set_device(local_rank)` before any other CUDA call.")
    assert "device_ids=" not in found.fix


def test_a_context_on_a_nearly_full_gpu_is_critical(tmp_path):
    cards = [Card(card.index, card.processes, total_mib=4300) for card in stray_context_cards()]
    assert finding(report_of(tmp_path, capture=table(cards))).severity == "critical"


def healthy_cards(*on_gpu_0, on_gpu_1=(), pids=(1000, 1001)):
    return [Card(0, [Process(pids[0], 3614), *on_gpu_0]), Card(1, [Process(pids[1], 3614), *on_gpu_1])]


def other_job(first_gpu):
    return [Card(card.index + first_gpu, card.processes) for card in stray_context_cards(70, 71)]


ONE_GPU = {"deviceProperties": [{"id": 0, "name": Card.name, "totalGlobalMem": Card.total_mib * MIB}]}
HEALTHY_RUNS = {
    "peer-rows": {"capture": table(healthy_cards(Process(1001, 0), on_gpu_1=[Process(1000, 0)]))},
    "one-visible-gpu": {"capture": table(healthy_cards()), "devices": [0, 0], "headers": [ONE_GPU] * 2},
    "display-server": {
        "capture": table(healthy_cards(Process(9, 900, "Xorg", "G"), on_gpu_1=[Process(9, 60, "Xorg", "G")]))
    },
    "other-job-on-our-gpus": {"capture": table(healthy_cards(Process(70, 575), on_gpu_1=[Process(70, 5000)]))},
    "other-jobs-own-mistake": {"capture": table(healthy_cards() + other_job(2))},
}


@pytest.mark.parametrize("case", HEALTHY_RUNS)
def test_no_alarm_and_known_to_be_none(tmp_path, case):
    run = report_of(tmp_path, **HEALTHY_RUNS[case])
    assert finding(run) is None
    assert [(rank.gpu, rank.memory.extra_contexts) for rank in run.ranks] == [(0, ()), (1, ())]
    assert run.memory.summary.endswith("No rank holds an extra CUDA context.")


@pytest.mark.parametrize("options", [{}, {"devices": [0, 0], "headers": [ONE_GPU] * 2}], ids=["plain", "one-visible"])
def test_no_alarm_and_not_recorded(tmp_path, options):
    run = report_of(tmp_path, **options)
    assert finding(run) is None
    assert [rank.memory.extra_contexts for rank in run.ranks] == [None, None]
    assert "not recorded" in run.memory.summary


@pytest.mark.parametrize("pid", [1000, 70])
def test_no_alarm_for_data_parallel(tmp_path, pid):
    cards = [Card(0, [Process(pid, 4189)]), Card(1, [Process(pid, 3614)])]
    run = report_of(tmp_path, job={"data_parallel": True}, capture=table(cards))
    assert run.strategy == "data_parallel"
    assert [each for each in run.findings if each.view == "memory"] == []


@needs_shared
def test_no_alarm_for_rocm_device_numbers():
    run = load(DATA / "traces" / "ddp-resnet18-bf16-mi300x-ws8")
    assert finding(run) is None
    assert (run.ranks[0].gpu, run.ranks[0].memory.extra_contexts) == (None, None)


def test_an_unusable_capture_costs_only_itself(tmp_path):
    run = report_of(tmp_path, capture="Failed to initialize NVML: Unknown Error\n")
    [problem] = run.problems
    assert (problem.file, "Failed to initialize NVML" in problem.message) == ("nvidia-smi.txt", True)
    assert run.ranks[0].memory.bucket_bytes == sum(Job().bucket_bytes)


def test_duplicate_gradients_are_only_information_while_there_is_room(tmp_path):
    found = finding(report_of(tmp_path), "duplicate-gradients")
    assert (found.severity, found.cost_bytes) == ("info", sum(Job().parameter_bytes))
    assert found.title == "Gradients are stored twice: 39.9 MiB per rank"


@pytest.mark.parametrize(
    ("activation_bytes", "gpu_mib", "severity"), [(1024, 125, "warning"), (32 * MIB, 1150, "info")]
)
def test_tight_memory_makes_them_a_warning_if_views_would_lower_the_peak(tmp_path, activation_bytes, gpu_mib, severity):
    job = {"profile_memory": True, "activation_bytes_per_sample": activation_bytes}
    run = report_of(tmp_path / "copies", job, gpu_mib=gpu_mib)
    with_views = report_of(tmp_path / "views", job | {"bucket_views": True})
    found = finding(run, "duplicate-gradients")
    assert run.ranks[0].memory.tight
    assert found.severity == severity
    assert (
        found.cost_bytes == run.ranks[0].memory.peak_allocated_bytes - with_views.ranks[0].memory.peak_allocated_bytes
    )
    assert finding(with_views, "duplicate-gradients") is None


@needs_shared
@pytest.mark.parametrize("zero_grad", ["none", "zero"])
def test_the_predicted_saving_is_that_of_a_real_run_with_views(zero_grad):
    copies, views = (load(DATA / "ddp" / f"small_mem_{kind}_{zero_grad}") for kind in ("copy", "view"))
    real_bytes = copies.ranks[0].memory.peak_allocated_bytes - views.ranks[0].memory.peak_allocated_bytes
    assert copies.memory.view_saving_bytes == pytest.approx(real_bytes, abs=64)


@needs_shared
def test_views_save_nothing_under_accumulation():
    found = finding(load(DATA / "ddp" / "small_no_sync"), "duplicate-gradients")
    assert (found.severity, found.cost_bytes) == ("info", 0)
    assert "set_to_none=False" in found.fix


def test_ranks_whose_peaks_differ_are_not_said_to_hold_the_same():
    memory = load(EXAMPLE.parent / "uneven-split").memory

    assert memory.summary.startswith("Rank 1 holds 47 MiB and rank 0 holds 35.7 MiB")
    assert "11.2 MiB is activations" in memory.summary
    assert "11.2 MiB of activations" in memory.peak_summary
