"""Where things go in the drawings of a page. ``templates/charts.html`` draws them as inline SVG."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_fax._util.text import short_names

_MOST_WITH_COUNTS = 24  # with more classes, a square of the matrix has no room for its count
_LEAST_SPAN = 0.02  # of the vertical axis, or rounding errors would look like a trend
_LABEL_WIDTH = 30  # characters of a class's name in the matrix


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
        """Return one curve, on axes that just hold it. A flat one stays flat."""
        xs, ys = zip(*points, strict=True)
        y = Scale.around([*ys, min(ys) + _LEAST_SPAN])
        return cls({name: points}, Scale.around(xs), y, marked)


@dataclass(frozen=True)
class Square:
    """A count of the confusion matrix, as a mean where there are several seeds. ``total`` is that of its row."""

    count: float
    total: int

    @property
    def text(self) -> str:
        return f"{self.count:,.1f}".removesuffix(".0")

    @property
    def shade(self) -> float:
        """The opacity. The square root keeps a few mistakes visible."""
        return math.sqrt(self.count / self.total)


@dataclass(frozen=True)
class Matrix:
    """A confusion matrix. It is drawn as a table, so that the browser makes room for names in any script.

    Attributes:
        labels: The name of each row, and of each column.
        rows: The squares of each row, with None where the count is 0.
    """

    labels: list[str]
    rows: list[list[Square | None]]

    @classmethod
    def of(cls, confusion: Tensor, runs: int, names: Sequence[str], shown: list[int]) -> "Matrix":
        """Take the rows and columns of the classes ``shown``, from counts that add up ``runs`` seeds."""
        short = short_names(names, _LABEL_WIDTH)
        totals = (confusion[shown].sum(1) // runs).tolist()
        rows = [
            [Square(count / runs, total) if count else None for count in counts]
            for counts, total in zip(confusion[shown][:, shown].tolist(), totals, strict=True)
        ]
        return cls([short[k] for k in shown], rows)

    @property
    def has_counts(self) -> bool:
        """Whether the squares have room for their counts."""
        return len(self.labels) <= _MOST_WITH_COUNTS
