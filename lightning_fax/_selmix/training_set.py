"""The samples that the user's training loader can give, with their labels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor
from tqdm.auto import tqdm

from lightning_fax._data import group_lists, groups
from lightning_fax._data.fields import Layout
from lightning_fax._data.labels import exposed_labels
from lightning_fax._data.loaders import PlainBatches, raising, reachable_indices
from lightning_fax._data.logits import in_range, labels_of
from lightning_fax._data.relay import Builder, fetch, indexable_loader, loader_like
from lightning_fax._selmix.pairs import ClassIndex, by_cell
from lightning_fax._util.checks import UsageError

IGNORED = -100  # the label that torch's losses leave out
_DEFAULT_ROWS = 64
_LEAST_PASS_ROWS = 32


def batch_rows(loader: Any, given: int | None) -> int:
    """Return the rows of a batch of pairs: those given, or else the loader's, rounded down to an even number."""
    rows = getattr(getattr(loader, "batch_sampler", None), "batch_size", _DEFAULT_ROWS)
    return given or max(2, rows - rows % 2)


class TrainingSet:
    def __init__(self, base: Any, layout: Layout, labels: Any, rows: int | None) -> None:
        way_out = "Give it one map-style data set in a plain DataLoader; a stream can be stored as one first."
        self.loader = indexable_loader(base.train_dataloader(), "SelMix", way_out)
        if (indices := reachable_indices(self.loader)) is None:
            raise UsageError(
                "SelMix cannot tell which samples the training loader's sampler keeps out, and would draw held-out "
                "ones. It does its own sampling, so give it a plain loader over `Subset(dataset, train_indices)`."
            )
        self.indices = indices
        if len(self.indices) == 0:
            raise UsageError("The training set is empty.")
        self.rows = batch_rows(self.loader, rows)
        self.batches = PlainBatches(self.loader.dataset, self.loader.collate_fn)
        self._base, self._layout, self._given = base, layout, labels
        self._by_class: dict[Any, ClassIndex] = {}

    @cached_property
    def labels(self) -> Tensor:
        """The label of each of ``indices``, as the samples hold it."""
        dataset: Any = self.loader.dataset
        if self._given is not None and len(self._given) != len(dataset):
            raise UsageError(
                f"`labels` has {len(self._given)} entries, but the training data set has {len(dataset)}. Give one "
                "label for each sample."
            )
        known = (
            exposed_labels(dataset, self._layout.target_keys[0])
            if self._given is None
            else labels_of(self._given)
        )
        if known is not None:
            return known.cpu()[self.indices]
        return torch.cat(
            list(
                self.one_pass(_Labels(self.batches, self._layout), self.indices, "Reading labels")
            )
        )

    @cached_property
    def groups(self) -> list[str] | None:
        """The group of each of ``indices``. A field of the batch takes a pass over the samples."""
        if not self._layout.group_keys:
            listed = group_lists.by_sample(self._layout, self._base, self.loader.dataset)
            return listed and [listed[index] for index in self.indices.tolist()]
        found: list[str] = []
        for names in self.one_pass(
            _Groups(self.batches, self._layout), self.indices, "Reading groups"
        ):
            if names is None:
                return None
            found += names
        return found

    def labels_at(self, indices: Tensor) -> Tensor:
        return self.labels[torch.searchsorted(self.indices, indices)]

    def reread_labels(self) -> bool:
        """Return whether they have changed."""
        known, self._by_class = self.labels, {}
        del self.labels
        return not torch.equal(known, self.labels)

    def by_class(
        self, num_classes: int, class_of_label: Mapping[int, int], cells: tuple[str, ...] | None
    ) -> ClassIndex:
        """Return the samples by class, or with the names of groups, by cell."""
        if cells not in self._by_class:
            classes = self.labels
            if class_of_label:
                labels, where = classes.unique(return_inverse=True)
                classes = torch.tensor(
                    [class_of_label.get(label, label) for label in labels.tolist()]
                )[where]
            in_range(classes[classes != IGNORED], num_classes, "training labels")
            numbers = (
                torch.zeros_like(classes)
                if cells is None
                else groups.numbered(self.groups or (), cells)
            )
            numbers = numbers.masked_fill(
                classes == IGNORED, -1
            )  # so that these rows are never drawn
            self._by_class[cells] = by_cell(
                classes, numbers, num_classes, len(cells) if cells else 1, self.indices
            )
        return self._by_class[cells]

    def one_pass(
        self, builder: Builder, indices: Tensor, title: str | None, rows: int | None = None
    ) -> Iterable[Any]:
        """Return the batches of ``indices``, built by the user's workers. The global generators stay as they were."""
        chunks = indices.split(rows or max(self.rows, _LEAST_PASS_ROWS)) if len(indices) else ()
        hidden = title is None or getattr(rank_zero_only, "rank", 0) != 0
        batches = raising(loader_like(self.loader, builder, (chunk.tolist() for chunk in chunks)))
        return tqdm(batches, title, len(chunks), leave=False, disable=hidden)


@dataclass(frozen=True)
class _Labels:
    """Collates samples one at a time, so that a ``collate_fn`` that sorts cannot give one another's label."""

    batches: PlainBatches
    layout: Layout

    @property
    def datasets(self) -> list[Any]:
        return self.batches.datasets

    def __getitem__(self, indices: list[int]) -> Tensor:
        samples = fetch(self.batches.dataset, indices)
        return torch.cat(
            [labels_of(self.layout.targets(self.batches.collate([sample]))) for sample in samples]
        )


class _Groups(_Labels):
    """The order of a batch is checked with its labels, when pairs are built."""

    def __getitem__(self, indices: list[int]) -> Any:
        return groups.in_batch(self.layout, self.batches[indices])
