"""What SelMix adds to each of the user's training steps."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_fax._core.checks import UsageError
from lightning_fax._extract.head import Head
from lightning_fax._lightning import ranks
from lightning_fax._lightning.changes import Changes
from lightning_fax._lightning.position import Position
from lightning_fax._selmix import freezing, learning_rate
from lightning_fax._selmix.mixing import FeatureMixer
from lightning_fax._selmix.pair_source import PairSource
from lightning_fax._selmix.pairs import draw_betas
from lightning_fax._selmix.run_state import RunState
from lightning_fax._selmix.step_checks import LossCheck, check_rows_stay_apart


@dataclass(frozen=True)
class StepSettings:
    lr: float | None
    freeze_backbone: bool
    backbone_lr_scale: float
    check_model: bool


class TrainingSteps:
    def __init__(
        self, trainer: Trainer, head: Head, source: PairSource, run: RunState, settings: StepSettings, changes: Changes
    ) -> None:
        self._trainer, self._head, self._source, self._run, self._settings = trainer, head, source, run, settings
        freezing.fix_running_statistics(head.model, changes)
        if settings.check_model:
            with ranks.failing_together(trainer):
                check_rows_stay_apart(trainer, head, source.training)
        scale = None if source.focusing is None else source.focusing.mirror_scale
        self._mixer, self._first_step = FeatureMixer(head, scale, changes), changes.enter_context(Changes())
        self._loss_check = LossCheck(head, self._first_step) if settings.check_model else None
        # Freezing is not enough: DDP expects gradients for what is built after `setup`, and a user's hook may unfreeze.
        self._held = freezing.backbone_parameters(head.model, head.layer) if settings.freeze_backbone else []
        if not settings.freeze_backbone and settings.backbone_lr_scale != 1:
            for optimizer in trainer.optimizers:
                learning_rate.SlowBackbone(optimizer, head.layer.parameters(), settings.backbone_lr_scale, changes)
        self._first, self._last = run.first_epoch * trainer.num_training_batches, _batches_in_run(trainer)
        if settings.lr is not None and math.isinf(self._last):
            rank_zero_warn("The run has no set end, so `lr` does not decay. Set `max_epochs` or `max_steps`.")

    def start_batch(self, batch: Any, batch_idx: int) -> None:
        trainer, run, lr = self._trainer, self._run, self._settings.lr
        if lr is not None:
            done = trainer.current_epoch * trainer.num_training_batches + batch_idx - self._first
            learning_rate.set_cosine_rate(trainer.optimizers, lr, done / max(self._last - self._first, 1))
        run.result = run.weights.final = None
        targets = self._source.layout.targets(self._source.whole_batch(batch))
        if self._loss_check:
            _check_pairs(targets)
        position = (trainer.current_epoch, batch_idx, trainer.global_rank)
        self._mixer.arm(draw_betas(run.rounds.settings.beta_min, len(targets), run.seed, *position))

    def before_backward(self, loss: Tensor) -> None:
        if self._loss_check and self._mixer.mixed:
            self._loss_check.check(loss)

    def before_optimizer_step(self) -> None:
        if not self._mixer.mixed and any(parameter.grad is not None for parameter in self._head.layer.parameters()):
            raise self._head.not_called()
        for parameter in self._held:
            parameter.grad = None

    def end_batch(self, batch_idx: int) -> None:
        self._mixer.disarm()
        self._loss_check = None
        self._first_step.close()
        self._run.next_batch, self._run.measured = Position(self._trainer.current_epoch, batch_idx + 1), False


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
