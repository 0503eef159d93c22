"""What SelMix adds to each of the user's training steps."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_fax._core import fields
from lightning_fax._core.checks import UsageError
from lightning_fax._scoring.logits import Caller
from lightning_fax._scoring.tap import HeadTap
from lightning_fax._selmix import freezing, learning_rate
from lightning_fax._selmix.audit import TrainingAudit
from lightning_fax._selmix.pairs import draw_betas


@dataclass(frozen=True)
class StepSettings:
    lr: float | None
    freeze_backbone: bool
    backbone_lr_scale: float
    beta_min: float
    check_model: bool


class TrainingSteps:
    def __init__(
        self,
        trainer: Trainer,
        tap: HeadTap,
        caller: Caller,
        settings: StepSettings,
        seed: int,
        first_epoch: int,
        undo: ExitStack,
    ) -> None:
        self._trainer, self._tap, self._caller, self._settings, self._seed = trainer, tap, caller, settings, seed
        self._watch = undo.enter_context(ExitStack())
        self._audit: TrainingAudit | None = None
        self._to_audit = settings.check_model
        model = tap.head.model
        freezing.fix_running_statistics(model, undo)
        # Freezing is not enough: DDP expects gradients for what is built after `setup`, and a user's hook may unfreeze.
        self._unwanted = freezing.outside_head(model, tap.head.layer) if settings.freeze_backbone else []
        if not settings.freeze_backbone and settings.backbone_lr_scale != 1:
            backbone = freezing.backbone_parameters(model, tap.head.layer)
            for optimizer in trainer.optimizers:
                learning_rate.SlowBackbone(optimizer, backbone, settings.backbone_lr_scale, undo)
        self._first, self._last = first_epoch * trainer.num_training_batches, _batches_in_run(trainer)
        if settings.lr is not None and math.isinf(self._last):
            rank_zero_warn("The run has no set end, so `lr` does not decay. Set `max_epochs` or `max_steps`.")

    def start_batch(self, batch: Any, batch_idx: int) -> None:
        trainer, settings = self._trainer, self._settings
        if settings.lr is not None:
            done = trainer.current_epoch * trainer.num_training_batches + batch_idx - self._first
            learning_rate.set_cosine_rate(trainer.optimizers, settings.lr, done / max(self._last - self._first, 1))
        targets = self._caller.targets(batch)
        if self._to_audit:
            _check_pairs(targets)
            key = self._caller.input_key
            inputs = fields.get(batch, key) if fields.has(batch, key) else None
            self._audit, self._to_audit = TrainingAudit(self._tap.head, inputs, self._watch), False
        position = (trainer.current_epoch, batch_idx, trainer.global_rank)
        self._tap.mix(draw_betas(settings.beta_min, len(targets), self._seed, *position))

    def before_backward(self, loss: Tensor) -> None:
        if self._audit is not None and self._tap.mixed:
            self._audit.check_loss(loss)

    def before_optimizer_step(self) -> None:
        if not self._tap.mixed and any(parameter.grad is not None for parameter in self._tap.head.layer.parameters()):
            raise self._tap.not_called()
        for parameter in self._unwanted:
            parameter.grad = None

    def end_batch(self) -> None:
        self._tap.disarm()
        self._watch.close()
        self._audit = None


def _batches_in_run(trainer: Trainer) -> float:
    by_epochs = (
        math.inf if trainer.max_epochs in (None, -1) else (trainer.max_epochs or 0) * trainer.num_training_batches
    )
    if trainer.max_steps == -1:
        return by_epochs
    steps_an_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    return min(by_epochs, trainer.max_steps * trainer.num_training_batches / steps_an_epoch)


def _check_pairs(targets: Any) -> None:
    values = torch.as_tensor(targets)
    if not torch.equal(values[::2], values[1::2]):
        raise UsageError(
            "A transfer hook shuffles or mixes the rows of a training batch, so anchors and partners no longer "
            "line up. Turn that off while fine-tuning, or use `fine_tune_head`."
        )
