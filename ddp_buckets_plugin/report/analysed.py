"""A run's report with the evidence behind it, which the detailed views still need."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from ddp_buckets_plugin.schema.report import RunReport

if TYPE_CHECKING:
    from ddp_buckets_plugin.analysis.evidence import Evidence


class AnalysedRun(Struct, frozen=True):
    evidence: Evidence
    report: RunReport
