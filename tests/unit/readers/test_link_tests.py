import gzip
import io
import json
import tracemalloc
from pathlib import Path

import pytest

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.loading.logdir.readers import READERS
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.model.run import Limits
from ddp_buckets_plugin.model.side_files import LinkSample, LinkTest
from ddp_buckets_plugin.readers.link_tests import ProbeResults, ProbeTiming, encode_probe_results, read_probe_results
from ddp_buckets_plugin.readers.sniff import may_be_link_test
from tests.support.command_line import ddp_buckets
from tests.support.logdirs import Job, file_problems
from tests.support.shared import DATA, needs_shared

SAMPLES = (LinkSample(1024, 20.48), LinkSample(1_048_576, 131.1), LinkSample(67_108_864, 3355.0))


def log(middle="sum      -1", factor=1.5, title="", last="0"):
    """A log of 4 ranks. ``middle`` is the columns between the type and the time."""
    lines = [
        title,
        "# nThread 1 nGpus 4 minBytes 1024 maxBytes 67108864 step: 2(factor) warmup iters: 5 iters: 20 validation: 1",
        *(f"#  Rank  {n} Group  0 Pid   4242 on    example device  {n} [0x07] Example GPU" for n in range(4)),
        "#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw",
        "#        (B)    (elements)                               (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)",
    ]
    for sample in (LinkSample(0, 9.0), *SAMPLES):
        algbw = sample.size_bytes / sample.time_us / 1e3
        times = f"{sample.time_us:8g} {algbw:7.2f} {algbw * factor:7.2f} {last:>6}"
        lines.append(f"{sample.size_bytes:12} {sample.size_bytes // 4:13}     float {middle:>15} {times} {times}")
    return "\n".join([*lines, "# Avg bus bandwidth    : 14.0", ""])


def read(text, file="test.log"):
    data = text.encode() if isinstance(text, str) else text
    reader = next(reader for reader in READERS if reader.recognises(file, data[:4096]))
    tests = [item for item in reader.read(io.BytesIO(data), file, Limits()).items if isinstance(item, LinkTest)]
    return [(test.operation, test.world_size, test.samples) for test in tests]


