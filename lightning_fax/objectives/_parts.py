"""What objectives and constraints have in common, and what a constraint measures."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._util.checks import UsageError, fraction
from lightning_fax.objectives._checks import FloorCheck, bound_label
from lightning_fax.objectives._classes import Selection, as_groups
from lightning_fax.objectives._facts import Facts

# A function that says how far the true values may lie below and above the observed ones. It takes
# the chance of an error on each side, and a factor on the size of the data.
Margins = Callable[[float, Tensor | float], tuple[Tensor, Tensor]]


class Part:
    """An objective or a constraint. Each says what it needs itself, and ``BoundObjective`` asks all parts."""

    @property
    def nested_parts(self) -> Sequence["Part"]:
        return ()

    @property
    def reads_matrices(self) -> bool:
        return False

    @property
    def reads_train_counts(self) -> bool:
        return False


def parts_of(part: Part) -> Iterator[Part]:
    """Yield an objective or a constraint, and then all that are inside it."""
    yield part
    for inner in part.nested_parts:
        yield from parts_of(inner)


@dataclass(frozen=True)
class Measured:
    """The values that one constraint limits. A search needs only those, so the rest is computed on request.

    Attributes:
        subjects: Gives each value's name, and whether there are samples to measure it on.
        values: The values in the last dimension, for one classifier or several.
        levels: The floor or the ceiling of each value.
        margins: Gives their distances to the ends of their confidence intervals.
        confidence: The confidence that the constraint asked for.
        at_most: Whether the levels are ceilings.
        labels: The class or label of each value, where each is about a single one.
        caution: The chance of an error is divided by this, where the bounds are approximate, or where a search can
            find a lucky value at many thresholds.
        perfect_trials: For floors on rates, how many independent samples each rate would have if it were perfect.
        tail: The chance of an error that each bound may have. ``Constrained`` sets it for all its constraints.
    """

    subjects: Callable[[], list[tuple[str, bool]]]
    values: Tensor
    levels: Tensor
    margins: Margins
    confidence: float | None
    at_most: bool = False
    labels: Tensor | None = None
    caution: float = 1.0
    perfect_trials: Callable[[], Tensor] | None = None
    tail: float = math.nan

    def observed_excess(self) -> Tensor:
        """Return by how much each observed value is on the wrong side of its level."""
        return self.values - self.levels if self.at_most else self.levels - self.values

    def excess(self) -> Tensor:
        """Return by how much each value misses what tuning aims for. It has the value's gradient.

        That is the level with its margin, unless it has no bound, or the rows are too few for even a perfect rate to
        confirm it.
        """
        if self.confidence is None:
            return self.observed_excess()
        excess = self._bound_excess(1.0)
        has_margin = ~excess.isnan()
        if self.perfect_trials is not None:
            has_margin = self._can_confirm(1.0)
        return excess.where(has_margin, self.observed_excess())

    def checks(self, rows: float | None) -> list[FloorCheck]:
        """Return a check for each value of one classifier. ``rows`` is the size of the data."""
        below, above = self.margins(self.tail, 1.0)
        intervals = torch.stack([self.values - below, self.values + above], -1)
        columns = self.values.tolist(), self.levels.tolist(), intervals.tolist()
        labels = [None] * len(self.levels) if self.labels is None else self.labels.tolist()
        checks = list(map(self._check, self.subjects(), labels, *columns))
        if rows is None or not any(check.is_unconfirmed for check in checks):
            return checks

        # Try from 1 to 100 times as much data, and take the least that confirms each value.
        growth = torch.logspace(0, 2, 100, dtype=self.values.dtype)[:, None]
        confirms = self._bound_excess(growth) <= 0
        if self.perfect_trials is not None:
            confirms = confirms.where(self._can_confirm(1.0), self._can_confirm(growth))
        needed = torch.where(confirms, growth * rows, torch.inf).amin(0)
        return list(map(FloorCheck.needing, checks, needed.tolist()))

    @torch.no_grad()
    def _can_confirm(self, growth: Tensor | float) -> Tensor:
        """Return whether the bound of a perfect rate would meet each level."""
        assert self.perfect_trials is not None
        return self.levels ** (self.perfect_trials() * growth) <= self.tail

    def _bound_excess(self, growth: Tensor | float) -> Tensor:
        with torch.no_grad():
            margin = self.margins(self.tail, growth)[self.at_most]
        return self.observed_excess() + margin

    def _check(
        self,
        subject: tuple[str, bool],
        label: int | None,
        observed: float,
        level: float,
        ends: list[float],
    ) -> FloorCheck:
        name, has_samples = subject
        has_interval = has_samples and all(map(math.isfinite, ends))
        confidence = None if any(map(math.isnan, ends)) else self.confidence
        name += bound_label(confidence, self.at_most)
        return FloorCheck(
            name if has_samples else f"{name} (no samples)",
            observed if confidence is None else ends[self.at_most],
            level,
            self.at_most,
            observed=observed,
            interval=(ends[0], ends[1]) if has_interval else None,
            confidence=confidence,
            label=label,
            has_samples=has_samples,
        )


class Floor(Part, ABC):
    """The base of the constraints."""

    groups: Sequence[int | str] | None = None
    confidence: float | None = None

    def __init__(self, groups: Selection | None, confidence: float | None) -> None:
        if confidence is not None and fraction("confidence", confidence) in (0, 1):
            raise UsageError(
                "`confidence` must lie strictly between 0 and 1, such as 0.95, but is "
                f"{confidence!r}."
            )
        self.groups = as_groups(groups)
        self.confidence = confidence

    @abstractmethod
    def measure(self, tally: Tally, facts: Facts) -> Measured:
        """Return the values that this constraint limits."""

    @property
    def needs_groups(self) -> bool:
        return self.groups is not None

    def _in_group(self, group: int, facts: Facts) -> str:
        """Return the words that name the group in a subject, such as " in north"."""
        if self.groups is None:
            return ""
        return f" in {facts.group_names[group]}" if facts.group_names else f" in group {group}"
