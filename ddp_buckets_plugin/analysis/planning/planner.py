"""What a run says about the layout and the step time under other settings, and when it cannot say."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import get_args

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ddp_buckets_plugin.analysis.evidence import Evidence
from ddp_buckets_plugin.analysis.planning.measuring import Doubt, measure_hardware, measure_passes
from ddp_buckets_plugin.analysis.planning.passes import steady_passes
from ddp_buckets_plugin.analysis.planning.replay import (
    BucketSizes,
    Conditions,
    MeasuredPasses,
    Replay,
    replay,
    without_contention,
)
from ddp_buckets_plugin.analysis.statistics import median_of, step_noise_us
from ddp_buckets_plugin.analysis.strategies.ddp.prediction import PlannedBucket, can_predict, rebucket
from ddp_buckets_plugin.analysis.strategies.ddp.rule import (
    DEFAULT_CAP_BYTES,
    FIRST_LIMIT_BYTES,
    always_limits_first_bucket,
    limits_for,
)
from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.model.columns import Times
from ddp_buckets_plugin.model.reduction import Reduction
from ddp_buckets_plugin.model.run import LARGEST_SETTING
from ddp_buckets_plugin.model.trace import Trace
from ddp_buckets_plugin.model.units import MIB, format_time
from ddp_buckets_plugin.schema.buckets import Bucket, Cap
from ddp_buckets_plugin.schema.plan import WhatIf
from ddp_buckets_plugin.schema.report import RunReport

#: The share of any change that is put down to what the replay leaves out.
_UNMODELLED_SHARE = 0.2
_NO_PASSES = "The window has no steady backward pass with ready times. Profile a few steps after the third."
_NO_LINK = "The run has no timed transfer to learn the link's speed from. Give that speed (`--link-gbit`)."
_LAST_WITH_FIRST_LIMIT = "2.3"
#: Undoes the rounding of a cap such as 0.1 MiB to whole bytes.
_CAP_DECIMALS = 5
_SLOWEST_LINK_GBIT = 1e-6
#: The share of the step by which the replay of the run's own settings may miss what happened.
_LARGEST_MISS = 0.25


class Estimate(Struct, frozen=True):
    change_us: float
    uncertainty_us: float


class Planner:
    """Measures a run once and remembers layouts, so that each further question is quick."""

    def __init__(self, evidence: Evidence, report: RunReport) -> None:
        self.trace, self.reduction, self.report = evidence.reference.trace, evidence.reference.reduction, report
        self.replayable = evidence.strategy is not None and evidence.strategy.replayable
        #: False for one process, whose step holds no transfers yet.
        self.has_other_ranks = self.reduction.has_reducer and report.world_size != 1
        #: Without them there is no layout to ask about.
        self.knows_parameters = can_predict(self.reduction.wrappers) and self.reduction.omissions is None
        self.hardware = measure_hardware(evidence, self.has_other_ranks)
        self.current = replace(_current_settings(self.trace, self.reduction, report), link_gbit=self.hardware.link_gbit)
        self.passes = measure_passes(evidence)
        steps_us = [step.duration_us for step in report.steps if step.steady and step.duration_us]
        self.step_us = median_of(steps_us)
        #: The least change worth acting on.
        self.noise_us = step_noise_us(steps_us)
        self._own_layout = BucketSizes.of(self.reduction.buckets)
        self._layouts: dict[tuple[int, ...], BucketSizes] = {}
        self._refusal = _why_not_replayable(evidence, report) or (None if self.passes and self.step_us else _NO_PASSES)
        if self.knows_parameters and self.hardware.link and self.step_us and not self._refusal:
            conditions = self.hardware.conditions(self.current)
            self.passes = [without_contention(each, self._own_layout, conditions) for each in self.passes]
            self._refusal = _why_unfaithful(self.passes, self._own_layout, conditions, self.step_us)

    def keeps_layout(self, settings: WhatIf) -> bool:
        """Whether these are the run's own limits, which need not be known for that."""
        if not self.reduction.buckets:
            return False
        if self.current.bucket_cap_mb is None:
            return settings.bucket_cap_mb is None
        return _limits_of(settings) == _limits_of(self.current)

    def buckets(self, settings: WhatIf) -> tuple[Bucket, ...]:
        if self.keeps_layout(settings):
            return self.report.buckets.observed
        return tuple(each.bucket for each in self._rebucket(_limits_of(settings)))

    def layout(self, settings: WhatIf) -> BucketSizes:
        if self.keeps_layout(settings):
            return self._own_layout
        limits = _limits_of(settings)
        if limits not in self._layouts:
            self._rebucket(limits)
        return self._layouts[limits]

    def why_no_time(self, settings: WhatIf) -> str | None:
        return self._refusal or (None if settings.link_gbit else _NO_LINK)

    def replay(self, passes: MeasuredPasses, settings: WhatIf, doubt: Doubt | None = None) -> Replay:
        return replay(passes, self.layout(settings), self.hardware.conditions(settings, doubt))

    def estimate(self, settings: WhatIf, against: WhatIf | None = None) -> Estimate | None:
        """Return the change in step time from the measured step, or from the step under ``against``."""
        if self.why_no_time(settings):
            return None
        baseline = against or (self.current if self.has_other_ranks else None)
        likely_us = self._changes_us(settings, baseline, None)
        change_us = _typical_us(likely_us)
        doubts_us = (
            *(_typical_us(self._changes_us(settings, baseline, doubt)) - change_us for doubt in get_args(Doubt)),
            *(float(each.std()) / math.sqrt(len(each)) for each in likely_us),
            change_us * _UNMODELLED_SHARE,
        )
        return Estimate(change_us, math.hypot(*doubts_us))

    def _changes_us(self, settings: WhatIf, baseline: WhatIf | None, doubt: Doubt | None) -> list[Times]:
        """Both sides are replayed, so that what the model gets wrong about both cancels out."""
        changes_us = []
        for passes in self.passes:
            before_us = passes.end_us if baseline is None else self.replay(passes, baseline, doubt).finish_us
            changes_us.append(passes.per_step * (self.replay(passes, settings, doubt).finish_us - before_us))
        return changes_us

    def _rebucket(self, limits: tuple[int, ...]) -> list[PlannedBucket]:
        planned = rebucket(self.trace, self.reduction, limits) or []
        self._layouts[limits] = BucketSizes.of([each.contents for each in planned])
        return planned


