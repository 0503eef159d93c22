"""From a user's model and DataModule to the outputs of every split. The model runs once on each sample."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from lightning_fax._compare.rule import margins
from lightning_fax._data import groups, multilabel
from lightning_fax._data.labels import check_same_classes, class_names_of, configured_names
from lightning_fax._data.loaders import batches_at
from lightning_fax._data.logits import is_counted, labels_of
from lightning_fax._data.outputs import Outputs, check_not_probability
from lightning_fax._data.setting_up import setup_keeping_split
from lightning_fax._data.splits import NOT_SCORED, Splits, ignored_note
from lightning_fax._data.wrapper import layout_of, refuse_old_namespace, unwrapped
from lightning_fax._model.applying import Applier
from lightning_fax._model.explaining import explains, find_explaining_head, head_weights
from lightning_fax._model.head import HeadWeights
from lightning_fax._model.head_layer import Head
from lightning_fax._model.reading import MOST_STREAMED, Focusing, Pass, Reader, training_labels
from lightning_fax._model.runner import Read, Runner, running
from lightning_fax._util import limits
from lightning_fax._util.checks import UsageError
from lightning_fax._util.seeding import seeded
from lightning_fax._util.trainer import first_of

Watcher = Callable[[Read], None]

_NAMES = {"train": "training", "val": "validation", "test": "test"}
_FIRST_BATCHES, _NEAREST_ROWS = (
    2,
    2,
)  # that `apply` checks: the first batches, and each head's most doubtful rows


class Extraction:
    """Reads the validation, the training and the test data in that order, each straight after its own ``setup``.

    Attributes:
        run: Opens ``running`` for a model, with this Trainer and data.
        trainer: The Trainer that gives the device and the precision.
        shared: Whether several processes share the work. All must then make the same calls.
        head: The layer that explains the model's output, once the validation data is read.
        no_head: Why there is no such layer.
        passes: The passes that were made, by split.
    """

    def __init__(
        self,
        model: nn.Module,
        data: LightningDataModule,
        trainer: Trainer | None,
        forward: Callable[..., Any] | None,
        focusing: Focusing | None = None,
        verbose: bool = True,
    ) -> None:
        refuse_old_namespace(data)
        if not isinstance(data, LightningDataModule):
            raise UsageError(
                f"Expected a LightningDataModule, but got a {type(data).__name__}. For data sets or loaders, use "
                "`SelMixDataModule.from_datasets` or `SelMixDataModule.from_loaders`."
            )
        self.model, self.data, self.layout, self._focusing = (
            model,
            unwrapped(data),
            layout_of(data),
            focusing,
        )
        if not self.has("val"):
            raise UsageError(
                "The choice is made on validation data, but the DataModule has no `val_dataloader`."
            )
        self.run = partial(running, trainer=trainer, data=data, forward=forward, verbose=verbose)
        self.head: Head | None = None
        self.no_head: str | None = None
        self._is_named, self._ignored_labels = False, frozenset[int]()
        self.passes: dict[str, Pass] = {}
        with self.run(model) as runner:
            self.trainer = runner.trainer
            self.data.prepare_data()
            for stage in ["fit"] if self.has("train") else ["fit", "validate"]:
                setup_keeping_split(self.data, stage)
            self.loaders = {split: self._loader(split) for split in ("train", "val")}
        self.shared = self.trainer.world_size > 1 and torch.distributed.is_initialized()

    def has(self, split: str) -> bool:
        return is_overridden(f"{split}_dataloader", self.data)

    def find_head(self, name: str | None, pool_size: int = 0, with_training: bool = True) -> None:
        """Find the head from the first batches, and refuse at once if its features would not fit in memory."""
        several, loader = multilabel.declared(self.layout, self.data), self.loaders["val"]
        with seeded(0):
            found, rest = multilabel.look_ahead(self.layout, () if loader is None else loader)
            batches = list(itertools.islice(rest, _FIRST_BATCHES))
        if several is None and found:
            self._settle_multilabel(True)
        if not batches:
            raise UsageError(
                "The choice is made on validation data, but the validation loader gave no batch."
            )
        self.head, self.no_head = find_explaining_head(self.model, name, self.run, batches)
        self._is_named = name is not None
        if self.head is not None:
            sizes = [
                limits.size_of(self.loaders[split])
                for split in ("val", "train")[: 1 + with_training]
            ]
            rows = (
                sum(MOST_STREAMED if size == math.inf else size for size in sizes)
                + pool_size * with_training
            )
            limits.check_memory(
                int(rows)
                * self.head.width
                * 4
                * (4 if self._focusing else 1)
                * (2 if self.shared else 1),
                f"The cache of {self.head.width:,} features a sample",
                "Use a Subset of the data or the pool, or the SelMixFineTune callback, which keeps no features.",
            )

    def weights(self) -> HeadWeights | None:
        """Return the head's weights, on the Trainer's device and rounding as its precision does."""
        return head_weights(self.head, self.trainer) if self.head else None

    def validation(self, each: Watcher | None = None) -> Splits:
        """With a focus, the rows are swapped, and those as they are become ``full``."""
        with self._reading() as (runner, reader):
            plan = self.passes["val"] = reader.plan(self.loaders["val"], "val")
            swap = (
                self._focusing.swapper(plan.loader, runner.transferred) if self._focusing else None
            )
            views = reader.outputs(plan, view=swap, each=each)
        full = views[0]
        if full.logits is None:
            raise UsageError("The choice is made on validation data, but it has no labelled rows.")
        self._settle_multilabel(full.multilabel)
        if not full.multilabel:
            check_not_probability(full.logits)
        self._check_head(views)
        groups.require(self.layout, full.groups)
        size = full.logits.shape[1]
        splits = Splits.of(views[-1], size, self._class_names(size), self.layout)
        splits = replace(splits, from_probabilities=bool(runner.gives_probabilities))
        return _noting_ignored(splits.with_full(full) if swap else splits, reader, "val")

    def with_training(
        self, splits: Splits, use_groups: bool, each: Watcher | None = None
    ) -> Splits:
        """Add the training features."""
        with self._reading() as (_, reader):
            plan = self.passes["train"] = reader.plan(self.loaders["train"], "train")
            training = (
                reader.outputs(plan, each=each)[0]
                if each
                else reader.training(plan, self._focusing)
            )
        if len(training) == 0:
            raise UsageError("The training data has no labelled rows.")
        if limits.size_of(plan.loader) == math.inf and len(training) >= MOST_STREAMED:
            splits = splits.noting(
                f"Only the first {MOST_STREAMED:,} rows of the training stream were read."
            )
        return _noting_ignored(splits.with_training(training, use_groups), reader, "train")

    def with_training_labels(self, splits: Splits, given: Any = None) -> Splits:
        """Add the training data's class counts. The model does not run, and no sample loads if the labels are known."""
        with self.run(self.model) as runner:
            labels = training_labels(runner, self.loaders["train"], given)
        if not splits.multilabel:
            labels = labels.where(is_counted(labels, self._ignored_labels), -1)
        return splits.with_training(Outputs(labels, multilabel=splits.multilabel), False)

    def with_pool(
        self, splits: Splits, size: int, batches_of: Callable[[Tensor], Iterable[Any]]
    ) -> Splits:
        """Add the features of an unlabeled pool, whose batches have stand-in labels."""
        with self._reading() as (_, reader):
            plan = Pass(
                range(size),
                "pool",
                batches_of(reader.mine(torch.arange(size))),
                is_share=self.shared,
            )
            return replace(splits, pool=reader.training(plan, self._focusing).features)

    def with_test(self, splits: Splits, each: Watcher | None = None) -> Splits:
        """Add the test data. A fit never runs its code and the choice does not need it, so a fault is only a note."""
        if not self.has("test"):
            return splits
        with self._reading() as (_, reader), _restoring(self.data):
            try:
                setup_keeping_split(self.data, "test")
                loader = self.loaders["test"] = self._loader("test")
            except Exception as error:
                return splits.noting(f"{NOT_SCORED} {type(error).__name__}: {error}")
            if loader is None:
                return splits
            try:
                if self.layout.class_names is None:
                    check_same_classes(splits.class_names, getattr(loader, "dataset", None))
                plan = self.passes["test"] = reader.plan(loader, "test")
                splits = splits.with_test(reader.outputs(plan, each=each)[0], self.layout)
            except UsageError as error:
                return splits.noting(f"{NOT_SCORED} {error}")
        return _noting_ignored(splits, reader, "test") if splits.test else splits

    def applier(self, splits: Splits, heads: Mapping[str, HeadWeights]) -> Applier:
        """Return what installs a head, and checks it on the first batches and on the rows nearest its boundary."""
        plan, split = self.passes["val"], splits.full or splits.validation
        with seeded(0):
            probes = list(itertools.islice(plan.loader, _FIRST_BATCHES))
            if plan.indices is not None and split.index is not None:
                leads = (
                    margins(head.logits_of(split), splits.multilabel) for head in heads.values()
                )
                nearest = split.index[
                    torch.cat([lead.argsort()[:_NEAREST_ROWS] for lead in leads])
                ].unique()
                probes += batches_at(
                    plan.loader, (rows.tolist() for rows in nearest.split(len(plan.indices[0])))
                )
        return Applier(self.model, self.head, heads, self.run, probes)

    def replayed(self, split: str, logits: Tensor) -> Iterator[Read]:
        """Load a split's batches again, and give each its rows of ``logits``. The model does not run."""
        with self.run(self.model) as runner, seeded(0):
            loader, done = self.passes[split].loader, 0
            swap = (
                self._focusing.swapper(loader, runner.transferred)
                if self._focusing and split == "val"
                else None
            )
            for batch in map(runner.transferred, Reader(runner).plan(loader, split).batches):
                labels = labels_of(self.layout.targets(batch), self.layout.multilabel).cpu()
                kept = is_counted(labels, self._ignored_labels)
                rows = slice(done, done := done + int(kept.sum()))
                yield Read(
                    labels[kept], logits[rows], None, swap(batch) if swap else batch, kept=kept
                )

    def progress(self, items: Iterable[Any], title: str, total: int | None = None) -> Any:
        with self.run(self.model) as runner:
            return runner.progress(items, title, total)

    @contextmanager
    def _reading(self) -> Iterator[tuple[Runner, Reader]]:
        with self.run(self.model, head=self.head) as runner:
            yield runner, Reader(runner, self.shared)
            self._ignored_labels |= runner.ignored_labels

    def _settle_multilabel(self, several: bool) -> None:
        """Make every later pass read the targets as the validation data's were read."""
        self.layout = replace(self.layout, multilabel=several)
        self.run = partial(self.run, layout=self.layout)

    def _loader(self, split: str) -> Any:
        loaders = getattr(self.data, f"{split}_dataloader")() if self.has(split) else None
        return None if loaders is None else first_of(loaders)

    def _check_head(self, views: list[Outputs]) -> None:
        """A head must explain the output on every validation row. Otherwise only the logits are kept."""
        head = self.head
        if head is None or all(explains(head, view, self.trainer) for view in views):
            return
        if self._is_named:
            raise head.not_linear()
        self.head, self.no_head = None, f"The layer {head.name!r} {head.not_linear().cause}."
        for view in views:
            view.features = None

    def _class_names(self, size: int) -> tuple[str, ...] | None:
        if self.layout.class_names is not None:
            return self.layout.class_names
        training, validation = (
            getattr(self.loaders[split], "dataset", None) for split in ("train", "val")
        )
        check_same_classes(class_names_of(None, training), validation)
        return class_names_of(size, self.data, training, validation) or configured_names(
            self.model, size
        )


@contextmanager
def _restoring(data: LightningDataModule) -> Iterator[None]:
    """Put back what ``setup("test")`` replaces or clears, so that the validation loader is again what it was."""
    earlier = {name: value for name, value in vars(data).items() if value is not None}
    try:
        yield
    finally:
        vars(data).update(earlier)


def _noting_ignored(splits: Splits, reader: Reader, split: str) -> Splits:
    return (
        splits.noting(ignored_note(reader.ignored[split], _NAMES[split]))
        if reader.ignored[split]
        else splits
    )
