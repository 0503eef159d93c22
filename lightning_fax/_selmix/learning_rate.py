"""Learning rates inside the user's own optimiser."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def set_cosine_rate(optimizers: Iterable[Optimizer], lr: float, progress: float) -> None:
    rate = lr * (1 + math.cos(math.pi * min(progress, 1))) / 2
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate


class SlowBackbone:
    """Scales the rate of the backbone's parameters, wherever they share a group with the head's.

    Groups are split only while the optimiser steps, so schedulers and checkpoints see the user's own groups.
    """

    def __init__(self, optimizer: Optimizer, backbone: Iterable[Tensor], scale: float, undo: ExitStack) -> None:
        self._optimizer, self._backbone, self._scale = optimizer, set(backbone), scale
        self._saved: list[tuple[dict[str, Any], list[Tensor], Any]] = []
        undo.enter_context(optimizer.register_step_pre_hook(self._split))
        undo.enter_context(optimizer.register_step_post_hook(self._join))
        undo.callback(self._join)

    def _split(self, *_: Any) -> None:
        self._join()
        groups = self._optimizer.param_groups
        self._saved = [(group, group["params"], group["lr"]) for group in groups]
        for group, parameters, lr in self._saved:
            slow = [parameter for parameter in parameters if parameter in self._backbone]
            if slow:
                if rest := [parameter for parameter in parameters if parameter not in self._backbone]:
                    groups.append({**group, "params": rest})
                group.update(params=slow, lr=lr * self._scale)

    def _join(self, *_: Any) -> None:
        if self._saved:
            del self._optimizer.param_groups[len(self._saved) :]
        for group, parameters, lr in self._saved:
            group.update(params=parameters, lr=lr)
        self._saved = []
