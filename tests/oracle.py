"""The gain of Theorem 4.1, pair by pair, by autograd alone."""

import torch
from torch.nn import functional as F


def gains_by_autograd(function, counts, prototypes, weight, bias=None, beta=0.8):
    """Differentiate the objective along each pair's descent direction.

    The paper's model: the logits of row k of the confusion matrix move as the logits of prototype k do. With
    groups, the rows are cells.
    """
    size, joint = len(prototypes), counts.flatten(0, -2).double() / counts.sum()
    change = torch.zeros_like(weight, requires_grad=True)
    moved = joint * (prototypes @ change.T).exp()
    moved = moved * (joint.sum(1) / moved.sum(1).clamp_min(1e-300))[:, None]
    (slope,) = torch.autograd.grad(function(moved.view(counts.shape)), change)
    gains, leaf = (
        torch.zeros(size, size, dtype=torch.float64),
        weight.detach().clone().requires_grad_(),
    )
    for i in range(size):
        for j in range(size):
            logits = F.linear(beta * prototypes[i] + (1 - beta) * prototypes[j], leaf, bias)
            gains[i, j] = -(
                torch.autograd.grad(F.cross_entropy(logits, torch.tensor(i % len(weight))), leaf)[
                    0
                ]
                * slope
            ).sum()
    return gains


def problem(size, width=5, scale=1.0, seed=0):
    """Return imbalanced counts, prototypes, weights and a bias."""
    rng = torch.Generator().manual_seed(seed)
    counts = (
        torch.randint(1, 9, (size, size), generator=rng) + 12 * torch.eye(size)
    ) * torch.arange(1, size + 1)[:, None]
    prototypes, weight = torch.randn(2, size, width, generator=rng, dtype=torch.float64)
    return (
        counts.long(),
        prototypes,
        scale * weight,
        torch.randn(size, generator=rng, dtype=torch.float64),
    )
