"""Bringing a batch to the model as the Trainer would, for the passes that we run ourselves."""

from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn


def transferred(batch: Any, trainer: Trainer, model: nn.Module, data: LightningDataModule | None) -> Any:
    """Apply the Trainer's precision and device, and the user's three transfer hooks."""

    def hook(name: str, default: Any) -> Any:
        owner = data if is_overridden(name, data) else model if isinstance(model, LightningModule) else None
        return getattr(owner, name, default)

    batch = trainer.precision_plugin.convert_input(batch)
    batch = hook("on_before_batch_transfer", lambda batch, _: batch)(batch, 0)
    move = hook("transfer_batch_to_device", lambda batch, device, _: move_data_to_device(batch, device))
    return hook("on_after_batch_transfer", lambda batch, _: batch)(move(batch, trainer.strategy.root_device, 0), 0)
