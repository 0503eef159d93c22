"""Weighted logistic regression with a ridge penalty, quick enough to cross-fit."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data.outputs import Outputs
from lightning_fax._model.head import CHUNK, Head

_SAMPLE = 2048  # rows that give the features' principal axes
_CURVATURE = 0.1  # a typical p (1 - p), times the number of classes that compete for a sample
_WIDEST = 8  # a column that spreads more than this many times the median column is scaled down
_LEAST_LOGIT = -30  # the exponential of a smaller one would be denormal, and slow

# L-BFGS.
_HISTORY = 10
_HALVINGS = 20
_TOLERANCE = 3e-5


def head_of_zeros(rows: Outputs) -> Head:
    """Return a head of zeros that takes these rows' features."""
    assert rows.features is not None
    weight = rows.features.new_zeros(rows.task.num_classes, rows.features.shape[1])
    return Head(weight, weight.new_zeros(len(weight)), weight.dtype)


class Solver:
    """Minimises the weighted sum of cross-entropies plus penalty * variance * |W|^2 / 2, by L-BFGS.

    The variance is the mean over the features, so their overall scale does not matter. A column on a very different
    scale from the others, such as an income among flags, is treated as if it had been brought near them. Steps are
    preconditioned along the principal axes, which takes a dozen iterations where plain L-BFGS takes hundreds.

    Args:
        like: A head with the shape and the type that the fitted ones must have. The solver computes on its device,
            and moves each tensor of features there once, if it fits.
        rows: Typical rows. Their features set the scale, and their task sets the loss.
        positive_weights: With several labels a sample, the weight of each label where a sample has it.
    """

    def __init__(self, like: Head, rows: Outputs, positive_weights: Tensor | float = 1.0) -> None:
        assert like.weight is not None and rows.features is not None
        self._like = like
        self._has_bias = like.bias is not None
        self._has_centres = rows.task.choose(one_class=self._has_bias, tags=False)
        self._on_device: dict[Tensor, Tensor] = {}
        self._loss = rows.task.choose(one_class=_softmax_loss, tags=_sigmoid_loss)
        signed: Callable[[Tensor], Tensor] = partial(_signed, positive_weights)
        self._encode = rows.task.choose(one_class=lambda labels: labels, tags=signed)

        spaced = torch.linspace(0, len(rows) - 1, min(len(rows), _SAMPLE)).long()
        sample = rows.features[spaced]
        mean = sample.mean(0) * self._has_bias
        scales = _column_scales(sample)
        sample = (sample - mean) / scales
        # Decompose whichever is smaller: the rows, or their scatter matrix.
        is_tall = len(sample) > len(mean)
        _, spread, axes = torch.linalg.svd(sample.T @ sample if is_tall else sample, False)
        variances = (spread if is_tall else spread.square()) / len(sample)
        self._variance = float(sample.square().mean()) or 1.0
        self._mean = mean.to(like.weight)
        self._scales = scales.to(like.weight)
        self._axes = axes.to(like.weight)
        self._axis_variances = variances.to(like.weight)
        self._shape = len(like.weight), len(mean) + 1

    def fit(
        self,
        parts: Sequence[tuple[Outputs, Tensor]],
        penalty: float,
        start: Head | None = None,
        iterations: int = 30,
    ) -> Head:
        """Return the head after at most ``iterations`` steps from ``start``, or from zeros.

        Each of ``parts`` is some rows with features, and a weight for each row.
        """
        total = sum(float(weights.sum()) for _, weights in parts)
        chunks = [chunk for part in parts for chunk in self._chunks(*part)]
        ridge = penalty * self._variance / total

        def loss(
            point: Tensor, with_gradient: bool = True, bends: Tensor | None = None
        ) -> tuple[float, Tensor]:
            """Return the loss and its gradient. Add each class's p (1 - p) x to ``bends``."""
            weight, bias = self._head_at(point)
            value = point.new_zeros(())
            gradient = torch.zeros_like(point)
            for features, labels, weights in chunks:
                features = features.to(weight)
                # Classes by rows is the quicker layout where there are few classes.
                logits = torch.addmm(bias[:, None], weight, features.T)
                chunk_value, by_logits = self._loss(logits, labels, weights)
                value += chunk_value
                if with_gradient:
                    _add_rows(gradient, by_logits, features)
                if bends is not None:
                    errors = by_logits.abs_()  # the row's weight times p, or times 1 - p
                    _add_rows(bends, errors * (1 - errors / weights), features)

            penalised = F.pad(point[:, :-1], (0, 1))
            gradient = self._standardised(gradient / total) + ridge * penalised
            return float(value / total + ridge / 2 * penalised.square().sum()), gradient

        point = self._mean.new_zeros(self._shape)
        if start is not None and start.weight is not None:
            point[:, :-1] = start.weight * self._scales
            if start.bias is not None:
                point[:, -1] = start.bias + start.weight @ self._mean
        bends = torch.zeros_like(point)
        first = loss(point, bends=bends if self._has_centres else None)
        preconditioned = self._preconditioner(self._standardised(bends / total), ridge)
        weight, bias = self._head_at(_minimise(loss, preconditioned, point, first, iterations))
        return self._like.holding(weight, bias if self._has_bias else None)

    def _preconditioner(self, bends: Tensor, ridge: float) -> Callable[[Tensor], Tensor]:
        """Return the function that multiplies a gradient by a guess at the inverse Hessian.

        A class's loss bends only at the rows that are in doubt about it, which lie far from the mean
        of all rows. So its weights are turned about the centre of those rows.

        Args:
            bends: For each class, the mean over the rows of p (1 - p) times their features and a 1.
                With zeros, the guess is the same for all classes.
            ridge: The curvature of the penalty.
        """
        least = _CURVATURE * 2 / self._like.num_classes
        curvature = bends[:, -1].mean().clamp_min(least)
        centres = bends[:, :-1] / bends[:, -1:].clamp_min(least / 100)
        inverse = 1 / (curvature * self._axis_variances + ridge)

        def preconditioned(gradient: Tensor) -> Tensor:
            by_bias = gradient[:, -1:]
            by_weight = gradient[:, :-1] - by_bias * centres
            # Directions that the sample does not span count as the narrowest axis.
            along_axes = (by_weight @ self._axes.T * (inverse - inverse[-1])) @ self._axes
            weight = by_weight * inverse[-1] + along_axes
            bias = by_bias / curvature - (weight * centres).sum(1, keepdim=True)
            return torch.cat([weight, bias], 1)

        return preconditioned

    def _standardised(self, sums: Tensor) -> Tensor:
        """Return what ``_add_rows`` would have given for centred and scaled features."""
        of_ones = sums[:, -1:]
        of_features = (sums[:, :-1] - of_ones * self._mean) / self._scales
        return torch.cat([of_features, of_ones * self._has_bias], 1)

    def _head_at(self, point: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias. A point holds both for centred and scaled features, with the bias last."""
        weight = point[:, :-1] / self._scales
        return weight, point[:, -1] - weight @ self._mean

    def _chunks(self, rows: Outputs, weights: Tensor) -> list[tuple[Tensor, ...]]:
        """Return the features, labels and weights of the rows that have a weight, in chunks on the device.

        Features that do not fit there stay on the host.
        """
        features = rows.features
        assert features is not None
        device = self._mean.device
        kept = weights.nonzero()[:, 0]
        with contextlib.suppress(torch.OutOfMemoryError):
            if features not in self._on_device:
                self._on_device[features] = (
                    features  # so that a move that fails is tried only once
                )
                self._on_device[features] = features.to(device)
            placed = self._on_device[features]
            features = placed if len(kept) == len(placed) else placed[kept]
        if len(features) > len(kept):
            features = features[kept]
        labels = self._encode(rows.labels[kept]).to(device)
        columns = features, labels, weights[kept].to(self._mean)
        return list(zip(*(column.split(CHUNK) for column in columns), strict=True))


def _add_rows(sums: Tensor, factors: Tensor, features: Tensor) -> None:
    """Add each class's weighted sum of the features to ``sums``, and the sum of its factors to the last column."""
    sums[:, :-1].addmm_(factors, features)
    sums[:, -1] += factors.sum(1)


def _column_scales(sample: Tensor) -> Tensor:
    """Return what to divide each column by: 1, unless it is far wider or far narrower than the median column."""
    deviations = (sample - sample.median(0).values).abs()
    spread = deviations.square().mean(0).sqrt()
    reach = deviations.amax(0)
    typical = spread[spread > 0].median().nan_to_num(1)
    # A column that is mostly constant, such as a nearly dead unit, may be far larger on new rows.
    varies = deviations.median(0).values > 1e-4 * sample.abs().amax(0)
    is_narrow = (reach < typical) & varies
    return (reach / typical).where(is_narrow, (spread / typical / _WIDEST).clamp_min(1))


def _softmax_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted sum of cross-entropies, and its gradient. ``logits`` is K by N, and is overwritten."""
    outputs = len(logits)
    if outputs == 1:  # a single logit stands for (0, logit)
        logits = F.pad(logits, (0, 0, 1, 0))
    logits.sub_(logits.amax(0))
    own = logits.gather(0, labels[None])[0]
    exponentials = logits.clamp_min_(_LEAST_LOGIT).exp_()
    sums = exponentials.sum(0)
    gradient = exponentials.mul_(weights / sums).scatter_add_(0, labels[None], -weights[None])
    return (sums.log() - own) @ weights, gradient[-outputs:]


def _sigmoid_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the same for several labels a sample, given as ``_signed`` returns them."""
    signed = labels.T * weights
    against = logits.mul_(-signed.sign()).clamp_min_(_LEAST_LOGIT)
    value = (F.softplus(against) * signed.abs()).sum()
    return value, against.sigmoid_().mul_(-signed)


def _signed(positive_weights: Tensor | float, flags: Tensor) -> Tensor:
    """Return each label as its weight, with a minus for a negative and 0 where it is unknown."""
    return (flags == 1) * positive_weights - (flags == 0).float()


class _Step(NamedTuple):
    """How a step moved the point, how that changed the gradient, and the inner product of the two."""

    moved: Tensor
    change: Tensor
    preconditioned_change: Tensor
    product: Tensor


def _minimise(
    loss: Callable[[Tensor, bool], tuple[float, Tensor]],
    preconditioned: Callable[[Tensor], Tensor],
    point: Tensor,
    at_point: tuple[float, Tensor],
    iterations: int,
) -> Tensor:
    """Run L-BFGS on a convex loss. ``torch.optim.LBFGS`` takes no preconditioner, and starts with very short steps."""
    value, gradient = at_point
    direction = preconditioned(gradient)
    history: deque[_Step] = deque(maxlen=_HISTORY)
    scale = point.new_full((), 0.25)
    for steps_left in reversed(range(iterations)):
        # The two-loop recursion. The preconditioner is linear, so it need not be applied again.
        rest = -gradient
        step = -direction
        shares = []
        for past in reversed(history):
            share = (past.moved * rest).sum() / past.product
            rest -= share * past.change
            step -= share * past.preconditioned_change
            shares.append(share)
        step *= scale
        for past, share in zip(history, reversed(shares), strict=True):
            step += (share - (past.change * step).sum() / past.product) * past.moved
        slope = float((gradient * step).sum())
        if not slope < -_TOLERANCE:  # also where it is NaN
            break

        # Shorten the step to the minimum of a parabola, until the loss falls enough.
        for _ in range(_HALVINGS):
            new_value, new_gradient = loss(point + step, steps_left > 0)
            if new_value <= value + 1e-4 * slope:
                break
            shorter = min(0.5, max(0.1, slope / 2 / (slope + value - new_value)))
            step *= shorter
            slope *= shorter
        else:
            break
        point = point + step
        if not steps_left:  # which is why the last step needs no gradient
            break

        new_direction = preconditioned(new_gradient)
        change = new_gradient - gradient
        product = (step * change).sum()
        if product > 0:
            history.append(_Step(step, change, new_direction - direction, product))
            scale = product / (change * history[-1].preconditioned_change).sum()
        value, gradient, direction = new_value, new_gradient, new_direction
    return point
