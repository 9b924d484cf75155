"""How far two runs can be compared."""

from collections.abc import Iterator, Sequence

from ddp_buckets_plugin.analysis.comparison.layouts import Alignment
from ddp_buckets_plugin.analysis.comparison.settings import known_only_for
from ddp_buckets_plugin.analysis.comparison.timing import steady_steps_us
from ddp_buckets_plugin.analysis.gaps import damaged_files, missing_ranks
from ddp_buckets_plugin.schema.comparison import SettingChange
from ddp_buckets_plugin.schema.report import RunReport

_DIFFERENT_WORK = "so a step is not the same work, and the time per sample is the fairer figure."
_SETTING_CAVEATS = {
    "world_size": f"The world sizes differ, {_DIFFERENT_WORK}",
    "batch_size": f"The batch sizes differ, {_DIFFERENT_WORK}",
    "device": "The devices differ, so a change in time may come from the hardware alone.",
    "backend": "The backends differ, and gloo's communication is timed on the host, NCCL's on the GPU.",
}


def caveats_of(base: RunReport, run: RunReport, layouts: Alignment, settings: Sequence[SettingChange]) -> Iterator[str]:
    for side, report, other in (("base", base, run), ("run", run, base)):
        yield from _own_caveats(side, report)
        if names := known_only_for(report, other):
            yield f"Known only for the {side}, so not compared: {', '.join(f'`{name}`' for name in names)}."
    if layouts.caveat:
        yield layouts.caveat
    if not layouts.different_models:
        yield from (_SETTING_CAVEATS[change.name] for change in settings if change.name in _SETTING_CAVEATS)
    if base.kind and run.kind and (base.kind == "ddp") != (run.kind == "ddp"):
        yield f"Only the {'base' if base.kind == 'ddp' else 'run'} uses DistributedDataParallel."
    if not layouts.caveat and layouts.flows and _has_stacks(base) != _has_stacks(run):
        yield f"Only the {'base' if _has_stacks(base) else 'run'} has `with_stack=True`, which slows profiled steps."


def _own_caveats(side: str, report: RunReport) -> Iterator[str]:
    if report.simulated:
        yield f"The {side} is simulated: {report.simulated.rstrip('.')}."
    for gap in (damaged_files(report), missing_ranks(report)):
        if gap:
            yield f"The {side} is incomplete. {gap}"
    if report.steps and not steady_steps_us(report):
        yield f"The {side} has no timed steady step, so time is not compared. Profile later steps."


def _has_stacks(report: RunReport) -> bool:
    return any(parameter.module for bucket in report.buckets.observed for parameter in bucket.parameters)
