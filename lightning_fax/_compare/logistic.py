"""Weighted logistic regression with a ridge penalty, quick enough to cross-fit."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._model.head import CHUNK, HeadWeights

_SAMPLE = 2048  # rows that give the features' principal axes
_CURVATURE = 0.1  # a typical p (1 - p), times the number of classes that compete for a sample
_WIDEST = 8  # a column that spreads more than this many times the median column is scaled down
_HISTORY, _HALVINGS, _TOLERANCE = 10, 20, 3e-5  # of L-BFGS


class Rows(NamedTuple):
    features: Tensor
    labels: Tensor
    weights: Tensor


class _Step(NamedTuple):
    """How a step moved the point, how that changed the gradient, and the inner product of the two."""

    moved: Tensor
    change: Tensor
    preconditioned_change: Tensor
    product: Tensor


class Solver:
    """Minimises the weighted sum of cross-entropies plus penalty * variance * |W|^2 / 2, by L-BFGS.

    The variance is the mean over the features, so their overall scale does not matter. A column on a very different
    scale from the others, such as an income among flags, is treated as if it had been brought near them. Steps are
    preconditioned along the principal axes, which takes a dozen iterations where plain L-BFGS takes hundreds.

    It computes on the device of ``like``, and moves each tensor of features there once, if it fits.
    """

    def __init__(self, like: HeadWeights, features: Tensor) -> None:
        sample = features[torch.linspace(0, len(features) - 1, min(len(features), _SAMPLE)).long()]
        mean, scales = sample.mean(0) * (like.bias is not None), _column_scales(sample)
        sample = (sample - mean) / scales
        _, spread, axes = torch.linalg.svd(
            sample.T @ sample if len(sample) > len(mean) else sample, False
        )
        variances = (spread if len(sample) > len(mean) else spread.square()) / len(sample)
        self._like, self._variance = like, float(sample.square().mean()) or 1.0
        self._mean, self._scales, self._axes, self._variances = (
            part.to(like.weight) for part in (mean, scales, axes, variances)
        )
        self._on_device: dict[Tensor, Tensor] = {}

    def fit(
        self,
        data: Sequence[Rows],
        penalty: float,
        start: HeadWeights | None = None,
        iterations: int = 30,
    ) -> HeadWeights:
        """Return the head after at most ``iterations`` steps from ``start``, or from zeros."""
        like, total = self._like, sum(float(rows.weights.sum()) for rows in data)
        data, has_bias = [self._placed(rows) for rows in data], like.bias is not None
        ridge, curvature = penalty * self._variance / total, _CURVATURE * 2 / like.num_classes
        inverse = 1 / (curvature * self._variances + ridge)

        def head_at(point: Tensor) -> tuple[Tensor, Tensor]:
            """A point holds the weights for centred and scaled features, and the bias in its last column."""
            weight = point[:, :-1] / self._scales
            return weight, point[:, -1] - weight @ self._mean

        def loss(point: Tensor) -> tuple[float, Tensor]:
            value, by_weight, by_bias = (
                part / total for part in _cross_entropy(data, *head_at(point))
            )
            by_weight = (by_weight - by_bias[:, None] * self._mean) / self._scales + ridge * point[
                :, :-1
            ]
            value += ridge / 2 * point[:, :-1].square().sum()
            return float(value), torch.cat([by_weight, by_bias[:, None] * has_bias], 1)

        def preconditioned(gradient: Tensor) -> Tensor:
            by_weight = gradient[:, :-1]
            along_axes = (by_weight @ self._axes.T * (inverse - inverse[-1])) @ self._axes
            return torch.cat(
                [by_weight * inverse[-1] + along_axes, gradient[:, -1:] / curvature], 1
            )

        first = like.weight.new_zeros(len(like.weight), like.weight.shape[1] + 1)
        if start is not None:
            first[:, :-1] = start.weight * self._scales
            first[:, -1] = 0 if start.bias is None else start.bias + start.weight @ self._mean
        weight, bias = head_at(_minimise(loss, preconditioned, first, iterations))
        return like.holding(weight, bias if has_bias else None)

    def _placed(self, rows: Rows) -> Rows:
        """Return the rows that have a weight, on the device. Features that do not fit go there a chunk at a time."""
        like, features, (kept,) = self._like.weight, rows.features, rows.weights.nonzero().T
        with contextlib.suppress(torch.OutOfMemoryError):
            if features not in self._on_device:
                self._on_device[features] = features
                self._on_device[features] = features.to(like.device)
            features = (
                self._on_device[features]
                if len(kept) == len(features)
                else self._on_device[features][kept]
            )
        if len(features) > len(kept):
            features = features[kept]
        return Rows(features, rows.labels[kept].to(like.device), rows.weights[kept].to(like))


def _column_scales(sample: Tensor) -> Tensor:
    """Return what to divide each column by: 1, unless it is far wider or far narrower than the median column."""
    deviations = (sample - sample.median(0).values).abs()
    spread, reach = deviations.square().mean(0).sqrt(), deviations.amax(0)
    typical = spread[spread > 0].median().nan_to_num(1)
    # A column that is mostly constant, such as a unit that is nearly dead, may be far larger on new rows.
    is_narrow = (reach < typical) & (deviations.median(0).values > 1e-4 * sample.abs().amax(0))
    return (reach / typical).where(is_narrow, (spread / typical / _WIDEST).clamp_min(1))


def _minimise(
    loss: Callable[[Tensor], tuple[float, Tensor]],
    preconditioned: Callable[[Tensor], Tensor],
    point: Tensor,
    iterations: int,
) -> Tensor:
    """Run L-BFGS on a convex loss. ``torch.optim.LBFGS`` takes no preconditioner, and starts with very short steps."""
    (value, gradient), history = loss(point), deque[_Step](maxlen=_HISTORY)
    direction, scale = preconditioned(gradient), point.new_full((), 0.25)
    for _ in range(iterations):
        rest, step, shares = -gradient, -direction, []
        for past in reversed(history):
            shares.append((past.moved * rest).sum() / past.product)
            rest -= shares[-1] * past.change
            step -= shares[-1] * past.preconditioned_change
        step *= scale
        for past, share in zip(history, reversed(shares), strict=True):
            step += (share - (past.change * step).sum() / past.product) * past.moved
        if not (slope := float((gradient * step).sum())) < -_TOLERANCE:
            break
        for _ in range(_HALVINGS):
            new_value, new_gradient = loss(point + step)
            if new_value <= value + 1e-4 * slope:
                break
            shorter = min(
                0.5, max(0.1, slope / 2 / (slope + value - new_value))
            )  # the minimum of a parabola
            step, slope = shorter * step, shorter * slope
        else:
            break
        change, new_direction = new_gradient - gradient, preconditioned(new_gradient)
        if (product := (step * change).sum()) > 0:
            history.append(_Step(step, change, new_direction - direction, product))
            scale = product / (change * history[-1].preconditioned_change).sum()
        point, value, gradient, direction = point + step, new_value, new_gradient, new_direction
    return point


def _cross_entropy(
    data: Sequence[Rows], weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weighted sum, and its gradients by the weight and the bias."""
    value, by_weight, by_bias = (
        weight.new_zeros(()),
        torch.zeros_like(weight),
        torch.zeros_like(bias),
    )
    for rows in data:
        for chunk in zip(*(part.split(CHUNK) for part in rows), strict=True):
            features, labels, weights = chunk[0].to(weight), chunk[1][None], chunk[2]
            logits = torch.addmm(
                bias[:, None], weight, features.T
            )  # classes by rows: quicker with few classes
            if (
                labels.ndim == 3
            ):  # several labels a sample, each given as its weight, with a minus for a negative
                signed = labels[0].T * weights
                against = logits.mul_(-signed.sign()).clamp_min_(-30)
                value += (F.softplus(against) * signed.abs()).sum()
                errors = against.sigmoid_().mul_(-signed)
            else:
                logits = F.pad(logits, (0, 0, 1, 0)) if len(weight) == 1 else logits
                own = logits.sub_(logits.amax(0)).gather(0, labels)[0]
                sums = (
                    logits.clamp_min_(-30).exp_().sum(0)
                )  # smaller numbers would be denormal, and slow
                value += (sums.log() - own) @ weights
                errors = logits.mul_(weights / sums).scatter_add_(0, labels, -weights[None])[
                    -len(weight) :
                ]
            by_weight.addmm_(errors, features)
            by_bias += errors.sum(1)
    return value, by_weight, by_bias
