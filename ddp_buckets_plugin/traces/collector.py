"""Turn batches of events into columns. This is the only code that runs for every event, so it works in bulk."""

from collections import defaultdict
from collections.abc import Callable
from itertools import compress

from ddp_buckets_plugin.traces import events as kineto
from ddp_buckets_plugin.traces.events import ArgsDecoder, Batch, CallArgs, Event
from ddp_buckets_plugin.traces.tables import Names, Numbering, Table, Threads
from ddp_buckets_plugin.traces.vocabulary import COMMUNICATION_KERNEL, MEMORY_NAME, MODULE_PREFIX, Role

_CALL_ROLES = frozenset({Role.DISPATCH, Role.PARAMETERS, Role.WORK})
_SHAPED_ROLES = _CALL_ROLES | {Role.ACCUMULATE, Role.COPY_IN, Role.COPY_BACK, Role.WRITE, Role.ZERO, Role.LAYER}
_LAUNCH_CATEGORIES = ["Runtime", "cuda_runtime", "cuda_driver", "xpu_runtime", "mtia_runtime", "privateuse1_runtime"]

_launch_args = ArgsDecoder(kineto.LaunchArgs)
_kernel_args = ArgsDecoder(kineto.KernelArgs)
_memory_args = ArgsDecoder(kineto.MemoryArgs)
_sequence_args = ArgsDecoder(kineto.SequenceArgs)
_input_args = ArgsDecoder(kineto.InputArgs)
_call_args = ArgsDecoder(CallArgs)


class Collector:
    def __init__(self) -> None:
        self.names = Names()
        #: Operators and labels on the host.
        self.operators = Table(start="d", duration="d", thread="i", name="i")
        #: The names that the trace marks as labels rather than operators.
        self.label_names: set[int] = set()
        #: For some rows of ``operators``, a number in ``inputs``.
        self.shapes = Table(row="q", inputs="i")
        #: The JSON of dimensions and types.
        self.inputs: Numbering[tuple[bytes, bytes]] = Numbering()
        self.sequences = Table(row="q", number="q", forward_thread="i")
        #: By row of ``operators``.
        self.calls: dict[int, CallArgs] = {}
        self.launches = Table(start="d", thread="i", correlation="q")
        self.kernels = Table(start="d", duration="d", correlation="q", device="i")
        #: By row of ``kernels``.
        self.communication_kernels: dict[int, CallArgs] = {}
        self.modules = Table(start="d", duration="d", thread="i", name="i")
        self.memory = Table(time="d", size="q", allocated="q", reserved="q", device_type="i", device="i")
        self.pid: int | None = None
        self.has_categories = False
        self._threads = Threads()
        self._may_have_shapes = False
        self._readers: dict[str | None, Callable[[list[Event]], object]] = {
            "cpu_op": self._add_operators,
            "Operator": self._add_operators,
            "user_annotation": self._add_labels,
            "kernel": self._add_kernels,
            "Kernel": self._add_kernels,
            "cpu_instant_event": self._add_memory,
            "python_function": self._add_modules,
            **dict.fromkeys(_LAUNCH_CATEGORIES, self._add_launches),
        }

    def add(self, batch: Batch) -> None:
        by_category: defaultdict[str | None, list[Event]] = defaultdict(list)
        for event in batch.events:
            by_category[event.cat].append(event)
        if host := by_category.get("cpu_op") or by_category.get("Operator") or by_category.get("user_annotation"):
            if not self.has_categories:
                self.has_categories, self.pid = True, _process_of(host[0], batch)
            self._may_have_shapes = self._may_have_shapes or b'"Input ' in batch.text
        for category, events in by_category.items():
            if reader := self._readers.get(category):
                reader(events)
            elif not category:
                self._add_uncategorised(events, batch)

    def _add_uncategorised(self, events: list[Event], batch: Batch) -> None:
        """Read the memory events of 2021, and the operators of a torch that was built without Kineto."""
        self._add_memory(events)
        if any(event.dur is not None for event in events):
            on_host = [pid == b'"CPU functions"' for pid in batch.process_ids()]
            self._add_operators([e for e in compress(batch.events, on_host) if not e.cat and e.dur is not None])

    def _add_spans(self, table: Table, events: list[Event]) -> list[int]:
        names, threads = self.names, self._threads
        numbers = [names[event.name] for event in events]
        table.extend([e.ts for e in events], [e.dur for e in events], [threads[e.tid] for e in events], numbers)
        return numbers

    def _add_labels(self, events: list[Event]) -> None:
        self.label_names.update(self._add_operators(events))

    def _add_operators(self, events: list[Event]) -> list[int]:
        first_row = self.operators.rows
        numbers = self._add_spans(self.operators, events)
        roles, wanted = self.names.roles, _SHAPED_ROLES if self._may_have_shapes else _CALL_ROLES
        wanted_names = {number for number in set(numbers) if roles[number] in wanted}
        if wanted_names:
            chosen = [index for index, number in enumerate(numbers) if number in wanted_names]
            calls = [index for index in chosen if roles[numbers[index]] in _CALL_ROLES]
            if calls:
                details = _call_args([events[index] for index in calls])
                self.calls.update(zip([first_row + index for index in calls], details, strict=True))
            if self._may_have_shapes:
                self._add_shapes([first_row + index for index in chosen], [events[index] for index in chosen])
        if self._may_have_shapes:
            self._add_sequences(first_row, events)
        return numbers

    def _add_shapes(self, rows: list[int], events: list[Event]) -> None:
        inputs = self.inputs
        numbers = [
            inputs[bytes(args.old_dims if args.dims is kineto.ABSENT else args.dims), bytes(args.types)]
            for args in _input_args(events)
        ]
        self.shapes.extend(rows, numbers)

    def _add_sequences(self, first_row: int, events: list[Event]) -> None:
        details = _sequence_args(events)
        chosen = [index for index, args in enumerate(details) if args.number >= 0]
        self.sequences.extend(
            [first_row + index for index in chosen],
            [details[index].number for index in chosen],
            [details[index].forward_thread for index in chosen],
        )

    def _add_launches(self, events: list[Event]) -> None:
        events, threads = [event for event in events if "Launch" in event.name], self._threads
        self.launches.extend(
            [e.ts for e in events], [threads[e.tid] for e in events], [a.correlation for a in _launch_args(events)]
        )

    def _add_kernels(self, events: list[Event]) -> None:
        for index in [i for i, event in enumerate(events) if "ccl" in event.name[:16]]:
            if COMMUNICATION_KERNEL.match(events[index].name):
                self.communication_kernels[self.kernels.rows + index] = _call_args([events[index]])[0]
        details = _kernel_args(events)
        self.kernels.extend(
            [event.ts for event in events],
            [event.dur for event in events],
            [args.correlation for args in details],
            [args.device for args in details],
        )

    def _add_modules(self, events: list[Event]) -> None:
        self._add_spans(self.modules, [event for event in events if MODULE_PREFIX in event.name])

    def _add_memory(self, events: list[Event]) -> None:
        events = [event for event in events if event.name == MEMORY_NAME]
        details = _memory_args(events)
        self.memory.extend(
            [event.ts for event in events],
            [args.size_bytes or 0 for args in details],
            [args.allocated_bytes for args in details],
            [args.reserved_bytes for args in details],
            [args.device_type for args in details],
            [args.device for args in details],
        )


def _process_of(event: Event, batch: Batch) -> int | None:
    text = batch.process_ids()[batch.events.index(event)].strip(b'"')
    return int(text) if text.isdigit() and len(text) < 12 else None
