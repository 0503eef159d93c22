"""Measuring one round on the first validation loader, over all ranks."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_fax._core.checks import UsageError
from lightning_fax._core.fields import Layout
from lightning_fax._lightning import ranks
from lightning_fax._lightning.trainer import first_of
from lightning_fax._scoring.counts import Counts
from lightning_fax._scoring.logits import in_range, labels_of
from lightning_fax._scoring.step_logits import StepLogits


class ValidationPass:
    """Follows Lightning's validation loop. With several ranks, a mistake is held until all can stop together."""

    def __init__(self, trainer: Trainer, step: StepLogits, layout: Layout, num_classes: int) -> None:
        self._trainer, self._step, self._layout, self._num_classes = trainer, step, layout, num_classes
        self._counts = Counts()
        self._sampler = ranks.distributed_sampler(first_of(trainer.val_dataloaders))
        self._rows_left = ranks.real_rows(self._sampler)
        self._labels: Tensor | None = None
        self._error: UsageError | None = None

    def start_batch(self, batch: Any) -> None:
        targets = self._layout.targets(batch)
        self._labels = labels_of(targets).cpu()
        try:
            in_range(self._labels, self._num_classes, "validation labels")
        except UsageError as error:
            self._hold(error)
            targets.data = targets.clamp(0, self._num_classes - 1)  # lets the user's step get to the end of the pass
        self._step.start(targets, self._labels)

    def end_batch(self, outputs: Any) -> None:
        assert self._labels is not None
        try:
            self.add(self._labels, *self._step.finish(outputs))
        except UsageError as error:
            self._hold(error)

    def add(self, labels: Tensor, logits: Tensor, features: Tensor | None) -> None:
        real = slice(int(min(len(labels), self._rows_left)))
        self._rows_left -= real.stop
        self._counts.add(labels[real], logits[real], None if features is None else features[real])

    def finish(self) -> Counts:
        """Return the counts of all ranks, each sample once."""
        trainer, counts = self._trainer, self._counts
        ranks.raise_together(trainer, self._error)
        if trainer.world_size > 1 and not self._is_sharded():
            counts.confusion, counts.feature_sums = (part * trainer.is_global_zero for part in vars(counts).values())
        counts.confusion, counts.feature_sums = (ranks.summed(trainer, part) for part in vars(counts).values())
        return counts

    def _is_sharded(self) -> bool:
        """Without a DistributedSampler, ranks that hold the same number of each class may hold the same samples."""
        if self._sampler is not None:
            return True
        support, predicted = (ranks.gathered(self._trainer, self._counts.confusion.sum(dim)) for dim in (1, 0))
        if (support != support[0]).any():
            return True
        if (predicted != predicted[0]).any():
            rank_zero_warn(
                "Every rank validates on the same number of each class, so SelMix takes them for the same samples, and "
                "counts rank 0's alone. If they are shards, give the validation loader a DistributedSampler."
            )
        return False

    def _hold(self, error: UsageError) -> None:
        if self._trainer.world_size == 1:
            raise error
        self._error = self._error or error
