"""Swapping two runs mirrors the outcome, and a run is the same as itself, whatever is assumed or missing."""

import itertools
import json
import random
import re
from importlib.resources import files

import pytest
from msgspec.structs import astuple, replace

from ddp_buckets_plugin.job.evidence import gather_evidence
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.review.comparison import compare_runs
from tests.support.shared import DATA, needs_shared, shared_names
from tests.support.synthetic_runs import evidence_of, random_job, report_on
from tests.support.traces import make_run, traces_in
from tests.unit.report.test_public_runs import report_of

EXAMPLES = files("ddp_buckets_plugin") / "examples"
MIRROR = {"better": "worse", "worse": "better"}
REASON = re.compile(r"most of all in [\w ]+")


def as_swapped(row):
    return (
        row.id,
        row.label,
        row.run,
        row.base,
        row.change and -row.change,
        MIRROR.get(row.verdict, row.verdict),
        row.notable,
    )


def assert_all_pairs_mirror(reports):
    outcomes = set()
    for base, run in itertools.combinations_with_replacement(reports, 2):
        forth, back, pair = compare_runs(base, run), compare_runs(run, base), (base.name, run.name)

        rows = [(row.id, row.label, row.base, row.run, row.change, row.verdict, row.notable) for row in back.metrics]
        assert rows == list(map(as_swapped, forth.metrics)), pair
        assert [row.noise for row in back.metrics] == pytest.approx([row.noise for row in forth.metrics]), pair
        assert [(one.name, one.run, one.base) for one in back.settings] == list(map(astuple, forth.settings)), pair
        assert (back.new_findings, back.resolved_findings) == (forth.resolved_findings, forth.new_findings), pair
        assert (back.outcome, back.same_model) == (MIRROR.get(forth.outcome, forth.outcome), forth.same_model), pair
        assert REASON.findall(back.verdict) == REASON.findall(forth.verdict), pair
        assert base is not run or (forth.outcome, any(row.notable for row in forth.metrics)) == ("same", False), pair
        outcomes |= {forth.outcome, back.outcome}
    assert {"better", "worse", "same"} <= outcomes


def test_every_row_of_every_pair_of_recorded_runs_mirrors():
    shared = [f"{kind}/{name}" for kind in ("cases", "traces") for name in shared_names(kind) if DATA.is_dir()]

    assert_all_pairs_mirror([report_of(folder) for folder in (*EXAMPLES.iterdir(), *shared)])


@pytest.mark.parametrize("seed", range(2))
def test_every_row_of_every_pair_of_random_jobs_mirrors(seed):
    chance = random.Random(seed)

    assert_all_pairs_mirror([report_on(evidence_of(random_job(chance))) for _ in range(8)])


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
