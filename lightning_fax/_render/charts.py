"""Where things go in the drawings of a page. ``templates/charts.html`` draws them as inline SVG."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_fax._util.text import short_names

_MOST_WITH_COUNTS = 24  # with more classes, a square of the matrix has no room for its count
_MATRIX_WIDTH = 920  # pixels


@dataclass(frozen=True)
class Scale:
    """The range of values that an axis shows."""

    low: float = 0.0
    high: float = 1.0

    @classmethod
    def around(cls, values: Collection[float]) -> "Scale":
        """Return the narrowest scale that holds ``values``."""
        return cls(min(values), max(values))

    def place(self, value: float, start: float, end: float) -> float:
        """Return the position of ``value`` on an axis that is drawn from ``start`` to ``end``."""
        share = (value - self.low) / ((self.high - self.low) or 1)
        return start + share * (end - start)

    def ticks(self, count: int) -> list[float]:
        """Return evenly spaced values, from the lowest to the highest."""
        return [self.low + (self.high - self.low) * k / (count - 1) for k in range(count)]


@dataclass(frozen=True)
class Dot:
    """A value on its interval, with a ring where it was before. A value of NaN is not drawn."""

    value: float
    ends: Sequence[float]
    before: float = math.nan
    scale: Scale = Scale()

    def percent(self, value: float) -> str | None:
        """Return the horizontal position of a value, or None for NaN."""
        return None if math.isnan(value) else f"{self.scale.place(value, 3, 97):.1f}%"


@dataclass(frozen=True)
class Lines:
    """Up to three named curves through points (x, y). ``marked`` is an x to draw a dashed line at."""

    curves: Mapping[str, Sequence[Sequence[float]]]
    x: Scale = Scale()
    y: Scale = Scale()
    marked: float | None = None

    @classmethod
    def around(cls, name: str, points: Sequence[Sequence[float]], marked: float | None) -> "Lines":
        """Return one curve, on axes that just hold it."""
        xs, ys = zip(*points, strict=True)
        return cls({name: points}, Scale.around(xs), Scale.around(ys), marked)


@dataclass(frozen=True)
class Square:
    """A non-zero count of the confusion matrix. ``total`` is the sum of its whole row."""

    row: int
    column: int
    count: int
    total: int

    @property
    def shade(self) -> float:
        """The opacity. The square root keeps a few mistakes visible."""
        return math.sqrt(self.count / self.total)


@dataclass(frozen=True)
class Matrix:
    """The layout of a confusion matrix, in pixels.

    Attributes:
        labels: The name of each row, and of each column.
        squares: The non-zero counts.
        font: The size of the labels.
        margin: The room for the labels, to the left and above.
        side: The side of a square.
        has_counts: Whether the squares have room for their counts.
    """

    labels: list[str]
    squares: list[Square]
    font: float
    margin: float
    side: float
    has_counts: bool

    @classmethod
    def of(cls, confusion: Tensor, names: Sequence[str], shown: list[int]) -> "Matrix":
        """Lay out the rows and columns of the classes ``shown``."""
        short = short_names(names, 26)
        labels = [short[k] for k in shown]
        totals = confusion[shown].sum(1).tolist()
        squares = [
            Square(row, column, count, totals[row])
            for row, counts in enumerate(confusion[shown][:, shown].tolist())
            for column, count in enumerate(counts)
            if count
        ]
        has_counts = len(shown) <= _MOST_WITH_COUNTS
        font = 13.0 if has_counts else max(7.5, min(11, 620 / len(shown)))
        margin = 0.6 * font * max(map(len, labels)) + 30
        side = min(46.0, (_MATRIX_WIDTH - margin) / len(shown))
        return cls(labels, squares, min(font, side), margin, side, has_counts)
