"""Floors on per-class rates, for use in ``Constrained``."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._util.checks import fraction
from lightning_fax._util.rates import exact_lower_bound, ratio, wilson
from lightning_fax.objectives._checks import DEFAULT_CONFIDENCE
from lightning_fax.objectives._classes import EACH, Selection, as_selection
from lightning_fax.objectives._facts import Facts
from lightning_fax.objectives._parts import Floor, Measured

_SHARE_OF_PRIOR = 0.95  # the paper's coverage floor


class _RateFloor(Floor):
    """A floor on one rate of each chosen class, over all samples or within groups."""

    _rate_name: ClassVar[str]
    _names_every_class = False

    def __init__(
        self,
        floor: float,
        *,
        classes: Selection | None = None,
        confidence: float | None = DEFAULT_CONFIDENCE,
        groups: Selection | None = None,
    ) -> None:
        self.floor = fraction("floor", floor)
        self.classes = as_selection("classes", classes)
        super().__init__(groups, confidence)

    def measure(self, tally: Tally, facts: Facts) -> Measured:
        tally = tally.pooled() if self.groups is None else tally.by_group(facts.groups)
        return self._measure(tally, facts)

    @abstractmethod
    def _rates(self, tally: Tally) -> Tensor:
        """Return each cell's rate."""

    @abstractmethod
    def _trials(self, tally: Tally, facts: Facts) -> Tensor:
        """Return how many independent samples each cell's rate is taken over."""

    def _perfect_trials(self, tally: Tally, facts: Facts) -> Tensor:
        """Return what ``_trials`` would be if each cell's rate were 1."""
        return self._trials(tally, facts)

    def _caution(self, facts: Facts) -> float:
        """Return ``Measured.caution``. A rate that only rises with its class's offset needs none."""
        return 1.0

    def _floors(self, tally: Tally) -> Tensor:
        """Return each cell's floor."""
        return torch.full_like(tally.support, self.floor)

    def _has_samples(self, tally: Tally) -> Tensor:
        """Return a mask of the cells whose rate can be measured."""
        return tally.present

    def _measure(self, tally: Tally, facts: Facts) -> Measured:
        cells = self._chosen_cells(tally, facts).nonzero()
        groups, classes = cells.T
        values = self._rates(tally)[..., groups, classes]

        def margins(tail: float, growth: Tensor | float) -> tuple[Tensor, Tensor]:
            trials = self._trials(tally, facts)[..., groups, classes]
            return _exact_margins(values, trials * growth, tail)

        def subjects() -> list[tuple[str, bool]]:
            has_samples = self._has_samples(tally).tolist()
            return [
                (self._subject(facts.class_name(k), g, facts), has_samples[g][k])
                for g, k in cells.tolist()
            ]

        return Measured(
            subjects,
            values,
            self._floors(tally)[groups, classes],
            margins,
            self.confidence,
            labels=classes,
            caution=self._caution(facts),
            perfect_trials=lambda: self._perfect_trials(tally, facts)[..., groups, classes],
        )

    def _chosen_cells(self, tally: Tally, facts: Facts) -> Tensor:
        """Return a mask of the chosen cells that have samples."""
        wanted = torch.ones_like(tally.present)
        if self.classes is not None:
            wanted &= _mask(wanted[0], facts.class_indices(self.classes, tally.size))
        if self.groups is not None:
            wanted &= _mask(wanted[:, 0], facts.group_indices(self.groups, tally))[:, None]
        cells = wanted & tally.present

        # A class or a group that the user has named stays in without samples, and shows as missed.
        if self.classes is not None or self._names_every_class:
            cells |= wanted & ~cells.any(0)
        if self.groups not in (None, EACH):
            cells |= wanted & ~cells.any(1, keepdim=True)
        return cells

    def _subject(self, name: str, group: int, facts: Facts) -> str:
        return f"{self._rate_name} of {name}{self._in_group(group, facts)}"


def on_every_class(floor: _RateFloor) -> Floor:
    """Make a floor without ``classes`` act as if it named them all, before their number is known."""
    floor._names_every_class = True
    return floor


