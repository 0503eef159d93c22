"""The part of a ``SelMixDataModule`` that the callback steers, and that the other features read."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from lightning_fax._data import rows
from lightning_fax._data.groups import Groups, describe
from lightning_fax._data.position import Position
from lightning_fax._data.relay import RelayLoader, worker_settings
from lightning_fax._data.source import Source, View
from lightning_fax._selmix.batches import labels_in_batch
from lightning_fax._selmix.pairs import ClassIndex, PairPlan
from lightning_fax._selmix.training_set import TrainingSet
from lightning_fax._util import draws, limits
from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import join_truncated


class PairSource:
    """Serves batches of pairs from the user's training set and pool, as the callback plans them.

    Attributes:
        source: The wrapped data. It has the focus of a ``FaXDataModule``, or the one that the model was trained with.
        given_labels: The user's ``labels``, or None.
        batch_size: The user's ``batch_size``, or None.
        steps: The number of batches in a round.
        plan: What the next pairs are drawn from. The callback sets it after each round.
        start: The first batch to draw. Only a resumed run starts inside an epoch.
        cells: The validation data's groups, if pairs are drawn by cell.
        validation_view: What the first validation loader's batches are replaced by, during a round's pass.
    """

    def __init__(
        self, source: Source, unlabeled: Any, labels: Any, batch_size: int | None, steps: int
    ) -> None:
        self.source = source
        self.given_labels = labels
        self.batch_size = batch_size
        self.steps = steps
        self._unlabeled = unlabeled
        if unlabeled is not None and not isinstance(unlabeled, str):
            _check_pool(unlabeled)
        self.reset()

    def reset(self) -> None:
        """Forget all that was read from the data, which has been set up anew."""
        self.plan: PairPlan | None = None
        self.start = Position()
        self.cells: Groups | None = None
        self.validation_view: View | None = None
        self._training: TrainingSet | None = None
        self._class_of_label: dict[int, int] = {}
        self._has_served = False
        self._whole_batch: Any = None

    @property
    def training(self) -> TrainingSet:
        if self._training is None:
            self._training = TrainingSet(self.source, self.given_labels, self.batch_size)
        return self._training

    def pool(self) -> Any:
        """Return the unlabeled pool, or None."""
        if not isinstance(self._unlabeled, str):
            return self._unlabeled
        pool = getattr(self.source.base, self._unlabeled, None)
        if pool is None:
            raise UsageError(
                f"`unlabeled` names {self._unlabeled!r}, but {type(self.source.base).__name__} "
                "has no such pool."
            )
        _check_pool(pool)
        return pool

    def pool_batches(self, indices: Tensor) -> Iterable[Any]:
        """Return items of the pool in the form of training batches."""
        return self.training.read("of_pool", indices, pool=self.pool())

    def learn_classes(self, transfer: View) -> None:
        """Pass one sample of each label through the user's transfer hooks, which may renumber the labels."""
        training = self.training
        labels, places = training.labels.unique(return_inverse=True)
        examples = torch.empty_like(labels).scatter_(0, places, training.indices)
        # A hook that takes only training batches may fail here. The labels then stand as they are.
        with suppress(Exception):
            batches = map(transfer, training.read("plain", examples, rows=1))
            classes = [int(labels_in_batch(batch, self.source.layout)) for batch in batches]
            self._class_of_label = dict(zip(labels.tolist(), classes, strict=True))

    def by_class(self, num_classes: int) -> ClassIndex:
        """Return the training samples by class, or by cell after ``draw_by_cell``."""
        return self.training.by_class(num_classes, self._class_of_label, self.cells)

    def draw_by_cell(self, groups: Groups) -> str | None:
        """Draw by cell if most training samples are in these groups. Return a warning of any that are not."""
        known = set(groups.keys)
        unknown = [key for key in self.training.groups if key not in known]
        self.cells = groups if 2 * len(unknown) < len(self.training.groups) else None
        if not unknown:
            return None
        names = join_truncated(sorted(map(describe, set(unknown))))
        result = "their samples are not drawn" if self.cells else "pairs are drawn by class"
        return f"Only the training data has the groups {names}, so {result}."

    def loader(self) -> RelayLoader:
        """Return the training loader of pairs."""
        if self._has_served:  # Lightning reloads, or the Tuner has changed the batch size
            self._training = None
        self._has_served = True
        training = self.training
        return RelayLoader(
            training.dataset,
            planner=self._requests,
            builder=replace(training.builder, pool=self.pool()),
            length=self.steps,
            recover=training.reread_labels,
            **worker_settings(training.loader),
        )

    def _requests(self, _: Iterable[list[int]]) -> Iterator[Any]:
        """Yield a request to the ``BatchBuilder`` for each batch of an epoch."""
        training = self.training
        trainer = self.source.base.trainer
        plan = self.plan
        if plan is None or trainer is None:
            # The Tuner trains without callbacks, so nothing would mix the pairs.
            shape = self.steps, training.rows
            drawn = torch.randint(len(training.indices), shape, generator=draws.generator())
            for indices in training.indices[drawn].tolist():
                yield methodcaller("plain", indices)
            return
        epoch = trainer.current_epoch
        for batch in range(self.start.first_batch(epoch), self.steps):
            labelled = self.by_class(plan.num_classes)
            indices, _, pooled = plan.draw(
                labelled, training.rows, epoch, batch, trainer.global_rank
            )
            # A pool item has the label of its anchor, which is the row before it.
            labels = training.labels_at(indices.where(~pooled, indices.roll(1)))
            yield methodcaller("pairs", indices.tolist(), pooled.tolist(), labels.tolist())

    def view(self, batch: Any, dataloader_idx: int) -> Any:
        """Return what the model is shown. With a focus, a training batch is its full rows and then its focused ones."""
        trainer = self.source.base.trainer
        if self.source.focusing and self.plan and trainer and trainer.training:
            index = trainer.global_step * trainer.world_size + trainer.global_rank
            focused = self.source.focusing.focused_batch(batch, index)
            batch = rows.concat([batch, focused], len(self.source.layout.targets(batch)))
        elif self.validation_view and dataloader_idx == 0:
            batch = self.validation_view(batch)
        self._whole_batch = batch
        return batch

    def whole_batch(self, batch: Any) -> Any:
        """Return the batch in hand with the fields that were dropped from it, since the keys count those too."""
        whole = self._whole_batch
        self._whole_batch = None
        return batch if whole is None else whole


def _check_pool(pool: Any) -> None:
    is_indexed = hasattr(pool, "__len__") and hasattr(pool, "__getitem__")
    if not is_indexed or isinstance(pool, IterableDataset):
        raise UsageError(
            "`unlabeled` must be a map-style data set, with a length, but is a "
            f"{type(pool).__name__}."
        )
    limits.check_pool(len(pool))
