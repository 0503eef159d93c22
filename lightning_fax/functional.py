"""Theorem 4.1 of the SelMix paper in closed form."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_fax._core import rates
from lightning_fax._core.checks import UsageError, fraction, number
from lightning_fax.objectives import Objective
from lightning_fax.objectives._constrained import as_objective

__all__ = ["gain_matrix"]

_CHUNK = 2**22  # elements in a temporary; bounds the memory at thousands of classes


def gain_matrix(
    objective: Objective | Callable[..., Any] | str,
    confusion: Tensor,
    prototypes: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    beta: float = 0.8,
    smoothing: float = 0.0,
) -> Tensor:
    """Return G, where G[i, j] is the objective's rate of change under a gradient step on the pair (i, j).

    The step lowers the cross-entropy of class i at the feature ``beta * z_i + (1 - beta) * z_j``. The bias is held
    fixed. G has the dtype of the prototypes and weights, and at least float32.

    >>> gain = gain_matrix("mean_recall", torch.tensor([[9, 1], [5, 5]]), torch.eye(2), torch.eye(2))
    >>> gain.argmax().item() // 2  # the best anchor is the weak class
    1

    Args:
        objective: An ``Objective``, whose surrogate is differentiated, its name, or a function.
        confusion: K by K counts or frequencies, rows true.
        prototypes: K by d, the mean feature z of each class.
        weight: K by d, as in ``nn.Linear``.
        bias: K values, or None.
        beta: The anchor's share of the mixed feature.
        smoothing: The share of each class's support to add to the diagonal, so that a class at zero recall still has
            a gain. The objective's gradient is taken at the true matrix.
    """
    beta, smoothing = fraction("beta", beta), number("smoothing", smoothing, 0)
    _check_tensors(confusion, prototypes, weight, bias)
    dtype = torch.promote_types(torch.promote_types(prototypes.dtype, weight.dtype), torch.float32)
    sensitivity = _sensitivity(as_objective(objective), confusion, smoothing).to(prototypes.device, dtype)
    with torch.no_grad(), torch.autocast(prototypes.device.type, enabled=False):
        z = prototypes.to(dtype)
        effect = torch.linalg.multi_dot([z, z.T, sensitivity])
        del sensitivity
        logits = torch.nn.functional.linear(z, weight.to(dtype), None if bias is None else bias.to(dtype))
        return _pair_gains(logits.sub_(logits.amax(1, keepdim=True)), effect, beta)


def _sensitivity(objective: Objective, confusion: Tensor, smoothing: float) -> Tensor:
    """Return M, the objective's gradient with respect to the row-wise logits of the confusion matrix."""
    with torch.inference_mode(False):
        joint = confusion.detach().cpu().to(torch.float64, copy=True)
        total = float(joint.sum())
        if total > 1.5:  # counts
            objective = objective.bind(sample_size=round(total))
        gradient = _gradient(objective, joint.div_(total))
    prior = joint.sum(1)
    joint.diagonal().add_(prior, alpha=smoothing)
    joint /= 1 + smoothing
    row_means = rates.ratio(torch.linalg.vecdot(gradient, joint), prior)
    return joint.mul_(gradient - row_means[:, None])


def _gradient(objective: Objective, joint: Tensor) -> Tensor:
    gradient = _autograd(objective, joint)
    # A hinge is flat where it is satisfied. One that is flat for a classifier that guesses, too, is flat everywhere.
    if gradient is not None and not gradient.any():
        guessing = _autograd(objective, torch.full_like(joint, 1 / joint.numel()))
        gradient = gradient if guessing is not None and guessing.any() else None
    if gradient is None:
        raise UsageError(
            f"The objective ({objective._title}) has no gradient. Compute it from the confusion matrix with "
            "differentiable torch operations (no .item(), NumPy or rounding), or give an Objective a `surrogate`."
        )
    gradient = gradient.where(rates.present(joint)[:, None], 0)
    if not gradient.isfinite().all():
        raise UsageError(
            f"The gradient of the objective ({objective._title}) is NaN or infinite. Guard its divisions, roots and "
            "logarithms against a class with no samples, no predictions or zero recall."
        )
    return gradient


def _autograd(objective: Objective, joint: Tensor) -> Tensor | None:
    with torch.enable_grad():
        leaf = joint.detach().requires_grad_()
        try:
            value = objective.surrogate(leaf)
        except RuntimeError as error:
            if "numpy" in str(error):
                return None
            raise
        if not isinstance(value, Tensor) or not value.requires_grad:
            return None
        if value.numel() != 1 or value.isnan():
            raise UsageError(f"The objective ({objective._title}) must give one number, not NaN, but gave {value}.")
        return torch.autograd.grad(value, leaf, allow_unused=True)[0]


def _pair_gains(logits: Tensor, effect: Tensor, beta: float) -> Tensor:
    """``effect[k, l]`` is what the objective gains when row l of the weights moves along prototype k.

    The softmax of mixed logits factors into an anchor's part and a partner's, so its expectations for all pairs are
    matrix products. They are taken tile by tile, so that neither part is ever held for all classes.
    """
    size, limits = len(logits), torch.finfo(logits.dtype)
    gain, side = torch.empty_like(logits), max(1, _CHUNK // size)
    for top, left in itertools.product(range(0, size, side), repeat=2):
        rows, columns = slice(top, top + side), slice(left, left + side)
        anchor, partner = (beta * logits[rows]).exp_(), ((1 - beta) * logits[columns]).exp_()
        normalizer = anchor @ partner.T
        expected = (anchor * effect[rows]) @ partner.T
        expected.addmm_(anchor, partner.mul_(effect[columns]).T, beta=beta, alpha=1 - beta).div_(normalizer)
        for pairs in (normalizer < limits.tiny / limits.eps**2).nonzero().split(side):  # underflow
            i, j = pairs[:, 0] + top, pairs[:, 1] + left
            probabilities = logits[j].lerp_(logits[i], beta).softmax(1)
            expected[i - top, j - left] = torch.linalg.vecdot(probabilities, effect[j].lerp_(effect[i], beta))
        gain[rows, columns] = beta * effect.diagonal()[rows, None] + (1 - beta) * effect[columns, rows].T - expected
    return gain


def _check_tensors(confusion: Tensor, prototypes: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    size = len(confusion)
    given = {"confusion": confusion, "prototypes": prototypes, "weight": weight, "bias": bias}
    width = prototypes.shape[-1]
    shapes = {"confusion": (size, size), "prototypes": (size, width), "weight": (size, width), "bias": (size,)}
    for name, tensor in given.items():
        if tensor is not None and tensor.shape != shapes[name]:
            raise UsageError(f"`{name}` must have the shape {shapes[name]}, but has {tuple(tensor.shape)}.")
        if tensor is not None and not all(end.isfinite() for end in tensor.detach().aminmax()):
            raise UsageError(f"`{name}` holds NaN or infinite values.")
    if confusion.min() < 0 or confusion.max() == 0:
        raise UsageError("`confusion` must hold counts or frequencies: none negative, and not all zero.")
