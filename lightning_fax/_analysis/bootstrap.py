"""A paired bootstrap of several classifiers that predicted the same samples."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

_DRAWS = 300
_FEWEST_DRAWS = 50
_ENTRIES = 10**8  # of confusion matrices, over one classifier's draws
_CONFIDENCE = 0.95


def resampled(
    value: Callable[[Tensor], float], cells: Tensor, predictions: Sequence[Tensor], shape: Sequence[int]
) -> Tensor:
    """Return draws by classifiers: the ``value`` of each one's confusion matrix, with the samples reweighted alike.

    This is Rubin's Bayesian bootstrap, which never empties a rare class. Samples that all classifiers treat alike
    share a weight, so a draw costs less than the data's size. As in Jeffreys's interval, each row of the matrix gets
    half a hit and half a miss, or one with a recall of 0 or 1 would add no width.

    Args:
        value: From a float64 matrix of ``shape`` that sums to the number of samples, to a number.
        cells: Each sample's row in the matrix, all dimensions but the last taken as one.
        predictions: For each classifier, runs by samples. Runs that differ by their seed are reweighted too.
        shape: The confusion matrix's.
    """
    kinds = cells
    for run in torch.cat(list(predictions)):
        kinds = (kinds * shape[-1] + run).unique(return_inverse=True)[1]
    sizes = kinds.bincount()
    example = torch.empty_like(sizes).scatter_(0, kinds, torch.arange(len(kinds)))
    rows, classes = cells.unique(), shape[-1]
    prior = torch.cat([rows * classes + (rows + miss) % classes for miss in (0, 1)])
    entries = [
        torch.cat([cells[example] * classes + runs[:, example], prior.expand(len(runs), -1)], 1) for runs in predictions
    ]
    sizes = torch.cat([sizes, torch.full(prior.shape, 0.5)])
    rng, size = np.random.default_rng(0), math.prod(shape)
    values = torch.empty(min(_DRAWS, max(_FEWEST_DRAWS, _ENTRIES // size)), len(entries), dtype=torch.float64)
    for draw in values:
        weights = torch.from_numpy(rng.dirichlet(sizes.numpy())) * len(cells)
        for column, runs in enumerate(entries):
            shares = torch.from_numpy(rng.dirichlet([1] * len(runs)))[:, None]
            draw[column] = value(runs.flatten().bincount((shares * weights).flatten(), size).view(*shape))
    return values


def interval(value: float, draws: Tensor) -> tuple[float, float]:
    """Return the central 95% of ``draws``, moved so that their median is ``value``.

    Unmoved, the interval of a minimum over many classes can lie wholly below the value.
    """
    low, median, high = draws.nanquantile(
        draws.new_tensor([(1 - _CONFIDENCE) / 2, 0.5, (1 + _CONFIDENCE) / 2])
    ).tolist()
    return value + low - median, value + high - median
