"""Public attributes of the Trainer that are missing from Lightning's type annotations."""

from typing import Any

from lightning.pytorch import Callback, LightningDataModule


def callbacks_of(trainer: Any) -> list[Callback]:
    return trainer.callbacks


def datamodule_of(trainer: Any) -> LightningDataModule | None:
    return trainer.datamodule


def is_dev_run(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)
