"""Where each rank was as its job hung or died. The launcher, torch's dumps and the log all give a ``RankState``.

``EndingRecord`` is a stored format: the launcher writes its fields, by these names, as JSON.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ddp_buckets_plugin.model.labels import HEARTBEAT_S

#: More than any job has. It bounds the work that one number in a file can cause.
MOST_RANKS = 1 << 20
#: Hosts' clocks differ too.
_MISSED_HEARTBEATS = 3
Rank = Annotated[int, Meta(ge=0, lt=MOST_RANKS)]
Count = Annotated[int, Meta(ge=0, le=1 << 62)]
#: Since 1970, by the clock of the rank's host; or a duration.
Seconds = Annotated[float, Meta(ge=0, le=1e11)]
Name = Annotated[str, Meta(max_length=240, pattern=r"^[^`\x00-\x1f]*$")]
#: An exit code, or minus the signal.
Status = Annotated[int, Meta(ge=-(1 << 32), le=1 << 32)]

#: The part of torch that a stack passes through. "forward" is the wrapper's own work, and "collective" a script's call.
Via = Literal[
    "constructor", "buffers", "forward", "backward", "state_dict", "fsdp", "rendezvous", "teardown", "collective",
    "checkpoint", "input",
]  # fmt: skip
ErrorKind = Literal[
    "own", "exit", "interrupt", "timeout", "peer_lost", "sizes_differ", "unused", "ready_twice", "model_differs",
    "out_of_memory", "nccl_memory", "same_gpu", "nccl", "cuda", "worker_died",
]  # fmt: skip


class ScriptLine(Struct, frozen=True, gc=False):
    #: A script's base name, or the path below ``site-packages``.
    file: Name
    line: Count
    function: Name

    @property
    def is_in_package(self) -> bool:
        return "/" in self.file

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class CallStack(Struct, frozen=True, kw_only=True, gc=False):
    #: The innermost first, without those of torch and of Python itself.
    places: tuple[ScriptLine, ...] = ()
    via: Via | None = None
    #: The function of ``torch.distributed`` that it is in.
    operation: Name | None = None

    @property
    def line(self) -> ScriptLine | None:
        """The script's innermost line, or failing that a package's."""
        return next((place for place in self.places if not place.is_in_package), next(iter(self.places), None))

    @property
    def inside(self) -> ScriptLine | None:
        """A package's line below ``line``."""
        return next((place for place in self.places[:1] if place != self.line), None)


class Call(Struct, frozen=True, kw_only=True, gc=False):
    """A collective, or a send or a receive."""

    backend: Name = ""
    #: The process group's name. The default group is "0".
    group: Name = "0"
    #: Its place among the group's collectives, which is the same on all ranks.
    number: Count
    #: None for a call of DDP's own that is known only to have been due.
    operation: Name | None
    elements: Count | None = None
    dtype: Name | None = None
    #: For a send or a receive, by its rank within the group.
    peer: Rank | None = None
    is_open: bool = False
    #: Whether the rank has made this call before, from the same line: after the same call as now, or only after others.
    habit: Literal["usual", "out_of_order", "new"] | None = None
    stack: CallStack = CallStack()
    time_s: Seconds | None = None
    timeout_s: Seconds | None = None
    #: From the launcher: the steps that had ended and the training passes that had begun, and whether the latest
    #: forward pass was without gradients.
    step: Count | None = None
    passes: Count | None = None
    in_evaluation: bool = False

    @property
    def channel(self) -> tuple[str, str]:
        """A group with two backends numbers the calls of each by themselves."""
        return self.backend, self.group

    @property
    def is_point_to_point(self) -> bool:
        return self.operation in ("send", "recv", "monitored_barrier")


