"""Constraints on the value of any objective, for use in ``Constrained``."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._util.checks import UsageError, number
from lightning_fax.objectives._base import Objective, bind_nested
from lightning_fax.objectives._checks import NO_SAMPLES
from lightning_fax.objectives._classes import EACH, Classes, as_groups
from lightning_fax.objectives._confidence import Margins, Measured, gap_margins, objective_margins
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.objectives._floors import Floor
from lightning_fax.objectives._scores import _ClassMean


class _Values(NamedTuple):
    """Values in the last dimension, with their names, whether each lacks samples, and their margins."""

    names: list[str]
    values: Tensor
    lacking: list[bool]
    margins: Margins


class ValueBound(Floor):
    """The base of the constraints on an objective's value."""

    _at_most: ClassVar[bool]

    def __init__(
        self,
        objective: Any,
        bound: float,
        groups: int | str | Sequence[int | str] | None,
        confidence: float | None,
    ) -> None:
        self.objective, self._bound, self.groups = (
            as_objective(objective),
            bound,
            as_groups(groups),
        )
        if confidence is not None:  # stored runs know an objective by its attributes
            self._set_confidence(confidence)
        if self.objective._has_floors:
            raise UsageError(
                f"`{type(self).__name__}` bounds a value, but its objective has constraints of its own. List those "
                "beside it in `subject_to`."
            )

    @property
    def _needs_groups(self) -> bool:
        return super()._needs_groups or self.objective.needs_groups

    @property
    def _reads_matrices(self) -> bool:
        return self.objective._reads_matrices or self.confidence is not None

    def _set_level(self, level: float) -> None:
        self._bound = number("level", level)

    def _measure(self, tally: Tally, classes: Classes) -> Measured:
        objective = bind_nested(self.objective, classes)
        tally = tally if self.groups is None else tally.by_group(classes.overlap)
        parts = {0: tally} if self.groups is None else self._groups(objective, tally, classes)
        values = torch.stack([_held(objective, part) for part in parts.values()], -1)
        lacking = [
            not objective.needs_groups and not objective._scores_group(part.pooled())
            for part in parts.values()
        ]

        @cache
        def margins_of(g: int) -> Margins:
            return self._margins(
                classes if self.groups is None else classes.within(tally, g), parts[g]
            )

        def margins(tail: float, growth: Tensor | float) -> tuple[Tensor, Tensor]:
            below, above = zip(*(margins_of(g)(tail, growth) for g in parts), strict=True)
            return torch.cat(below, -1), torch.cat(above, -1)

        names = [objective._title + self._within(g, classes) for g in parts]
        found = _Values(names, values, lacking, margins)
        names, values, lacking, bounds = self._limited(objective._title, found)
        if self._at_most and any(
            lacking
        ):  # the 0 of a rate without samples would meet any ceiling
            values = values + values.new_tensor(lacking) * (self._bound + 1)
        chosen = (
            torch.arange(tally.size)[objective._chosen(tally)]
            if isinstance(objective, _ClassMean)
            else None
        )
        return Measured(
            lambda: [name + NO_SAMPLES * none for name, none in zip(names, lacking, strict=True)],
            values,
            values.new_full((len(names),), self._bound),
            bounds,
            self.confidence,
            self._at_most,
            chosen.expand(len(names)) if chosen is not None and len(chosen) == 1 else None,
        )

    def _margins(self, classes: Classes, tally: Tally) -> Margins:
        objective = bind_nested(self.objective, classes)
        if margins := objective_margins(objective, tally):
            return margins
        if self.confidence is not None:
            raise UsageError(
                f"A `confidence` on {objective._title} needs its gradient, but it has none. Compute it with "
                "differentiable torch operations (no .item(), NumPy or rounding), or leave `confidence` out."
            )
        unknown = tally.hits.new_full((1,), torch.nan)
        return lambda tail, growth: (unknown * growth, unknown * growth)

    def _limited(self, title: str, groups: _Values) -> _Values:
        """Return what the constraint limits, given the objective's value in each group."""
        return groups

    def _groups(self, objective: Objective, tally: Tally, classes: Classes) -> dict[int, Tally]:
        """Return the chosen groups, less those that lack the samples that the objective is about."""
        parts = {g: tally.group(g) for g in classes.groups(self.groups or EACH, tally.support)}
        scored = {
            g: part
            for g, part in parts.items()
            if part.support.any() and objective._scores_group(part)
        }
        return (
            scored if scored and self.groups == EACH else parts
        )  # what is named stays in, as for the floors


class AtLeast(ValueBound):
    """A constraint for ``Constrained``: the value of any objective must reach a floor.

    Args:
        objective: An objective, its name or a function of the confusion matrix.
        floor: The least value.
        groups: As in ``RecallAtLeast``.
        confidence: As in ``RecallAtLeast``. A function must be differentiable for this.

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
        objective: Objective | Callable[..., Any] | str,
        floor: float,
        *,
        groups: int | str | Sequence[int | str] | None = None,
        confidence: float | None = None,
    ) -> None:
        super().__init__(objective, number("floor", floor), groups, confidence)


class AtMost(ValueBound):
    """A constraint for ``Constrained``: the value of any objective must stay under a ceiling.

    Args:
        objective: An objective, its name or a function of the confusion matrix.
        ceiling: The highest value.
        groups: As in ``RecallAtLeast``.
        confidence: As in ``RecallAtLeast``. A function must be differentiable for this.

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
        objective: Objective | Callable[..., Any] | str,
        ceiling: float,
        *,
        groups: int | str | Sequence[int | str] | None = None,
        confidence: float | None = None,
    ) -> None:
        super().__init__(objective, number("ceiling", ceiling), groups, confidence)


class GapAtMost(ValueBound):
    """A constraint for ``Constrained``: the best group's value may exceed the worst group's by at most a ceiling.

    Args:
        objective: An objective, its name or a function of the confusion matrix. It scores each group's own matrix.
        ceiling: The widest gap.
        groups: The groups to compare. By default, all that have the samples that the objective is about.
        confidence: As in ``RecallAtLeast``. A function must be differentiable for this.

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
        objective: Objective | Callable[..., Any] | str,
        ceiling: float,
        *,
        groups: int | str | Sequence[int | str] = EACH,
        confidence: float | None = None,
    ) -> None:
        super().__init__(
            objective,
            number("ceiling", ceiling, 0),
            EACH if groups is None else groups,
            confidence,
        )
        if self.groups != EACH and len(set(self.groups or ())) < 2:
            raise UsageError(f"A gap needs two groups or more, but `groups` is {groups!r}.")

    def _limited(self, title: str, groups: _Values) -> _Values:
        gap = groups.values.amax(-1, keepdim=True) - groups.values.amin(-1, keepdim=True)
        return _Values(
            [f"gap in {title}"],
            gap,
            [any(groups.lacking)],
            gap_margins(groups.values, groups.margins),
        )


def _held(objective: Objective, tally: Tally) -> Tensor:
    """Return the true value, with the surrogate's gradient where one is being taken."""
    with torch.no_grad():
        value = objective._on_tally("__call__", tally).to(tally.hits)
    if not tally.hits.requires_grad:
        return value
    smooth = objective._on_tally("surrogate", tally)
    if not smooth.requires_grad:
        raise UsageError(
            f"The constrained objective ({objective._title}) has no gradient. Compute it with differentiable torch "
            "operations (no .item(), NumPy or rounding), or give an Objective a `surrogate`."
        )
    return smooth + (value - smooth).detach()
