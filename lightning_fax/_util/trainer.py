"""Reading the Trainer. The attributes here are public, though Lightning's type annotations lack some."""

from typing import Any, TypeGuard

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_fax._util.packages import both

_HOOK_OWNERS = (*both(LightningModule), *both(LightningDataModule), *both(Callback))


def is_lightning_module(model: Any) -> TypeGuard[LightningModule]:
    return isinstance(model, both(LightningModule))


def overrides(owner: Any, hook: str) -> bool:
    """Return whether a module, DataModule or callback has its own ``hook``, and not the default of either package."""
    bases = [base for base in _HOOK_OWNERS if isinstance(owner, base) and hasattr(base, hook)]
    return bool(bases) and all(is_overridden(hook, owner, base) for base in bases)


def callbacks_of(trainer: Any) -> list[Callback]:
    return trainer.callbacks


def datamodule_of(trainer: Any) -> LightningDataModule | None:
    return trainer.datamodule


def first_of(loaders: Any) -> Any:
    """Return the first loader of whatever a ``val_dataloader`` hook may return, and an empty one if there is none."""
    if not isinstance(loaders, both(CombinedLoader)):
        loaders = CombinedLoader(loaders)
    return next(iter(loaders.flattened), [])


def half_precision(trainer: Any) -> torch.dtype | None:
    """Return the 16-bit type that the Trainer computes in, if it uses one."""
    return {"16": torch.float16, "bf16": torch.bfloat16}.get(trainer.precision.partition("-")[0])


def averages_weights(trainer: Any) -> bool:
    return any(isinstance(callback, both(WeightAveraging)) for callback in trainer.callbacks)


def is_dev_run(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)
