"""Loading ``init_from``."""

import pickle
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging

from lightning_fax._core.checks import UsageError
from lightning_fax._lightning.trainer import callbacks_of, datamodule_of
from lightning_fax._lightning.wrapper import unwrapped

_LISTED = 3


def load(trainer: Trainer, module: LightningModule, path: str) -> None:
    checkpoint = _read(trainer, path)
    if "pytorch-lightning_version" in checkpoint:
        module.on_load_checkpoint(checkpoint)
    if found := _mismatches(module, checkpoint):
        raise UsageError(
            f"`init_from` ({path!r}) does not fit the model, in {len(found)} places: {'; '.join(found[:_LISTED])}. "
            "Build the model as it was trained."
        )
    module.load_state_dict(checkpoint["state_dict"], strict=False)
    if follow := getattr(
        unwrapped(datamodule_of(trainer)), "_fine_tune_from", None
    ):  # the image recipes keep their split
        follow(checkpoint)
    for callback in callbacks_of(trainer):
        if isinstance(callback, WeightAveraging):  # round 0 measures its copy of the model, so let it copy again
            callback.setup(trainer, module, "fit")


def _read(trainer: Trainer, path: str) -> dict[str, Any]:
    """Return a Lightning checkpoint, or a bare state dict in the form of one."""
    try:
        stored = trainer.strategy.checkpoint_io.load_checkpoint(path, weights_only=True)
    except (FileNotFoundError, IsADirectoryError) as error:
        raise UsageError(f"`init_from` is {path!r}, but there is no such file. Give a trained checkpoint.") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, IndexError, KeyError) as error:
        raise UsageError(
            f"`init_from` ({path!r}) is damaged, or holds objects other than tensors and plain values. If you trust "
            "it, load the weights into the model yourself, and leave `init_from` out."
        ) from error
    if not isinstance(stored, dict):
        raise UsageError(f"`init_from` ({path!r}) holds a {type(stored).__name__}, not a checkpoint or a state dict.")
    return stored if "state_dict" in stored else {"state_dict": stored}


def _mismatches(module: LightningModule, checkpoint: dict[str, Any]) -> list[str]:
    ours, theirs = module.state_dict(), checkpoint["state_dict"]
    found = [
        f"{name} has the shape {tuple(theirs[name].shape)} there and {tuple(value.shape)} here"
        for name, value in ours.items()
        if name in theirs and type(value) is torch.Tensor and value.shape != theirs[name].shape
    ]
    if module.strict_loading or ours.keys().isdisjoint(theirs):
        found += [f"{name} is missing" for name in ours if name not in theirs]
        found += [f"{name} is not in the model" for name in theirs if name not in ours]
    return found
