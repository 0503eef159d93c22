"""Taking a trained model from a checkpoint, and putting one back. ``setting`` names the option in an error."""

import pickle
from typing import Any

import torch
from lightning.pytorch import LightningModule, __version__
from lightning.pytorch.plugins import CheckpointIO, TorchCheckpointIO

from lightning_fax._core.checks import UsageError

_LISTED = 3
_VERSION = "pytorch-lightning_version"
_OF_THE_RUN = ("optimizer_states", "lr_schedulers", "callbacks", "current_model_state", "averaging_state")


def read(path: str, setting: str, weights_only: bool = True, files: CheckpointIO | None = None) -> dict[str, Any]:
    """Return a Lightning checkpoint, or a bare state dict in the form of one."""
    try:
        stored = (files or TorchCheckpointIO()).load_checkpoint(path, weights_only=weights_only)
    except (FileNotFoundError, IsADirectoryError) as error:
        raise UsageError(f"`{setting}` is {path!r}, but there is no such file. Give a trained checkpoint.") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, IndexError, KeyError) as error:
        way_out = "load the weights into the model yourself, and leave `init_from` out"
        raise UsageError(
            f"`{setting}` ({path!r}) is damaged, or holds objects other than tensors and plain values. If you trust "
            f"it, {way_out if setting == 'init_from' else 'add `--weights_only false`'}."
        ) from error
    if not isinstance(stored, dict):
        raise UsageError(f"`{setting}` ({path!r}) holds a {type(stored).__name__}, not a checkpoint or a state dict.")
    return stored if "state_dict" in stored else {"state_dict": stored}


def load_weights(module: LightningModule, checkpoint: dict[str, Any], path: str, setting: str) -> None:
    if _VERSION in checkpoint:
        module.on_load_checkpoint(checkpoint)
    if found := _mismatches(module, checkpoint):
        raise UsageError(
            f"`{setting}` ({path!r}) does not fit the model, in {len(found)} places: {'; '.join(found[:_LISTED])}. "
            "Build the model as it was trained."
        )
    module.load_state_dict(checkpoint["state_dict"], strict=False)


def with_weights_of(module: LightningModule, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return ``checkpoint`` with the module's weights, and without the run's state, which describes the old ones."""
    kept = {key: value for key, value in checkpoint.items() if key not in _OF_THE_RUN}
    changed = {_VERSION: __version__, **kept, "state_dict": module.state_dict()}
    module.on_save_checkpoint(changed)
    return changed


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
