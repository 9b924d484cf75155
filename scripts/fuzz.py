"""Fuzz one of our parsers with atheris (`pip install atheris`).

    python scripts/fuzz.py {trace,record,nvidia-smi,link-test,job-log,snapshot,dump,ending} CORPUS -max_total_time=600

CORPUS is a folder of small sample inputs, which the fuzzer adds to. The other arguments are libFuzzer's. A parser may
refuse its input in the way that it documents; any other exception is a bug, and the input is saved as `crash-*`.
"""

import base64
import io
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from unittest import mock

import atheris
import msgspec

with atheris.instrument_imports(include=["ddp_buckets_plugin"]):
    from ddp_buckets_plugin.errors import InputError
    from ddp_buckets_plugin.job.evidence import gather_evidence
    from ddp_buckets_plugin.job.run import Run
    from ddp_buckets_plugin.model.run import Limits
    from ddp_buckets_plugin.model.trace import Trace
    from ddp_buckets_plugin.rank.summary import summarise_rank
    from ddp_buckets_plugin.readers.captures import read_capture
    from ddp_buckets_plugin.readers.ending.files import read_dump, read_ending_record
    from ddp_buckets_plugin.readers.job_log import read_job_log
    from ddp_buckets_plugin.readers.link_tests import read_probe_results
    from ddp_buckets_plugin.readers.snapshot import read_snapshot
    from ddp_buckets_plugin.readers.sniff import may_be_dump, may_be_link_test, may_be_snapshot
    from ddp_buckets_plugin.readers.traces import document, reader
    from ddp_buckets_plugin.readers.traces.sniff import HEAD_BYTES, may_be_trace
    from ddp_buckets_plugin.records.codec import decode_record
    from ddp_buckets_plugin.report.build import build_report
    from ddp_buckets_plugin.whatif.analysis import Analysis


def fuzz_trace(data: bytes) -> None:
    may_be_trace("input", data[:HEAD_BYTES])
    # Small blocks and early skimming take a small input down the paths of a large one.
    with (
        mock.patch.object(reader, "BLOCK_BYTES", 512 << len(data) % 5),
        mock.patch.object(document, "SKIM_AFTER_BYTES", 1),
    ):
        trace = reader.read_trace(io.BytesIO(data), "rank0.pt.trace.json")
    if isinstance(trace, Trace):
        summary, detail = summarise_rank(trace)
        ranks = {trace.header.rank or 0: summary}
        run = Run(name="fuzz", world_size=trace.header.world_size, ranks=ranks, detail=lambda _: detail)
        msgspec.json.encode(build_report(Analysis(gather_evidence(run))))


def fuzz_record(data: bytes) -> None:
    with suppress(InputError):
        decode_record({"v": 1, "pb": base64.b64encode(data).decode()})


def report_on(items: Sequence[object]) -> None:
    msgspec.msgpack.encode(items)
    run = Run(name="fuzz", world_size=None, ranks={}, detail=mock.Mock(), side_evidence=tuple(items))
    msgspec.json.encode(build_report(Analysis(gather_evidence(run))))


def fuzz_capture(data: bytes) -> None:
    """The content tells `nvidia-smi` from `gpustat` and AMD's tools, so the corpus chooses which is fuzzed."""
    with suppress(InputError):
        report_on([read_capture(data, "nvidia-smi.txt")])


def fuzz_job_log(data: bytes) -> None:
    with suppress(InputError):
        report_on(read_job_log([data], "train.log", Limits()))


def fuzz_snapshot(data: bytes) -> None:
    may_be_snapshot("input.pickle", data[:HEAD_BYTES])
    with suppress(InputError):
        if snapshot := read_snapshot(data, "oom-rank0.pickle" if len(data) % 2 else "a.pickle", None, Limits()):
            report_on([snapshot])


def fuzz_dump(data: bytes) -> None:
    """An input holds the dumps of several ranks, with a line of dashes between them."""
    may_be_dump("input", data[:HEAD_BYTES])
    with suppress(InputError):
        report_on([read_dump(own, "dump", rank, Limits()) for rank, own in enumerate(data.split(b"\n-----\n"))])


def fuzz_ending(data: bytes) -> None:
    with suppress(InputError):
        report_on([read_ending_record(data, "ending.json")])


def fuzz_link_test(data: bytes) -> None:
    may_be_link_test("input.log", data[:HEAD_BYTES])
    with suppress(InputError):
        msgspec.msgpack.encode(read_probe_results(data, "input.log"))
    with suppress(InputError):
        msgspec.msgpack.encode(read_job_log([data], "nccl-tests.log", Limits()))


TARGETS: dict[str, Callable[[bytes], None]] = {
    "trace": fuzz_trace,
    "record": fuzz_record,
    "nvidia-smi": fuzz_capture,
    "link-test": fuzz_link_test,
    "job-log": fuzz_job_log,
    "snapshot": fuzz_snapshot,
    "dump": fuzz_dump,
    "ending": fuzz_ending,
}

if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in TARGETS:
        sys.exit(__doc__)
    # numpy only warns of an overflow or a NaN that was not expected.
    warnings.simplefilter("error", RuntimeWarning)
    # Under atheris the process grows with every input, which it does not alone. So cap single allocations instead.
    memory_flags = ["-rss_limit_mb=0", "-malloc_limit_mb=1024"]
    atheris.Setup([sys.argv[0], *memory_flags, *sys.argv[2:]], TARGETS[sys.argv[1]])
    atheris.Fuzz()
