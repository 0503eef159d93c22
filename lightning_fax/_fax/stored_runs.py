"""The trained weights of ``compare_focus`` runs on disk, each under a name that depends on what went into it."""

import hashlib
import inspect
import warnings
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from datetime import timedelta
from functools import partial
from itertools import islice
from pathlib import Path
from types import CellType
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from lightning_fax._util.checks import format_version
from lightning_fax._util.files import atomic_write
from lightning_fax._util.trainer import callbacks_of

_FORMAT_VERSION = (
    2  # version 1 also held scores. Its files have other names, so those runs are trained again.
)
_MOST_ITEMS = 1000
_TRAINER_SETTINGS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "precision",
    "world_size",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_train_batches",
    "limit_val_batches",
    "overfit_batches",
    "val_check_interval",
    "check_val_every_n_epoch",
    "reload_dataloaders_every_n_epochs",
)


class TrainedRun(NamedTuple):
    """The weights that one run with one seed ended with, and how long it trained."""

    state_dict: dict[str, Any]
    seconds: float

    def save(self, path: Path) -> None:
        with atomic_write(path) as draft:
            torch.save({"format_version": _FORMAT_VERSION, **self._asdict()}, draft)

    @classmethod
    def load(cls, path: Path) -> "TrainedRun | None":
        """Return None if the run must be trained: there is no such file, or it cannot be read."""
        if not path.exists():
            return None
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
            run = cls(stored["state_dict"], stored["seconds"])
        except Exception:  # the unpickler raises whatever the bytes lead it to
            warnings.warn(
                f"The stored run {path} is damaged, or holds objects other than tensors and plain values. It is "
                "trained again.",
                stacklevel=3,
            )
            return None
        format_version("compare_focus", stored, _FORMAT_VERSION)
        return run


def fingerprint(model: LightningModule, trainer: Trainer, *others: Any) -> str:
    """Return a name that changes with the initial weights, the module's and the Trainer's settings, and ``others``."""
    parts = [
        [(type(module).__name__, described(vars(module))) for module in model.modules()],
        [
            (described(value), getattr(value, "requires_grad", 0))
            for value in model.state_dict(keep_vars=True).values()
        ],
        described(model.hparams, objects=True),
        [getattr(trainer, name, None) for name in _TRAINER_SETTINGS],
        [
            (type(callback).__name__, described(_arguments(callback)))
            for callback in callbacks_of(trainer)
        ],
        others,
    ]
    return _digest(repr(parts).encode())


def described(value: Any, objects: bool = False, depth: int = 8) -> Any:
    """Return the settings that ``value`` holds as plain values. Other ``objects`` are opened only on request."""
    if value is None or isinstance(
        value, int | float | str | range | np.generic | Path | timedelta
    ):
        return value
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
        values = (
            (value.dequantize() if value.is_quantized else value)
            .detach()
            .to_dense()
            .cpu()
            .flatten()
        )
        values = values.clone(memory_format=torch.contiguous_format)
        return tuple(value.shape), _digest(values.view(torch.uint8).numpy())
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, _digest(value.tobytes())
    if not depth:
        return None
    inner = partial(described, objects=objects, depth=depth - 1)
    if isinstance(value, Mapping):
        return sorted(
            (str(key), repr(inner(item)))
            for key, item in value.items()
            if not str(key).startswith("_")
        )
    if isinstance(value, Sequence):
        return [inner(item) for item in islice(value, _MOST_ITEMS)]
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if hasattr(
        value, "__qualname__"
    ):  # a function is known by its name, and by the numbers that it closes over
        cells = [
            cell.cell_contents
            for cell in getattr(value, "__closure__", None) or ()
            if cell != CellType()
        ]
        return value.__qualname__, [number for number in cells if isinstance(number, int | float)]
    if isinstance(value, nn.Module):
        return repr(value), inner(value.state_dict())
    if objects or isinstance(value, Namespace) or is_dataclass(value):
        return type(value).__qualname__, inner(getattr(value, "__dict__", None))
    return type(value).__qualname__


def _arguments(callback: Callback) -> dict[str, Any]:
    """Return the attributes that are named after an argument of a constructor. The others are state, not settings."""
    constructors = (vars(kind).get("__init__") for kind in type(callback).__mro__)
    names = {
        name
        for init in constructors
        if inspect.isfunction(init)
        for name in inspect.signature(init).parameters
    }
    return {
        name.lstrip("_"): value
        for name, value in vars(callback).items()
        if name.lstrip("_") in names
    }


def _digest(data: Any) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