class Error(Struct, frozen=True, kw_only=True):
    """An exception, or a fatal message. Its text may hold secrets, so only known forms are kept."""

    kind: ErrorKind
    type: Name | None = None
    #: One of the phrases that we know, such as ``ncclSystemError``.
    phrase: Name | None = None
    #: By kind: the reducer's indices of parameters; a rank and its count of parameters; bytes; or an exit code.
    numbers: tuple[Count, ...] = ()
    parameters: tuple[Name, ...] = ()
    stack: CallStack = CallStack()
    #: When it was first seen. In a log, its offset stands in.
    time_s: Seconds = 0
    #: False while the rank is still in a handler or a ``finally``, or DDP has yet to raise it.
    is_uncaught: bool = True
    #: Where the fault lies in an earlier step than the error.
    step: Count | None = None


class Exit(Struct, frozen=True, kw_only=True):
    status: Status | None = None
    time_s: Seconds = 0


class Loop(Struct, frozen=True):
    """The script's innermost loop around both the forward pass and the optimizer's step."""

    file: Name
    first_line: Count
    last_line: Count


class PassCount(Struct, frozen=True):
    """How many synchronised passes were followed by this many collectives. One that skips its backward has fewer."""

    calls: Count
    count: Count
    last_step: Count


class NamedParameter(Struct, frozen=True):
    name: Name
    shape: tuple[Count, ...]


class RankBucket(Struct, frozen=True):
    elements: Count
    size_bytes: Count | None
    parameters: tuple[Name, ...]


class RankState(Struct, frozen=True, kw_only=True, tag=True):
    #: None for the lines of a log that do not say whose they are.
    rank: Rank | None
    #: "marks" are what the launcher has of a rank that could save nothing: its counts, and on gloo its last own call.
    source: Literal["launcher", "marks", "dump", "log"]
    #: The latest and the first open ones, the oldest first.
    calls: tuple[Call, ...] = ()
    #: By ``backend:group``, the number of its latest collective, where that is known.
    reached: dict[Name, Count] = {}
    #: By group, its members in order, as ranges of start, stop and step.
    groups: dict[Name, tuple[tuple[Rank, Annotated[int, Meta(ge=0, le=MOST_RANKS)], Rank], ...]] = {}
    #: Its training thread's.
    stack: CallStack | None = None
    error: Error | None = None
    exit: Exit | None = None
    #: Whether Python shut down in order.
    has_ended: bool = False
    step: Count | None = None
    passes: Count | None = None
    pass_counts: tuple[PassCount, ...] = ()
    loop: Loop | None = None
    #: Since when it has made neither a step nor a call, and whether that is much longer than usual.
    quiet_since_s: Seconds | None = None
    is_overdue: bool = False
    #: A dump does not say when it was taken, so this is its file's time, which a copy may have made later.
    dumped_by_s: float | None = None
    #: In launch order.
    buckets: tuple[RankBucket, ...] = ()
    #: Only while its wrapper is being built.
    parameters: tuple[NamedParameter, ...] = ()


class Launch(Struct, frozen=True, kw_only=True):
    """What a launcher saw of its command."""

    #: None while it runs.
    exit: Exit | None = None
    #: The first request to stop that the launcher was sent.
    stop: Exit | None = None


class EndingRecord(Struct, frozen=True, kw_only=True, tag=True):
    """One host's ranks, from its launcher; or one rank, from itself, on a host without a launcher."""

    started_s: Seconds
    written_s: Seconds
    world_size: Annotated[int, Meta(ge=1, le=MOST_RANKS)] | None = None
    launch: Launch | None = None
    ranks: tuple[RankState, ...] = ()

    def is_live(self, now_s: float | None) -> bool:
        """A launcher that is killed along with its whole allocation leaves a record that says it runs."""
        is_open = self.launch.exit is None if self.launch else not any(state.has_ended for state in self.ranks)
        return is_open and (now_s is None or now_s - self.written_s < _MISSED_HEARTBEATS * HEARTBEAT_S)


class LoggedEnding(Struct, frozen=True, kw_only=True, tag=True):
    """What a log says of a job that failed or was stopped."""

    file: str
    ranks: tuple[RankState, ...] = ()
    #: The least that the log proves.
    world_size: int | None = None
    #: The ranks' processes, as torchrun names them when it ends a job.
    pids: tuple[int, ...] = ()
    #: What a launcher or a scheduler said of the whole job.
    failure: Exit | None = None
    stop: Exit | None = None
