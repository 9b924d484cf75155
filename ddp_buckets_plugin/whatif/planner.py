"""What a run says about the layout and the step time under other settings, and when it cannot say."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import get_args

import numpy as np
from msgspec.structs import replace

from ddp_buckets_plugin.errors import UsageError
from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.model.limits import NOTABLE_SHARE
from ddp_buckets_plugin.model.numbers import LARGEST_SETTING
from ddp_buckets_plugin.model.reasons import Reason
from ddp_buckets_plugin.model.reduction import BackwardPass, Reduction
from ddp_buckets_plugin.model.run import SLOWEST_LINK_GBIT
from ddp_buckets_plugin.model.statistics import Estimate
from ddp_buckets_plugin.model.trace import Times, Trace
from ddp_buckets_plugin.model.units import MIB
from ddp_buckets_plugin.questions.facts import Facts
from ddp_buckets_plugin.rank.passes import PassTimes, pass_times, steady_passes
from ddp_buckets_plugin.schema.buckets import Bucket, Cap
from ddp_buckets_plugin.schema.plan import PlannedStrategy, WhatIf
from ddp_buckets_plugin.strategies.ddp.prediction import PlannedBucket, can_predict, rebucket
from ddp_buckets_plugin.strategies.ddp.rule import (
    DEFAULT_CAP_BYTES,
    FIRST_LIMIT_BYTES,
    always_limits_first_bucket,
    limits_for,
    names_release,
)
from ddp_buckets_plugin.strategies.strategy import why_no_sizes
from ddp_buckets_plugin.whatif.hardware import WorstCase, measure_hardware
from ddp_buckets_plugin.whatif.replay import (
    BucketSizes,
    Conditions,
    MeasuredPasses,
    Replay,
    replay,
    without_contention,
)
from ddp_buckets_plugin.whatif.traffic import Traffic

#: The share of any change that is put down to what the replay leaves out.
_UNMODELLED_SHARE = 0.2
BUCKET_SETTINGS = ("bucket_cap_mb", "torch_version", "bucket_views", "compress")
MOST_RANKS = 1 << 20
_LAST_WITH_FIRST_LIMIT = "2.3"
#: Undoes the rounding of a cap such as 0.1 MiB to whole bytes.
_CAP_DECIMALS = 5
#: The share of the step by which the replay of the run's own settings may miss what happened.
_LARGEST_MISS = 0.25


class Planner:
    """Measures a run once and remembers layouts, so that each further question is quick."""

    def __init__(self, facts: Facts) -> None:
        evidence, table = facts.evidence, facts.table
        self.trace, self.reduction, self.facts = evidence.reference.trace, evidence.reference.reduction, facts
        self.replayable = evidence.strategy is not None and evidence.strategy.replayable
        #: False for one process, whose step holds no transfers yet.
        sends = self.reduction.has_reducer or self.reduction.buckets or (self.trace.collectives and not self.replayable)
        self.has_other_ranks = bool(sends) and facts.world_size != 1
        #: Without them there is no layout to ask about.
        self.knows_parameters = can_predict(self.reduction.wrappers) and self.reduction.omissions is None
        self.hardware = measure_hardware(evidence, self.has_other_ranks)
        self.current = replace(
            _current_settings(self.trace, self.reduction, facts.buckets.cap),
            link_gbit=self.hardware.link_gbit,
            ranks=facts.world_size if self.has_other_ranks else None,
            strategy=next((name for name in get_args(PlannedStrategy) if name == facts.strategy), None),
        )
        self.passes = measure_passes(evidence)
        self.step_us = table.mean_step_us if table else None
        #: The least change worth acting on.
        self.noise_us = facts.delays.step_noise_us() if facts.delays else 0.0
        self._own_layout = BucketSizes.of(self.reduction.buckets)
        self._layouts: dict[tuple[int, ...], BucketSizes] = {}
        #: Why the buckets cannot be replayed.
        self.refusal = _why_not_replayable(facts) or (None if self.passes and self.step_us else Reason.NO_STEADY_PASS)
        self.refusal = self.refusal or (None if self.knows_parameters else why_no_sizes(self.trace))
        if self.reduction.has_reducer and self.hardware.link and self.step_us and not self.refusal:
            conditions = self.hardware.conditions(self.current)
            self.passes = [without_contention(each, self._own_layout, conditions) for each in self.passes]
            self.refusal = _why_unfaithful(self.passes, self._own_layout, conditions, self.step_us)
        compiled = any(each.compiled for each in evidence.run.ranks.values())
        self._splits_graph = compiled and not _is_one_graph(self.trace, self.reduction)
        self._traffic = self._ddp_traffic = None
        if self.hardware.link and table:
            own = self.hardware.fabric(self.current)
            roles = {role for role in self.reduction.roles if self.refusal or role != "bucket"}
            self._traffic = Traffic(evidence, table.steps, own, roles)
            self._ddp_traffic = Traffic(evidence, table.steps, own, roles & {"bucket", "buffers", "used_parameter_map"})

    def keeps_layout(self, settings: WhatIf) -> bool:
        """Whether these are the run's own limits, which need not be known for that."""
        if not (self.reduction.has_reducer and self.reduction.buckets):
            return False
        if self.current.bucket_cap_mb is None:
            return settings.bucket_cap_mb is None
        return _limits_of(settings) == _limits_of(self.current)

    def buckets(self, settings: WhatIf) -> tuple[Bucket, ...]:
        if self.keeps_layout(settings):
            return self.facts.buckets.observed
        return tuple(each.bucket for each in self._rebucket(_limits_of(settings)))

    def layout(self, settings: WhatIf) -> BucketSizes:
        if self.keeps_layout(settings):
            return self._own_layout
        limits = _limits_of(settings)
        if limits not in self._layouts:
            self._rebucket(limits)
        return self._layouts[limits]

    def why_no_time(self, settings: WhatIf) -> str | None:
        if settings.ranks != self.current.ranks and self._traffic and self._traffic.uses_subgroups:
            return Reason.SUBGROUPS
        if self.refusal:
            is_own = all(getattr(settings, name) == getattr(self.current, name) for name in BUCKET_SETTINGS)
            return None if self._traffic and is_own and self._changes_traffic(settings) else self.refusal
        if self._splits_graph and not np.array_equal(self.layout(settings).size_bytes, self._own_layout.size_bytes):
            return Reason.CAP_SPLITS_GRAPH
        return None if self.hardware.gbit(settings) or settings.ranks == 1 else Reason.NO_LINK

    def why_no_advice(self, settings: WhatIf) -> str | None:
        """Advice weighs all caps, so it needs a time for each."""
        return self.refusal or (Reason.CAP_SPLITS_GRAPH if self._splits_graph else self.why_no_time(settings))

    def _changes_traffic(self, settings: WhatIf) -> bool:
        moves = settings.strategy != self.current.strategy and self.current.compress is not None and bool(self.passes)
        return (
            moves
            or settings.host_link_gbit is not None
            or self.hardware.fabric(settings) != self.hardware.fabric(self.current)
        )

    def replay(self, passes: MeasuredPasses, settings: WhatIf, worst: WorstCase | None = None) -> Replay:
        return replay(passes, self.layout(settings), self.hardware.conditions(settings, worst))

    def estimate(
        self,
        settings: WhatIf,
        against: WhatIf | None = None,
        added_us: Callable[[WorstCase | None], float] | None = None,
    ) -> Estimate | None:
        """Return the change in step time from the measured step, or from the step under ``against``.

        ``added_us`` gives any further change, so that its error is counted with the rest.
        """
        if self.why_no_time(settings):
            return None
        baseline = against or (self.current if self.has_other_ranks and self.reduction.has_reducer else None)

        def total_us(changes_us: list[Times], worst: WorstCase | None) -> float:
            traffic_us = self.traffic_us(settings, worst) - self.traffic_us(against or self.current, worst)
            return _typical_us(changes_us) + traffic_us + (added_us(worst) if added_us else 0.0)

        likely_us = self._changes_us(settings, baseline, None)
        change_us = total_us(likely_us, None)
        errors_us = (
            *(
                total_us(self._changes_us(settings, baseline, worst), worst) - change_us
                for worst in get_args(WorstCase)
            ),
            *(float(each.std()) / math.sqrt(len(each)) for each in likely_us),
            change_us * _UNMODELLED_SHARE,
        )
        return Estimate(change_us, math.hypot(*errors_us))

    def traffic_us(self, settings: WhatIf, worst: WorstCase | None = None, of_ddp: bool = False) -> float:
        """Return the exposed time of the calls outside the replay, or only of those that DDP itself makes."""
        traffic = self._ddp_traffic if of_ddp else self._traffic
        # A hidden call can grow behind none of the free compute or behind all of it, and a trace does not tell which.
        # The estimate is the midpoint, and its error reaches to the worse end.
        hiding = 0.0 if worst == "contention" else 0.5
        if not traffic:
            return 0.0
        fabric, inner = map(self.hardware.fabric, (settings, replace(settings, ranks=self.current.ranks)))
        return traffic.exposed_us(fabric, inner, settings.host_link_gbit, hiding)

    def _changes_us(self, settings: WhatIf, baseline: WhatIf | None, worst: WorstCase | None) -> list[Times]:
        """Both sides are replayed, so that what the model gets wrong about both cancels out."""
        changes_us = []
        for passes in () if self.refusal else self.passes:
            # Without DDP the pass is over when it ends, or when the last call of a hand-written loop does.
            before_us = (
                np.fmax(passes.end_us, passes.arrived_us)
                if baseline is None
                else self.replay(passes, baseline, worst).finish_us
            )
            changes_us.append(passes.per_step * (self.replay(passes, settings, worst).finish_us - before_us))
        return changes_us

    def _rebucket(self, limits: tuple[int, ...]) -> list[PlannedBucket]:
        planned = rebucket(self.trace, self.reduction, limits) or []
        self._layouts[limits] = BucketSizes.of([each.contents for each in planned])
        return planned


