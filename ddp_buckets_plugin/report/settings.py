"""The job's settings as text, for the settings card and for comparing runs."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ddp_buckets_plugin.advice.layout import name_split
from ddp_buckets_plugin.model.record import Record, RecordedWrapper
from ddp_buckets_plugin.model.tensor import ELEMENT_BYTES
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.questions.time.steps import loader_has_workers
from ddp_buckets_plugin.schema.buckets import Buckets
from ddp_buckets_plugin.schema.report import Model, Setting
from ddp_buckets_plugin.schema.statistics import Source
from ddp_buckets_plugin.whatif.memory.traced import sequence_lengths

#: Variables that differ from rank to rank or from launch to launch, and so are no setting of the job.
_PER_PROCESS = ("RANK", "WORLD_SIZE", "VISIBLE_DEVICES", "SLURM_", "TORCHELASTIC_")
_MOST_VALUES_LISTED = 4


def collect_settings(facts: Facts) -> dict[str, Setting]:
    evidence, buckets, ranks = facts.evidence, facts.buckets, facts.ranks
    trace, reduction = evidence.reference.trace, evidence.reference.reduction
    option_source: Source = "recorded" if trace.record and trace.record.wrappers else "derived"
    compressed = facts.uses_ddp and any(bucket.is_compressed for bucket in buckets.observed)
    found: list[tuple[str, object, Source]] = [
        ("backend", trace.header.backend, "measured"),
        ("world_size", evidence.run.world_size, "measured"),
        ("device", _distinct(rank.device_name for rank in ranks), "measured"),
        ("batch_size", _distinct(rank.batch_size for rank in ranks), option_source),
        ("optimizer", _distinct(phase.label for phase in trace.phases if phase.kind == "optimizer"), "measured"),
        ("compiled", trace.compiled if trace.phases else None, "measured"),
        ("framework", facts.framework, option_source),
        ("bucket_cap_mb", _cap(buckets) if facts.uses_ddp else None, "derived"),
        ("gradient_as_bucket_view", reduction.bucket_views, option_source),
        ("find_unused_parameters", reduction.find_unused_parameters, option_source),
        ("static_graph", reduction.static_graph, option_source),
        ("comm_hook", "compressing" if compressed else None, "derived"),
    ]
    if trace.record:
        found += [(name, value, "recorded") for name, value in _recorded(trace.record).items()]
    found += [(name, value, "derived") for name, value in (*_shown_by_the_model(facts), *_shown_by_the_work(facts))]
    return {name: Setting(str(value), source) for name, value, source in found if value is not None}


def describe_model(facts: Facts) -> Model:
    reference = facts.evidence.reference
    elements = sum(slot.tensor.elements for slot in reference.reduction.parameters) or sum(
        (unit.bytes or 0) // ELEMENT_BYTES[unit.dtype] for unit in facts.buckets.observed if unit.dtype in ELEMENT_BYTES
    )
    return Model(trained_elements=elements or None, weights=reference.trace.layer_calls.weights)


def _shown_by_the_model(facts: Facts) -> Iterator[tuple[str, object]]:
    trace, trained = facts.evidence.reference.trace, describe_model(facts).trained_elements
    layers = trace.layer_calls
    yield "checkpointing", layers.recomputed
    is_cast = layers.stored_dtype not in (None, layers.computed_dtype)
    yield (
        "precision",
        f"{layers.computed_dtype} autocast" if layers.computed_dtype and is_cast else layers.computed_dtype,
    )
    yield "trained_parameters", trained and f"{trained:,}"
    yield "length", _length(trace)
    if trace.phases and (facts.world_size or 1) > 1:
        yield "sync_batch_norm", "sync_batch_norm" in facts.evidence.reference.reduction.roles


def _length(trace: Trace) -> int | str | None:
    lengths = sequence_lengths(trace)
    return "varying" if len(lengths) > 1 else max(lengths, default=0) or None


def _shown_by_the_work(facts: Facts) -> Iterator[tuple[str, object]]:
    """None stands for a setting that the trace does not show."""
    work, buckets = facts.evidence.run.ranks[facts.evidence.reference_rank].work, facts.buckets
    yield "strategy", facts.strategy
    if facts.parallelism.data and (facts.world_size or 1) > 1:
        yield "model_split", name_split(replace(facts.parallelism, data=1)).lower() or "none"
    yield "accumulation", work.passes_per_update
    if facts.uses_ddp and buckets.syncs_per_step and work.passes_per_update:
        has_fewer_syncs = buckets.syncs_per_step < work.passes_per_update
        yield "no_sync", has_fewer_syncs and facts.evidence.reference.reduction.accumulates
    if facts.uses_ddp and facts.evidence.reference_rank in facts.evidence.timing.ranks and (facts.world_size or 1) > 1:
        # What happens, not what was asked for: a module without buffers sends none.
        yield "broadcast_buffers", "buffers" in facts.evidence.reference.reduction.roles
    if facts.strategy in ("fsdp", "fsdp2") and facts.sharding and buckets.total_bytes:
        # Likewise: the outermost unit stays gathered whatever was asked for.
        yield "reshard_after_forward", facts.sharding.regathered_bytes > 0
        yield "param_dtype", ", ".join(sorted({unit.dtype for unit in buckets.observed if unit.dtype})) or None
    if work.sample_shape is not None:
        yield "input_shape", " × ".join(map(str, work.sample_shape)) or None
    if facts.table:
        yield "loader_workers", loader_has_workers(facts.table)


def _distinct(values: Iterable[object]) -> str | None:
    names = list(dict.fromkeys(str(value) for value in values if value is not None))
    more = ", …" if len(names) > _MOST_VALUES_LISTED else ""
    return ", ".join(names[:_MOST_VALUES_LISTED]) + more or None


def _cap(buckets: Buckets) -> str | None:
    cap = buckets.cap
    if buckets.agreement not in ("exact", "consistent"):
        return None
    if cap.source == "inferred":
        return f"above {cap.low_mb:.4g}" if cap.high_mb is None else f"{cap.low_mb:.4g}–{cap.high_mb:.4g}"
    return "default" if cap.source == "default" else f"{cap.assumed_mb:g}"


def _recorded_cap(wrapper: RecordedWrapper) -> str:
    if wrapper.has_cap_list:
        return f"[{', '.join(f'{limit / MIB:g}' for limit in wrapper.limits_bytes)}]"
    return "default" if wrapper.bucket_cap_mb is None else f"{wrapper.bucket_cap_mb:g}"


def _recorded(record: Record) -> dict[str, str | None]:
    return {
        "torch_version": record.torch_version,
        "optimizer": record.optimizer,
        "bucket_cap_mb": _distinct(map(_recorded_cap, record.wrappers)),
        "comm_hook": _distinct(wrapper.comm_hook or "none" for wrapper in record.wrappers),
        **{name: value for name, value in record.environment.items() if not any(part in name for part in _PER_PROCESS)},
    }
