"""Keeps early stopping and best checkpoints from settling on a model that has hardly seen full inputs."""

import math
from dataclasses import dataclass, field

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn

from lightning_fax._util.packages import both
from lightning_fax._util.trainer import callbacks_of

_HOLD_BACK = (
    "Give the AlphaScheduler `hold_back=True`, so that early stopping and best checkpoints wait "
    "for the schedule's last tenth."
)


@dataclass
class EarlyGuard:
    """Follows one fit. A batch is early if it comes before the schedule's last tenth.

    Attributes:
        hold_back: Whether to discard the scores of early batches. Otherwise it only warns.
        is_early: Whether the latest batch was early.
        early_scores: The best checkpoints' scores after the last early batch, by monitored metric.
    """

    hold_back: bool
    is_early: bool = False
    early_scores: dict[str, float] = field(default_factory=dict)

    def start_batch(self, trainer: Trainer, is_early: bool) -> None:
        if self.is_early and self.hold_back:
            _forget_scores(trainer)
        if self.is_early and not is_early:
            self.early_scores = _best_scores(trainer)
        self.is_early = is_early

    def warn_of_early_result(self, trainer: Trainer, alpha: float) -> None:
        """Warn if the fit has ended early, or if a best checkpoint is an early one."""
        if self.is_early:
            could_hold_back = trainer.early_stopping_callback and not self.hold_back
            way_out = _HOLD_BACK if could_hold_back else "Shorten `duration`."
            rank_zero_warn(
                f"Training stopped early, at alpha = {alpha:.2f}, so the model has seen few full "
                f"inputs. {way_out}"
            )
        for monitor, score in _best_scores(trainer).items():
            if self.early_scores.get(monitor) == score:
                rank_zero_warn(
                    f"The best checkpoint by {monitor!r} is from before the schedule's last "
                    f"tenth, so that model has seen few full inputs. {_HOLD_BACK}"
                )


def _forget_scores(trainer: Trainer) -> None:
    """Make every score so far the worst. Checkpoints are still written, so a crash loses nothing."""
    for callback in callbacks_of(trainer):
        if isinstance(callback, both(EarlyStopping)):
            callback.best_score = _worst(callback.mode)
            callback.wait_count = 0
    for checkpoint in _monitoring_checkpoints(trainer):
        if checkpoint.best_k_models:
            worst = _worst(checkpoint.mode)
            checkpoint.kth_value = worst
            checkpoint.best_model_score = worst
            checkpoint.best_k_models = dict.fromkeys(checkpoint.best_k_models, worst)


def _best_scores(trainer: Trainer) -> dict[str, float]:
    return {
        str(checkpoint.monitor): float(checkpoint.best_model_score)
        for checkpoint in _monitoring_checkpoints(trainer)
        if checkpoint.best_model_score is not None
    }


def _monitoring_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [
        callback
        for callback in trainer.checkpoint_callbacks
        if isinstance(callback, both(ModelCheckpoint)) and callback.monitor is not None
    ]


def _worst(mode: str) -> torch.Tensor:
    return torch.tensor(math.inf if mode == "min" else -math.inf)
