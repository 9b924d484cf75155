"""The plan for a run that left only an allocator snapshot: what its state takes, and the settings to try."""

from msgspec.structs import replace

from ddp_buckets_plugin.advice.plans.job_lines import STRATEGY_LABELS, Job, job_lines, name_settings
from ddp_buckets_plugin.advice.plans.moving import moving_lines
from ddp_buckets_plugin.model.units import counted, format_bytes, listed, sentence_case
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.schema.plan import FitOption, FitTable, Plan, WhatIf
from ddp_buckets_plugin.whatif.crash import Attempt, Crash
from ddp_buckets_plugin.whatif.settings import JOB_SETTINGS, changes_between, with_changes

_NO_STEP = (
    "No step was traced. Run settings that fit with `ddp-buckets run`, and their plan has the times and the batch."
)
_NO_RANKS = "The snapshot does not say how many ranks the job has. Give their number (`--ranks`)."
_NO_ROOM = (
    "No batch or strategy makes room on these GPUs. It takes more ranks, shorter samples, 16-bit weights or fewer "
    "trained parameters."
)
_ROOMY = "It is chosen to leave much room, not to be fast"
_EACH_PASS = """\
# Before training begins. Otherwise FSDP holds whole gradients until a step's last pass.
{}accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True"""
_PARTS = ("parameters", "gradients", "buckets", "optimizer state")


def plan_from_crash(facts: Facts, what_if: WhatIf) -> Plan | None:
    if (crash := Crash.of(facts)) is None:
        return None
    settings, table = with_changes(crash.current, what_if), crash_table(crash, what_if)
    unknown = dict.fromkeys(("buckets", "step_change_ms", "max_batch_size", "recommendation"), _NO_STEP)
    if any(getattr(settings, name) != getattr(crash.current, name) for name in JOB_SETTINGS) and not what_if.strategy:
        unknown["memory_change_bytes"] = _NO_STEP
    elif settings.strategy in ("zero_redundancy", "fsdp2") and not settings.ranks:
        unknown["memory_change_bytes"] = _NO_RANKS
    state_bytes = crash.state_bytes(settings)
    change_bytes = None if "memory_change_bytes" in unknown else state_bytes - crash.state_bytes(crash.current)
    sentences = [describe_state(crash)]
    if change_bytes:
        job = f"With {STRATEGY_LABELS[settings.strategy or 'ddp']} on {counted(settings.ranks or 1, 'rank')}"
        change = f"{format_bytes(abs(change_bytes))} {'more' if change_bytes > 0 else 'less'}"
        sentences.append(f"{job} it would take {format_bytes(state_bytes)}, which is {change}.")
    else:
        sentences.append(describe_savings(crash))
    return Plan(
        what_if=what_if,
        current=crash.current,
        buckets=(),
        step_change_ms=None,
        memory_change_bytes=change_bytes,
        table=table,
        summary=" ".join(filter(None, sentences)),
        code=_lines(crash, settings) if what_if.strategy else None,
        unknown=unknown,
    )


def describe_state(crash: Crash) -> str:
    state, room_bytes = crash.state, crash.room_bytes(crash.current)
    parts = [f"{format_bytes(size)} of {name}" for name, size in zip(_PARTS, state.held_bytes(), strict=True) if size]
    takes = "takes at least" if state.optimizer_bytes is None else "takes"
    sentence = f"The model's state {takes} {format_bytes(state.total_bytes)} on each rank: {listed(parts)}."
    if state.optimizer_bytes is None:
        sentence += f" Adam's would add {format_bytes(2 * state.trained_bytes)}."
    if room_bytes is None:
        return sentence
    room = f"the {format_bytes(room_bytes)} that the GPU leaves to the allocator"
    if crash.could_fit_a_sample(crash.current):
        return f"{sentence} That leaves {format_bytes(room_bytes - state.total_bytes)} of {room} for the passes."
    return f"{sentence} No batch fits beside that in {room}."


