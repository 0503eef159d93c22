"""One dropout mask for both rows of a mirrored pair. With two, their difference is noise, which mirroring magnifies."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class PairedDropout:
    """While ``rows`` is set, a dropout layer that gets that many draws a mask for half of them, and uses it twice."""

    rows: int | None = None
    _inputs: Tensor | None = None

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        for module in model.modules():
            if type(module) in _DROPOUTS:  # a subclass may do more than multiply
                undo.enter_context(module.register_forward_pre_hook(self._before))
                undo.enter_context(module.register_forward_hook(self._after, prepend=True))

    def _before(self, module: Any, args: tuple[Any, ...]) -> tuple[Tensor] | None:
        if not (module.training and module.p and args and args[0].shape[:1] == (self.rows,)):
            return None
        self._inputs = inputs = args[0]
        return (torch.ones_like(inputs[: len(inputs) // 2]),)

    def _after(self, module: nn.Module, args: Any, mask: Tensor) -> Tensor | None:
        inputs, self._inputs = self._inputs, None
        return None if inputs is None else inputs * torch.cat([mask, mask])

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model is never armed."""
        return {}
