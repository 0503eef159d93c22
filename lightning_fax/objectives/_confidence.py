"""Confidence bounds on constrained values. They have closed forms, as the offsets search needs thousands of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fax._data.tally import Tally
from lightning_fax._util import rates
from lightning_fax.objectives._base import Objective
from lightning_fax.objectives._checks import DEFAULT_CONFIDENCE, FloorCheck
from lightning_fax.objectives._classes import Classes
from lightning_fax.objectives._gradient import gradient_of

# How far the true values may lie below and above the observed ones. The arguments are the chance of an error on each
# side, and a factor on the size of the data.
Margins = Callable[[float, Tensor | float], tuple[Tensor, Tensor]]

_PICKING = (
    2  # the best of several tuned methods misses its bound about twice as often as a single one
)
_GROWTH = (
    0,
    2,
    100,
)  # the factors on the size of the data that are tried: from 10^0 to 10^2, in 100 steps


class Measured(NamedTuple):
    """The values that one constraint limits, in the last dimension. Names and margins are computed on request."""

    names: Callable[[], list[str]]
    values: Tensor
    floors: Tensor
    margins: Margins
    confidence: float | None
    at_most: bool = False
    labels: Tensor | None = (
        None  # the class or label of each value, where each is about a single one
    )

    def excess(
        self, tail: float, growth: Tensor | float = 1.0, *, bounded: bool = False
    ) -> Tensor:
        """Return by how much each value, or its bound, is on the wrong side. It has the gradient of the value."""
        excess = self.values - self.floors if self.at_most else self.floors - self.values
        if self.confidence is None and not bounded:
            return excess
        with torch.no_grad():
            margin = self.margins(tail, growth)[self.at_most]
        return excess + margin

    def checks(self, tail: float, rows: float | None) -> list[FloorCheck]:
        """Return a check for each value of one classifier. ``rows`` is the size of the data."""
        below, above = self.margins(tail, 1.0)
        ends = torch.stack([self.values - below, self.values + above], -1).tolist()
        checks = [
            FloorCheck.of(*row, self.at_most, self.confidence)
            for row in zip(
                self.names(), self.values.tolist(), ends, self.floors.tolist(), strict=True
            )
        ]
        if rows is None or not any(check._is_unconfirmed for check in checks):
            return checks
        growth = torch.logspace(*_GROWTH, dtype=self.values.dtype)[:, None]
        needed = torch.where(
            self.excess(tail, growth, bounded=True) <= 0, growth * rows, torch.inf
        ).amin(0)
        return [check._needing(size) for check, size in zip(checks, needed.tolist(), strict=True)]


def tails(measured: Sequence[Measured], classes: Classes) -> list[float]:
    """Return the chance of an error that each bound may have, so that all of them hold together.

    A fixed classifier needs no correction: to pass while one requirement is false, it must pass that one's bound.
    Tuning leaves every bound only just met, so their chances add up, and the allowance is divided among them
    (Bonferroni). A constraint that asked for no confidence is reported as if all had asked for the default.
    """
    asked = sum(len(part.floors) for part in measured if part.confidence is not None)
    every = sum(len(part.floors) for part in measured)
    shares = [
        _PICKING * max(asked if part.confidence else every, 1) if classes.picked else 1
        for part in measured
    ]
    return [
        (1 - (part.confidence or DEFAULT_CONFIDENCE)) / 2 / n
        for part, n in zip(measured, shares, strict=True)
    ]


def rate_margins(rate: Tensor, trials: Tensor, tail: float) -> tuple[Tensor, Tensor]:
    """Return the margins of Wilson's interval."""
    low, high = rates.wilson(rate.clamp(0, 1), trials, 1 - 2 * tail).unbind(-1)
    return rate - low, high - rate


