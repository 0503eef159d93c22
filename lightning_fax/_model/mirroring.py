"""Mirroring: whatever a model takes from the removed part helps one row and hurts the other."""

import torch
from torch import Tensor


def mirrored(full: Tensor, focused: Tensor, scale: float) -> Tensor:
    """Return the rows focused + scale * d, and then the rows focused - scale * d, where d = full - focused.

    A convex loss on both is least at d = 0. The head is linear, so features and logits give the same result.

    >>> mirrored(torch.tensor([3.0]), torch.tensor([2.0]), 2)
    tensor([4., 0.])
    """
    pushed = scale * (full - focused)
    return torch.cat([focused + pushed, focused - pushed])
