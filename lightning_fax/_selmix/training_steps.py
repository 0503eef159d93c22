"""What SelMix adds to each of the user's training steps."""

import math
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from lightning_fax._data.position import Position
from lightning_fax._model.changes import Changes, StepHook
from lightning_fax._model.head_layer import HeadLayer
from lightning_fax._model.mirroring import PairedRandomness, mirrored
from lightning_fax._model.trace import Trace
from lightning_fax._selmix import checks
from lightning_fax._selmix.algorithm import draw_betas, mix_pairs
from lightning_fax._selmix.fit import Fit
from lightning_fax._selmix.learning_rate import LearningRates
from lightning_fax._util import ranks


class TrainingSteps:
    """Sets the learning rate, and mixes each pair's features at the head. After FaX, it mirrors them first.

    The model has our hooks, its frozen parameters and its fixed statistics only during a batch, since
    ``save_hyperparameters`` may pickle the network into every checkpoint.
    """

    def __init__(self, fit: Fit) -> None:
        trainer = fit.trainer
        self._trainer = trainer
        self._pairs = fit.pairs
        self._run = fit.run
        options = fit.options
        changes = fit.changes
        self._during_batch = changes.enter_context(Changes())
        modules = fit.head.model.modules()
        self._norms = [module for module in modules if getattr(module, "track_running_stats", 0)]
        # A hook keeps them on their statistics, as a user's `self.train()` may come at any time.
        self._hooks = [StepHook(norm.register_forward_pre_hook(_to_eval)) for norm in self._norms]
        self._frozen = backbone_parameters(fit.head.copies()) if options.freeze_backbone else []
        with ranks.failing_together(trainer), Changes() as during_check:
            self._prepare_model(during_check)
            head = checks.trained_head(trainer, fit.head, fit.pairs.training, options.check_model)
        self._head = head
        mix = torch.compiler.disable(self._mix)
        self._hooks.append(StepHook(head.layer.register_forward_pre_hook(mix)))

        self._betas: Tensor | None = None  # set only during a training batch
        self._has_mixed = False  # whether the head has been called on this batch
        self._checks_loss = options.check_model  # only the first batch is checked
        self._trace: Trace | None = None

        # Freezing is not enough: the step may unfreeze, and a look-alike of the head may train.
        self._untrained = backbone_parameters([head]) if options.freeze_backbone else []
        scale = 1 if options.freeze_backbone else options.backbone_lr_scale
        self._rates = LearningRates(trainer.optimizers, head.layer, options.lr, scale, changes)
        earlier_batches = fit.run.first_epoch * trainer.num_training_batches
        self._total_batches = max(_batches_in_fit(trainer) - earlier_batches, 1)
        if options.lr is not None and math.isinf(self._total_batches):
            rank_zero_warn(
                "The run has no set end, so `lr` does not decay. Set `max_epochs` or `max_steps`."
            )

    def start_batch(self, batch: Any, batch_idx: int) -> None:
        trainer = self._trainer
        run = self._run
        epoch = trainer.current_epoch
        done = (epoch - run.first_epoch) * trainer.num_training_batches + batch_idx
        self._rates.decay(done / self._total_batches)

        # A finished run that goes on training needs a new ending.
        run.result = None
        run.weights.final = None

        source = self._pairs.source
        rows = len(source.layout.targets(self._pairs.whole_batch(batch)))
        beta_min = run.rounds.settings.beta_min
        betas = draw_betas(beta_min, rows, run.seed, epoch, batch_idx, trainer.global_rank)
        self._during_batch.set(self, "_betas", betas)
        self._has_mixed = False
        self._prepare_model(self._during_batch)
        if self._checks_loss:
            self._during_batch.set(self, "_trace", Trace(self._head.model, self._during_batch))
        if source.focusing:
            self._during_batch.enter_context(PairedRandomness(rows))

    def before_backward(self, loss: Tensor) -> None:
        if self._trace is not None and self._has_mixed:
            checks.check_loss(loss, self._head, self._trace)

    def before_optimizer_step(self) -> None:
        parameters = self._head.layer.parameters()
        if not self._has_mixed and any(parameter.grad is not None for parameter in parameters):
            raise self._head.not_called()
        for parameter in self._untrained:
            parameter.grad = None

    def end_batch(self, batch_idx: int) -> None:
        self._during_batch.close()
        self._checks_loss = False
        self._run.next_batch = Position(self._trainer.current_epoch, batch_idx + 1)
        self._run.measured = False

    def _prepare_model(self, changes: Changes) -> None:
        freeze(self._frozen, changes)
        for norm in self._norms:
            changes.set(norm, "training", False)
        for hook in self._hooks:
            hook.turn_on(changes)

    def _mix(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Replace the features that enter the head. This is its forward pre-hook."""
        if self._betas is None or not args:
            return None
        self._has_mixed = True
        features, *others = args
        self._head.check_features(features, len(self._betas))
        focusing = self._pairs.source.focusing
        if focusing:
            full, focused = features.chunk(2)
            features = mirrored(full, focused, focusing.mirror_scale)
        return mix_pairs(features, self._betas), *others


def backbone_parameters(heads: list[HeadLayer]) -> list[nn.Parameter]:
    """Return the model's parameters that belong to none of ``heads``."""
    own = {parameter for head in heads for parameter in head.layer.parameters()}
    return [parameter for parameter in heads[0].model.parameters() if parameter not in own]


def freeze(parameters: list[nn.Parameter], changes: Changes) -> None:
    for parameter in parameters:
        if parameter.requires_grad:
            changes.set(parameter, "requires_grad", False)


def _to_eval(module: nn.Module, args: Any) -> None:
    if module.training:
        module.training = False


def _batches_in_fit(trainer: Trainer) -> float:
    """Return the number of batches after which the Trainer stops, which may be infinite."""
    an_epoch = trainer.num_training_batches
    batches = math.inf
    if trainer.max_epochs is not None and trainer.max_epochs != -1:
        batches = trainer.max_epochs * an_epoch
    if trainer.max_steps != -1:
        steps_an_epoch = math.ceil(an_epoch / trainer.accumulate_grad_batches)
        batches = min(batches, trainer.max_steps * an_epoch / steps_an_epoch)
    return batches
