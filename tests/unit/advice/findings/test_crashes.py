import json

import pytest

from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.model.side_files import LinkTest
from ddp_buckets_plugin.model.units import MIB
from tests.support.command_line import ddp_buckets, flowing
from tests.support.crashes import SECRET, all_nccl, finding_of, oom, pickled, prefixed, report_on, write_files
from tests.support.logdirs import Job, file_problems, only_report, reports_in
from tests.support.nccl_traces import Job as GpuJob
from tests.support.nccl_traces import write_run
from tests.support.nvidia_smi import stray_context_cards, table
from tests.support.shared import DATA, needs_shared, shared_names

CONTEXTS = [(701, 512), (702, 512), (703, 512)]
CROWDED = oom(requested=1024, others=CONTEXTS)
NCCL_TEST_HEAD = (
    "# nThread 1 nGpus 2 minBytes 8 maxBytes 8 step: 2(factor) warmup iters: 5 iters: 20 validation: 1\n"
    "#  Rank  0 Group  0 Pid 1 on a device  0\n#  Rank  1 Group  0 Pid 1 on a device  1\n"
)
NCCL_TEST_ROW = "  1000000  250000  float  sum  -1  100.0  10.00  10.00  0  100.0  10.00  10.00  0\n"


def ids(report):
    return [finding.id for finding in report.findings if finding.id != "crash"]


@pytest.mark.parametrize(
    ("text", "cause", "others"),
    [
        (oom(), "too_large", []),
        (oom(allocated=30720, unused=8192), "fragmentation", ["fragmentation"]),
        (oom(allocated=30720, unused=8192, requested=10240), "too_large", []),
        (oom(allocated=39600, unused=330, requested=20), "too_large", []),
        (CROWDED, "other_processes", ["extra-context"]),
        (oom(requested=4096, others=CONTEXTS), "too_large", ["extra-context"]),
        (oom(allocated=2048, others=[(9, 36864)]), "other_processes", []),
        (oom(allocated=2048, others=[(9, 36864)], own=8), "other_processes", []),
        (oom(own=8), "too_large", []),
        (oom(others=[(9, 100)]), "too_large", []),
        (oom(allocated=2048, outside=37888), "outside_allocator", []),
        (oom(allocated=19456, middle="20.00 GiB allowed; "), "limit", []),
        (all_nccl() + "[rank2]: " + oom(allocated=512, others=[(700, 38400)]), "wrong_gpu", []),
        ("RuntimeError: CUDA error: out of memory", "unknown", []),
    ],
    ids=[
        "a real lack",
        "fragmented",
        "too large even for the cache",
        "an ordinary cache",
        "contexts",
        "contexts that would not have made room",
        "another job",
        "another job, from a container",
        "itself, from a container",
        "one small stranger",
        "another library",
        "its own limit",
        "another rank's GPU",
        "no figures",
    ],
)
def test_the_cause_of_a_failed_allocation(tmp_path, text, cause, others):
    report = report_on(tmp_path, text)

    assert ([each.cause for each in report.memory.out_of_memory], ids(report)) == ([cause], ["out-of-memory", *others])


@pytest.mark.parametrize(
    ("holder", "cause"),
    [({"others": [(9, 8192)]}, "other_processes"), ({"outside": 9216}, "outside_allocator")],
)
@pytest.mark.parametrize(("requested", "needs_both"), [(12288, True), (8704, False)])
def test_a_job_that_would_fit_an_empty_card_is_not_told_to_shrink(tmp_path, holder, cause, requested, needs_both):
    """Only 1 GiB is free, and the cache has 6 GiB in pieces."""
    report = report_on(tmp_path, oom(requested, allocated=24576, unused=6144, **holder))

    found = finding_of(report, "out-of-memory")
    assert report.memory.out_of_memory[0].cause == cause
    assert ("expandable_segments" in found.fix, "in pieces" in found.detail) == (needs_both, needs_both)


