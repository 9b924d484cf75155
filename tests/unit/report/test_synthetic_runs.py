"""The NCCL path, on simulated traces."""

import gzip

import pytest

from ddp_buckets_plugin import load
from tests.support.nccl_traces import MIB, Job, write_run

DEFAULT_BYTES = [4_100_000, 33_570_816, 4_202_496]


def report_of(folder, job, **options):
    write_run(folder, job)
    return load(folder, **options).runs[0]


def test_the_default_layout_is_predicted(tmp_path):
    report = report_of(tmp_path, Job())
    assert [bucket.bytes for bucket in report.buckets.observed] == DEFAULT_BYTES
    assert [bucket.bytes for bucket in report.buckets.predicted] == DEFAULT_BYTES
    assert [bucket.closed_by for bucket in report.buckets.observed] == ["first_limit", "limit", "end"]
    assert (report.strategy, report.buckets.cap.source, report.settings["bucket_cap_mb"].value) == (
        "ddp",
        "default",
        "default",
    )
    assert report.simulated


def test_without_shapes_the_sizes_come_from_nccl(tmp_path):
    report = report_of(tmp_path, Job(record_shapes=False))
    assert [(bucket.bytes, bucket.parameter_count) for bucket in report.buckets.observed] == list(
        zip(DEFAULT_BYTES, (2, 4, 2), strict=True)
    )
    assert report.buckets.predicted == ()
    assert "record_shapes=True" in report.buckets.unknown["predicted"]
    assert [problem.id for problem in report.problems] == ["no-shapes"]


def test_a_given_cap_is_tried_under_the_rule_from_before_torch_2_4_too(tmp_path):
    buckets = report_of(tmp_path, Job(limits_bytes=(MIB, 8 * MIB)), bucket_cap_mb=8).buckets
    assert (buckets.agreement, buckets.cap.source, buckets.cap.first_limit_bytes) == ("exact", "given", MIB)


@pytest.mark.parametrize(("cap", "severity"), [(None, "info"), (25, "warning")])
def test_a_layout_that_no_cap_gives_is_a_mismatch(tmp_path, cap, severity):
    report = report_of(tmp_path, Job(bucket_lengths=(1, 6, 1)), bucket_cap_mb=cap)
    finding = next(finding for finding in report.findings if finding.id == "layout-mismatch")
    assert finding.severity == severity
    assert "Bucket 0 is the first to differ: 4,000 bytes were observed" in finding.detail


@pytest.mark.parametrize("kept", [0.1, 0.3, 0.5, 0.9])
def test_a_truncated_trace_never_gives_a_wrong_layout(tmp_path, kept):
    write_run(tmp_path, Job(world_size=1))
    (path,) = tmp_path.iterdir()
    data = path.read_bytes()
    text = gzip.decompress(data) if path.suffix == ".gz" else data
    path.write_bytes(text[: int(len(text) * kept)])

    report = load(tmp_path).runs[0]

    assert [bucket.bytes for bucket in report.buckets.observed] in ([], DEFAULT_BYTES)
    assert ("truncated", path.name) in [(problem.id, problem.file) for problem in report.problems]
    assert report.summary.step_us is None


def test_data_parallel_has_no_buckets(tmp_path):
    report = report_of(tmp_path, Job(data_parallel=True))
    assert (report.strategy, report.buckets.observed, report.buckets.predicted) == ("data_parallel", (), ())
