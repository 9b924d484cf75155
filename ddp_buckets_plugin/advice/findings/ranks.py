"""Findings about ranks that keep the others waiting, and steps that stall."""

from itertools import pairwise

from ddp_buckets_plugin.advice.causes import IN_PHASE, describe_cause
from ddp_buckets_plugin.advice.findings.idle import HOST_WORK
from ddp_buckets_plugin.advice.findings.rule import (
    STEPS_TO_RULE_OUT_CHANCE,
    Advice,
    Figures,
    damaged_files,
    finding,
    missing_ranks,
    needs_causes,
    replayed,
    saving,
    steady_count,
)
from ddp_buckets_plugin.advice.frameworks import sampler_caveat
from ddp_buckets_plugin.model.causes import Cause
from ddp_buckets_plugin.model.units import counted, format_time, name_numbers, name_ranks
from ddp_buckets_plugin.questions.time.delays import lag_of, shifting_delays, stalls
from ddp_buckets_plugin.schema.communication import StepPhase, Straggler
from ddp_buckets_plugin.schema.report import RunReport

#: Shares of the step.
_WORTH_WARNING = 0.05
_WORTH_A_HINT = 0.20
_COMPUTE_FIX = (
    "Check whether it gets larger or longer samples, shares its device, or is throttled by heat or a power limit."
)
_FIXES: dict[StepPhase | None, str] = {
    "input": "Look at that rank's data loading: its storage, `num_workers`, and the CPU cores that it gets.",
    "forward": _COMPUTE_FIX,
    "backward": _COMPUTE_FIX,
    "optimizer": "Look for work that only that rank does at the end of a step, such as logging or saving checkpoints.",
    None: "Look for work that only that rank does, and check whether it shares its device or is throttled.",
}
_ACTIONS: dict[Cause, str] = {
    "input": "Speed up the data loading of {}",
    "compute": "Give {} less work or a faster device",
    "launch": "Free up the CPU of {}",
}
_FIXES_BY_CAUSE: dict[Cause, str] = {
    "input": _FIXES["input"],
    "launch": (
        "Check with `top` that the rank's process has a core to itself, "
        "and look for Python work that only that rank does."
    ),
    "host_sync": "Look for values that only that rank reads from its GPU, as for logging, and read them less often.",
    **{cause: fix for cause, (_, _, fix, _) in HOST_WORK.items() if cause != "host"},
}
_LEAST_GAIN_OF_STEP = 0.1
_SAVE_IN_BACKGROUND = (
    "import threading\nimport torch\n"
    'state = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}\n'
    "threading.Thread(target=torch.save, args=(state, path)).start()"
)
_GROUP_BY_LENGTH = (
    "# In each epoch, in place of DistributedSampler. `lengths` has each sample's length, "
    "and `pad` is your collate_fn.\n"
    "import random\n"
    "from torch.utils.data import DataLoader\n"
    "order = sorted(range(len(lengths)), key=lengths.__getitem__)\n"
    "size = batch_size * world_size\n"
    "groups = [order[start : start + size] for start in range(0, len(order) - size + 1, size)]\n"
    "random.Random(epoch).shuffle(groups)\n"
    "loader = DataLoader(dataset, batch_sampler=[group[rank::world_size] for group in groups], collate_fn=pad)"
)


def _needs_all_ranks(report: RunReport) -> str | None:
    if reason := missing_ranks(report):
        return reason
    if not all(rank.complete for rank in report.ranks):
        return damaged_files(report)
    if len(report.ranks) > 1 and not report.communication.matched:
        return "No collective could be matched across its ranks."
    if (steady := steady_count(report)) < STEPS_TO_RULE_OUT_CHANCE:
        return f"It has {counted(steady, 'steady step')}, and telling a slow rank from chance takes three."
    return None


@finding("straggler", "communication", "info", "warning", needs=_needs_all_ranks, page="communication.md#straggler")
def straggler(figures: Figures) -> Advice | None:
    """A rank keeps the others waiting."""
    report, step_us = figures.report, figures.report.summary.step_us
    if not step_us:
        return None
    late = sorted(report.communication.last_arrivers, key=lambda one: -one.late_us_per_step)
    sure = [one for one in late if one.consistent and one.late_us_per_step >= _WORTH_WARNING * step_us]
    if sure:
        return _warning(figures, sure, step_us)
    # A short window can only hint, and on the CPU the scheduler alone makes delays of this size.
    may_hint = report.communication.on_gpu and 0 < steady_count(report) < STEPS_TO_RULE_OUT_CHANCE
    if may_hint and late and late[0].late_steps and late[0].late_us_per_step >= _WORTH_A_HINT * step_us:
        return _hint(report, late[0])
    return None