def describe_savings(crash: Crash) -> str:
    """Say what each way of shrinking the state would free."""
    state, own = crash.state, crash.current
    ranks, own_bytes = own.ranks or 1, crash.state_bytes(own)
    freed = {}
    if ranks > 1 and crash.can_shard:
        for strategy in ("fsdp2", "zero_redundancy"):
            name = f"{STRATEGY_LABELS[strategy]} on {ranks:,} ranks"
            freed[name] = own_bytes - crash.state_bytes(replace(own, strategy=strategy))
    elif crash.can_shard:
        freed["FSDP2 on 8 ranks"] = own_bytes - crash.state_bytes(replace(own, strategy="fsdp2", ranks=8))
    if not crash.has_half_weights:
        is_widened = crash.on_accelerate and state.is_sharded and own.autocast
        condition = " without mixed precision" if is_widened else "" if crash.job else " in place of float32"
        freed[f"bfloat16 weights{condition}"] = own_bytes // 2
    if 2 * state.trained_bytes > state.parameter_bytes:
        freed["training only adapters, as with LoRA,"] = own_bytes - state.held_bytes()[0]
    phrases = [f"{name} would free {format_bytes(size)}" for name, size in freed.items() if size > 0]
    return f"{sentence_case('; '.join(phrases))}." if phrases else ""


def crash_table(crash: Crash, what_if: WhatIf) -> FitTable | None:
    room_bytes = crash.room_bytes(what_if)
    if room_bytes is None or crash.snapshot.out_of_memory is None:
        return None
    attempts, asked = crash.attempts(what_if), with_changes(crash.current, what_if)
    options, summary = tuple(_option(crash, attempt) for attempt in attempts), _NO_ROOM
    if options:
        why = "Nothing leaves more room, but even this may not fit" if attempts[0].is_tight else _ROOMY
        summary = (
            f"Try this first: {options[0].label}. {why}. Run it with `ddp-buckets run`, and the plan of that run has "
            "the fastest settings that fit."
        )
    elif not crash.could_fit_a_sample(crash.current) and (ranks := crash.ranks_that_make_room(asked)):
        summary += f" Under FSDP2 on {ranks:,} ranks, the state would take less than half of each GPU."
    if crash.state.parameter_bytes > room_bytes and crash.can_shard:
        summary += " The whole model does not fit a GPU, so build it on the CPU, and let `fully_shard` move it."
    return FitTable(options=options, leads=True, room_bytes=room_bytes, summary=summary)


def _job(crash: Crash) -> Job:
    job = crash.job
    return Job(
        package=job.framework if job else None,
        current=crash.current,
        units=crash.units,
        has_batch_norm=bool(job and job.has_batch_norm),
        has_scalar_parameter=bool(job and any(not one.tensor.shape for one in job.parameters)),
        keeps_autocast=True,  # Only a trace could show that the model runs without it.
    )


def _lines(crash: Crash, settings: WhatIf, reduces_each_pass: bool = False) -> str | None:
    job = _job(crash)
    lines = job_lines(job, settings, moving_lines(job, settings) if settings.strategy != crash.current.strategy else [])
    if reduces_each_pass:
        lines.append(_EACH_PASS.format("trainer." if job.framework == "transformers" else ""))
    return "\n".join(lines) or None


def _option(crash: Crash, attempt: Attempt) -> FitOption:
    settings = attempt.settings
    label = name_settings(_job(crash), settings, STRATEGY_LABELS.get(settings.strategy or ""))
    if settings.batch_size is None:
        label += ", a quarter of the batch"
    if attempt.reduces_each_pass:
        label += ", reducing in each pass"
    return FitOption(
        what_if=changes_between(crash.current, settings),
        label=label,
        state_bytes=attempt.state_bytes,
        code=_lines(crash, settings, attempt.reduces_each_pass),
    )
