"""Whether the replicas stay in sync."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.schema.buckets import Parameter

SyncStatus = Literal["synced", "diverging", "unknown"]
#: Why they do not. "weights" means that the gradients arrive and the weights differ all the same.
SyncCause = Literal[
    "bypass",
    "outside_wrapper",
    "unfrozen",
    "hooks_lost",
    "silent_hook",
    "last_pass",
    "assigned",
    "missed_by_hand",
    "outside_units",
    "weights",
]


#: Why it is not known. Under most of these, a gradient without a collective need be no fault.
UnknownSync = Literal[
    "no_trace",
    "no_world_size",
    "damaged",
    "no_operators",
    "no_step",
    "no_shapes",
    "in_backward",
    "assigned",
    "hidden",
    "split_model",
    "averaged",
    "local_sgd",
    "unnamed_hook",
    "unexplained",
    "unmatched",
    "deferred",
    "penalty",
    "trained_input",
    "subgroup",
    "ungathered",
    "unawaited",
    "discarded",
    "unused",
    "equal_weights",
    "hidden_by_zero",
    "unequal_steps",
    "joined",
    "equal_again",
    "unfinished",
]


class Parting(Struct, frozen=True, kw_only=True):
    """When the history saw the replicas part."""

    #: What parted first, and the first step that used it.
    first: Literal["learning_rates", "optimizer_state", "weights"]
    step: int
    #: The first step that is known to have begun with different weights, and the last check before it.
    weights_step: int
    last_equal_step: int | None


class Sync(Struct, frozen=True, kw_only=True):
    status: SyncStatus = "unknown"
    #: Of the parameters whose update uses a gradient, or part of one, that no collective carried.
    unsynced_bytes: int | None = None
    #: Those parameters or, where all gradients arrive, the ones whose weights differ. Empty without shapes.
    parameters: tuple[Parameter, ...] = ()
    parameter_count: int | None = None
    #: Set under "synced" too, where ``ZeroRedundancyOptimizer`` keeps the weights equal in spite of such gradients.
    cause: SyncCause | None = None
    reason: UnknownSync | None = None
    #: The optimizer steps whose gradients were followed.
    steps: int = 0
    #: The ranks whose traces show it, or whose weights differ from the first rank's.
    ranks: tuple[int, ...] = ()
    #: Whether the recorder's fingerprints of the weights confirm the status.
    proven: bool = False
    #: Whether some gradients could not be followed, as opposed to there being no optimizer step to judge.
    has_loose_gradients: bool = False
    #: Those that DDP was told to ignore and no collective carries. Each rank has its own, on purpose.
    ignored: tuple[Parameter, ...] = ()
    parting: Parting | None = None
    #: The last step in which the history compared samples of the ranks' weights.
    checked_step: int | None = None
    #: Whether that leaves out a model outside the first DDP wrapper.
    checked_one_wrapper: bool = False
    #: The status as a sentence, with what it rests on or what would settle it.
    summary: str = ""
