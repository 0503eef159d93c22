"""The one count: a confusion matrix, by group where there are groups, and the prototypes where there are features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data.groups import check_number, numbered
from lightning_fax._data.logits import in_range, predictions
from lightning_fax._util import limits
from lightning_fax._util.checks import UsageError

_CHUNK = 4096


class Counts:
    """On the host and in full precision. Nothing is kept for single samples, and the first batch gives the sizes.

    Attributes:
        confusion: K by K, or with groups, G by K by K.
        feature_sums: A row for each class, or for each cell, of which class k in group g is ``g * K + k``.
        group_names: Those given, and then the others as they come.
    """

    def __init__(
        self, group_names: Sequence[str] | None = None, samples: float = math.inf
    ) -> None:
        self.confusion = torch.zeros(0, 0, dtype=torch.long)
        self.feature_sums = torch.zeros(0, 0, dtype=torch.float64)
        self.group_names, self._samples = tuple(group_names or ()), samples

    def add(
        self,
        labels: Tensor,
        logits: Tensor,
        features: Tensor | None = None,
        groups: Tensor | list[str] | None = None,
    ) -> None:
        if labels.ndim == 2:
            raise UsageError(
                "SelMix and `AlphaScheduler(objective=...)` need one class a sample, and this data has several labels "
                "a sample. Train without them, and then use `compare` or `evaluate_focus`."
            )
        size = logits.shape[1]
        if len(self.confusion) == 0:
            limits.check_classes(size)
            self.confusion = self.confusion.new_zeros(
                *(() if groups is None else (0,)), size, size
            )
            self.feature_sums = self.feature_sums.new_zeros(
                0, 0 if features is None else features.shape[1]
            )
        cells = in_range(labels.cpu(), size)
        if isinstance(groups, list):
            self.group_names = tuple(dict.fromkeys((*self.group_names, *groups)))
            groups = numbered(groups, self.group_names)
        self._grow()
        cells = cells if groups is None else cells + groups * size
        count_into(self.confusion.view(-1, size), cells, predictions(logits).cpu())
        if features is not None:
            for rows, part in zip(cells.split(_CHUNK), features.split(_CHUNK), strict=True):
                self.feature_sums.index_add_(0, rows, part.cpu().double())

    def arrange(self, group_names: Sequence[str]) -> None:
        """Put the groups in this order. It holds all that were counted, and maybe others."""
        if self.confusion.ndim == 3:
            self.group_names = tuple(dict.fromkeys((*self.group_names, *group_names)))
            self._grow()
            order, self.group_names = numbered(group_names, self.group_names), tuple(group_names)
            self.feature_sums = self.feature_sums.unflatten(0, self.confusion.shape[:2])[
                order
            ].flatten(0, 1)
            self.confusion = self.confusion[order]

    @property
    def prototypes(self) -> Tensor:
        """The mean feature of each class or cell, and zeros where it has no samples."""
        return self.feature_sums / self.confusion.sum(-1).reshape(-1, 1).clamp_min(1)

    def _grow(self) -> None:
        groups, size = len(self.group_names), self.confusion.shape[-1]
        if self.confusion.ndim == 3 and groups > len(self.confusion):
            check_number(groups, self._samples)
            limits.check_memory(
                32 * groups * size**2, f"The counts of {groups:,} groups", "Merge some groups."
            )
            self.confusion = F.pad(self.confusion, (0, 0, 0, 0, 0, groups - len(self.confusion)))
        if missing := self.confusion.shape[:-1].numel() - len(self.feature_sums):
            self.feature_sums = torch.cat(
                [
                    self.feature_sums,
                    self.feature_sums.new_zeros(missing, self.feature_sums.shape[1]),
                ]
            )


def count_into(confusion: Tensor, labels: Tensor, predicted: Tensor) -> None:
    """Add a batch to the counts in place. Unlike a bincount, that builds no K by K temporary."""
    confusion.index_put_((labels, predicted), torch.ones_like(labels), accumulate=True)


def finite(features: Tensor) -> Tensor:
    if not features.isfinite().all():
        raise UsageError(
            "The features that enter the head hold NaN or infinite values. Look for NaN in the inputs; if the "
            "backbone trains, lower its learning rate."
        )
    return features
