"""What a command line or a log's margin holds reaches no report."""

import pytest

from ddp_buckets_plugin.model.side_files import program_name
from tests.support.command_line import ddp_buckets
from tests.support.crashes import oom
from tests.support.nccl_traces import Job, write_run
from tests.support.nvidia_smi import FORMS, Card, Process

SECRET = "abc10def9"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (f"python train.py --token {SECRET}", "python"),
        (f"/home/{SECRET}/env/bin/python3.11 -u train.py --url https://x/{SECRET}", "python3.11"),
        ("...nda3/envs/x/bin/python", "python"),
        ("/usr/lib/xorg/Xorg", "Xorg"),
        ("ray::RayTrainWorker", "ray::RayTrainWorker"),
        (rf"C:\Program Files\{SECRET}\app.exe --key {SECRET}", "app.exe"),
        (f"python --out {SECRET}.exe", "python"),
        (f"...{SECRET}", None),
        (f"...ken {SECRET} --lr 1", None),
        (f"...s://host/{SECRET}", None),
        (f"TOKEN={SECRET} python", None),
    ],
)
def test_only_a_programs_base_name_is_kept(command, name):
    assert program_name(command) == name


@pytest.mark.parametrize("form", FORMS)
def test_no_export_holds_a_command_line_or_a_logs_prefix(tmp_path, form):
    write_run(tmp_path / "run", Job())
    cards = [Card(gpu, [Process(1000 + gpu, 3614), Process(9, 900, f"python -t {SECRET}")]) for gpu in range(2)]
    (tmp_path / "run" / "nvidia-smi.txt").write_text(FORMS[form](cards))
    (tmp_path / "run" / "train.log").write_text(f"{SECRET}: {oom()}")

    printed = [ddp_buckets("report", tmp_path / "run", *flag).stdout for flag in ([], ["--json"], ["--markdown"])]
    ddp_buckets("report", tmp_path / "run", "--html", tmp_path / "page.html")

    assert all("out of memory" in text for text in printed)
    assert not any(SECRET in text for text in (*printed, (tmp_path / "page.html").read_text(encoding="utf-8")))
