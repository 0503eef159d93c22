"""Reading `--require "recall[melanoma]>=0.9"`. It is matched against a pattern, and never evaluated."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_fax import objectives
from lightning_fax._util.checks import UsageError, choice
from lightning_fax.objectives._constrained import NAMED, as_objective
from lightning_fax.objectives._floors import Floor

_LONGEST = 500
_BOUND = re.compile(
    r"(?P<subject>.+)(?P<sign>[<>]=|[\u2264\u2265])\s*(?P<number>\d+\.?\d*|\.\d+)\s*(?P<percent>%?)"
)
_GAP = re.compile(r"gap\s*\((?P<subject>.+)\)", re.IGNORECASE)
_SUBJECT = re.compile(r"(?P<rate>[\w -]+)(\[(?P<of>.+)\]\s*)?(@(?P<group>.+))?")
_RATES: dict[str, Any] = {
    "recall": objectives.Recall,
    "precision": objectives.Precision,
    "specificity": objectives.Specificity,
    "f1": objectives.FBeta,
    "coverage": None,
}
_FLOORS = {
    "recall": objectives.RecallAtLeast,
    "precision": objectives.PrecisionAtLeast,
    "coverage": objectives.CoverageAtLeast,
}
_WHOLE = [name for name, make in NAMED.items() if not isinstance(make(), objectives.Constrained)]


@dataclass(frozen=True)
class Requirement:
    rate: str
    of: str | None
    group: str | None
    gap: bool
    at_most: bool
    bound: float

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        """
        >>> Requirement.parse(" Recall[basal cell] @each >= 90%")
        Requirement(rate='recall', of='basal cell', group='each', gap=False, at_most=False, bound=0.9)
        """
        whole = (
            _BOUND.fullmatch(text.strip().strip("'\u201c\u201d"))
            if len(text) <= _LONGEST
            else None
        )
        gap = whole and _GAP.fullmatch(whole["subject"].strip())
        subject = whole and _SUBJECT.fullmatch((gap or whole)["subject"].strip())
        if not whole or not subject:
            raise UsageError(
                f"Cannot read `--require` {text[:80]!r}. Write a rate, >= or <=, and a number, as in "
                '"recall[cat]>=0.9" with the quotes, which keep the shell from taking the > for itself.'
            )
        found = cls(
            choice("rate", subject["rate"], [*_RATES, *_WHOLE]),
            subject["of"] and subject["of"].strip(),
            subject["group"] and subject["group"].strip(),
            bool(gap),
            whole["sign"] in ("<=", "\u2264"),
            float(whole["number"]) / (100 if whole["percent"] else 1),
        )
        if fault := found._fault():
            raise UsageError(f"`--require` {text!r}: {fault}.")
        return found

    def constraint(self, names: Sequence[str] | None, confidence: float | None) -> Floor:
        """A number in the brackets is an index, unless classes have numbers as their names."""
        of: int | str | None = self.of
        if self.of is not None and self.of not in (names or ()):
            of = (
                int(self.of)
                if self.of.isdecimal() and not any(map(str.isdecimal, names or ()))
                else self.of.strip("'\"")
            )
        if self._is_plain_floor:
            return _FLOORS[self.rate](
                self.bound, classes=of, confidence=confidence, groups=self.group
            )
        objective = _RATES[self.rate](classes=of) if self.rate in _RATES else self.rate
        if self.gap:
            return objectives.GapAtMost(objective, self.bound, confidence=confidence)
        kind = objectives.AtMost if self.at_most else objectives.AtLeast
        return kind(objective, self.bound, groups=self.group, confidence=confidence)

    @property
    def _is_plain_floor(self) -> bool:
        return self.rate in _FLOORS and not self.at_most and not self.gap

    def _fault(self) -> str | None:
        if self.bound > 1:
            return "a rate is at most 1, so write 0.9 or 90%"
        if self.gap and (self.group or not self.at_most):
            return (
                "a gap is taken between all groups and has a ceiling, as in gap(recall[cat])<=0.05"
            )
        if self.of is not None and self.rate not in _RATES:
            return f"{self.rate} is taken over all classes. For one class, use {', '.join(_RATES)}"
        if self.rate == "coverage" and not self._is_plain_floor:
            return "coverage can only have a floor, as in coverage[cat]>=0.1"
        if self.of is None and self.rate in _RATES and not self._is_plain_floor:
            return f"name the class, as in {self.rate}[cat]"
        return None


def constrained(objective: Any, floors: Sequence[Floor]) -> objectives.Objective:
    """Return ``objective`` under ``floors``, and under any that it has already."""
    resolved = as_objective(objective)
    if isinstance(resolved, objectives.Constrained):
        return (
            objectives.Constrained(resolved.maximize, [*resolved.subject_to, *floors])
            if floors
            else resolved
        )
    return objectives.Constrained(resolved, floors) if floors else resolved
