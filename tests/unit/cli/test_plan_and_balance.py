import json

import pytest

from ddp_buckets_plugin.model.record import RECORD_KEY, Record
from ddp_buckets_plugin.records.codec import encode_record
from tests.support.command_line import ddp_buckets, flowing
from tests.support.nccl_traces import MIB, Job, Rank, write_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    write_run(folder, Job(shapes=((1024, 1024),) * 12, link_bytes_per_s=4e9, ranks={1: Rank(slowdown=2)}))
    return folder


@pytest.mark.parametrize(
    ("flags", "sizes_mib"),
    [
        (["--bucket-cap-mb", "default"], [4, 28, 16]),
        (["--bucket-cap-mb", "25"], [28, 20]),
        (["--bucket-cap-mb", "25", "--torch-version", "2.3"], [4, 28, 16]),
        ([], [4] * 12),
    ],
)
def test_plan_prints_the_layout_that_was_asked_for_or_the_recommended_one(run, flags, sizes_mib):
    plan = json.loads(ddp_buckets("plan", run, "--json", *flags).stdout)

    assert plan["schema"] == 1
    assert [bucket["bytes"] / MIB for bucket in plan["buckets"]] == sizes_mib
    assert plan["buckets"][0]["parameters"][0]["shape"] == [1024, 1024]
    assert isinstance(plan["step_change_ms"], float)


def test_plan_passes_on_the_other_settings(run):
    flags = ["--bucket-cap-mb", "8", "--bucket-views", "--no-compress", "--link-gbit", "10"]
    flags += ["--ranks", "16", "--strategy", "fsdp2", "--ranks-per-host", "4", "--memory-gib", "24"]
    flags += ["--host-link-gbit", "900", "--network-gbit", "50"]
    flags += ["--checkpointing", "--no-autocast", "--length", "64", "--accumulation", "3", "--expandable-segments"]

    what_if = json.loads(ddp_buckets("plan", run, "--json", *flags).stdout)["what_if"]

    assert what_if == {
        "bucket_cap_mb": 8,
        "torch_version": None,
        "bucket_views": True,
        "compress": False,
        "link_gbit": 10,
        "batch_size": None,
        "accumulation": 3,
        "length": 64,
        "checkpointing": True,
        "autocast": False,
        "keep_gradients": None,
        "expandable_segments": True,
        "ranks": 16,
        "strategy": "fsdp2",
        "ranks_per_host": 4,
        "host_link_gbit": 900,
        "network_gbit": 50,
        "memory_gib": 24,
    }


def test_plan_reads_as_advice_with_a_line_to_paste(run):
    text = ddp_buckets("plan", run).stdout

    assert "Simulated:" in text
    assert "12 all-reduces instead of 3" in flowing(text)
    assert "recommended" in text
    devices = "device_ids=[next(model.parameters()).device]"
    assert f"\n    model = DistributedDataParallel(model, {devices}, bucket_cap_mb=4)" in text


def test_balance_prints_json_and_text(run):
    balance = json.loads(ddp_buckets("balance", run, "--json").stdout)
    text = ddp_buckets("balance", run).stdout

    rows = [
        (each["rank"], each["batch_size"], each["suggested_batch_size"], each["loss_weight"])
        for each in balance["ranks"]
    ]
    assert (balance["schema"], rows) == (1, [(0, 32, 43, 86 / 64), (1, 32, 21, 42 / 64)])
    assert "43 + 21 instead of 32 + 32" in flowing(text)
    assert "    sampler = UnevenSampler(dataset, batch_sizes=[43, 21])\n" in text


@pytest.mark.parametrize("flags", [["--bucket-cap-mb", "-1"], ["--torch-version", "latest"], ["--link-gbit", "0"]])
def test_a_bad_setting_is_a_usage_error(run, flags):
    result = ddp_buckets("plan", run, *flags)

    assert (result.status, result.stdout) == (2, "")
    assert result.stderr


@pytest.mark.parametrize("command", ["plan", "balance"])
def test_a_run_with_nothing_readable_names_its_file(tmp_path, command):
    (tmp_path / "rank0.pt.trace.json").write_text("")

    result = ddp_buckets(command, tmp_path, "--json")

    assert (result.status, result.stdout) == (2, "")
    assert "rank0.pt.trace.json" in result.stderr


@pytest.mark.parametrize("version", ["unknown", "2", "nightly-2.9"])
def test_a_recorded_version_that_names_no_release_counts_as_not_known(tmp_path, version):
    header = {RECORD_KEY: json.loads(encode_record(Record(torch_version=version)))}
    write_run(tmp_path, Job(ranks={rank: Rank(header=header) for rank in range(2)}))

    status, stdout, _ = ddp_buckets("plan", tmp_path, "--bucket-cap-mb", "100", "--json")

    assert (status, [bucket["bytes"] for bucket in json.loads(stdout)["buckets"]]) == (0, [sum(Job().parameter_bytes)])
