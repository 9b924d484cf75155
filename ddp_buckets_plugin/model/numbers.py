"""The numbers that people type, on a command line or in the tab."""

import math
from typing import Annotated, NamedTuple

import msgspec

#: Far above any real setting, and low enough that no product with a unit overflows.
LARGEST_SETTING = 1e9


class NumberRange(NamedTuple):
    lowest: float = 0
    highest: float = LARGEST_SETTING
    whole: bool = False
    #: Whether ``lowest`` itself is refused.
    above: bool = False

    def parse(self, text: str) -> float:
        """Raise ValueError with what was expected."""
        lowest = math.nextafter(self.lowest, math.inf) if self.above else self.lowest
        bounds = msgspec.Meta(ge=lowest, le=self.highest, multiple_of=1 if self.whole else None)
        try:
            number: float = msgspec.convert(float(text), Annotated[float, bounds])
        except (ValueError, msgspec.ValidationError):
            noun = "whole number" if self.whole else "number"
            start = f"above {self.lowest:,.0f}, up" if self.above else f"from {self.lowest:,.0f}"
            raise ValueError(f"a {noun} {start} to {self.highest:,.0f}, not {text!r}") from None
        return number
