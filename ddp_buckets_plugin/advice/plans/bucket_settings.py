"""The sentences, notes and lines to paste of a plan for DDP's settings."""

from ddp_buckets_plugin.advice.frameworks import (
    OWN_CAP,
    argument_lines,
    hook_lines,
    keeping_gradients_lines,
    rebuilding_lines,
    wrapping_lines,
)
from ddp_buckets_plugin.model.record import RecordedWrapper
from ddp_buckets_plugin.model.statistics import Estimate
from ddp_buckets_plugin.model.units import MIB, counted, format_bytes, format_rate, format_time
from ddp_buckets_plugin.schema.plan import CapChoice, WhatIf
from ddp_buckets_plugin.strategies.ddp.rule import always_limits_first_bucket
from ddp_buckets_plugin.whatif.hooks import has_other_hook, hook_to_use
from ddp_buckets_plugin.whatif.planner import Planner


def cap_label(cap: CapChoice | None, planner: Planner) -> str:
    if cap is None and planner.facts.uses_ddp and planner.facts.buckets.observed:
        return "the run's own layout"
    if cap is None or cap == "default":
        return "DDP's default cap"
    inferred = cap == planner.current.bucket_cap_mb and planner.facts.buckets.cap.source == "inferred"
    return f"the run's own cap (about {cap:g} MiB)" if inferred else f"`bucket_cap_mb={cap:g}`"


def describe_change(estimate: Estimate, step_us: float) -> str:
    size_us = abs(estimate.change_us)
    share = f"{size_us / step_us:,.0%}" if size_us >= step_us / 100 else "under 1%"
    direction = "shorter" if estimate.change_us < 0 else "longer"
    return f"{format_time(size_us)} ± {format_time(estimate.uncertainty_us or 0.0)} ({share}) {direction}"


def describe_step(estimate: Estimate, step_us: float, remark: str = "") -> str:
    change = f"would be {describe_change(estimate, step_us)} than" if abs(estimate.change_us) >= 1 else "stays at"
    return f"The step {change} the measured {format_time(step_us)}{remark}."


def summarise(
    planner: Planner, settings: WhatIf, bucket_count: int, estimate: Estimate | None, memory_change_bytes: int | None
) -> str:
    own_count = len(planner.reduction.buckets)
    layout = f"With {cap_label(settings.bucket_cap_mb, planner)}"
    if settings.torch_version != planner.current.torch_version:
        layout += f" on torch {settings.torch_version}"
    layout += f" the gradients travel in {counted(bucket_count, 'all-reduce')}"
    sentences = [layout + (f" instead of {own_count:,}." if own_count not in (0, bucket_count) else ".")]
    if estimate is not None and planner.step_us:
        sentences.append(describe_step(estimate, planner.step_us))
    if memory_change_bytes:
        direction = "less" if memory_change_bytes < 0 else "more"
        sentences.append(f"Each rank would hold {format_bytes(abs(memory_change_bytes))} {direction}.")
    return " ".join(sentences)


def lines_to_paste(settings: WhatIf, planner: Planner) -> str:
    trace, facts = planner.trace, planner.facts
    recorded = trace.record.wrappers[-1] if trace.record and trace.record.wrappers else None
    own, new = (_arguments(each, planner, recorded) for each in (planner.current, settings))
    hook = hook_to_use(planner) if settings.compress else None
    is_wrapped, count = planner.reduction.has_reducer, facts.buckets.wrappers or 1
    kinds = [phase.kind for phase in trace.phases if not phase.without_gradients]
    may_be_several = count > 1 or kinds.count("ddp_forward") > kinds.count("backward")
    if facts.framework and is_wrapped:
        changed = {name: new.get(name) for name in own | new if own.get(name) != new.get(name)}
        lines = argument_lines(facts, changed, {name: new[name] for name in new if name != "device_ids"})
        # The job's own hook stays, and a second is an error.
        hook = None if planner.current.compress else hook
    elif is_wrapped and (may_be_several or trace.compiled or has_other_hook(planner)):
        changed = {name: new[name] for name in new if name.startswith("bucket_cap")}
        if not changed:
            changed = {"bucket_cap_mb": "None" if settings.bucket_cap_mb == "default" else OWN_CAP}
        if settings.bucket_views != planner.current.bucket_views:
            changed["gradient_as_bucket_view"] = str(bool(settings.bucket_views))
        keeps_hooks = has_other_hook(planner) or settings.compress == planner.current.compress
        lines, hook = rebuilding_lines(changed, count, None if keeps_hooks else hook, keeps_hooks), None
    else:
        # A plain trace does not show a hook that sends the buckets as they are.
        lines = wrapping_lines(new, is_wrapped, keeps_hooks=not (recorded or hook or planner.current.compress))
    if hook:
        lines += hook_lines(facts, hook)
    elif planner.current.compress and not settings.compress:
        lines.append("# Remove the call of register_comm_hook, or the framework's argument for it.")
    gains_views = settings.bucket_views and not planner.current.bucket_views
    if settings.keep_gradients or (gains_views and planner.reduction.accumulates):
        lines += keeping_gradients_lines(facts)
    return "\n".join(lines)


