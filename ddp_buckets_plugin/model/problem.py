"""Something wrong with a run's files, as opposed to its training."""

from msgspec import Struct


class Problem(Struct, frozen=True):
    id: str
    #: Path below the run's folder; None when no single file is at fault.
    file: str | None
    message: str
