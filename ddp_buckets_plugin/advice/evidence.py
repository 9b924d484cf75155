"""What a run's files can show, so that the lack of a finding is not taken for health."""

from collections.abc import Iterable
from typing import Literal

from ddp_buckets_plugin.model.limits import STEPS_TO_RULE_OUT_CHANCE
from ddp_buckets_plugin.model.problem import Problem, ProblemKind
from ddp_buckets_plugin.model.units import counted
from ddp_buckets_plugin.schema.figures import Figures

Need = Literal[
    "ddp",
    "parameters",
    "prediction",
    "two_steps",
    "whole_update",
    "audit",
    "fsdp_units",
    "zero_shares",
    "calls",
    "call_sizes",
    "timed_steps",
    "kernels",
    "three_steps",
    "three_cpu_steps",
    "exposed_time",
    "link_speed",
    "all_ranks",
    "log",
    "ending",
    "nccl_lines",
    "allocator",
    "growth",
    "contexts",
    "gradient_memory",
    "history",
    "long_history",
]
_DAMAGE = {kind.id for kind in ProblemKind if kind.is_damage}


def damaged_files(run: Figures) -> str | None:
    damage = [problem for problem in run.problems if problem.id in _DAMAGE]
    if not damage:
        return None if run.traced else "No trace could be read."
    return describe_problem(damage[0]) + (f" And {counted(len(damage) - 1, 'more problem')}." if damage[1:] else "")


def describe_problem(problem: Problem) -> str:
    named = problem.file is None or problem.file in problem.message
    return problem.message if named else f"`{problem.file}`: {problem.message}"


def missing_ranks(run: Figures) -> str | None:
    present = len(run.ranks)
    if run.world_size is None or present >= run.world_size:
        return None
    return f"It has traces of {present:,} of {run.world_size:,} ranks."


def lacks(run: Figures, needs: Iterable[Need]) -> str | None:
    """Say what the run lacks for the first of these that it cannot show."""
    missing = _of_the_layout(run) | _of_time(run) | _of_memory(run)
    return next(filter(None, (missing[need] for need in needs)), None)


def _unless(is_shown: object, reason: str) -> str | None:
    return None if is_shown else reason


def _of_the_layout(run: Figures) -> dict[Need, str | None]:
    buckets, sharding = run.buckets, run.sharding
    no_sizes = "have no sizes: profile with `record_shapes=True`."
    uses_fsdp, uses_zero = run.strategy in ("fsdp", "fsdp2"), run.strategy == "zero_redundancy"
    return {
        "ddp": _unless(run.uses_ddp, "Its traces show no DistributedDataParallel."),
        "parameters": _unless(
            any(bucket.parameters for bucket in buckets.observed),
            "Its traces do not show the parameters: profile with `record_shapes=True`.",
        ),
        "prediction": _unless(
            buckets.agreement != "unknown", buckets.unknown.get("predicted", "No layout could be predicted.")
        ),
        "two_steps": _unless(len(run.steps) > 1, "Its window has one step: profile several."),
        "whole_update": _unless(
            buckets.syncs_per_step, "Its window holds no whole optimizer step: profile more steps."
        ),
        "audit": _unless(run.sync.status != "unknown", run.sync.summary or "Its gradients were not audited."),
        "fsdp_units": _unless(uses_fsdp, "Its traces show no FSDP.")
        or _unless(buckets.total_bytes, f"Its units {no_sizes}"),
        "zero_shares": _unless(uses_zero, "Its traces show no ZeroRedundancyOptimizer.")
        or _unless(sharding and sharding.owned_bytes, f"Its broadcasts {no_sizes}"),
    }


def _of_time(run: Figures) -> dict[Need, str | None]:
    communication, rows = run.communication, run.ranks[0].communication if run.ranks else ()
    too_few = _unless(
        run.steady_count >= STEPS_TO_RULE_OUT_CHANCE,
        f"It has {counted(run.steady_count, 'steady step')}, and telling a cost from chance takes three.",
    )
    no_kernels = "Its traces have no GPU kernels: add `ProfilerActivity.CUDA` to the profiler's activities."
    return {
        "calls": _unless(any(rank.steps for rank in run.ranks), "Its traces have no timed step."),
        "call_sizes": _unless(
            all(row.total_bytes is not None or "barrier" in row.name for row in rows),
            "Its calls have no sizes: profile with `record_shapes=True`.",
        ),
        "timed_steps": _unless(communication.on_gpu or run.backend != "nccl", no_kernels)
        or _unless(any(step.steady and step.duration_us for step in run.steps), "It has no timed steady step."),
        "kernels": _unless(communication.on_gpu, "Its traces have no GPU kernels."),
        "three_steps": too_few,
        "three_cpu_steps": None if communication.on_gpu else too_few,
        "exposed_time": _unless(
            communication.exposed_us is not None,
            communication.unknown.get("exposed_us", "It has no timed communication in a steady step."),
        ),
        "link_speed": _unless(
            any(series.yardstick_pct is not None for series in communication.bandwidth),
            "There is nothing to judge its bandwidth by: pass `--link-gbit`, or save a link test in its folder.",
        ),
        "all_ranks": missing_ranks(run)
        or (None if all(rank.complete for rank in run.ranks) else damaged_files(run))
        or _unless(len(run.ranks) < 2 or communication.matched, "No collective could be matched across its ranks."),
        "nccl_lines": _unless(
            run.logs.uses_sockets is not None,
            "No log in its folder names NCCL's transport: run the job with `NCCL_DEBUG=INFO`.",
        ),
    }


def _of_memory(run: Figures) -> dict[Need, str | None]:
    memories = [rank.memory for rank in run.ranks]
    unchecked = (memory.unknown.get("extra_contexts") for memory in memories if memory.extra_contexts is None)
    return {
        "log": _unless(
            run.logs.count or any(memory.snapshot for memory in memories),
            "Its folder has no log of the job: put the `*.log`, `*.out` or `*.err` there.",
        ),
        "ending": _unless(run.ending.status != "running", "Its job is still running.")
        or _unless(
            run.ending.status != "unknown" or (run.logs.count and not run.ending.evidence),
            "Nothing tells how its job ended: use `ddp-buckets run`, or put the job's log in its folder.",
        ),
        "allocator": _unless(
            any(failure.parts for failure in run.memory.out_of_memory)
            or any(memory.peak_reserved_bytes and memory.capacity_bytes for memory in memories),
            "It shows no GPU's allocator: profile with `profile_memory=True`.",
        ),
        "history": _unless(run.history, "It has no history: start the job with `ddp-buckets run`."),
        "long_history": _unless(
            run.history and not run.history.is_short, "Its history is too short to show a change: run more steps."
        ),
        "growth": _unless(
            any(memory.growth_bytes_per_step is not None for memory in memories),
            "It takes three steady steps, profiled with `profile_memory=True`.",
        ),
        "contexts": next((reason or "Contexts were not recorded: use the recorder." for reason in unchecked), None)
        or _unless(memories or any(gpu.processes for gpu in run.gpus), "Nothing in it lists processes."),
        "gradient_memory": _unless(
            any(memory.gradient_bytes is not None for memory in memories),
            "Its traces do not show whether gradients are views of the buckets: profile with `record_shapes=True`.",
        ),
    }
