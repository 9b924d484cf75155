"""What a run's evidence cannot show, so that silence is not taken for health. Each answer is a sentence, or None."""

from collections.abc import Callable

from ddp_buckets_plugin.model.problem import Problem
from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.schema.report import RunReport

_DAMAGE = ("truncated", "corrupt", "unreadable", "over-limit", "no-operators", "lost-events", "incomplete-window")
STEPS_TO_RULE_OUT_CHANCE = 3


def damaged_files(report: RunReport) -> str | None:
    damage = [problem for problem in report.problems if problem.id in _DAMAGE]
    if not damage:
        return None if report.ranks else "No trace could be read."
    return describe_problem(damage[0]) + (f" And {counted(len(damage) - 1, 'more problem')}." if damage[1:] else "")


def describe_problem(problem: Problem) -> str:
    named = problem.file is None or problem.file in problem.message
    return problem.message if named else f"`{problem.file}`: {problem.message}"


def missing_ranks(report: RunReport) -> str | None:
    present = len(report.ranks)
    if report.world_size is None or present >= report.world_size:
        return None
    return f"It has traces of {present:,} of {report.world_size:,} ranks."


def ranks_share_cores(report: RunReport) -> bool:
    """Whether all ranks are on one host's CPU, where the scheduler's noise looks like exposed communication."""
    return not report.communication.on_gpu and len({rank.host for rank in report.ranks if rank.host}) <= 1


def blind_spot(report: RunReport, finding_id: str) -> str | None:
    """Say why this run could not have raised the finding even if its cause were there."""
    need = _NEEDS.get(finding_id)
    return need(report) if need else None


def _needs_ddp(report: RunReport) -> str | None:
    return None if report.kind == "ddp" else "Its traces show no DistributedDataParallel."


def _needs_parameters(report: RunReport) -> str | None:
    if any(bucket.parameters for bucket in report.buckets.observed):
        return None
    return _needs_ddp(report) or "Its traces do not show the parameters: profile with `record_shapes=True`."


def _needs_prediction(report: RunReport) -> str | None:
    if report.buckets.agreement != "unknown":
        return None
    return _needs_parameters(report) or report.buckets.unknown.get("predicted", "No layout could be predicted.")


def _needs_two_steps(report: RunReport) -> str | None:
    return _needs_ddp(report) or (None if len(report.steps) > 1 else "Its window has one step: profile several.")


def _needs_sync_count(report: RunReport) -> str | None:
    if report.buckets.syncs_per_step is not None:
        return None
    return _needs_ddp(report) or "Its window holds no whole optimizer step: profile more steps."


def _needs_gradient_memory(report: RunReport) -> str | None:
    if any(rank.memory.gradient_bytes is not None for rank in report.ranks):
        return _needs_ddp(report)
    return _needs_parameters(report) or "Its traces do not show whether gradients are views of the buckets."


def _needs_contexts(report: RunReport) -> str | None:
    blind = [rank.memory for rank in report.ranks if rank.memory.extra_contexts is None]
    if not blind:
        return None
    return blind[0].unknown.get("extra_contexts", "Contexts were not recorded: use the recorder, or save `nvidia-smi`.")


def _needs_exposed_time(report: RunReport) -> str | None:
    if report.communication.exposed_us is None:
        return report.communication.unknown.get("exposed_us", "It has no timed communication in a steady step.")
    if ranks_share_cores(report) and (steady := sum(step.steady for step in report.steps)) < STEPS_TO_RULE_OUT_CHANCE:
        return f"It has {counted(steady, 'steady step')}, and on one host's CPU telling a cost from noise takes three."
    return None


def _needs_yardstick(report: RunReport) -> str | None:
    judged = [series for series in report.communication.bandwidth if series.yardstick_pct is not None]
    if judged:
        return None
    return "There is nothing to judge its bandwidth by: pass `--link-gbit`, or save a link test in its folder."


def _needs_all_ranks(report: RunReport) -> str | None:
    if gap := missing_ranks(report):
        return gap
    if not all(rank.complete for rank in report.ranks):
        return damaged_files(report)
    if len(report.ranks) > 1 and not report.communication.matched:
        return "No collective could be matched across its ranks."
    if (steady := sum(step.steady for step in report.steps)) < STEPS_TO_RULE_OUT_CHANCE:
        return f"It has {counted(steady, 'steady step')}, and telling a slow rank from chance takes three."
    return None


_NEEDS: dict[str, Callable[[RunReport], str | None]] = {
    "oversized-parameter": _needs_parameters,
    "layout-mismatch": _needs_prediction,
    "buckets-rebuilt": _needs_ddp,
    "repeated-rebuild": _needs_two_steps,
    "unused-parameter-search": _needs_ddp,
    "redundant-sync": _needs_sync_count,
    "duplicate-gradients": _needs_gradient_memory,
    "extra-context": _needs_contexts,
    "exposed-communication": _needs_exposed_time,
    "low-bandwidth": _needs_yardstick,
    "straggler": _needs_all_ranks,
    "uneven-load": _needs_all_ranks,
}

FINDING_IDS = tuple(_NEEDS)
