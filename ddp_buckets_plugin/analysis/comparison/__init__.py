"""What changed between two runs. It reads only their reports, so a saved one serves as well as traces."""

from ddp_buckets_plugin.analysis.comparison.caveats import caveats_of
from ddp_buckets_plugin.analysis.comparison.findings import compare_findings
from ddp_buckets_plugin.analysis.comparison.layouts import align_layouts
from ddp_buckets_plugin.analysis.comparison.metrics import compare_metrics
from ddp_buckets_plugin.analysis.comparison.settings import changed_settings
from ddp_buckets_plugin.analysis.comparison.verdict import outcome_of, verdict_sentence
from ddp_buckets_plugin.schema.comparison import Comparison
from ddp_buckets_plugin.schema.report import RunReport


def compare_runs(base: RunReport, run: RunReport) -> Comparison:
    layouts = align_layouts(base.buckets.observed, run.buckets.observed)
    settings = changed_settings(base, run)
    findings = compare_findings(base, run)
    same_work = not layouts.different_models and not {"world_size", "batch_size"} & {each.name for each in settings}
    metrics = compare_metrics(base, run, same_work=same_work, same_model=not layouts.different_models)
    outcome = outcome_of(metrics, findings)
    return Comparison(
        base=base.name,
        run=run.name,
        outcome=outcome,
        verdict=verdict_sentence(outcome, metrics, settings, findings, layouts.different_models),
        caveats=(*caveats_of(base, run, layouts, settings), *findings.caveats),
        settings=settings,
        metrics=metrics,
        layout_summary=layouts.summary,
        base_buckets=base.buckets.observed,
        run_buckets=run.buckets.observed,
        flows=layouts.flows,
        moved=layouts.moved,
        new_findings=findings.new,
        resolved_findings=findings.resolved,
    )
