"""The gradient of an objective's surrogate at some entries of the confusion matrix."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax.objectives._base import Objective


class Entries(NamedTuple):
    """Places in the cells by K matrix. They may repeat, and all other places hold 0."""

    cells: Tensor
    predicted: Tensor
    groups: int
    size: int

    def tally(self, shares: Tensor, matrices: bool) -> Tally:
        """Add up the entries' shares. The whole matrices are built only on request."""

        def table(places: Tensor, values: Tensor, *shape: int) -> Tensor:
            return (
                values.new_zeros(torch.Size(shape).numel())
                .index_add(0, places, values)
                .view(shape)
            )

        if matrices:
            return Tally.of(
                table(
                    self.cells * self.size + self.predicted,
                    shares,
                    self.groups,
                    self.size,
                    self.size,
                )
            )
        labels = self.cells % self.size
        return Tally(
            table(self.cells, shares * (labels == self.predicted), self.groups, self.size),
            table(self.cells, shares, self.groups, self.size),
            table(self.cells - labels + self.predicted, shares, self.groups, self.size),
        )


def surrogate_gradient(objective: Objective, entries: Entries, shares: Tensor) -> Tensor | None:
    """Return the gradient at each entry; NaN where the surrogate is NaN, and None where it has no gradient."""
    with torch.enable_grad():
        leaf = shares.detach().requires_grad_()
        return gradient_of(
            lambda: objective._on_tally(
                "surrogate", entries.tally(leaf, objective._reads_matrices)
            ),
            leaf,
        )


def gradient_of(compute: Callable[[], Tensor], leaf: Tensor) -> Tensor | None:
    """The same, for any value that a user's function has a part in."""
    try:
        value = compute()
    except RuntimeError as error:
        if "numpy" in str(error):
            return None
        raise
    if not value.requires_grad:
        return None
    return (
        leaf * torch.nan
        if value.isnan()
        else torch.autograd.grad(value, leaf, allow_unused=True)[0]
    )
