"""SelMix's gain matrix as a plain function of tensors, for your own training loop."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data.tally import Entries
from lightning_fax._util import rates
from lightning_fax._util.checks import UsageError, fraction, number
from lightning_fax.objectives._base import BoundObjective, ObjectiveLike
from lightning_fax.objectives._binding import bind
from lightning_fax.objectives._gradient import gradient_of

__all__ = ["gain_matrix"]

_CHUNK = 2**22  # elements in a temporary; bounds the memory at thousands of classes
_SPAN = 80  # of one prototype's logits; exp(-88) is the smallest normal float32


def gain_matrix(
    objective: ObjectiveLike | BoundObjective,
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
    beta = fraction("beta", beta)
    smoothing = number("smoothing", smoothing, 0)
    _check_tensors(confusion, prototypes, weight, bias)
    cells, predicted, sensitivity = _sensitivity(
        bind(objective), confusion.detach().cpu(), smoothing
    )
    dtype = torch.promote_types(torch.promote_types(prototypes.dtype, weight.dtype), torch.float32)
    device = prototypes.device
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        z = prototypes.to(dtype)
        logits = F.linear(z, weight.to(dtype), None if bias is None else bias.to(dtype))
        if center:
            present = confusion.sum(-1).flatten().to(device) > 0
            z = z - z[present].mean(0)
        places = cells.to(device), predicted.to(device)
        dense = torch.zeros_like(logits).index_put_(places, sensitivity.to(z), accumulate=True)
        effect = torch.linalg.multi_dot([z, z.T, dense])
        del dense  # as large as the result
        return _pair_gains(logits.sub_(logits.amax(1, keepdim=True)), effect, beta)


def _sensitivity(
    bound: BoundObjective, confusion: Tensor, smoothing: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return M, the objective's gradient with respect to the row-wise logits of the confusion matrix.

    M is 0 wherever the smoothed matrix is, so it comes as the rows, the columns and the values of the other entries.
    """
    bound.check_groups(confusion.ndim == 3)
    size = confusion.shape[-1]
    total = float(confusion.sum())
    if total > 1.5:  # it holds counts, and not frequencies
        bound = bound.with_facts(sample_size=round(total))
    with torch.inference_mode(False):
        rows = confusion.reshape(-1, size)
        cells, predicted = rows.nonzero().T
        shares = rows[cells, predicted].double() / total
        prior = shares.new_zeros(len(rows)).index_add_(0, cells, shares)

        # Smoothing adds an entry on the diagonal for each cell that has samples.
        (present,) = prior.nonzero().T
        cells = torch.cat([cells, present])
        predicted = torch.cat([predicted, present % size])
        entries = Entries(cells, predicted, len(rows) // size, size)
        gradient = _checked_gradient(bound, entries, F.pad(shares, (0, len(present))))
    smoothed = torch.cat([shares, smoothing * prior[present]]) / (1 + smoothing)
    row_sums = torch.zeros_like(prior).index_add_(0, cells, gradient * smoothed)
    row_means = rates.ratio(row_sums, prior)
    return cells, predicted, smoothed * (gradient - row_means[cells])


def _checked_gradient(bound: BoundObjective, entries: Entries, shares: Tensor) -> Tensor:
    """Return the surrogate's gradient at the entries, and refuse an objective that cannot steer."""
    gradient = _gradient(bound, entries, shares)
    if gradient is not None and not gradient.any() and bound.reads_matrices:
        # A hinge is flat where it is satisfied. If the surrogate is also flat for a classifier that
        # guesses, it is taken to be flat everywhere.
        size = entries.size
        places = torch.arange(entries.groups * size**2)
        everywhere = Entries(places // size, places % size, entries.groups, size)
        guessing = _gradient(bound, everywhere, shares.new_full(places.shape, 1 / len(places)))
        if guessing is None or not guessing.any():
            gradient = None
    if gradient is None:
        raise UsageError(
            f"The objective ({bound.title}) has no gradient. Compute it from the confusion matrix "
            "with differentiable torch operations (no .item(), NumPy or rounding), or give an "
            "Objective a `surrogate`."
        )
    if not gradient.isfinite().all():
        raise UsageError(
            f"The objective ({bound.title}) must give one number, not NaN, with a gradient that "
            "is not NaN or infinite. Guard its divisions, roots and logarithms against a class "
            "with no samples, no predictions or zero recall."
        )
    return gradient


def _gradient(bound: BoundObjective, entries: Entries, shares: Tensor) -> Tensor | None:
    return gradient_of(lambda at: bound.surrogate(entries.tally(at, bound.reads_matrices)), shares)


def _pair_gains(logits: Tensor, effect: Tensor, beta: float) -> Tensor:
    """Return each pair's gain: the effect on the anchor's class, less the effect that the model's softmax expects.

    ``effect[i, l]`` is what the objective gains when row l of the weights moves along prototype i. The softmax of mixed
    logits factors into an anchor's part and a partner's, so its expectations for all pairs are matrix products. They
    are taken tile by tile, so that neither part is ever held for all classes.
    """
    size, classes = logits.shape
    # Past this span, single precision underflows, which is far slower than double precision.
    is_wide = logits.device.type == "cpu" and logits.min() < -_SPAN
    dtype = torch.float64 if is_wide else logits.dtype
    smallest = torch.finfo(dtype).tiny / torch.finfo(dtype).eps ** 2
    targets = torch.arange(size, device=logits.device) % classes
    side = max(1, _CHUNK // size)
    gain = logits.new_empty(size, size)
    for top in range(0, size, 2 * side):
        rows = slice(top, top + 2 * side)
        anchor = (beta * logits[rows].to(dtype)).exp_()
        weighted = anchor * effect[rows]
        own = effect[rows].gather(1, targets[rows, None])
        for left in range(0, size, side):
            columns = slice(left, left + side)
            partner = ((1 - beta) * logits[columns].to(dtype)).exp_()
            normalizer = anchor @ partner.T
            expected = weighted @ partner.T
            expected.addmm_(anchor, partner.mul_(effect[columns]).T, beta=beta, alpha=1 - beta)
            expected.div_(normalizer)

            # Where the products underflow, take each pair's softmax directly.
            for pairs in (normalizer < smallest).nonzero().split(side):
                i, j = pairs.T
                probabilities = logits[left + j].lerp_(logits[top + i], beta).softmax(1)
                mixed = effect[left + j].lerp_(effect[top + i], beta)
                expected[i, j] = torch.linalg.vecdot(probabilities, mixed).to(dtype)

            on_target = beta * own + (1 - beta) * effect[columns].T[targets[rows]]
            gain[rows, columns] = on_target - expected
    return gain


def _check_tensors(
    confusion: Tensor, prototypes: Tensor, weight: Tensor, bias: Tensor | None
) -> None:
    size = confusion.shape[-1]
    groups = confusion.shape[:-2][:1]
    width = prototypes.shape[-1]
    expected = [
        ("confusion", confusion, (*groups, size, size)),
        ("prototypes", prototypes, (math.prod(groups) * size, width)),
        ("weight", weight, (size, width)),
        ("bias", bias, (size,)),
    ]
    for name, tensor, shape in expected:
        if tensor is None:
            continue
        if tensor.shape != shape:
            raise UsageError(
                f"`{name}` must have the shape {shape}, but has {tuple(tensor.shape)}."
            )
        if not all(end.isfinite() for end in tensor.detach().aminmax()):
            raise UsageError(f"`{name}` holds NaN or infinite values.")
    if confusion.min() < 0 or confusion.max() == 0:
        raise UsageError(
            "`confusion` must hold counts or frequencies: none negative, and not all zero."
        )
