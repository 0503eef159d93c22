"""The list that undoes our changes to a Trainer, an optimiser or a model."""

import copy
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

_MODULE_OWN = frozenset(vars(nn.Module()))


class Changes(ExitStack):
    """Closing it undoes them, the latest first. A hook's handle goes in by ``enter_context``."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def remember_modes(self, model: nn.Module) -> None:
        for module in model.modules():
            self.callback(setattr, module, "training", module.training)

    def remember_state(self, model: nn.Module) -> None:
        """Undo what steps will do to a LightningModule's attributes, to its lists of outputs and to its metrics."""
        for module in model.modules():
            if isinstance(module, LightningModule | Metric | MetricCollection):
                attributes = dict(vars(module))
                self.callback(_refill, vars(module), attributes)
                for name, value in attributes.items():
                    if name not in _MODULE_OWN and isinstance(value, list | dict | set):
                        self.callback(_refill, value, copy.copy(value))
            if isinstance(module, Metric):
                states = module.metric_state.items()
                vars(module).update({name: value.clone() for name, value in states if isinstance(value, Tensor)})

    def lend_tensors(self, model: nn.Module) -> None:
        """Give the model new parameter objects on the same memory, so that moving or casting it spares its own."""
        lent: dict[Tensor, nn.Parameter] = {}
        for module in model.modules():
            for name, own in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                self.set(module, name, lent.setdefault(own, nn.Parameter(own.detach(), own.requires_grad)))
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                self.set(module, name, buffer.clone())


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)
