"""Taking a trained model from a checkpoint, and putting one back. ``setting`` names the option in an error."""

import copy
import inspect
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule, __version__
from lightning.pytorch.plugins import CheckpointIO, TorchCheckpointIO

from lightning_fax._model import record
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
    weights_only: bool | None = True,
    files: CheckpointIO | None = None,
    if_trusted: str = "",
) -> dict[str, Any]:
    """Return a Lightning checkpoint, or a bare state dict in the form of one.

    ``if_trusted`` is the caller's way out, if it has one, for a file that holds other objects.
    """
    load = (files or TorchCheckpointIO()).load_checkpoint
    # Older releases of `pytorch_lightning`, and plug-ins written for them, lack the parameter.
    has_option = "weights_only" in inspect.signature(load).parameters
    options: dict[str, Any] = {"weights_only": weights_only} if has_option else {}
    try:
        stored = load(path, **options)
    except (FileNotFoundError, IsADirectoryError) as error:
        raise UsageError(
            f"`{setting}` is {path!r}, but there is no such file. Give a trained checkpoint."
        ) from error
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # the unpickler raises whatever the bytes lead it to
        way_out = f"If you trust it, {if_trusted}" if if_trusted else "Give a trained checkpoint"
        raise UsageError(
            f"`{setting}` ({path!r}) is damaged, is another kind of file, or holds objects other "
            f"than tensors and plain values. {way_out}."
        ) from error
    if not isinstance(stored, dict):
        raise UsageError(
            f"`{setting}` ({path!r}) holds a {type(stored).__name__}, not a checkpoint or a "
            "state dict."
        )
    return stored if "state_dict" in stored else {"state_dict": stored}


def is_bare(checkpoint: dict[str, Any]) -> bool:
    """Return whether the checkpoint was a bare state dict, which Lightning did not write."""
    return _VERSION not in checkpoint


def data_state(checkpoint: dict[str, Any], data: LightningDataModule) -> dict[str, Any] | None:
    """Return the state that ``data`` should load, if the checkpoint has one."""
    states = (checkpoint[key] for key in _state_keys(checkpoint, data) if key in checkpoint)
    return next(states, None)


def load_weights(
    module: LightningModule, checkpoint: dict[str, Any], path: str, setting: str
) -> None:
    """Give the module the checkpoint's weights, or refuse a checkpoint that does not fit it."""
    if not is_bare(checkpoint):
        module.on_load_checkpoint(checkpoint)
    if found := _mismatches(module, checkpoint):
        raise UsageError(
            f"`{setting}` ({path!r}) does not fit the model, in {len(found)} places: "
            f"{'; '.join(found[:_LISTED])}. Build the model as it was trained."
        )
    module.load_state_dict(checkpoint["state_dict"], strict=False)
    record.load(module, checkpoint)


def updated(
    checkpoint: dict[str, Any], module: LightningModule, data: LightningDataModule
) -> dict[str, Any]:
    """Return ``checkpoint`` with the module's weights and the state of the data that they have now seen.

    The run's state describes the old weights, and is left out.
    """
    kept = {key: value for key, value in checkpoint.items() if key not in _OF_THE_RUN}
    changed = {_VERSION: __version__, **kept, "state_dict": module.state_dict()}
    if state := data.state_dict():
        changed |= dict.fromkeys(_state_keys(checkpoint, data), state)
    record.save(module, changed)
    module.on_save_checkpoint(changed)
    return changed


def _state_keys(checkpoint: dict[str, Any], data: LightningDataModule) -> list[str]:
    """Return the key under which Lightning keeps the data's state, and the one that its ``state_key_in`` names.

    With that hook, a DataModule reads the state that another class has written.
    """
    hook = getattr(data, "state_key_in", None)
    other = hook(checkpoint) if hook else None
    return [key for key in (type(data).__qualname__, other) if key]


def _mismatches(module: LightningModule, checkpoint: dict[str, Any]) -> list[str]:
    ours = module.state_dict()
    theirs = checkpoint["state_dict"]
    found = [
        f"{name} has the shape {tuple(theirs[name].shape)} there and {tuple(value.shape)} here"
        for name, value in ours.items()
        if name in theirs and type(value) is torch.Tensor and value.shape != theirs[name].shape
    ]
    missing = [name for name in ours if name not in theirs]
    unexpected = [name for name in theirs if name not in ours]
    if (missing or unexpected) and not found:
        # A layer's own hooks may fill in or rename keys, which only a trial can show.
        own_state = copy.deepcopy(ours)
        missing, unexpected = module.load_state_dict(theirs, strict=False)
        module.load_state_dict(own_state, strict=False)
    if module.strict_loading or ours.keys().isdisjoint(theirs):
        found += [f"{name} is missing" for name in missing]
        found += [f"{name} is not in the model" for name in unexpected]
    return found
