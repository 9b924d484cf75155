"""The fullest rank's memory through a step, as it would be under another strategy or on other ranks."""

import numpy as np

from ddp_buckets_plugin.job.evidence import Evidence
from ddp_buckets_plugin.model.reduction import BackwardPass
from ddp_buckets_plugin.model.trace import NO_INDEX, Amounts, Numbers, Trace
from ddp_buckets_plugin.rank.memory.blocks import Blocks, Category, allocator_blocks
from ddp_buckets_plugin.rank.memory.categories import inside, phase_spans, updating
from ddp_buckets_plugin.rank.memory.peak import MemoryTimeline, Moment, local_maxima, rival_events
from ddp_buckets_plugin.rank.memory.usage import allocator_device
from ddp_buckets_plugin.schema.memory import PeakPhase
from ddp_buckets_plugin.whatif.shards import Owner, Units


class Footprint:
    """Its arrays have an entry for each event that could be a peak."""

    def __init__(self, evidence: Evidence, rank: int, units: Units) -> None:
        detail, usage = evidence.run.detail(rank), evidence.run.ranks[rank].usage
        trace, passes = detail.trace, detail.reduction.passes
        blocks = allocator_blocks(trace, allocator_device(trace))
        assert blocks, "The rank has a peak, so it has blocks."
        self._timeline = timeline = MemoryTimeline(blocks, trace, detail.reduction, usage.tensors, usage.on_gpu)
        self._trace, self._units, self._phases = trace, units, dict[int, PeakPhase]()
        self._on_gpu, self._on_gloo = usage.on_gpu, trace.header.backend == "gloo" or not usage.on_gpu
        hooks = np.maximum(blocks.event_at(trace.gradients.end_us) - 1, 0)
        self._events = events = _telling_events(timeline, trace, hooks)
        levels, time_us = timeline.levels(events).astype(np.float64), blocks.time_us[events]
        self._total, self._growing = timeline.total_bytes[events].astype(np.float64), timeline.growing_bytes()[events]
        self._parameters, self._optimizer = levels[Category.PARAMETERS], levels[Category.OPTIMIZER]
        self._gradients, self._buckets = levels[Category.GRADIENTS], levels[Category.BUCKETS]
        self._in_update = inside(updating(trace, phase_spans(trace, "backward")), time_us)
        made_there = (timeline.blocks.category == Category.TEMPORARIES) & (blocks.born != NO_INDEX)
        made_there &= inside(phase_spans(trace, "optimizer"), blocks.time_us[blocks.born])
        self._scratch = timeline.blocks.alive_bytes(made_there)[events].astype(np.float64)
        at_most = timeline.blocks.alive_at(int(events[self._scratch.argmax()]))
        #: Whether the optimizer takes all parameters at once, as with `foreach`, rather than one after another.
        self._all_at_once = (made_there & at_most).sum() >= len(detail.reduction.parameters)
        self._trained_bytes = units.total_bytes
        #: The unit whose backward pass is running; ``NO_INDEX`` before the first, and their number after the last.
        self._unit = np.full(len(events), NO_INDEX)
        self._in_backward, self._ends_unit = np.zeros((2, len(events)), np.bool_)
        #: The gradients that FSDP would hold whole, and the share of the others that it would hold a shard of.
        self._whole = np.zeros(len(events))
        self._reduced = np.asarray(self._in_update | (2 * self._gradients > self._trained_bytes), np.float64)
        for backward in passes:
            self._follow(backward, blocks, hooks[backward.first_gradient : backward.end_gradient])

    def _follow(self, backward: BackwardPass, blocks: Blocks, hooks: Numbers) -> None:
        trace, units, rows = self._trace, self._units, slice(backward.first_gradient, backward.end_gradient)
        spans = phase_spans(trace, "backward")
        begun_us = spans.start_us[max(spans.start_us.searchsorted(trace.gradients.end_us[rows][0], "right") - 1, 0)]
        first, end = self._events.searchsorted([blocks.event_at(begun_us), hooks[-1] + 1])
        if first >= end:
            return
        own, events = slice(first, end), self._events[first:end]
        sizes = np.array([*(tensor.size_bytes or 0 for tensor in trace.tensors), 0])[trace.gradients.tensor[rows]]
        ready_bytes, count = np.append(0, np.cumsum(sizes)), hooks.searchsorted(events, "right")
        # What the trace holds beyond the gradients that it keeps is on its way to a hook.
        level = self._gradients[own] - self._gradients[max(first - 1, 0)]
        coming = np.maximum(level - ready_bytes[count] * (2 * level[-1] > ready_bytes[-1]), 0)
        edges = np.minimum(np.append(units.first[:1], units.end), len(hooks))
        edge_events = np.append(-1, hooks)[edges]
        unit = edge_events.searchsorted(events) - 1
        done_bytes = np.append(ready_bytes[edges] - ready_bytes[edges[:1]], 0)[unit]
        self._unit[own], self._in_backward[own], self._ends_unit[own] = unit, True, np.isin(events, edge_events[1:])
        self._whole[own] = ready_bytes[count] - done_bytes + coming
        is_added = trace.gradients.added[rows].any()
        self._reduced[own] = 1.0 if is_added else done_bytes / max(self._trained_bytes, 1)
        if is_added:
            self._reduced[:first] = 1.0

    def replicated(
        self, added_bytes: int, with_views: bool, state_bytes: float | None, owner: Owner, own: Owner
    ) -> list[Moment]:
        """Under DDP, for a rank that does ``owner``'s part of the optimizer's work instead of ``own``'s."""
        total = self._total + added_bytes
        if state_bytes is not None:
            total = total + self._optimizer_change(state_bytes, owner, own)
        if with_views and (saved_bytes := self._timeline.saved_by_views()) is not None:
            total = total - saved_bytes[self._events]
        return self._moments(total)

    def _optimizer_change(self, state_bytes: float, owner: Owner, own: Owner) -> Amounts:
        scratch = owner.share / own.share if self._all_at_once else owner.largest_share / own.largest_share
        largest_bytes = float((self._units.rows * self._units.row_bytes).max())
        if owner.next_share is not None and not self._all_at_once and self._scratch.max() >= 2 * largest_bytes:
            # Adam's loop makes two temporaries for a parameter while it still holds one of the parameter before.
            scratch = (2 * owner.largest_share + owner.next_share) * largest_bytes / self._scratch.max()
        made = self._optimizer / max(self._optimizer.max(), 1)
        return np.asarray(made * state_bytes * owner.share - self._optimizer + self._scratch * (scratch - 1))

    def resharded(self, ratio: float, parameter_bytes: int, gradient_bytes: int) -> list[Moment]:
        """For a job that is sharded already, with its optimizer and these bytes at ``ratio`` times the size."""
        shards = parameter_bytes + self._optimizer + self._scratch + gradient_bytes * self._reduced
        return self._moments(self._total + shards * (ratio - 1))

    def sharded(self, ranks: int, state_bytes: float, own: Owner) -> list[Moment]:
        """Under FSDP2, by the order in which it makes and frees its buffers."""
        share, (sizes, root) = self._units.share(ranks), self._units.gathered_bytes(ranks)
        base = self._total - self._gradients - self._buckets - self._parameters * (1 - share)
        base += (
            self._optimizer_change(state_bytes, Owner(share, share), own) + self._reduced * self._trained_bytes * share
        )
        padded = np.concatenate(([0.0, 0.0], sizes, [0.0, 0.0, 0.0]))
        before, now, following, later = (padded[self._unit + 2 + offset] for offset in (-1, 0, 1, 2))
        following, later = following * (ranks > 1), later * (ranks > 1)
        # Gloo works on a copy of each message.
        copies = 1 + self._on_gloo
        # While a unit computes, the next is gathered and the input of the last reduce-scatter is kept.
        backward = root + self._whole + before + now + following
        # A unit that ends joins its gradients and reduces them. The next is unpacked, and a third is gathered.
        reducing = now / ranks + np.maximum.reduce([now, following, copies * later])
        # Only the GPU has a kernel that joins gradients without first making padded copies of them.
        uneven, uneven_root = self._units.uneven_bytes(1 if self._on_gpu else ranks)
        joining = now + np.append(uneven, 0.0)[self._unit]
        handing_over = root + self._whole + following + np.maximum(reducing, joining)
        backward = np.where(self._ends_unit, np.maximum(backward, handing_over), backward)
        # The root is reduced last, and the last unit of the forward pass keeps its message until the pass ends.
        is_last = self._in_backward & ~np.append(self._in_backward[1:], False)
        backward = np.where(is_last, np.maximum(backward, 2 * root + max(root / ranks, uneven_root) + now), backward)
        forward = np.where(self._in_update | (self._growing == 0), 0.0, root + padded[2])
        return self._moments(base + np.where(self._in_backward, backward, forward))

    def _moments(self, total: Amounts) -> list[Moment]:
        total_bytes = np.maximum(total.round().astype(np.int64), self._growing)
        chosen = rival_events(total_bytes, self._growing, np.arange(len(total)))
        for at in set(chosen) - self._phases.keys():
            self._phases[at] = self._timeline.phase_at(int(self._events[at]))
        return [
            Moment(int(total_bytes[at] - self._growing[at]), int(self._growing[at]), self._phases[at]) for at in chosen
        ]


def _telling_events(timeline: MemoryTimeline, trace: Trace, hooks: Numbers) -> Numbers:
    """The local_maxima and hooks of the peak's step, and of those of the last backward pass and the last update."""
    events, time_us = np.union1d(local_maxima(timeline.total_bytes), hooks), timeline.blocks.time_us
    starts_us = np.array([step.start_us for step in trace.steps])
    marks_us = [
        time_us[timeline.peak_event],
        *trace.gradients.end_us[-1:],
        *(one.start_us for one in trace.updates[-1:]),
    ]
    steps = starts_us.searchsorted(time_us[events], "right")
    return np.asarray(events[np.isin(steps, starts_us.searchsorted(marks_us, "right"))])
