"""Taking a trained model from a checkpoint, and putting one back. ``setting`` names the option in an error."""

from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, __version__
from lightning.pytorch.plugins import CheckpointIO, TorchCheckpointIO

from lightning_fax._util.checks import UsageError

_LISTED = 3
_VERSION = "pytorch-lightning_version"
_OF_THE_RUN = (
    "optimizer_states",
    "lr_schedulers",
    "callbacks",
    "current_model_state",
    "averaging_state",
)


def read(
    path: str,
    setting: str,
    *,
    weights_only: bool = True,
    files: CheckpointIO | None = None,
    if_trusted: str = "",
) -> dict[str, Any]:
    """Return a Lightning checkpoint, or a bare state dict in the form of one.

    ``if_trusted`` is the caller's way out, if it has one, for a file that holds other objects.
    """
    try:
        stored = (files or TorchCheckpointIO()).load_checkpoint(path, weights_only=weights_only)
    except (FileNotFoundError, IsADirectoryError) as error:
        raise UsageError(
            f"`{setting}` is {path!r}, but there is no such file. Give a trained checkpoint."
        ) from error
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # the unpickler raises whatever the bytes lead it to
        raise UsageError(
            f"`{setting}` ({path!r}) is damaged, is another kind of file, or holds objects other than tensors and "
            f"plain values. {f'If you trust it, {if_trusted}' if if_trusted else 'Give a trained checkpoint'}."
        ) from error
    if not isinstance(stored, dict):
        raise UsageError(
            f"`{setting}` ({path!r}) holds a {type(stored).__name__}, not a checkpoint or a state dict."
        )
    return stored if "state_dict" in stored else {"state_dict": stored}


def is_bare(checkpoint: dict[str, Any]) -> bool:
    return _VERSION not in checkpoint


def image_data_states(checkpoint: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the image recipes' state, with its split, under whatever the DataModule's class was called."""
    return {key: state for key, state in checkpoint.items() if _has_split(state)}


def data_state(checkpoint: dict[str, Any], data: LightningDataModule) -> dict[str, Any] | None:
    """Return what ``data`` should load. The image recipes read one another's state."""
    found = checkpoint.get(type(data).__qualname__)
    if (
        found is None
        and (others := image_data_states(checkpoint))
        and _has_split(data.state_dict())
    ):
        return next(iter(others.values()))
    return found


def load_weights(
    module: LightningModule, checkpoint: dict[str, Any], path: str, setting: str
) -> None:
    if not is_bare(checkpoint):
        module.on_load_checkpoint(checkpoint)
    if found := _mismatches(module, checkpoint):
        raise UsageError(
            f"`{setting}` ({path!r}) does not fit the model, in {len(found)} places: {'; '.join(found[:_LISTED])}. "
            "Build the model as it was trained."
        )
    module.load_state_dict(checkpoint["state_dict"], strict=False)


def updated(
    checkpoint: dict[str, Any], module: LightningModule, data: LightningDataModule
) -> dict[str, Any]:
    """Return ``checkpoint`` with the module's weights and the state of the data that they have now seen.

    The run's state describes the old weights, and is left out.
    """
    kept = {key: value for key, value in checkpoint.items() if key not in _OF_THE_RUN}
    changed = {_VERSION: __version__, **kept, "state_dict": module.state_dict()}
    if state := data.state_dict():
        earlier = image_data_states(checkpoint) if _has_split(state) else {}
        changed |= dict.fromkeys([*earlier, type(data).__qualname__], state)
    module.on_save_checkpoint(changed)
    return changed


def _has_split(state: Any) -> bool:
    return isinstance(state, dict) and state.keys() >= {"splits", "class_names", "image_size"}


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
