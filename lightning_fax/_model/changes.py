"""The list that undoes our changes to a Trainer, an optimiser or a model."""

import copy
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_fax._util.trainer import is_lightning_module

_DEPTH = 4
_LARGEST = 2**24  # elements; a larger table is data, not a count
_CONTAINERS = list | dict | set | deque
_MODULE_OWN = frozenset(vars(nn.Module()))


class Changes(ExitStack):
    """A record of temporary changes to a model. Closing it undoes them, the latest first.

    To have a hook removed too, pass its handle to ``enter_context``.
    """

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def overwrite(self, tensor: Tensor, values: Tensor) -> None:
        self.callback(tensor.detach().copy_, tensor.detach().clone())
        tensor.detach().copy_(values)

    def remember_modes(self, model: nn.Module) -> None:
        for module in model.modules():
            self.callback(setattr, module, "training", module.training)

    def remember_state(self, model: nn.Module) -> None:
        """Undo what steps will do to buffers, to metrics, and to a LightningModule's attributes and lists."""
        for module in model.modules():
            if is_lightning_module(module) or isinstance(module, Metric | MetricCollection):
                self.remember_attributes(module)
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                self.set(module, name, buffer.clone())

    def remember_attributes(self, owner: Any) -> None:
        self.callback(_refill, vars(owner), dict(vars(owner)))
        own = {name: value for name, value in vars(owner).items() if name not in _MODULE_OWN}
        self._remember_contents([own], _DEPTH)
        vars(owner).update(own)

    def _remember_contents(self, values: Iterable[Any], depth: int) -> None:
        for value in values if depth else ():
            value = vars(value) if _is_meter(value) else value
            if isinstance(value, _CONTAINERS):
                self.callback(_refill, value, copy.copy(value))
                self._remember_contents(
                    value.values() if isinstance(value, dict) else value, depth - 1
                )
            elif (
                isinstance(value, np.ndarray) and value.flags.writeable and value.size <= _LARGEST
            ):
                self.callback(np.copyto, value, value.copy())
            if isinstance(value, dict):  # `+=` changes a tensor in place
                value.update({k: v.clone() for k, v in value.items() if _is_tally(v)})

    def remember_weights(self, model: nn.Module) -> Callable[[], bool]:
        """Undo a swap of weights or of submodules. Return a function that tells whether the weights have changed."""
        for name, child in model.named_children():
            self.set(model, name, child)
        kept = [(p, p.data, p.detach().to("cpu", copy=True)) for p in model.parameters()]
        for parameter, data, values in kept:
            self.callback(data.copy_, values)
            self.callback(setattr, parameter, "data", data)
        return lambda: (
            not all(torch.equal(parameter.detach().cpu(), values) for parameter, _, values in kept)
        )

    def remember_parameters(self, model: nn.Module) -> None:
        """Undo a move or a cast. The parameters stay the same objects, as an average of weights may refer to them."""
        for module in model.modules():
            for name, parameter in list(
                module.named_parameters(recurse=False, remove_duplicate=False)
            ):
                self.set(module, name, parameter)
                self.set(parameter, "grad", None)
                self.set(parameter, "data", parameter.data)


def _is_meter(value: Any) -> bool:
    """Return whether ``value`` is an object that holds only plain values, such as a running average."""
    plain = int | float | str | Tensor | np.ndarray | np.number | _CONTAINERS | None
    simple = (
        hasattr(value, "__dict__")
        and not callable(value)
        and not isinstance(value, Tensor | _CONTAINERS)
    )
    return simple and all(isinstance(part, plain) for part in vars(value).values())


def _is_tally(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.requires_grad and value.numel() <= _LARGEST


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list | deque) else container.update)(content)