def _typical_us(changes_us: list[Times]) -> float:
    return sum(float(np.median(each)) for each in changes_us)


def check_what_if(what_if: WhatIf) -> None:
    cap, link_gbit = what_if.bucket_cap_mb, what_if.link_gbit
    if cap is not None and cap != "default" and not 0 <= cap <= LARGEST_SETTING:
        raise UsageError(f"the cap must be `default` or from 0 to {LARGEST_SETTING:,.0f} MiB, not {cap:g}")
    if link_gbit is not None and not _SLOWEST_LINK_GBIT <= link_gbit <= LARGEST_SETTING:
        raise UsageError(f"the link's speed must be from 1 kbit/s to {LARGEST_SETTING:,.0f} Gbit/s, not {link_gbit:g}")
    if what_if.torch_version is not None:
        always_limits_first_bucket(what_if.torch_version)


def _current_settings(trace: Trace, reduction: Reduction, report: RunReport) -> WhatIf:
    """Return the run's settings, apart from the link's speed."""
    own = WhatIf(torch_version=trace.record.torch_version if trace.record else None)
    if not reduction.has_reducer:
        return own
    own = replace(own, bucket_views=reduction.bucket_views, compress=_compresses(reduction))
    with_cap = _with_cap(own, report.buckets.cap)
    # No single cap stands for a list of caps, for wrappers that differ, or for a layout that the rule does not explain.
    planned = rebucket(trace, reduction, _limits_of(with_cap)) or []
    explained = Counter(each.bucket.bytes for each in planned) == Counter(each.size_bytes for each in reduction.buckets)
    return with_cap if explained or (planned and not reduction.buckets) else own


def _compresses(reduction: Reduction) -> bool | None:
    """Whether the buckets are sent in 16 bits. None if they are sent neither so nor as they are."""
    sent = [bucket for bucket in reduction.buckets if bucket.wire_bytes and bucket.size_bytes]
    layout, wire_bytes = BucketSizes.of(sent), [bucket.wire_bytes for bucket in sent]
    if wire_bytes == layout.size_bytes.tolist():
        return False
    return True if wire_bytes == layout.compressed_bytes.tolist() else None


