"""Synthetic NCCL jobs, taken through the real reader without touching the disk."""

import dataclasses
import io
import json

from msgspec.structs import replace

from ddp_buckets_plugin.job.evidence import gather_evidence
from ddp_buckets_plugin.model.run import Assumptions
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.readers.traces.reader import read_trace
from ddp_buckets_plugin.report.build import build_report
from ddp_buckets_plugin.whatif.analysis import Analysis
from tests.support.nccl_traces import Job, Rank, build_traces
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


def random_job(chance):
    """One model under settings and faults that ``chance`` draws."""
    odd = Rank(
        delay_us=chance.choice([0, 0, 9000]),
        stall_us=chance.choice([0, 0, 60_000]),
        slowdown=chance.choice([1, 1, 1.5]),
    )
    world_size, batch_size = chance.choice([2, 3]), chance.choice([32, 32, 64])
    ranks = {rank: Rank(batch_size=batch_size) for rank in range(world_size)}
    return Job(
        world_size=world_size,
        steps=chance.choice([3, 8]),
        bucket_views=chance.random() < 0.5,
        profile_memory=chance.random() < 0.7,
        activation_bytes_per_sample=chance.choice([8, 9, 600]) * MIB,
        link_bytes_per_s=chance.choice([1e9, 10e9]),
        jitter=chance.choice([0, 0.2]),
        seed=chance.randrange(1000),
        ranks=ranks | {1: dataclasses.replace(odd, batch_size=batch_size)},
    )
