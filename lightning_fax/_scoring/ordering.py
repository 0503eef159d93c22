"""The one ordering of results."""

import math
from typing import Protocol

from lightning_fax.objectives._checks import TOLERANCE

WORST = (-math.inf, -math.inf)


class Result(Protocol):
    @property
    def value(self) -> float: ...

    @property
    def violation(self) -> float: ...


def rank_key(result: Result) -> tuple[float, float]:
    """Return a key that is higher for a better result: the least violation first, and then the highest value."""
    return rank_key_of(result.violation, result.value)


def rank_key_of(violation: float, value: float) -> tuple[float, float]:
    """Return ``rank_key`` for plain numbers. Differences that are only rounding count as ties, and NaN ranks last."""
    if not (math.isfinite(violation) and math.isfinite(value)):
        return WORST
    return -round(violation / TOLERANCE) * TOLERANCE, round(value, 12)
