"""The ranges of narrow floating-point formats."""

import math
from typing import NamedTuple


class Limits(NamedTuple):
    """Under round-to-nearest-even, magnitudes up to `flushed` become zero and those from `overflowed` do not fit."""

    flushed: float
    overflowed: float


FORMATS = {
    "fp16": Limits(2.0**-25, 65520.0),
    "e4m3": Limits(2.0**-10, math.nextafter(464.0, math.inf)),  # 464 itself is a tie, and rounds down to 448
    "e5m2": Limits(2.0**-17, 61440.0),
}
