"""What another cap, torch version, bucket views, compression or link would do to a run."""

from functools import lru_cache

from msgspec.structs import replace

from ddp_buckets_plugin.analysis.buckets.layout import SET_SHAPES
from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.planning.advice import in_ms, recommend, sweep
from ddp_buckets_plugin.analysis.planning.planner import Planner
from ddp_buckets_plugin.analysis.planning.replay import Layout
from ddp_buckets_plugin.analysis.planning.settings import check_what_if, with_changes
from ddp_buckets_plugin.analysis.planning.timeline import replay_timeline
from ddp_buckets_plugin.analysis.planning.wording import layout_notes, lines_to_paste, summarise, timing_notes
from ddp_buckets_plugin.schema.buckets import Bucket
from ddp_buckets_plugin.schema.plan import Plan, WhatIf
from ddp_buckets_plugin.schema.report import RunReport


def make_plan(evidence: Evidence, report: RunReport, what_if: WhatIf) -> Plan:
    check_what_if(what_if)
    if not evidence.run.traces:
        return _without_layout(what_if, WhatIf(), "No trace of this run could be read.")
    planner = _planner_of(_SameRun(evidence, report))
    if not planner.knows_parameters:
        return _without_layout(what_if, planner.current, _why_no_layout(planner))
    settings = with_changes(planner.current, what_if)
    buckets, layout = planner.buckets(settings), planner.layout(settings)
    estimate, why_no_time = planner.estimate(settings), planner.why_no_time(settings)
    change_ms, uncertainty_ms = in_ms(estimate)
    memory_change_bytes = _memory_change_bytes(planner, settings, layout)
    curve = sweep(planner, settings, int(layout.size_bytes.sum()))
    unknown = dict.fromkeys(("step_change_ms", "recommendation"), why_no_time) if why_no_time else {}
    if memory_change_bytes is None:
        unknown["memory_change_bytes"] = "The trace does not tell whether the run uses bucket views; the recorder does."
    return Plan(
        what_if=what_if,
        current=planner.current,
        buckets=_as_sent(planner, settings, buckets, layout),
        step_change_ms=change_ms,
        uncertainty_ms=uncertainty_ms,
        step_ms=planner.step_us and planner.step_us / 1e3,
        memory_change_bytes=memory_change_bytes,
        summary=summarise(planner, settings, len(buckets), estimate, memory_change_bytes),
        code=_code(planner, settings),
        current_timeline=replay_timeline(planner, planner.current) if planner.has_peers else None,
        timeline=replay_timeline(planner, settings),
        curve=curve,
        recommendation=recommend(planner, settings, curve),
        notes=(*layout_notes(planner, what_if, settings), *(timing_notes(planner, settings) if estimate else ())),
        unknown=unknown,
    )


def make_recommended_plan(evidence: Evidence, report: RunReport, what_if: WhatIf) -> Plan:
    """Return the plan at the recommended cap, unless ``what_if`` names a cap."""
    plan = make_plan(evidence, report, what_if)
    if what_if.bucket_cap_mb is not None or plan.recommendation is None or plan.recommendation.keep:
        return plan
    return make_plan(evidence, report, replace(what_if, bucket_cap_mb=plan.recommendation.bucket_cap_mb))


class _SameRun:
    """A cache key by identity: a run's arrays cannot be hashed, and they never change."""

    def __init__(self, evidence: Evidence, report: RunReport) -> None:
        self.evidence, self.report = evidence, report

    def __hash__(self) -> int:
        return id(self.evidence)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameRun) and other.evidence is self.evidence and other.report is self.report


# A slider asks about one run many times. Each entry keeps its run in memory, so there are few.
@lru_cache(maxsize=2)
def _planner_of(run: _SameRun) -> Planner:
    return Planner(run.evidence, run.report)


def _without_layout(what_if: WhatIf, current: WhatIf, reason: str) -> Plan:
    unknown = dict.fromkeys(("buckets", "step_change_ms", "memory_change_bytes", "recommendation"), reason)
    return Plan(what_if=what_if, current=current, buckets=(), step_change_ms=None, summary=reason, unknown=unknown)


def _why_no_layout(planner: Planner) -> str:
    if not len(planner.trace.gradients.end_us):
        return "The trace shows no backward pass, so there are no gradients to plan for. Profile a few training steps."
    if planner.reduction.is_ddp and (reason := planner.report.buckets.unknown.get("predicted")):
        return reason
    if planner.trace.has_shapes:
        return "The trace has the parameters' shapes but not their types. Profile with a more recent torch."
    return f"The trace does not show the parameters' sizes. {SET_SHAPES}"


def _as_sent(planner: Planner, settings: WhatIf, buckets: tuple[Bucket, ...], layout: Layout) -> tuple[Bucket, ...]:
    sizes = (layout.compressed_bytes if settings.compress else layout.size_bytes).tolist()
    if planner.reduction.is_ddp and settings.compress is None:
        sizes = [None] * len(buckets)
    return tuple(replace(each, wire_bytes=size, as_predicted=None) for each, size in zip(buckets, sizes, strict=True))


def _memory_change_bytes(planner: Planner, settings: WhatIf, layout: Layout) -> int | None:
    """The buckets hold each gradient once whatever the cap, so only copies of them come or go."""
    current, total_bytes = planner.current, int(layout.size_bytes.sum())
    shrunk = layout.compressed_bytes[layout.compressed_bytes < layout.size_bytes]
    hook_bytes = (bool(settings.compress) - bool(current.compress)) * int(shrunk.max(initial=0))
    if not planner.reduction.is_ddp:
        return hook_bytes + (0 if settings.bucket_views else total_bytes)
    if settings.bucket_views == current.bucket_views:
        return hook_bytes
    if current.bucket_views is None:
        return None
    if not settings.bucket_views:
        return hook_bytes + total_bytes
    saving_bytes = planner.report.memory.view_saving_bytes
    return hook_bytes - (total_bytes if saving_bytes is None else saving_bytes)


def _code(planner: Planner, settings: WhatIf) -> str | None:
    """A torch version and a link are no arguments of DDP's, so alone they need no edit."""
    own = planner.current
    edited = replace(settings, torch_version=own.torch_version, link_gbit=own.link_gbit) != own
    return lines_to_paste(settings, planner) if edited or not planner.reduction.is_ddp else None
