"""The ranks' work added up for the whole job: its throughput, and the settings that the work shows."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from ddp_buckets_plugin.job.run import Run
from ddp_buckets_plugin.model.statistics import known
from ddp_buckets_plugin.schema.report import RunReport


def with_throughput(report: RunReport, run: Run) -> RunReport:
    """A rank without a trace is taken to do as much as the others do on average."""
    owners = [own for own in run.ranks.values() if own.complete]
    world_size = run.world_size or len(run.ranks)
    trains = any(own.trains for own in owners)
    by_step: dict[int, list[tuple[float, float]]] = defaultdict(list)
    for own in owners:
        for step, *amounts in zip(own.steps, own.work.samples.tolist(), own.work.elements.tolist(), strict=True):
            by_step[step.number].append((amounts[0], amounts[1]))

    def total(number: int, column: int) -> float | None:
        amounts = [pair[column] for pair in by_step[number]]
        return known(sum(amounts) * world_size / len(amounts)) if amounts and trains else None

    steps = tuple(replace(one, samples=total(one.number, 0), elements=total(one.number, 1)) for one in report.steps)
    steady = [one for one in steps if one.steady and one.duration_us]
    mean_step_us = report.summary.mean_step_us

    def per_s(amounts: list[float | None]) -> float | None:
        if not (mean_step_us and any(amounts)) or None in amounts:
            return None
        return sum(filter(None, amounts)) / len(amounts) / mean_step_us * 1e6

    samples = [own.work.samples_per_update for own in owners]
    sent = [own.work.sent_bytes_per_update for own in owners]
    shapes = {own.work.sample_shape for own in owners}
    lengths_vary = len(shapes) > 1 or None in shapes
    summary = replace(
        report.summary,
        samples_per_step=round(sum(filter(None, samples)) * world_size / len(samples))
        if samples and all(samples)
        else None,
        samples_per_s=per_s([one.samples for one in steady]),
        elements_per_s=per_s([one.elements for one in steady]) if lengths_vary else None,
        sent_bytes_per_step=None if None in sent else max(filter(None, sent), default=0 if sent else None),
    )
    return replace(report, steps=steps, summary=summary)


def settings_in_work(report: RunReport, run: Run, rank: int) -> Iterator[tuple[str, object]]:
    """None stands for a setting that the trace does not show."""
    work, own = run.ranks[rank].work, next(one for one in report.ranks if one.rank == rank)
    yield "strategy", report.strategy
    yield "accumulation", work.passes_per_update
    if (syncs := report.buckets.syncs_per_step) and work.passes_per_update:
        yield "no_sync", syncs < work.passes_per_update
    if report.kind == "ddp" and own.steps and (run.world_size or 1) > 1:
        # What happens, not what was asked for: a module without buffers sends none.
        yield "broadcast_buffers", any(role.role == "buffers" for row in own.communication for role in row.roles)
    if report.strategy in ("fsdp", "fsdp2") and report.sharding and report.sharding.layout.total_bytes:
        # Likewise: the outermost unit stays gathered whatever was asked for.
        yield "reshard_after_forward", report.sharding.regathered_bytes > 0
        yield "param_dtype", ", ".join(sorted({unit.dtype for unit in report.units if unit.dtype})) or None
    if work.sample_shape is not None:
        yield "input_shape", " × ".join(map(str, work.sample_shape)) or None
    loaders = [one.where or "" for step in own.steps for one in step.causes if one.cause == "input"]
    if loaders and "DataLoaderIter" in loaders[0]:
        yield "loader_workers", "_MultiProcessing" in loaders[0]
