"""Per-class rates of a confusion matrix (rows true, columns predicted), and their confidence intervals.

A rate with an empty denominator is 0, with a finite gradient.
"""

from statistics import NormalDist

import numpy as np
import torch
from scipy.special import betaincinv
from torch import Tensor


def ratio(part: Tensor, whole: Tensor) -> Tensor:
    return part / torch.where(whole > 0, whole, 1)


def recall(confusion: Tensor) -> Tensor:
    return ratio(confusion.diagonal(), confusion.sum(1))


def precision(confusion: Tensor) -> Tensor:
    return ratio(confusion.diagonal(), confusion.sum(0))


def present(confusion: Tensor) -> Tensor:
    """Return a mask of the classes that have samples."""
    return confusion.sum(1) > 0


def z_score(tail: float) -> float:
    """Return the value that a standard normal variable exceeds with the chance ``tail``."""
    return -NormalDist().inv_cdf(tail)


def wilson(rate: Tensor, trials: Tensor, confidence: float) -> Tensor:
    """Return the two-sided Wilson score interval, with low and high in the last dimension. No trials give (0, 1)."""
    z2 = z_score((1 - confidence) / 2) ** 2
    center = (rate * trials + z2 / 2) / (trials + z2)
    radius = (z2 * (trials * rate * (1 - rate) + z2 / 4)).sqrt() / (trials + z2)
    return torch.stack([center - radius, center + radius], dim=-1).clamp(0, 1)


def exact_lower_bound(rate: Tensor, trials: Tensor, tail: float) -> Tensor:
    """Return Clopper and Pearson's bound, which lies above the true rate with a chance of at most ``tail``."""
    pairs = torch.complex(*(part.detach().cpu().double() for part in (rate.clamp(0, 1), trials)))
    # The candidates of a search share most of their rates, and each bound is slow to compute.
    distinct, places = np.unique(pairs.numpy().ravel(), return_inverse=True)
    hits = distinct.real * distinct.imag
    bounds = np.where(hits > 0, betaincinv(hits, distinct.imag - hits + 1, tail), 0)
    return torch.from_numpy(bounds[places]).view(pairs.shape).to(rate)


def minimum_interval(
    rate: Tensor, trials: Tensor, low_tail: float, high_tail: float
) -> tuple[Tensor, Tensor]:
    """Return the least lower bound and the least upper bound of the rates in the last dimension.

    The lowest of many rates is low by chance, so the caller divides ``high_tail`` by their number. That far out,
    Wilson's upper bound is too low for a high rate, so the bound on the arcsine scale counts where it is higher.
    """
    rate = rate.clamp(0, 1)
    angle = rate.sqrt().asin() + z_score(high_tail) / (2 * trials.sqrt())
    high = wilson(rate, trials, 1 - 2 * high_tail)[..., 1].maximum(
        angle.clamp_max(torch.pi / 2).sin() ** 2
    )
    return wilson(rate, trials, 1 - 2 * low_tail)[..., 0].amin(-1), high.amin(-1)
