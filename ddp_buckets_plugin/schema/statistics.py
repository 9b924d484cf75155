"""Small types that several results use."""

from typing import Literal

from msgspec import Struct

Source = Literal["measured", "recorded", "derived", "predicted"]


class Spread(Struct, frozen=True, kw_only=True):
    count: int
    minimum: float
    lower_quartile: float
    median: float
    upper_quartile: float
    maximum: float


class Span(Struct, frozen=True):
    start_us: float
    end_us: float
