"""The gradient of a value in which a user's code may have a part."""

from collections.abc import Callable

import torch
from torch import Tensor


def gradient_of(function: Callable[[Tensor], Tensor], at: Tensor) -> Tensor | None:
    """Return the gradient of a function at a point. It is NaN where the value is, and None where there is none."""
    with torch.inference_mode(False), torch.enable_grad():
        leaf = at.detach().clone().requires_grad_()
        try:
            value = function(leaf)
        except RuntimeError:
            # NumPy refuses a tensor that has a gradient. Any other fault is raised again here.
            function(leaf.detach())
            return None
        if not value.requires_grad:
            return None
        if value.isnan():
            return torch.full_like(leaf, torch.nan)
        return torch.autograd.grad(value, leaf, allow_unused=True)[0]
