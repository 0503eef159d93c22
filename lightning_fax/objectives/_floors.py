"""Floors on per-class rates, for use in ``Constrained``."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_fax._core import rates
from lightning_fax._core.checks import UsageError, fraction
from lightning_fax.objectives._base import NO_SAMPLES
from lightning_fax.objectives._classes import EACH, Classes, as_groups, as_selection
from lightning_fax.objectives._tally import Tally

_SHARE_OF_PRIOR = 0.95  # the paper's coverage floor


class Measured(NamedTuple):
    """Constrained values, in the last dimension, and their bounds. Only reports need the names."""

    names: Callable[[], list[str]]
    values: Tensor
    floors: Tensor
    at_most: bool = False

    @property
    def excess(self) -> Tensor:
        return self.values - self.floors if self.at_most else self.floors - self.values


class Floor(ABC):
    """The base of the constraints."""

    groups: Sequence[int | str] | None = None

    @abstractmethod
    def _measure(self, tally: Tally, classes: Classes) -> Measured: ...

    @property
    def _needs_groups(self) -> bool:
        return self.groups is not None

    @property
    def _reads_matrices(self) -> bool:
        return False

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
        if confidence is not None and fraction("confidence", confidence) in (0, 1):
            raise UsageError(f"`confidence` must lie strictly between 0 and 1, such as 0.95, but is {confidence!r}.")
        self.confidence = confidence

    @abstractmethod
    def _rate(self, tally: Tally) -> tuple[Tensor, Tensor]:
        """Return each cell's rate, and the share of the samples that it is taken over."""

    def _floors(self, tally: Tally) -> Tensor:
        return torch.full_like(tally.support, self.floor)

    def _unmeasured(self, tally: Tally) -> Tensor:
        return tally.support == 0

    def _measure(self, tally: Tally, classes: Classes) -> Measured:
        tally = tally.pooled() if self.groups is None else tally
        groups, chosen = self._cells(tally, classes).nonzero().T
        values = self._held(self._rate(tally)[0], tally, classes)

        def names() -> list[str]:
            cells = zip(groups.tolist(), chosen.tolist(), self._unmeasured(tally)[groups, chosen].tolist(), strict=True)
            return [self._name(classes.name(k) + self._within(g, classes)) + NO_SAMPLES * none for g, k, none in cells]

        return Measured(names, values[..., groups, chosen], self._floors(tally)[groups, chosen])

    def _cells(self, tally: Tally, classes: Classes) -> Tensor:
        """Flag the chosen cells that have samples. What is named and has none stays in, so that it shows as broken."""
        wanted = torch.zeros_like(tally.support, dtype=torch.bool)
        columns = slice(None) if self.classes is None else classes.indices(self.classes, tally.size)
        wanted[:, columns] = True
        if self.groups is not None:
            wanted[sorted({*range(len(wanted))} - {*classes.groups(self.groups, tally.support)})] = False
        cells = wanted & (tally.support > 0)
        if self.classes is not None:
            cells |= wanted & ~cells.any(0)
        if self.groups not in (None, EACH):
            cells |= wanted & ~cells.any(1, keepdim=True)
        return cells

    def _held(self, rate: Tensor, tally: Tally, classes: Classes) -> Tensor:
        """Return the value that must reach the floor. It keeps the rate's gradient, as the bound has none at 0."""
        if self.confidence is None:
            return rate
        if classes.sample_size is None:
            raise UsageError("A floor with a `confidence` needs the number of samples: call `bind(sample_size=...)`.")
        share = self._rate(tally)[1]
        if tally.squared is not None:  # Kish's effective size of a weighted sample
            share = rates.ratio(share**2, self._rate(tally.squared)[1])
        low = rates.wilson(rate.clamp(0, 1), share * classes.sample_size, self.confidence)[..., 0]
        return rate - (rate - low).detach()

    def _name(self, subject: str) -> str:
        bound = "" if self.confidence is None else f" (low end, {self.confidence * 100:g}%)"
        return f"{self._rate_name} of {subject}{bound}"


class RecallAtLeast(_RateFloor):
    """A floor on each chosen class's recall.

    Args:
        floor: The least recall, in [0, 1].
        classes: Indices or names. By default, every class that has samples.
        confidence: Hold the floor at the lower end of the two-sided Wilson interval of this level, such as 0.95.
            A floor that is only just met on validation data is missed on new data about half the time.
        groups: "each", or some groups' names: the floor then holds within each of them, and not over all samples.
    """

    _rate_name = "recall"

    def _rate(self, tally: Tally) -> tuple[Tensor, Tensor]:
        return tally.recall, tally.support


class PrecisionAtLeast(_RateFloor):
    """A floor on each chosen class's precision, which is 0 for a class that is never predicted.

    Args:
        floor: The least precision, in [0, 1].
        classes: As in :class:`RecallAtLeast`.
        confidence: As in :class:`RecallAtLeast`.
        groups: As in :class:`RecallAtLeast`.
    """

    _rate_name = "precision"

    def _rate(self, tally: Tally) -> tuple[Tensor, Tensor]:
        return rates.ratio(tally.hits, tally.predicted), tally.predicted


class CoverageAtLeast(_RateFloor):
    """A floor on each chosen class's share of the predictions.

    Args:
        floor: The least share. By default, 0.95 times the class's share of the samples.
        classes: As in :class:`RecallAtLeast`.
        confidence: As in :class:`RecallAtLeast`.
        groups: As in :class:`RecallAtLeast`.
        head_tail: Put the floor on two means instead: the tail classes' and the other classes'. The tail is
            ``classes``, or else the rarest tenth by training count.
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

    def _rate(self, tally: Tally) -> tuple[Tensor, Tensor]:
        share = tally.support.sum(1, keepdim=True).detach()
        return rates.ratio(tally.predicted, share), share

    def _unmeasured(self, tally: Tally) -> Tensor:
        return (tally.support.sum(1, keepdim=True) == 0).expand_as(tally.support)

    def _floors(self, tally: Tally) -> Tensor:
        if not self._relative:
            return super()._floors(tally)
        return self.floor * rates.ratio(tally.support, tally.support.sum(1, keepdim=True)).detach()

    def _measure(self, tally: Tally, classes: Classes) -> Measured:
        if not self.head_tail:
            return super()._measure(tally, classes)
        tally = tally.pooled() if self.groups is None else tally
        groups = classes.groups(self.groups or EACH, tally.support)
        parts = classes.head_and_tail(self.classes, tally.support).to(tally.support).T
        values = rates.ratio(self._held(self._rate(tally)[0] @ parts, tally, classes), parts.sum(0))
        floors = rates.ratio(self._floors(tally) @ parts, parts.sum(0))
        return Measured(
            lambda: [self._name(part + self._within(g, classes)) for g in groups for part in ("the head", "the tail")],
            values[..., groups, :].flatten(-2),
            floors[groups].flatten(),
        )