@pytest.mark.parametrize(
    ("text", "file", "operation"),
    [
        (log(), "a.log", "all_reduce"),
        (log("sum", last="5e-07"), "a.log", "all_reduce"),
        (log("sum", last="N/A"), "all_gather.log", "all_reduce"),
        (log("none      -1", 0.75), "a.log", "all_gather"),
        (log("", 0.75), "alltoall.txt", "all_to_all"),
        (log(factor=0.75), "a.log", "reduce_scatter"),
        (log("none       0", 1), "a.log", "broadcast"),
        (log("sum       0", 1), "a.log", "reduce"),
        (log(factor=1), "a.log", "send_recv"),
        (log("none      -1", 0.75, "# Collective test starting: alltoall_perf"), "a.log", "all_to_all"),
        (log(factor=0.75, title="$ ./build/reduce_scatter_perf -b 1K -e 64M -g 4"), "a.log", "reduce_scatter"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_every_layout_of_columns_gives_the_same_times_and_its_operation(text, file, operation):
    assert read(text, file) == [(operation, 4, SAMPLES)]


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(log().replace("\n", "\r\n").encode("utf-16"), id="PowerShell"),
        pytest.param("".join(f"0: {line}\n" for line in log().splitlines()), id="srun --label"),
        pytest.param("".join(f"[1,0]<stdout>:{line}\n" for line in log().splitlines()), id="mpirun --tag-output"),
        pytest.param(f"Here is what I get:\n```\n{log()}```\n", id="forum post"),
        pytest.param("\n".join(" ".join(line.split()) for line in log().splitlines()), id="spaces collapsed"),
        pytest.param(log().replace("-1 ", "-1node:1:2 [0] NCCL INFO Connected all rings\n ", 2), id="debug in a row"),
        pytest.param(log() + "   134217728      33554432     float     sum      -1   67", id="cut in a row"),
        pytest.param("\n".join(log().splitlines()[6:]), id="without its head"),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(saved):
    data = saved if isinstance(saved, bytes) else saved.encode()

    assert read(data, "output.txt") == read(data, "nccl_result") == [("all_reduce", 4, SAMPLES)]


def test_one_file_can_hold_several_tests():
    assert [operation for operation, *_ in read(log() + log("none      -1", 0.75))] == ["all_reduce", "all_gather"]


@pytest.mark.parametrize(
    ("title", "has_head", "operation"), [("", True, None), ("", False, None), ("all_reduce_perf", False, "all_reduce")]
)
def test_a_bus_bandwidth_of_zero_shows_one_gpu_and_no_operation(title, has_head, operation):
    """nccl-tests multiplies by 2 (n - 1) / n for an all-reduce, and by (n - 1) / n for a reduce-scatter."""
    lines = log(factor=0).splitlines()

    assert read("\n".join([title, *lines[1:3] * has_head, *lines[6:]])) == [(operation, 1, SAMPLES)]


def test_a_failed_test_is_named():
    with pytest.raises(InputError, match=r"nccl-tests\.log .* no timed message"):
        read("\n".join(log().splitlines()[:8]) + "\nTest NCCL failure common.cu:954", "nccl-tests.log")


def test_a_test_that_cannot_be_told_asks_for_its_name():
    with pytest.raises(InputError, match="in the file's name"):
        read(log("", 1), "nccl-tests.log")


def test_a_training_log_is_no_link_test():
    assert read("node:1:1 [0] NCCL INFO Using network IB\n100 200 loss 0.52 0.61 0.70 12\n", "nccl.log") == []


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("nccl_rank0", b'{"schemaVersion": 1, "NCCL version": 2}'),
        ("nccl_rank0", b' [\n{"name": "nccl:all_reduce"}'),
        ("nccl_rank0", gzip.compress(b"{}", mtime=0)),
        ("nvidia-smi.nccl-host.txt", b"| NVIDIA-SMI 550"),
        ("notes.txt", b"nothing of interest"),
    ],
)
def test_traces_and_other_files_are_left_alone(name, head):
    assert not may_be_link_test(name, head)


def probe_file(**timings_us):
    timings = tuple(
        ProbeTiming(
            operation="send_recv", contents=name, size_bytes=64, time_us=us, fastest_us=us, slowest_us=us, first_us=us
        )
        for name, us in timings_us.items()
    )
    return encode_probe_results(ProbeResults(backend="gloo", world_size=2, timings=timings))


def test_the_released_format_of_the_probes_results_still_opens():
    data = (Path(__file__).parents[2] / "fixtures" / "probe_results" / "version-1.json").read_bytes()

    tests = read_probe_results(data, "link-probe.gloo.2-ranks.json")

    assert [(test.operation, test.world_size, test.samples) for test in tests] == [
        (operation, 2, (LinkSample(1024, 40.24), LinkSample(1 << 20, 10515.76)))
        for operation in ("all_reduce", "send_recv")
    ]


def test_the_probes_results_are_known_with_their_keys_in_any_order():
    data = probe_file(zeros=5.0, random=7.0)
    reordered = json.dumps(dict(reversed(json.loads(data).items())), indent=4).encode()

    assert read(reordered, "results.json") == read(data, "results.json")


def test_the_probes_yardstick_is_its_random_data():
    data = probe_file(zeros=5.0, random=7.0)

    assert read(data, "renamed.json") == read(data, "probe.txt") == [("send_recv", 2, (LinkSample(64, 7.0),))]


@pytest.mark.parametrize(
    "data", [probe_file(random=7.0)[:-20], probe_file(random=0.0), probe_file(random=7.0).replace(b": 1,", b": 2,", 1)]
)
def test_an_unusable_result_of_the_probe_is_named(data):
    with pytest.raises(InputError, match=r"probe\.json"):
        read(data, "probe.json")


def beside_traces(folder, data, name="slurm-1.out", **limits):
    Job().write_all(folder)
    (folder / name).write_bytes(data)
    run = load_run(str(folder), LoadOptions(limits=Limits(**limits))).evidence.run
    return [(test.operation, test.world_size, test.samples) for test in run.all_of(LinkTest)], file_problems(run)


@pytest.mark.parametrize("line", [b"step 100 loss 0.52\n", b"\r 45%|####  | 450/1000", b"\xff\x00"], ids=str)
def test_a_long_job_log_passes_a_check_and_is_never_held_whole(tmp_path, line):
    Job().write_all(tmp_path)
    assert ddp_buckets("check", tmp_path, "--fail-on", "critical,over-limit").status == 0
    (tmp_path / "slurm-1.out").write_bytes(b"Starting\n" * 100 + line * (18_000_000 // len(line)))

    tracemalloc.start()
    status = ddp_buckets("check", tmp_path, "--fail-on", "critical,over-limit").status
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert (status, peak_bytes < 9_000_000) == (0, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_tests_in_a_long_job_log_are_found(tmp_path, encoding):
    training = "step 100 loss 0.52\n" * 40_000
    debugged = log().replace("\n  ", "\n" + "node:1:2 [0] NCCL INFO Connected all rings\n" * 3000 + "  ")
    text = training + debugged + training + log("none      -1", 0.75) + training

    found = beside_traces(tmp_path, text.encode(encoding), side_file_bytes=10_000)

    assert found == ([("all_reduce", 4, SAMPLES), ("all_gather", 4, SAMPLES)], set())


@pytest.mark.parametrize(
    ("name", "data"), [("a.log", log().encode()), ("a.json", probe_file(random=7.0))], ids=["log", "probe"]
)
def test_a_measurement_that_is_itself_too_large_is_named(tmp_path, name, data):
    assert beside_traces(tmp_path, data, name, side_file_bytes=100) == ([], {("over-limit", name)})


@needs_shared
@pytest.mark.parametrize(
    ("name", "operation", "time_us"),
    [("nccl_allreduce.log", "all_reduce", 63896), ("nccl_allgather.log", "all_gather", 33646)],
)
def test_public_logs(name, operation, time_us):
    ((found, world_size, samples),) = read((DATA / "nccl-tests" / name).read_bytes())

    assert (found, world_size, samples[-1]) == (operation, 8, LinkSample(8 << 30, time_us))
