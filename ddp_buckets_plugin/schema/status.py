"""What the server says about runs that it has not finished reading."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.schema.figures import StrategyId
from ddp_buckets_plugin.schema.report import RunSummary

RunState = Literal["unread", "loading", "ready", "failed"]


class Progress(Struct, frozen=True, kw_only=True):
    files_done: int
    files_total: int
    #: The files being read now.
    reading: tuple[str, ...] = ()


class RunEntry(Struct, frozen=True, kw_only=True):
    name: str
    file_count: int
    #: Changes whenever the run's files do.
    revision: str
    state: RunState
    strategy: StrategyId | None = None
    world_size: int | None = None
    simulated: str | None = None
    summary: RunSummary | None = None
    error: str | None = None


class RunListing(Struct, frozen=True, kw_only=True):
    logdir: str
    #: True until the first scan has ended.
    scanning: bool
    runs: tuple[RunEntry, ...]
    #: Why a logdir could not be listed.
    errors: tuple[str, ...] = ()