def objective_margins(objective: Objective, tally: Tally) -> Margins | None:
    """Return the margins of a bound objective's value, or None if it has no gradient. They end in a dimension of 1."""
    tally = tally if objective.needs_groups else tally.pooled()
    value = objective._on_tally("__call__", tally).to(tally.hits)[..., None]
    if (candidates := objective._minimum_over(tally)) is not None:
        values, trials = candidates

        def of_minimum(tail: float, growth: Tensor | float) -> tuple[Tensor, Tensor]:
            each = tail / values.shape[-1]
            low, high = rates.minimum_interval(values, trials * growth, each, each)
            return value - low[..., None], high[..., None] - value

        return of_minimum
    if (
        cumulants := (_cumulants if tally.known is None else _label_cumulants)(objective, tally)
    ) is None:
        return None
    variance, third = cumulants

    def of_smooth(tail: float, growth: Tensor | float) -> tuple[Tensor, Tensor]:
        """A score interval in which the variance changes with the value, as it does for a count of rare errors."""
        z2 = rates.z_score(tail) ** 2 / growth
        shift = z2 * rates.ratio(third, variance) / 2
        radius = (
            (z2 * variance + shift**2).sqrt().where(variance != 0, 1)
        )  # a flat function tells nothing
        if objective._reads_matrices:
            return radius - shift, radius + shift
        return (radius - shift).minimum(value), (radius + shift).minimum(
            1 - value
        )  # the others are rates

    return of_smooth


def gap_margins(values: Tensor, margins: Margins) -> Margins:
    """Return the margins of the highest less the lowest of ``values``, by Newcombe's method for each pair."""
    size, gap = values.shape[-1], values.amax(-1, keepdim=True) - values.amin(-1, keepdim=True)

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
        low = widest(*margins(tail / max(size * (size - 1) / 2, 1), growth), -1)
        return gap - low, high - gap

    return of_gap


def _cumulants(objective: Objective, tally: Tally) -> tuple[Tensor, Tensor] | None:
    """Return the variance and the third cumulant of the value, by the delta method.

    Each row of the matrix gets half a hit and half a miss, or a recall of 1 would seem certain.
    """
    assert tally.matrices is not None, "the caller asks for the matrices"
    classes, eye = objective._classes, torch.eye(tally.size).to(tally.hits)
    trials = classes.trials(tally)[..., None]
    sample = rates.ratio(
        tally.support[..., None], trials
    )  # the share of the data that one sample makes up
    smoothed = tally.matrices + sample * (eye + (1 - eye) / (tally.size - 1)) / 2
    with torch.inference_mode(False), torch.enable_grad():
        leaf = smoothed.detach().clone().requires_grad_()
        shares = Tally.of(leaf / leaf.sum((-3, -2, -1), keepdim=True))._replace(
            overlapping=tally.overlapping
        )
        gradient = gradient_of(lambda: objective._on_tally("__call__", shares).sum(), leaf)
    if gradient is None:
        return None
    sample = (
        sample * classes.across_classes * (1 + rates.ratio(torch.tensor(2), trials))
    )  # few samples vary too little
    variance, third = (
        (smoothed * sample ** (n - 1) * gradient**n).sum((-3, -2, -1))[..., None] for n in (2, 3)
    )
    return variance, third


def _label_cumulants(objective: Objective, tally: Tally) -> tuple[Tensor, Tensor] | None:
    """Return what ``_cumulants`` does, for several labels a sample.

    The counts do not show how the labels' errors go together. Where the value spans labels, each error is taken to
    come with one other, as when one label is given in place of another.
    """
    classes, axes = objective._classes, (-4, -3, -2, -1)
    sample = (
        classes.rows_per_sample(tally).clamp_min(classes.negatives) / classes.known_sample_size
    )[..., None, None]
    smoothed = tally.label_tables + sample / 2 * tally.present[..., None, None]
    with torch.inference_mode(False), torch.enable_grad():
        leaf = smoothed.detach().clone().requires_grad_()
        shares = Tally.of_labels(leaf)._replace(overlapping=tally.overlapping)
        gradient = gradient_of(lambda: objective._on_tally("__call__", shares).sum(), leaf)
    if gradient is None:
        return None
    sample = sample * (2 if gradient.movedim(-3, 0).flatten(1).any(1).sum() > 1 else 1)
    variance, third = (
        (smoothed * sample ** (n - 1) * gradient**n).sum(axes)[..., None] for n in (2, 3)
    )
    return variance, third
