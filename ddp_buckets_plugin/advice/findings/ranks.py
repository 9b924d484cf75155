"""Findings about ranks that keep the others waiting."""

from ddp_buckets_plugin.advice.causes import IN_PHASE, describe_cause
from ddp_buckets_plugin.advice.findings.idle import (
    CORES_ACTION,
    CORES_FIX,
    HOST_WORK,
    SHARED_GPU_FIX,
    crowding,
    without_free_cores,
)
from ddp_buckets_plugin.advice.findings.rule import Advice, finding, priced, stack_hint
from ddp_buckets_plugin.advice.framework_lines import code_for
from ddp_buckets_plugin.advice.plans.balance import make_balance
from ddp_buckets_plugin.advice.samplers import grouping_code
from ddp_buckets_plugin.job.step_table import of
from ddp_buckets_plugin.model.causes import PHASES, Cause, StepPhase
from ddp_buckets_plugin.model.limits import DOMINANT_SHARE, NOTABLE_SHARE, STEPS_TO_RULE_OUT_CHANCE
from ddp_buckets_plugin.model.units import counted, first_few, format_time, listed, name_ranks, sentence_case
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.questions.time.delays import Delay, SteadyDelay
from ddp_buckets_plugin.schema.findings import Change
from ddp_buckets_plugin.schema.history import LateRank
from ddp_buckets_plugin.whatif.analysis import Analysis

_COMPUTE_FIX = (
    "Check whether it gets larger or longer samples, shares its device, or is throttled by heat or a power limit."
)
_FIXES: dict[StepPhase | None, str] = {
    "input": "Look for what only that rank does between an update and the next forward pass, such as loading.",
    "forward": _COMPUTE_FIX,
    "backward": _COMPUTE_FIX,
    "optimizer": "Look for work that only that rank does at the end of a step, such as logging, an EMA or saving.",
    None: "Look for work that only that rank does, and check whether it shares its device or is throttled.",
}
_ACTIONS: dict[Cause, str] = {
    "input": "Speed up the data loading of {}",
    "compute": "Give {} less work or a faster device",
    "launch": "Free up the CPU of {}",
    "unknown": "Stop sharing the GPU of {}",
}
_FIXES_BY_CAUSE: dict[Cause, str] = {
    "input": "Look at that rank's data loading: its storage, `num_workers`, and the CPU cores that it gets.",
    "launch": (
        "Check with `top` that the rank's process has a core to itself, "
        "and look for Python work that only that rank does."
    ),
    "host_sync": "Look for values that only that rank reads from its GPU, as for logging, and read them less often.",
    "unknown": SHARED_GPU_FIX,
    **{cause: fix for cause, (_, _, fix, _) in HOST_WORK.items() if cause != "host"},
}
_NAMED_RANKS = 4


