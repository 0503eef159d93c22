"""Reading `--require "recall[melanoma]>=0.9"`. It is matched against a pattern, and never evaluated."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_fax import objectives
from lightning_fax._util.checks import UsageError, choice
from lightning_fax.objectives._constrained import NAMED, as_objective
from lightning_fax.objectives._floors import on_every_class
from lightning_fax.objectives._parts import Floor

_LONGEST = 500  # characters; the patterns are slow on a long text
_QUOTES = "'\u201c\u201d"  # those that cmd.exe passes on, and those of a word processor
_BOUND = re.compile(
    r"(?P<subject>.+)(?P<sign>[<>]=|[\u2264\u2265])\s*"
    r"(?P<number>\d+\.?\d*|\.\d+)\s*(?P<percent>%?)"
)
_GAP = re.compile(r"gap\s*\((?P<subject>.+)\)", re.IGNORECASE)
_SUBJECT = re.compile(r"(?P<rate>[\w -]+)(\[(?P<of>.+)\]\s*)?(@(?P<group>.+))?")
_RATES: dict[str, Any] = {
    "recall": objectives.Recall,
    "precision": objectives.Precision,
    "specificity": objectives.Specificity,
    "f1": objectives.FBeta,
    "coverage": None,  # it has a floor, but no objective of its own
}
_FLOORS = {
    "recall": objectives.RecallAtLeast,
    "precision": objectives.PrecisionAtLeast,
    "coverage": objectives.CoverageAtLeast,
}
_OBJECTIVES = [
    name for name, make in NAMED.items() if not isinstance(make(), objectives.Constrained)
]


@dataclass(frozen=True)
class Requirement:
    """A requirement as it was written, before the names of the classes are known.

    Attributes:
        rate: A rate of one class, such as "recall", or the name of an objective.
        of: The class in the brackets, if there is one.
        group: The group after the @, if there is one.
        gap: Whether the bound is on the difference between the groups.
        at_most: Whether the bound is a ceiling.
        bound: The level, from 0 to 1.
    """

    rate: str
    of: str | None
    group: str | None
    gap: bool
    at_most: bool
    bound: float

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        """Read the text of one `--require`.

        >>> Requirement.parse(" Recall[basal cell] @each >= 90%")
        Requirement(rate='recall', of='basal cell', group='each', gap=False, at_most=False, bound=0.9)
        """
        unreadable = UsageError(
            f"Cannot read `--require` {text[:80]!r}. Write a rate, >= or <=, and a number, as in "
            '"recall[cat]>=0.9" with the quotes, which keep the shell from taking the > for '
            "itself."
        )
        if len(text) > _LONGEST:
            raise unreadable
        whole = _BOUND.fullmatch(text.strip().strip(_QUOTES))
        if not whole:
            raise unreadable
        gap = _GAP.fullmatch(whole["subject"].strip())
        subject = _SUBJECT.fullmatch((gap or whole)["subject"].strip())
        if not subject:
            raise unreadable

        requirement = cls(
            rate=choice("rate", subject["rate"], [*_RATES, *_OBJECTIVES]),
            of=subject["of"] and subject["of"].strip(),
            group=subject["group"] and subject["group"].strip(),
            gap=bool(gap),
            at_most=whole["sign"] in ("<=", "\u2264"),
            bound=float(whole["number"]) / (100 if whole["percent"] else 1),
        )
        fault = requirement._fault()
        if fault:
            raise UsageError(f"`--require` {text!r}: {fault}.")
        return requirement

    def constraint(self, names: Sequence[str] | None, confidence: float | None) -> Floor:
        """Return the constraint that this stands for, on data whose classes have these names."""
        classes = self._class_among(names or ())
        if self._is_plain_floor:
            make = _FLOORS[self.rate]
            floor = make(self.bound, classes=classes, confidence=confidence, groups=self.group)
            # A class without samples must not drop out, or status 0 would vouch for it.
            return on_every_class(floor) if classes is None else floor
        objective = _RATES[self.rate](classes=classes) if self.rate in _RATES else self.rate
        if self.gap:
            return objectives.GapAtMost(objective, self.bound, confidence=confidence)
        kind = objectives.AtMost if self.at_most else objectives.AtLeast
        return kind(objective, self.bound, groups=self.group, confidence=confidence)

    def _class_among(self, names: Sequence[str]) -> int | str | None:
        """Return the class in the brackets. A number is an index, unless some classes have numbers as their names."""
        if self.of is None or self.of in names:
            return self.of
        if self.of.isdecimal() and not any(name.isdecimal() for name in names):
            return int(self.of)
        return self.of.strip("'\"")

    @property
    def _is_plain_floor(self) -> bool:
        return self.rate in _FLOORS and not self.at_most and not self.gap

    def _fault(self) -> str | None:
        """Return why the parts make no requirement together, or None if they do."""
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
    objective = as_objective(objective)
    if not floors:
        return objective
    if isinstance(objective, objectives.Constrained):
        return objectives.Constrained(objective.maximize, [*objective.subject_to, *floors])
    return objectives.Constrained(objective, floors)