def _typical_us(changes_us: list[Times]) -> float:
    return sum(float(np.median(each)) for each in changes_us)


def check_what_if(what_if: WhatIf) -> None:
    cap = what_if.bucket_cap_mb
    if cap is not None and cap != "default" and not 0 <= cap <= LARGEST_SETTING:
        raise UsageError(f"the cap must be `default` or from 0 to {LARGEST_SETTING:,.0f} MiB, not {cap:g}")
    for gbit in (what_if.link_gbit, what_if.host_link_gbit, what_if.network_gbit):
        if gbit is not None and not SLOWEST_LINK_GBIT <= gbit <= LARGEST_SETTING:
            raise UsageError(f"the link's speed must be from 1 kbit/s to {LARGEST_SETTING:,.0f} Gbit/s, not {gbit:g}")
    for ranks in (what_if.ranks, what_if.ranks_per_host):
        if ranks is not None and not 1 <= ranks <= MOST_RANKS:
            raise UsageError(f"the number of ranks must be from 1 to {MOST_RANKS:,}, not {ranks}")
    if what_if.memory_gib is not None and not 0 < what_if.memory_gib <= LARGEST_SETTING:
        raise UsageError(f"the memory must be above 0 and up to {LARGEST_SETTING:,.0f} GiB, not {what_if.memory_gib:g}")
    if what_if.strategy not in (None, *get_args(PlannedStrategy)):
        raise UsageError(f"the strategy must be one of {', '.join(get_args(PlannedStrategy))}, not {what_if.strategy}")
    if what_if.batch_size is not None and not 1 <= what_if.batch_size <= LARGEST_SETTING:
        raise UsageError(f"the batch size must be from 1 to {LARGEST_SETTING:,.0f}, not {what_if.batch_size}")
    if what_if.torch_version is not None:
        always_limits_first_bucket(what_if.torch_version)


