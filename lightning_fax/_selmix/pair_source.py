"""Where pairs come from: the user's training set and pool. It is the part of the wrapper that others work with."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import IterableDataset

from lightning_fax._data import group_lists, groups, rows
from lightning_fax._data.fields import Layout
from lightning_fax._data.labels import check_same_classes, class_names_of
from lightning_fax._data.logits import labels_of
from lightning_fax._data.position import Position
from lightning_fax._data.relay import RelayLoader, worker_settings
from lightning_fax._data.setting_up import setup_keeping_split
from lightning_fax._model.runner import Runner
from lightning_fax._model.transfer import has_transfer_hooks
from lightning_fax._selmix.pair_batches import PairBatches, PairRequest, PoolBatches
from lightning_fax._selmix.pairs import ClassIndex, PairPlan
from lightning_fax._selmix.training_set import TrainingSet, batch_rows
from lightning_fax._util import draws, limits
from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import join_truncated
from lightning_fax._util.trainer import first_of


class PairSource:
    """``focusing`` is that of a FaXDataModule inside the wrapper, if its focus hides a shortcut."""

    def __init__(
        self,
        base: LightningDataModule,
        layout: Layout,
        focusing: Any,
        unlabeled: Any,
        labels: Any,
        rows: int | None,
        steps: int,
    ) -> None:
        self.base, self.layout, self.focusing, self.steps = base, layout, focusing, steps
        self._unlabeled = (
            unlabeled
            if unlabeled is None or isinstance(unlabeled, str)
            else _checked_pool(unlabeled)
        )
        self._labels, self._rows = labels, rows
        self.reset()

    def reset(self) -> None:
        self._plan: tuple[PairPlan, Position] | None = None
        self._training: TrainingSet | None = None
        self._class_of_label: dict[int, int] = {}
        self._served = False
        self._whole: Any = None
        self._donors: Any = None
        self._swapped: Iterator[int] | None = None
        self._cells: tuple[str, ...] | None = None

    def setup(self, stage: str) -> None:
        self.reset()
        setup_keeping_split(self.base, stage)

    def follow(self, plan: PairPlan, start: Position) -> None:
        self._plan = plan, start

    @property
    def training(self) -> TrainingSet:
        if self._training is None:
            self._training = TrainingSet(self.base, self.layout, self._labels, self._rows)
        return self._training

    @property
    def given_labels(self) -> Any:
        return self._labels

    def batch_rows(self, loader: Any) -> int:
        return batch_rows(loader, self._rows)

    def pool(self) -> Any:
        if not isinstance(self._unlabeled, str):
            return self._unlabeled
        pool = getattr(self.base, self._unlabeled, None)
        if pool is None:
            raise UsageError(
                f"`unlabeled` names {self._unlabeled!r}, but {type(self.base).__name__} has no such pool."
            )
        return _checked_pool(pool)

    def pool_batches(self, indices: Tensor) -> Iterable[Any]:
        training = self.training
        builder = PoolBatches(self.pool(), training.batches, int(training.indices[0]), self.layout)
        return training.one_pass(builder, indices, None)

    def class_names(self, num_classes: int) -> tuple[str, ...] | None:
        if self.layout.class_names is not None:
            return self.layout.class_names
        training, validation = self.training.loader.dataset, first_of(self.base.val_dataloader())
        check_same_classes(class_names_of(None, training), getattr(validation, "dataset", None))
        return class_names_of(num_classes, self.base, training)

    def by_class(self, num_classes: int) -> ClassIndex:
        """Return the training samples by class, or by cell once ``draw_by_cell`` has named the groups."""
        return self.training.by_class(num_classes, self._class_of_label, self._cells)

    def draw_by_cell(self, group_names: tuple[str, ...]) -> str | None:
        """Go over to cells if most training samples are of these groups. Return a warning of those that are not."""
        found = self.training.groups or []
        known = int((groups.numbered(found, group_names) >= 0).sum())
        self._cells = group_names if 2 * known > len(found) else None
        if known == len(found):
            return None
        result = "their samples are not drawn" if self._cells else "pairs are drawn by class"
        unknown = join_truncated(sorted(set(found) - set(group_names)))
        return f"Only the training data has the groups {unknown}, so {result}."

    def listed_groups(self, loader: Any) -> Iterator[list[str]] | None:
        return group_lists.by_batch(self.layout, self.base, loader)

    @property
    def edits_batches(self) -> bool:
        return self.focusing is not None or bool(self.layout.drop_keys)

    def view(self, batch: Any, dataloader_idx: int) -> Any:
        """After FaX, a training batch is its full rows and then its focused ones, and a round's batch is swapped."""
        trainer = self.base.trainer
        if (
            self.focusing is not None
            and trainer is not None
            and trainer.training
            and self._plan is not None
        ):
            focused = self.focusing.focused_batch(
                batch, trainer.global_step * trainer.world_size + trainer.global_rank
            )
            batch = rows.concat([batch, focused], len(self.layout.targets(batch)))
        elif self._swapped is not None and dataloader_idx == 0:
            batch = self.swapped(batch)
        self._whole = batch
        return batch

    def whole_batch(self, batch: Any) -> Any:
        """Return the batch in hand with the fields that were dropped from it, since keys count those too."""
        whole, self._whole = self._whole, None
        return batch if whole is None else whole

    def keep_donors(self, runner: Runner) -> None:
        if self.focusing is not None:
            self._donors = self.focusing.donors(
                first_of(self.base.val_dataloader()), runner.transferred
            )

    def swap(self, active: bool) -> None:
        """Start or end a pass over the swapped view. Each one makes the same draws."""
        self._swapped = itertools.count() if active and self.focusing is not None else None

    def swapped(self, batch: Any) -> Any:
        return (
            batch
            if self._swapped is None
            else self.focusing.swapped_batch(batch, next(self._swapped), self._donors)
        )

    def learn_classes(self, runner: Runner) -> None:
        """A transfer hook may renumber the labels, as from 1 to 0. Pass one sample of each through it, and see."""
        if not has_transfer_hooks(runner.trainer, runner.data):
            return
        training = self.training
        labels, where = training.labels.unique(return_inverse=True)
        examples = torch.empty_like(labels).scatter_(0, where, training.indices)
        try:
            batches = training.one_pass(training.batches, examples, None, rows=1)
            classes = [
                int(labels_of(self.layout.targets(runner.transferred(batch)))) for batch in batches
            ]
        except (
            Exception
        ):  # such a hook takes training batches only, and the labels stand as they are
            return
        self._class_of_label = {
            label: k for label, k in zip(labels.tolist(), classes, strict=True) if label != k
        }

    def loader(self) -> RelayLoader:
        if self._served:  # Lightning reloads, or the Tuner has changed the batch size
            self._training = None
        self._served = True
        training = self.training
        return RelayLoader(
            training.loader.dataset,
            planner=self._requests,
            builder=PairBatches(training.batches, self.pool(), self.layout),
            length=self.steps,
            recover=training.reread_labels,
            **worker_settings(training.loader),
        )

    def _requests(self, _: Iterable[list[int]]) -> Iterator[Any]:
        training, trainer = self.training, self.base.trainer
        if (
            self._plan is None or trainer is None
        ):  # the Tuner trains without callbacks, so nothing would mix pairs
            drawn = torch.randint(
                len(training.indices), (self.steps, training.rows), generator=draws.generator()
            )
            yield from training.indices[drawn].tolist()
            return
        (plan, start), epoch = self._plan, trainer.current_epoch
        for batch in range(start.first_batch(epoch), self.steps):
            pairs = plan.draw(
                self.by_class(plan.num_classes), training.rows, epoch, batch, trainer.global_rank
            )
            labelled = pairs.indices.where(
                ~pairs.pooled, pairs.indices.roll(1)
            )  # a pool item has its anchor's label
            yield PairRequest(
                pairs.indices.tolist(),
                training.labels_at(labelled).tolist(),
                pairs.pooled.tolist(),
            )


def _checked_pool(pool: Any) -> Any:
    if isinstance(pool, IterableDataset) or not (
        hasattr(pool, "__len__") and hasattr(pool, "__getitem__")
    ):
        raise UsageError(
            f"`unlabeled` must be a map-style data set, with a length, but is a {type(pool).__name__}."
        )
    limits.check_pool(len(pool))
    return pool
