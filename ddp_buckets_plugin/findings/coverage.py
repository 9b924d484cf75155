"""What a run's evidence cannot show, so that silence is not taken for health. Each answer is a sentence, or None."""

from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.schema.report import RunReport

_DAMAGE = {kind.id for kind in ProblemKind if kind.is_damage}
#: Times scatter so much that two steady steps can agree by chance.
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


def needs_ddp(report: RunReport) -> str | None:
    return None if report.kind == "ddp" else "Its traces show no DistributedDataParallel."


def needs_parameters(report: RunReport) -> str | None:
    if any(bucket.parameters for bucket in report.buckets.observed):
        return None
    return needs_ddp(report) or "Its traces do not show the parameters: profile with `record_shapes=True`."