def _warning(figures: Figures, ranks: list[Straggler], step_us: float) -> Advice:
    report, worst = figures.report, ranks[0]
    lag = lag_of(figures.ledger, [one.rank for one in ranks]) if figures.ledger else None
    cause = worst.excess.cause if worst.excess else "unknown"
    is_chore = cause == "compute" and worst.phase in ("input", "optimizer")
    action = _ACTIONS[cause] if cause in _ACTIONS and not is_chore else "Remove what holds up {}"
    detail = (
        f"{_evidence(report, worst)} The others lose {worst.late_us_per_step / step_us:.0%} of the step waiting for it "
        "inside their collectives; the network is not the cause."
    )
    if len(ranks) > 1:
        others = ", ".join(f"{one.rank} ({format_time(one.late_us_per_step)}{_in_phase(one)})" for one in ranks[1:])
        detail += f" Also late: rank{'s' if len(ranks) > 2 else ''} {others}."
    fix = _FIXES_BY_CAUSE.get(cause, _FIXES[worst.phase])
    if fix == _COMPUTE_FIX and report.kind == "ddp":
        fix += " If its device is simply slower, `ddp-buckets balance` gives a batch split."
    # On the CPU a hook that pauses inside an operator looks like computing. Longer kernels leave no such doubt.
    pauses = lag and not (lag.in_both_passes or (lag.excess.cause == "compute" and report.communication.on_gpu))
    return Advice(
        severity="warning",
        ranks=tuple(one.rank for one in ranks),
        title=f"Rank {worst.rank} is late by {format_time(worst.late_us_per_step)} a step{_in_phase(worst)}",
        detail=detail,
        fix=fix,
        change=replayed(action.format(name_ranks(one.rank for one in ranks)), lag.gain) if lag else None,
        cost_us_per_step=worst.late_us_per_step,
        covers=("uneven-load",) if pauses else (),
    )


def _hint(report: RunReport, late: Straggler) -> Advice:
    detail = _evidence(report, late)
    if late.phase_excess_us is None:
        detail += " Its own work does not explain that: its profiler may have started later."
    return Advice(
        severity="info",
        ranks=(late.rank,),
        title=f"The others wait {format_time(late.late_us_per_step)} for rank {late.rank}, in too few steps to judge",
        detail=detail,
        fix=f"Profile at least {STEPS_TO_RULE_OUT_CHANCE} steps, to tell a slow rank from chance.",
        cost_us_per_step=late.late_us_per_step,
    )


def _in_phase(late: Straggler) -> str:
    return f", in the {late.phase} phase" if late.phase else ""


def _evidence(report: RunReport, late: Straggler) -> str:
    steps = steady_count(report) or len(report.steps)
    collectives = counted(report.communication.matched, "collective")
    text = (
        f"Rank {late.rank} arrives last at {late.last_count:,} of {collectives}, "
        f"and is late in {late.late_steps:,} of {counted(steps, 'steady step')}."
    )
    if late.phase_excess_us is None:
        return text
    text += f" The largest part of its delay, {format_time(late.phase_excess_us)}, arises {IN_PHASE[late.phase]}."
    if late.excess is None:
        return text
    return f"{text} For most of that time {describe_cause(late.excess).removesuffix(' ' + IN_PHASE[late.phase])}."


@finding("uneven-load", "plan", "warning", needs=_needs_all_ranks, page="planning.md#uneven-load")
def uneven_load(figures: Figures) -> Advice | None:
    """Another split of the batch would shorten the step by 10% or more."""
    report, balance = figures.report, figures.balance
    if balance is None:
        return None
    gain_ms = -(balance.step_change_ms or 0)
    on_cpu = all(rank.gpu is None for rank in report.ranks)
    if not balance.step_ms or gain_ms < _LEAST_GAIN_OF_STEP * balance.step_ms:
        return None
    if on_cpu and balance.step_count < STEPS_TO_RULE_OUT_CHANCE:
        return None
    by_time = sorted(balance.ranks, key=lambda share: share.compute_ms or 0)
    fastest, slowest = by_time[0], by_time[-1]
    slow_ms, fast_ms = slowest.compute_ms or 0, fastest.compute_ms or 0
    overloaded = tuple(share.rank for share in balance.ranks if (share.compute_ms or 0) > slow_ms - gain_ms / 2)
    noun = "GPU" if report.kind == "data_parallel" else "rank"
    fix = (
        "Give each rank its share with `UnevenSampler`, and multiply its loss by `sampler.loss_weight(step)`."
        if balance.global_batch_size
        else "Profile with `record_shapes=True` to get the batch sizes, and apply them with `UnevenSampler`."
    )
    if report.kind == "data_parallel":
        fix = f"`nn.DataParallel` always splits evenly, so run one process per GPU with DDP. {fix}"
    return Advice(
        severity="warning",
        ranks=() if report.kind == "data_parallel" else overloaded,
        title=(
            f"{noun[0].upper()}{noun[1:]} {slowest.rank} computes {slow_ms / fast_ms:.1f}× as long as {noun} "
            f"{fastest.rank}, which costs {format_time(gain_ms * 1e3)} per step"
        ),
        detail=balance.summary,
        fix=f"{fix} The Plan view and `ddp-buckets balance` have each rank's share and the lines to paste.",
        cost_us_per_step=gain_ms * 1e3,
        change=saving("Split the batch by speed", gain_ms * 1e3),
    )