@finding(
    "straggler",
    "time",
    "info",
    "warning",
    needs=("all_ranks", "three_steps"),
    since=10,
    page="communication.md#straggler",
)
def straggler(analysis: Analysis) -> Advice | None:
    """A rank keeps the others waiting."""
    facts = analysis.facts
    delay = facts.delays.steady if facts.delays else None
    is_short = facts.steady_count < STEPS_TO_RULE_OUT_CHANCE
    if (delay is None or is_short) and facts.history and facts.history.late_rank:
        return _late_in_history(facts.history.late_rank)
    if delay is None or _split_helps(analysis):
        return None
    worst, cause, cost_us = delay.ranks[0], delay.excess.key.cause, delay.gain.gain_us
    phases = [PHASES[phase] if facts.communication.trains else None for phase in delay.phases]
    if delay.excess.key.is_left_over:
        phases = ["optimizer" if phase == "input" else phase for phase in phases]
    lateness = [
        format_time(late_us) + (f" a step, in the {phase} phase" if phase else " a step")
        for late_us, phase in zip(delay.late_us, phases, strict=True)
    ]
    if is_short:
        if facts.share_of_step(min(cost_us, delay.late_us[0])) < DOMINANT_SHARE:
            return None
        return Advice(
            severity="info",
            ranks=(worst,),
            title=f"The others wait {format_time(cost_us)} for rank {worst}, in too few steps to judge",
            detail=_evidence(facts, delay),
            fix=f"Profile at least {STEPS_TO_RULE_OUT_CHANCE} steps, to tell a slow rank from chance.",
            cost_us_per_step=cost_us,
        )
    detail = (
        f"{_evidence(facts, delay)} The others lose {cost_us / (facts.pace.mean_step_us or cost_us):.0%} of the step "
        "waiting for it inside their collectives; the network is not the cause."
    )
    if others := [f"rank {rank} ({late})" for rank, late in zip(delay.ranks[1:], lateness[1:], strict=True)]:
        detail += f" Also late: {listed(first_few(others, _NAMED_RANKS, 'more rank'))}."
    is_chore = cause == "compute" and phases[0] in ("input", "optimizer")
    action = _ACTIONS[cause] if cause in _ACTIONS and not is_chore else "Remove what holds up {}"
    fix = _FIXES_BY_CAUSE.get(cause, _FIXES[phases[0]])
    if cause == "host" and facts.communication.on_gpu and phases[0] in ("forward", "backward"):
        fix = _FIXES_BY_CAUSE["launch"]  # The GPU idles meanwhile, so its speed is not the cause.
    code = HOST_WORK[cause][3] if cause == "gc" else None
    if crowded := _crowding(facts, delay):
        detail, action, fix = f"{detail} {crowded}", _ACTIONS["launch"], CORES_FIX
    return Advice(
        severity="warning",
        ranks=tuple(delay.ranks),
        title=f"Rank {worst} is late by {lateness[0]}",
        detail=detail,
        fix=fix,
        code=code,
        change=priced(action.format(name_ranks(delay.ranks)), delay.gain, cost_us),
        cost_us_per_step=cost_us,
    )


def _late_in_history(late: LateRank) -> Advice:
    worst, lateness = late.ranks[0], format_time(late.late_us)
    where = "waiting for its DataLoader" if late.in_loader else IN_PHASE[late.phase]
    others = f" Also late: {name_ranks(late.ranks[1:])}." if late.ranks[1:] else ""
    action = (_ACTIONS["input"] if late.in_loader else "Remove what holds up {}").format(name_ranks(late.ranks))
    return Advice(
        severity="warning",
        ranks=late.ranks,
        title=f"Rank {worst} is late by {lateness} a step, from step {late.first_step:,} on",
        detail=(
            f"Up to step {late.last_step:,} it spends that time {where}, and the others lose "
            f"{late.cost_us / late.step_us:.0%} of each step waiting for it.{others}"
        ),
        fix=_FIXES_BY_CAUSE["input"] if late.in_loader else _FIXES[late.phase],
        cost_us_per_step=late.cost_us,
        change=Change(action=action, gain_us=late.cost_us, step_us=late.step_us),
        view="history",
    )


def _evidence(facts: Facts, delay: SteadyDelay) -> str:
    rank, communication = delay.ranks[0], facts.communication
    count = next((one.last_count for one in communication.last_arrivers if one.rank == rank), None)
    last = f"arrives last at {count:,} of {counted(communication.matched, 'collective')}, and " if count else ""
    return (
        f"Rank {rank} {last}is late in {len(delay.steps):,} of {counted(facts.steady_count, 'steady step')}. "
        f"For most of that time {describe_cause(delay.excess.key)}."
    )


def _crowding(facts: Facts, delay: Delay) -> str | None:
    """Say so if the worst rank's wait for a CPU core explains most of its delay."""
    if facts.table is None or delay.excess.key.cause not in ("host", "launch"):
        return None
    return crowding(facts.table, delay.gain.gain_us / 2, delay.ranks[0])


def _split_helps(analysis: Analysis) -> bool:
    """Whether the steady delay is reported as `uneven-load`. Otherwise it is a `straggler`."""
    shares = analysis.split.shares
    if shares is None or analysis.facts.steady_count < STEPS_TO_RULE_OUT_CHANCE:
        return False
    return analysis.facts.share_of_step(shares.gain.gain_us) >= NOTABLE_SHARE


