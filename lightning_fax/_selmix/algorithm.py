"""The steps of SelMix, each as one function.

The paper is "Selective Mixup Fine-Tuning for Optimizing Non-Decomposable Objectives" (Ramasubramanian and others, ICLR
2024). A run repeats this round:

1. On the validation data, count the confusion matrix C, and take each class's mean feature, its prototype.
2. ``pair_gains``: estimate how much the objective would gain from training on each pair of classes (i, j).
3. ``pair_distribution``: turn the gains G into a distribution P over the pairs. The paper's is softmax(s G).
4. For some steps, draw pairs from P, with an anchor of class i and a partner of class j (``PairPlan.draw``). Mix their
   features with ``mix_pairs``, and descend ``mixup_loss``.

``on_features.run_selmix`` is this loop on cached features. In the callback, Lightning runs the loop, and the loss is
that of the user's own training step.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data.counts import Counts
from lightning_fax._data.outputs import by_class
from lightning_fax._data.tally import Tally
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError, count, fraction, number
from lightning_fax.functional import gain_matrix
from lightning_fax.objectives._base import BoundObjective
from lightning_fax.objectives._constrained import largest_multiplier
from lightning_fax.sampling import Proportional, ScaledSoftmax, Softmax

# With more classes or cells, the gain's products dominate a round, and float32 halves their time.
MOST_IN_DOUBLE = 500


class Settings:
    """The method's settings, checked. ``SelMixFineTune`` describes them."""

    def __init__(
        self,
        sampling: Callable[..., Any] | None = None,
        beta_min: float = 0.6,
        smoothing: float = 0.5,
        pseudo_label_every: int = 5,
    ) -> None:
        if sampling is not None and (isinstance(sampling, type) or not callable(sampling)):
            raise UsageError(
                "`sampling` must be a function or an instance, such as `Softmax()`, but is "
                f"{sampling!r}."
            )
        self.sampling = sampling or ScaledSoftmax()
        self.beta_min = fraction("beta_min", beta_min)
        self.smoothing = number("smoothing", smoothing, 0)
        self.pseudo_label_every = count("pseudo_label_every", pseudo_label_every)


def pair_gains(
    objective: BoundObjective,
    counts: Counts,
    weight: Tensor,
    bias: Tensor | None,
    settings: Settings,
) -> Tensor:
    """Return the gain G of each pair of classes or cells, by the paper's Theorem 4.1, on the head's device."""
    prototypes = counts.prototypes
    device = weight.device
    in_double = len(prototypes) <= MOST_IN_DOUBLE and device.type in ("cpu", "cuda")
    dtype = torch.float64 if in_double else torch.float32
    weight = weight.detach()
    bias = weight.new_zeros(len(weight)) if bias is None else bias.detach()
    if len(weight) == 1:  # a single logit is that of class 1, where class 0 has the logit 0
        weight = F.pad(weight, (0, 0, 1, 0))
        bias = F.pad(bias, (1, 0))
    return gain_matrix(
        objective,
        counts.confusion,
        prototypes.to(dtype).to(device),
        weight.to(dtype),
        bias.to(dtype),
        beta=(1 + settings.beta_min) / 2,  # the mean of the draws
        smoothing=settings.smoothing,
        center=len(prototypes) > len(weight),  # where there are several groups
    )


def scaled_gains(
    rule: Callable[..., Any], gain: Tensor, objective: BoundObjective, counts: Counts
) -> Tensor:
    """Return G as the rule gets it. The authors divide it by 1 plus the largest Lagrange multiplier."""
    if not isinstance(rule, Softmax):  # our other rules do not depend on the scale of the gain
        return gain
    tally = Tally.of(counts.confusion / counts.confusion.sum().double())
    return gain / (1 + largest_multiplier(objective, tally))


def pair_distribution(rule: Callable[..., Any], gain: Tensor, usable: Tensor) -> Tensor:
    """Return the rule's distribution P over the pairs of ``usable`` classes. The rule sees a gain of 0 for the rest."""
    if type(rule) not in (ScaledSoftmax, Softmax, Proportional):
        gain = gain.cpu().double()  # a user's rule may hold tensors on the host, or call NumPy
    usable = usable.to(gain.device)
    masked = ~(usable[:, None] & usable)
    weights = torch.as_tensor(rule(gain.masked_fill(masked, 0)), dtype=gain.dtype).to(gain.device)
    # NaN fails the comparison with 0 too.
    if weights.shape != gain.shape or not weights.min() >= 0 or weights.max() == math.inf:
        raise UsageError(
            f"`sampling` must return {len(gain)} by {len(gain)} finite weights, none of them "
            "negative."
        )
    weights = weights.masked_fill(masked, 0)
    if not weights.any():
        weights = (~masked).to(gain.dtype)
    return weights.div_(weights.sum())


def draw_betas(beta_min: float, rows: int, seed: int, epoch: int, batch: int, rank: int) -> Tensor:
    """Return a beta for each row, uniform between ``beta_min`` and 1."""
    rng = draws.generator(seed, epoch, batch, rank, "beta")
    return torch.empty(rows, dtype=torch.float64).uniform_(beta_min, 1, generator=rng)


def mix_pairs(features: Tensor, betas: Tensor) -> Tensor:
    """Replace both rows of each pair by beta * anchor + (1 - beta) * partner, each row with its own beta."""
    anchors = features[::2, None]
    partners = features[1::2, None]
    betas = betas.to(features.dtype).to(features.device, non_blocking=features.is_cuda)
    return partners.lerp(anchors, betas.view(-1, 2, 1)).flatten(0, 1)


def mixup_loss(mixed: Tensor, classes: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the head's cross-entropy on mixed features. Both rows of a pair have the anchor's class."""
    logits = by_class(F.linear(mixed, weight, bias), len(mixed))
    anchor_classes = classes[::2].repeat_interleave(2)
    return F.cross_entropy(logits, anchor_classes.to(logits.device))
