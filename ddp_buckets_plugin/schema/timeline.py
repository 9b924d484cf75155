"""Timelines of one step. Times count from the start of the step, on the GPU's clock where there is one."""

from msgspec import Struct

from ddp_buckets_plugin.model.causes import Cause, StepPhase
from ddp_buckets_plugin.model.reduction import Role
from ddp_buckets_plugin.schema.statistics import Span


class PhaseSpan(Struct, frozen=True):
    kind: StepPhase
    start_us: float
    end_us: float


class Holdup(Struct, frozen=True, kw_only=True):
    """A stretch in which the device idles for ``us``, between short kernels or all through."""

    cause: Cause
    where: str | None
    start_us: float
    end_us: float
    us: float


class Transfer(Struct, frozen=True, kw_only=True):
    """Gradients fill a bucket until ``ready_us``. It queues until ``start_us``, waits for peers, then transfers."""

    name: str
    role: Role
    #: Position in the layout of its own pass; None for a collective that is no bucket.
    bucket: int | None
    bytes: int | None
    first_gradient_us: float | None = None
    ready_us: float | None = None
    start_us: float
    #: None when waiting cannot be told from transfer.
    transfer_start_us: float | None = None
    end_us: float
    #: The stretches that no compute hides.
    exposed: tuple[Span, ...] = ()
    exposed_us: float = 0.0
    algbw_bytes_per_s: float | None = None
    #: Its position among the calls in the rank's trace; None in a replay.
    call: int | None = None


class Timeline(Struct, frozen=True, kw_only=True):
    rank: int | None
    step: int | None
    duration_us: float
    phases: tuple[PhaseSpan, ...]
    transfers: tuple[Transfer, ...]
    #: Merged down to what a screen can show.
    compute: tuple[Span, ...] = ()
    #: Whether the step used the layout from before the rebuild.
    first_iteration: bool = False
    #: When the buckets were rebuilt.
    rebuilds: tuple[Span, ...] = ()
    holdups: tuple[Holdup, ...] = ()
    notes: tuple[str, ...] = ()


class RanksTimeline(Struct, frozen=True, kw_only=True):
    """One step of many ranks on one axis, aligned at the ends of their collectives rather than by their clocks."""

    step: int
    duration_us: float
    #: With many ranks, the earliest, the latest and a sample of the rest.
    lanes: tuple[Timeline, ...]
    rank_count: int
    notes: tuple[str, ...] = ()
