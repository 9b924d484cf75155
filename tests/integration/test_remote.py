"""S3 against a moto server on loopback."""

import json
import sys

import boto3
import fsspec
import pytest

from ddp_buckets_plugin import load
from ddp_buckets_plugin.errors import InputError
from tests.support import nvidia_smi
from tests.support.logdirs import Job, file_problems, files_by_rank, only_report
from tests.support.s3 import running_moto, use_only_moto
from tests.support.tensorboard import ask_json, fetch, run_names, running_tensorboard, wait_for


@pytest.fixture(scope="module")
def endpoint():
    with running_moto() as url:
        yield url


@pytest.fixture(autouse=True)
def only_moto(endpoint, monkeypatch, tmp_path):
    use_only_moto(endpoint, monkeypatch, tmp_path)


@pytest.fixture
def put(only_moto, endpoint):
    client = boto3.session.Session().client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket="team")
    return lambda key, text: client.put_object(Bucket="team", Key=key, Body=text.encode())


def test_the_tab_reads_a_bucket_and_sees_a_late_file(put):
    put("tab/cap [25] é/rank0.json", Job().text(0))
    put("tab-beside/other/rank0.json", Job().text(0))

    with running_tensorboard("--logdir", "s3://team/tab/", "--ddp_buckets_jobs=1") as url:

        def ranks():
            (name,) = run_names(url, rescan=1)
            return ask_json(url, "run", run=name)["rank_numbers"]

        assert run_names(url) == ["cap [25] é"]
        assert ranks() == [0]
        put("tab/cap [25] é/rank1.json", Job().text(1))
        wait_for(lambda: ranks() == [0, 1])


def test_a_bucket_gives_the_report_of_the_same_files_on_disk(put, tmp_path):
    for path in Job().write_all(tmp_path / "same"):
        put(f"same/{path.name}", path.read_text())
    put("same/", "")
    put("same/empty.txt", "")

    assert only_report("s3://team/same") == only_report(tmp_path / "same")


def test_side_files_and_traces_of_any_name_are_known_by_their_first_bytes(put):
    put("sides/first", Job().text(0))
    put("sides/second", Job().text(1))
    put("sides/nvidia-smi.txt", nvidia_smi.table(nvidia_smi.stray_context_cards()))

    report = only_report("s3://team/sides")

    assert files_by_rank(report) == {0: "first", 1: "second"}
    assert [gpu.used_bytes >> 20 for gpu in report.gpus] == [4189, 3614]


def test_an_overwritten_object_is_read_again(put):
    put("again/rank0.json", Job().text(0))
    put("again/rank1.json", "")
    assert ("truncated", "rank1.json") in file_problems(only_report("s3://team/again"))

    put("again/rank1.json", Job().text(1))

    assert files_by_rank(only_report("s3://team/again")) == {0: "rank0.json", 1: "rank1.json"}


def test_an_absent_bucket_is_named():
    with pytest.raises(InputError, match="s3://absent/logs: it does not exist"):
        load("s3://absent/logs")


def test_missing_credentials_are_named_in_the_tab(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")

    with running_tensorboard("--logdir", "s3://team/logs") as url:
        assert run_names(url) == []
        (error,) = ask_json(url, "runs")["errors"]
        assert json.loads(fetch(f"{url}data/plugins_listing")[2])["ddp_buckets"]["enabled"]

    assert "s3://team/logs" in error
    assert "AWS_ACCESS_KEY_ID" in error


@pytest.mark.parametrize(("scheme", "package"), [("s3", "s3fs"), ("gs", "gcsfs")])
def test_a_missing_package_is_named(monkeypatch, scheme, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    with pytest.raises(ImportError):
        fsspec.get_filesystem_class(scheme)

    with pytest.raises(InputError, match=f"`pip install {package}`"):
        load(f"{scheme}://team/logs")