@finding("uneven-load", "plan", "warning", needs=("all_ranks", "three_steps"), since=3, page="planning.md#uneven-load")
def uneven_load(analysis: Analysis) -> Advice | None:
    """Another split of the batch would shorten the step by 5% or more."""
    facts, workloads, shares = analysis.facts, analysis.split.workloads, analysis.split.shares
    if shares is None or not _split_helps(analysis):
        return None
    slow_us, fast_us, cost_us = max(shares.compute_us), min(shares.compute_us), shares.gain.gain_us
    slowest, fastest = (workloads[shares.compute_us.index(time_us)].number for time_us in (slow_us, fast_us))
    noun, ranks = "rank", tuple(facts.delays.steady.ranks if facts.delays and facts.delays.steady else ())
    fix = "Profile with `record_shapes=True` to get the batch sizes, and apply them with `UnevenSampler`."
    if shares.sizes_known:
        fix = "Give each rank its share with `UnevenSampler`, and multiply its loss by `sampler.loss_weight(step)`."
    if facts.strategy == "data_parallel":
        noun, fix = "GPU", f"`nn.DataParallel` always splits evenly, so run one process per GPU with DDP. {fix}"
    return Advice(
        severity="warning",
        ranks=tuple(sorted(ranks)),
        title=(
            f"{sentence_case(noun)} {slowest} computes {slow_us / fast_us:.1f}× as long as {noun} {fastest}, "
            f"which costs {format_time(cost_us)} per step"
        ),
        detail=make_balance(analysis).summary,
        fix=f"{fix} The Plan view and `ddp-buckets balance` have each rank's share and the lines to paste.",
        cost_us_per_step=cost_us,
        change=priced("Split the batch by speed", shares.gain, cost_us),
    )


@finding("shifting-straggler", "time", "warning", needs=("all_ranks", "three_steps"), since=3, page="time.md#findings")
def shifting_straggler(analysis: Analysis) -> Advice | None:
    """In most steps one rank keeps the others waiting, but each time another."""
    facts = analysis.facts
    if not (facts.table and facts.delays and (found := facts.delays.shifting)):
        return None
    gain = found.gain
    why, code = f"For that time {describe_cause(found.excess.key)}.", None
    if found.kind == "longer_input":
        why = "The late rank is the one with the longest input, so other batch sizes for each rank would not help."
        action, code = "Group samples by length", grouping_code(facts)
        fix = "Group the samples by length, so that in each step all ranks get about as many tokens."
    elif found.kind == "compute":
        action = "Give all ranks the same work in each step"
        fix = "Check whether inputs differ in length, with `record_shapes=True`, and whether the GPUs are throttled."
    elif found.excess.key.cause == "input":
        fix = "Give the DataLoader more workers and a larger `prefetch_factor`."
        action, fix, code = without_free_cores(facts) or ("Load batches further ahead", fix, code_for(facts, "input"))
        # That also removes the waiting that all ranks have in common.
        gain = facts.table.without(of("input"))
    elif crowded := _crowding(facts, found):
        why, action, fix = f"{why} {crowded}", CORES_ACTION, CORES_FIX
    elif found.excess.key.cause in ("gc", "host"):
        _, action, fix, code = HOST_WORK["gc"]
        if found.excess.key.cause == "host":
            why += f" That is most often Python's garbage collection.{stack_hint(facts)}"
    else:
        action, fix = "Even out the ranks' hosts", _FIXES_BY_CAUSE.get(found.excess.key.cause, _FIXES[None])
    cost_us = gain.gain_us
    return Advice(
        severity="warning",
        ranks=tuple(sorted(found.ranks)),
        title=f"A different rank is late in each step, which costs {format_time(cost_us)} a step",
        detail=(
            f"In {len(found.steps):,} of {counted(facts.steady_count, 'step')} one of {name_ranks(found.ranks)} takes "
            f"{format_time(found.excess.us)} longer than the others, which wait for it. {why}"
        ),
        fix=fix,
        code=code,
        cost_us_per_step=cost_us,
        change=priced(action, gain, cost_us, sure=found.kind == "longer_input" or found.excess.key.cause == "gc"),
    )
