"""The four answers that open the Overview."""

from typing import Literal

from msgspec import Struct

from ddp_buckets_plugin.model.causes import Cause
from ddp_buckets_plugin.schema.findings import View


class Answer(Struct, frozen=True, kw_only=True):
    question: Literal["correct", "time", "memory", "change"]
    #: A few words, and a sentence or two.
    title: str
    detail: str
    #: "unknown" if the run's files cannot answer. "plain" is a fact that calls for nothing.
    mark: Literal["good", "plain", "unknown", "warning", "critical"] = "plain"
    #: The view that shows the evidence.
    view: View
    #: The first and the last step that it rests on.
    steps: tuple[int, int] | None = None
    #: The id of the finding that it repeats.
    finding: str | None = None
    #: The cause to point out there.
    cause: Cause | None = None
