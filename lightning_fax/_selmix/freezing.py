"""Holding parts of the model still. Each change registers its own undoing."""

from contextlib import ExitStack
from typing import Any

from torch import nn


def remember_modes(model: nn.Module, undo: ExitStack) -> None:
    for module in model.modules():
        undo.callback(setattr, module, "training", module.training)


def outside_head(model: nn.Module, head: nn.Module) -> list[nn.Parameter]:
    own = set(head.parameters())
    return [parameter for parameter in model.parameters() if parameter not in own]


def backbone_parameters(model: nn.Module, head: nn.Module) -> list[nn.Parameter]:
    """Return the trainable parameters outside the head."""
    return [parameter for parameter in outside_head(model, head) if parameter.requires_grad]


def freeze_backbone(model: nn.Module, head: nn.Module, undo: ExitStack) -> None:
    for parameter in backbone_parameters(model, head):
        parameter.requires_grad = False
        undo.callback(setattr, parameter, "requires_grad", True)


def fix_running_statistics(model: nn.Module, undo: ExitStack) -> None:
    """Keep norm layers on their stored statistics. A hook does it, as a user's ``self.train()`` may come any time."""
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            module.training = False
            undo.enter_context(module.register_forward_pre_hook(_to_eval))


def _to_eval(module: nn.Module, args: Any) -> None:
    if module.training:
        module.training = False
