"""What is said and planned from a crash alone."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from ddp_buckets_plugin.model.units import GIB, MIB
from tests.support.command_line import ddp_buckets, flowing
from tests.support.crashes import finding_of, oom, prefixed, report_on, snapshot, write_files
from tests.support.shared import DATA, needs_shared

#: Eight blocks of two matrices: 1 GiB in float32.
PARAMETERS = [
    {"name": "", "tensor": {"shape": shape, "dtype": "float32"}} for shape in [[8192, 2048], [2048, 8192]] * 8
]
JOB = {"parameters": PARAMETERS, "strategy": "ddp", "world_size": 4, "states_per_parameter": 2.0, "batch_size": 8}


def launched(free_mib, frames=None, **job):
    """A snapshot as the launcher saves it, of an allocator that had reserved 520 MiB."""
    saved = snapshot(failure=(8000, free_mib))
    if frames:
        saved["device_traces"][0][2]["frames"] = frames
    total_bytes = (free_mib + 520 + 600) * MIB
    figures = {"ordinal": 0, "requested_bytes": 8000 * MIB, "free_bytes": free_mib * MIB, "total_bytes": total_bytes}
    saved["ddp_buckets"] = figures | {"limit_bytes": total_bytes, "job": JOB | job}
    return {"oom-rank0.pickle": pickle.dumps(saved)}


def plan_for(folder, files, *flags):
    return json.loads(ddp_buckets("plan", write_files(folder, files), "--json", *flags).stdout)


def test_the_launchers_figures_give_the_cause(tmp_path):
    report = report_on(tmp_path, launched(7000))

    [failure] = report.memory.out_of_memory
    assert (failure.cause, failure.capacity_bytes) == ("too_large", 8120 * MIB)
    assert (report.ranks[0].memory.parameter_bytes, report.ranks[0].memory.optimizer_bytes) == (GIB, 2 * GIB)


def test_where_the_state_fills_the_card_no_batch_is_advised(tmp_path):
    found = finding_of(report_on(tmp_path, launched(4000)), "out-of-memory")

    assert "No batch fits" in found.detail
    assert found.fix.startswith("Try this first: FSDP2")
    # Of 5 GiB, FSDP2 keeps a quarter of four, and adapters need only the parameters.
    for saving in (
        "FSDP2 on 4 ranks would free 4,096 MiB",
        "weights would free 2,560 MiB",
        "LoRA, would free 4,096 MiB",
    ):
        assert saving in found.fix
    assert "fully_shard" in found.code


@needs_shared
def test_a_crash_beside_a_trace_that_shows_a_leak_is_put_down_to_the_leak(tmp_path):
    shutil.copytree(DATA / "cases/leak", tmp_path, dirs_exist_ok=True)

    found = finding_of(report_on(tmp_path, launched(7000)), "out-of-memory")

    assert "memory grows by" in found.title
    assert "would only delay" in found.fix


@pytest.mark.parametrize(("steps", "is_later"), [(500, True), (0, False)])
def test_a_crash_after_the_traced_steps_is_not_put_down_to_their_batch(tmp_path, steps, is_later):
    """A crash in step 0 is that of another attempt, with a larger batch."""
    shutil.copytree(Path(__file__).parents[2] / "fixtures/paper_gpu/healthy", tmp_path, dirs_exist_ok=True)
    files = launched(7000, steps=steps, world_size=2)

    found, plan = finding_of(report_on(tmp_path, files), "out-of-memory"), plan_for(tmp_path, files)

    assert ("a later step" in found.title, plan["max_batch_size"] is None) == (is_later, is_later)
    text = ddp_buckets("report", tmp_path).stdout
    assert "What to change first" not in text


def test_a_model_that_no_card_holds_is_told_how_many_ranks_it_takes(tmp_path):
    """With Adam, 16 GiB of parameters come to 64 of state. The card leaves 7.3, so a rank may have 3.6."""
    job = {"parameters": PARAMETERS * 16, "strategy": "none", "states_per_parameter": None}

    summary = plan_for(tmp_path, launched(7000, **job))["table"]["summary"]

    assert ("FSDP2 on 32 ranks" in summary, "build it on the CPU" in summary) == (True, True)


@pytest.mark.parametrize(("steps", "first"), [(1, "Try this first: "), (500, "Set `PYTORCH_CUDA_ALLOC_CONF")])
def test_pieces_on_a_nearly_full_card_are_not_all_that_is_advised(tmp_path, steps, first):
    """Joined, the pieces would serve the request with 120 MiB to spare."""
    saved = pickle.loads(launched(7000, steps=steps)["oom-rank0.pickle"]) | snapshot(
        failure=(8000, 7000), unused_mib=820
    )

    found = finding_of(report_on(tmp_path, {"oom-rank0.pickle": pickle.dumps(saved)}), "out-of-memory")

    assert found.fix.startswith(first)
    assert all(words in found.fix for words in ("Try this first: ", "expandable_segments", "may not be enough"))


def test_a_small_state_is_not_blamed_for_a_sample_that_is_too_large(tmp_path):
    saved = pickle.loads(launched(20_000, batch_size=1)["oom-rank0.pickle"])
    saved["device_traces"][0][-1]["size"] = saved["ddp_buckets"]["requested_bytes"] = 2000 * GIB
    saved["device_traces"][0][-1]["frames"] = [
        {"filename": "torch/nn/modules/module.py", "line": 1, "name": "_call_impl"}
    ]

    found = finding_of(report_on(tmp_path, {"oom-rank0.pickle": pickle.dumps(saved)}), "out-of-memory")

    assert found.title.endswith("even one sample needs more than the card has")


@pytest.mark.parametrize(
    ("job", "flags", "change_gib"),
    [
        ({}, ["--strategy", "fsdp2"], -4),
        ({}, ["--strategy", "fsdp2", "--ranks", 8], -4.5),
        ({}, ["--strategy", "zero_redundancy"], -1.5),
        ({"bucket_views": True, "states_per_parameter": 0.0}, ["--strategy", "fsdp2"], -1.5),
        ({"strategy": "fsdp2"}, ["--ranks", 8], -0.5),
    ],
)
def test_a_plan_gives_the_change_in_the_state(tmp_path, job, flags, change_gib):
    assert plan_for(tmp_path, launched(4000, **job), *flags)["memory_change_bytes"] == change_gib * GIB


def test_a_plan_of_a_crash_is_not_called_damaged(tmp_path):
    text = flowing(ddp_buckets("plan", write_files(tmp_path, launched(4000))).stdout)

    assert ("Damaged" in text, "Settings that fit" in text, "To apply it" in text) == (False, True, True)


def test_nor_is_that_of_a_job_that_left_only_a_log(tmp_path):
    assert "Damaged" not in ddp_buckets("plan", write_files(tmp_path, {"train.log": oom()})).stdout


def labels(plan):
    return [option["label"] for option in plan["table"]["options"]]


def test_a_sharded_model_that_is_larger_than_the_card_still_gets_a_smaller_batch(tmp_path):
    """A rank holds 1 GiB of the 64, and the card 8. Whole gradients could not be accumulated there."""
    job = {"parameters": PARAMETERS * 64, "strategy": "fsdp2", "world_size": 64, "framework": "transformers"}
    saved = pickle.loads(launched(7000, **job, accumulation=2)["oom-rank0.pickle"])
    saved["device_traces"][0][-1]["frames"] = [{"filename": "modules/module.py", "line": 1, "name": "_call_impl"}]

    [option] = plan_for(tmp_path, {"oom-rank0.pickle": pickle.dumps(saved)})["table"]["options"]

    assert (option["what_if"]["batch_size"], option["what_if"]["accumulation"]) == (1, 16)
    assert 'trainer.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True' in option["code"]


def test_the_settings_that_failed_are_not_advised(tmp_path):
    plan = plan_for(tmp_path, launched(7000, strategy="fsdp2", batch_size=1, accumulation=1, checkpointing=True))

    assert (labels(plan), plan["table"]["summary"][:20]) == ([], "No batch or strategy")


@pytest.mark.parametrize(
    ("job", "strategies"),
    [
        ({}, {"DDP", "ZeroRedundancyOptimizer", "FSDP2"}),
        ({"strategy": "zero_redundancy"}, {"ZeroRedundancyOptimizer", "FSDP2"}),
        ({"is_split": True}, {"DDP"}),
    ],
)
def test_a_job_is_moved_only_to_a_smaller_state_and_only_if_its_ranks_hold_one_model(tmp_path, job, strategies):
    plan = plan_for(tmp_path, launched(7000, batch_size=None, **job))

    assert {label.partition(",")[0] for label in labels(plan)} == strategies
    assert ("FSDP2" in plan["summary"]) == ("FSDP2" in strategies)


def test_a_new_accelerator_does_not_lose_the_passes(tmp_path):
    saved = pickle.loads(launched(4000, framework="accelerate", accumulation=1)["oom-rank0.pickle"])
    saved["device_traces"][0][-1]["frames"] = [{"filename": "modules/module.py", "line": 1, "name": "_call_impl"}]

    code = plan_for(tmp_path, {"oom-rank0.pickle": pickle.dumps(saved)})["table"]["options"][0]["code"]

    assert code.index("accelerator = Accelerator(") < code.index("accelerator.gradient_accumulation_steps = 8")


def test_a_scripts_own_snapshot_shows_the_state_by_its_stacks(tmp_path):
    files = {"rank0.pickle": pickle.dumps(snapshot())}

    plan = plan_for(tmp_path, files, "--strategy", "fsdp2", "--ranks", 4)

    assert (plan["memory_change_bytes"], "at least 200 MiB" in plan["summary"]) == (-150 * MIB, True)


def test_our_own_lines_are_never_named(tmp_path):
    files = ("/env/site-packages/ddp_buckets_plugin/recorder/patching.py", "/home/me/train.py")
    frames = [{"filename": file, "line": 37, "name": "call"} for file in files]

    found = finding_of(report_on(tmp_path, launched(7000, frames)), "out-of-memory")

    assert "`train.py:37` held the most" in found.detail


def test_damaged_figures_cost_only_their_file(tmp_path):
    report = report_on(tmp_path, launched(7000, world_size=0) | {"train.log": oom()})

    assert [problem.file for problem in report.problems] == ["oom-rank0.pickle"]
    assert finding_of(report, "out-of-memory")


def test_the_cache_counts_towards_a_request(tmp_path):
    in_pieces = report_on(tmp_path / "a", oom(requested=20, allocated=39030, unused=900))
    too_large = report_on(tmp_path / "b", oom(requested=6144, allocated=34304, unused=4608))

    assert in_pieces.memory.out_of_memory[0].cause == "fragmentation"
    assert "at least 512 MiB more" in finding_of(too_large, "out-of-memory").detail


def torchrun_ending(*others):
    closing = (f"W0312 09:41:07.120000 1 api.py:897] Sending process {pid} closing signal SIGTERM\n" for pid in others)
    return "".join(closing) + (
        "E0312 09:41:07.120000 1 api.py:869] failed (exitcode: 1) local_rank: 0 (pid: 700) of binary: python\n"
    )


@pytest.mark.parametrize(
    ("others", "fix"),
    [
        ([(55, 900), (56, 900)], "See whose they are"),
        ([(701, 900)], "Remove the extra contexts"),
        ([(701, 3000), (702, 3000)], "They hold more than a context"),
    ],
)
def test_torchruns_pids_tell_whose_the_other_processes_are(tmp_path, others, fix):
    message = oom(requested=512, allocated=39708 - sum(mib for _, mib in others), others=others)

    report = report_on(tmp_path, prefixed("[rank0]: ", message) + torchrun_ending(701, 702))

    assert finding_of(report, "out-of-memory").fix.startswith(fix)
    assert (finding_of(report, "extra-context") is None) == (others[0][0] == 55)


@pytest.mark.parametrize(
    ("older", "latest"), [("slurm-99.out", "slurm-100.out"), ("run9.log", "run10.log"), ("train.log.1", "train.log")]
)
def test_of_two_attempts_the_latest_counts(tmp_path, older, latest):
    files = {name: prefixed("[rank0]: ", oom(requested=mib)) for name, mib in ((older, 4096), (latest, 2048))}

    assert [one.file for one in report_on(tmp_path, files).memory.out_of_memory] == [latest]


def test_a_word_that_ends_in_try_names_no_attempt(tmp_path):
    files = {f"telemetry{rank}.log": prefixed(f"[rank{rank}]: ", oom(gpu=rank)) for rank in range(2)}

    assert report_on(tmp_path, files).memory.out_of_memory_ranks == (0, 1)


def test_a_snapshot_and_its_log_are_one_crash(tmp_path):
    log = oom(requested=8000, allocated=500, unused=20, outside=600, total=8120)

    assert len(report_on(tmp_path, launched(7000) | {"train.log": log}).memory.out_of_memory) == 1


def test_all_ranks_that_failed_are_named(tmp_path):
    log = "".join(prefixed(f"[rank{rank}]: ", oom(gpu=rank)) for rank in range(8))

    found = finding_of(report_on(tmp_path, log), "out-of-memory")

    assert (found.ranks, found.title.partition(" ran")[0]) == (tuple(range(8)), "Ranks 0–7")


def test_a_snapshot_without_history_gives_only_a_lower_bound(tmp_path):
    report = report_on(tmp_path, {"rank0.pickle": pickle.dumps(snapshot() | {"device_traces": [[]]})})

    assert "is at least" in report.memory.peak_summary
