"""Small types that several results use."""

from typing import Literal

from msgspec import Struct

Source = Literal["measured", "recorded", "derived", "predicted"]


class Span(Struct, frozen=True):
    start_us: float
    end_us: float
