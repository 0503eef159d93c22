"""The finished runs of a comparison on disk, each under a name that says what went into it."""

import hashlib
from dataclasses import dataclass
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
        [(type(module).__name__, _settings(vars(module))) for module in model.modules()],
        _settings(model.hparams),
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


def _settings(attributes: Any) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        return all(map(is_plain, value)) if type(value) in (list, tuple) else isinstance(value, int | float | str)

    return {name: value for name, value in attributes.items() if is_plain(value) and not name.startswith("_")}
