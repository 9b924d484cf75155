"""What the parts of a step are charged to."""

from typing import Literal, NamedTuple, get_args

from ddp_buckets_plugin.model.reduction import ROLE_LABELS, Role

Cause = Literal[
    "compute",
    "transfer",
    "waiting",
    "input",
    "launch",
    "host_sync",
    "copy",
    "allocator",
    "gc",
    "compile",
    "host",
    "unknown",
]
CAUSES: tuple[Cause, ...] = get_args(Cause)


#: A rank spends the other causes by itself.
COMMUNICATION: tuple[Cause, ...] = ("transfer", "waiting")

#: A healthy host launches its next kernel, and a GPU starts a queued one, well within this time. A longer stretch
#: without work gets the name of what the host was doing.
LONG_US = 1000

StepPhase = Literal["input", "forward", "backward", "optimizer"]
PHASES: tuple[StepPhase, ...] = get_args(StepPhase)
INPUT, FORWARD, BACKWARD, OPTIMIZER = range(len(PHASES))

#: "inside" and "before" go with the name of an operator, range or line. A collective's place is its role.
PlaceKind = (
    Literal[
        "inside",
        "before",
        "window_end",
        "queued",
        "graph",
        "copies",
        "elsewhere",
        "last_bucket",
        "epoch_start",
        "scaler",
        "ddp_timing",
    ]
    | Role
)
PLACE_LABELS: dict[PlaceKind, str] = {
    "inside": "{}",
    "before": "before {}",
    "window_end": "before the window's end",
    "queued": "gaps between queued kernels",
    "graph": "gaps inside CUDA graphs",
    "copies": "copies and fills",
    "elsewhere": "other places",
    "last_bucket": "the last gradient bucket",
    "epoch_start": "the start of an epoch",
    "scaler": "GradScaler's check of the gradients",
    "ddp_timing": "DDP's timing of its first ten steps",
    **dict(ROLE_LABELS.items()),
}


class Place(NamedTuple):
    kind: PlaceKind
    name: str = ""

    @property
    def label(self) -> str:
        return PLACE_LABELS[self.kind].format(self.name)


class Key(NamedTuple):
    """One column of the step table."""

    cause: Cause
    #: None in a run that does not train.
    phase: StepPhase | None
    place: Place | None = None
    #: Whether it follows the update of the step before, and so comes ahead of this step's collectives.
    is_left_over: bool = False

    def is_at(self, *kinds: PlaceKind) -> bool:
        return self.place is not None and self.place.kind in kinds
