"""Weighted logistic regression with a ridge penalty, quick enough to cross-fit."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._analysis.head_weights import CHUNK, HeadWeights

_SAMPLE = 2048  # rows that give the features' principal axes
_CURVATURE = 0.1  # a typical p (1 - p), times the number of classes that compete for a sample


class Rows(NamedTuple):
    features: Tensor
    labels: Tensor
    weights: Tensor


class Solver:
    """Minimises the weighted sum of cross-entropies plus penalty * variance * |W|^2 / 2, by L-BFGS.

    The variance is the mean over the features, so their scale does not matter. Steps are taken along whitened principal
    axes, which needs a few dozen iterations where plain L-BFGS needs hundreds. The features are never copied.
    """

    def __init__(self, like: HeadWeights, features: Tensor) -> None:
        sample = features[torch.linspace(0, len(features) - 1, min(len(features), _SAMPLE)).long()]
        mean = sample.mean(0) * (like.bias is not None)
        _, spread, axes = torch.linalg.svd(sample - mean, full_matrices=False)
        variances = spread.square() / len(sample)
        self._variance = float(variances.sum() / features.shape[1]) or 1.0
        self._like = like
        self._mean, self._axes, self._variances = (part.to(like.weight) for part in (mean, axes, variances))

    def fit(
        self, data: Sequence[Rows], penalty: float, start: HeadWeights | None = None, iterations: int = 30
    ) -> HeadWeights:
        like, total = self._like, sum(float(rows.weights.sum()) for rows in data)
        ridge, curvature = penalty * self._variance / total, _CURVATURE * 2 / like.num_classes
        scales = (curvature * self._variances + ridge).rsqrt()
        stretch = self._axes * (scales - scales[-1])[:, None]
        bias_scale = curvature**-0.5 * (like.bias is not None)
        first_weight = torch.zeros_like(like.weight) if start is None else start.weight
        first_bias = like.weight.new_zeros(len(like.weight)) if start is None or start.bias is None else start.bias

        def whitened(matrix: Tensor) -> Tensor:
            return torch.addmm(matrix * scales[-1], matrix @ self._axes.T, stretch)

        def head() -> tuple[Tensor, Tensor]:
            change = whitened(step[:, :-1])
            return first_weight + change, first_bias + bias_scale * step[:, -1] - change @ self._mean

        def loss() -> Tensor:
            weight, bias = head()
            value, by_weight, by_bias = (part / total for part in _cross_entropy(data, weight, bias))
            by_weight += ridge * weight - by_bias[:, None] * self._mean
            step.grad = torch.cat([whitened(by_weight), bias_scale * by_bias[:, None]], 1)
            return value + ridge / 2 * weight.square().sum()

        step = like.weight.new_zeros(len(like.weight), like.weight.shape[1] + 1)
        torch.optim.LBFGS(
            [step], max_iter=iterations, tolerance_change=5e-5, history_size=10, line_search_fn="strong_wolfe"
        ).step(loss)
        weight, bias = head()
        return like.holding(weight, None if like.bias is None else bias)


def _cross_entropy(data: Sequence[Rows], weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weighted sum, and its gradients by the weight and the bias."""
    value, by_weight, by_bias = weight.new_zeros(()), torch.zeros_like(weight), torch.zeros_like(bias)
    for rows in data:
        for chunk in zip(*(part.split(CHUNK) for part in rows), strict=True):
            features, labels, weights = chunk[0].to(weight), chunk[1].to(weight.device)[None], chunk[2].to(weight)
            logits = torch.addmm(bias[:, None], weight, features.T)  # classes by rows: quicker with few classes
            logs = F.pad(logits, (0, 0, int(len(weight) == 1), 0)).log_softmax(0)
            value -= logs.gather(0, labels)[0] @ weights
            errors = logs.clamp_min_(-30).exp_().mul_(weights).scatter_add_(0, labels, -weights[None])[-len(weight) :]
            by_weight.addmm_(errors, features)
            by_bias += errors.sum(1)
    return value, by_weight, by_bias
