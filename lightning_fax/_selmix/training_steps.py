"""What SelMix adds to each of the user's training steps."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_fax._data.position import Position
from lightning_fax._model.changes import Changes
from lightning_fax._model.head_layer import Head
from lightning_fax._model.mirroring import mirrored
from lightning_fax._model.paired_randomness import PairedRandomness
from lightning_fax._selmix import checks, learning_rate
from lightning_fax._selmix.pair_source import PairSource
from lightning_fax._selmix.pairs import draw_betas, mix_pairs
from lightning_fax._selmix.run_state import RunState
from lightning_fax._util import ranks


@dataclass(frozen=True)
class StepSettings:
    lr: float | None
    freeze_backbone: bool
    backbone_lr_scale: float
    check_model: bool


class TrainingSteps:
    """Sets the learning rate, and mixes each pair's features at the head. After FaX, it mirrors them first."""

    def __init__(
        self,
        trainer: Trainer,
        head: Head,
        source: PairSource,
        run: RunState,
        settings: StepSettings,
        changes: Changes,
    ) -> None:
        self._trainer, self._source, self._run, self._settings = trainer, source, run, settings
        _fix_running_statistics(head.model, changes)
        with ranks.failing_together(trainer):
            head = self._head = checks.trained_head(
                trainer, head, source.training, settings.check_model
            )
        self._betas: Tensor | None = None
        self._mixed = False  # whether the head has been called on this batch
        changes.enter_context(
            head.layer.register_forward_pre_hook(torch.compiler.disable(self._mix))
        )
        self._during_batch = changes.enter_context(Changes())
        self._loss_check = (
            checks.LossCheck(head, self._during_batch) if settings.check_model else None
        )
        # Freezing is not enough: DDP expects gradients for what is built after `setup`, and a user's hook may unfreeze.
        self._frozen = backbone_parameters([head]) if settings.freeze_backbone else []
        scale = 1 if settings.freeze_backbone else settings.backbone_lr_scale
        self._rates = learning_rate.LearningRates(
            trainer.optimizers, head.layer, settings.lr, scale, changes
        )
        self._first, self._last = (
            run.first_epoch * trainer.num_training_batches,
            _batches_in_run(trainer),
        )
        if settings.lr is not None and math.isinf(self._last):
            rank_zero_warn(
                "The run has no set end, so `lr` does not decay. Set `max_epochs` or `max_steps`."
            )

    def start_batch(self, batch: Any, batch_idx: int) -> None:
        trainer, run = self._trainer, self._run
        done = trainer.current_epoch * trainer.num_training_batches + batch_idx - self._first
        self._rates.decay(done / max(self._last - self._first, 1))
        run.result = run.weights.final = None
        rows = len(self._source.layout.targets(self._source.whole_batch(batch)))
        position = (trainer.current_epoch, batch_idx, trainer.global_rank)
        self._during_batch.set(
            self, "_betas", draw_betas(run.rounds.settings.beta_min, rows, run.seed, *position)
        )
        self._mixed = False
        if self._source.focusing is not None:
            self._during_batch.enter_context(PairedRandomness(rows))

    def before_backward(self, loss: Tensor) -> None:
        if self._loss_check and self._mixed:
            self._loss_check.check(loss)

    def before_optimizer_step(self) -> None:
        if not self._mixed and any(
            parameter.grad is not None for parameter in self._head.layer.parameters()
        ):
            raise self._head.not_called()
        for parameter in self._frozen:
            parameter.grad = None

    def end_batch(self, batch_idx: int) -> None:
        self._during_batch.close()
        self._loss_check = None
        self._run.next_batch, self._run.measured = (
            Position(self._trainer.current_epoch, batch_idx + 1),
            False,
        )

    def _mix(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if self._betas is None or not args:
            return None
        features, focusing, self._mixed = args[0], self._source.focusing, True
        self._head.check_features(features, len(self._betas))
        if focusing is not None:
            full, focused = features.chunk(2)
            features = mirrored(full, focused, focusing.mirror_scale)
        return (mix_pairs(features, self._betas), *args[1:])


def backbone_parameters(heads: list[Head]) -> list[nn.Parameter]:
    """Return the model's parameters that belong to none of ``heads``."""
    own = {parameter for head in heads for parameter in head.layer.parameters()}
    return [parameter for parameter in heads[0].model.parameters() if parameter not in own]


def _fix_running_statistics(model: nn.Module, changes: Changes) -> None:
    """Keep norm layers on their stored statistics. A hook does it, as a user's ``self.train()`` may come any time."""
    for module in model.modules():
        if getattr(module, "track_running_stats", False):
            module.training = False
            changes.enter_context(module.register_forward_pre_hook(_to_eval))


def _to_eval(module: nn.Module, args: Any) -> None:
    if module.training:
        module.training = False


def _batches_in_run(trainer: Trainer) -> float:
    by_epochs = (
        math.inf
        if trainer.max_epochs in (None, -1)
        else (trainer.max_epochs or 0) * trainer.num_training_batches
    )
    if trainer.max_steps == -1:
        return by_epochs
    steps_an_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
    return min(by_epochs, trainer.max_steps * trainer.num_training_batches / steps_an_epoch)