def test_what_others_hold_does_not_count_as_a_lack_of_the_card(tmp_path):
    found = finding_of(report_on(tmp_path, oom(requested=4096, others=CONTEXTS)), "out-of-memory")

    assert "at least 2,048 MiB more than the card has" in found.detail


def test_nccls_lines_tell_whose_the_contexts_are_also_from_another_file(tmp_path):
    report = report_on(tmp_path, {"job.out": all_nccl(), "job.err": CROWDED})

    assert [finding.ranks for finding in report.findings] == [(0,), (0,), (1, 2, 3)]
    assert [(row.rank, row.pid, row.extra) for row in report.gpus[0].processes] == [
        (n, 700 + n, n > 0) for n in range(4)
    ]
    assert (report.traced, report.world_size, report.ranks) == (False, 4, ())


def test_a_launchers_repeat_and_a_second_ranks_failure_make_one_finding(tmp_path):
    text = "[rank0]: " + oom() + "[rank1]: " + oom(gpu=1) + "Root Cause (first observed failure):\n  " + oom()

    report = report_on(tmp_path, text)

    assert ([each.rank for each in report.memory.out_of_memory], report.findings[0].ranks) == ([0, 1], (0, 1))


def test_a_failure_that_was_caught_is_only_a_warning(tmp_path):
    report = report_on(tmp_path, "conv.py:456: UserWarning: Plan failed with an " + oom())

    assert finding_of(report, "out-of-memory").severity == "warning"


@pytest.mark.parametrize(("first_pid", "severity", "contexts"), [(1000, "critical", 1), (700, "warning", 0)])
def test_a_log_beside_traces_counts_fully_only_if_it_is_of_the_same_start(tmp_path, first_pid, severity, contexts):
    write_run(tmp_path, GpuJob())

    report = report_on(tmp_path, all_nccl(2, first_pid=first_pid) + "[rank0]: " + oom(others=[(first_pid + 1, 512)]))

    assert (report.strategy, finding_of(report, "out-of-memory").severity) == ("ddp", severity)
    assert [(c.gpu, c.bytes) for c in report.ranks[1].memory.extra_contexts or ()] == [(0, 512 * MIB)] * contexts


@pytest.mark.parametrize(
    ("log", "fix"),
    [
        (all_nccl(per_host=2, network="Socket", via="[send] via NET/Socket/0"), "ibv_devinfo"),
        (all_nccl(per_host=2, network="Socket"), "ibv_devinfo"),
        (
            "node0:700:9 [0] NCCL INFO NCCL_IB_DISABLE set by environment to 1.\n"
            + all_nccl(per_host=2, network="Socket"),
            "Unset `NCCL_IB_DISABLE`",
        ),
        (all_nccl(per_host=2, via="[send] via NET/IB/0/GDRDMA"), None),
        (all_nccl(network="Socket", via="via P2P/CUMEM"), None),
        (all_nccl(network="Socket"), None),
    ],
    ids=["sockets", "no channels", "disabled", "InfiniBand", "one host", "one host and no channels"],
)
def test_sockets_are_slow_only_where_data_goes_through_them(tmp_path, log, fix):
    Job(world_size=4, pid=700).write_all(tmp_path)

    found = finding_of(report_on(tmp_path, log), "slow-transport")

    assert fix in found.fix if fix else found is None


def test_one_log_can_hold_everything_and_none_of_its_text_reaches_a_report(tmp_path):
    listing = prefixed("0: ", table(stray_context_cards(700, 701)))
    sockets = all_nccl(2, network="Socket", via="[send] via NET/Socket/0")
    parts = [listing, NCCL_TEST_HEAD + NCCL_TEST_ROW, sockets, f"[rank1]: {SECRET} {oom(gpu=1).strip()} {SECRET}\n"]
    folder = write_files(tmp_path / "run", {"slurm-7.out": f"TOKEN={SECRET}\n".join(["", *parts, ""])})

    run = load_run(str(folder), LoadOptions())
    ddp_buckets("report", folder, "--html", tmp_path / "page.html")
    outputs = [ddp_buckets("report", folder, *flags).stdout for flags in ([], ["--json"], ["--markdown"])]

    assert {f.id: f.ranks for f in run.report.findings} == {
        "crash": (1,),
        "out-of-memory": (1,),
        "extra-context": (1,),
        "slow-transport": (0, 1),
    }
    assert [test.operation for test in run.evidence.run.all_of(LinkTest)] == ["all_reduce"]
    for text in (*outputs, (tmp_path / "page.html").read_text()):
        assert ("ran out of memory" in flowing(text), SECRET in text) == (True, False)


