import pytest

from ddp_buckets_plugin.cli.demo import EXAMPLES
from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.loading.runs import LoadOptions, load_run
from ddp_buckets_plugin.report.queries import answer
from ddp_buckets_plugin.schema.plan import WhatIf
from tests.support import nccl_traces
from tests.support.logdirs import Job


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    for rank in (1, 2):
        Job(world_size=3).write(folder / f"{rank}.json", rank)
    return load_run(str(folder), LoadOptions())


def test_rank_and_step_are_passed_on_and_default_to_the_reference_rank(run):
    asked = answer("timeline", run, {"rank": "2", "step": "3"})

    assert (asked.rank, asked.step) == (2, 3)
    assert answer("timeline", run, {"rank": "", "step": ""}).rank == 1
    assert answer("memory_curve", run, {"rank": "2"}).rank == 2


@pytest.mark.parametrize(
    ("route", "params", "complaint"),
    [
        ("timeline", {"rank": "0"}, "no trace of rank 0"),
        ("timeline", {"step": "2.5"}, "`step` must be a whole number"),
        ("timeline", {"step": "99"}, "99"),
        ("run", {"rank": "9" * 5000}, "`rank` must be a whole number"),
        ("plan", {"cap": "nan"}, "`cap` must be a number"),
        ("plan", {"cap": "-1"}, "`cap` must be a number"),
        ("plan", {"link": "0"}, "`link` must be a number above 0"),
        ("plan", {"views": "yes"}, "`views` must be 0 or 1"),
    ],
)
def test_a_bad_argument_is_named(run, route, params, complaint):
    with pytest.raises(UsageError, match=complaint):
        answer(route, run, params)


def test_plan_arguments_become_a_what_if(run, monkeypatch):
    monkeypatch.setattr("ddp_buckets_plugin.advice.plans.plan.make_plan", lambda _, what_if: what_if)
    params = {"cap": "default", "torch": "2.3", "views": "1", "compress": "0", "link": "2.5"}

    assert answer("plan", run, params) == WhatIf(
        bucket_cap_mb="default", torch_version="2.3", bucket_views=True, compress=False, link_gbit=2.5
    )
    assert answer("plan", run, {"cap": "0"}) == WhatIf(bucket_cap_mb=0)


@pytest.mark.parametrize("route", ["plan", "balance"])
def test_advice_starts_from_the_step_that_the_report_shows(route):
    run = load_run(str(EXAMPLES / "slow-link"), LoadOptions())

    assert answer(route, run, {}).step_ms == pytest.approx(run.report.summary.mean_step_us / 1e3)


def test_the_map_of_arrivals_names_the_call_at_which_the_others_waited(tmp_path):
    nccl_traces.write_run(tmp_path, nccl_traces.Job(world_size=3, ranks={1: nccl_traces.Rank(delay_us=9000)}))
    run = load_run(str(tmp_path), LoadOptions())

    calls = answer("arrivals", run, {}).latest_call
    timeline = answer("timeline", run, {"rank": "1", "step": "6"})

    # Each step sends three buckets, and the others wait the whole 9 ms at the first.
    assert calls == ((None,) * 3, (0, 3, 6), (None,) * 3)
    assert [(transfer.call, transfer.bucket) for transfer in timeline.transfers] == [(3, 0), (4, 1), (5, 2)]
