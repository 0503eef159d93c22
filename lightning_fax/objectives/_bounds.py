"""Constraints on the value of any objective, for use in ``Constrained``."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_fax._core.checks import UsageError, number
from lightning_fax.objectives._base import NO_SAMPLES, Objective, bind_nested
from lightning_fax.objectives._classes import EACH, Classes, as_groups
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.objectives._floors import Floor, Measured
from lightning_fax.objectives._tally import Tally


class _Bound(Floor):
    _at_most: ClassVar[bool]

    def __init__(self, objective: Any, bound: float, groups: int | str | Sequence[int | str] | None) -> None:
        self.objective, self._bound, self.groups = as_objective(objective), bound, as_groups(groups)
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
        return self.objective._reads_matrices

    def _measure(self, tally: Tally, classes: Classes) -> Measured:
        objective = bind_nested(self.objective, classes)
        parts = {0: tally} if self.groups is None else self._groups(objective, tally, classes)
        values = torch.stack([_held(objective, part) for part in parts.values()], -1)
        lacking = [not objective.needs_groups and not objective._scores_group(part.pooled()) for part in parts.values()]
        names, values, lacking = self._bounded(objective._title, list(parts), values, lacking, classes)
        if self._at_most and any(lacking):  # the 0 of a rate without samples would meet any ceiling
            values = values + values.new_tensor(lacking) * (self._bound + 1)
        return Measured(
            lambda: [name + NO_SAMPLES * none for name, none in zip(names, lacking, strict=True)],
            values,
            values.new_full((len(names),), self._bound),
            self._at_most,
        )

    def _bounded(
        self, title: str, groups: list[int], values: Tensor, lacking: list[bool], classes: Classes
    ) -> tuple[list[str], Tensor, list[bool]]:
        """Return what the bound applies to, given each group's value and whether it lacks samples."""
        return [title + self._within(g, classes) for g in groups], values, lacking

    def _groups(self, objective: Objective, tally: Tally, classes: Classes) -> dict[int, Tally]:
        """Return the chosen groups, less those that lack the samples that the objective is about."""
        parts = {g: tally.group(g) for g in classes.groups(self.groups or EACH, tally.support)}
        scored = {g: part for g, part in parts.items() if part.support.any() and objective._scores_group(part)}
        return scored if scored and self.groups == EACH else parts  # what is named stays in, as for the floors


class AtLeast(_Bound):
    """A floor on any objective's value.

    Args:
        objective: An objective, its name or a function.
        floor: The least value.
        groups: As in :class:`RecallAtLeast`.
    """

    _at_most = False

    def __init__(
        self,
        objective: Objective | Callable[..., Any] | str,
        floor: float,
        *,
        groups: int | str | Sequence[int | str] | None = None,
    ) -> None:
        super().__init__(objective, number("floor", floor), groups)


class AtMost(_Bound):
    """A ceiling on any objective's value.

    Args:
        objective: An objective, its name or a function.
        ceiling: The highest value.
        groups: As in :class:`RecallAtLeast`.
    """

    _at_most = True

    def __init__(
        self,
        objective: Objective | Callable[..., Any] | str,
        ceiling: float,
        *,
        groups: int | str | Sequence[int | str] | None = None,
    ) -> None:
        super().__init__(objective, number("ceiling", ceiling), groups)


class GapAtMost(_Bound):
    """A ceiling on the highest group's value less the lowest's.

    >>> from lightning_fax.objectives import Constrained, Recall
    >>> equal_opportunity = Constrained("accuracy", [GapAtMost(Recall(1), 0.05)])
    >>> equal_opportunity.violation(torch.tensor([[[10, 0], [1, 9]], [[10, 0], [3, 7]]]) / 40)
    tensor(0.1500)

    Args:
        objective: An objective, its name or a function. It scores each group's own K by K matrix.
        ceiling: The widest gap.
        groups: The groups to compare. By default, all that have the samples that the objective is about.
    """

    _at_most = True

    def __init__(
        self,
        objective: Objective | Callable[..., Any] | str,
        ceiling: float,
        *,
        groups: int | str | Sequence[int | str] = EACH,
    ) -> None:
        super().__init__(objective, number("ceiling", ceiling, 0), EACH if groups is None else groups)
        if self.groups != EACH and len(set(self.groups or ())) < 2:
            raise UsageError(f"A gap needs two groups or more, but `groups` is {groups!r}.")

    def _bounded(
        self, title: str, groups: list[int], values: Tensor, lacking: list[bool], classes: Classes
    ) -> tuple[list[str], Tensor, list[bool]]:
        return [f"gap in {title}"], values.amax(-1, keepdim=True) - values.amin(-1, keepdim=True), [any(lacking)]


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