def _arguments(settings: WhatIf, planner: Planner, recorded: RecordedWrapper | None) -> dict[str, str]:
    """Return those that differ from DDP's defaults, as code."""
    trace, reduction = planner.trace, planner.reduction
    arguments = {"device_ids": "[next(model.parameters()).device]"} if trace.has_kernels else {}
    if settings.bucket_cap_mb not in (None, "default"):
        arguments["bucket_cap_mb"] = f"{settings.bucket_cap_mb:g}"
    elif settings.bucket_cap_mb is None and recorded and recorded.has_cap_list:
        arguments["bucket_cap_mb_list"] = str([limit / MIB for limit in recorded.limits_bytes])
    switches = {
        "gradient_as_bucket_view": settings.bucket_views,
        "find_unused_parameters": reduction.find_unused_parameters,
        "static_graph": reduction.static_graph,
    }
    arguments |= {name: "True" for name, is_on in switches.items() if is_on}
    if recorded:
        arguments |= dict(argument.split("=") for argument in recorded.other_arguments)
    elif planner.has_other_ranks and trace.has_batch_norm and "buffers" not in reduction.roles:
        arguments["broadcast_buffers"] = "False"
    return arguments


def layout_notes(planner: Planner, what_if: WhatIf, settings: WhatIf) -> list[str]:
    notes = []
    if what_if.torch_version is None:
        notes.append(_version_note(planner))
    elif planner.keeps_layout(settings) and planner.current.bucket_cap_mb is None:
        notes.append("The run's own cap is not known, so the torch version changes nothing until a cap is chosen.")
    if planner.trace.compiled or not planner.replayable:
        notes.append("The layout assumes that gradients become ready in the traced order, which may change here.")
    if planner.reduction.has_reducer and planner.trace.record is None:
        notes.append("A plain trace does not show all of DDP's arguments, so keep any others that you pass.")
    if planner.facts.buckets.agreement == "mismatch":
        notes.append("No cap explains the run's own layout, so its cause may change other layouts too.")
    if settings.compress and has_other_hook(planner):
        notes.append("The job has a comm hook of its own, and DDP takes only one, so no line for compression is given.")
    elif settings.compress and not hook_to_use(planner):
        notes.append("No built-in hook compresses these gradients on this backend, so no line for it is given.")
    elif settings.compress and not planner.current.compress:
        notes.append(
            "Compression rounds the gradients to 16 bits, so check that the job still converges. The memory figure "
            "counts a 16-bit copy of the largest bucket; a link that falls behind keeps more of them alive."
        )
    if settings.bucket_views and not planner.current.bucket_views and planner.reduction.accumulates:
        notes.append(
            "With `no_sync` accumulation, bucket views save memory in the passes only with "
            "`zero_grad(set_to_none=False)`. The figures count that with `--keep-gradients`."
        )
    return notes


def _version_note(planner: Planner) -> str:
    version = planner.current.torch_version
    if version is None:
        return (
            "The run does not say which torch it used, so this assumes 2.4 or later, where a cap that you pass also "
            "applies to the first bucket. Up to 2.3 that bucket always closes at 1 MiB (`--torch-version 2.3`)."
        )
    if planner.trace.record is None:
        return "The first bucket closed at 1 MiB under a cap of the job's own, so this assumes torch 2.3 or earlier."
    rule = "always closes at 1 MiB" if always_limits_first_bucket(version) else "follows a cap that you pass"
    return f"For the run's own torch {version}, where the first bucket {rule}."


def timing_notes(planner: Planner, settings: WhatIf) -> list[str]:
    notes = [] if planner.refusal or settings.ranks == 1 else [_link_note(planner, settings)]
    if planner.hardware.link is not None and settings.link_gbit != planner.current.link_gbit:
        notes.append(
            f"All of the run's traffic is scaled from {planner.current.link_gbit:.3g} to {settings.link_gbit:g} "
            "Gbit/s, with the same latency. That holds only if the link is what limits it."
        )
    if planner.hardware.ranks_missing:
        notes.append("Some ranks have no whole trace. Waiting for them counts as transfer, so gains may be overstated.")
    copies = (bool(settings.bucket_views), bool(settings.compress))
    own_copies = (bool(planner.current.bucket_views), bool(planner.current.compress))
    if planner.hardware.copy_us_per_byte is None and (copies != own_copies or not planner.has_other_ranks):
        notes.append("The trace times no copy between gradients and buckets, so the time leaves such copies out.")
    return notes


def _link_note(planner: Planner, settings: WhatIf) -> str:
    link = planner.hardware.link
    if link is None:
        return (
            f"No transfer was measured. This assumes a ring of {planner.hardware.ranks_of(settings):,} ranks at the "
            f"full {planner.hardware.gbit(settings) or 0:g} Gbit/s, so a real job will be somewhat slower."
        )
    rate = format_rate(1e6 / link.us_per_byte)
    if link.test:
        ranks = counted(planner.hardware.ranks, "rank")
        return f"From the link test in {link.test.file}, where an all-reduce on {ranks} reaches {rate}."
    if link.latency_us is None:
        return (
            f"This run's transfers give a rate of {rate} but do not tell the latency, which takes clearly different "
            "sizes. What more or fewer buckets would do is therefore less certain."
        )
    return (
        f"Fitted to this run's transfers: an all-reduce takes {format_time(link.latency_us)} plus its size at {rate}."
    )