def _current_settings(trace: Trace, reduction: Reduction, cap: Cap) -> WhatIf:
    """Return the run's settings, apart from the link's speed."""
    recorded = trace.record.torch_version if trace.record else ""
    own = WhatIf(torch_version=recorded if names_release(recorded) else None)
    if not reduction.has_reducer:
        return own
    own = replace(own, bucket_views=reduction.bucket_views, compress=_compresses(reduction))
    with_cap = _with_cap(own, cap)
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


def _why_not_replayable(facts: Facts) -> str | None:
    evidence = facts.evidence
    trace, reduction = evidence.reference.trace, evidence.reference.reduction
    passes = steady_passes(trace, reduction).values()
    carriers = [len(positions) for backward in passes for positions in backward.sent_by]
    hook = " ".join(wrapper.comm_hook or "" for wrapper in trace.record.wrappers) if trace.record else ""
    faults = (
        (not trace.complete, Reason.TIMES_INCOMPLETE),
        (
            evidence.split.has_model_axis and (evidence.split.data == 1 or not reduction.has_reducer),
            Reason.SPLIT_KEEPS_STRATEGY,
        ),
        (
            not (evidence.strategy and evidence.strategy.replayable)
            or (not reduction.has_reducer and any(call.operation == "reduce_scatter" for call in trace.collectives)),
            Reason.NOT_READY_AS_UNDER_DDP,
        ),
        (
            max(carriers, default=1) > 1 or _compresses(reduction) is None or "powersgd" in hook.lower(),
            Reason.HOOK_NOT_MODELLED,
        ),
        (
            min(carriers, default=1) == 0,
            Reason.SKIPPING_NOT_MODELLED,
        ),
        (
            any(slot.sparse for bucket in reduction.buckets for slot in bucket.slots),
            Reason.SPARSE_NOT_MODELLED,
        ),
        (
            facts.buckets.rebuilds.repeated,
            Reason.REBUILT_AGAIN,
        ),
        (
            trace.header.backend == "nccl" and not trace.has_kernels,
            Reason.HOST_TIMES_ONLY,
        ),
    )
    return next((reason for applies, reason in faults if applies), None)


