"""Measuring one round on the first validation loader, over all ranks."""

import itertools
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data import groups
from lightning_fax._data.counts import Counts
from lightning_fax._data.logits import by_class, in_range, labels_of, ranks_alike
from lightning_fax._model.head_layer import Head
from lightning_fax._model.step_logits import StepLogits
from lightning_fax._selmix.pair_source import PairSource
from lightning_fax._selmix.training_set import IGNORED
from lightning_fax._util import limits, ranks
from lightning_fax._util.checks import UsageError
from lightning_fax._util.trainer import first_of


class ValidationPass:
    """Follows Lightning's validation loop, or ours. An error is raised only when all ranks can stop together."""

    def __init__(
        self, trainer: Trainer, head: Head, step: StepLogits, source: PairSource, keep_rows: bool
    ) -> None:
        self._trainer, self._head, self._step, self._source = trainer, head, step, source
        loader = first_of(trainer.val_dataloaders)
        self._counts = Counts(samples=limits.size_of(loader))
        self._sampler = ranks.distributed_sampler(loader)
        self._rows_left = ranks.real_rows(self._sampler)
        self.listed_groups = source.listed_groups(loader)
        self._batch: tuple[Tensor, list[str] | None] | None = None
        self._rows: list[tuple[Tensor, Tensor, Tensor, list[str] | None]] | None = (
            [] if keep_rows else None
        )
        self._error: UsageError | None = None
        self._sharded: bool | None = None

    def start_batch(self, batch: Any) -> None:
        layout, batch, size = (
            self._source.layout,
            self._source.whole_batch(batch),
            self._head.num_classes,
        )
        targets = layout.targets(batch)
        labels, found = labels_of(targets).cpu(), None
        try:
            found = groups.of_batch(layout, batch, self.listed_groups)
            in_range(labels[labels != IGNORED], size, "validation labels")
        except UsageError as error:
            self._defer_error(error)
            targets.data = targets.clamp(
                0, size - 1
            )  # lets the user's step get to the end of the pass
        self._batch = labels, found
        self._step.start(targets, labels)

    def end_batch(self, outputs: Any) -> None:
        assert self._batch is not None
        try:
            self.add(self._batch[0], *self._step.finish(outputs), self._batch[1])
        except UsageError as error:
            self._defer_error(error)

    def add(
        self, labels: Tensor, logits: Tensor, features: Tensor | None, found: list[str] | None
    ) -> None:
        assert features is not None
        groups.require(self._source.layout, found)
        kept = (torch.arange(len(labels)) < self._rows_left) & (
            labels != IGNORED
        )  # less the sampler's duplicates
        self._rows_left -= len(labels)
        if not kept.all():
            labels, logits, features = labels[kept], logits[kept], features[kept]
            found = found and list(itertools.compress(found, kept.tolist()))
        self._counts.add(labels, logits, features, found)
        if self._rows is not None and len(labels):
            self._rows.append((logits.cpu(), _linear_logits(self._head, features), labels, found))

    def finish(self) -> Counts:
        """Return the counts of all ranks, each sample once."""
        trainer, counts = self._trainer, self._counts
        if self._sharded is None:
            ranks.raise_together(trainer, self._error)
            if counts.confusion.ndim == 3:
                names = (
                    name for part in ranks.objects(trainer, counts.group_names) for name in part
                )
                counts.arrange(groups.in_order(names, self._source.layout))
            self._sharded = trainer.world_size == 1 or self._is_sharded()
            for name in ("confusion", "feature_sums"):
                own = getattr(counts, name)
                setattr(
                    counts,
                    name,
                    ranks.summed(trainer, own if self._sharded else own * trainer.is_global_zero),
                )
        return counts

    def rows(self, own: bool = True) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return all ranks' logits, labels and groups.

        With ``own``, the logits are the head's wherever the step's rank alike, since offsets go into its bias.
        """
        names, parts = self.finish().group_names, ranks.objects(self._trainer, self._rows or [])
        final, linear, labels, found = zip(
            *(row for part in parts[: None if self._sharded else 1] for row in part), strict=True
        )
        logits = linear if own and all(map(ranks_alike, linear, final)) else final
        numbers = (
            groups.numbered([name for part in found for name in part], names) if names else None
        )
        return torch.cat(logits).float(), torch.cat(labels), numbers

    def _is_sharded(self) -> bool:
        """Without a DistributedSampler, ranks that hold the same number of each class may hold the same samples."""
        if self._sampler is not None:
            return True
        support, predicted = (
            ranks.gathered(self._trainer, self._counts.confusion.sum(dim)) for dim in (-1, -2)
        )
        if (support != support[0]).any():
            return True
        if (predicted != predicted[0]).any():
            rank_zero_warn(
                "Every rank validates on the same number of each class, so SelMix takes them for the same samples, and "
                "counts rank 0's alone. If they are shards, give the validation loader a DistributedSampler."
            )
        return False

    def _defer_error(self, error: UsageError) -> None:
        if self._trainer.world_size == 1:
            raise error
        self._error = self._error or error


def _linear_logits(head: Head, features: Tensor) -> Tensor:
    """Return f W^T + b on the host."""
    own = (head.layer.weight, head.layer.bias)
    weight, *bias = (
        values.detach().to(features.device).float() for values in own if values is not None
    )
    return by_class(F.linear(features.float(), weight, *bias), len(features)).cpu()
