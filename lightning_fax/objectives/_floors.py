"""Floors on per-class rates, for use in ``Constrained``."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._util import rates
from lightning_fax._util.checks import UsageError, fraction
from lightning_fax.objectives._checks import NO_SAMPLES
from lightning_fax.objectives._classes import EACH, Classes, as_groups, as_selection
from lightning_fax.objectives._confidence import Measured, rate_margins

_SHARE_OF_PRIOR = 0.95  # the paper's coverage floor


class Floor(ABC):
    """The base of the constraints."""

    groups: Sequence[int | str] | None = None
    confidence: float | None = None

    @abstractmethod
    def _measure(self, tally: Tally, classes: Classes) -> Measured: ...

    @property
    def _needs_groups(self) -> bool:
        return self.groups is not None

    @property
    def _reads_matrices(self) -> bool:
        return False

    @abstractmethod
    def _set_level(self, level: float) -> None:
        """Change the floor or the ceiling."""

    def _set_confidence(self, confidence: float | None) -> None:
        if confidence is not None and fraction("confidence", confidence) in (0, 1):
            raise UsageError(
                f"`confidence` must lie strictly between 0 and 1, such as 0.95, but is {confidence!r}."
            )
        self.confidence = confidence

    def _scope(self, tally: Tally, classes: Classes) -> Tally:
        """Return the tally of all samples as one group, or of each of the user's groups."""
        return tally.pooled() if self.groups is None else tally.by_group(classes.overlap)

    def _within(self, group: int, classes: Classes) -> str:
        return "" if self.groups is None else f" in {classes.group_name(group)}"


class _RateFloor(Floor):
    _rate_name: ClassVar[str]

    def __init__(
        self,
        floor: float,
        *,
        classes: int | str | Sequence[int | str] | None = None,
        confidence: float | None = None,
        groups: int | str | Sequence[int | str] | None = None,
    ) -> None:
        self.floor = fraction("floor", floor)
        self.classes, self.groups = as_selection("classes", classes), as_groups(groups)
        self._set_confidence(confidence)

    @abstractmethod
    def _rate(self, tally: Tally) -> Tensor:
        """Return each cell's rate."""

    @abstractmethod
    def _trials(self, tally: Tally, classes: Classes) -> Tensor:
        """Return how many independent samples each cell's rate is taken over."""

    def _set_level(self, level: float) -> None:
        self.floor = fraction("floor", level)

    def _floors(self, tally: Tally) -> Tensor:
        return torch.full_like(tally.support, self.floor)

    def _unmeasured(self, tally: Tally) -> Tensor:
        return tally.support == 0

    def _measure(self, tally: Tally, classes: Classes) -> Measured:
        tally = self._scope(tally, classes)
        groups, chosen = self._cells(tally, classes).nonzero().T
        values = self._rate(tally)[..., groups, chosen]

        def margins(tail: float, growth: Tensor | float) -> tuple[Tensor, Tensor]:
            return rate_margins(
                values, self._trials(tally, classes)[..., groups, chosen] * growth, tail
            )

        def names() -> list[str]:
            cells = zip(
                groups.tolist(),
                chosen.tolist(),
                self._unmeasured(tally)[groups, chosen].tolist(),
                strict=True,
            )
            return [
                self._name(classes.name(k) + self._within(g, classes)) + NO_SAMPLES * none
                for g, k, none in cells
            ]

        return Measured(
            names,
            values,
            self._floors(tally)[groups, chosen],
            margins,
            self.confidence,
            labels=chosen,
        )

    def _cells(self, tally: Tally, classes: Classes) -> Tensor:
        """Flag the chosen cells that have samples. What is named and has none stays in, so that it shows as missed."""
        wanted = torch.zeros_like(tally.support, dtype=torch.bool)
        columns = (
            slice(None) if self.classes is None else classes.indices(self.classes, tally.size)
        )
        wanted[:, columns] = True
        if self.groups is not None:
            wanted[
                sorted({*range(len(wanted))} - {*classes.groups(self.groups, tally.support)})
            ] = False
        cells = wanted & (tally.support > 0)
        if self.classes is not None:
            cells |= wanted & ~cells.any(0)
        if self.groups not in (None, EACH):
            cells |= wanted & ~cells.any(1, keepdim=True)
        return cells

    def _name(self, subject: str) -> str:
        return f"{self._rate_name} of {subject}"


class RecallAtLeast(_RateFloor):
    """A constraint for ``Constrained``: the recall of each chosen class must reach a floor.

    Args:
        floor: The least recall, from 0 to 1.
        classes: The classes, by index or name. By default, every class that has samples.
        confidence: How sure you want to be that the floor holds on new data, such as 0.95. The lower end of the
            recall's confidence interval must then reach it. Without this, a floor that is only just met on validation
            data is missed on new data about half the time.
        groups: "each", or the names of some groups. The floor then applies within each of them, and not to all samples
            together.

    Raises:
        ValueError: If ``floor`` is outside [0, 1], or ``confidence`` is not strictly between 0 and 1.

    Examples:
        >>> from lightning_fax.objectives import Constrained
        >>> objective = Constrained("accuracy", [RecallAtLeast(0.9, classes=1)])
        >>> objective.violation(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.4000)
    """

    _rate_name = "recall"

    def _rate(self, tally: Tally) -> Tensor:
        return tally.recall

    def _trials(self, tally: Tally, classes: Classes) -> Tensor:
        return classes.trials(tally)


