"""The finding that some steps stall, in the window or over the whole job."""

from collections.abc import Sequence
from itertools import pairwise

from ddp_buckets_plugin.advice.causes import describe_cause
from ddp_buckets_plugin.advice.findings.idle import HOST_WORK, SHARED_GPU_FIX, keeping_workers, without_free_cores
from ddp_buckets_plugin.advice.findings.rule import Advice, finding, priced, stack_hint
from ddp_buckets_plugin.advice.framework_lines import code_for
from ddp_buckets_plugin.model.causes import Key
from ddp_buckets_plugin.model.limits import NOTABLE_SHARE, SMALL_SHARE, STEPS_TO_RULE_OUT_CHANCE
from ddp_buckets_plugin.model.units import format_time, name_numbers, name_ranks, sentence_case
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.schema.findings import Change
from ddp_buckets_plugin.schema.history import STALL_NAMES, StallKind
from ddp_buckets_plugin.whatif.analysis import Analysis

_SAVE_IN_BACKGROUND = (
    "import threading\nimport torch\n"
    'state = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}\n'
    "threading.Thread(target=torch.save, args=(state, path)).start()"
)
_GATHER_AND_SAVE = """\
import threading
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))  # On all ranks.
if torch.distributed.get_rank() == 0:
    threading.Thread(target=torch.save, args=(state, path)).start()"""


@finding(
    "periodic-stall", "time", "info", "warning", needs=("timed_steps", "three_steps"), since=6, page="time.md#findings"
)
def periodic_stall(analysis: Analysis) -> Advice | None:
    """Some steps stop for a checkpoint, an evaluation or the like, which the median step does not show."""
    facts = analysis.facts
    return _over_the_job(facts) or _in_the_window(facts)


def _over_the_job(facts: Facts) -> Advice | None:
    history = facts.history
    if not (history and (step_us := history.mean_step_us)):
        return None
    # An evaluation or an epoch's start recurs if it is seen twice. Two unexplained pauses may still be chance.
    recurring = [one for one in history.stalls if one.count >= (STEPS_TO_RULE_OUT_CHANCE if one.kind == "pause" else 2)]
    if not recurring or sum(one.cost_us for one in recurring) < NOTABLE_SHARE * step_us:
        return None
    stall, *others = recurring
    seen = facts.delays.stall if facts.delays else None
    # The window names the cause better, if it holds such a stall.
    is_seen = seen and stall.kind == "pause" and seen.kind == "pause" and not seen.excess.key.is_at("epoch_start")
    key = seen.excess.key if seen and is_seen else Key("input" if stall.in_loader else "host", "input")
    why, action, fix, code = _remedy(facts, stall.kind, key)
    sentences = [
        why,
        f"That happened {stall.count:,} times, first in step {stall.first_steps[0]:,}, and takes "
        f"{stall.cost_us / step_us:.0%} of the whole job.",
        *(
            f"Another {one.cost_us / step_us:.0%} goes to {STALL_NAMES[one.kind]}."
            for one in others
            if one.cost_us >= SMALL_SHARE * step_us
        ),
    ]
    when = "at the start of each epoch" if stall.kind == "epoch_start" else _period(stall.first_steps)
    return Advice(
        severity="warning",
        ranks=stall.ranks,
        title=_title(stall.ranks, history.rank_count, stall.length_us, when or f"in {stall.count:,} steps"),
        detail=" ".join(sentences),
        fix=fix,
        code=code,
        cost_us_per_step=stall.cost_us,
        change=Change(action=action, gain_us=stall.cost_us, step_us=step_us, certainty="at_most"),
        view="history",
    )


def _in_the_window(facts: Facts) -> Advice | None:
    if not (facts.table and facts.delays and (found := facts.delays.stall)):
        return None
    cost_us, recurs, starts_epoch = found.gain.gain_us, len(found.steps) > 1, found.excess.key.is_at("epoch_start")
    kind: StallKind = "evaluation" if found.kind == "evaluation" else "epoch_start" if starts_epoch else "pause"
    why, action, fix, code = _remedy(facts, kind, found.excess.key)
    weight = f"Over this window that adds {format_time(cost_us)} to the mean step."
    if starts_epoch and not recurs:
        weight = "That recurs in every epoch, so its share of the job depends on an epoch's length."
    elif not recurs:
        weight, fix = "The window shows it once.", f"First profile more steps, to see whether it recurs. {fix}"
    when = _period(found.steps) or f"in {name_numbers('step', found.steps)}"
    return Advice(
        severity="warning" if recurs else "info",
        ranks=tuple(sorted(found.ranks)),
        title=_title(found.ranks, len(facts.table.ranks), found.excess.us, when),
        detail=f"{why} {weight}",
        fix=fix,
        code=code,
        cost_us_per_step=cost_us,
        change=priced(action, found.gain, cost_us, sure=False) if recurs else None,
    )


def _period(steps: Sequence[int]) -> str | None:
    """The steps in a profiled window are not timed, so some gaps may be multiples of the period."""
    gaps = [later - earlier for earlier, later in pairwise(steps)]
    is_regular = gaps and min(gaps) > 1 and all(gap % min(gaps) == 0 for gap in gaps)
    return f"every {min(gaps):,} steps" if is_regular else None


def _title(ranks: Sequence[int], rank_count: int, length_us: float, when: str) -> str:
    who = "The job" if len(ranks) == rank_count else sentence_case(name_ranks(ranks))
    return f"{who} {'stop' if 1 < len(ranks) < rank_count else 'stops'} for {format_time(length_us)} {when}"


def _remedy(facts: Facts, kind: StallKind, key: Key) -> tuple[str, str, str, str | None]:
    """Return the reason, the action, the fix and its code."""
    if kind == "evaluation":
        why = "The model runs there without a backward pass, as in an evaluation."
        fix = "Evaluate less often, on fewer batches, or shared out over all ranks."
        return why, "Evaluate less often", fix, code_for(facts, "evaluation")
    if kind == "epoch_start":
        why = "An epoch begins there, and the job waits for the DataLoader's workers to start and make a batch."
        return why, *keeping_workers(facts)
    why = f"For that time {describe_cause(key)}."
    if key.cause == "input":
        fix = (
            "Give the DataLoader more workers, or raise `prefetch_factor`. If an epoch ends there, pass "
            "`persistent_workers=True` instead."
        )
        return why, *(without_free_cores(facts) or ("Load batches further ahead", fix, code_for(facts, "input")))
    if key.cause in ("gc", "compile", "allocator"):
        _, action, fix, code = HOST_WORK[key.cause]
        return why, action, fix, code_for(facts, key.cause, code)
    if key.cause == "unknown":
        return why, "Give the job its GPU to itself", SHARED_GPU_FIX, None
    hint = stack_hint(facts) if key.place else ""
    fix = f"If that is a checkpoint or a log, write it from another thread, or less often.{hint}"
    if facts.sharding is None or facts.uses_ddp:
        code = code_for(facts, "saving", _SAVE_IN_BACKGROUND)
    else:
        code = code_for(facts, "saving_shards", _GATHER_AND_SAVE if facts.strategy in ("fsdp", "fsdp2") else None)
    return why, "Move the stall into the background, or make it rarer", fix, code
