"""A run's report with the evidence behind it, which the detailed views still need."""

from msgspec import Struct

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.schema.report import RunReport


class AnalysedRun(Struct, frozen=True):
    evidence: Evidence
    report: RunReport
