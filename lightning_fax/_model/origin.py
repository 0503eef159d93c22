"""The DataModule that a bare loader came from: it may normalise the batches, or follow the model."""

import warnings
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_fax._data.fields import SPLITS
from lightning_fax._data.loaders import PlainBatches
from lightning_fax._data.plain import FromLoaders
from lightning_fax._data.source import Source
from lightning_fax._data.wrapper import unwrapped
from lightning_fax._model import quiet
from lightning_fax._model.passes import checksums
from lightning_fax._util import draws
from lightning_fax._util.trainer import first_of, overrides


def follow_model(model: nn.Module, loader: Any, source: Source) -> None:
    """Give the bare loaders of an image DataModule the split and the size that the model was trained with."""
    loaders = [loader]
    if isinstance(source.base, FromLoaders):
        splits = filter(source.has, SPLITS)
        loaders += [getattr(source.base, f"{split}_dataloader")() for split in splits]
    for given in loaders:
        origin = getattr(getattr(given, "dataset", None), "image_origin", None)
        if origin is not None:
            origin.follow(given, model)


def datamodule_behind(loader: Any, model: nn.Module, trainer: Trainer | None) -> Any:
    """Return the DataModule of the model's last run, if it has transfer hooks and gives this loader's samples."""
    data = getattr(trainer, "datamodule", None)
    if data is None:
        with suppress(RuntimeError, AttributeError):  # the model has met no Trainer
            data = quiet.lightning_module_of(model).trainer.datamodule
    data = unwrapped(data)
    hooks = [hook for hook in quiet.TRANSFER_HOOKS if overrides(data, hook)]
    if not hooks:
        return None
    for split in ("val", "test", "train", "predict"):
        # The DataModule may have no such split, or none in the stage that it was set up for.
        with suppress(Exception), draws.seeded(0):
            own = first_of(getattr(data, f"{split}_dataloader")())
            if own is loader or own.dataset is loader.dataset or _ends(own) == _ends(loader):
                return data
    warnings.warn(
        f"The model was trained on batches that went through {type(data).__name__}.{hooks[0]}. "
        "This loader is not one of that DataModule's, so its batches do not. If they should, "
        "pass the DataModule: as `datamodule=` to `evaluate`, or else as the data.",
        stacklevel=4,
    )
    return None


def _ends(loader: Any) -> list[float]:
    """Return the checksums of the first and the last sample, which tell a data set that was built anew."""
    with draws.seeded(0):
        batches = PlainBatches(loader.dataset, loader.collate_fn)
        return checksums(batches[[0, len(loader.dataset) - 1]])
