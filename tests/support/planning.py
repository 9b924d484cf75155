"""Runs with their reports, for tests of the planner and the balance."""

import io
import json

from ddp_buckets_plugin.advice.plans.balance import make_balance
from ddp_buckets_plugin.advice.plans.plan import make_plan
from ddp_buckets_plugin.job.evidence import gather_evidence
from ddp_buckets_plugin.readers.traces.reader import read_trace
from ddp_buckets_plugin.report.build import build_report
from ddp_buckets_plugin.report.queries import AnalysedRun
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.whatif.analysis import Analysis
from tests.support.nccl_traces import build_traces
from tests.support.traces import make_run


def traces_of(job):
    documents = enumerate(build_traces(job))
    return {rank: read_trace(io.BytesIO(json.dumps(each).encode()), f"rank{rank}.json") for rank, each in documents}


def analyse(run, assumptions=None):
    analysis = Analysis(gather_evidence(run, assumptions))
    return AnalysedRun(analysis, build_report(analysis))


def simulate(job, change=lambda traces: traces, assumptions=None):
    """``change`` may alter the traces, which it gets by rank."""
    traces = traces_of(job)
    return analyse(make_run(change(traces), traces[0].header.world_size, "job"), assumptions)


def plan_of(analysed, **what_if):
    return make_plan(analysed.analysis, WhatIf(**what_if))


def balance_of(analysed):
    return make_balance(analysed.analysis)


def suggested(balance):
    return [share.suggested_batch_size for share in balance.ranks]
