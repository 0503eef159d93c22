"""An objective at other class frequencies than the data's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._util import rates
from lightning_fax._util.checks import UsageError, fraction, number
from lightning_fax.objectives._base import FloorCheck, Objective
from lightning_fax.objectives._classes import as_selection
from lightning_fax.objectives._constrained import ObjectiveWrapper, as_objective


class AtPrior(ObjectiveWrapper):
    """An objective, with its constraints, scored at the class frequencies that the model will meet.

    Each class keeps its rates of error, and its samples are weighted to make up its share.

    Args:
        objective: An objective, its name or a function of the confusion matrix.
        prior: A frequency or a count for each class. Or a mapping with the shares of some classes, by index or name;
            the others then divide the rest as they do in the data.

    Raises:
        ValueError: If the frequencies are negative or all 0, or the shares add up to more than 1.

    Examples:
        >>> from lightning_fax.objectives import Precision
        >>> AtPrior(Precision(1), {1: 0.01})(torch.tensor([[0.45, 0.05], [0.05, 0.45]]))
        tensor(0.0833)
    """

    def __init__(
        self,
        objective: Objective | Callable[..., Any] | str,
        prior: Sequence[float] | Mapping[Any, float] | Tensor,
    ) -> None:
        self.objective = as_objective(objective)
        self.prior: dict[int | str, float] | tuple[float, ...]
        if isinstance(prior, Mapping):
            shares = [fraction("prior", share) for share in prior.values()]
            self.prior = dict(zip(as_selection("prior", list(prior)) or (), shares, strict=True))
            if sum(shares) > 1 + 1e-6:
                raise UsageError(
                    f"The shares in `prior` add up to {sum(shares):g}, which is more than 1."
                )
        else:
            listed = prior.tolist() if hasattr(prior, "tolist") else prior
            self.prior = (
                tuple(number("prior", n, 0) for n in listed)
                if isinstance(listed, Sequence)
                else ()
            )
            if not any(self.prior):
                raise UsageError(
                    f"`prior` must list a frequency for each class, not all 0, but is {prior!r}."
                )

    @property
    def _wrapped(self) -> Objective:
        return self.objective

    @property
    def _reads_matrices(self) -> bool:
        return True

    @property
    def _has_floors(self) -> bool:
        return self.objective._has_floors

    @property
    def _title(self) -> str:
        return f"{super()._title} at the given prior"

    def _vectorized_value(self, tally: Tally) -> Tensor:
        return self._inner._on_tally("__call__", self._shifted(tally))

    def _vectorized_surrogate(self, tally: Tally) -> Tensor:
        return self._inner._on_tally("surrogate", self._shifted(tally))

    def _vectorized_violation(self, tally: Tally) -> Tensor:
        return self._inner._on_tally("violation", self._shifted(tally))

    def _minimum_over(self, tally: Tally) -> tuple[Tensor, Tensor] | None:
        return super()._minimum_over(self._shifted(tally))

    def _relaxed(self, tally: Tally) -> tuple[Tensor, Tensor]:
        return self._inner._relaxed(self._shifted(tally))

    def _floor_checks(self, tally: Tally) -> list[FloorCheck]:
        return self._inner._floor_checks(self._shifted(tally))

    def _shifted(self, tally: Tally) -> Tally:
        """A class with no samples has no rates to weight, so the others make up the whole."""
        seen = tally.support.sum(-2)
        wanted = self._shares(seen) * (seen > 0)
        return tally.weighted(rates.ratio(wanted, seen * wanted.sum(-1, keepdim=True)))

    def _shares(self, seen: Tensor) -> Tensor:
        size = seen.shape[-1]
        if isinstance(self.prior, tuple):
            if len(self.prior) != size:
                raise UsageError(
                    f"`prior` has {len(self.prior)} entries for {size} classes. Give one for each."
                )
            return seen.new_tensor(self.prior)
        given = torch.tensor(
            [self._classes.indices([entry], size)[0] for entry in self.prior], device=seen.device
        )
        others = seen.index_fill(-1, given, 0)
        shares = rates.ratio(others, others.sum(-1, keepdim=True)) * max(
            1 - sum(self.prior.values()), 0
        )
        return shares + seen.new_zeros(size).index_put(
            (given,), seen.new_tensor(list(self.prior.values()))
        )
