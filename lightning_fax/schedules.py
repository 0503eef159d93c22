"""Schedules for FaX. A schedule says how much of the full input the model sees at each point of training.

It is called with the run's progress, from 0 to 1, and returns alpha: 0 for focused inputs only, and 1 for full inputs
only. Give one to ``AlphaScheduler``. Any function from progress to alpha works too.
"""

from collections.abc import Sequence
from itertools import pairwise

from lightning_fax._util.checks import UsageError, fraction

__all__ = ["Constant", "Linear", "PiecewiseLinear", "Step"]


class Linear:
    """Move alpha at an even pace from ``start`` to ``end``. This is the FaX paper's default.

    Args:
        start: Alpha at progress 0.
        end: Alpha at progress 1 and later.

    Raises:
        ValueError: If ``start`` or ``end`` is not a number from 0 to 1.

    Examples:
        >>> Linear()(0.25)
        0.25
    """

    def __init__(self, start: float = 0.0, end: float = 1.0) -> None:
        self.start = fraction("start", start)
        self.end = fraction("end", end)

    def __call__(self, progress: float) -> float:
        return _between(self.start, self.end, progress)

    def __repr__(self) -> str:
        return f"Linear(start={self.start}, end={self.end})"


class Constant:
    """Keep alpha the same for the whole run.

    Args:
        value: Alpha. With 0 the model trains on focused inputs only, and 1 is plain training.

    Raises:
        ValueError: If ``value`` is not a number from 0 to 1.

    Examples:
        >>> Constant(0)(0.9)
        0.0
    """

    def __init__(self, value: float) -> None:
        self.value = fraction("value", value)

    def __call__(self, progress: float) -> float:
        return self.value

    def __repr__(self) -> str:
        return f"Constant({self.value})"


class Step:
    """Train on focused inputs only, and then raise alpha in one jump.

    Args:
        at: The progress at which alpha jumps. Before it, alpha is 0.
        value: Alpha from then on.

    Raises:
        ValueError: If ``at`` or ``value`` is not a number from 0 to 1.

    Examples:
        >>> Step(0.5)(0.49), Step(0.5)(0.5)
        (0.0, 1.0)
    """

    def __init__(self, at: float, value: float = 1.0) -> None:
        self.at = fraction("at", at)
        self.value = fraction("value", value)

    def __call__(self, progress: float) -> float:
        return self.value if progress >= self.at else 0.0

    def __repr__(self) -> str:
        return f"Step(at={self.at}, value={self.value})"


class PiecewiseLinear:
    """Move alpha along straight lines between given points.

    The line starts at (0, 0) and ends at (1, 1), unless a point gives another alpha at progress 0 or 1.

    Args:
        points: Pairs of (progress, alpha), in order of increasing progress.

    Raises:
        ValueError: If there is no point, a point is not a pair of numbers from 0 to 1, or the progress does not rise
            from each point to the next.

    Examples:
        >>> PiecewiseLinear([(0.8, 0.5)])(0.4)
        0.25
    """

    def __init__(self, points: Sequence[Sequence[float]]) -> None:
        are_pairs = [isinstance(point, Sequence) and len(point) == 2 for point in points]
        if not are_pairs or not all(are_pairs):
            raise UsageError(
                "`points` must hold pairs (progress, alpha), such as [(0.8, 0.5)], but is "
                f"{points!r}."
            )
        given = [
            (fraction("a point's progress", at), fraction("a point's alpha", alpha))
            for at, alpha in points
        ]
        if any(left >= right for (left, _), (right, _) in pairwise(given)):
            raise UsageError(
                f"`points` must be in order of strictly increasing progress, but is {points!r}."
            )
        with_ends = {0.0: 0.0, 1.0: 1.0} | dict(given)
        self.points = tuple(sorted(with_ends.items()))

    def __call__(self, progress: float) -> float:
        for (left, low), (right, high) in pairwise(self.points):
            if progress < right:
                return _between(low, high, (progress - left) / (right - left))
        return self.points[-1][1]

    def __repr__(self) -> str:
        return f"PiecewiseLinear({list(self.points)})"


def _between(start: float, end: float, share: float) -> float:
    return end if share >= 1 else start + (end - start) * share
