"""How far to trust the scores of several classifiers that predicted the same rows.

Predictions are as ``score`` takes them: one for each row, or runs by rows where several seeds predicted them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_fax._data.targets import Targets
from lightning_fax._scoring.bootstrap import Draws, draw
from lightning_fax._util import rates
from lightning_fax.objectives._base import BoundObjective
from lightning_fax.objectives._binding import bind
from lightning_fax.objectives._checks import TOLERANCE

_TAIL = 0.025  # of a 95% interval, on each side


@dataclass(frozen=True)
class Estimates:
    """What the bootstrap says of several methods.

    Attributes:
        intervals: The 95% interval of each method's value.
        tied: The eligible methods that this data cannot tell from the best.
        estimate: The value to expect from the best on new data, allowing for its having been picked on this data.
    """

    intervals: dict[str, tuple[float, float]]
    tied: tuple[str, ...]
    estimate: float


def estimate(
    bound: BoundObjective,
    targets: Targets,
    predictions: Mapping[str, Tensor],
    *,
    best: str,
    eligible: Sequence[str],
) -> Estimates:
    """Return the estimates for out-of-fold ``predictions``. ``best`` has the highest value among ``eligible``."""
    methods = dict(zip(predictions, _draw(bound, targets, *predictions.values()), strict=True))
    intervals = {name: _interval(found) for name, found in methods.items()}
    values = torch.tensor([methods[name].value for name in eligible], dtype=torch.float64)
    draws = torch.stack([methods[name].draws for name in eligible], 1)
    noise = (draws - draws.nanmean(0)).nan_to_num(0, 0, 0)
    is_tied = _is_tied(values, noise, list(eligible).index(best))
    tied = [name for name, close in zip(eligible, is_tied, strict=True) if close and name != best]
    expected = max(_expected(values, noise), intervals[best][0])
    return Estimates(intervals, tuple(tied), expected)


def interval_of(bound: BoundObjective, targets: Targets, predicted: Tensor) -> tuple[float, float]:
    """Return the 95% interval of one classifier's value."""
    return _interval(*_draw(bound, targets, predicted))


def _draw(bound: BoundObjective, targets: Targets, *predictions: Tensor) -> list[Draws]:
    bound = bind(bound, targets)
    if not bound.needs_groups:
        targets = targets.without_groups()
    return draw(bound, targets, [targets.as_runs(predicted) for predicted in predictions])


def _is_tied(values: Tensor, noise: Tensor, leader: int) -> list[bool]:
    """Return whether each method is too near the leader to tell them apart.

    This is Tukey's method: a lead must exceed what the luckiest pair of equal methods shows in 95% of the draws.
    """
    differences = noise[:, :, None] - noise[:, None]
    errors = differences.std(0)
    critical = rates.ratio(differences, errors).amax((1, 2)).quantile(1 - 2 * _TAIL)
    return (values[leader] - values < critical * errors[leader] + TOLERANCE).tolist()


def _expected(values: Tensor, noise: Tensor) -> float:
    """Pick the best method in each draw, and score it on what the draw left out (Tsamardinos et al., 2018).

    What a draw gives too much weight, the rest gives too little, so that score is the value less the draw's noise.
    Scoring the left-out rows themselves would empty rare classes, and bias a minimum by halving its data.
    """
    picks = (values + noise).argmax(1, keepdim=True)
    return min(float((values - noise).gather(1, picks).mean()), float(values.max()))


def _interval(found: Draws) -> tuple[float, float]:
    """Return the 95% interval of a value."""
    if found.rates is not None and found.rate_draws is not None:
        # An observed minimum is too low, so its interval comes from those of its rates.
        mean = found.rate_draws.mean(0)
        variance = found.rate_draws.var(0).clamp_min(1e-18)
        trials = (mean * (1 - mean) / variance).clamp_min(1)
        least, most = rates.minimum_interval(found.rates, trials, _TAIL, _TAIL / len(trials))
        return float(least), float(most)

    draws = found.draws
    first, median, last = draws.nanquantile(draws.new_tensor([_TAIL, 0.5, 1 - _TAIL])).tolist()
    # Noise pulls a value such as a user's own minimum to one side. The draws show only about a
    # third of that bias.
    bias = 3 * (float(draws.nanmean()) - found.center)
    low = found.value + first - median - max(bias, 0)
    high = found.value + last - median - min(bias, 0)
    is_rate = draws.min() > -TOLERANCE and draws.max() < 1 + TOLERANCE
    return (max(low, 0), min(high, 1)) if is_rate else (low, high)
