"""Turn batches of events into columns. This runs for every event, so it works in bulk."""

import math
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, Generic, TypeVar

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from ddp_buckets_plugin.model.causes import LONG_US
from ddp_buckets_plugin.model.columns import among
from ddp_buckets_plugin.model.labels import RECORDER_LABEL, UNFINISHED_LABEL
from ddp_buckets_plugin.model.trace import Flags
from ddp_buckets_plugin.readers.traces import events as kineto
from ddp_buckets_plugin.readers.traces.events import ArgsDecoder, Batch, CallArgs, Event, SkimmedSpans
from ddp_buckets_plugin.readers.traces.vocabulary import (
    AVERAGER,
    COPY_CATEGORIES,
    GRAPH_LAUNCH,
    LAUNCH_CATEGORIES,
    MEMORY_NAME,
    MODULE_PREFIX,
    Detail,
    EventKind,
    communication_library,
    details_of,
    is_launch,
    kind_of,
    runtime_cause,
)

#: Longer names, as Python code can give to a label, are not kept whole.
MAX_NAME = 400
Key = TypeVar("Key", bound=Hashable)
#: Gives the JSON of the ``args`` of the operators at some positions.
_ArgsSource = Callable[[NDArray[np.intp]], Sequence[Raw | bytes]]
_FIRST_TIME = re.compile(rb'"ts"\s*:\s*"?([1-9]\d*)(\.)?')
_launch_args = ArgsDecoder(kineto.LaunchArgs)
_kernel_args = ArgsDecoder(kineto.KernelArgs)
_memory_args = ArgsDecoder(kineto.MemoryArgs)
_sequence_args = ArgsDecoder(kineto.SequenceArgs)
_input_args = ArgsDecoder(kineto.InputArgs)
_call_args = ArgsDecoder(CallArgs)
#: Some 300 years. Kineto writes larger values for events whose end it never saw.
_MAX_US = 1e16
#: A month. A longer span is a misread clock.
_MAX_DURATION_US = 2.6e12
_NO_ROWS = {code: np.empty(0, code) for code in "bdiq"}


class Columns(dict[str, NDArray[Any]]):
    """Columns of numbers, each given by its ``struct`` code. A missing or unfit value is NaN, or -1."""

    def __init__(self, **codes: str) -> None:
        self._columns = {name: (code, bytearray()) for name, code in codes.items()}
        self.rows = 0

    def extend(self, *values: Sequence[Any] | NDArray[Any]) -> None:
        """Add rows, given column by column."""
        self.clear()
        for (code, data), column in zip(self._columns.values(), values, strict=True):
            if isinstance(column, np.ndarray):
                data += np.ascontiguousarray(column, code).data
                continue
            # Packing is several times faster than numpy or array at converting a list.
            layout = f"{len(column)}{code}"
            try:
                data += struct.pack(layout, *column)
            except struct.error:
                data += struct.pack(layout, *(_fitted(value, code) for value in column))
        self.rows += len(values[0])

    def __missing__(self, name: str) -> NDArray[Any]:
        """Return a column without copying it. The table cannot grow while that is held."""
        code, data = self._columns[name]
        column = self[name] = np.frombuffer(data, code) if data else _NO_ROWS[code]
        return column


class Numbering(dict[Key, int], Generic[Key]):
    """Gives each new key the next number."""

    def __missing__(self, key: Key) -> int:
        number = self[key] = len(self)
        return number


class Threads(dict[object, int]):
    """Numbers threads. Old traces write the same thread as a number on some events and as a string on others."""

    def __init__(self) -> None:
        self._by_text: Numbering[str] = Numbering()

    def __missing__(self, thread: object) -> int:
        number = self[thread] = self._by_text[str(thread)]
        return number


class Names(dict[str, int]):
    """Numbers names, and works out each one's role and wanted details once."""

    def __init__(self, may_have_stacks: bool, follows_memory: bool) -> None:
        self._may_have_stacks, self.follows_memory = may_have_stacks, follows_memory
        self.texts: list[str] = []
        self.roles: list[EventKind] = []
        self.details = bytearray()

    def __missing__(self, name: str) -> int:
        if len(name) > MAX_NAME:
            return self[name[:MAX_NAME]]
        number = self[name] = len(self.texts)
        self.texts.append(name)
        self.roles.append(kind_of(name))
        self.details.append(details_of(name, self._may_have_stacks, self.follows_memory))
        return number


