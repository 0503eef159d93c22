"""Per-class rates of a confusion matrix (rows true, columns predicted), and their confidence intervals.

A rate with an empty denominator is 0, with a finite gradient.
"""

from statistics import NormalDist

import torch
from torch import Tensor


def ratio(part: Tensor, whole: Tensor) -> Tensor:
    return part / torch.where(whole > 0, whole, 1)


def recall(confusion: Tensor) -> Tensor:
    return ratio(confusion.diagonal(), confusion.sum(1))


def precision(confusion: Tensor) -> Tensor:
    return ratio(confusion.diagonal(), confusion.sum(0))


def present(confusion: Tensor) -> Tensor:
    """Which classes have samples."""
    return confusion.sum(1) > 0


def wilson(rate: Tensor, trials: Tensor, confidence: float) -> Tensor:
    """Return the two-sided Wilson score interval, with low and high in the last dimension. No trials give (0, 1)."""
    z2 = NormalDist().inv_cdf(0.5 + confidence / 2) ** 2
    center = (rate * trials + z2 / 2) / (trials + z2)
    radius = (z2 * (trials * rate * (1 - rate) + z2 / 4)).sqrt() / (trials + z2)
    return torch.stack([center - radius, center + radius], dim=-1).clamp(0, 1)
