"""A plan in sentences, and the lines that apply it."""

from ddp_buckets_plugin.analysis.planning.planner import Estimate, Planner
from ddp_buckets_plugin.analysis.strategies.ddp.rule import always_limits_first_bucket
from ddp_buckets_plugin.model.units import counted, format_bytes, format_rate, format_time
from ddp_buckets_plugin.schema.plan import CapChoice, WhatIf

_HOOK_IMPORT = "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook"


def cap_label(cap: CapChoice | None, planner: Planner) -> str:
    if cap is None and planner.reduction.buckets:
        return "the run's own layout"
    if cap is None or cap == "default":
        return "DDP's default cap"
    inferred = cap == planner.current.bucket_cap_mb and planner.report.buckets.cap.source == "inferred"
    return f"the run's own cap (about {cap:g} MiB)" if inferred else f"`bucket_cap_mb={cap:g}`"


def describe_change(estimate: Estimate, step_us: float) -> str:
    size_us = abs(estimate.change_us)
    share = f"{size_us / step_us:.0%}" if size_us >= step_us / 100 else "under 1%"
    direction = "shorter" if estimate.change_us < 0 else "longer"
    return f"{format_time(size_us)} ± {format_time(estimate.uncertainty_us)} ({share}) {direction}"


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
        measured = f"the measured {format_time(planner.step_us)}"
        if abs(estimate.change_us) < 1:
            sentences.append(f"The step stays at {measured}.")
        else:
            sentences.append(f"The step would be {describe_change(estimate, planner.step_us)} than {measured}.")
    if memory_change_bytes:
        direction = "less" if memory_change_bytes < 0 else "more"
        sentences.append(f"Each rank would hold {format_bytes(abs(memory_change_bytes))} {direction}.")
    return " ".join(sentences)


def lines_to_paste(settings: WhatIf, planner: Planner) -> str:
    arguments = ["model", "device_ids=[local_rank]"] if planner.trace.has_kernels else ["model"]
    if settings.bucket_cap_mb not in (None, "default"):
        arguments.append(f"bucket_cap_mb={settings.bucket_cap_mb:g}")
    switches = {
        "gradient_as_bucket_view": settings.bucket_views,
        "find_unused_parameters": planner.reduction.find_unused_parameters,
        "static_graph": planner.reduction.static_graph,
    }
    arguments += [f"{name}=True" for name, is_on in switches.items() if is_on]
    line = f"model = DistributedDataParallel({', '.join(arguments)})"
    if settings.compress and not planner.current.compress:
        return f"{_HOOK_IMPORT}\n{line}\nmodel.register_comm_hook(None, fp16_compress_hook)"
    return line


def layout_notes(planner: Planner, what_if: WhatIf, settings: WhatIf) -> list[str]:
    notes = []
    if what_if.torch_version is None:
        notes.append(_version_note(planner))
    elif planner.keeps_layout(settings) and planner.current.bucket_cap_mb is None:
        notes.append("The run's own cap is not known, so the torch version changes nothing until a cap is chosen.")
    if planner.trace.compiled or not planner.replayable:
        notes.append("The layout assumes that gradients become ready in the traced order, which may change here.")
    if planner.report.buckets.agreement == "mismatch":
        notes.append("No cap explains the run's own layout, so its cause may change other layouts too.")
    if settings.compress and not planner.current.compress:
        notes.append(
            "Compression rounds the gradients to 16 bits, so check that the job still converges. The memory figure "
            "counts a 16-bit copy of the largest bucket; a link that falls behind keeps more of them alive."
        )
    if settings.bucket_views and not planner.current.bucket_views and planner.reduction.accumulates:
        notes.append("With `no_sync` accumulation, bucket views save memory only with `zero_grad(set_to_none=False)`.")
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
    notes = [_link_note(planner, settings)]
    if planner.hardware.link is not None and settings.link_gbit != planner.current.link_gbit:
        notes.append(
            f"Transfers are scaled from {planner.current.link_gbit:.3g} to {settings.link_gbit:g} Gbit/s, with the "
            "same latency. That holds only if the link is what limits them."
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
            f"No transfer was measured. This assumes a ring of {planner.hardware.ranks:,} ranks at the full "
            f"{settings.link_gbit:g} Gbit/s, so a real job will be somewhat slower."
        )
    rate = format_rate(1e6 / link.us_per_byte)
    if link.latency_us is None:
        return (
            f"This run's transfers give a rate of {rate} but do not tell the latency, which takes clearly different "
            "sizes. What more or fewer buckets would do is therefore less certain."
        )
    return (
        f"Fitted to this run's transfers: an all-reduce takes {format_time(link.latency_us)} plus its size at {rate}."
    )
