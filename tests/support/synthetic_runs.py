"""Synthetic NCCL jobs, taken through the real reader without touching the disk."""

import io
import json

from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import gather_evidence
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.readers.traces.reader import read_trace
from ddp_buckets_plugin.report.build import build_report
from ddp_buckets_plugin.whatif.analysis import Analysis
from tests.support.nccl_traces import build_traces
from tests.support.traces import make_run


def evidence_of(job, only=None, link_gbit=None, link_tests=()):
    traces = {
        rank: read_trace(io.BytesIO(json.dumps(document).encode()), f"rank{rank}.json")
        for rank, document in enumerate(build_traces(job))
        if only is None or rank in only
    }
    run = make_run(traces, job.world_size, "synthetic", side_evidence=link_tests)
    return gather_evidence(run, Assumptions(link_gbit=link_gbit))


def report_on(evidence):
    return build_report(Analysis(evidence))


def analysis_with(evidence, **changes):
    """For what no made-up job shows. A dictionary changes fields of that part of the facts."""
    analysis = Analysis(evidence)
    facts = analysis.facts
    parts = {name: replace(getattr(facts, name), **to) for name, to in changes.items() if isinstance(to, dict)}
    analysis.facts = replace(facts, **changes | parts)
    return analysis
