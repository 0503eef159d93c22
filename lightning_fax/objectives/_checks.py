"""The verdict on one requirement."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, Self

from lightning_fax._util.text import plain

TOLERANCE = 1e-9  # a violation below this is rounding
DEFAULT_CONFIDENCE = 0.95

Verdict = Literal["holds", "not confirmed", "missed"]


@dataclass(frozen=True)
class FloorCheck:
    """One constrained value, such as the recall of "cat", against the level that is required of it.

    Attributes:
        name: What ``value`` is.
        value: The number that must reach ``floor``. It is ``bound`` if the constraint has a ``confidence``, and
            otherwise ``observed``.
        floor: The required level.
        at_most: Whether that level is a ceiling.
        observed: The value on this data.
        interval: Its lower and its upper confidence bound. Each is one-sided, and allows for rows that belong together
            and for any tuning on them. It is None for a function with no gradient, and in results that were stored
            without one.
        confidence: The confidence that the constraint asked for. Without one, the bounds are at 95%.
        rows_needed: For a requirement that is not confirmed, about how many rows in all it would take, if the observed
            value stayed the same. Where even a perfect score could not confirm it on these rows, it is the fewest rows
            on which one could. It is None where 100 times the data would not be enough.
        label: The index of the class or label, where the value is about a single one.
        on_test_data: Whether the requirement is judged by the observed value alone, as it is on test data.
        has_samples: Whether the data has any of the samples that the value is about.
        observed_is_bound: Whether a stored result has only the confidence bound, which then stands in ``observed``.
    """

    name: str
    value: float
    floor: float
    at_most: bool = False
    _: KW_ONLY
    observed: float
    interval: tuple[float, float] | None = None
    confidence: float | None = None
    rows_needed: int | None = None
    label: int | None = None
    on_test_data: bool = False
    has_samples: bool = True
    observed_is_bound: bool = False

    @property
    def subject(self) -> str:
        """What ``observed`` is, such as "recall of cat"."""
        return self.name.replace(bound_label(self.confidence, self.at_most), "")

    @property
    def bound(self) -> float | None:
        """The end of ``interval`` that faces the required level."""
        return None if self.interval is None else self.interval[self.at_most]

    @property
    def slack(self) -> float:
        """How far ``value`` is on the right side of the required level."""
        return self.slack_of(self.value)

    @property
    def met(self) -> bool:
        """Whether the constraint is satisfied as it was written, with its ``confidence`` if it has one."""
        return self.slack > -TOLERANCE

    @property
    def verdict(self) -> Verdict:
        """One of "holds" (the bound meets the level), "not confirmed" (only the observed value does) and "missed"."""
        if self.slack_of(self.observed) <= -TOLERANCE:
            return "missed"
        confirmed = self.bound is not None and self.slack_of(self.bound) > -TOLERANCE
        if confirmed or self.on_test_data or self.observed_is_bound:
            return "holds"
        return "not confirmed"

    @property
    def is_unconfirmed(self) -> bool:
        return self.verdict == "not confirmed"

    def slack_of(self, value: float) -> float:
        return self.floor - value if self.at_most else value - self.floor

    def needing(self, rows: float) -> Self:
        """Return this check with ``rows_needed``, rounded up to two digits, if it is not confirmed."""
        if not self.is_unconfirmed or not math.isfinite(rows):
            return self
        digits = len(str(int(rows)))
        step = 10 ** max(digits - 2, 0)
        return replace(self, rows_needed=math.ceil(rows / step) * step)

    def as_test_data(self) -> Self:
        """Return this check, judged by the observed value alone."""
        return replace(self, rows_needed=None, on_test_data=True)

    def shown(self, digits: int = 4) -> str:
        """Return the observed value as text."""
        return f"{self.observed:.{digits}f}" if self.has_samples else "unknown"

    def sentence(self, digits: int = 3) -> str:
        """Say what was observed, what was required, and the verdict. The caller names the data."""
        limit, side = ("at most", "high") if self.at_most else ("at least", "low")
        text = (
            f"{plain(self.subject, 80)} is {self.shown(digits)}, against {limit} "
            f"{self.floor:.{digits}f}: {self.verdict}"
        )
        if not self.is_unconfirmed or self.bound is None:
            return text
        doubt = f"it may be as {side} as {self.bound:.{digits}f}"
        if self.rows_needed:
            doubt += f"; confirming it would take about {self.rows_needed:,} rows in all"
        return f"{text} ({doubt})"


def bound_label(confidence: float | None, at_most: bool) -> str:
    """Return what follows the subject in the name of a check whose value is a confidence bound."""
    if confidence is None:
        return ""
    return f" ({'high' if at_most else 'low'} end, {confidence * 100:g}%)"
