"""Bringing a batch to the model as the Trainer would, for the passes that we run ourselves."""

from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import move_data_to_device

from lightning_fax._util.trainer import overrides

_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def transferred(batch: Any, trainer: Trainer, data: LightningDataModule | None) -> Any:
    """Apply the Trainer's precision and device, and the user's three transfer hooks."""
    before, move, after = (_own_hook(name, trainer, data) for name in _HOOKS)
    batch, device = trainer.precision_plugin.convert_input(batch), trainer.strategy.root_device
    batch = before(batch, 0) if before else batch
    batch = move(batch, device, 0) if move else move_data_to_device(batch, device)
    return after(batch, 0) if after else batch


def has_transfer_hooks(trainer: Trainer, data: LightningDataModule | None) -> bool:
    return any(_own_hook(name, trainer, data) for name in _HOOKS)


def _own_hook(name: str, trainer: Trainer, data: LightningDataModule | None) -> Any:
    """Return the user's hook of this name, or None. The DataModule's takes precedence over the module's."""
    return next(
        (
            getattr(owner, name)
            for owner in (data, trainer.lightning_module)
            if overrides(owner, name)
        ),
        None,
    )
