"""The SelMix wrapper."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from lightning_fax._core import draws as _random
from lightning_fax._core import fields
from lightning_fax._core.checks import UsageError, count
from lightning_fax._lightning.position import Position
from lightning_fax._lightning.relay import RelayLoader, worker_settings
from lightning_fax._lightning.splits import setup_keeping_split
from lightning_fax._lightning.trainer import first_of
from lightning_fax._lightning.wrapper import Wrapper
from lightning_fax._scoring import limits
from lightning_fax._scoring.labels import check_same_classes, class_names_of
from lightning_fax._scoring.logits import Caller
from lightning_fax._selmix.pair_batches import PairBatches, PoolBatches
from lightning_fax._selmix.pairs import PairPlan
from lightning_fax._selmix.training_set import TrainingSet


class SelMixDataModule(Wrapper):
    """Gives training batches of pairs, drawn by class as ``SelMixFineTune`` decides. One epoch is one round.

    Rows alternate anchor, partner, and each partner carries its anchor's target. Other loaders are left as they are.

    Args:
        base: Your DataModule. Its first validation loader steers the run.
        unlabeled: A pool to draw partners from, by pseudo-label: a data set, or the name of the attribute of ``base``
            that holds one after ``setup``. Items are bare inputs or samples, whose labels are never used.
        labels: The label of each sample in the training loader's data set. It saves a pass over a data set that
            does not show them as ``targets`` or ``labels``.
        batch_size: Rows a batch, two to a pair. By default, the training loader's, rounded down to an even number.
        steps_per_epoch: Batches a round.
        input_key: The batch field with the inputs.
        target_key: The batch field with the labels. With several, the first is the class, and partners get all of
            their anchor's.
        class_names: By default, the ``class_names`` or ``classes`` of ``base`` or of its training set.
    """

    _callback_name = "SelMixFineTune"

    def __init__(
        self,
        base: LightningDataModule,
        *,
        unlabeled: Dataset | str | None = None,
        labels: Sequence[int] | Tensor | None = None,
        batch_size: int | None = None,
        steps_per_epoch: int = 50,
        input_key: int | str = 0,
        target_key: int | str | Sequence[int | str] = 1,
        class_names: Sequence[str] | None = None,
    ) -> None:
        self._rows = None if batch_size is None else count("batch_size", batch_size, low=2)
        if self._rows is not None and self._rows % 2:
            raise UsageError(f"`batch_size` counts rows, two to a pair, so it must be even, but is {batch_size}.")
        self._unlabeled = unlabeled if unlabeled is None or isinstance(unlabeled, str) else _checked_pool(unlabeled)
        self._labels, self._names = labels, class_names
        self._steps = count("steps_per_epoch", steps_per_epoch)
        self._caller = Caller(input_key, fields.as_keys(target_key))
        self._plan: tuple[PairPlan, Position] | None = None
        self._training: TrainingSet | None = None
        self._served = False
        super().__init__(base)

    def setup(self, stage: str) -> None:
        self._plan, self._training, self._served = None, None, False
        super().setup(stage)

    def train_dataloader(self) -> Any:
        if self._served:  # Lightning reloads, or the Tuner has changed the batch size
            self._training = None
        self._served = True
        training = self._training_set()
        builder = PairBatches(training.batches, self._pool(), self._caller)
        settings = worker_settings(training.loader)
        return RelayLoader(
            training.loader.dataset, planner=self._requests, builder=builder, length=self._steps, **settings
        )

    def _prepare(self) -> None:
        """Get ready for a fit that no Trainer runs."""
        self._training = None
        self.base.prepare_data()
        self._setup_base("fit")

    def _setup_base(self, stage: str) -> None:
        setup_keeping_split(self.base, stage)

    def _follow(self, plan: PairPlan, start: Position) -> None:
        self._plan = plan, start

    def _training_set(self) -> TrainingSet:
        if self._training is None:
            self._training = TrainingSet(self.base.train_dataloader(), self._caller, self._labels, self._rows)
        return self._training

    def _class_names(self, num_classes: int) -> tuple[str, ...] | None:
        if self._names is not None:
            return tuple(map(str, self._names))
        training, validation = self._training_set().loader.dataset, first_of(self.val_dataloader())
        check_same_classes(class_names_of(None, training), getattr(validation, "dataset", None))
        return class_names_of(num_classes, self.base, training)

    def _pool(self) -> Any:
        if not isinstance(self._unlabeled, str):
            return self._unlabeled
        pool = getattr(self.base, self._unlabeled, None)
        if pool is None:
            raise UsageError(f"`unlabeled` names {self._unlabeled!r}, but {type(self.base).__name__} has no such pool.")
        return _checked_pool(pool)

    def _pool_batches(self, indices: Tensor, title: str | None) -> Iterator[Any]:
        training = self._training_set()
        template = training.loader.dataset[int(training.indices[0])]
        builder = PoolBatches(self._pool(), template, training.loader.collate_fn, self._caller)
        return training.one_pass(builder, indices, title)

    def _requests(self, _: Iterable[list[int]]) -> Iterator[Any]:
        training = self._training_set()
        if self._plan is None or self.trainer is None:  # the Tuner trains without callbacks, so nothing would mix pairs
            rng = _random.generator("unplanned")
            draws = torch.randint(len(training.indices), (self._steps, training.rows), generator=rng)
            yield from training.indices[draws].tolist()
            return
        (plan, start), epoch = self._plan, self.trainer.current_epoch
        for batch in range(start.first_batch(epoch), self._steps):
            pairs = plan.draw(
                training.by_class(len(plan.distribution)), training.rows, epoch, batch, self.trainer.global_rank
            )
            yield {name: rows.tolist() for name, rows in pairs._asdict().items()}


def _checked_pool(pool: Any) -> Any:
    if isinstance(pool, IterableDataset) or not (hasattr(pool, "__len__") and hasattr(pool, "__getitem__")):
        raise UsageError(f"`unlabeled` must be a map-style data set, with a length, but is a {type(pool).__name__}.")
    limits.check_pool(len(pool))
    return pool
