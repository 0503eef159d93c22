"""The swapped validation score inside a fit, for ``ModelCheckpoint`` and ``EarlyStopping`` to monitor."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_fax._analysis.counts import Counts
from lightning_fax._analysis.reports import score
from lightning_fax._core import groups, limits
from lightning_fax._extract import group_lists
from lightning_fax._extract.labels import class_names_of
from lightning_fax._extract.runner import running
from lightning_fax._fax.donors import Donors
from lightning_fax._fax.focusing import Focusing, with_batch_index
from lightning_fax._lightning import ranks
from lightning_fax._lightning.trainer import first_of
from lightning_fax._lightning.wrapper import Wrapper, unwrapped
from lightning_fax.objectives import Objective
from lightning_fax.objectives._base import with_group_names

NAME = "fax/swapped"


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
            self._counts = self._counted(trainer, module)

    def log(self, trainer: Trainer, module: LightningModule) -> None:
        counts, self._counts = self._counts or self._counted(trainer, module), None
        layout, dataset = self._data.batch_layout, getattr(first_of(trainer.val_dataloaders), "dataset", None)
        if self._objective.needs_groups:
            seen = (trainer.strategy.broadcast(counts.group_names, rank) for rank in range(trainer.world_size))
            counts.arrange(groups.in_order(itertools.chain(*seen), layout))
        confusion = ranks.summed(trainer, counts.confusion)
        names = layout.class_names or class_names_of(confusion.shape[-1], unwrapped(self._data), dataset)
        scores = score(with_group_names(self._objective.bind(class_names=names), counts.group_names), confusion)
        module.log(NAME, scores.value, prog_bar=True, sync_dist=True, reduce_fx="max")
        if scores.constraints:
            module.log(f"{NAME}_violation", scores.violation, sync_dist=True, reduce_fx="max")

    def _counted(self, trainer: Trainer, module: LightningModule) -> Counts:
        loader, limit, counts = first_of(trainer.val_dataloaders), trainer.num_val_batches[0], Counts()
        left, grouped = ranks.real_rows(ranks.distributed_sampler(loader)), self._objective.needs_groups
        with ranks.failing_together(trainer), running(module, trainer, self._data, verbose=False) as runner:
            if self._donors is None:
                whole = _first(loader, limit) if math.isinf(limits.size_of(loader)) else loader
                self._donors = self._focusing.donors(whole, runner.transferred)
            view = with_batch_index(self._focusing.swapped_batch, self._donors)
            listed = group_lists.by_batch(runner.layout, runner.data, loader) if grouped else None
            for read in runner.read(_first(loader, limit), None, view, listed):
                real = slice(int(min(len(read.labels), left)))
                left -= real.stop
                names = read.groups[real] if grouped and read.groups else None
                counts.add(read.labels[real], read.logits[real], groups=names)
        return counts


def _first(loader: Iterable[Any], limit: float) -> Iterable[Any]:
    """A generator, so that the loader draws its seed only once the global generator is set aside."""
    yield from itertools.islice(loader, None if math.isinf(limit) else int(limit))
