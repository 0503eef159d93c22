"""What the parts of the callback share during one fit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_fax._model.changes import Changes
from lightning_fax._model.head_layer import HeadLayer
from lightning_fax._selmix.pair_source import PairSource
from lightning_fax._selmix.run_state import RunState


@dataclass(frozen=True)
class Options:
    """The settings that only the callback has. ``SelMixFineTune`` describes them."""

    lr: float | None
    freeze_backbone: bool
    backbone_lr_scale: float
    restore_best: bool
    forward: Callable[..., Any] | None
    check_model: bool


@dataclass(frozen=True)
class Fit:
    """A fit that is under way.

    Attributes:
        trainer: The Trainer.
        head: The layer that the validation step calls.
        pairs: Where the training batches come from.
        run: All that a checkpoint holds of the run.
        options: The user's settings.
        changes: What is undone when the fit ends.
    """

    trainer: Trainer
    head: HeadLayer
    pairs: PairSource
    run: RunState
    options: Options
    changes: Changes
