"""Swapping two runs mirrors the outcome, and a run is the same as itself, whatever is assumed or missing."""

import itertools
import json
from importlib.resources import files

import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import gather_evidence
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.review.comparison import compare_runs
from tests.support.shared import DATA, needs_shared, shared_names
from tests.support.synthetic_runs import report_on
from tests.support.traces import make_run, traces_in
from tests.unit.report.test_public_runs import report_of

EXAMPLES = files("ddp_buckets_plugin") / "examples"
MIRROR = {"better": "worse", "worse": "better"}


def test_every_pair_mirrors():
    shared = [f"{kind}/{name}" for kind in ("cases", "traces") for name in shared_names(kind) if DATA.is_dir()]
    reports = [report_of(folder) for folder in (*EXAMPLES.iterdir(), *shared)]

    outcomes = {
        (base.name, run.name): compare_runs(base, run).outcome for base, run in itertools.product(reports, repeat=2)
    }

    assert {pair: own for pair, own in outcomes.items() if outcomes[pair[::-1]] != MIRROR.get(own, own)} == {}
    assert {own for (base, run), own in outcomes.items() if base == run} == {"same"}
    assert {"better", "worse", "unclear"} <= set(outcomes.values())


@pytest.mark.parametrize(
    ("name", "assumptions", "caveat"),
    [("slow-link", Assumptions(link_gbit=100), "`low-bandwidth`"), ("vgg16", Assumptions(bucket_cap_mb=3), "cap")],
)
def test_an_assumption_makes_a_caveat_and_no_difference(name, assumptions, caveat):
    traces = {rank: replace(trace, record=None) for rank, trace in traces_in(EXAMPLES / name).items()}
    plain, assumed = (report_on(gather_evidence(make_run(traces, 2), own)) for own in (None, assumptions))

    for comparison in (compare_runs(plain, assumed), compare_runs(assumed, plain)):
        assert comparison.outcome == "same"
        assert caveat in " ".join(comparison.caveats)
    assert {one.id for one in assumed.findings} != {one.id for one in plain.findings}


@pytest.mark.parametrize("name", ["straggler", "uneven-split", "slow-link"])
def test_a_missing_rank_makes_no_finding_new(name):
    traces = traces_in(EXAMPLES / name)
    whole = report_on(gather_evidence(make_run(traces, len(traces))))
    for missing in (0, 1):
        kept = {rank: trace for rank, trace in traces.items() if rank != missing}
        part = report_on(gather_evidence(make_run(kept, len(traces))))

        assert [compare_runs(*pair).outcome for pair in ((part, whole), (whole, part))] == ["same", "same"]


@needs_shared
@pytest.mark.parametrize("case", shared_names("cases"))
def test_samples_per_step_counts_all_ranks_and_passes(case):
    truth = json.loads((DATA / "cases" / case / "truth.json").read_text())

    assert report_of(f"cases/{case}").summary.samples_per_step == truth["ranks"] * truth["batch"]
