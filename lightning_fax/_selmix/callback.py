"""The SelMix callback. It only arranges the parts, and owns what a checkpoint must hold."""

import dataclasses
import math
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_fax._core.checks import UsageError, format_version, number, positive
from lightning_fax._lightning import ranks
from lightning_fax._lightning.pairing import shared_seed, warn_of_old_namespace, wrapper_for
from lightning_fax._lightning.position import Position
from lightning_fax._lightning.trainer import is_dev_run
from lightning_fax._reports import Report, Scores
from lightning_fax._scoring import limits
from lightning_fax._scoring.head import Head, find_head
from lightning_fax._scoring.logits import Caller
from lightning_fax._scoring.statistics import Statistics
from lightning_fax._scoring.tap import HeadTap
from lightning_fax._selmix import best_checkpoint, freezing, initial_weights, skipped_round, trainer_checks
from lightning_fax._selmix.best import BestWeights
from lightning_fax._selmix.pseudo_labels import pseudo_labels
from lightning_fax._selmix.rounds import Rounds, Settings, absent_classes, closing_warnings, rank_score
from lightning_fax._selmix.training_steps import StepSettings, TrainingSteps
from lightning_fax._selmix.validation_pass import ValidationPass
from lightning_fax._selmix.wrapper import SelMixDataModule
from lightning_fax.objectives import Objective

_FORMAT_VERSION = 1


