"""The end of each round of a fit: from the validation pass to the next plan."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sized
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_fax._data.counts import Counts
from lightning_fax._data.group_lists import exposed_by
from lightning_fax._data.labels import configured_names
from lightning_fax._data.logits import predictions
from lightning_fax._model.changes import Changes
from lightning_fax._model.head_layer import Head
from lightning_fax._model.runner import Runner, running
from lightning_fax._model.step_logits import StepLogits
from lightning_fax._selmix.pair_source import PairSource
from lightning_fax._selmix.rounds import rank_score
from lightning_fax._selmix.run_state import RunState
from lightning_fax._selmix.validation_pass import ValidationPass
from lightning_fax._util import ranks
from lightning_fax._util.trainer import averages_weights, datamodule_of, first_of, is_dev_run
from lightning_fax.objectives._variants import constraints_of


class Measuring:
    """``current`` is the validation pass that is under way, if it counts as a round."""

    def __init__(
        self,
        trainer: Trainer,
        head: Head,
        source: PairSource,
        run: RunState,
        forward: Callable[..., Any] | None,
        check_model: bool,
        changes: Changes,
    ) -> None:
        self._trainer, self.head, self._source, self._run, self._forward = (
            trainer,
            head,
            source,
            run,
            forward,
        )
        self._step = StepLogits(head.model, head, changes, check_model)
        self.current: ValidationPass | None = None
        with ranks.failing_together(trainer):
            source.pool()
            with self._running() as runner:
                source.learn_classes(runner)
                source.keep_donors(runner)
            names = source.class_names(head.num_classes) or configured_names(
                head.model, head.num_classes
            )
            run.rounds.bind(self._train_counts(), names)
            self._warn_of_dependent_rows()
            if run.rounds.report is not None:
                self._draw_by_cell(run.rounds.report.start._disjoint_names)

    def start(self) -> None:
        """After a resume, Lightning may run the rest of a pass that was cut short. That does not count as a round."""
        self.current = None if self._run.measured else self._new_pass()

    def finish(self) -> None:
        self._source.swap(False)
        if self.current is not None:
            self._end_round(self.current.finish())
        self.current = None
        self._log()

    def catch_up(self) -> None:
        """Measure the round of a checkpoint from after its last step. Lightning skips all or part of its validation."""
        trainer, run = self._trainer, self._run
        if run.measured or run.next_batch.batch < trainer.num_training_batches:
            return
        if averages_weights(trainer):
            run.measured = True
            rank_zero_warn(
                "The checkpoint was saved on a round's last step, and Lightning skips that round's validation, in "
                "which the averaged weights would show. The next round draws from the same distribution again. For an "
                "exact resume, save checkpoints at the end of an epoch."
            )
            return
        self._end_round(self.own_pass().finish())

    def own_pass(self, keep_rows: bool = False) -> ValidationPass:
        """Go over the validation data outside Lightning's loop."""
        trainer, source = self._trainer, self._source
        counting, size = self._new_pass(keep_rows), trainer.num_val_batches[0]
        batches = itertools.islice(
            first_of(trainer.val_dataloaders), None if math.isinf(size) else int(size)
        )
        with ranks.failing_together(trainer), self._running(head=self.head) as runner:
            for read in runner.read(
                batches, None, source.swapped, counting.listed_groups, keep_ignored=True
            ):
                counting.add(read.labels, read.logits, read.features, read.groups)
        source.swap(False)
        return counting

    def _warn_of_dependent_rows(self) -> None:
        if not any(
            constraint.confidence for constraint in constraints_of(self._run.rounds.objective)
        ):
            return
        dataset = getattr(first_of(self._source.base.val_dataloader()), "dataset", None)
        exposed = exposed_by(dataset, "keep_together") if isinstance(dataset, Sized) else None
        if self._source.layout.keep_together is not None or exposed is not None:
            rank_zero_warn(
                "SelMixFineTune counts each validation row as an independent sample, so `confidence` does not allow "
                "for `keep_together` here, and its margin is too small. Run `compare` on the tuned model, which does."
            )

    def _new_pass(self, keep_rows: bool = False) -> ValidationPass:
        self._source.swap(True)
        return ValidationPass(self._trainer, self.head, self._step, self._source, keep_rows)

    def _running(self, **options: Any) -> AbstractContextManager[Runner]:
        return running(self.head.model, self._trainer, datamodule_of(self._trainer), **options)

    def _train_counts(self) -> Tensor:
        return self._source.by_class(self.head.num_classes).counts

    def _draw_by_cell(self, names: tuple[str, ...] | None) -> None:
        if (
            names
            and self._run.rounds.objective.needs_groups
            and (warning := self._source.draw_by_cell(names))
        ):
            rank_zero_warn(warning)

    def _end_round(self, counts: Counts) -> None:
        trainer, run, rounds, layer = self._trainer, self._run, self._run.rounds, self.head.layer
        if rounds.finished == 0:
            with ranks.failing_together(trainer):
                self._draw_by_cell(counts.group_names)
        scores = rounds.update(counts, layer.weight, layer.bias, self._train_counts())
        rounds.distribution, run.measured = trainer.strategy.broadcast(rounds.distribution), True
        if rounds.best_is_latest:
            run.weights.keep(self.head.model)
        if rounds.finished == 1:
            run.weights.start = run.weights.best
            if self._source.focusing is not None and rounds.report is not None:
                rounds.report = dataclasses.replace(rounds.report, view="swapped")
        if rounds.finished == 1 and not is_dev_run(trainer):
            for message in rounds.opening_warnings(scores, self._train_counts()):
                rank_zero_warn(message)
        if self._source.pool() is not None and rounds.needs_pseudo_labels:
            rounds.pseudo_labels = self._pseudo_labels()
        self._source.follow(rounds.plan(run.seed), run.next_batch)

    def _pseudo_labels(self) -> Tensor:
        """Label the pool, each rank its share."""
        trainer, labels = self._trainer, torch.zeros(len(self._source.pool()), dtype=torch.long)
        mine = torch.arange(len(labels))[trainer.global_rank :: trainer.world_size]
        with (
            ranks.failing_together(trainer),
            self._running(head=self.head, forward=self._forward) as runner,
        ):
            reads = runner.read(
                self._source.pool_batches(mine), "Pseudo-labelling", keep_ignored=True
            )
            labels[mine] = torch.cat(
                [labels[:0], *(predictions(read.logits).cpu() for read in reads)]
            )
        return ranks.summed(trainer, labels)

    def _log(self) -> None:
        trainer, report = self._trainer, self._run.rounds.report
        assert report is not None
        value, violation = report.values[-1], report.violations[-1]
        values = {
            "selmix/objective": value,
            "selmix/violation": violation,
            "selmix/score": rank_score(value, violation),
        }
        if trainer.sanity_checking:  # Lightning drops what is logged in this pass
            for logger in trainer.loggers:
                logger.log_metrics(values, step=trainer.global_step)
            return
        shown = list(values)[: 2 if report.best.constraints or violation else 1]
        for name, logged in values.items():
            options = {"prog_bar": name in shown, "sync_dist": True, "add_dataloader_idx": False}
            trainer.lightning_module.log(name, logged, reduce_fx="max", **options)  # type: ignore[arg-type]
