"""Confidence bounds on the value of an objective. They have closed forms, as a search needs thousands of them."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._util import rates
from lightning_fax.objectives._base import BoundObjective
from lightning_fax.objectives._gradient import gradient_of
from lightning_fax.objectives._parts import Margins


def objective_margins(bound: BoundObjective, tally: Tally) -> Margins | None:
    """Return the margins of an objective's value, or None if it has no gradient. They end in a dimension of 1."""
    tally = bound.scope(tally)
    value = bound.value(tally).to(tally.hits)[..., None]
    candidates = bound.minimum_over(tally)
    if candidates is not None:
        return _minimum_margins(value, *candidates)
    find_cumulants = bound.facts.task.choose(one_class=_class_cumulants, tags=_label_cumulants)
    cumulants = find_cumulants(bound, tally)
    if cumulants is None:
        return None
    variance, third = cumulants
    return _smooth_margins(value, variance, third, is_rate=not bound.reads_matrices)


def gap_margins(values: Tensor, margins: Margins) -> Margins:
    """Return the margins of the highest less the lowest of ``values``, by Newcombe's method for each pair."""
    size = values.shape[-1]
    gap = values.amax(-1, keepdim=True) - values.amin(-1, keepdim=True)

    def widest(first: Tensor, second: Tensor, sign: int) -> Tensor:
        widths = torch.zeros_like(first[..., :1])
        for g in range(size):
            pairs = values[..., g, None] - values + sign * first[..., g, None].hypot(second)
            pairs[..., g] = 0
            widths = widths.maximum(pairs.amax(-1, keepdim=True))
        return widths

    def of_gap(tail: float, growth: Tensor | float) -> tuple[Tensor, Tensor]:
        below, above = margins(tail / max(size - 1, 1), growth)
        high = widest(above, below, 1)
        below, above = margins(tail / max(size * (size - 1) / 2, 1), growth)
        low = widest(below, above, -1)
        return gap - low, high - gap

    return of_gap


def _minimum_margins(value: Tensor, candidates: Tensor, trials: Tensor) -> Margins:
    """Return the margins of the lowest of several rates."""

    def margins(tail: float, growth: Tensor | float) -> tuple[Tensor, Tensor]:
        each = tail / candidates.shape[-1]
        low, high = rates.minimum_interval(candidates, trials * growth, each, each)
        return value - low[..., None], high[..., None] - value

    return margins


def _smooth_margins(value: Tensor, variance: Tensor, third: Tensor, is_rate: bool) -> Margins:
    """Return the margins of a score interval, whose variance changes with the value as that of a count does."""

    def margins(tail: float, growth: Tensor | float) -> tuple[Tensor, Tensor]:
        z2 = rates.z_score(tail) ** 2 / growth
        shift = z2 * rates.ratio(third, variance) / 2
        radius = (z2 * variance + shift**2).sqrt()
        radius = radius.where(variance != 0, 1)  # a flat function tells nothing
        below = radius - shift
        above = radius + shift
        if is_rate:
            return below.minimum(value), above.minimum(1 - value)
        return below, above

    return margins


def _class_cumulants(bound: BoundObjective, tally: Tally) -> list[Tensor] | None:
    """Return the variance and the third cumulant of the value by the delta method, for one class a sample."""
    assert tally.matrices is not None, "the caller asks for the matrices"
    axes = (-3, -2, -1)
    trials = bound.facts.trials(tally)[..., None]
    one_sample = rates.ratio(tally.support[..., None], trials)  # as a share of the data

    # Each row of the matrix gets half a hit and half a miss, or a recall of 1 would seem certain.
    eye = torch.eye(tally.size).to(tally.hits)
    smoothed = tally.matrices + one_sample * (eye + (1 - eye) / (tally.size - 1)) / 2
    gradient = gradient_of(
        lambda leaf: _total(bound, leaf / leaf.sum(axes, keepdim=True), tally), smoothed
    )
    if gradient is None:
        return None
    few_samples = 1 + rates.ratio(torch.tensor(2), trials)  # they vary too little
    one_sample = one_sample * bound.facts.effects(tally).across_classes * few_samples
    return _cumulants(smoothed, one_sample, gradient, axes)


def _label_cumulants(bound: BoundObjective, tally: Tally) -> list[Tensor] | None:
    """Return what ``_class_cumulants`` does, for several labels a sample."""
    effects = bound.facts.effects(tally)
    one_sample = effects.by_cell.clamp_min(effects.negatives) / bound.facts.known_sample_size
    one_sample = one_sample[..., None, None]
    smoothed = tally.label_tables + one_sample / 2 * tally.present[..., None, None]
    gradient = gradient_of(lambda leaf: _total(bound, leaf, tally), smoothed)
    if gradient is None:
        return None

    # The counts do not show how the labels' errors go together. Where the value spans labels, each
    # error is taken to come with one other, as when one label is given in place of another.
    labels_read = gradient.movedim(-3, 0).flatten(1).any(1).sum()
    if labels_read > 1:
        one_sample = 2 * one_sample
    return _cumulants(smoothed, one_sample, gradient, (-4, -3, -2, -1))


def _total(bound: BoundObjective, shares: Tensor, like: Tally) -> Tensor:
    """Return the sum of the values of all classifiers, whose gradient holds that of each."""
    tally = replace(bound.facts.task.tally(shares), overlapping=like.overlapping)
    return bound.value(tally).sum()


def _cumulants(
    shares: Tensor, one_sample: Tensor, gradient: Tensor, axes: tuple[int, ...]
) -> list[Tensor]:
    return [(shares * one_sample ** (n - 1) * gradient**n).sum(axes)[..., None] for n in (2, 3)]
