"""The settings of a run, as far as its record and traces show them."""

from collections.abc import Iterable

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.model.record import Record
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.schema.buckets import Buckets
from ddp_buckets_plugin.schema.report import RankReport, Setting
from ddp_buckets_plugin.schema.statistics import Source

#: Variables that differ from rank to rank or from launch to launch, and so are no setting of the job.
_PER_PROCESS = ("RANK", "WORLD_SIZE", "VISIBLE_DEVICES", "SLURM_", "TORCHELASTIC_")
_MOST_VALUES_LISTED = 4


def collect_settings(evidence: Evidence, buckets: Buckets, ranks: Iterable[RankReport]) -> dict[str, Setting]:
    trace, reduction = evidence.reference.trace, evidence.reference.reduction
    ranks = list(ranks)
    option_source: Source = "recorded" if trace.record and trace.record.wrappers else "derived"
    compressed = any(bucket.wire_bytes not in (None, bucket.bytes) for bucket in buckets.observed)
    found: list[tuple[str, object, Source]] = [
        ("backend", trace.header.backend, "measured"),
        ("world_size", evidence.run.world_size, "measured"),
        ("device", _distinct(rank.device_name for rank in ranks), "measured"),
        ("batch_size", _distinct(rank.batch_size for rank in ranks), option_source),
        ("optimizer", _distinct(phase.label for phase in trace.phases if phase.kind == "optimizer"), "measured"),
        ("compiled", trace.compiled if trace.phases else None, "measured"),
        ("bucket_cap_mb", _cap(buckets), "derived"),
        ("gradient_as_bucket_view", reduction.bucket_views, option_source),
        ("find_unused_parameters", reduction.find_unused_parameters, option_source),
        ("static_graph", reduction.static_graph, option_source),
        ("comm_hook", "compressing" if compressed else None, "derived"),
    ]
    if trace.record:
        found += [(name, value, "recorded") for name, value in _recorded(trace.record).items()]
    return {name: Setting(str(value), source) for name, value, source in found if value is not None}


def _distinct(values: Iterable[object]) -> str | None:
    names = list(dict.fromkeys(str(value) for value in values if value is not None))
    more = ", …" if len(names) > _MOST_VALUES_LISTED else ""
    return ", ".join(names[:_MOST_VALUES_LISTED]) + more or None


def _cap(buckets: Buckets) -> str | None:
    cap = buckets.cap
    if buckets.agreement not in ("exact", "consistent"):
        return None
    if cap.source == "inferred":
        return f"above {cap.low_mb:.4g}" if cap.high_mb is None else f"{cap.low_mb:.4g} to {cap.high_mb:.4g}"
    return "default" if cap.source == "default" else f"{cap.assumed_mb:g}"


def _recorded(record: Record) -> dict[str, str | None]:
    caps = (
        f"[{', '.join(f'{limit / MIB:g}' for limit in wrapper.limits_bytes)}]"
        if wrapper.has_cap_list
        else "default"
        if wrapper.bucket_cap_mb is None
        else f"{wrapper.bucket_cap_mb:g}"
        for wrapper in record.wrappers
    )
    return {
        "torch_version": record.torch_version,
        "optimizer": record.optimizer,
        "bucket_cap_mb": _distinct(caps),
        "comm_hook": _distinct(wrapper.comm_hook or "none" for wrapper in record.wrappers),
        **{name: value for name, value in record.environment.items() if not any(part in name for part in _PER_PROCESS)},
    }
