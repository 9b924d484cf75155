"""How the job ended, and who waited for whom."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.model.ending import Via

EndingStatus = Literal["finished", "running", "hung", "crashed", "stopped", "unknown"]
EndingCause = Literal[
    # A rank's own error or death.
    "exception", "out_of_memory", "nccl_memory", "same_gpu", "worker_died", "nccl", "cuda", "unused", "ready_twice",
    "model_differs", "killed", "exited",
    # A rank that never came to the call.
    "stuck", "silent", "behind",
    # Calls that differ.
    "batch_fewer", "batch_more", "skipped_backward", "lone_forward", "calls_differ",
    # All came, or the evidence does not tell.
    "first_collective", "link", "timeout", "unknown",
]  # fmt: skip


class ShownCall(Struct, frozen=True, kw_only=True):
    #: None for a call of DDP's own of which no more is known.
    operation: str | None
    #: Its place among its group's collectives.
    number: int | None = None
    group: str | None = None
    elements: int | None = None
    dtype: str | None = None
    via: Via | None = None
    #: Which of DDP's buckets it carries, in launch order.
    bucket: int | None = None
    line: str | None = None
    #: Where a package made the call, below that line.
    inside: str | None = None
    is_open: bool = False
    #: In a few words, such as "bucket 0" or "barrier".
    label: str = ""


class RankGroup(Struct, frozen=True, kw_only=True):
    """Ranks whose last calls are alike."""

    #: Such as "ranks 0–6", or only a count where that would be a long list.
    label: str
    count: int
    #: "silent" ranks left nothing, and "apart" ones neither wait nor are waited for.
    role: Literal["at_fault", "waits", "silent", "apart"]
    before: tuple[ShownCall, ...] = ()
    #: Where the ranks first differ. None if these never made that call.
    call: ShownCall | None = None
    after: tuple[ShownCall, ...] = ()
    line: str | None = None
    step: int | None = None


class WaitedBucket(Struct, frozen=True, kw_only=True):
    index: int
    bytes: int | None
    parameters: tuple[str, ...]


class Ending(Struct, frozen=True, kw_only=True):
    status: EndingStatus = "unknown"
    #: Those at fault, not those that waited for them. Empty where the evidence cannot tell.
    ranks: tuple[int, ...] = ()
    #: The step of the fault, counted from 0 as in the traces. Without a fault, how many steps had ended.
    step: int | None = None
    #: None without a fault. A job that has not failed has one only if its ranks were waiting when last seen,
    #: or finished after different numbers of collectives.
    cause: EndingCause | None = None
    #: In a few words.
    summary: str = ""
    #: Where the ranks at fault were: the script's line and function, and a package's line inside that.
    line: str | None = None
    function: str | None = None
    inside: str | None = None
    via: Via | None = None
    #: The exception's type, and a known phrase of its message.
    error: str | None = None
    phrase: str | None = None
    #: Whether its rank was still cleaning up after it.
    in_clean_up: bool = False
    #: An exit code, or minus a signal: of the ranks at fault, or else of the job.
    exit_status: int | None = None
    #: What NCCL asked for.
    requested_bytes: int | None = None
    #: Those that are unused, ready twice or not on all ranks: by name, or else by the reducer's index.
    parameters: tuple[str, ...] = ()
    parameter_indices: tuple[int, ...] = ()
    #: Each count of parameters that some rank's model has.
    parameter_counts: tuple[int, ...] = ()
    #: The call of the ranks at fault. Where none is blamed, that of the smaller side.
    call: ShownCall | None = None
    call_ranks: tuple[int, ...] = ()
    #: The ranks that wait directly for them, and in what.
    waiting: tuple[int, ...] = ()
    waiting_call: ShownCall | None = None
    #: The first bucket that those could not reduce.
    bucket: WaitedBucket | None = None
    #: How many more wait in turn for those, or failed after them.
    followers: int = 0
    #: Those of which nothing is known.
    silent: tuple[int, ...] = ()
    #: How long the job had made no progress when that was last seen; and the timeout, if one ended it.
    quiet_s: float | None = None
    timeout_s: float | None = None
    #: Whether "hung" rests only on dumps whose files no longer tell if a timeout had passed, as after a copy.
    is_presumed: bool = False
    #: "launcher", "dumps" and "log", as far as they tell of the ending.
    evidence: tuple[str, ...] = ()
    #: The picture, those at fault first; and how many ranks did not fit in it.
    groups: tuple[RankGroup, ...] = ()
    ungrouped: int = 0

    @property
    def has_failed(self) -> bool:
        return self.status in ("hung", "crashed")