def _is_one_graph(trace: Trace, reduction: Reduction) -> bool:
    """Whether several buckets get all their gradients at once, which shows that the compiler ignores the cap."""
    backward = next(reversed(steady_passes(trace, reduction).values()), None)
    # The compiler may count two buckets as one, since it never cuts a layer in two.
    if backward is None or len(backward.buckets) < 3:
        return False
    rows = slice(backward.first_gradient, backward.end_gradient)
    starts_us, ends_us = trace.gradients.start_us[rows], trace.gradients.end_us[rows]
    begun = [phase.start_us for phase in trace.phases if phase.kind == "backward" and phase.start_us <= starts_us[0]]
    return bool(begun and (starts_us[1:] - ends_us[:-1]).sum() < NOTABLE_SHARE * (starts_us[0] - begun[-1]))


def _why_unfaithful(
    groups: Sequence[MeasuredPasses], layout: BucketSizes, conditions: Conditions, step_us: float
) -> str | None:
    """Replay the run's own settings: what cannot reproduce the run cannot predict a change to it."""
    for passes in groups:
        misses_us = replay(passes, layout, conditions).end_us[:, -1] - passes.arrived_us
        misses_us = misses_us[~np.isnan(misses_us)]
        if len(misses_us) and abs(float(np.median(misses_us))) > _LARGEST_MISS * step_us:
            return Reason.REPLAY_MISSES
    return None


def measure_passes(evidence: Evidence) -> list[MeasuredPasses]:
    """Return the passes that can be replayed, grouped by the wrappers that they reduce."""
    trace, reduction = evidence.reference.trace, evidence.reference.reduction
    passes = steady_passes(trace, reduction)
    layout = BucketSizes.of(reduction.buckets)
    others = [
        other.steady_passes
        for rank, other in evidence.run.ranks.items()
        if (reduction.has_reducer or reduction.buckets)
        and rank != evidence.reference_rank
        and evidence.split.stages.get(rank) == evidence.split.stages.get(evidence.reference_rank)
        and other.complete
        and other.has_kernels == trace.has_kernels
    ]
    groups = defaultdict(list)
    for key, backward in passes.items():
        own = pass_times(trace, backward)
        if own is not None and _has_steady_order(backward, reduction, layout):
            groups[_wrappers(backward)].append(_latest(own, [found[key] for found in others if key in found]))
    counts = Counter(_wrappers(backward) for backward in passes.values())
    step_count = len({step for step, _ in passes})
    return [_stacked(wrappers, counts[wrappers] / step_count, rows) for wrappers, rows in groups.items()]


def _wrappers(backward: BackwardPass) -> tuple[int, ...]:
    return tuple(sorted({bucket.wrapper for bucket in backward.buckets})) or (0,)


def _has_steady_order(backward: BackwardPass, reduction: Reduction, layout: BucketSizes) -> bool:
    """A layout names gradients by their place in the ready order, which a dynamic graph changes from pass to pass."""
    if not reduction.has_reducer:
        places = [slot.ready for slot in reduction.parameters if slot.ready is not None]
        return backward.end_gradient - backward.first_gradient == max(places, default=-1) + 1
    expected = layout.last_gradient[layout.positions_of(_wrappers(backward))]
    return bool(len(expected)) and np.array_equal(BucketSizes.of(backward.buckets).last_gradient, expected)


def _latest(own: PassTimes, others: Sequence[PassTimes]) -> PassTimes:
    """Ranks leave an all-reduce together, so the last bucket's arrival puts them on one clock."""
    ready_us, end_us = own.ready_us, own.end_us
    for other in others:
        shift_us = own.arrived_us - other.arrived_us
        if len(other.ready_us) == len(ready_us) and not np.isnan(shift_us):
            ready_us, end_us = np.maximum(ready_us, other.ready_us + shift_us), max(end_us, other.end_us + shift_us)
    return PassTimes(ready_us, own.forward_start_us, own.start_us, end_us, own.arrived_us)


def _stacked(wrappers: tuple[int, ...], per_step: float, rows: Sequence[PassTimes]) -> MeasuredPasses:
    origin_us = np.array([row.forward_start_us for row in rows])
    gradient_count = min(len(row.ready_us) for row in rows)
    return MeasuredPasses(
        wrappers=wrappers,
        per_step=per_step,
        ready_us=np.array([row.ready_us[:gradient_count] for row in rows]) - origin_us[:, None],
        start_us=np.array([row.start_us for row in rows]) - origin_us,
        end_us=np.array([row.end_us for row in rows]) - origin_us,
        arrived_us=np.array([row.arrived_us for row in rows]) - origin_us,
    )