def _with_cap(own: WhatIf, cap: Cap) -> WhatIf:
    if cap.assumed_mb is None:
        return own
    small_first = cap.first_limit_bytes == FIRST_LIMIT_BYTES
    if small_first and cap.assumed_mb * MIB == DEFAULT_CAP_BYTES:
        return replace(own, bucket_cap_mb="default")
    # Only torch up to 2.3 closes the first bucket at 1 MiB under a cap of the user's.
    version = own.torch_version or (_LAST_WITH_FIRST_LIMIT if small_first else None)
    return replace(own, bucket_cap_mb=round(cap.assumed_mb, _CAP_DECIMALS), torch_version=version)


def with_changes(current: WhatIf, what_if: WhatIf) -> WhatIf:
    asked = {name: getattr(what_if, name) for name in what_if.__struct_fields__}
    return replace(current, **{name: value for name, value in asked.items() if value is not None})


def _limits_of(settings: WhatIf) -> tuple[int, ...]:
    cap = settings.bucket_cap_mb
    return limits_for(None if cap == "default" else cap, settings.torch_version)


def _why_not_replayable(evidence: Evidence, report: RunReport) -> str | None:
    trace, reduction = evidence.reference.trace, evidence.reference.reduction
    passes = steady_passes(trace, reduction).values()
    carriers = [len(positions) for backward in passes for positions in backward.sent_by]
    hook = " ".join(wrapper.comm_hook or "" for wrapper in trace.record.wrappers) if trace.record else ""
    faults = (
        (not trace.complete, "The trace was cut short, so its times are incomplete. Profile the job again."),
        (
            any(each.compiled for each in evidence.run.ranks.values()),
            "Under `torch.compile` the cap also decides where the graph is split, which moves the gradients' ready "
            "times. Time each cap and use `ddp-buckets compare`.",
        ),
        (
            not (evidence.strategy and evidence.strategy.replayable),
            "The job shares its work between devices without DDP, so its gradients are not ready when they would be "
            "under DDP. Plan from a trace of one GPU.",
        ),
        (
            max(carriers, default=1) > 1 or _compresses(reduction) is None or "powersgd" in hook.lower(),
            "A comm hook such as PowerSGD transforms the buckets before it sends them, which the replay does not "
            "model. Time each setting and use `ddp-buckets compare`.",
        ),
        (
            min(carriers, default=1) == 0,
            "Some buckets were not sent, and with another cap others would be skipped. Time each cap and use "
            "`ddp-buckets compare`.",
        ),
        (
            any(slot.sparse for bucket in reduction.buckets for slot in bucket.slots),
            "The trace does not say how many bytes a sparse gradient sends, and its transfer holds up the others.",
        ),
        (
            report.buckets.rebuilds.repeated,
            "The buckets are rebuilt again and again, so there is no steady step to replay. Wrap the model once.",
        ),
        (
            trace.header.backend == "nccl" and not trace.has_kernels,
            "The trace has no GPU kernels, and the host's times only show when work was queued. Add "
            "`ProfilerActivity.CUDA` to the profiler's activities.",
        ),
    )
    return next((reason for applies, reason in faults if applies), None)


def _why_unfaithful(
    groups: Sequence[MeasuredPasses], layout: BucketSizes, conditions: Conditions, step_us: float
) -> str | None:
    """Replay the run's own settings: what cannot reproduce the run cannot predict a change to it."""
    for passes in groups:
        misses_us = replay(passes, layout, conditions).end_us[:, -1] - passes.arrived_us
        misses_us = misses_us[~np.isnan(misses_us)]
        if len(misses_us) and (miss_us := abs(float(np.median(misses_us)))) > _LARGEST_MISS * step_us:
            return (
                f"A replay of the run's own settings misses the last bucket's arrival by {format_time(miss_us)} of a "
                f"{format_time(step_us)} step. Something besides size and ready time decides when buckets arrive, "
                "such as other traffic, a busy host or a rank whose trace is missing."
            )
    return None
