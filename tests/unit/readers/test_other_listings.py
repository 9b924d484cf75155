import json
from datetime import datetime, timezone

import pytest

from ddp_buckets_plugin.errors import InputError
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.readers.captures import read_capture
from tests.support.crashes import LISTINGS, ROCM_SMI, finding_of, report_on


def cards(capture):
    return [
        (
            gpu.used_bytes / MIB,
            gpu.total_bytes / MIB,
            gpu.processes and {p.pid: p.size_bytes / MIB for p in gpu.processes},
        )
        for gpu in capture.samples[0]
    ]


@pytest.mark.parametrize("name", LISTINGS)
def test_every_tool_gives_the_same_cards_and_the_extra_context(tmp_path, name):
    capture = read_capture(LISTINGS[name].encode(), name)

    assert cards(capture) == [(4608, 16384, {41: 4096, 42: 512}), (4096, 16384, {42: 4096})]
    assert finding_of(report_on(tmp_path, {name: LISTINGS[name]}), "extra-context").cost_bytes == 512 * MIB


def test_gpustats_time_is_read_so_that_a_listing_of_another_day_is_known():
    dated_json = LISTINGS["gpustat.json"].replace('"gpus"', '"query_time": "2026-03-03T10:15:02.5", "gpus"')
    time_s = datetime(2026, 3, 3, 10, 15, 2, tzinfo=timezone.utc).timestamp()

    for text in (LISTINGS["gpustat.txt"], dated_json):
        assert read_capture(text.encode(), "gpustat.txt").span_s == (time_s, time_s)


def test_the_order_of_keys_does_not_matter():
    turned = json.dumps(json.loads(LISTINGS["amd-smi.json"], object_pairs_hook=lambda pairs: dict(pairs[::-1])))

    assert read_capture(turned.encode(), "amd-smi.json") == read_capture(
        LISTINGS["amd-smi.json"].encode(), "amd-smi.json"
    )


def test_a_listing_is_found_under_a_name_that_does_not_tell(tmp_path):
    assert finding_of(report_on(tmp_path, {"gpus.txt": LISTINGS["gpustat.txt"]}), "extra-context")


def test_a_sum_over_several_gpus_is_not_shared_out(tmp_path):
    capture = read_capture(ROCM_SMI.encode(), "rocm-smi.txt")
    report = report_on(tmp_path, {"rocm-smi.txt": ROCM_SMI})

    assert cards(capture) == [(4608, 16384, {41: 4096}), (4096, 16384, ())]
    assert (report.findings, "amd-smi process" in report.memory.notes[0]) == ((), True)


@pytest.mark.parametrize(
    "text",
    [
        '{"card0": {"VRAM Total Memory (B)": "2097152", "VRAM Total Used Memory (B)": "1048576"}}',
        "device,VRAM Total Memory (B),VRAM Total Used Memory (B)\ncard0,2097152,1048576\n",
        "gpu,total_vram,used_vram\n0,2,1\n",
    ],
)
def test_amds_forms_without_processes(text):
    assert cards(read_capture(text.encode(), "rocm-smi.txt")) == [(1, 2, None)]


def test_a_process_repeated_under_every_gpu_is_no_extra_context(tmp_path):
    text = LISTINGS["amd-smi.txt"].replace("512.0 MB", "4.0 GB")

    assert report_on(tmp_path, {"amd-smi.txt": text}).findings == ()


def test_gpustat_without_pids_says_how_to_get_them():
    capture = read_capture(b"[0] Example | 61'C,  97 % |  4608 / 16384 MB | me(4096M) me(512M)\n", "gpustat.txt")

    assert (cards(capture), "`gpustat -cp`" in capture.note) == ([(4608, 16384, None)], True)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("gpustat.txt", LISTINGS["gpustat.txt"][:-6], "cut short"),
        ("gpustat.txt", "", "empty. Run `gpustat -cp"),
        ("rocm-smi.txt", "GPU  Temp  VRAM%  GPU%\n0    50.0c   12%   0%\n", "--showmeminfo vram"),
    ],
)
def test_an_unusable_listing_names_the_file_and_the_cause(name, text, cause):
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_capture(text.encode(), name)
