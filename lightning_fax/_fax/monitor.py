"""The swapped validation score inside a fit, for ``ModelCheckpoint`` and ``EarlyStopping`` to monitor."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_fax._fax.donors import Donors
from lightning_fax._fax.focusing import numbered
from lightning_fax._fax.wrapper import FaXDataModule
from lightning_fax._lightning import ranks
from lightning_fax._lightning.trainer import first_of
from lightning_fax._reports import score
from lightning_fax._scoring.counts import Counts
from lightning_fax._scoring.labels import class_names_of
from lightning_fax._scoring.runner import running
from lightning_fax.objectives import Objective

NAME = "fax/swapped"


class SwappedScore:
    """Reads the first validation loader once more after Lightning has, each rank its own share."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._donors: Donors | None = None
        self._counts: Counts | None = None

    def after_batch(self, trainer: Trainer, module: LightningModule, data: FaXDataModule, index: int) -> None:
        """Measure after the loader's last batch: at the epoch's end, averaged weights may be swapped out already."""
        if index + 1 == trainer.num_val_batches[0]:
            self._counts = self._counted(trainer, module, data)

    def log(self, trainer: Trainer, module: LightningModule, data: FaXDataModule) -> None:
        counts, self._counts = self._counts or self._counted(trainer, module, data), None
        confusion, dataset = ranks.summed(trainer, counts.confusion), _dataset_of(trainer)
        names = data.batch_layout.class_names or class_names_of(len(confusion), data.base, dataset)
        scores = score(self._objective.bind(class_names=names), confusion)
        module.log(NAME, scores.value, prog_bar=True, sync_dist=True, reduce_fx="max")
        if scores.constraints:
            module.log(f"{NAME}_violation", scores.violation, sync_dist=True, reduce_fx="max")

    def _counted(self, trainer: Trainer, module: LightningModule, data: FaXDataModule) -> Counts:
        loader, limit, counts = first_of(trainer.val_dataloaders), trainer.num_val_batches[0], Counts()
        left = ranks.real_rows(ranks.distributed_sampler(loader))
        with ranks.failing_together(trainer), running(module, trainer, data, verbose=False) as runner:
            if self._donors is None:
                whole = loader if _is_sized(loader) else _first(loader, limit)
                self._donors = data.focusing.donors(whole, runner.transferred)
            view = numbered(data.focusing.swapped_batch, self._donors)
            for read in runner.read(_first(loader, limit), None, view):
                real = slice(int(min(len(read.labels), left)))
                left -= real.stop
                counts.add(read.labels[real], read.logits[real])
        return counts


def _first(loader: Iterable[Any], limit: float) -> Iterable[Any]:
    """A generator, so that the loader draws its seed only once the global generator is set aside."""
    yield from itertools.islice(loader, None if math.isinf(limit) else int(limit))


def _is_sized(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except (TypeError, NotImplementedError):
        return False


def _dataset_of(trainer: Trainer) -> Any:
    return getattr(first_of(trainer.val_dataloaders), "dataset", None)
