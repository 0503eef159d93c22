"""Floors on per-class rates, for use in ``Constrained``."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_fax._core import rates
from lightning_fax._core.checks import UsageError, fraction
from lightning_fax.objectives._classes import Classes, as_selection

_SHARE_OF_PRIOR = 0.95  # the paper's coverage floor


class Measured(NamedTuple):
    names: list[str]
    values: Tensor
    floors: Tensor


class Floor(ABC):
    """The base of the constraints."""

    _rate_name: ClassVar[str]

    def __init__(
        self,
        floor: float,
        *,
        classes: int | str | Sequence[int | str] | None = None,
        confidence: float | None = None,
    ) -> None:
        self.floor = fraction("floor", floor)
        self.classes = as_selection("classes", classes)
        if confidence is not None and fraction("confidence", confidence) in (0, 1):
            raise UsageError(f"`confidence` must lie strictly between 0 and 1, such as 0.95, but is {confidence!r}.")
        self.confidence = confidence

    @abstractmethod
    def _rate(self, confusion: Tensor) -> tuple[Tensor, Tensor]:
        """Return each class's rate, and the share of the samples that it is taken over."""

    def _floors(self, confusion: Tensor) -> Tensor:
        return confusion.new_full((len(confusion),), self.floor)

    def _measure(self, confusion: Tensor, classes: Classes) -> Measured:
        if self.classes is None:
            chosen = rates.present(confusion).nonzero()[:, 0].tolist()
        else:  # a named class that has no samples stays in, so its floor shows as broken
            chosen = classes.indices(self.classes, len(confusion))
        values = self._held(*self._rate(confusion), classes)
        return Measured([self._name(classes.name(k)) for k in chosen], values[chosen], self._floors(confusion)[chosen])

    def _held(self, rate: Tensor, share: Tensor, classes: Classes) -> Tensor:
        """Return the value that must reach the floor. It keeps the rate's gradient, as the bound has none at 0."""
        if self.confidence is None:
            return rate
        if classes.sample_size is None:
            raise UsageError("A floor with a `confidence` needs the number of samples: call `bind(sample_size=...)`.")
        return rate - (rate - rates.wilson(rate, share * classes.sample_size, self.confidence)[:, 0]).detach()

    def _name(self, subject: str) -> str:
        bound = "" if self.confidence is None else f" (low end, {self.confidence * 100:g}%)"
        return f"{self._rate_name} of {subject}{bound}"


class RecallAtLeast(Floor):
    """A floor on each chosen class's recall.

    Args:
        floor: The least recall, in [0, 1].
        classes: Indices or names. By default, every class that has samples.
        confidence: Hold the floor at the lower end of the two-sided Wilson interval of this level, such as 0.95.
            A floor that is only just met on validation data is missed on new data about half the time.
    """

    _rate_name = "recall"

    def _rate(self, confusion: Tensor) -> tuple[Tensor, Tensor]:
        return rates.recall(confusion), confusion.sum(1)


class PrecisionAtLeast(Floor):
    """A floor on each chosen class's precision, which is 0 for a class that is never predicted.

    Args:
        floor: The least precision, in [0, 1].
        classes: As in :class:`RecallAtLeast`.
        confidence: As in :class:`RecallAtLeast`.
    """

    _rate_name = "precision"

    def _rate(self, confusion: Tensor) -> tuple[Tensor, Tensor]:
        return rates.precision(confusion), confusion.sum(0)


class CoverageAtLeast(Floor):
    """A floor on each chosen class's share of the predictions.

    Args:
        floor: The least share. By default, 0.95 times the class's share of the samples.
        classes: As in :class:`RecallAtLeast`.
        confidence: As in :class:`RecallAtLeast`.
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
        head_tail: bool = False,
    ) -> None:
        super().__init__(_SHARE_OF_PRIOR if floor is None else floor, classes=classes, confidence=confidence)
        self._relative, self.head_tail = floor is None, head_tail

    def _rate(self, confusion: Tensor) -> tuple[Tensor, Tensor]:
        return confusion.sum(0), confusion.new_ones(())

    def _floors(self, confusion: Tensor) -> Tensor:
        return self.floor * confusion.sum(1).detach() if self._relative else super()._floors(confusion)

    def _measure(self, confusion: Tensor, classes: Classes) -> Measured:
        if not self.head_tail:
            return super()._measure(confusion, classes)
        groups = classes.head_and_tail(self.classes, confusion).to(confusion)
        coverage, share = self._rate(confusion)
        sizes = groups.sum(1)
        values = rates.ratio(self._held(groups @ coverage, share, classes), sizes)
        floors = rates.ratio(torch.mv(groups, self._floors(confusion)), sizes)
        return Measured([self._name("the head"), self._name("the tail")], values, floors)
