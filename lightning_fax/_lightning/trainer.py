"""Reading the Trainer. The attributes here are public, though Lightning's type annotations lack some."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities import CombinedLoader


def callbacks_of(trainer: Any) -> list[Callback]:
    return trainer.callbacks


def datamodule_of(trainer: Any) -> LightningDataModule | None:
    return trainer.datamodule


def first_of(loaders: Any) -> Any:
    """Return the first loader of whatever a ``val_dataloader`` hook may return, and an empty one if there is none."""
    return next(iter((loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened), [])


def half_precision(trainer: Any) -> torch.dtype | None:
    """Return the 16-bit type that the Trainer computes in, if it uses one."""
    return {"16": torch.float16, "bf16": torch.bfloat16}.get(trainer.precision.partition("-")[0])


def averages_weights(trainer: Any) -> bool:
    return any(isinstance(callback, WeightAveraging) for callback in trainer.callbacks)


def is_dev_run(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)
