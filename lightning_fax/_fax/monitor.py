"""The swapped validation score inside a fit, for ``ModelCheckpoint`` and ``EarlyStopping`` to monitor."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_fax._data import group_lists, groups
from lightning_fax._data.counts import Counts
from lightning_fax._data.labels import class_names_of
from lightning_fax._data.logits import is_counted
from lightning_fax._data.wrapper import Wrapper, unwrapped
from lightning_fax._fax.donors import Donors
from lightning_fax._fax.focusing import Focusing, with_batch_index
from lightning_fax._model.runner import running
from lightning_fax._model.step_checks import shards_weights
from lightning_fax._scoring.scores import score
from lightning_fax._util import limits, ranks
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import first_of
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import with_group_names

NAME = "fax/swapped"


def require_whole_weights(trainer: Trainer, needed_by: str) -> None:
    if shards_weights(trainer):
        raise UsageError(
            f"{needed_by} runs the module outside the Trainer's loop, which does not work under "
            f"{type(trainer.strategy).__name__}, as each process holds only a part of the weights. Use "
            '`strategy="ddp"`, or train with a plain `AlphaScheduler()` and call `evaluate_focus` on the saved model.'
        )


class SwappedScore:
    """Reads the first validation loader once more after Lightning has, each rank its own share."""

    def __init__(self, objective: Objective, data: Wrapper, focusing: Focusing) -> None:
        focusing.require_views("`AlphaScheduler(objective=...)`")
        self._objective, self._data, self._focusing = objective, data, focusing
        self._donors: Donors | None = None
        self._counts: Counts | None = None

    def after_batch(self, trainer: Trainer, module: LightningModule, index: int) -> None:
        """Measure after the loader's last batch: at the epoch's end, averaged weights may be swapped out already."""
        if index + 1 == trainer.num_val_batches[0]:
            self._counts = self._count_swapped(trainer, module)

    def log(self, trainer: Trainer, module: LightningModule) -> None:
        counts, self._counts = self._counts or self._count_swapped(trainer, module), None
        layout, dataset = (
            self._data.batch_layout,
            getattr(first_of(trainer.val_dataloaders), "dataset", None),
        )
        if self._objective.needs_groups:
            seen = (
                trainer.strategy.broadcast(counts.group_names, rank)
                for rank in range(trainer.world_size)
            )
            counts.arrange(groups.in_order(itertools.chain(*seen), layout))
        confusion = ranks.summed(trainer, counts.confusion)
        names = layout.class_names or class_names_of(
            confusion.shape[-1], unwrapped(self._data), dataset
        )
        scores = score(
            with_group_names(self._objective.bind(class_names=names), counts.group_names),
            confusion,
        )
        module.log(NAME, scores.value, prog_bar=True, sync_dist=True, reduce_fx="max")
        if scores.constraints:
            module.log(f"{NAME}_violation", scores.violation, sync_dist=True, reduce_fx="max")

    def _count_swapped(self, trainer: Trainer, module: LightningModule) -> Counts:
        loader, limit, counts = (
            first_of(trainer.val_dataloaders),
            trainer.num_val_batches[0],
            Counts(),
        )
        left, grouped = (
            ranks.real_rows(ranks.distributed_sampler(loader)),
            self._objective.needs_groups,
        )
        with (
            ranks.failing_together(trainer),
            running(module, trainer, self._data, verbose=False) as runner,
        ):
            if self._donors is None:
                whole = (
                    _first_batches(loader, limit) if math.isinf(limits.size_of(loader)) else loader
                )
                self._donors = self._focusing.donors(whole, runner.transferred)
            view = with_batch_index(self._focusing.swapped_batch, self._donors)
            listed = group_lists.by_batch(runner.layout, runner.data, loader) if grouped else None
            for read in runner.read(
                _first_batches(loader, limit), None, view, listed, keep_ignored=True
            ):
                real = (
                    torch.arange(len(read.labels)) < left
                )  # the others are the sampler's duplicates
                left -= len(real)
                kept = read.only(real & is_counted(read.labels, runner.ignored_labels))
                counts.add(kept.labels, kept.logits, groups=kept.groups if grouped else None)
        return counts


def _first_batches(loader: Iterable[Any], limit: float) -> Iterable[Any]:
    """A generator, so that the loader draws its seed only once the global generator is set aside."""
    yield from itertools.islice(loader, None if math.isinf(limit) else int(limit))
