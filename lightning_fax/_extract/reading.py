"""The one pass over a user's data that fills the cache. Ranks may share it."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_fax._analysis.splits import Split, Splits
from lightning_fax._core import groups, limits
from lightning_fax._core.checks import UsageError
from lightning_fax._core.mirroring import mirrored
from lightning_fax._core.tables import join_truncated
from lightning_fax._extract import group_lists
from lightning_fax._extract.labels import check_same_classes, configured_names
from lightning_fax._extract.replace_head import check_linear
from lightning_fax._extract.runner import Read, Runner, View, whole_loader
from lightning_fax._fax.focusing import seeded, with_batch_index
from lightning_fax._lightning import ranks
from lightning_fax._lightning.relay import loader_like
from lightning_fax._lightning.splits import setup_keeping_split
from lightning_fax._lightning.trainer import first_of
from lightning_fax._selmix.pair_source import PairSource
from lightning_fax._selmix.training_set import PlainBatches, raising
from lightning_fax._selmix.wrapper import SelMixDataModule

_Listed = Iterator[list[str]] | None  # each batch's groups, where they are no field of it
_LEAST_ROWS = 32
_SENT = 2**24  # elements in one message between ranks


class _Rows(NamedTuple):
    features: Tensor
    labels: Tensor
    groups: list[str] | None = None

    def split(self, group_names: Sequence[str] | None) -> Split:
        known = groups.numbered(self.groups, group_names) if self.groups and group_names else None
        return Split(self.features, self.labels, known)


def wrapped(datamodule: LightningDataModule) -> SelMixDataModule:
    data = datamodule if isinstance(datamodule, SelMixDataModule) else SelMixDataModule(datamodule)
    if not is_overridden("val_dataloader", data):
        raise UsageError("The validation data steers the head, but the DataModule has no `val_dataloader`. Add one.")
    return data


def set_up_test(data: LightningDataModule) -> Any:
    """Return the first test loader, or None."""
    if not is_overridden("test_dataloader", data):
        return None
    setup_keeping_split(data, "test")
    return first_of(data.test_dataloader())


class Reader:
    """With ``shared``, every rank must make the same calls. Each runs its part of the batches, and gets all rows."""

    def __init__(self, runner: Runner, source: PairSource, shared: bool = False) -> None:
        self._runner, self._source, self._focusing = runner, source, source.focusing
        self._ranks = runner.trainer.world_size if shared else 1
        self._dtype = torch.promote_types(runner.head.layer.weight.dtype if runner.head else torch.half, torch.float32)

    def check_memory(self, width: int, training: bool = True, test: Any = None) -> None:
        """Refuse a cache that would not fit, before any sample loads. Rows are held twice while they are joined."""
        source, pool, views = self._source, self._source.pool(), 2 if self._focusing else 1
        held_out = _size(source.base.val_dataloader()) * views + _size(test)
        rest = (len(source.training.indices) + (0 if pool is None else len(pool))) * views if training else 0
        limits.check_memory(
            (2 * held_out + rest * min(self._ranks, 2)) * width * self._dtype.itemsize,
            f"The cache of {width:,} features a sample",
            "Use the SelMixFineTune callback, which keeps none, or a Subset of the data or the pool.",
        )

    def validation(self) -> Splits:
        """Return a cache of the validation data alone. Its class counts stand in for the training data's."""
        source, loader = self._source, self._source.base.val_dataloader()
        swap = self._focusing.swapper(first_of(loader), self._runner.transferred) if self._focusing else None
        with seeded(0):  # as `evaluate_focus` draws them
            full, *swapped = self._held_out(loader, "Validation", swap)
        if len(full.labels) == 0:
            raise UsageError("The validation data steers the head, but the validation loader gave no batch.")
        size = self._runner.head.num_classes if self._runner.head else full.features.shape[1]
        names = source.class_names(size) or configured_names(self._runner.model, size)
        groups.require(source.layout, full.groups)
        group_names = groups.in_order(full.groups, source.layout) if full.groups else None
        groups.check_number(len(group_names or ()), len(full.labels))
        split, counts = (swapped or [full])[0].split(group_names), full.labels.bincount(minlength=size)
        return Splits(split, counts, names, group_names, full.features if swapped else None)

    def with_train_counts(self, cache: Splits) -> Splits:
        """The model does not run."""
        self._source.learn_classes(self._runner)
        return replace(cache, train_counts=self._source.by_class(len(cache.train_counts)).counts)

    def with_training(self, cache: Splits, with_groups: bool) -> Splits:
        source, training, pool = self._source, self._source.training, self._source.pool()
        places, step = self._mine(torch.arange(len(training.indices))), max(training.rows, _LEAST_ROWS)
        listed = training.groups if with_groups and not source.layout.group_keys else None
        batches = training.one_pass(training.batches, training.indices[places], None, step)
        rows = self._mirrored(batches, len(places), "Training", _by_batch(listed, places.split(step)))
        counts = rows.labels.bincount(minlength=len(cache.train_counts)) // (2 if self._focusing else 1)
        split, notes = _trained_on(rows, cache.group_names if with_groups else None)
        cache = replace(cache, training=split, train_counts=counts, notes=notes)
        if pool is None:
            return cache
        mine = self._mine(torch.arange(len(pool)))
        return replace(cache, pool=self._mirrored(source.pool_batches(mine), len(mine), "Pool").features)

    def with_test(self, cache: Splits, loader: Any) -> Splits:
        if self._source.layout.class_names is None:
            check_same_classes(cache.class_names, getattr(loader, "dataset", None))
        (rows,) = self._held_out(loader, "Test")
        names = rows.groups and groups.in_order([*(cache.group_names or ()), *rows.groups], self._source.layout)
        return replace(cache, test=rows.split(names), test_group_names=names or None) if len(rows.labels) else cache

    def _held_out(self, loaders: Any, title: str, view: View | None = None) -> list[_Rows]:
        """Return the rows as they are, and in ``view`` if there is one. Each rank reads all of a stream."""
        loader, layout = first_of(loaders), self._source.layout
        if shared := self._ranks > 1 and _is_indexed(loader):
            mine = self._my_batches(loader)
            batches: Iterable[Any] = raising(loader_like(loader, PlainBatches(loader.dataset, loader.collate_fn), mine))
            listed = _by_batch(group_lists.by_sample(layout, self._source.base, loader.dataset), mine)
        else:
            batches, listed = whole_loader(loader), self._source.listed_groups(loader)
        parts: list[list[_Rows]] = [[], []] if view else [[]]
        with self._together():
            for reads in self._reads(batches, title, view, listed):
                for read, found in zip(reads, parts, strict=True):
                    if self._runner.head:
                        check_linear(self._runner.head, read)
                    found.append(self._rows(read))
        joined = [_joined(found, sum(len(part.labels) for part in found)) for found in parts]
        return [self._gathered(rows) for rows in joined] if shared else joined

    def _mirrored(self, batches: Iterable[Any], size: int, title: str, listed: _Listed = None) -> _Rows:
        """Return the rows as they are or, with a focus, twice each: to either side of the focused features."""
        focusing = self._focusing

        def rows(reads: Sequence[Read]) -> _Rows:
            full, *focused = map(self._rows, reads)
            if focusing is None:
                return full
            features = mirrored(full.features, focused[0].features, focusing.mirror_scale)
            return _Rows(features, full.labels.repeat(2), full.groups and full.groups * 2)

        with self._together():
            reads = self._reads(batches, title, with_batch_index(focusing.focused_batch) if focusing else None, listed)
            mine = _joined(map(rows, reads), size * (2 if focusing else 1))
        return self._gathered(mine)

    def _reads(
        self, batches: Iterable[Any], title: str, view: View | None, listed: _Listed
    ) -> Iterator[Sequence[Read]]:
        """Each batch loads once, so both views have the same augmentation. One is a copy, as hooks may change it."""
        shown = self._runner.progress(batches, f"{title} features")
        if view is None:
            return zip(self._runner.read(shown, groups=listed))
        reads = self._runner.read(
            (each for batch in shown for each in (copy.deepcopy(batch), batch)),
            view=with_batch_index(lambda batch, index: view(batch) if index % 2 else batch),
            groups=listed and (each for names in listed for each in (names, names)),
        )
        return zip(reads, reads, strict=True)

    def _rows(self, read: Read) -> _Rows:
        features = read.logits if read.features is None else read.features
        return _Rows(features.cpu().to(self._dtype), read.labels, read.groups)

    def _together(self) -> AbstractContextManager[None]:
        return ranks.failing_together(self._runner.trainer) if self._ranks > 1 else nullcontext()

    def _mine(self, items: Tensor) -> Tensor:
        return items.tensor_split(self._ranks)[self._runner.trainer.global_rank if self._ranks > 1 else 0]

    def _my_batches(self, loader: Any) -> list[list[int]]:
        batches = list(loader.batch_sampler)
        if ranks.distributed_sampler(loader) is not None:
            batches = [rows.tolist() for rows in torch.arange(len(loader.dataset)).split(len(batches[0]))]
        batches = self._runner.trainer.strategy.broadcast(batches)  # a sampler that shuffles differs by rank
        return [batches[index] for index in self._mine(torch.arange(len(batches)))]

    def _gathered(self, mine: _Rows) -> _Rows:
        if self._ranks == 1:
            return mine
        trainer = self._runner.trainer
        shapes = ranks.gathered(trainer, torch.tensor(mine.features.shape))
        step, sizes = max(1, _SENT // max(1, int(shapes[:, 1].max()))), shapes[:, 0].tolist()

        def sent(rank: int, rows: slice) -> _Rows:
            part: Any = None
            if rank == trainer.global_rank:  # a view would be pickled with all of its storage
                part = _Rows(mine.features[rows].clone(), mine.labels[rows].clone(), mine.groups and mine.groups[rows])
            return trainer.strategy.broadcast(part, rank)

        parts = (sent(rank, slice(at, at + step)) for rank, size in enumerate(sizes) for at in range(0, size, step))
        return _joined(parts, sum(sizes))


def _trained_on(rows: _Rows, group_names: tuple[str, ...] | None) -> tuple[Split, tuple[str, ...]]:
    """Return the training split, with groups if most of it is of the validation data's, and what to say about them."""
    split = rows.split(group_names)
    if split.groups is None:
        return split, ()
    ours, theirs, known = set(rows.groups or ()), set(group_names or ()), split.groups >= 0
    sides = {"training": ours - theirs, "validation": theirs - ours}
    notes = [
        f"Only the {side} data has the groups {join_truncated(sorted(only))}." for side, only in sides.items() if only
    ]
    if known.float().mean() < 0.5 or len(split.labels[known].unique()) < len(split.labels.unique()):
        return rows.split(None), (" ".join([*notes, "So training goes by class, not by cell."]),)
    if not known.all():
        notes.append(f"SelMix does not draw the {int((~known).sum()):,} training rows that are of no shared group.")
    return split, (" ".join(notes),) if notes else ()


def _joined(parts: Iterable[_Rows], size: int) -> _Rows:
    """Copy at most ``size`` rows into place as they come, so that they are never all held twice."""
    features, labels, done = torch.empty(0, 0), torch.empty(size, dtype=torch.long), 0
    names: list[str] = []
    for part in parts:
        if done == 0:
            features = part.features.new_empty(size, part.features.shape[1])
        rows = slice(done, done := done + len(part.labels))
        features[rows], labels[rows] = part.features, part.labels
        names += part.groups or ()
    return _Rows(features[:done], labels[:done], names or None)


def _by_batch(listed: list[str] | None, batches: Iterable[Any]) -> _Listed:
    return (
        None if listed is None else ([listed[index] for index in torch.as_tensor(batch).tolist()] for batch in batches)
    )


def _is_indexed(loader: Any) -> bool:
    plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return plain and loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset)


def _size(loaders: Any) -> int:
    """A stream of unknown length counts as nothing."""
    size = limits.size_of(first_of(loaders))
    return 0 if size == math.inf else int(size)
