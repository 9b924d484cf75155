import pytest

from tests.support.faulty_jobs import Work
from tests.support.gloo import run_ranks
from tests.support.gloo_jobs import profiled, train_with_delay
from tests.support.planning import analyse, balance_of, suggested
from tests.support.traces import run_of

torch = pytest.importorskip("torch")

BATCH_SIZE = 24
STEPS = 5


def train_with_slow_second_rank(folder, wrap, unit_s):
    """Sleeping stands in for work, so that a busy machine hardly changes the ratio. BatchNorm makes forward wait."""
    seconds_per_sample = unit_s * (1 + torch.distributed.get_rank())
    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
    module.register_forward_hook(lambda _, __, output: Work.apply(output, seconds_per_sample * len(output)))
    model = wrap(module)
    with profiled(folder, STEPS, skip=2) as profiler:
        for _ in range(2 + STEPS):
            model(torch.randn(BATCH_SIZE, 8)).sum().backward()
            profiler.step()


def shard(module):
    from torch.distributed import device_mesh, fsdp

    return fsdp.fully_shard(module, mesh=device_mesh.init_device_mesh("cpu", (2,)))


def all_jobs(folder):
    train_with_slow_second_rank(folder / "slow", torch.nn.parallel.DistributedDataParallel, 0.008)
    train_with_slow_second_rank(folder / "sharded", shard, 0.006)
    train_with_delay(folder / "late", slow_rank=0, phase="input", delay_s=0.3, batch_norm=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    run_ranks(all_jobs, 2, folder)
    return folder


def uneven_ranks(run):
    return [finding.ranks for finding in run.report.findings if finding.id == "uneven-load"]


@pytest.mark.parametrize("job", ["slow", "sharded"])
def test_a_rank_twice_as_slow_per_sample_gets_about_a_third(folder, job):
    run = analyse(run_of(folder / job))

    assert suggested(balance_of(run)) == pytest.approx([32, 16], abs=3)
    assert uneven_ranks(run) == [(1,)]


def test_waiting_in_forward_for_a_rank_that_is_late_in_its_input_is_no_load(folder):
    run = analyse(run_of(folder / "late"))

    assert max(share.compute_ms for share in balance_of(run).ranks) < 150
    assert uneven_ranks(run) == []
