"""The end of each of the callback's rounds: from the validation counts to the plan of the next pairs."""

from dataclasses import replace

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_fax._data.groups import Groups
from lightning_fax._data.task import OneClass, Task
from lightning_fax._model.runner import Runner
from lightning_fax._selmix.fit import Fit
from lightning_fax._selmix.rounds import Measurement, is_at_chance, missing_samples, rank_score
from lightning_fax._selmix.validation import Validation
from lightning_fax._util import ranks
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import averages_weights, first_of, is_dev_run
from lightning_fax.objectives._binding import bind


class Measuring:
    """Turns each validation pass of a fit into a round. Creating it reads the training labels and binds the objective.

    Attributes:
        fit: The fit.
        validation: Collects the passes.
    """

    def __init__(self, fit: Fit) -> None:
        self.fit = fit
        self._trainer = fit.trainer
        self._head = fit.head
        self._pairs = fit.pairs
        self._run = fit.run
        self._runner = Runner(
            fit.head.model,
            fit.pairs.source,
            fit.trainer,
            fit.options.forward,
            layer=fit.head,
            task=OneClass(),
        )
        with ranks.failing_together(fit.trainer):
            with self._runner:
                task = self._read_data()
            self.validation = Validation(fit, task)

    def end_round(self, measurement: Measurement) -> None:
        """Take in a round's validation pass, and plan the next round."""
        counts = measurement.counts
        trainer = self._trainer
        run = self._run
        rounds = run.rounds
        is_first = rounds.report is None
        cells = self._pairs.cells
        if is_first:
            with ranks.failing_together(trainer):
                self._draw_by_cell(counts.groups)
        elif cells and counts.groups and cells.keys != counts.groups.keys:
            raise UsageError(
                "The validation data's groups have changed during the run. Validate on all of it."
            )

        layer = self._head.layer
        report = rounds.update(measurement, layer.weight, layer.bias, self._drawable())
        rounds.distribution = trainer.strategy.broadcast(rounds.distribution)
        run.measured = True
        if report.best_round == rounds.latest:
            run.weights.keep_as_best(self._head.model)
        if is_first:
            run.weights.start = run.weights.best
            if self._pairs.source.focusing:
                rounds.report = replace(report, view="swapped")
            if not is_dev_run(trainer):
                for message in missing_samples(report.start, self._drawable()):
                    rank_zero_warn(message)

        if self._pairs.pool() is not None and rounds.needs_pseudo_labels:
            rounds.pseudo_labels = self._pseudo_labels()
        self._hand_over_plan()

    def start_training(self) -> None:
        """Plan the first pairs. A resumed run may have to measure a round before that."""
        run = self._run
        pool = self._pairs.pool()
        size = 0 if pool is None else len(pool)
        stored_size = 0 if run.rounds.pseudo_labels is None else len(run.rounds.pseudo_labels)
        if size != stored_size:
            raise UsageError(
                f"The checkpoint's run had an unlabeled pool of {stored_size} samples, and this "
                f"one has {size}. Resume with the same pool, or start afresh with `init_from=`."
            )
        # If the checkpoint is from after a round's last step, Lightning skips all or a part of
        # that round's validation.
        if not run.measured and run.next_batch.batch >= self._trainer.num_training_batches:
            if averages_weights(self._trainer):
                run.measured = True
                rank_zero_warn(
                    "The checkpoint was saved on a round's last step, and Lightning skips that "
                    "round's validation, in which the averaged weights would show. The next "
                    "round draws from the same distribution again. For an exact resume, save "
                    "checkpoints at the end of an epoch."
                )
            else:
                self.end_round(self.validation.measure())
        self._hand_over_plan()

    def warn_if_untrained(self) -> None:
        """Warn if round 0 does no better than guessing."""
        report = self._run.rounds.report
        assert report is not None
        num_classes = self._head.num_classes
        train_counts = self._drawable().view(-1, num_classes).sum(0)
        if is_at_chance(report.start.confusion, train_counts):
            rank_zero_warn(
                "The model does no better than chance on the validation data. SelMix only "
                "fine-tunes, so if the model is not trained yet, train it first, or pass its "
                "checkpoint as `init_from`."
            )

    def log(self) -> None:
        """Log the latest round."""
        trainer = self._trainer
        report = self._run.rounds.report
        assert report is not None
        value = report.values[-1]
        violation = report.violations[-1]
        metrics = {
            "selmix/objective": value,
            "selmix/violation": violation,
            "selmix/score": rank_score(value, violation),
        }
        if trainer.sanity_checking:  # Lightning drops what is logged in this pass
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step)
            return
        on_bar = ["selmix/objective"]
        if report.best.constraints or violation:
            on_bar.append("selmix/violation")
        for name, metric in metrics.items():
            trainer.lightning_module.log(
                name,
                metric,
                prog_bar=name in on_bar,
                reduce_fx="max",
                sync_dist=True,
                add_dataloader_idx=False,
            )

    def _read_data(self) -> Task:
        """Tell the objective about the training data, and return the task with its class names."""
        head = self._head
        pairs = self._pairs
        rounds = self._run.rounds
        pairs.pool()  # fails early if `unlabeled` names no pool
        if self._runner.has_transfer_hooks:
            pairs.learn_classes(self._runner.transferred)
        held_out = getattr(first_of(pairs.source.base.val_dataloader()), "dataset", None)
        names = pairs.source.class_names(
            head.num_classes, head.model, training=pairs.training.dataset, held_out=held_out
        )
        task = OneClass().with_classes(head.num_classes, names)
        rounds.objective = bind(rounds.objective, train_counts=self._drawable())
        if rounds.report is not None:  # the run is resumed
            rounds.check_same_objective(rounds.report.start, task)
            rounds.check_same_objective(rounds.report.best, task)
            self._draw_by_cell(rounds.report.start.details.groups)
        return task

    def _hand_over_plan(self) -> None:
        self._pairs.plan = self._run.rounds.plan(self._run.seed)
        self._pairs.start = self._run.next_batch

    def _drawable(self) -> Tensor:
        """Return the number of training samples in each class, or in each cell if pairs are drawn by cell."""
        return self._pairs.by_class(self._head.num_classes).counts

    def _draw_by_cell(self, groups: Groups | None) -> None:
        if groups is not None and self._run.rounds.objective.needs_groups:
            warning = self._pairs.draw_by_cell(groups)
            if warning:
                rank_zero_warn(warning)

    def _pseudo_labels(self) -> Tensor:
        """Return the predicted class of each item of the pool. Each rank labels its share."""
        trainer = self._trainer
        labels = torch.zeros(len(self._pairs.pool()), dtype=torch.long)
        share = torch.arange(len(labels))[trainer.global_rank :: trainer.world_size]
        with ranks.failing_together(trainer), self._runner:
            batches = self._runner.run(self._pairs.pool_batches(share), title="Pseudo-labelling")
            predicted = [batch.predicted for batch in batches]
            if predicted:
                labels[share] = torch.cat(predicted)
        return ranks.summed(trainer, labels)
