"""Our stats table against the one that torch-tb-profiler's own library makes."""

import gzip
import importlib.util
import json
import time

import pytest

from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.tb_profiler.table import tb_profiler_table
from tests.support.gloo import run_ranks
from tests.support.nccl_traces import Job, build_traces, write_run
from tests.support.peer import use_peer
from tests.support.shared import DATA, needs_shared


def table_of(folder, rank=0, window=None, **options):
    return tb_profiler_table(str(folder), load_run(str(folder), LoadOptions(window=window)).report, rank, **options)


def cells(table, name):
    return {cell.column: cell for row in table.rows if row.name == name for cell in row.cells}


def train(folder):
    import torch

    layers = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 200))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.1)
    with torch.profiler.profile(record_shapes=True) as profiler:
        for _ in range(4):
            model(torch.rand(4, 300)).sum().backward()
        # gloo's thread closes its span after it has woken the caller, and an open span is not timed.
        time.sleep(0.2)
    # torch-tb-profiler itself would not look at a file of this name.
    profiler.export_chrome_trace(str(folder / f"worker {torch.distributed.get_rank()}.json"))


def test_we_agree_on_calls_sizes_and_latencies_of_a_real_gloo_job(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    use_peer(monkeypatch)
    run_ranks(train, 2, tmp_path)

    table = table_of(tmp_path, rank=1)

    assert {row.name for row in table.rows} == {"gloo:all_reduce", "gloo:broadcast"}
    for row in table.rows:
        for cell in row.cells[:5]:
            assert cell.theirs == pytest.approx(cell.ours, abs=1 if cell.unit == "us" or "Avg" in cell.column else 0)
            assert cell.theirs > 0
            assert cell.explanation is None
    assert cells(table, "gloo:all_reduce")["Total Size"].theirs == 4 * 4 * (300 * 301 + 600 + 200 * 301)


@needs_shared
def test_its_size_of_zero_on_resnet50_is_explained(monkeypatch):
    use_peer(monkeypatch)

    row = cells(table_of(DATA / "traces" / "ddp-resnet50-a100-ws2"), "nccl:all_reduce")

    assert (row["Calls"].ours, row["Calls"].theirs, row["Calls"].explanation) == (15, 15, None)
    assert (row["Total Size"].ours, row["Total Size"].theirs) == (306_684_384, 0)
    assert "15 of these 15 calls lack" in row["Total Size"].explanation
    assert all("Believe ours" in cell.explanation for cell in row.values() if cell.column != "Calls")


def test_it_gets_the_files_of_our_window_whatever_they_are_called(tmp_path, monkeypatch):
    use_peer(monkeypatch)
    write_run(tmp_path, Job(first_step=20, steps=3))
    for rank, document in enumerate(build_traces(Job(first_step=5, steps=2))):
        (tmp_path / f"old [{rank}] é.json").write_bytes(gzip.compress(json.dumps(document).encode()))

    row = cells(table_of(tmp_path, window=0), "nccl:all_reduce")

    assert row["Total Size"].theirs == row["Total Size"].ours == 2 * sum(Job().bucket_bytes)
    assert "Believe ours" in row["Total Latency"].explanation


def test_a_file_that_it_cannot_read_is_named(tmp_path, monkeypatch):
    use_peer(monkeypatch)
    cut = write_run(tmp_path)[0]
    cut.write_bytes(cut.read_bytes()[:-200])

    assert f"cannot read `{cut.name}`" in table_of(tmp_path).unknown


def test_a_worker_that_takes_too_long_is_stopped(tmp_path, monkeypatch):
    use_peer(monkeypatch)
    write_run(tmp_path)

    assert "was stopped" in table_of(tmp_path, timeout_s=0.001).unknown


def test_without_it_the_extra_is_named(tmp_path):
    if importlib.util.find_spec("torch_tb_profiler"):
        pytest.skip("torch-tb-profiler is installed")
    write_run(tmp_path)

    assert "`profiler` extra" in table_of(tmp_path).unknown