class PrecisionAtLeast(_RateFloor):
    """A constraint for ``Constrained``: the precision of each chosen class must reach a floor.

    Args:
        floor: The least precision, from 0 to 1. A class that is never predicted has a precision of 0.
        classes: As in ``RecallAtLeast``.
        confidence: As in ``RecallAtLeast``.
        groups: As in ``RecallAtLeast``.

    Raises:
        ValueError: If ``floor`` is outside [0, 1], or ``confidence`` is not strictly between 0 and 1.

    Examples:
        >>> from lightning_fax.objectives import Constrained
        >>> objective = Constrained("accuracy", [PrecisionAtLeast(0.5)])
        >>> objective.violation(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.1667)
    """

    _rate_name = "precision"

    def _rate(self, tally: Tally) -> Tensor:
        return rates.ratio(tally.hits, tally.predicted)

    def _trials(self, tally: Tally, classes: Classes) -> Tensor:
        """The hits belong together as the class's own rows do, and the false alarms as the other classes' do."""
        own, squared = classes.rows_per_sample(tally), tally.squared or tally
        rows = own * tally.support
        others = rates.ratio(
            rows.sum(1, keepdim=True) - rows, tally.support.sum(1, keepdim=True) - tally.support
        )
        others = others if tally.known is None else torch.full_like(others, classes.negatives)
        spread = squared.hits * own + (squared.predicted - squared.hits) * others
        return (
            rates.ratio(tally.predicted**2, spread * classes.across_classes)
            * classes.known_sample_size
        )


class CoverageAtLeast(_RateFloor):
    """A constraint for ``Constrained``: each chosen class must get at least some share of the predictions.

    Args:
        floor: The least share. By default, 0.95 times the class's share of the samples.
        classes: As in ``RecallAtLeast``.
        confidence: As in ``RecallAtLeast``.
        groups: As in ``RecallAtLeast``.
        head_tail: Put the floor on two means instead: that of the tail classes and that of the others. The tail is
            ``classes``, or else the rarest tenth by training count.

    Raises:
        ValueError: If ``floor`` is outside [0, 1], or ``confidence`` is not strictly between 0 and 1.

    Examples:
        >>> from lightning_fax.objectives import Constrained
        >>> objective = Constrained("accuracy", [CoverageAtLeast(0.4)])
        >>> objective.violation(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.1000)
    """

    _rate_name = "coverage"

    def __init__(
        self,
        floor: float | None = None,
        *,
        classes: int | str | Sequence[int | str] | None = None,
        confidence: float | None = None,
        groups: int | str | Sequence[int | str] | None = None,
        head_tail: bool = False,
    ) -> None:
        share = _SHARE_OF_PRIOR if floor is None else floor
        super().__init__(share, classes=classes, confidence=confidence, groups=groups)
        self._relative, self.head_tail = floor is None, head_tail

    def _rate(self, tally: Tally) -> Tensor:
        return rates.ratio(tally.predicted, tally.support.sum(1, keepdim=True).detach())

    def _trials(self, tally: Tally, classes: Classes) -> Tensor:
        return classes.group_trials(tally).expand_as(tally.support)

    def _set_level(self, level: float) -> None:
        super()._set_level(level)
        self._relative = False

    def _unmeasured(self, tally: Tally) -> Tensor:
        return (tally.support.sum(1, keepdim=True) == 0).expand_as(tally.support)

    def _floors(self, tally: Tally) -> Tensor:
        if not self._relative:
            return super()._floors(tally)
        return self.floor * rates.ratio(tally.support, tally.support.sum(1, keepdim=True)).detach()

    def _measure(self, tally: Tally, classes: Classes) -> Measured:
        if not self.head_tail:
            return super()._measure(tally, classes)
        tally = self._scope(tally, classes)
        groups = classes.groups(self.groups or EACH, tally.support)
        parts = classes.head_and_tail(self.classes, tally.support).to(tally.support).T
        totals, sizes = (
            (self._rate(tally) @ parts)[..., groups, :].flatten(-2),
            parts.sum(0).repeat(len(groups)),
        )

        def margins(tail: float, growth: Tensor | float) -> tuple[Tensor, Tensor]:
            trials = classes.group_trials(tally)[groups].expand(-1, 2).flatten()
            below, above = rate_margins(totals, trials * growth, tail)
            return rates.ratio(below, sizes), rates.ratio(above, sizes)

        return Measured(
            lambda: [
                self._name(part + self._within(g, classes))
                for g in groups
                for part in ("the head", "the tail")
            ],
            rates.ratio(totals, sizes),
            rates.ratio((self._floors(tally) @ parts)[groups].flatten(), sizes),
            margins,
            self.confidence,
        )
