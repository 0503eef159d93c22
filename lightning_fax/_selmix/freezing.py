"""Holding parts of the model still."""

from typing import Any

from torch import nn

from lightning_fax._lightning.changes import Changes


def backbone_parameters(model: nn.Module, head: nn.Module) -> list[nn.Parameter]:
    own = set(head.parameters())
    return [parameter for parameter in model.parameters() if parameter not in own]


def freeze_backbone(model: nn.Module, head: nn.Module, changes: Changes) -> None:
    for parameter in backbone_parameters(model, head):
        if parameter.requires_grad:
            changes.set(parameter, "requires_grad", False)


def fix_running_statistics(model: nn.Module, changes: Changes) -> None:
    """Keep norm layers on their stored statistics. A hook does it, as a user's ``self.train()`` may come any time."""
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            module.training = False
            changes.enter_context(module.register_forward_pre_hook(_to_eval))


def _to_eval(module: nn.Module, args: Any) -> None:
    if module.training:
        module.training = False
