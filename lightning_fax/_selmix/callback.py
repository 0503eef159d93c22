"""The SelMix callback. It calls the method's parts from Lightning's hooks."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_fax._data import multilabel
from lightning_fax._data.pairing import shared_seed, warn_of_old_namespace, wrapper_for
from lightning_fax._data.wrapper import unwrapped
from lightning_fax._model.changes import Changes
from lightning_fax._model.head_layer import find_head
from lightning_fax._scoring.scores import Report
from lightning_fax._selmix import (
    best_checkpoint,
    checks,
    initial_weights,
    last_passes,
    learning_rate,
)
from lightning_fax._selmix.handover import Handover
from lightning_fax._selmix.measuring import Measuring
from lightning_fax._selmix.rounds import Rounds, Settings
from lightning_fax._selmix.run_state import RunState
from lightning_fax._selmix.training_steps import StepSettings, TrainingSteps, backbone_parameters
from lightning_fax._selmix.wrapper import SelMixDataModule
from lightning_fax._util import limits, ranks
from lightning_fax._util.checks import UsageError, number, positive
from lightning_fax._util.text import show
from lightning_fax._util.trainer import is_dev_run
from lightning_fax.objectives import Objective


class SelMixFineTune(Callback):
    """Fine-tunes a trained classifier for ``objective``, on the pairs of a ``SelMixDataModule``.

    Each validation pass gives a gain for every pair of classes, which sets the next epoch's sampling. The module's
    own ``training_step`` then runs, with each pair's features mixed at the head. Logs ``selmix/objective``,
    ``selmix/violation``, and ``selmix/score``, which is the one to monitor (higher is better).

    Args:
        objective: An ``Objective``, its name, or a differentiable function of the joint confusion matrix.
        head: The dotted name of the ``nn.Linear`` that gives the logits. By default, the last one. If the module
            keeps an averaged copy of its network, either copy's name will do.
        init_from: A checkpoint whose weights start a fresh fit. A resumed fit ignores it.
        lr: The head's learning rate in the module's own optimiser, with cosine decay in place of the module's
            scheduler. By default, the module's rate and scheduler stay.
        freeze_backbone: Train the head alone. BatchNorm statistics stay fixed either way.
        backbone_lr_scale: The backbone's rate as a share of the head's, when it trains.
        restore_best: End with the best round's weights, also after an exception. Round 0 is the model as it came.
        best_path: The file for the best round's checkpoint, which is overwritten. By default, a new
            ``selmix-best.ckpt`` beside the Trainer's checkpoints, and none with checkpointing off.
        sampling: A rule from ``lightning_fax.sampling``, or your own. By default, ``ScaledSoftmax()``.
        beta_min: In a mixed pair, the share of the sample that gives the label is uniform between this and 1.
        smoothing: A count added to the confusion matrix, as in ``functional.gain_matrix``.
            The published method has none.
        pseudo_label_every: The rounds between passes over the unlabeled pool.
        forward: A function (model, batch) that gives the logits of pool batches. By default, `validation_step` does.
        check_model: Check on the first batches that the head is the classifier, and that the training step keeps
            rows in order. That takes about seven extra forward passes.
        verbose: Print the report when the fit ends.
        offsets: At the end, try adding one number for each class to the head's bias, in round 0, the best round and
            the last. They are kept if a constraint needs them or they help on held-out validation rows. That
            takes up to five more validation passes.

    Raises:
        ValueError: In ``fit``, if the DataModule is not a ``SelMixDataModule``, there is no validation data, the head
            is not the ``nn.Linear`` that gives the logits, or the training step shuffles or mixes a batch's rows.

    Examples:
        The result is in the model's weights, and ``report`` describes it. Round 0 is the model as it came.

        >>> from lightning_fax.recipes import Classifier
        >>> inputs = torch.randn(200, 4)
        >>> samples = torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0.5).long())
        >>> selmix = SelMixFineTune("min_recall", lr=0.1, verbose=False)
        >>> trainer = Trainer(max_epochs=2, callbacks=[selmix], logger=False, enable_checkpointing=False,
        ...                   enable_progress_bar=False, enable_model_summary=False)
        >>> data = SelMixDataModule.from_datasets(samples, samples, batch_size=50, steps_per_epoch=5)
        >>> trainer.fit(Classifier(torch.nn.Linear(4, 2)), data)
        >>> selmix.report.best.value >= selmix.report.start.value
        True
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
        offsets: bool = True,
    ) -> None:
        warn_of_old_namespace(self)
        self._settings = Settings.checked(
            objective, sampling, beta_min, smoothing, pseudo_label_every
        )
        rate, scale = (
            None if lr is None else positive("lr", lr),
            number("backbone_lr_scale", backbone_lr_scale, 0),
        )
        self._step_settings = StepSettings(rate, freeze_backbone, scale, check_model)
        self._head_name, self._forward, self._restore_best, self._verbose = (
            head,
            forward,
            restore_best,
            verbose,
        )
        self._offsets = offsets
        self._init_from = None if init_from is None else os.path.expanduser(init_from)
        self._best_path = None if best_path is None else os.path.expanduser(best_path)
        if (
            self._init_from
            and self._best_path
            and initial_weights.is_same_file(self._init_from, self._best_path)
        ):
            raise UsageError("`best_path` would overwrite `init_from`. Give it another file name.")
        self._run, self._handover, self._handed_path = (
            RunState(Rounds(self._settings)),
            Handover(),
            "",
        )
        self._checkpoint: best_checkpoint.BestCheckpoint | None = None
        self._changes: Changes | None = None  # these three live only as long as a fit
        self._measuring: Measuring | None = None
        self._steps: TrainingSteps | None = None

    @property
    def confusion(self) -> Tensor | None:
        """The latest round's K by K validation counts, rows true."""
        return self._latest().rounds.confusion

    @property
    def gain(self) -> Tensor | None:
        """The latest round's gain matrix: rows are anchors, columns partners. Under groups, they are cells."""
        return self._latest().rounds.gain

    @property
    def pair_distribution(self) -> Tensor | None:
        """The distribution that the next pairs of classes are drawn from."""
        return self._latest().rounds.distribution

    @property
    def report(self) -> Report | None:
        """The run so far."""
        return self._latest().report

    @property
    def best_model_path(self) -> str:
        """The best round's checkpoint, or "" with checkpointing off."""
        self._latest()
        return self._checkpoint.best_model_path if self._checkpoint else self._handed_path

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        checks.check_trainer(
            trainer, pl_module, data := wrapper_for(self, trainer, SelMixDataModule)
        )
        if multilabel.declared(data.batch_layout, unwrapped(data)):
            raise UsageError(multilabel.NO_SELMIX)
        self._latest()
        run = self._run = RunState(
            Rounds(self._settings), shared_seed(trainer), trainer.current_epoch
        )
        if self._init_from is not None:
            initial_weights.protect(trainer, self._init_from)
            initial_weights.prepare(trainer, self._init_from)
        self._checkpoint = best_checkpoint.arrange(trainer, self, run, self._best_path)
        self._changes, self._handed_path = Changes(), ""
        self._changes.remember_modes(pl_module)
        with suppress(UsageError):  # the module's own `setup` may yet build the head
            self._freeze(pl_module, self._changes)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        changes, resumed = self._changes, self.report is not None
        if changes is None:
            raise UsageError(
                "SelMixFineTune missed the Trainer's `setup`. Pass it in `Trainer(callbacks=[...])`."
            )
        if trainer.ckpt_path is not None and not resumed:
            raise UsageError(
                "`ckpt_path` resumes a run, with its epoch count and optimiser, and this checkpoint is not from a "
                "SelMix run. To fine-tune its weights, pass it as `init_from` instead."
            )
        if self._init_from is not None and not resumed:
            with ranks.failing_together(trainer):
                initial_weights.load(trainer, pl_module, self._init_from)
        data = wrapper_for(self, trainer, SelMixDataModule)
        head, source = (
            checks.validated_head(trainer, find_head(pl_module, self._head_name), data),
            data.pair_source,
        )
        limits.check_classes(head.num_classes)
        changes.remember_modes(pl_module)
        if trainer.world_size == 1:  # DDP has counted the parameters by now
            self._freeze(pl_module, changes)
        torch.compiler.reset()  # a compiled model that has already run would ignore new hooks
        check = self._step_settings.check_model
        self._measuring = Measuring(
            trainer, head, source, self._run, self._forward, check, changes
        )
        self._run.weights.go_on(pl_module)
        if self._step_settings.lr is not None:
            learning_rate.pause_schedulers(trainer, changes)
        changes.set(
            trainer, "num_sanity_val_steps", 0 if resumed else math.inf
        )  # a full sanity pass is round 0

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._measuring:
            self._measuring.start()
        else:
            self._refuse_untrained(trainer)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._measuring and self._measuring.current and dataloader_idx == 0:
            self._measuring.current.start_batch(batch)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._measuring and self._measuring.current and dataloader_idx == 0:
            self._measuring.current.end_batch(outputs)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._measuring:
            self._measuring.finish()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run, source = self._run, wrapper_for(self, trainer, SelMixDataModule).pair_source
        if self.report is None or self._measuring is None or self._changes is None:
            raise UsageError(
                f"{checks.NEEDS_VALIDATION}, but the validation loader gave no batch."
            )
        now, stored = (
            0 if part is None else len(part) for part in (source.pool(), run.rounds.pseudo_labels)
        )
        if now != stored:
            raise UsageError(
                f"The checkpoint's run had an unlabeled pool of {stored} samples, and this one has {now}. Resume with "
                "the same pool, or start afresh with `init_from=`."
            )
        self._measuring.catch_up()
        source.follow(run.rounds.plan(run.seed), run.next_batch)
        self._steps = TrainingSteps(
            trainer, self._measuring.head, source, run, self._step_settings, self._changes
        )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._steps:
            self._steps.start_batch(batch, batch_idx)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._steps:
            self._steps.before_backward(loss)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Any
    ) -> None:
        if self._steps:
            self._steps.before_optimizer_step()

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
    ) -> None:
        if self._steps:
            self._steps.end_batch(batch_idx)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._offsets and self._measuring and self._run.result is None:
            last_passes.finish(trainer, self._measuring, self._run, self._restore_best)
        self._restore(pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._steps is None:
            rank_zero_warn(
                "SelMix took no step, as the Trainer had already finished. Raise `max_epochs` or `max_steps`."
            )
        self._restore(
            pl_module
        )  # once more: WeightAveraging overwrites the model in `on_train_end`
        self._undo()
        if self.report is not None and trainer.is_global_zero and not is_dev_run(trainer):
            for message in self.report._warnings():
                rank_zero_warn(message)
            if self._verbose:
                show(
                    f"\n{self.report}"
                    + (f"\nSaved as {self.best_model_path}" if self.best_model_path else "")
                )

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._refuse_untrained(trainer)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._refuse_untrained(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._changes is not None:
            self._undo()
            self._restore(pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._undo()  # the Tuner leaves a fit by this hook alone
        if stage == "fit" and self.report is not None:
            self._handover.give(trainer, {"run": self.state_dict(), "path": self.best_model_path})

    def state_dict(self) -> dict[str, Any]:
        return self._latest().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (
            self._changes is not None or self.report is None
        ):  # testing a checkpoint must not cut a report short
            self._run.load_state_dict(state_dict)

    def _latest(self) -> RunState:
        if self._changes is None and (handed := self._handover.take()):
            self._run, self._checkpoint, self._handed_path = (
                RunState(Rounds(self._settings)),
                None,
                handed["path"],
            )
            self._run.load_state_dict(handed["run"])
        return self._run

    def _freeze(self, module: LightningModule, changes: Changes) -> None:
        if self._step_settings.freeze_backbone:
            for parameter in backbone_parameters(
                checks.with_copies(find_head(module, self._head_name))
            ):
                changes.set(parameter, "requires_grad", False)

    def _refuse_untrained(self, trainer: Trainer) -> None:
        """This cannot be done in `setup`, where `trainer.ckpt_path` is not set yet."""
        if self._init_from is not None and trainer.ckpt_path is None and self.report is None:
            raise UsageError(
                "`init_from` applies only to `fit`, so this run would score untrained weights. Pass the fine-tuned "
                "checkpoint as `ckpt_path`."
            )

    def _restore(self, module: LightningModule) -> None:
        if self._restore_best:
            self._run.weights.show(module)

    def _undo(self) -> None:
        """Hand the Trainer and the model back as they came, apart from the weights."""
        changes, self._changes, self._measuring, self._steps = self._changes, None, None, None
        if changes is not None:
            changes.close()
