"""The list that undoes our changes to a Trainer, an optimiser or a model."""

import copy
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torchmetrics import Metric, MetricCollection

from lightning_fax._util.trainer import is_lightning_module

_DEPTH = 4  # of the containers that are looked into
_LARGEST = 2**24  # elements; a larger table is data, not a count
_CONTAINERS = list | dict | set | deque
_PLAIN = int | float | str | Tensor | np.ndarray | np.number | _CONTAINERS | None
_MODULE_OWN = frozenset(vars(nn.Module()))


class Changes(ExitStack):
    """A record of temporary changes to a model. Closing it undoes them, the latest first.

    To have a hook removed too, pass its handle to ``enter_context``.
    """

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute until this closes."""
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def overwrite(self, tensor: Tensor, values: Tensor) -> None:
        """Give a tensor other values until this closes."""
        self.callback(tensor.detach().copy_, tensor.detach().clone())
        tensor.detach().copy_(values)

    def remember_modes(self, model: nn.Module) -> None:
        """Undo any call of ``train`` or ``eval``."""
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
        """Undo any change to an object's attributes, and to the lists, arrays and counters among them."""
        self.callback(_refill, vars(owner), dict(vars(owner)))
        own = {name: value for name, value in vars(owner).items() if name not in _MODULE_OWN}
        self._remember_contents(own, _DEPTH)
        vars(owner).update(own)

    def remember_weights(self, model: nn.Module) -> Callable[[], bool]:
        """Undo a swap of weights or of submodules. Return a function that tells whether the weights have changed."""
        for name, child in model.named_children():
            self.set(model, name, child)
        kept = []
        for parameter in model.parameters():
            values = parameter.detach().to("cpu", copy=True)
            kept.append((parameter, values))
            self.callback(parameter.data.copy_, values)
            self.callback(setattr, parameter, "data", parameter.data)

        def have_changed() -> bool:
            return not all(torch.equal(now.detach().cpu(), before) for now, before in kept)

        return have_changed

    def remember_parameters(self, model: nn.Module) -> None:
        """Undo a move or a cast. The parameters stay the same objects, as an average of weights may refer to them."""
        for module in model.modules():
            own = list(module.named_parameters(recurse=False, remove_duplicate=False))
            for name, parameter in own:
                self.set(module, name, parameter)
                self.set(parameter, "grad", None)
                self.set(parameter, "data", parameter.data)

    def _remember_contents(self, value: Any, depth: int) -> None:
        if _is_meter(value):
            value = vars(value)
        if isinstance(value, _CONTAINERS):
            self.callback(_refill, value, copy.copy(value))
            if depth > 1:
                for part in value.values() if isinstance(value, dict) else value:
                    self._remember_contents(part, depth - 1)
        elif isinstance(value, np.ndarray) and value.flags.writeable and value.size <= _LARGEST:
            self.callback(np.copyto, value, value.copy())
        if isinstance(value, dict):
            # `+=` changes a tensor in place, so the steps get a copy.
            value.update({name: part.clone() for name, part in value.items() if _is_tally(part)})


class StepHook:
    """A module's hook that is on only while a step runs, so that a module that is pickled between steps has none.

    It keeps its id from step to step, since a compiled model would otherwise be compiled again each time.
    """

    def __init__(self, handle: RemovableHandle) -> None:
        self._id = handle.id
        hooks = handle.hooks_dict_ref()
        assert hooks is not None
        self._hooks = hooks
        self._hook = hooks.pop(handle.id)

    def turn_on(self, step: ExitStack) -> None:
        """Put the hook on its module until ``step`` closes."""
        self._hooks[self._id] = self._hook
        step.callback(self._hooks.pop, self._id, None)


def _is_meter(value: Any) -> bool:
    """Return whether ``value`` is an object that holds only plain values, such as a running average."""
    if (
        not hasattr(value, "__dict__")
        or callable(value)
        or isinstance(value, Tensor | _CONTAINERS)
    ):
        return False
    return all(isinstance(part, _PLAIN) for part in vars(value).values())


def _is_tally(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.requires_grad and value.numel() <= _LARGEST


def _refill(container: Any, content: Any) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(content)
    else:
        container.update(content)