class Collector:
    def __init__(self, may_have_stacks: bool, may_have_memory: bool) -> None:
        self.names = Names(may_have_stacks, may_have_memory)
        #: Operators and labels on the host.
        self.operators = Columns(start="d", duration="d", thread="i", name="i")
        #: The names that the trace marks as labels rather than operators.
        self.label_names: set[int] = set()
        #: For some rows of ``operators``, a number in ``inputs`` and whether autograd was recording.
        self.shapes = Columns(row="q", inputs="i", tracked="b")
        #: The JSON of dimensions and of types, joined by a zero byte.
        self.inputs: Numbering[bytes] = Numbering()
        self.sequences = Columns(row="q", number="q", forward_thread="i")
        #: By row of ``operators``.
        self.calls: dict[int, CallArgs] = {}
        self.launches = Columns(start="d", thread="i", correlation="q")
        self.kernels = Columns(start="d", duration="d", correlation="q", device="i")
        #: By row of ``kernels``.
        self.communication_kernels: dict[int, CallArgs] = {}
        self.communication_names: dict[int, int] = {}
        self.ignored_kernels: Flags | None = None
        self.modules = Columns(start="d", duration="d", thread="i", name="i")
        #: The names of the next three tables.
        self.texts: Numbering[str] = Numbering()
        self.copies = Columns(start="d", duration="d", correlation="q", name="i")
        self.runtime_calls = Columns(start="d", duration="d", thread="i", name="i", correlation="q")
        #: Long Python functions, and the profiler's notes of its own overhead, which are given no thread.
        self.frames = Columns(start="d", duration="d", thread="i", name="i")
        self.memory = Columns(
            time="d", size="q", allocated="q", reserved="q", device_type="i", device="i", address="q", thread="i"
        )
        self.pid: int | None = None
        self.has_categories = self.replays_graphs = False
        #: What was subtracted from all times.
        self.shift_us = 0
        self.threads = Threads()
        self._heads = Columns(thread="i", name="i")

    def add(self, batch: Batch) -> None:
        if not (
            self.operators.rows or self.kernels.rows or self.memory.rows or self.launches.rows or self.modules.rows
        ):
            self.shift_us = _coarse_origin_us(batch)
        if self.shift_us:
            batch.shift_exactly(self.shift_us)
        by_category: defaultdict[str | None, list[Event]] = defaultdict(list)
        for event in batch.events:
            by_category[event.cat].append(event)
        host = by_category.get("cpu_op") or by_category.get("Operator") or by_category.get("user_annotation")
        if host and not self.has_categories:
            self.has_categories, self.pid = True, _process_of(host[0], batch)
        if batch.skimmed:
            self._add_skimmed(batch.skimmed)
        for category, events in by_category.items():
            if reader := _READERS.get(category):
                reader(self, events)
            elif not category:
                self._add_uncategorised(events, batch)

    def _add_uncategorised(self, events: list[Event], batch: Batch) -> None:
        """Read the memory events of 2021, and the operators of a torch that was built without Kineto."""
        self._add_memory(events)
        if any(event.dur is not None for event in events):
            on_host = [pid == b'"CPU functions"' for pid in batch.process_ids()]
            self._add_operators([e for e in compress(batch.events, on_host) if not e.cat and e.dur is not None])

    def _add_spans(self, table: Columns, events: list[Event]) -> list[int]:
        names, threads = self.names, self.threads
        numbers = [names[event.name] for event in events]
        table.extend([e.ts for e in events], [e.dur for e in events], [threads[e.tid] for e in events], numbers)
        return numbers

    def _add_labels(self, events: list[Event]) -> None:
        self.label_names.update(self._add_operators(events))

    def _add_operators(self, events: list[Event]) -> list[int]:
        names = self._add_spans(self.operators, events)
        details = self._details(np.array(names, np.intp))
        self._add_details(details, lambda chosen: [events[index].args for index in chosen.tolist()])
        return names

    def _add_skimmed(self, spans: SkimmedSpans) -> None:
        if heads := spans.heads[self._heads.rows :]:
            self._heads.extend([self.threads[head.tid] for head in heads], list(map(self._name_of, heads)))
        thread, name = self._heads["thread"][spans.head], self._heads["name"][spans.head]
        start_us, duration_us = spans.start_us, spans.duration_us
        if spans.ids is not None:
            correlation, device = spans.ids
            of_call = np.maximum(correlation, 0)
            for use, table, columns in (
                (kineto.LAUNCH, self.launches, (start_us, thread, of_call)),
                (kineto.RUNTIME_CALL, self.runtime_calls, (start_us, duration_us, thread, name, of_call)),
                (kineto.COPY, self.copies, (start_us, duration_us, of_call, name)),
                (kineto.KERNEL, self.kernels, (start_us, duration_us, correlation, device)),
            ):
                if len(rows := (spans.use == use).nonzero()[0]):
                    table.extend(*[column[rows] for column in columns])
        if len(rows := (spans.use == kineto.OPERATOR).nonzero()[0]):
            self.operators.extend(start_us[rows], duration_us[rows], thread[rows], name[rows])
            details = self._details(name[rows])
            if len(_having(details, Detail.SEQUENCE)):
                # Few operators have a "Sequence number". No other key has a q, and one letter is the fastest to find.
                details[~spans.args_contain(b"q")[rows]] &= np.uint8(Detail.CALL | Detail.SHAPES)
            self._add_details(details, lambda chosen: spans.args(rows[chosen]))

    def _name_of(self, head: Event) -> int | None:
        """Number the name of a skimmed event (see ``skim.py``), unless its table has no column for names."""
        if head.cat in COPY_CATEGORIES or (head.cat in LAUNCH_CATEGORIES and runtime_cause(head.name)):
            return self.texts[head.name[:MAX_NAME]]
        return self.names[head.name] if head.cat == "cpu_op" else None

    def _details(self, names: NDArray[Any]) -> NDArray[np.uint8]:
        return np.frombuffer(self.names.details, np.uint8).take(names)

    def _add_details(self, details: NDArray[np.uint8], args_of: _ArgsSource) -> None:
        """Decode what is needed of the ``args`` of the operators that were just added."""
        first_row = self.operators.rows - len(details)
        if len(chosen := _having(details, Detail.CALL)):
            self.calls.update(zip((first_row + chosen).tolist(), _call_args(args_of(chosen)), strict=True))
        chosen = _having(details, Detail.SHAPES)
        # Shapes are recorded for all operators or none, so until some are seen a sample decides.
        if len(chosen) and (self.shapes.rows or b'"Input ' in b"".join(args_of(chosen[:: 1 + len(chosen) // 8]))):
            self._add_shapes(first_row + chosen, args_of(chosen))
        if len(chosen := _having(details, Detail.SEQUENCE)):
            found = _sequence_args(args_of(chosen))
            self.sequences.extend(first_row + chosen, [a.number for a in found], [a.forward_thread for a in found])

    def _add_shapes(self, rows: NDArray[np.intp], args: Sequence[Raw | bytes]) -> None:
        inputs, absent, join = self.inputs, kineto.ABSENT, b"\0".join
        found = _input_args(args)
        numbers = [inputs[join((a.old_dims if a.dims is absent else a.dims, a.types))] for a in found]
        self.shapes.extend(rows, numbers, [a.sequence is not absent for a in found])

    def _add_launches(self, events: list[Event]) -> None:
        threads = self.threads
        names = {event.name for event in events}
        if any(map(runtime_cause, names)):
            calls = [event for event in events if runtime_cause(event.name)]
            self.runtime_calls.extend(
                [event.ts for event in calls],
                [event.dur for event in calls],
                [threads[event.tid] for event in calls],
                [self.texts[event.name[:MAX_NAME]] for event in calls],
                [args.correlation for args in _launch_args([event.args for event in calls])],
            )
        launch_names = set(filter(is_launch, names))
        events = [event for event in events if event.name in launch_names]
        self.replays_graphs |= any(GRAPH_LAUNCH in name for name in names)
        correlations = [args.correlation for args in _launch_args([event.args for event in events])]
        self.launches.extend([e.ts for e in events], [threads[e.tid] for e in events], correlations)

    def _add_kernels(self, events: list[Event]) -> None:
        for row in [row for row, event in enumerate(events) if communication_library(event.name)]:
            self.communication_names[self.kernels.rows + row] = self.names[events[row].name]
            (self.communication_kernels[self.kernels.rows + row],) = _call_args([events[row].args])
        details = _kernel_args([event.args for event in events])
        self.kernels.extend(
            [event.ts for event in events],
            [event.dur for event in events],
            [args.correlation for args in details],
            [args.device for args in details],
        )

    def _add_copies(self, events: list[Event]) -> None:
        self.copies.extend(
            [event.ts for event in events],
            [event.dur for event in events],
            [args.correlation for args in _launch_args([event.args for event in events])],
            [self.texts[event.name[:MAX_NAME]] for event in events],
        )

    def _add_functions(self, events: list[Event]) -> None:
        self._add_spans(self.modules, [event for event in events if MODULE_PREFIX in event.name])
        self._add_frames([event for event in events if (event.dur or 0) >= LONG_US or AVERAGER.search(event.name)])

    def _add_frames(self, events: list[Event]) -> None:
        self.frames.extend(
            [event.ts for event in events],
            [event.dur for event in events],
            [None if event.cat == "overhead" else self.threads[event.tid] for event in events],
            [self.texts[event.name[:MAX_NAME]] for event in events],
        )

    def _add_memory(self, events: list[Event]) -> None:
        events = [event for event in events if event.name == MEMORY_NAME]
        if not events:
            return
        details = _memory_args([event.args for event in events])
        self.memory.extend(
            [event.ts for event in events],
            [args.size_bytes or 0 for args in details],
            [args.allocated_bytes for args in details],
            [args.reserved_bytes for args in details],
            [args.device_type for args in details],
            [args.device for args in details],
            [args.address for args in details],
            [self.threads[event.tid] for event in events],
        )


#: Kept off the instance, where they would make a cycle that holds its columns until the next full collection.
_READERS: dict[str | None, Callable[[Collector, list[Event]], object]] = {
    "cpu_op": Collector._add_operators,
    "Operator": Collector._add_operators,
    "user_annotation": Collector._add_labels,
    "kernel": Collector._add_kernels,
    "Kernel": Collector._add_kernels,
    "cpu_instant_event": Collector._add_memory,
    "python_function": Collector._add_functions,
    "overhead": Collector._add_frames,
    **dict.fromkeys(COPY_CATEGORIES, Collector._add_copies),
    **dict.fromkeys(LAUNCH_CATEGORIES, Collector._add_launches),
}


def _having(details: NDArray[np.uint8], wanted: Detail) -> NDArray[np.intp]:
    return (details & int(wanted) > 0).nonzero()[0]


def _fitted(value: float | None, code: str) -> float:
    if code == "d":
        return np.nan if value is None else value
    return -1 if value is None or abs(value) >= 1 << (8 * struct.calcsize(code) - 1) else value


def _coarse_origin_us(batch: Batch) -> int:
    """Return a time well before the events if theirs count from 1970 with decimals, which a double cannot hold."""
    first = _FIRST_TIME.search(batch.text)
    return int(first[1]) - 10**9 if first and first[2] and len(first[1]) == 16 else 0


def _process_of(event: Event, batch: Batch) -> int | None:
    text = batch.process_id(batch.events.index(event)).strip(b'"')
    return int(text) if text.isdigit() and len(text) < 12 else None


def rebase(collected: Collector) -> int:
    """Shift the tables in place, and return the whole microsecond that became 0. Impossible times become NaN."""
    kernel_starts = collected.kernels["start"]
    kernel_starts[kernel_starts == 0] = np.nan
    spans = (collected.operators, collected.kernels, collected.modules)
    extras = (collected.copies, collected.runtime_calls, collected.frames)
    columns = [table["start"] for table in (*spans, collected.launches)] + [collected.memory["time"]]
    columns += [table["start"] for table in extras]
    columns = [column for column in columns if len(column)]
    for column in columns:
        column[(column < -_MAX_US) | (column > _MAX_US)] = np.nan
    for duration_us in (table["duration"] for table in (*spans, *extras) if table.rows):
        duration_us[duration_us > _MAX_DURATION_US] = np.nan
    # The host's operators decide where they exist: a kernel from before the window then has a negative time.
    firsts_us = (np.fmin.reduce(column, initial=np.inf) for column in columns)
    origin_us = next((math.floor(first_us) for first_us in firsts_us if first_us < np.inf), 0)
    for column in columns:
        column -= origin_us
        # Traces count whole nanoseconds; this drops the error of holding them in a double.
        column.round(3, out=column)
    return collected.shift_us + origin_us


def drop_recorders_work(collected: Collector) -> None:
    """Leave out what follows the last whole step: the recorder's reading of the weights, and any unfinished step."""
    labels = [collected.names[label] for label in (RECORDER_LABEL, UNFINISHED_LABEL) if label in collected.names]
    if not labels:
        return
    operators, launches = collected.operators, collected.launches
    from_us = np.fmin.reduce(operators["start"][among(operators["name"], labels)], initial=np.inf)
    own_launches = launches["start"] >= from_us
    collected.ignored_kernels = among(collected.kernels["correlation"], launches["correlation"][own_launches])
    launches["start"][own_launches] = np.nan
    own_calls = collected.runtime_calls["start"] >= from_us
    own_copies = among(collected.copies["correlation"], collected.runtime_calls["correlation"][own_calls])
    collected.runtime_calls["start"][own_calls] = collected.copies["start"][own_copies] = np.nan
    collected.memory["time"][collected.memory["time"] >= from_us] = np.nan
    operators["start"][operators["start"] >= from_us] = np.nan
