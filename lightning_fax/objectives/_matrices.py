"""Running users' code, which takes one confusion matrix at a time."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_fax._util.checks import UsageError


def on_matrices(
    method: Callable[[Tensor], Any], matrices: Tensor, is_batch: bool, title: str
) -> Tensor:
    """Return the number that a user's method gives for one matrix, or for each of a batch."""

    def on_one(matrix: Tensor) -> Tensor:
        try:
            result = method(matrix)
        except ZeroDivisionError:  # Python's floats, for a class with no samples or no predictions
            return matrix.new_full((), math.nan)
        if not isinstance(result, Tensor):
            result = torch.as_tensor(math.nan if result is None else result, dtype=torch.float64)
        if result.numel() != 1:
            raise UsageError(f"The objective ({title}) must give one number, but gave {result}.")
        return result.reshape(())

    if not is_batch:
        return on_one(matrices)
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.vmap(on_one)(matrices)
    except Exception:
        # Masks, branches and NumPy cannot be batched. A real fault is raised again here.
        return torch.stack([on_one(matrix) for matrix in matrices])


class OnDevice(TorchFunctionMode):
    """A context in which the operands of every torch function are moved to one device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = {name: self._moved(value) for name, value in (kwargs or {}).items()}
        return func(*self._moved(args), **options)

    def _moved(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._moved, value))
        return value.to(self.device) if isinstance(value, Tensor) else value
