"""Keeps early stopping and best checkpoints from settling on a model that has hardly seen full inputs."""

import math
from collections.abc import Iterator

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_fax._util.trainer import callbacks_of


def forget_scores(trainer: Trainer) -> None:
    """Make every score seen so far the worst. Checkpoints are still written, so a crash loses nothing."""
    for callback in callbacks_of(trainer):
        if isinstance(callback, EarlyStopping):
            callback.best_score, callback.wait_count = _worst(callback.mode), 0
    for checkpoint in _monitoring(trainer):
        if checkpoint.best_k_models:
            checkpoint.kth_value = checkpoint.best_model_score = _worst(checkpoint.mode)
            checkpoint.best_k_models = dict.fromkeys(
                checkpoint.best_k_models, checkpoint.kth_value
            )


def best_scores(trainer: Trainer) -> dict[str, float]:
    """Return each best checkpoint's score, by its monitored metric."""
    return {
        str(checkpoint.monitor): float(checkpoint.best_model_score)
        for checkpoint in _monitoring(trainer)
        if checkpoint.best_model_score is not None
    }


def _monitoring(trainer: Trainer) -> Iterator[ModelCheckpoint]:
    return (
        cb
        for cb in trainer.checkpoint_callbacks
        if isinstance(cb, ModelCheckpoint) and cb.monitor is not None
    )


def _worst(mode: str) -> torch.Tensor:
    return torch.tensor(math.inf if mode == "min" else -math.inf)
