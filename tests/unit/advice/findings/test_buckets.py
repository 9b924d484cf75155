import pytest
from msgspec.structs import replace

from ddp_buckets_plugin.advice.findings.registry import find_all
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.schema.buckets import Rebuilds
from tests.support.nccl_traces import Job
from tests.support.run_reports import bucket, run_report
from tests.support.synthetic_runs import analysis_with, evidence_of


def buckets_findings(report):
    return [
        found
        for found in find_all(analysis_with(evidence_of(Job(bucket_views=True)), buckets=report.buckets))
        if found.view == "buckets"
    ]


def one_parameter_each(*sizes_mib):
    report = run_report(buckets=[bucket((f"w{n}", (size * MIB // 4,))) for n, size in enumerate(sizes_mib)])
    cap = replace(report.buckets.cap, assumed_mb=25)
    return replace(report, buckets=replace(report.buckets, cap=cap, total_bytes=sum(sizes_mib) * MIB))


@pytest.mark.parametrize(
    ("sizes_mib", "opening"),
    [
        ((100, 20), "A parameter is never split, and `w0` alone is 100 MiB. Dividing"),
        ((30, 100), "A parameter is never split, and 2 are larger than the cap: `w1` alone is 100 MiB. Dividing"),
    ],
)
def test_the_largest_oversized_parameter_is_named_and_the_rest_counted(sizes_mib, opening):
    (found,) = buckets_findings(one_parameter_each(*sizes_mib))

    assert found.detail.startswith(opening)


def test_an_oversized_parameter_that_leaves_the_count_as_expected_is_no_finding():
    assert buckets_findings(one_parameter_each(26, 10)) == []


@pytest.mark.parametrize(
    ("before", "steps", "words"),
    [(1, (1,), "in step 1, going from 1 bucket to 2, and logged"), (2, (1, 3), "in steps 1 and 3, and logged")],
)
def test_a_rebuild_gives_the_bucket_counts_only_if_they_differ(before, steps, words):
    report = run_report()
    rebuilds = Rebuilds(count=len(steps), steps=steps)
    buckets = replace(report.buckets, first_iteration=report.buckets.observed[:before], rebuilds=rebuilds)

    (found,) = buckets_findings(replace(report, buckets=buckets))

    assert words in found.detail
