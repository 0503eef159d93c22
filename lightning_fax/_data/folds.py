"""The one way to split rows into folds."""

import torch
from torch import Tensor

from lightning_fax._util import draws

FOLDS = 4


def dealing_order(strata: Tensor, units: Tensor | None = None) -> Tensor:
    """Return each row's turn when rows are dealt out like cards, so that ``turn % n`` gives n stratified folds.

    The order is random within a stratum, but always the same.

    Args:
        strata: Each row's class or cell.
        units: Each row's patient, user or day, numbered from 0. The rows of a unit share one turn, which is that of
            its rarest stratum, so that rare classes are spread over the folds.
    """
    if units is not None:
        units, number = units.unique(return_inverse=True)[1], int(strata.max()) + 1
        rarest = torch.zeros(int(units.max()) + 1, dtype=torch.long)
        rarest.scatter_reduce_(
            0, units, strata.bincount()[strata] * number + strata, "amin", include_self=False
        )
        return dealing_order(rarest % number)[units]
    shuffled = torch.randperm(len(strata), generator=draws.generator("folds"))
    return shuffled[strata[shuffled].argsort(stable=True)].argsort()
