"""The swapped validation score inside a fit, for ``ModelCheckpoint`` and ``EarlyStopping`` to monitor."""

import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_fax._data.reservoir import Reservoir
from lightning_fax._data.source import Source
from lightning_fax._data.wrapper import Wrapper
from lightning_fax._fax.wrapper import focusing_of
from lightning_fax._model.collector import Collector
from lightning_fax._model.passes import Pass
from lightning_fax._model.runner import Runner
from lightning_fax._model.training_step import shards_weights
from lightning_fax._scoring.score import score_table
from lightning_fax._util import limits, ranks
from lightning_fax._util.checks import UsageError
from lightning_fax._util.packages import Callback
from lightning_fax._util.trainer import first_of
from lightning_fax.focus._focusing import for_one_pass
from lightning_fax.objectives._base import BoundObjective

SWAPPED_SCORE = "fax/swapped"
_NEEDED_BY = "`AlphaScheduler(objective=...)`"


def require_whole_weights(trainer: Trainer, needed_by: str) -> None:
    if shards_weights(trainer):
        raise UsageError(
            f"{needed_by} runs the module outside the Trainer's loop, which does not work under "
            f"{type(trainer.strategy).__name__}, as each process holds only a part of the "
            'weights. Use `strategy="ddp"`, or train with a plain `AlphaScheduler()` and call '
            "`evaluate_focus` on the saved model."
        )


class SwappedScore(Callback):
    """Logs an objective's value on the swapped view of the first validation loader.

    It reads that loader once more after Lightning has, each process its own share. The focus, the groups and the class
    names are those of ``data``, which need not be the wrapper that the fit trains on.
    """

    def __init__(self, objective: BoundObjective, data: Wrapper) -> None:
        self._objective = objective
        self._source = Source(data)
        self._focusing = focusing_of(data)
        self._focusing.require_views(_NEEDED_BY)
        self._donors: Reservoir | None = None
        self._collector: Collector | None = None

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx != 0 or trainer.sanity_checking:
            return
        # By the epoch's end, averaged weights may have been swapped out again.
        if batch_idx + 1 == trainer.num_val_batches[0]:
            self._collector = self._count(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        # A stream's last batch is not known ahead, so a stream is counted here.
        collector = self._collector or self._count(trainer, pl_module)
        self._collector = None
        collector.join_ranks(trainer)
        counts = collector.counts()

        num_classes = counts.task.num_classes
        dataset = getattr(first_of(trainer.val_dataloaders), "dataset", None)
        names = self._source.class_names(num_classes, pl_module, held_out=dataset)
        task = counts.task.with_classes(num_classes, names)
        scores = score_table(self._objective, task, counts.confusion, counts.groups)

        pl_module.log(SWAPPED_SCORE, scores.value, prog_bar=True, sync_dist=True, reduce_fx="max")
        if scores.constraints:
            name = f"{SWAPPED_SCORE}_violation"
            pl_module.log(name, scores.violation, sync_dist=True, reduce_fx="max")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._donors = None

    def _count(self, trainer: Trainer, module: LightningModule) -> Collector:
        runner = Runner(module, self._source, trainer, verbose=False)
        with ranks.failing_together(trainer), runner:
            if self._donors is None:
                # Donors come from the whole loader, unless it may have no end.
                plan = Pass.of_fit(trainer)
                batches = plan.batches if math.isinf(limits.size_of(plan.loader)) else plan.loader
                self._donors = self._focusing.donors(batches, runner.transferred)
            view = for_one_pass(self._focusing.swapped_batch, self._donors)
            collector = runner.collect(
                Pass.of_fit(trainer), keep="counts", view=view, groups=self._objective.needs_groups
            )
            collector.task.require_one_class(_NEEDED_BY)
        return collector
