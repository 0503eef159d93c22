"""Reading the Trainer. The attributes here are public, though Lightning's type annotations lack some."""

import sys
from typing import Any, TypeGuard

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden


def _namesakes(*kinds: type) -> tuple[type, ...]:
    """Return Lightning's classes, and those of the same name in ``pytorch_lightning`` if the user has imported it."""
    old = sys.modules.get("pytorch_lightning")
    return (*kinds, *(getattr(old, kind.__name__) for kind in kinds if old))


def is_lightning_module(model: Any) -> TypeGuard[LightningModule]:
    return isinstance(model, _namesakes(LightningModule))


def overrides(owner: Any, hook: str) -> bool:
    """Return whether a module, DataModule or callback of either Lightning package has its own ``hook``."""
    bases = _namesakes(LightningModule, LightningDataModule, Callback)
    return any(
        isinstance(owner, base) and hasattr(base, hook) and is_overridden(hook, owner, base)
        for base in bases
    )


def callbacks_of(trainer: Any) -> list[Callback]:
    return trainer.callbacks


def datamodule_of(trainer: Any) -> LightningDataModule | None:
    return trainer.datamodule


def first_of(loaders: Any) -> Any:
    """Return the first loader of whatever a ``val_dataloader`` hook may return, and an empty one if there is none."""
    return next(
        iter(
            (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened
        ),
        [],
    )


def half_precision(trainer: Any) -> torch.dtype | None:
    """Return the 16-bit type that the Trainer computes in, if it uses one."""
    return {"16": torch.float16, "bf16": torch.bfloat16}.get(trainer.precision.partition("-")[0])


def averages_weights(trainer: Any) -> bool:
    return any(isinstance(callback, WeightAveraging) for callback in trainer.callbacks)


def is_dev_run(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)
