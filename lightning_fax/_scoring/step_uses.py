"""Seeing which tensors a user's step takes for logits: those that it decides by, or gives to a loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_DECISIONS = {torch.argmax, Tensor.argmax, torch.max, Tensor.max, torch.topk, Tensor.topk}
_LOSSES = {F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits, F.binary_cross_entropy}
_TARGETS_ONLY, _OTHER, _HEAD = range(3)


class Use(NamedTuple):
    logits: Tensor
    from_head: bool
    targets: Tensor | None  # a loss's; a decision has none


class StepUses(TorchFunctionMode):
    """It follows where each tensor comes from, so that the argmax of one-hot targets is not taken for a decision."""

    def __init__(self, targets: Any, rows: int) -> None:
        super().__init__()
        self.found: list[Use] = []
        self._rows, self._origins = rows, WeakIdKeyDictionary()
        if isinstance(targets, Tensor):
            self._origins[targets] = _TARGETS_ONLY

    def mark_head(self, output: Tensor) -> None:
        self._origins[output] = _HEAD

    def from_head(self, tensor: Tensor) -> bool:
        return self._origins.get(tensor) == _HEAD

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        given = _tensors([*args, *(kwargs or {}).values()])
        origin = max((self._origins.get(tensor, _OTHER) for tensor in given), default=_TARGETS_ONLY)
        if origin != _TARGETS_ONLY and like_logits(given[0], self._rows):
            logits, from_head = given[0], self.from_head(given[0])
            if func in _LOSSES:
                logits = logits.logit(1e-7) if func is F.binary_cross_entropy else logits
                self.found.append(Use(logits.detach().clone(), from_head, given[1]))
            elif func in _DECISIONS and logits.shape[1:] > (1,) and _over_classes(func, args, kwargs or {}):
                self.found.append(Use(logits.detach().clone(), from_head, None))
        result = func(*args, **(kwargs or {}))
        for tensor in _tensors([args[0] if func is Tensor.__setitem__ else result]):
            self._origins[tensor] = origin
        return result


def like_logits(value: Any, rows: int) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim in (1, 2) and len(value) == rows


def _over_classes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    rest = (*args[2:], -1) if func in (torch.topk, Tensor.topk) else (*args[1:], None)
    dim = kwargs.get("dim", kwargs.get("axis", rest[0]))
    return isinstance(dim, int) and dim in (1, -1)


def _tensors(values: list[Any]) -> list[Tensor]:
    flat = (part for value in values for part in (value if isinstance(value, list | tuple) else [value]))
    return [value for value in flat if isinstance(value, Tensor)]
