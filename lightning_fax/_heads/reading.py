"""The one pass over a user's data that fills the cache. Ranks may share it."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_fax._core.checks import UsageError
from lightning_fax._core.mirroring import mirrored
from lightning_fax._fax.focusing import Focusing, numbered, seeded
from lightning_fax._fax.wrapper import FaXDataModule
from lightning_fax._heads.cache import FeatureCache, Split
from lightning_fax._lightning import ranks
from lightning_fax._lightning.relay import loader_like
from lightning_fax._lightning.splits import setup_keeping_split
from lightning_fax._lightning.trainer import first_of
from lightning_fax._lightning.wrapper import layout_of, unwrapped
from lightning_fax._scoring import limits
from lightning_fax._scoring.labels import check_same_classes, configured_names
from lightning_fax._scoring.replace_head import check_linear
from lightning_fax._scoring.runner import Read, Runner, View, whole_loader
from lightning_fax._selmix.pair_source import PairSource
from lightning_fax._selmix.training_set import PlainBatches, raising
from lightning_fax._selmix.wrapper import SelMixDataModule

_SENT = 2**24  # elements in one message between ranks


def source_of(datamodule: LightningDataModule) -> tuple[PairSource, Focusing | None]:
    """Return the data, and its focus if that hides a shortcut."""
    layout = layout_of(datamodule)
    focusing = datamodule.focusing if isinstance(datamodule, FaXDataModule) else None
    if not isinstance(datamodule, SelMixDataModule):
        datamodule = SelMixDataModule(unwrapped(datamodule), input_key=layout.input_key, target_key=layout.target_keys)
    if not is_overridden("val_dataloader", datamodule):
        raise UsageError("The validation data steers the head, but the DataModule has no `val_dataloader`. Add one.")
    return datamodule.pair_source, focusing if focusing and focusing.hides_shortcut else None


class Reader:
    """With ``shared``, every rank must make the same calls. Each runs its part of the batches, and gets all rows."""

    def __init__(self, runner: Runner, source: PairSource, focusing: Focusing | None, shared: bool = False) -> None:
        self._runner, self._source, self._focusing = runner, source, focusing
        self._ranks = runner.trainer.world_size if shared else 1
        self._dtype = torch.promote_types(runner.head.layer.weight.dtype if runner.head else torch.half, torch.float32)

    def check_memory(self, width: int, training: bool, test: bool) -> None:
        """Refuse a cache that would not fit, before any sample loads. Rows are held twice while they are joined."""
        source, pool, views = self._source, self._source.pool(), 2 if self._focusing else 1
        held_out = _size(source.base.val_dataloader()) * views + (_size(self._test_loader()) if test else 0)
        rest = (len(source.training.indices) + (0 if pool is None else len(pool))) * views if training else 0
        limits.check_memory(
            (2 * held_out + rest * min(self._ranks, 2)) * width * self._dtype.itemsize,
            f"The cache of {width:,} features a sample",
            "Use the SelMixFineTune callback, which keeps none, or a Subset of the data or the pool.",
        )

    def validation(self) -> FeatureCache:
        """Return a cache of the validation data alone. Its class counts stand in for the training data's."""
        source, loader = self._source, self._source.base.val_dataloader()
        swap = self._focusing.swapper(first_of(loader), self._runner.transferred) if self._focusing else None
        with seeded(0):  # as `evaluate_focus` draws them
            full, *swapped = self._held_out(loader, "Validation", swap)
        if len(full.labels) == 0:
            raise UsageError("The validation data steers the head, but the validation loader gave no batch.")
        size = self._runner.head.num_classes if self._runner.head else full.features.shape[1]
        names = source.class_names(size) or configured_names(self._runner.model, size)
        cache = FeatureCache(full, full.labels.bincount(minlength=size), names)
        return replace(cache, validation=swapped[0], full=full.features) if swapped else cache

    def with_train_counts(self, cache: FeatureCache) -> FeatureCache:
        """The model does not run."""
        self._source.learn_classes(self._runner)
        return replace(cache, train_counts=self._source.by_class(len(cache.train_counts)).counts)

    def with_training(self, cache: FeatureCache) -> FeatureCache:
        source, training, pool = self._source, self._source.training, self._source.pool()
        mine = self._mine(training.indices)
        labelled = self._mirrored(training.one_pass(training.batches, mine, None), len(mine), "Training")
        counts = labelled.labels.bincount(minlength=len(cache.train_counts)) // (2 if self._focusing else 1)
        cache = replace(cache, training=labelled, train_counts=counts)
        if pool is None:
            return cache
        mine = self._mine(torch.arange(len(pool)))
        return replace(cache, pool=self._mirrored(source.pool_batches(mine), len(mine), "Pool").features)

    def with_test(self, cache: FeatureCache) -> FeatureCache:
        if (loader := self._test_loader()) is None:
            return cache
        if self._source.layout.class_names is None:
            check_same_classes(cache.class_names, getattr(loader, "dataset", None))
        (test,) = self._held_out(loader, "Test")
        return replace(cache, test=test if len(test.labels) else None)

    def set_up_test(self) -> None:
        if is_overridden("test_dataloader", self._source.base):
            setup_keeping_split(self._source.base, "test")

    def _test_loader(self) -> Any:
        base = self._source.base
        return first_of(base.test_dataloader()) if is_overridden("test_dataloader", base) else None

    def _held_out(self, loaders: Any, title: str, view: View | None = None) -> list[Split]:
        """Return the rows as they are, and in ``view`` if there is one."""
        batches, shared = self._my_batches(loaders)
        parts: list[list[Split]] = [[], []] if view else [[]]
        with self._together():
            for reads in self._reads(batches, title, view):
                for read, found in zip(reads, parts, strict=True):
                    if self._runner.head:
                        check_linear(self._runner.head, read)
                    found.append(self._split(read))
        splits = [_joined(found, sum(len(part.labels) for part in found)) for found in parts]
        return [self._gathered(split) for split in splits] if shared else splits

    def _mirrored(self, batches: Iterable[Any], size: int, title: str) -> Split:
        """Return the rows as they are or, with a focus, twice each: to either side of the focused features."""
        focusing = self._focusing

        def rows(reads: Sequence[Read]) -> Split:
            full, *focused = map(self._split, reads)
            if focusing is None:
                return full
            return Split(mirrored(full.features, focused[0].features, focusing.mirror_scale), full.labels.repeat(2))

        with self._together():
            reads = self._reads(batches, title, numbered(focusing.focused_batch) if focusing else None)
            mine = _joined(map(rows, reads), size * (2 if focusing else 1))
        return self._gathered(mine)

    def _reads(self, batches: Iterable[Any], title: str, view: View | None) -> Iterator[Sequence[Read]]:
        """Each batch loads once, so both views have the same augmentation. One is a copy, as hooks may change it."""
        if view is None:
            return zip(self._runner.read(batches, f"{title} features"))
        shown = self._runner.progress(batches, f"{title} features")
        twice = (each for batch in shown for each in (copy.deepcopy(batch), batch))
        reads = self._runner.read(twice, view=numbered(lambda batch, index: view(batch) if index % 2 else batch))
        return zip(reads, reads, strict=True)

    def _split(self, read: Read) -> Split:
        features = read.logits if read.features is None else read.features
        return Split(features.cpu().to(self._dtype), read.labels)

    def _together(self) -> AbstractContextManager[None]:
        return ranks.failing_together(self._runner.trainer) if self._ranks > 1 else nullcontext()

    def _mine(self, items: Tensor) -> Tensor:
        return items.tensor_split(self._ranks)[self._runner.trainer.global_rank if self._ranks > 1 else 0]

    def _my_batches(self, loaders: Any) -> tuple[Iterable[Any], bool]:
        """Return this rank's batches, and whether the others have the rest. Each rank reads all of a stream."""
        loader = first_of(loaders)
        if self._ranks == 1 or not _is_indexed(loader):
            return whole_loader(loader), False
        batches = list(loader.batch_sampler)
        if ranks.distributed_sampler(loader) is not None:
            batches = [rows.tolist() for rows in torch.arange(len(loader.dataset)).split(len(batches[0]))]
        batches = self._runner.trainer.strategy.broadcast(batches)  # a sampler that shuffles differs by rank
        mine = [batches[index] for index in self._mine(torch.arange(len(batches)))]
        return raising(loader_like(loader, PlainBatches(loader.dataset, loader.collate_fn), mine)), True

    def _gathered(self, mine: Split) -> Split:
        if self._ranks == 1:
            return mine
        trainer = self._runner.trainer
        shapes = ranks.gathered(trainer, torch.tensor(mine.features.shape))
        step = max(1, _SENT // max(1, int(shapes[:, 1].max())))

        def sent(rank: int, rows: slice) -> Split:  # a view would be pickled with all of its storage
            part = _each(lambda field: field[rows].clone(), mine) if rank == trainer.global_rank else None
            return trainer.strategy.broadcast(part, rank)

        sizes = shapes[:, 0].tolist()
        parts = (sent(rank, slice(at, at + step)) for rank, size in enumerate(sizes) for at in range(0, size, step))
        return _joined(parts, sum(sizes))


def _joined(parts: Iterable[Split], size: int) -> Split:
    """Copy at most ``size`` rows into place as they come, so that they are never all held twice."""
    whole, done = Split(torch.empty(0, 0), torch.empty(0, dtype=torch.long)), 0
    for part in parts:
        if done == 0:
            whole = _each(lambda field: field.new_empty(size, *field.shape[1:]), part)
        rows = slice(done, done := done + len(part.labels))
        for name, field in vars(part).items():
            if field is not None:
                getattr(whole, name)[rows] = field
    return _each(lambda field: field[:done], whole)


def _each(change: Callable[[Tensor], Tensor], split: Split) -> Split:
    return Split(**{name: change(field) for name, field in vars(split).items() if field is not None})


def _is_indexed(loader: Any) -> bool:
    plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return plain and loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


def _size(loaders: Any) -> int:
    """The number of samples, or 0 where it is not known."""
    dataset: Any = getattr(first_of(loaders), "dataset", None)
    return len(dataset) if hasattr(dataset, "__len__") else 0
