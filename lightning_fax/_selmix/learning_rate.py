"""Setting learning rates inside the user's own optimiser."""

import math
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Trainer
from torch import nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_fax._model.changes import Changes
from lightning_fax._util.checks import UsageError


def set_cosine_rate(optimizers: Iterable[Optimizer], lr: float, progress: float) -> None:
    """Set the rate for a step that is ``progress`` of the way through a run that starts at ``lr``."""
    rate = lr * (1 + math.cos(math.pi * min(progress, 1))) / 2
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate


def pause_schedulers(trainer: Trainer, changes: Changes) -> None:
    """Keep the module's schedulers from changing any rate, until ``changes`` closes."""
    for config in trainer.lr_scheduler_configs:
        changes.set(config, "scheduler", _PausedScheduler(config.scheduler.optimizer))
        changes.set(config, "reduce_on_plateau", False)


class _PausedScheduler(LRScheduler):
    """Takes the place of the module's scheduler. It changes no rate, and reports the true one."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.last_epoch = 0

    def step(self, *args: Any, **kwargs: Any) -> None:
        pass

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {}


class LearningRates:
    """Gives the head the rate ``lr``, and every other parameter ``scale`` times the head's, also one that joins later.

    A parameter group that holds both is split only while the optimiser steps, so that schedulers and checkpoints see
    the user's own groups. Without ``lr``, the module's rates stay, and the backbone's are scaled during the step too.
    """

    def __init__(
        self,
        optimizers: list[Optimizer],
        head: nn.Module,
        lr: float | None,
        scale: float,
        changes: Changes,
    ) -> None:
        self._optimizers = optimizers
        self._head = set(head.parameters())
        self._lr = lr
        self._scale = scale
        self._during_step = changes.enter_context(Changes())
        if scale == 1:
            return
        for optimizer in optimizers:
            if isinstance(optimizer, LBFGS):
                raise UsageError(
                    "LBFGS has one rate for all parameters. Pass `backbone_lr_scale=1`, or freeze "
                    "the backbone."
                )
            changes.enter_context(optimizer.register_step_pre_hook(self._split_groups))
            changes.enter_context(
                optimizer.register_step_post_hook(lambda *_: self._during_step.close())
            )

    def decay(self, progress: float) -> None:
        """Set the rates for a step that is ``progress`` of the way through the run."""
        if self._lr is None:
            return
        set_cosine_rate(self._optimizers, self._lr, progress)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                if self._head.isdisjoint(group["params"]):
                    group["lr"] *= self._scale

    def _split_groups(self, optimizer: Optimizer, *_: Any) -> None:
        self._during_step.close()
        for group in list(optimizer.param_groups):
            head = [parameter for parameter in group["params"] if parameter in self._head]
            backbone = [parameter for parameter in group["params"] if parameter not in self._head]
            scaled_by_decay = not head and self._lr is not None
            if not backbone or scaled_by_decay:
                continue
            if head:
                optimizer.param_groups.append({**group, "params": head})
                self._during_step.callback(optimizer.param_groups.pop)
            self._during_step.callback(group.update, params=group["params"], lr=group["lr"])
            group.update(params=backbone, lr=group["lr"] * self._scale)
