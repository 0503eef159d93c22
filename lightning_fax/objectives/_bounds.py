"""Constraints on the value of any objective, for use in ``Constrained``."""

from dataclasses import replace
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._util.checks import UsageError, number
from lightning_fax.objectives._base import BoundObjective, ObjectiveLike
from lightning_fax.objectives._checks import DEFAULT_CONFIDENCE
from lightning_fax.objectives._classes import EACH, Selection
from lightning_fax.objectives._confidence import gap_margins, objective_margins
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.objectives._facts import Facts
from lightning_fax.objectives._parts import Floor, Margins, Measured, Part
from lightning_fax.objectives._scores import ClassMean

_APPROXIMATE = 2.0  # the caution of bounds that rest on a normal approximation


class ValueBound(Floor):
    """The base of the constraints on an objective's value."""

    _at_most: ClassVar[bool]

    def __init__(
        self,
        objective: ObjectiveLike,
        bound: float,
        groups: Selection | None,
        confidence: float | None,
    ) -> None:
        self.objective = as_objective(objective)
        self._bound = bound
        super().__init__(groups, confidence)
        if BoundObjective(self.objective).has_requirements:
            raise UsageError(
                f"`{type(self).__name__}` bounds a value, but its objective has constraints of "
                "its own. List those beside it in `subject_to`."
            )

    @property
    def nested_parts(self) -> list[Part]:
        return [self.objective]

    @property
    def needs_groups(self) -> bool:
        return super().needs_groups or self.objective.needs_groups

    @property
    def reads_matrices(self) -> bool:
        return self.confidence is not None

    def measure(self, tally: Tally, facts: Facts) -> Measured:
        measured = self._measure(BoundObjective(self.objective, facts), tally)
        lacking = [not has_samples for _, has_samples in measured.subjects()]
        if not self._at_most or not any(lacking):
            return measured
        # A rate without samples is 0, which would meet any ceiling.
        penalty = measured.values.new_tensor(lacking) * (self._bound + 1)
        return replace(measured, values=measured.values + penalty)

    def _measure(self, bound: BoundObjective, tally: Tally) -> Measured:
        """Return the objective's value over all samples, or in each of the chosen groups."""
        facts = bound.facts
        parts = {0: tally}
        if self.groups is not None:
            tally = tally.by_group(facts.groups)
            parts = self._chosen_groups(bound, tally)
        values = torch.stack([_with_smooth_gradient(bound, part) for part in parts.values()], -1)
        subjects = [
            (
                bound.title + self._in_group(g, facts),
                bound.needs_groups or bound.applies_to(part.pooled()),
            )
            for g, part in parts.items()
        ]

        @cache
        def margins_in(g: int) -> Margins:
            own_facts = facts if self.groups is None else facts.within(tally, g)
            return self._margins(BoundObjective(self.objective, own_facts), parts[g])

        def margins(tail: float, growth: Tensor | float) -> tuple[Tensor, Tensor]:
            below, above = zip(*(margins_in(g)(tail, growth) for g in parts), strict=True)
            return torch.cat(below, -1), torch.cat(above, -1)

        labels = None
        if isinstance(bound.built_in, ClassMean):
            chosen = torch.arange(tally.size)[bound.built_in.chosen_of(tally, facts)]
            labels = chosen.expand(len(parts)) if len(chosen) == 1 else None
        levels = values.new_full((len(parts),), self._bound)
        return Measured(
            lambda: subjects,
            values,
            levels,
            margins,
            self.confidence,
            self._at_most,
            labels,
            caution=_APPROXIMATE,
        )

    def _margins(self, bound: BoundObjective, tally: Tally) -> Margins:
        margins = objective_margins(bound, tally)
        if margins is not None:
            return margins
        unknown = tally.hits.new_full((1,), torch.nan)
        return lambda tail, growth: (unknown * growth, unknown * growth)

    def _chosen_groups(self, bound: BoundObjective, tally: Tally) -> dict[int, Tally]:
        """Return the tally of each chosen group."""
        parts = {g: tally.group(g) for g in bound.facts.group_indices(self.groups, tally)}
        if self.groups != EACH:
            return parts  # a group that the user has named stays in without samples
        return {g: part for g, part in parts.items() if bound.applies_to(part)} or parts


