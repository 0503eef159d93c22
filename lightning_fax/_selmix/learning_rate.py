"""Learning rates inside the user's own optimiser."""

import math
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_fax._core.checks import UsageError
from lightning_fax._lightning.changes import Changes


def set_cosine_rate(optimizers: Iterable[Optimizer], lr: float, progress: float) -> None:
    rate = lr * (1 + math.cos(math.pi * min(progress, 1))) / 2
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate


def pause_schedulers(trainer: Trainer, changes: Changes) -> None:
    for config in trainer.lr_scheduler_configs:
        changes.set(config, "scheduler", _Paused(config.scheduler.optimizer))
        changes.set(config, "reduce_on_plateau", False)


class _Paused(LRScheduler):
    """Takes the place of the module's scheduler. It changes no rate, and tells code that asks the true one."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.last_epoch = optimizer, 0

    def step(self, *args: Any, **kwargs: Any) -> None:
        pass

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {}


class SlowBackbone:
    """Scales the rate of every parameter outside the head, also of those that join the optimiser later.

    Groups are split only while the optimiser steps, so schedulers and checkpoints see the user's own groups.
    """

    def __init__(self, optimizer: Optimizer, head: Iterable[Tensor], scale: float, changes: Changes) -> None:
        if isinstance(optimizer, LBFGS):
            raise UsageError(
                "LBFGS has one rate for all parameters. Pass `backbone_lr_scale=1`, or freeze the backbone."
            )
        self._optimizer, self._head, self._scale = optimizer, set(head), scale
        self._saved: list[tuple[dict[str, Any], list[Tensor], Any]] = []
        changes.enter_context(optimizer.register_step_pre_hook(self._split))
        changes.enter_context(optimizer.register_step_post_hook(self._join))
        changes.callback(self._join)

    def _split(self, *_: Any) -> None:
        self._join()
        groups = self._optimizer.param_groups
        self._saved = [(group, group["params"], group["lr"]) for group in groups]
        for group, parameters, lr in self._saved:
            slow = [parameter for parameter in parameters if parameter not in self._head]
            if slow:
                if rest := [parameter for parameter in parameters if parameter in self._head]:
                    groups.append({**group, "params": rest})
                group.update(params=slow, lr=lr * self._scale)

    def _join(self, *_: Any) -> None:
        if self._saved:
            del self._optimizer.param_groups[len(self._saved) :]
        for group, parameters, lr in self._saved:
            group.update(params=parameters, lr=lr)
        self._saved = []