class SelMixFineTune(Callback):
    """Fine-tunes a trained classifier for ``objective``, on the pairs of a ``SelMixDataModule``.

    Each validation pass gives a gain for every pair of classes, which sets the next epoch's sampling. The module's
    own ``training_step`` then runs, with each pair's features mixed at the head. Logs ``selmix/objective``,
    ``selmix/violation``, and ``selmix/score``, which is the one to monitor (higher is better).

    Args:
        objective: An ``Objective``, its name, or a differentiable function of the joint confusion matrix.
        head: The dotted name of the ``nn.Linear`` that gives the logits. By default, the last one.
        init_from: A checkpoint whose weights start a fresh fit. A resumed fit ignores it.
        lr: The head's learning rate in the module's own optimiser, with cosine decay in place of the module's
            scheduler. By default, the module's rate and scheduler stay.
        freeze_backbone: Train the head alone. BatchNorm statistics stay fixed either way.
        backbone_lr_scale: The backbone's rate as a share of the head's, when it trains.
        restore_best: End with the best round's weights, also after an exception. Round 0 is the model as it came.
        best_path: The file for the best round's checkpoint, which is overwritten. By default, a new
            ``selmix-best.ckpt`` beside the Trainer's checkpoints, and none with checkpointing off.
        sampling: A rule from ``lightning_fax.sampling``, or your own. By default, ``ScaledSoftmax()``.
        beta_min: The anchor's share of a mixed feature is uniform between this and 1.
        smoothing: As in ``functional.gain_matrix``. The published method has none.
        pseudo_label_every: The rounds between passes over the unlabeled pool.
        forward: A function (model, batch) that gives the logits of pool batches. By default, the model is called on
            the input field.
        check_model: Check on the first batches that the head is the classifier, and that the training step keeps
            rows in order. That takes one extra backward pass through the backbone.
        verbose: Print the report when the fit ends.
    """

    def __init__(
        self,
        objective: Objective | Callable[..., Any] | str = "mean_recall",
        *,
        head: str | None = None,
        init_from: str | Path | None = None,
        lr: float | None = None,
        freeze_backbone: bool = True,
        backbone_lr_scale: float = 0.1,
        restore_best: bool = True,
        best_path: str | Path | None = None,
        sampling: Callable[..., Any] | None = None,
        beta_min: float = 0.6,
        smoothing: float = 0.5,
        pseudo_label_every: int = 5,
        forward: Callable[..., Any] | None = None,
        check_model: bool = True,
        verbose: bool = True,
    ) -> None:
        warn_of_old_namespace(self)
        self._settings = Settings.checked(objective, sampling, beta_min, smoothing, pseudo_label_every)
        rate, scale = None if lr is None else positive("lr", lr), number("backbone_lr_scale", backbone_lr_scale, 0)
        self._step_settings = StepSettings(rate, freeze_backbone, scale, self._settings.beta_min, check_model)
        self._head_name, self._forward, self._restore_best, self._verbose = head, forward, restore_best, verbose
        self._init_from = None if init_from is None else os.path.expanduser(init_from)
        self._best_path = None if best_path is None else os.path.expanduser(best_path)
        if (
            self._init_from
            and self._best_path
            and os.path.realpath(self._init_from) == os.path.realpath(self._best_path)
        ):
            raise UsageError("`best_path` would overwrite `init_from`. Give it another file name.")
        self._fit: _Fit | None = None
        self._reset(seed=0, first_epoch=0)

    def _reset(self, seed: int, first_epoch: int) -> None:
        self._rounds, self._weights = Rounds(self._settings), BestWeights()
        self._seed, self._first_epoch, self._next = seed, first_epoch, Position()
        self._measured = True  # whether the latest round was measured after the latest step
        self._checkpoint: best_checkpoint.BestCheckpoint | None = None

    @property
    def confusion(self) -> Tensor | None:
        """The latest round's K by K validation counts, rows true."""
        return self._rounds.confusion

    @property
    def gain(self) -> Tensor | None:
        """The latest round's gain matrix: rows are anchors, columns partners."""
        return self._rounds.gain

    @property
    def pair_distribution(self) -> Tensor | None:
        """The distribution that the next pairs of classes are drawn from."""
        return self._rounds.distribution

    @property
    def report(self) -> Report | None:
        """The run so far."""
        return self._rounds.report

    @property
    def best_model_path(self) -> str:
        """The best round's checkpoint, or "" with checkpointing off."""
        return self._checkpoint.best_model_path if self._checkpoint else ""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        data = wrapper_for(self, trainer, SelMixDataModule)
        trainer_checks.check_trainer(trainer, pl_module, data)
        self._reset(shared_seed(trainer), trainer.current_epoch)
        self._checkpoint = best_checkpoint.arrange(trainer, self, self._rounds, self._weights, self._best_path)
        fit = self._fit = _Fit(data)
        freezing.remember_modes(pl_module, fit.undo)
        if self._step_settings.freeze_backbone:
            with suppress(UsageError):  # the module's own `setup` may yet build the head
                freezing.freeze_backbone(pl_module, find_head(pl_module, self._head_name).layer, fit.undo)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit, resumed = self._running(), self.report is not None
        if trainer.ckpt_path is not None and not resumed:
            raise UsageError(
                "`ckpt_path` resumes a run, with its epoch count and optimiser, and this checkpoint is not from a "
                "SelMix run. To fine-tune its weights, pass it as `init_from` instead."
            )
        if self._init_from is not None and not resumed:
            with ranks.failing_together(trainer):
                initial_weights.load(trainer, pl_module, self._init_from)
        head = find_head(pl_module, self._head_name)
        limits.check_classes(head.num_classes)
        with ranks.failing_together(trainer):
            fit.data._pool()
            self._rounds.bind(fit.train_counts(head.num_classes), fit.data._class_names(head.num_classes))
        self._weights.go_on(pl_module)
        freezing.remember_modes(pl_module, fit.undo)
        fit.tap = HeadTap(head, fit.undo)
        if self._step_settings.lr is not None and pl_module.automatic_optimization:
            trainer.lr_scheduler_configs.clear()
        # A full sanity pass measures round 0.
        fit.undo.callback(setattr, trainer, "num_sanity_val_steps", trainer.num_sanity_val_steps)
        trainer.num_sanity_val_steps = 0 if resumed else math.inf

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (fit := self._fit) is None:
            self._refuse_untrained(trainer)
        elif fit.tap:
            audit = self._step_settings.check_model and fit.validation is None
            pooled = fit.data._pool() is not None
            fit.validation = ValidationPass(trainer, fit.tap, self._caller(), audit, check_forward=pooled)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._fit and self._fit.validation and dataloader_idx == 0:
            self._fit.validation.start_batch(batch)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._fit and self._fit.validation and dataloader_idx == 0:
            self._fit.validation.end_batch(batch, outputs)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (fit := self._fit) and fit.validation and fit.tap:
            _log(trainer, pl_module, self._finish_round(trainer, fit.tap.head, fit.validation.finish()))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit = self._running()
        if self.report is None or fit.tap is None:
            raise UsageError(f"{trainer_checks.NEEDS_VALIDATION}, but the validation loader gave no batch.")
        trainer_checks.check_head_trains(trainer, fit.tap.head)
        trainer_checks.check_pool_size(fit.data, self._rounds)
        if not self._measured and trainer.current_epoch > self._next.epoch:
            self._catch_up(trainer, fit.tap, self.report.best)
        fit.data._follow(self._rounds.plan(self._seed), self._next)
        fit.steps = TrainingSteps(
            trainer, fit.tap, fit.data._caller, self._step_settings, self._seed, self._first_epoch, fit.undo
        )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._fit and self._fit.steps:
            self._fit.steps.start_batch(batch, batch_idx)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._fit and self._fit.steps:
            self._fit.steps.before_backward(loss)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        if self._fit and self._fit.steps:
            self._fit.steps.before_optimizer_step()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit and self._fit.steps:
            self._fit.steps.end_batch()
        self._next, self._measured = Position(trainer.current_epoch, batch_idx + 1), False

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore(pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trained = self._running().steps is not None
        self._restore(pl_module)  # once more: WeightAveraging overwrites the model in `on_train_end`
        self._release()
        if not trained:
            rank_zero_warn(
                "SelMix took no step: the Trainer was at its end already. Raise `max_epochs` or `max_steps`."
            )
        if self.report is not None and trainer.is_global_zero and not is_dev_run(trainer):
            for message in closing_warnings(self.report):
                rank_zero_warn(message)
            if self._verbose:
                print(f"\n{self.report}" + (f"\nSaved as {self.best_model_path}" if self.best_model_path else ""))

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._refuse_untrained(trainer)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._refuse_untrained(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._fit is not None:
            self._release()
            self._restore(pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()  # the Tuner leaves a fit by this hook alone

    def state_dict(self) -> dict[str, Any]:
        if self.report is None:
            return {}
        return {
            "format_version": _FORMAT_VERSION,
            "seed": self._seed,
            "first_epoch": self._first_epoch,
            "next_batch": [self._next.epoch, self._next.batch],
            "measured": self._measured,
            "best_weights": self._weights.best,
            "live_weights": self._weights.live,
            **self._rounds.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        format_version("SelMixFineTune", state_dict, _FORMAT_VERSION)
        if self._fit is None and self.report is not None:
            return  # testing the best checkpoint must not cut the finished run's report short
        self._seed, self._first_epoch = state_dict["seed"], state_dict["first_epoch"]
        self._next, self._measured = Position(*state_dict["next_batch"]), state_dict["measured"]
        self._weights.best, self._weights.live = state_dict["best_weights"], state_dict["live_weights"]
        self._rounds.load_state_dict(state_dict)

    def _running(self) -> "_Fit":
        if self._fit is None:
            raise UsageError("SelMixFineTune missed the Trainer's `setup`. Pass it in `Trainer(callbacks=[...])`.")
        return self._fit

    def _caller(self) -> Caller:
        return dataclasses.replace(self._running().data._caller, forward=self._forward)

    def _finish_round(self, trainer: Trainer, head: Head, statistics: Statistics) -> Scores:
        fit, rounds, module = self._running(), self._rounds, trainer.lightning_module
        counts = fit.train_counts(head.num_classes)
        scores = rounds.update(statistics, head.layer.weight, head.layer.bias, counts)
        rounds.distribution, self._measured = trainer.strategy.broadcast(rounds.distribution), True
        if rounds.best_is_latest:
            self._weights.keep(module)
        if rounds.finished == 1 and not is_dev_run(trainer):
            for message in absent_classes(scores, counts):
                rank_zero_warn(message)
        if fit.data._pool() is not None and rounds.needs_pseudo_labels:
            rounds.pseudo_labels = pseudo_labels(trainer, module, fit.data, self._caller(), head.num_classes)
        fit.data._follow(rounds.plan(self._seed), self._next)
        return scores

    def _catch_up(self, trainer: Trainer, tap: HeadTap, best: Scores) -> None:
        module = trainer.lightning_module
        with ExitStack() as undo:
            skipped_round.enter_evaluation(trainer, module, undo)
            statistics = skipped_round.measure(trainer, module, tap, self._caller(), self._weights, best.confusion)
            if statistics is None:
                rank_zero_warn(skipped_round.WARNING)
            else:
                self._finish_round(trainer, tap.head, statistics)

    def _refuse_untrained(self, trainer: Trainer) -> None:
        """This cannot be done in `setup`, where `trainer.ckpt_path` is not set yet."""
        if self._init_from is not None and trainer.ckpt_path is None and self.report is None:
            raise UsageError(
                "`init_from` applies only to `fit`, so this run would score untrained weights. Pass the fine-tuned "
                "checkpoint as `ckpt_path`."
            )

    def _restore(self, module: LightningModule) -> None:
        if self._restore_best:
            self._weights.show(module)

    def _release(self) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            if fit.validation is not None:
                fit.validation.close()
            fit.undo.close()


@dataclasses.dataclass
class _Fit:
    """What lives only as long as one fit. Closing ``undo`` hands the model back as it came, apart from its weights."""

    data: SelMixDataModule
    undo: ExitStack = dataclasses.field(default_factory=ExitStack)
    tap: HeadTap | None = None
    validation: ValidationPass | None = None
    steps: TrainingSteps | None = None

    def train_counts(self, num_classes: int) -> Tensor:
        return self.data._training_set().by_class(num_classes).counts


def _log(trainer: Trainer, module: LightningModule, scores: Scores) -> None:
    values = {
        "selmix/objective": scores.value,
        "selmix/violation": scores.violation,
        "selmix/score": rank_score(scores),
    }
    if trainer.sanity_checking:  # Lightning drops what is logged in this pass
        for logger in trainer.loggers:
            logger.log_metrics(values, step=trainer.global_step)
        return
    shown = (
        ("selmix/objective", "selmix/violation") if scores.constraints or scores.violation else ("selmix/objective",)
    )
    for name, value in values.items():
        module.log(name, value, prog_bar=name in shown, sync_dist=True, reduce_fx="max", add_dataloader_idx=False)
