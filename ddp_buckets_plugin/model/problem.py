"""Something wrong with a run's files, as opposed to its training."""

from enum import Enum

from msgspec import Struct


class Problem(Struct, frozen=True):
    id: str
    #: Path below the run's folder; None when no single file is at fault.
    file: str | None
    message: str


_DAMAGE = True


class ProblemKind(Enum):
    """Every problem, with its help text and its page. ``--fail-on`` and the docs' table derive from this."""

    MISSING_RANKS = ("The window lacks the traces of some ranks", "logdirs.md#problems")
    DUPLICATE_RANK = ("One rank has two traces in a window, and one is left out", "logdirs.md#problems")
    NO_RANK = ("A trace does not say which rank wrote it", "logdirs.md#problems")
    INCOMPLETE_WINDOW = ("Another window has a cut trace, or a later one lacks ranks", "logdirs.md#problems", _DAMAGE)
    RESTARTED = ("The folder also holds traces from another start of the job", "logdirs.md#windows")
    MIXED_JOBS = ("The folder holds traces of two jobs that ran at the same time", "logdirs.md#windows", _DAMAGE)
    UNFINISHED = ("A `*.tmp` trace is still being written", "logdirs.md#problems")
    UNREADABLE = (
        "A trace or a file beside it could not be read, or holds nothing usable",
        "logdirs.md#problems",
        _DAMAGE,
    )
    SKIPPED_OUTPUT = ("A job's log has a failed link test or a cut table, which is left out", "memory.md#the-jobs-log")
    OVER_LIMIT = ("A file is past a limit on size or nesting", "logdirs.md#limits", _DAMAGE)
    ANALYSIS_FAILED = ("A fault in DDP Buckets stopped the analysis of this run", "logdirs.md#problems")
    TRUNCATED = ("A trace is empty or cut short, so its timings are not judged", "traces.md#damage", _DAMAGE)
    CORRUPT = (
        "A trace's gzip data is damaged, or it has a hole, so its timings are not judged",
        "traces.md#damage",
        _DAMAGE,
    )
    REPAIRED = ("A trace is not valid JSON, and was mended while reading", "traces.md#damage")
    LOST_EVENTS = ("Parts of a trace are beyond repair, or were dropped from it", "traces.md#damage", _DAMAGE)
    NO_OPERATORS = (
        "A trace is whole, but the profiler recorded no operator in it",
        "traces.md#damage",
        _DAMAGE,
    )
    MISSING_KERNELS = (
        "A GPU job's trace lacks the kernels of some or all steps, so those are not timed",
        "traces.md#damage",
    )
    ZERO_TIMESTAMPS = ("Some kernels have no timestamp, and are left out of all timings", "traces.md#damage")
    BAD_RECORD = ("The recorder's record cannot be decoded, so the trace is read without it", "traces.md#damage")
    LEGACY_EXPORT = (
        "The trace is from the legacy profiler or a torch without Kineto: it has no rank, shapes or kernels",
        "traces.md#what-each-dialect-gives",
    )
    NO_SHAPES = (
        "The profiler ran without `record_shapes=True`, so some sizes are unknown, and without a record the "
        "parameters too",
        "buckets.md#where-the-observed-layout-comes-from",
    )
    LAYOUT_UNKNOWN = (
        "The trace does not show the steady buckets, or shows only some",
        "buckets.md#what-a-plain-trace-cannot-tell",
    )
    UNMATCHED_COLLECTIVES = (
        "A rank's trace lacks a call that other ranks made while it was being profiled",
        "communication.md#waiting-and-transfer",
    )
    AMBIGUOUS_CAPTURE = (
        "The process ids in `nvidia-smi` output fit ranks on several hosts",
        "memory.md#how-processes-are-tied-to-ranks",
    )

    def __init__(self, meaning: str, page: str, is_damage: bool = False) -> None:
        self.meaning, self.page = meaning, page
        #: Whether it leaves a run unfit to pass a gate.
        self.is_damage = is_damage

    @property
    def id(self) -> str:
        return self.name.lower().replace("_", "-")

    def at(self, file: str | None, message: str) -> Problem:
        return Problem(self.id, file, message)
