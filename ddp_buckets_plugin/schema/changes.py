"""The ranked list of changes."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.model.units import format_time

View = Literal["buckets", "memory", "communication", "plan"]


class Change(Struct, frozen=True, kw_only=True):
    #: The id of the finding behind it; for DDP's own settings, ``bucket-cap`` or ``compression``.
    id: str = ""
    #: What to do, in a few words.
    action: str
    #: By how much it would shorten the mean step. The gains of several changes need not add up.
    gain_us: float
    uncertainty_us: float | None = None
    #: "at_most" if the gain takes for granted that the whole cost goes away, which the trace cannot show.
    certainty: Literal["likely", "at_most"] = "likely"
    code: str | None = None
    #: The view that shows the evidence.
    view: View = "plan"


def describe_gain(change: Change, step_us: float | None) -> str:
    share = f" ({min(change.gain_us / step_us, 1):.0%})" if step_us else ""
    return f"{'up to' if change.certainty == 'at_most' else 'about'} {format_time(change.gain_us)} a step{share}"