class RecallAtLeast(_RateFloor):
    """A constraint for ``Constrained``: the recall of each chosen class must reach a floor.

    Args:
        floor: The least recall, from 0 to 1.
        classes: The classes, by index or name. By default, every class that has samples.
        confidence: How sure you want to be that the floor holds on new data. The recall's lower confidence bound must
            then reach it. None asks only that the observed recall does, and new data then misses the floor about half
            the time. Where the samples are too few to confirm the floor, it is met without a margin, and the verdict
            is "not confirmed".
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

    def _rates(self, tally: Tally) -> Tensor:
        return tally.recall

    def _trials(self, tally: Tally, facts: Facts) -> Tensor:
        return facts.trials(tally)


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

    def _rates(self, tally: Tally) -> Tensor:
        return tally.precision

    def _perfect_trials(self, tally: Tally, facts: Facts) -> Tensor:
        return facts.trials(tally)

    def _caution(self, facts: Facts) -> float:
        # Precision goes up and down with the threshold, so a search gets more than one try.
        return 2.0 if facts.picked else 1.0

    def _trials(self, tally: Tally, facts: Facts) -> Tensor:
        # The hits belong together as the class's own rows do, and false alarms as the others.
        effects = facts.effects(tally)
        of_other_classes = ratio(
            _sum_of_others(effects.by_cell * tally.support), _sum_of_others(tally.support)
        )
        of_false_alarms = facts.task.choose(
            one_class=of_other_classes, tags=of_other_classes.new_tensor(effects.negatives)
        )
        squared = tally.squared or tally
        false_alarms = squared.predicted - squared.hits
        spread = squared.hits * effects.by_cell + false_alarms * of_false_alarms
        share = ratio(tally.predicted**2, spread * effects.across_classes)
        return share * facts.known_sample_size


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
        classes: Selection | None = None,
        confidence: float | None = DEFAULT_CONFIDENCE,
        groups: Selection | None = None,
        head_tail: bool = False,
    ) -> None:
        share = _SHARE_OF_PRIOR if floor is None else floor
        super().__init__(share, classes=classes, confidence=confidence, groups=groups)
        self._relative = floor is None
        self.head_tail = head_tail

    @property
    def reads_train_counts(self) -> bool:
        return self.head_tail and self.classes is None

    def _rates(self, tally: Tally) -> Tensor:
        return ratio(tally.predicted, tally.totals.detach())

    def _trials(self, tally: Tally, facts: Facts) -> Tensor:
        return facts.group_trials(tally).expand_as(tally.support)

    def _has_samples(self, tally: Tally) -> Tensor:
        return (tally.totals > 0).expand_as(tally.support)

    def _floors(self, tally: Tally) -> Tensor:
        if self._relative:
            return self.floor * ratio(tally.support, tally.totals).detach()
        return super()._floors(tally)

    def _measure(self, tally: Tally, facts: Facts) -> Measured:
        if not self.head_tail:
            return super()._measure(tally, facts)
        groups = facts.group_indices(self.groups, tally)
        members = facts.head_and_tail(self.classes, tally).to(tally.support).T
        sizes = members.sum(0).repeat(len(groups))

        def sums(by_cell: Tensor) -> Tensor:
            """Return the sum over the head and that over the tail, group by group."""
            return (by_cell @ members)[..., groups, :].flatten(-2)

        coverage = sums(self._rates(tally))

        def margins(tail: float, growth: Tensor | float) -> tuple[Tensor, Tensor]:
            trials = facts.group_trials(tally)[groups].repeat_interleave(2)
            below, above = _exact_margins(coverage, trials * growth, tail)
            return ratio(below, sizes), ratio(above, sizes)

        def subjects() -> list[tuple[str, bool]]:
            names = "the head", "the tail"
            return [(self._subject(name, g, facts), True) for g in groups for name in names]

        floors = ratio(sums(self._floors(tally)), sizes)
        return Measured(subjects, ratio(coverage, sizes), floors, margins, self.confidence)


def _exact_margins(rate: Tensor, trials: Tensor, tail: float) -> tuple[Tensor, Tensor]:
    low = exact_lower_bound(rate, trials, tail)
    # Only the lower bound decides a verdict, so the upper one need not be exact.
    high = wilson(rate.clamp(0, 1), trials, 1 - 2 * tail)[..., 1]
    return rate - low, high - rate


def _mask(like: Tensor, chosen: list[int]) -> Tensor:
    mask = torch.zeros_like(like)
    mask[chosen] = True
    return mask


def _sum_of_others(by_cell: Tensor) -> Tensor:
    """Return for each cell the sum over the other classes of its group."""
    return by_cell.sum(1, keepdim=True) - by_cell
