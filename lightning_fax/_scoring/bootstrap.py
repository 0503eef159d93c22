"""Rubin's Bayesian bootstrap, which reweights the data and so never empties a rare class.

Nothing here knows what is counted. A caller gets weights, and adds them up into its own tables with ``summing``.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_MOST_DRAWS, _FEWEST_DRAWS = 500, 100
_WORK = 2 * 10**7  # numbers that one classifier's draws may take, unless that leaves too few draws
_CHUNK = 2**22  # numbers in a temporary
_LEAST_CONCENTRATION = 0.25


class Resampling(NamedTuple):
    """Rows that are reweighted. The rows of one source share a weight, whose mean is 1.

    Attributes:
        sources: Each row's source: its unit, or else the set of rows that cannot be told from it.
        shapes: For each source, the shape of the gamma distribution of its weight.
    """

    sources: Tensor
    shapes: Tensor

    @classmethod
    def of(
        cls, columns: Iterable[Tensor], units: Tensor | None, stratum_sizes: Tensor
    ) -> "Resampling":
        """Return the resampling of units or, if there are none, of rows.

        Args:
            columns: All that is counted of each row, as integers from -1 up. Rows that agree in all of it share a
                weight, so that a draw costs less than the data's size.
            units: Each row's unit, or None.
            stratum_sizes: For each row, the number of independent samples in the smallest rate that it is part of.
        """
        shapes = concentration(stratum_sizes)
        if units is not None:
            sources = units.unique(return_inverse=True)[1]
            return cls(sources, sources.bincount(shapes) / sources.bincount())
        sources = torch.zeros(len(shapes), dtype=torch.long)
        for column in columns:
            sources = (sources * (column.max() + 2) + column + 1).unique(return_inverse=True)[1]
        return cls(sources, sources.bincount(shapes))

    def with_rows(self, shapes: Tensor) -> "Resampling":
        """Add made-up rows at the end, each a source of its own."""
        added = len(self.shapes) + torch.arange(len(shapes))
        return Resampling(torch.cat([self.sources, added]), torch.cat([self.shapes, shapes]))

    def weights(self, table_size: int) -> Iterator[Tensor]:
        """Yield sources by draws, a few at a time. The first draw has every weight at its mean, and is not random."""
        size = max(len(self.shapes), table_size)
        draws, step = min(_MOST_DRAWS, max(_FEWEST_DRAWS, _WORK // size)), max(1, _CHUNK // size)
        rng, shapes = np.random.default_rng(0), self.shapes.numpy()[:, None]
        yield torch.ones(len(shapes), 1, dtype=torch.float64)
        for done in range(0, draws, step):
            weights = rng.standard_gamma(shapes, (len(shapes), min(step, draws - done))) / shapes
            yield torch.from_numpy(weights).clamp_min_(1e-30)

    def summing(self, rows: Tensor, places: Tensor, amounts: Tensor, size: int) -> Tensor:
        """Return the sparse matrix from ``weights`` to a table, in which ``rows`` add ``amounts`` to ``places``."""
        entries = torch.stack([places, self.sources[rows]])
        return torch.sparse_coo_tensor(
            entries, amounts, (size, len(self.shapes)), check_invariants=False
        ).coalesce()


def concentration(stratum_sizes: Tensor) -> Tensor:
    """Return the gamma shape of one sample's weight.

    With the usual shape of 1, a rate over n samples varies too little. That matters for a mean over many small
    classes. This shape gives the unbiased variance, counting one made-up sample beside the n.
    """
    return ((stratum_sizes - 2) / (stratum_sizes + 1)).clamp_min(_LEAST_CONCENTRATION)
