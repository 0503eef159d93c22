"""SelMix's gain matrix as a plain function of tensors, for your own training loop."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_fax._util import rates
from lightning_fax._util.checks import UsageError, fraction, number
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import check_groups
from lightning_fax.objectives._constrained import as_objective
from lightning_fax.objectives._gradient import Entries, surrogate_gradient

__all__ = ["gain_matrix"]

_CHUNK = 2**22  # elements in a temporary; bounds the memory at thousands of classes
_SPAN = 80  # of one prototype's logits; exp(-88) is the smallest normal float32


def gain_matrix(
    objective: Objective | Callable[..., Any] | str,
    confusion: Tensor,
    prototypes: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    beta: float = 0.8,
    smoothing: float = 0.0,
    center: bool = False,
) -> Tensor:
    """Estimate how much the objective would rise from training on each pair of classes.

    For the pair (i, j), the training step lowers the cross-entropy of class i at the mixed feature
    ``beta * prototypes[i] + (1 - beta) * prototypes[j]``. It changes the weight and leaves the bias fixed. This is
    Theorem 4.1 of the SelMix paper, computed in closed form.

    With groups, i and j are cells. A cell is one class within one group: of K classes, class k in group g is cell
    ``g * K + k``. The step's target is then the class of cell i.

    Args:
        objective: An ``Objective``, its name, or a differentiable function of the joint confusion matrix. The
            gradient of an ``Objective`` is taken from its smooth ``surrogate``.
        confusion: The K by K confusion matrix, as counts or frequencies, with a row for each true class. With groups,
            a stack of one such matrix for each group.
        prototypes: The mean feature vector of each class or cell, with d columns.
        weight: The K by d weight of the final ``nn.Linear``.
        bias: Its K biases, or None.
        beta: The share of class i, the anchor, in the mixed feature.
        smoothing: The share of each class's samples to add to the diagonal, so that a class with zero recall still has
            a gain. The objective's gradient is taken at the unsmoothed matrix.
        center: Subtract the mean of the prototypes from the features, so that a direction that all cells share gives
            no gain. The logits stay as they are.

    Returns:
        A square matrix with a row for each anchor and a column for each partner. Each entry is the objective's rate of
        change under that pair's step. Its dtype is that of the prototypes and the weight, and at least float32.

    Raises:
        ValueError: If the shapes do not fit together, a tensor holds NaN or infinity, ``confusion`` has a negative
            entry or is all zero, or ``beta`` or ``smoothing`` is out of range. Also if the objective is unknown, needs
            groups that ``confusion`` lacks, or has no finite gradient.

    Examples:
        >>> confusion = torch.tensor([[9, 1], [5, 5]])  # class 1 has the lower recall
        >>> gain = gain_matrix("mean_recall", confusion, prototypes=torch.eye(2), weight=torch.eye(2))
        >>> gain.amax(1).argmax().item()  # so it is the best anchor
        1
    """
    beta, smoothing = fraction("beta", beta), number("smoothing", smoothing, 0)
    _check_tensors(confusion, prototypes, weight, bias)
    dtype = torch.promote_types(torch.promote_types(prototypes.dtype, weight.dtype), torch.float32)
    cells, predicted, sensitivity = _sensitivity(
        as_objective(objective), confusion.detach().cpu(), smoothing
    )
    with torch.no_grad(), torch.autocast(prototypes.device.type, enabled=False):
        z = prototypes.to(dtype)
        logits = torch.nn.functional.linear(
            z, weight.to(dtype), None if bias is None else bias.to(dtype)
        )
        if center:
            z = z - z[confusion.sum(-1).flatten().to(z.device) > 0].mean(0)
        places = (cells.to(z.device), predicted.to(z.device))
        effect = torch.linalg.multi_dot(
            [
                z,
                z.T,
                torch.zeros_like(logits).index_put_(places, sensitivity.to(z), accumulate=True),
            ]
        )
        return _pair_gains(logits.sub_(logits.amax(1, keepdim=True)), effect, beta)


def _sensitivity(
    objective: Objective, confusion: Tensor, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return M, the objective's gradient with respect to the row-wise logits of the confusion matrix.

    M is 0 wherever the smoothed matrix is, so it comes as the rows, the columns and the values of the other entries.
    """
    check_groups(objective, confusion.ndim == 3)
    size, total = confusion.shape[-1], float(confusion.sum())
    if total > 1.5:  # counts
        objective = objective.bind(sample_size=round(total))
    with torch.inference_mode(False):
        rows = confusion.reshape(-1, size)
        cells, predicted = rows.nonzero().T
        shares = rows[cells, predicted].double() / total
        prior = shares.new_zeros(len(rows)).index_add_(0, cells, shares)
        (present,) = prior.nonzero().T
        cells, predicted = torch.cat([cells, present]), torch.cat([predicted, present % size])
        entries = Entries(cells, predicted, len(rows) // size, size)
        gradient = _gradient(objective, entries, torch.cat([shares, 0 * prior[present]]))
    smoothed = torch.cat([shares, smoothing * prior[present]]) / (1 + smoothing)
    row_means = rates.ratio(
        torch.zeros_like(prior).index_add_(0, cells, gradient * smoothed), prior
    )
    return cells, predicted, smoothed * (gradient - row_means[cells])


def _gradient(objective: Objective, entries: Entries, shares: Tensor) -> Tensor:
    gradient = surrogate_gradient(objective, entries, shares)
    # A hinge is flat where it is satisfied. One that is flat for a classifier that guesses, too, is flat everywhere.
    if gradient is not None and not gradient.any() and objective._reads_matrices:
        places = torch.arange(entries.groups * entries.size**2)
        everywhere = entries._replace(
            cells=places // entries.size, predicted=places % entries.size
        )
        guessing = surrogate_gradient(
            objective, everywhere, shares.new_full(places.shape, 1 / len(places))
        )
        gradient = gradient if guessing is not None and guessing.any() else None
    if gradient is None:
        raise UsageError(
            f"The objective ({objective._title}) has no gradient. Compute it from the confusion matrix with "
            "differentiable torch operations (no .item(), NumPy or rounding), or give an Objective a `surrogate`."
        )
    if not gradient.isfinite().all():
        raise UsageError(
            f"The objective ({objective._title}) must give one number, not NaN, with a gradient that is not NaN or "
            "infinite. Guard its divisions, roots and logarithms against a class with no samples, no predictions or "
            "zero recall."
        )
    return gradient


def _pair_gains(logits: Tensor, effect: Tensor, beta: float) -> Tensor:
    """``effect[i, l]`` is what the objective gains when row l of the weights moves along prototype i.

    The softmax of mixed logits factors into an anchor's part and a partner's, so its expectations for all pairs are
    matrix products. They are taken tile by tile, so that neither part is ever held for all classes.
    """
    (size, classes), device = logits.shape, logits.device
    # Past this span, single precision underflows, which is far slower than double precision.
    dtype = torch.float64 if device.type == "cpu" and logits.min() < -_SPAN else logits.dtype
    gain, side, limits = logits.new_empty(size, size), max(1, _CHUNK // size), torch.finfo(dtype)
    targets = torch.arange(size, device=device) % classes
    for top in range(0, size, 2 * side):
        rows = slice(top, top + 2 * side)
        anchor = (beta * logits[rows].to(dtype)).exp_()
        weighted, own = anchor * effect[rows], effect[rows].gather(1, targets[rows, None])
        for left in range(0, size, side):
            columns = slice(left, left + side)
            partner = ((1 - beta) * logits[columns].to(dtype)).exp_()
            normalizer, expected = anchor @ partner.T, weighted @ partner.T
            expected.addmm_(
                anchor, partner.mul_(effect[columns]).T, beta=beta, alpha=1 - beta
            ).div_(normalizer)
            for pairs in (
                (normalizer < limits.tiny / limits.eps**2).nonzero().split(side)
            ):  # underflow
                i, j = pairs[:, 0] + top, pairs[:, 1] + left
                probabilities, mixed = (
                    logits[j].lerp_(logits[i], beta).softmax(1),
                    effect[j].lerp_(effect[i], beta),
                )
                expected[i - top, j - left] = torch.linalg.vecdot(probabilities, mixed).to(dtype)
            gain[rows, columns] = (
                beta * own + (1 - beta) * effect[columns].T[targets[rows]] - expected
            )
    return gain


def _check_tensors(
    confusion: Tensor, prototypes: Tensor, weight: Tensor, bias: Tensor | None
) -> None:
    size, groups = confusion.shape[-1], confusion.shape[:-2][:1]
    given = {"confusion": confusion, "prototypes": prototypes, "weight": weight, "bias": bias}
    width = prototypes.shape[-1]
    shapes = {
        "confusion": (*groups, size, size),
        "prototypes": (math.prod(groups) * size, width),
        "weight": (size, width),
        "bias": (size,),
    }
    for name, tensor in given.items():
        if tensor is not None and tensor.shape != shapes[name]:
            raise UsageError(
                f"`{name}` must have the shape {shapes[name]}, but has {tuple(tensor.shape)}."
            )
        if tensor is not None and not all(end.isfinite() for end in tensor.detach().aminmax()):
            raise UsageError(f"`{name}` holds NaN or infinite values.")
    if confusion.min() < 0 or confusion.max() == 0:
        raise UsageError(
            "`confusion` must hold counts or frequencies: none negative, and not all zero."
        )
