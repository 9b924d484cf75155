"""What the host did when it was not feeding the device, and the operator, range or line in which it did so."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from ddp_buckets_plugin.model.causes import CAUSES, LONG_US, Cause, Place
from ddp_buckets_plugin.model.columns import among, sorted_by, take
from ddp_buckets_plugin.model.intervals import Intervals
from ddp_buckets_plugin.model.trace import NO_INDEX, Activity, Flags, Holdups, Phase, Times
from ddp_buckets_plugin.readers.traces.collector import Columns, Numbering
from ddp_buckets_plugin.readers.traces.host import HostEvents, Rows, Spans, joined
from ddp_buckets_plugin.readers.traces.vocabulary import NODE_PREFIX, EventKind, range_cause, runtime_cause

#: A call that returns sooner than this found nothing to wait for.
_BLOCKED_US = 50
_TRAINING = (EventKind.STEP, EventKind.DDP_FORWARD, EventKind.OPTIMIZER, EventKind.NODE, EventKind.NODE_BODY)
#: Labels and Python functions that do not say where the script is.
_PLUMBING = ("ProfilerStep#", "<", "torch/", "nn.Module: ", "contextlib.py")
_CHUNK_ROWS = 1 << 15
#: A cause, a place, and when.
_Found = tuple[Cause, Place, float, float]


def read_holdups(host: HostEvents, phases: Sequence[Phase], work: Sequence[Activity], has_kernels: bool) -> Holdups:
    """``work`` is all that the device did, communication included."""
    places = _Places(host)
    found = _with_epoch_starts(host, phases, places.named_ranges())
    found += _with_scaler(host, phases, _blocking_calls(host, places))
    found += places.name("host", *_quiet_stretches(host, work, found, has_kernels))
    if has_kernels:
        found = _with_sync_batch_norm(host, found)
    else:
        found += places.name("host", *_between_passes(host, phases))
    found.sort(key=lambda one: one[2:])
    numbers: Numbering[Place] = Numbering()
    return Holdups(
        start_us=np.array([one[2] for one in found], np.float64),
        end_us=np.array([one[3] for one in found], np.float64),
        cause=np.array([CAUSES.index(one[0]) for one in found], np.int32),
        where=np.array([numbers[one[1]] for one in found], np.int32),
        places=tuple(numbers),
    )


def _with_epoch_starts(host: HostEvents, phases: Sequence[Phase], found: list[_Found]) -> list[_Found]:
    """A DataLoader draws a seed, starts its workers, and then waits for their first batch."""
    if "aten::random_" not in host.collected.names:
        return found
    seeds, starts_us = host.named("aten::random_"), [phase.start_us for phase in phases]
    seeds = seeds.where(host.named("aten::randint", "aten::randint_like").around(seeds.thread, seeds.middle_us) < 0)
    seeded_us = {}
    for time_us in sorted(seeds.start_us.tolist(), reverse=True):
        at = bisect_left(starts_us, time_us)
        if at < len(phases) and phases[at].kind == "input":
            seeded_us[starts_us[at]] = time_us
    return [
        (cause, Place("epoch_start"), seeded_us[start_us], end_us)
        if start_us in seeded_us and "MultiProcessing" in place.name
        else (cause, place, start_us, end_us)
        for cause, place, start_us, end_us in found
    ]


def _with_scaler(host: HostEvents, phases: Sequence[Phase], found: list[_Found]) -> list[_Found]:
    """Unless the optimizer is fused, ``GradScaler`` reads whether the gradients are finite, last before the update."""
    if not host.has(EventKind.SCALER_UPDATE) or any(name.startswith("aten::_fused_") for name in host.names):
        return found
    reads = host.named("aten::item")
    reads_us = np.sort(reads.start_us)
    last = reads_us.searchsorted([phase.start_us for phase in phases if phase.kind == "optimizer"]) - 1
    checks = reads.where(among(reads.start_us, take(reads_us, last, np.nan)))
    return _placed_in(checks, Place("scaler"), found)


def _with_sync_batch_norm(host: HostEvents, found: list[_Found]) -> list[_Found]:
    """Each of its layers launches many small kernels, and waits for the GPU to learn which ranks had samples."""
    layers, place = host.named("SyncBatchNorm", "SyncBatchNormBackward"), Place("sync_batch_norm")
    if not len(layers):
        return found
    launches: list[_Found] = [("launch", place, *span) for span in zip(layers.start_us, layers.end_us, strict=True)]
    return _placed_in(layers, place, found) + launches


def _placed_in(spans: Spans, place: Place, found: list[_Found]) -> list[_Found]:
    middle_us = np.array([(one[2] + one[3]) / 2 for one in found])
    inside = np.sort(spans.start_us).searchsorted(middle_us) > np.sort(spans.end_us).searchsorted(middle_us)
    return [
        (one[0], place, *one[2:]) if within and one[0] in ("host_sync", "host") else one
        for one, within in zip(found, inside.tolist(), strict=True)
    ]


def _quiet_stretches(
    host: HostEvents, work: Sequence[Activity], explained: Sequence[_Found], has_kernels: bool
) -> tuple[Times, Times]:
    """On a GPU, the long times between launches. On the CPU, those in which nothing runs."""
    steps = host.spans(EventKind.STEP)
    spans = [(own.launch_us, own.launch_us) if has_kernels else (own.start_us, own.end_us) for own in work]
    edges_us = [*steps.start_us.tolist(), *steps.end_us.tolist()]
    few = np.array([*zip(edges_us, edges_us, strict=True), *(one[2:] for one in explained)]).reshape(-1, 2)
    spans = [(starts, ends) for starts, ends in spans if len(starts)] + [(few[:, 0], few[:, 1])]
    # Merging each kind of span apart first leaves few to sort together.
    known = ((starts, ends, ~np.isnan(starts)) for starts, ends in spans)
    busy = Intervals.joined(*(Intervals.union(starts[own], ends[own] + LONG_US) for starts, ends, own in known))
    return busy.end_us[:-1] - LONG_US, busy.start_us[1:]


def _between_passes(host: HostEvents, phases: Sequence[Phase]) -> tuple[Times, Times]:
    """On the CPU, operators between one step's update and the next forward pass are the script's own."""
    pairs = [
        (done.end_us, following.start_us)
        for done, following in pairwise(phases)
        if done.kind in ("optimizer", "zero_grad", "input") and following.kind in ("zero_grad", "input", "ddp_forward")
    ]
    start_us, end_us = np.array(pairs, np.float64).reshape(-1, 2).T
    # Another model may run there, such as a teacher.
    layers_us = np.sort(host.start_us[host.role == int(EventKind.LAYER)])
    kept = (end_us - start_us >= LONG_US) & (layers_us.searchsorted(start_us) == layers_us.searchsorted(end_us))
    return start_us[kept], end_us[kept]


def _blocking_calls(host: HostEvents, places: "_Places") -> list[_Found]:
    calls, copies, texts = host.collected.runtime_calls, host.collected.copies, list(host.collected.texts)
    if not calls.rows:
        return []
    rows = np.flatnonzero(places.trains(calls["thread"]) & (calls["duration"] >= 0) & ~np.isnan(calls["start"]))
    rows = rows[np.lexsort((calls["start"][rows], calls["thread"][rows]))]
    start_us, end_us = calls["start"][rows], calls["start"][rows] + calls["duration"][rows]
    copied = joined(copies["correlation"], copies["name"], calls["correlation"][rows])
    is_upload, is_download = (
        take(np.array([word in text for text in texts], bool), copied, False) for word in ("HtoD", "DtoH")
    )
    # A blocking copy is an upload and then a synchronisation, within one operator.
    copy = host.named("aten::copy_").around(calls["thread"][rows], (start_us + end_us) / 2)
    follows_upload = np.append(False, is_upload[:-1] & (copy[1:] == copy[:-1]) & (copy[1:] >= 0))
    chosen = np.flatnonzero(end_us - start_us >= _BLOCKED_US)
    found: list[_Found] = []
    for at, operator in zip(chosen.tolist(), places.callers(start_us[chosen], end_us[chosen]), strict=True):
        name = texts[calls["name"][rows[at]]]
        cause = runtime_cause(name)
        if cause == "copy" and not is_upload[at]:
            # On ROCm this call always waits, and names a read of one value a copy within the device.
            cause = "host_sync" if is_download[at] or name == "hipMemcpyWithStream" else None
        elif cause == "host_sync" and follows_upload[at]:
            cause = "copy"
        if cause:
            place = Place("inside", name if cause == "allocator" else operator or name)
            if operator == "DistributedDataParallel.forward" and name.endswith("EventSynchronize"):
                place = Place("ddp_timing")
            found.append((cause, place, start_us[at], end_us[at]))
    return found


class _Places:
    """Names stretches of time by the operators, labels and Python functions of the threads that train."""

    def __init__(self, host: HostEvents) -> None:
        self._host, self._texts = host, list(host.collected.texts)
        #: By thread. The last entry stands for events without one.
        self._trains = np.zeros(len(host.collected.threads) + 1, np.bool_)
        self._trains[host.thread[host.rows(*_TRAINING)]] = self._trains[host.collected.launches["thread"]] = True

    def trains(self, threads: Rows) -> Flags:
        return self._trains.take(threads)

    def named_ranges(self) -> list[_Found]:
        found: list[_Found] = []
        for table, texts in self._tables():
            if not any(causes := [range_cause(text) for text in texts]):
                continue
            rows = np.flatnonzero(np.array([cause is not None for cause in causes], bool)[table["name"]])
            for row in rows[self.trains(table["thread"][rows]) & (table["duration"][rows] > 0)].tolist():
                name, start_us = table["name"][row], table["start"][row]
                if (cause := causes[name]) and not np.isnan(start_us):
                    found.append((cause, Place("inside", texts[name]), start_us, start_us + table["duration"][row]))
        return found

    def name(self, cause: Cause, start_us: Times, end_us: Times) -> list[_Found]:
        """Take the innermost span that covers half of each stretch or, failing that, the operator that follows."""
        if not len(start_us):
            return []
        middle_us, best = (start_us + end_us) / 2, dict[int, tuple[float, str]]()
        stretches = list(zip(start_us.tolist(), end_us.tolist(), strict=True))
        for at, text, from_us, to_us in self._around(middle_us, LONG_US / 2):
            first_us, last_us = stretches[at]
            if 2 * (min(to_us, last_us) - max(from_us, first_us)) >= last_us - first_us:
                best[at] = min(best.get(at, (np.inf, "")), (to_us - from_us, text.removeprefix(NODE_PREFIX)))
        following = self._following(middle_us) if len(best) < len(middle_us) else []
        return [
            (cause, Place("inside", best[at][1]) if at in best else following[at], *stretch)
            for at, stretch in enumerate(stretches)
        ]

    def callers(self, start_us: Times, end_us: Times) -> list[str | None]:
        """Return the outermost of torch's operators around each call, or else the innermost range."""
        best: dict[int, tuple[bool, float, str]] = {}
        for at, text, from_us, to_us in self._around((start_us + end_us) / 2, _BLOCKED_US):
            is_operator = text.startswith("aten::")
            rank = (not is_operator, from_us - to_us if is_operator else to_us - from_us, text)
            best[at] = min(best.get(at, rank), rank)
        return [best[at][2].removeprefix(NODE_PREFIX) if at in best else None for at in range(len(start_us))]

    def _tables(self) -> list[tuple[Columns, list[str]]]:
        tables = (self._host.collected.operators, self._host.names), (self._host.collected.frames, self._texts)
        return [(table, texts) for table, texts in tables if table.rows]

    def _around(self, times_us: Times, least_us: float) -> list[tuple[int, str, float, float]]:
        """Return each telling span of some length that holds one of the times, with that time's position."""
        order = times_us.argsort(kind="stable")
        ordered_us, found = times_us[order], []
        for table, texts in self._tables() if len(times_us) else ():
            rows = np.flatnonzero(table["duration"] >= least_us)
            from_us, to_us = table["start"][rows], table["start"][rows] + table["duration"][rows]
            first, end = ordered_us.searchsorted(from_us), ordered_us.searchsorted(to_us)
            for own in np.flatnonzero((first < end) & self.trains(table["thread"][rows])).tolist():
                text, start_us, end_us = texts[table["name"][rows[own]]], from_us.item(own), to_us.item(own)
                # A frame that lasts for the whole window would be met at every time, and tells nothing.
                if not text.startswith(_PLUMBING) and end_us - start_us < self._longest_us:
                    found += [(at, text, start_us, end_us) for at in order[first[own] : end[own]].tolist()]
        return found

    @cached_property
    def _longest_us(self) -> float:
        steps = self._host.spans(EventKind.STEP)
        return float((steps.end_us - steps.start_us).max()) if len(steps) else np.inf

    def _following(self, times_us: Times) -> list[Place]:
        """Name each time by the next operator to start, the last of equals."""
        host, next_us, names = self._host, np.full(len(times_us), np.inf), np.full(len(times_us), NO_INDEX)
        for first in range(0, len(host.start_us), _CHUNK_ROWS):
            chunk = slice(first, first + _CHUNK_ROWS)
            usable = host.usable[chunk] & (host.role[chunk] != int(EventKind.STEP)) & self.trains(host.thread[chunk])
            rows = sorted_by(first + usable.nonzero()[0], host.start_us)
            start_us = host.start_us[rows]
            own_us = np.append(start_us, np.nan)[start_us.searchsorted(times_us, "right")]
            sooner = own_us <= next_us
            next_us[sooner] = own_us[sooner]
            names[sooner] = host.name[rows[start_us.searchsorted(own_us[sooner], "right") - 1]]
        return [
            Place("window_end") if name == NO_INDEX else Place("before", host.names[name].removeprefix(NODE_PREFIX))
            for name in names.tolist()
        ]
