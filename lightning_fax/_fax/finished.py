"""The finished runs of a comparison on disk, each under a name that says what went into it."""

import hashlib
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_fax._core import rows
from lightning_fax._core.checks import format_version
from lightning_fax._core.files import atomic_write
from lightning_fax._lightning.trainer import callbacks_of

_FORMAT_VERSION = 1
_MOST_ITEMS = 1000
_TRAINER_SETTINGS = (
    "max_epochs",
    "max_steps",
    "precision",
    "world_size",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "limit_train_batches",
)


@dataclass(frozen=True)
class Finished:
    """One run with one seed. Its validation samples are sorted by their ``cells``: group * K + class."""

    state_dict: dict[str, Any]
    cells: Tensor
    predicted: dict[str, Tensor]
    counts: dict[str, Tensor]
    class_names: tuple[str, ...] | None
    group_names: dict[str, tuple[str, ...] | None]
    seconds: float

    def save(self, path: Path) -> None:
        with atomic_write(path) as draft:
            torch.save({"format_version": _FORMAT_VERSION, **vars(self)}, draft)

    @classmethod
    def load(cls, path: Path) -> "Finished":
        stored = torch.load(path, map_location="cpu", weights_only=True)
        format_version("compare_focus", stored, _FORMAT_VERSION)
        return cls(**{name: value for name, value in stored.items() if name != "format_version"})


def fingerprint(model: LightningModule, trainer: Trainer, *others: Any) -> str:
    """Return a name that changes with the initial weights, the settings that can be seen, and ``others``."""
    weights = [tensor for tensor in rows.tensors_in(model.state_dict()) if not nn.parameter.is_lazy(tensor)]
    parts = [
        [(type(module).__name__, described(vars(module))) for module in model.modules()],
        described(model.hparams),
        [getattr(trainer, name) for name in _TRAINER_SETTINGS],
        [(callback.state_key, getattr(callback, "patience", None)) for callback in callbacks_of(trainer)],
        summary(weights),
        others,
    ]
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def summary(value: Any) -> list[Any]:
    """Return each tensor's shape and a few digits of its sum and its norm."""
    tensors = (tensor.detach().cpu().double().nan_to_num() for tensor in rows.tensors_in(value))
    return [(tuple(tensor.shape), f"{tensor.sum():.5g}", f"{tensor.norm():.5g}") for tensor in tensors]


def described(value: Any, objects: bool = False, depth: int = 8) -> Any:
    """Return the settings that ``value`` holds as plain values. Other ``objects`` are opened only on request."""
    if value is None or isinstance(value, int | float | str | range):
        return value
    if not depth:
        return None
    inner = partial(described, objects=objects, depth=depth - 1)
    if isinstance(value, Mapping):
        return sorted((str(key), repr(inner(item))) for key, item in value.items() if not str(key).startswith("_"))
    if isinstance(value, Sequence):
        return [inner(item) for item in islice(value, _MOST_ITEMS)]
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    if objects or isinstance(value, Namespace) or is_dataclass(value):
        return type(value).__qualname__, inner(getattr(value, "__dict__", None))
    return type(value).__qualname__
