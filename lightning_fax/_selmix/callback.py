"""The SelMix callback. Its hooks stand in the order in which a fit calls them, and ``algorithm.py`` has the method."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_fax._data.pairing import FineTuning, attach, detach, shared_seed, wrapper_for
from lightning_fax._model import record
from lightning_fax._model.changes import Changes
from lightning_fax._model.head_layer import find_head
from lightning_fax._scoring.report import Report
from lightning_fax._selmix import best_checkpoint, checks, initial_weights
from lightning_fax._selmix.algorithm import Settings
from lightning_fax._selmix.finishing import warn_of_result
from lightning_fax._selmix.fit import Fit, Options
from lightning_fax._selmix.last_passes import try_offsets
from lightning_fax._selmix.learning_rate import pause_schedulers
from lightning_fax._selmix.measuring import Measuring
from lightning_fax._selmix.patching import wrap_method
from lightning_fax._selmix.rounds import Rounds
from lightning_fax._selmix.run_state import Handover, RunState
from lightning_fax._selmix.training_steps import TrainingSteps, backbone_parameters, freeze
from lightning_fax._selmix.wrapper import DEFAULT_STEPS, SelMixDataModule
from lightning_fax._util import limits
from lightning_fax._util.checks import UsageError, count, number, positive
from lightning_fax._util.text import show
from lightning_fax._util.trainer import is_dev_run
from lightning_fax.objectives import Objective
from lightning_fax.objectives._binding import bind
from lightning_fax.objectives._constrained import as_objective


class SelMixFineTune(FineTuning):
    """Fine-tunes a trained classifier for ``objective``. One epoch is one round.

    It takes whatever data ``fit`` takes. For a pool, groups or class names, give ``fit`` a ``SelMixDataModule``.
    A batch of graphs needs one label a graph. A model that starts no better than chance gets a warning.

    Each validation pass gives a gain for every pair of classes, which sets the next epoch's sampling. The module's
    own ``training_step`` then runs, with each pair's features mixed at the head. Logs ``selmix/objective``,
    ``selmix/violation``, and ``selmix/score``, which is the one to monitor (higher is better).

    Args:
        objective: An ``Objective``, its name, or a differentiable function of the joint confusion matrix.
        head: The dotted name of the ``nn.Linear`` that gives the logits. By default, the last one. If the module
            keeps an averaged copy of its network, either copy's name will do.
        init_from: A checkpoint whose weights start a fresh fit. A resumed fit ignores it. It is read with the
            ``weights_only`` that ``fit`` was given. The run never overwrites or deletes this file.
        lr: The head's learning rate in the module's own optimiser, with cosine decay in place of the module's
            scheduler. By default, the module's rate and scheduler stay.
        freeze_backbone: Train the head alone. BatchNorm statistics stay fixed either way.
        backbone_lr_scale: The backbone's rate as a share of the head's, when it trains.
        restore_best: End with the best round's weights, also after an exception. Round 0 is the model as it came.
        best_path: The file for the best round's checkpoint, which replaces only one from SelMix. By default, a new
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
            takes up to five more validation passes, and needs a head with a bias and ``restore_best``.
        steps_per_epoch: Batches a round.
        input_key: The batch field with the inputs. By default, a tuple's first, or the one with a usual name.
        target_key: The batch field with the labels, found likewise. With several, the first is the class.

    Raises:
        ValueError: In ``fit``, if there is no validation data, the head is not the ``nn.Linear`` that gives the logits,
            the training step shuffles or mixes a batch's rows, or a ``SelMixDataModule`` has other settings.

    Examples:
        The result is in the model's weights, and ``report`` describes it. Round 0 is the model as it came.

        >>> from lightning_fax.recipes import Classifier
        >>> inputs = torch.randn(200, 4)
        >>> samples = torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0.5).long())
        >>> selmix = SelMixFineTune("min_recall", lr=0.1, steps_per_epoch=5, verbose=False)
        >>> trainer = Trainer(max_epochs=2, callbacks=[selmix], logger=False, enable_checkpointing=False,
        ...                   enable_progress_bar=False, enable_model_summary=False)
        >>> loader = torch.utils.data.DataLoader(samples, batch_size=50)
        >>> trainer.fit(Classifier(torch.nn.Linear(4, 2)), loader, loader)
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
        steps_per_epoch: int = DEFAULT_STEPS,
        input_key: int | str | None = None,
        target_key: int | str | Sequence[int | str] | None = None,
    ) -> None:
        self._objective = as_objective(objective)
        self._settings = Settings(sampling, beta_min, smoothing, pseudo_label_every)
        self._options = Options(
            lr=None if lr is None else positive("lr", lr),
            freeze_backbone=freeze_backbone,
            backbone_lr_scale=number("backbone_lr_scale", backbone_lr_scale, 0),
            restore_best=restore_best,
            forward=forward,
            check_model=check_model,
        )
        self._data_options: dict[str, Any] = {
            "steps_per_epoch": count("steps_per_epoch", steps_per_epoch),
            "input_key": input_key,
            "target_key": target_key,
        }
        self._head_name = head
        self._verbose = verbose
        self._offsets = offsets
        self._init_from = None if init_from is None else os.path.expanduser(init_from)
        self._best_path = None if best_path is None else os.path.expanduser(best_path)
        if self._init_from and self._best_path:
            initial_weights.check_best_path(self._best_path, self._init_from)

        self._run = self._new_run()
        self._handover = Handover()
        # These three live only as long as a fit.
        self._changes: Changes | None = None
        self._measuring: Measuring | None = None
        self._steps: TrainingSteps | None = None

    @property
    def confusion(self) -> Tensor | None:
        """The latest round's K by K validation counts, with a row for each true class."""
        return self._latest_run().rounds.confusion

    @property
    def gain(self) -> Tensor | None:
        """The latest round's gain matrix: rows are anchors, columns partners. Under groups, they are cells."""
        return self._latest_run().rounds.gain

    @property
    def pair_distribution(self) -> Tensor | None:
        """The distribution that the next pairs of classes are drawn from."""
        return self._latest_run().rounds.distribution

    @property
    def report(self) -> Report | None:
        """The run so far."""
        return self._latest_run().report

    @property
    def best_model_path(self) -> str:
        """The best round's checkpoint, or "" with checkpointing off."""
        return self._latest_run().best_model_path

    # Before the first round

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if self._init_from is not None:
            # This comes first, since any error would make some callbacks write their file.
            initial_weights.Protection(trainer, self._init_from)
        checks.check_strategy(trainer)
        wrap = partial(SelMixDataModule, **self._data_options)
        data = attach(self, trainer, SelMixDataModule, wrap)
        checks.check_same_options(data, **self._data_options)
        checks.check_fit(trainer, pl_module, data)
        self._handover.take()  # what an earlier fit has left is out of date
        self._run = self._new_run(shared_seed(trainer), trainer.current_epoch)
        if self._init_from is not None:
            initial_weights.load_split(trainer, self._init_from)
        self._changes = Changes()
        self._changes.remember_modes(pl_module)
        wrap_method(trainer.strategy, "setup", self._set_up_strategy, self._changes)

    def _set_up_strategy(self, set_up: Callable[[Trainer], None], trainer: Trainer) -> None:
        """Do what no hook can: this runs after the module has built its network, and before DDP wraps it."""
        # Inside a hook, Lightning is going through the callbacks, and would call a moved one twice.
        best_checkpoint.arrange(trainer, self, self._run, self._best_path)
        with Changes() as changes:
            if self._options.freeze_backbone:  # DDP expects a gradient for all that is not frozen
                head = find_head(trainer.lightning_module, self._head_name)
                freeze(backbone_parameters(head.copies()), changes)
            set_up(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        changes = self._changes
        if changes is None:
            raise UsageError(
                "SelMixFineTune missed the Trainer's `setup`. Pass it in "
                "`Trainer(callbacks=[...])`."
            )
        is_resumed = self.report is not None
        if trainer.ckpt_path is not None and not is_resumed:
            raise UsageError(
                "`ckpt_path` resumes a run, with its epoch count and optimiser, and this "
                "checkpoint is not from a SelMix run. To fine-tune its weights, pass it as "
                "`init_from` instead."
            )
        if self._init_from is not None and not is_resumed:
            initial_weights.load_weights(trainer, pl_module, self._init_from)

        pairs = wrapper_for(self, trainer, SelMixDataModule).pair_source
        # After FaX, the data gets the model's focus for this fit, or the shortcut would return.
        changes.callback(setattr, pairs.source, "focusing", pairs.source.focusing)
        if lost_focus := record.focus_for(pl_module, pairs.source):
            raise UsageError(lost_focus)
        head = checks.validated_head(trainer, find_head(pl_module, self._head_name), pairs.source)
        limits.check_classes(head.num_classes)
        # The module's `setup` may have added layers.
        changes.remember_modes(pl_module)
        torch.compiler.reset()  # a compiled model that has already run would ignore new hooks
        fit = Fit(trainer, head, pairs, self._run, self._options, changes)
        self._measuring = Measuring(fit)
        self._run.weights.resume(pl_module)
        if self._options.lr is not None:
            pause_schedulers(trainer, changes)
        # A sanity pass over all the validation data is round 0.
        changes.set(trainer, "num_sanity_val_steps", 0 if is_resumed else math.inf)

    # Each validation pass ends a round

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._measuring is None:
            self._refuse_untrained(trainer)
        elif not self._run.measured:  # a resumed fit may run the rest of an interrupted pass
            self._measuring.validation.start()

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._measuring and dataloader_idx == 0:
            self._measuring.validation.start_batch(batch)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._measuring and dataloader_idx == 0:
            self._measuring.validation.end_batch(outputs)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._measuring:
            measurement = self._measuring.validation.finish()
            if measurement is not None:
                self._measuring.end_round(measurement)
            self._measuring.log()
            self._remember(pl_module)

    # Training on the pairs

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.report is None or self._measuring is None:
            raise UsageError(
                f"{checks.NEEDS_VALIDATION}, but the validation loader gave no batch."
            )
        if self._init_from is None and trainer.global_step == 0 and not is_dev_run(trainer):
            self._measuring.warn_if_untrained()
        self._measuring.start_training()
        self._steps = TrainingSteps(self._measuring.fit)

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

    # After the last round

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._offsets and self._measuring and self._run.result is None:
            self._run.result = try_offsets(self._measuring.fit, self._measuring.validation)
        self._remember(pl_module)
        self._restore(pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._steps is None:
            rank_zero_warn(
                "SelMix took no step, as the Trainer had already finished. Raise `max_epochs` or "
                "`max_steps`."
            )
        # This is done once more, as WeightAveraging overwrites the model in `on_train_end`.
        self._restore(pl_module)
        self._remember(pl_module)
        self._undo_changes()
        report = self.report
        if report is None or not trainer.is_global_zero or is_dev_run(trainer):
            return
        warn_of_result(report)
        if self._verbose:
            show(f"\n{report}")
            if self.best_model_path:
                show(f"Saved as {self.best_model_path}")

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._changes is not None:
            measuring = self._measuring
            self._undo_changes()
            self._restore(pl_module)
            if measuring is not None:
                measuring.validation.held_out.record()
        detach(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._undo_changes()  # the Tuner leaves a fit by this hook alone
        if stage == "fit" and self.report is not None:
            self._handover.give(trainer, {"run": self.state_dict(), "path": self.best_model_path})
            record.hand_over(trainer, pl_module)
        detach(trainer)

    # Outside a fit

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._refuse_untrained(trainer)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._refuse_untrained(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._remember(pl_module)
        record.save(pl_module, checkpoint)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        record.load(pl_module, checkpoint)

    def state_dict(self) -> dict[str, Any]:
        return self._latest_run().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing an earlier round's checkpoint must not cut the finished report short.
        if self._changes is not None or self.report is None:
            self._run.load_state_dict(state_dict)

    def _new_run(self, seed: int = 0, first_epoch: int = 0) -> RunState:
        objective = bind(self._objective, picked=True).with_facts(refitted=True)
        return RunState(Rounds(objective, self._settings), seed, first_epoch)

    def _latest_run(self) -> RunState:
        """Return the run, which may have taken place in a spawned process."""
        handed = self._handover.take() if self._changes is None else None
        if handed:
            self._run = self._new_run()
            self._run.load_state_dict(handed["run"])
            self._run.best_model_path = handed["path"]
        return self._run

    def _remember(self, module: LightningModule) -> None:
        """Record the rows that the weights have learned from, and the run's focus once the result has it."""
        report = self._run.report
        if self._measuring is None or report is None:
            return
        self._measuring.validation.held_out.record()
        focusing = self._measuring.fit.pairs.source.focusing
        result = report.best_round if self._options.restore_best else self._run.rounds.latest
        if focusing and result > 0:
            record.remember_focus(module, focusing)
            record.note_weights(module)  # a checkpoint of weights alone calls no hook of ours

    def _refuse_untrained(self, trainer: Trainer) -> None:
        """Refuse to score a model that never got its weights. In `setup`, `trainer.ckpt_path` is not set yet."""
        if self._init_from is not None and trainer.ckpt_path is None and self.report is None:
            raise UsageError(
                "`init_from` applies only to `fit`, so this run would score untrained weights. "
                "Pass the fine-tuned checkpoint as `ckpt_path`."
            )

    def _restore(self, module: LightningModule) -> None:
        if self._options.restore_best:
            self._run.weights.restore(module)

    def _undo_changes(self) -> None:
        """Hand the Trainer and the model back as they came, apart from the weights."""
        changes = self._changes
        self._changes = None
        self._measuring = None
        self._steps = None
        if changes is not None:
            changes.close()
