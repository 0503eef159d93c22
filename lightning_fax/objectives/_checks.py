"""The verdict on one requirement."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from lightning_fax._util.text import plain

TOLERANCE = 1e-9  # a violation below this is rounding
DEFAULT_CONFIDENCE = 0.95
NO_SAMPLES = " (no samples)"  # ends the name of a requirement whose rate cannot be measured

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
        interval: Its confidence interval, which allows for rows that belong together and for any tuning on them.
            It is None for a function with no gradient, and in reports of format versions 1 and 2.
        confidence: The confidence that the constraint asked for. Without one, ``interval`` is at 95%.
        rows_needed: For a requirement that is not confirmed, about how many rows in all would confirm it, if the
            observed value stayed the same. It is None where 100 times the data would not be enough.
        on_test_data: Whether the requirement is judged by the observed value alone, as it is on test data.
    """

    name: str
    value: float
    floor: float
    at_most: bool = False
    observed: float = field(default=math.nan, kw_only=True)
    interval: tuple[float, float] | None = field(default=None, kw_only=True)
    confidence: float | None = field(default=None, kw_only=True)
    rows_needed: int | None = field(default=None, kw_only=True)
    on_test_data: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if math.isnan(
            self.observed
        ):  # format versions 1 and 2 have only the number that `name` describes
            object.__setattr__(self, "observed", self.value)
        if self.interval is not None:
            object.__setattr__(self, "interval", tuple(self.interval))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__post_init__()

    @classmethod
    def of(
        cls,
        subject: str,
        observed: float,
        ends: list[float],
        floor: float,
        at_most: bool,
        confidence: float | None,
    ) -> Self:
        """Return the check of an observed value with its interval."""
        unknown = subject.endswith(NO_SAMPLES)
        return cls(
            subject.removesuffix(NO_SAMPLES)
            + _bound_label(confidence, at_most)
            + NO_SAMPLES * unknown,
            observed if confidence is None else ends[at_most],
            floor,
            at_most,
            observed=observed,
            interval=(ends[0], ends[1]) if all(map(math.isfinite, ends)) and not unknown else None,
            confidence=confidence,
        )

    @property
    def subject(self) -> str:
        """What ``observed`` is, such as "recall of cat"."""
        return self.name.replace(_bound_label(self.confidence, self.at_most), "")

    @property
    def bound(self) -> float | None:
        """The end of ``interval`` that faces the required level."""
        return None if self.interval is None else self.interval[self.at_most]

    @property
    def slack(self) -> float:
        """How far ``value`` is on the right side of the required level."""
        return self._slack_of(self.value)

    @property
    def met(self) -> bool:
        """Whether the constraint is satisfied as it was written, with its ``confidence`` if it has one."""
        return self.slack > -TOLERANCE

    @property
    def verdict(self) -> Verdict:
        """One of "holds" (the bound meets the level), "not confirmed" (only the observed value does) and "missed"."""
        if self._slack_of(self.observed) <= -TOLERANCE:
            return "missed"
        if (
            self.bound is None
        ):  # in format versions 1 and 2, the name tells whether the value is a bound
            confirmed = self.name.endswith("%)") and " (low end, " in self.name
        else:
            confirmed = self._slack_of(self.bound) > -TOLERANCE
        return "holds" if confirmed or self.on_test_data else "not confirmed"

    @property
    def _is_unconfirmed(self) -> bool:
        return self.verdict == "not confirmed"

    def _slack_of(self, value: float) -> float:
        return self.floor - value if self.at_most else value - self.floor

    def _needing(self, rows: float) -> Self:
        """Return a copy with ``rows_needed``, rounded up to two digits."""
        if not self._is_unconfirmed or not math.isfinite(rows):
            return self
        step = 10 ** max(len(str(int(rows))) - 2, 0)
        return replace(self, rows_needed=math.ceil(rows / step) * step)

    def _as_test_data(self) -> Self:
        return replace(
            self, name=self.subject, value=self.observed, rows_needed=None, on_test_data=True
        )

    def _shown(self, digits: int = 4) -> str:
        return "unknown" if self.name.endswith(NO_SAMPLES) else f"{self.observed:.{digits}f}"

    def _sentence(self, digits: int = 3) -> str:
        """Say what was observed, what was required, and the verdict. The caller names the data."""
        text = f"{plain(self.subject, 80)} is {self._shown(digits)}, against {'at most' if self.at_most else 'at least'} "
        text += f"{self.floor:.{digits}f}: {self.verdict}"
        if not self._is_unconfirmed or self.bound is None:
            return text
        remedy = (
            f"; about {self.rows_needed:,} rows in all would confirm it"
            if self.rows_needed
            else ""
        )
        return f"{text} (it may be as {'high' if self.at_most else 'low'} as {self.bound:.{digits}f}{remedy})"


def _bound_label(confidence: float | None, at_most: bool) -> str:
    return (
        ""
        if confidence is None
        else f" ({'high' if at_most else 'low'} end, {confidence * 100:g}%)"
    )
