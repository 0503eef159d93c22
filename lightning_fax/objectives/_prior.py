"""An objective at other class frequencies than the data's."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._util.checks import UsageError, fraction, number
from lightning_fax._util.rates import ratio
from lightning_fax.objectives._base import Objective, ObjectiveLike, ObjectiveWrapper
from lightning_fax.objectives._classes import as_selection
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.objectives._facts import Facts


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

    reads_matrices = True

    def __init__(
        self, objective: ObjectiveLike, prior: Sequence[float] | Mapping[Any, float] | Tensor
    ) -> None:
        self.objective = as_objective(objective)
        self.prior = _as_shares(prior) if isinstance(prior, Mapping) else _as_frequencies(prior)

    @property
    def wrapped(self) -> Objective:
        return self.objective

    def title_for(self, facts: Facts) -> str:
        return f"{super().title_for(facts)} at the given prior"

    def passed_on(self, tally: Tally, facts: Facts) -> Tally:
        seen = tally.support.sum(-2)
        # A class with no samples has no rates to weight, so the others make up the whole.
        wanted = self.prior_for(seen, facts) * (seen > 0)
        return tally.weighted(ratio(wanted, seen * wanted.sum(-1, keepdim=True)))

    def prior_for(self, seen: Tensor, facts: Facts) -> Tensor:
        size = seen.shape[-1]
        if isinstance(self.prior, tuple):
            if len(self.prior) != size:
                raise UsageError(
                    f"`prior` has {len(self.prior)} entries for {size} classes. Give one for each."
                )
            return seen.new_tensor(self.prior)

        # The classes that are not named divide the rest as they do in the data.
        named = [facts.class_indices([entry], size)[0] for entry in self.prior]
        shares = list(self.prior.values())
        others = seen.index_fill(-1, torch.tensor(named, device=seen.device), 0)
        prior = ratio(others, others.sum(-1, keepdim=True)) * max(1 - sum(shares), 0)
        prior[..., named] = seen.new_tensor(shares)
        return prior


def _as_shares(prior: Mapping[Any, float]) -> dict[int | str, float]:
    shares = [fraction("prior", share) for share in prior.values()]
    classes = as_selection("prior", list(prior)) or ()
    if sum(shares) > 1 + 1e-6:
        raise UsageError(f"The shares in `prior` add up to {sum(shares):g}, which is more than 1.")
    return dict(zip(classes, shares, strict=True))


def _as_frequencies(prior: Any) -> tuple[float, ...]:
    listed = prior.tolist() if hasattr(prior, "tolist") else prior
    if not isinstance(listed, Sequence) or not any(listed):
        raise UsageError(
            f"`prior` must list a frequency for each class, not all 0, but is {prior!r}."
        )
    return tuple(number("prior", frequency, 0) for frequency in listed)
