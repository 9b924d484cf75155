import resource
import subprocess

import pytest

from tests.support.command_line import COMMAND, ddp_buckets
from tests.support.logdirs import Job

PAGE_START = b"<!DOCTYPE html>"


@pytest.fixture
def run(tmp_path):
    Job().write_all(tmp_path / "run", "rank{}.pt.trace.json.gz")
    return tmp_path / "run"


@pytest.fixture(params=["report", "compare"])
def export(request, run):
    """The words of a command, up to the file that it is to write."""
    return [request.param, *[run] * (1 + (request.param == "compare")), "--no-cache", "--html"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_taking_html_for_a_switch_costs_no_trace(run):
    before = contents(run)

    status, _, stderr = ddp_buckets("report", "--html", *sorted(before))

    assert (status, contents(run)) == (2, before)
    assert "rank0.pt.trace.json.gz" in stderr


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("nvidia-smi.txt", b""),
        ("rank2.pt.trace.json", b""),
        ("base.json", b'{"schema": 1, "runs": []}'),
        ("index.html", b"<!DOCTYPE html>\n<title>Our team</title>"),
    ],
)
def test_no_other_file_is_overwritten_even_through_a_link(export, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    (tmp_path / "link.html").symlink_to(name)

    assert [ddp_buckets(*export, tmp_path / target).status for target in (name, "link.html")] == [2, 2]
    assert (tmp_path / name).read_bytes() == data


def test_an_empty_file_and_an_earlier_page_are_replaced_where_they_are(export, run, tmp_path):
    page, link = tmp_path / "page.html", tmp_path / "latest.html"
    page.touch(mode=0o600)
    link.symlink_to(page)
    assert ddp_buckets("report", run.rename(tmp_path / "earlier"), "--html", page).status == 0
    (tmp_path / "earlier").rename(run)

    assert ddp_buckets(*export, link).status == 0
    assert b"<title>run " in page.read_bytes()
    assert (link.is_symlink(), page.stat().st_mode & 0o777) == (True, 0o600)


@pytest.mark.parametrize(("target", "cause"), [("absent/page.html", "No such file"), (".", "Is a directory")])
def test_the_destination_is_checked_before_any_trace_is_looked_for(export, run, tmp_path, target, cause):
    run.rename(tmp_path / "elsewhere")

    status, _, stderr = ddp_buckets(*export, tmp_path / target)

    assert status == 2
    assert f"Cannot write {tmp_path / target}: {cause}" in stderr


def test_a_write_that_fails_halfway_keeps_the_earlier_page(export, tmp_path):
    ddp_buckets(*export, tmp_path / "page.html")
    before = contents(tmp_path)

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    done = subprocess.run([*COMMAND, *export, tmp_path / "page.html"], preexec_fn=fill_the_disk, capture_output=True)

    assert (done.returncode, contents(tmp_path)) == (2, before)


def test_the_page_can_go_to_standard_output_wherever_that_leads(run, tmp_path):
    command = [*COMMAND, "report", run, "--html", "/dev/stdout"]
    with (tmp_path / "log").open("wb", buffering=0) as log:
        log.write(b"before\n")
        subprocess.run(command, stdout=log, check=True)

    assert subprocess.check_output(command).startswith(PAGE_START)
    assert (tmp_path / "log").read_bytes().startswith(b"before\n" + PAGE_START)