@finding("shifting-straggler", "plan", "warning", needs=_needs_all_ranks, page="time.md#findings")
def shifting_straggler(figures: Figures) -> Advice | None:
    """In most steps one rank keeps the others waiting, but each time another."""
    report, ledger = figures.report, figures.ledger
    found = ledger and shifting_delays(ledger, report.summary.step_us or 0, report.communication.on_gpu)
    if not ledger or not found:
        return None
    why, code = f"For that time {describe_cause(found.excess)}.", None
    if found.kind == "longer_input":
        why = "The late rank is the one with the longest input, so other batch sizes for each rank would not help."
        action, code = "Group samples by length", _GROUP_BY_LENGTH + sampler_caveat(report)
        fix = "Group the samples by length, so that in each step all ranks get about as many tokens."
    elif found.kind == "compute":
        action = "Give all ranks the same work in each step"
        fix = "Check whether inputs differ in length, with `record_shapes=True`, and whether the GPUs are throttled."
    elif found.excess.cause in ("gc", "host"):
        _, action, fix, code = HOST_WORK["gc"]
        if found.excess.cause == "host":
            why += " That is most often Python's garbage collection; `with_stack=True` would show the line."
    else:
        action, fix = "Even out the ranks' hosts", _FIXES_BY_CAUSE.get(found.excess.cause, _FIXES[None])
        fix = (
            "Give the DataLoader more workers and a larger `prefetch_factor`." if found.excess.cause == "input" else fix
        )
    return Advice(
        severity="warning",
        ranks=tuple(found.ranks),
        title=f"A different rank is late in each step, which costs {format_time(found.cost_us_per_step)} a step",
        detail=(
            f"In {len(found.steps):,} of {counted(len(ledger.steps), 'step')} one of {name_ranks(found.ranks)} takes "
            f"{format_time(found.excess.us)} longer than the others, which wait for it. {why}"
        ),
        fix=fix,
        code=code,
        cost_us_per_step=found.cost_us_per_step,
        change=replayed(action, found.gain, sure=found.kind == "longer_input" or found.excess.cause == "gc"),
        covers=("periodic-stall", "uneven-load") if found.kind == "pause" else ("uneven-load",),
    )


def _needs_steps(report: RunReport) -> str | None:
    steady = steady_count(report)
    few = f"It has {counted(steady, 'steady step')}, and telling a stall from the usual step takes three."
    return needs_causes(report) or (few if steady < STEPS_TO_RULE_OUT_CHANCE else None)


@finding("periodic-stall", "plan", "info", "warning", needs=_needs_steps, page="time.md#findings")
def periodic_stall(figures: Figures) -> Advice | None:
    """Some steps stop for a checkpoint, an evaluation or the like, which the typical step does not show."""
    report, ledger = figures.report, figures.ledger
    found = stalls(ledger, report.communication.on_gpu) if ledger and not _needs_steps(report) else None
    if not ledger or not found or found.cost_us_per_step < _WORTH_WARNING * (report.summary.step_us or 0):
        return None
    gaps = {later - earlier for earlier, later in pairwise(found.steps)}
    recurs = len(found.steps) > 1
    when = f"every {gaps.pop():,} steps" if len(gaps) == 1 else f"in {name_numbers('step', found.steps)}"
    who = "The job" if len(found.ranks) == len(ledger.ranks) else name_ranks(found.ranks).capitalize()
    cause, code = found.excess.cause, None
    why = f"For that time {describe_cause(found.excess)}."
    if found.kind == "evaluation":
        why = "The model runs there without a backward pass, as in an evaluation."
        action, fix = "Evaluate less often", "Evaluate less often, on fewer batches, or shared out over all ranks."
    elif cause == "input":
        action = "Keep the DataLoader's workers alive"
        fix = (
            "If an epoch ends there, pass `persistent_workers=True` to the DataLoader. If not, raise `prefetch_factor`."
        )
    elif cause in ("gc", "compile", "allocator"):
        _, action, fix, code = HOST_WORK[cause]
    else:
        action, code = "Move the stall into the background", _SAVE_IN_BACKGROUND
        fix = (
            "If that is a checkpoint or a log, write it from another thread, or less often. If not, "
            "`with_stack=True` names the line."
        )
    weight = (
        f"Over this window that adds {format_time(found.cost_us_per_step)} to a step, which the median does not show."
    )
    if not recurs:
        weight, fix = "The window shows it once.", f"First profile more steps, to see whether it recurs. {fix}"
    return Advice(
        severity="warning" if recurs else "info",
        ranks=tuple(found.ranks),
        title=f"{who} stop{'s' * (not who.startswith('Ranks'))} for {format_time(found.excess.us)} {when}",
        detail=f"{why} {weight}",
        fix=fix,
        code=code,
        cost_us_per_step=found.cost_us_per_step,
        change=replayed(action, found.gain, sure=False) if recurs else None,
    )