@pytest.mark.parametrize(
    ("name", "text", "problem", "status"),
    [
        ("slurm-7.out", NCCL_TEST_HEAD, "skipped-output", 0),
        ("train.log", table(stray_context_cards())[:900], "skipped-output", 0),
        ("all_reduce_perf.log", NCCL_TEST_HEAD, "unreadable", 1),
    ],
    ids=["a failed test in a job's log", "a cut table in it", "a failed test's own file"],
)
def test_a_failed_tool_inside_a_job_log_blocks_no_check(tmp_path, name, text, problem, status):
    Job().write_all(tmp_path)

    assert file_problems(report_on(tmp_path, {name: text})) == {(problem, name)}
    assert ddp_buckets("check", tmp_path, "--fail-on", "critical").status == status


def test_only_logs_that_tell_of_a_failure_or_of_nccl_make_runs(tmp_path):
    long = "step 1 loss 0.5\n" * 40_000
    logs = {"crashed": long + oom() + long, "long": long, "ranks": all_nccl(), "traced/inside": oom()}
    for folder, text in logs.items():
        write_files(tmp_path / folder, {"train.log": text})
    Job().write_all(tmp_path / "traced")

    assert list(reports_in(tmp_path)) == ["crashed", "ranks", "traced"]
    for folder in ("crashed", "ranks"):
        (tmp_path / folder / "train.log").unlink()
    assert load_run(str(tmp_path), LoadOptions()).report.name == "traced"


@pytest.mark.parametrize(("name", "data"), [("train.log", oom()), ("rank0.pickle", pickled())], ids=["log", "snapshot"])
def test_every_command_answers_for_a_run_without_a_trace(tmp_path, name, data):
    write_files(tmp_path, {name: data})
    commands = (
        ["report"],
        ["report", "--csv", "ranks"],
        ["plan", "--batch-size", 4],
        ["balance"],
        ["compare", tmp_path],
    )

    assert [ddp_buckets(command, tmp_path, *flags).status for command, *flags in commands] == [0] * len(commands)
    # Without a trace it has either failed or not been judged.
    assert ddp_buckets("check", tmp_path, "--fail-on", "critical").status == 1
    assert "limit" in ddp_buckets("report", tmp_path, "--max-side-file-mib", 0.0001).stderr


@needs_shared
@pytest.mark.parametrize("name", shared_names("logs"))
def test_the_shared_logs_give_their_expected_answers(name):
    expected = json.loads((DATA / "logs" / "expected.json").read_text())[name]
    causes = {
        "fifteen-contexts": "other_processes",
        "rank-prefix": "other_processes",
        "someone-else": "other_processes",
    }
    causes |= {"fragmented": "fragmentation", "too-large": "too_large", "cut-message": "unknown"}

    report = only_report(DATA / "logs" / name)

    assert ids(report) == expected["findings"]
    assert [each.cause for each in report.memory.out_of_memory] == [c for key, c in causes.items() if key in name]
    assert "hf_notreal" not in ddp_buckets("report", DATA / "logs" / name, "--json").stdout
    if "gpu" in expected:
        (gpu,) = (gpu for gpu in report.gpus if gpu.index == expected["gpu"])
        assert [row.bytes / MIB for row in gpu.processes] == pytest.approx(expected["process_mib"], abs=6)


@needs_shared
def test_a_real_capture_alone_shows_its_seven_contexts():
    assert finding_of(only_report(DATA / "sharded" / "capture"), "extra-context").cost_bytes == 7 * 614 * MIB
