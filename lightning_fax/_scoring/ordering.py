"""The one ordering of results."""

import math
from typing import Protocol

from lightning_fax._scoring.scores import Scores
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


def standing(scores: Scores) -> tuple[float, bool]:
    """Return a key that is higher for a better verdict: the levels' shortfall first, and then their margins.

    Coming nearer to a margin that is not reached counts for nothing, so nothing else is given up for it.
    """
    checks = scores.constraints
    shortfall = sum(max(-check.slack_of(check.observed), 0) for check in checks)
    if all(check.met for check in checks):
        shortfall = scores.violation  # that of a user's own objective
    return rank_key_of(shortfall, 0)[0], not scores.violation


def verdict_key(scores: Scores, optimism: float = 0.0) -> tuple[float, ...]:
    """Return a key that is higher for a better result: its ``standing``, then its value less ``optimism``."""
    return *standing(scores), rank_key_of(0, scores.value - optimism)[1]