class AtLeast(ValueBound):
    """A constraint for ``Constrained``: the value of any objective must reach a floor.

    Args:
        objective: An objective, its name or a function of the confusion matrix.
        floor: The least value.
        groups: As in ``RecallAtLeast``.
        confidence: As in ``RecallAtLeast``. A function that has no gradient has no bound either, so its
            level is met without a margin, and is never confirmed.

    Raises:
        ValueError: If ``objective`` has constraints of its own, or ``confidence`` is not strictly between 0 and 1.

    Examples:
        >>> from lightning_fax.objectives import Constrained
        >>> objective = Constrained("accuracy", [AtLeast("macro_f1", 0.8)])
        >>> objective.violation(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.2000)
    """

    _at_most = False

    def __init__(
        self,
        objective: ObjectiveLike,
        floor: float,
        *,
        groups: Selection | None = None,
        confidence: float | None = DEFAULT_CONFIDENCE,
    ) -> None:
        super().__init__(objective, number("floor", floor), groups, confidence)


class AtMost(ValueBound):
    """A constraint for ``Constrained``: the value of any objective must stay under a ceiling.

    Args:
        objective: An objective, its name or a function of the confusion matrix.
        ceiling: The highest value.
        groups: As in ``RecallAtLeast``.
        confidence: As in ``RecallAtLeast``. A function that has no gradient has no bound either, so its
            level is met without a margin, and is never confirmed.

    Raises:
        ValueError: If ``objective`` has constraints of its own, or ``confidence`` is not strictly between 0 and 1.

    Examples:
        >>> from lightning_fax.objectives import Constrained
        >>> objective = Constrained("accuracy", [AtMost(lambda confusion: confusion[:, 1].sum(), 0.2)])
        >>> objective.violation(torch.tensor([[0.6, 0.2], [0.1, 0.1]]))
        tensor(0.1000)
    """

    _at_most = True

    def __init__(
        self,
        objective: ObjectiveLike,
        ceiling: float,
        *,
        groups: Selection | None = None,
        confidence: float | None = DEFAULT_CONFIDENCE,
    ) -> None:
        super().__init__(objective, number("ceiling", ceiling), groups, confidence)


class GapAtMost(ValueBound):
    """A constraint for ``Constrained``: the best group's value may exceed the worst group's by at most a ceiling.

    Args:
        objective: An objective, its name or a function of the confusion matrix. It scores each group's own matrix.
        ceiling: The widest gap.
        groups: The groups to compare. By default, all that have the samples that the objective is about.
        confidence: As in ``RecallAtLeast``. A function that has no gradient has no bound either, so its
            level is met without a margin, and is never confirmed.

    Raises:
        ValueError: If ``groups`` names fewer than two groups, or ``objective`` has constraints of its own.

    Examples:
        >>> from lightning_fax.objectives import Constrained, Recall
        >>> objective = Constrained("accuracy", [GapAtMost(Recall(1), 0.05)])
        >>> objective.violation(torch.tensor([[[10, 0], [1, 9]], [[10, 0], [3, 7]]]) / 40)
        tensor(0.1500)
    """

    _at_most = True

    def __init__(
        self,
        objective: ObjectiveLike,
        ceiling: float,
        *,
        groups: Selection = EACH,
        confidence: float | None = DEFAULT_CONFIDENCE,
    ) -> None:
        chosen = EACH if groups is None else groups
        super().__init__(objective, number("ceiling", ceiling, 0), chosen, confidence)
        if self.groups != EACH and len(set(self.groups or ())) < 2:
            raise UsageError(f"A gap needs two groups or more, but `groups` is {groups!r}.")

    def _measure(self, bound: BoundObjective, tally: Tally) -> Measured:
        by_group = super()._measure(bound, tally)
        values = by_group.values
        all_have_samples = all(has_samples for _, has_samples in by_group.subjects())
        return replace(
            by_group,
            subjects=lambda: [(f"gap in {bound.title}", all_have_samples)],
            values=values.amax(-1, keepdim=True) - values.amin(-1, keepdim=True),
            levels=by_group.levels[:1],
            margins=gap_margins(values, by_group.margins),
            labels=None if by_group.labels is None else by_group.labels[:1],
            # A gap goes up and down with the threshold, so a search gets more than one try.
            caution=by_group.caution * (2 if bound.facts.picked else 1),
        )


def _with_smooth_gradient(bound: BoundObjective, tally: Tally) -> Tensor:
    """Return the true value, with the surrogate's gradient where one is being taken."""
    with torch.no_grad():
        value = bound.value(tally).to(tally.hits)
    if not tally.hits.requires_grad:
        return value
    smooth = bound.surrogate(tally)
    if not smooth.requires_grad:
        raise UsageError(
            f"The constrained objective ({bound.title}) has no gradient. Compute it with "
            "differentiable torch operations (no .item(), NumPy or rounding), or give an "
            "Objective a `surrogate`."
        )
    return smooth + (value - smooth).detach()
