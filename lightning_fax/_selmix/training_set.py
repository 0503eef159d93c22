"""The samples that the user's training loader can give, with their labels and groups."""

import itertools
import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor
from tqdm.auto import tqdm

from lightning_fax._data.columns import labels_in
from lightning_fax._data.groups import GroupKey, Groups
from lightning_fax._data.loaders import raising, reachable_indices
from lightning_fax._data.relay import indexable_loader, loader_like
from lightning_fax._data.source import Source
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import OneClass, refuse_class_minus_one
from lightning_fax._selmix.batches import BatchBuilder
from lightning_fax._selmix.pairs import ClassIndex
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError

_DEFAULT_ROWS = 64
_LEAST_PASS_ROWS = 32
_MOST_DRAWS = 20  # for each sample of the data set, to see which ones a sampler gives


def even_batch_size(loader: Any) -> int:
    """Return the loader's batch size, rounded down to whole pairs."""
    rows = getattr(getattr(loader, "batch_sampler", None), "batch_size", _DEFAULT_ROWS)
    return max(2, rows - rows % 2)


def _sampled_indices(loader: Any) -> Tensor:
    """Return, sorted, the indices that a sampler of the user's own gives in some epochs. It may hold others out."""
    batches = loader.batch_sampler
    size = len(loader.dataset)
    seen: set[int] = set()
    total = 0
    with draws.seeded(0):
        for epoch in itertools.count():
            for sampler in (batches, getattr(batches, "sampler", batches)):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            before = len(seen)
            # The sampler may have no end.
            drawn = list(itertools.islice(itertools.chain.from_iterable(batches), 2 * size))
            try:
                seen.update(map(operator.index, drawn))
            except TypeError:
                raise UsageError(
                    "SelMix picks training samples by their number, but the loader's sampler "
                    f"gives keys such as {drawn[0]!r}. Give it a data set with integer indices."
                ) from None
            total += len(drawn)
            if len(seen) in (before, size) or total >= _MOST_DRAWS * size:
                break
    return torch.tensor(sorted(seen), dtype=torch.long)


class TrainingSet:
    """The user's training loader, taken apart so that samples can be picked by class.

    Attributes:
        loader: The user's loader.
        dataset: Its data set.
        indices: The indices that its sampler can give, sorted. No other sample is drawn.
        rows: The number of rows in a batch of pairs.
        builder: Builds batches of its samples.
    """

    def __init__(self, source: Source, given_labels: Any, rows: int | None) -> None:
        self.loader = indexable_loader(
            source.base.train_dataloader(),
            "SelMix",
            "Give it one map-style data set in a plain DataLoader; a stream can be stored as one "
            "first.",
        )
        indices = reachable_indices(self.loader)
        if indices is None:
            indices = _sampled_indices(self.loader)
        if len(indices) == 0:
            raise UsageError("The training set is empty.")
        self.indices = indices
        self.rows = rows or even_batch_size(self.loader)
        self.dataset: Any = self.loader.dataset
        self.builder = BatchBuilder(
            self.dataset, self.loader.collate_fn, source.layout, int(indices[0])
        )
        self._source = source
        self._given_labels = given_labels
        self._by_class: dict[Groups | None, ClassIndex] = {}

    @cached_property
    def labels(self) -> Tensor:
        """The label of each of ``indices``, as the samples hold it."""
        if self._given_labels is None:
            known = labels_in(self.dataset, self._source.layout.target_keys[0])
        elif len(self._given_labels) == len(self.dataset):
            known = OneClass().parse(self._given_labels)
        else:
            raise UsageError(
                f"`labels` has {len(self._given_labels)} entries, but the training data set has "
                f"{len(self.dataset)}. Give one label for each sample."
            )
        if known is None:
            return torch.cat(list(self.read("labels", self.indices, title="Reading labels")))
        return known.cpu()[self.indices]

    @cached_property
    def groups(self) -> list[GroupKey]:
        """The group of each of ``indices``, or an empty list. A field of the batch takes a pass over the samples."""
        if not self._source.layout.group_keys:
            listed = self._source.groups(self.dataset)
            return [listed[index] for index in self.indices.tolist()] if listed else []
        found = []
        for keys in self.read("groups", self.indices, title="Reading groups"):
            if keys is None:
                return []
            found += keys
        return found

    def labels_at(self, indices: Tensor) -> Tensor:
        return self.labels[torch.searchsorted(self.indices, indices)]

    def reread_labels(self) -> bool:
        """Read the labels again, and return whether they have changed."""
        before = self.labels
        del self.labels
        self._by_class.clear()
        return not torch.equal(before, self.labels)

    def by_class(
        self, num_classes: int, class_of_label: Mapping[int, int], groups: Groups | None
    ) -> ClassIndex:
        """Return the samples by class or, given the validation data's ``groups``, by cell."""
        if groups not in self._by_class:
            labels, places = self.labels.unique(return_inverse=True)
            renumbered = [class_of_label.get(label, label) for label in labels.tolist()]
            refuse_class_minus_one(set(renumbered))
            task = OneClass(num_classes)
            classes = torch.tensor(renumbered)
            task.check(classes[classes >= 0], "training labels")
            targets = Targets(task, classes[places], groups and groups.with_rows(self.groups))
            self._by_class[groups] = ClassIndex.of(targets, self.indices)
        return self._by_class[groups]

    def read(
        self,
        method: str,
        indices: Tensor,
        *arguments: Any,
        rows: int | None = None,
        pool: Any = None,
        title: str | None = None,
    ) -> Iterable[Any]:
        """Return what a method of ``BatchBuilder`` gives for each batch of ``indices``.

        The user's workers build the batches, and the global random generators stay as they were.
        """
        chunks = indices.split(rows or max(self.rows, _LEAST_PASS_ROWS)) if len(indices) else ()
        requests = (operator.methodcaller(method, chunk.tolist(), *arguments) for chunk in chunks)
        batches = raising(loader_like(self.loader, replace(self.builder, pool=pool), requests))
        hidden = title is None or getattr(rank_zero_only, "rank", 0) != 0
        return tqdm(batches, title, len(chunks), leave=False, disable=hidden)
