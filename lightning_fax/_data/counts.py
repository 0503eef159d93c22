"""Running counts of a pass, for callers that must not keep every row."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_fax._data.groups import GroupKey, Groups, check_number
from lightning_fax._data.targets import Targets
from lightning_fax._data.task import Task
from lightning_fax._util import limits

_CHUNK = 4096  # rows of features in a temporary


class Counts:
    """The counts of the batches so far. Nothing is kept for single samples.

    Args:
        task: The task, with its number of classes.
        samples: How many samples the pass has, if that is known. It shows when groups are really ids.

    Attributes:
        confusion: What ``Task.count`` gives, on the host. It has a first dimension for the groups once a batch has had
            groups.
        groups: The groups so far, in the order of that dimension. They have no rows.
        feature_sums: A row for each class, or for each cell, of which class k in group g is ``g * K + k``. It has no
            columns unless features were added, and is on their device.
    """

    def __init__(self, task: Task, samples: float = math.inf) -> None:
        task.check_size()
        self.task = task
        self.confusion = torch.zeros(task.counts_shape(), dtype=torch.long)
        self.groups: Groups | None = None
        self.feature_sums = torch.zeros(task.num_classes, 0, dtype=torch.float64)
        self._samples = samples

    @property
    def prototypes(self) -> Tensor:
        """The mean feature of each class or cell, and zeros where it has no samples."""
        support = self.confusion.sum(-1).reshape(-1, 1).clamp_min(1)
        return self.feature_sums / support.to(self.feature_sums.device)

    def add(self, targets: Targets, predicted: Tensor, features: Tensor | None = None) -> None:
        """Count a batch of labelled rows. Its groups may be numbered in its own way."""
        groups = None
        if targets.groups is not None:
            known = self.groups.keys if self.groups else ()
            if self.groups is None or not set(targets.groups.keys) <= set(known):
                self.arrange(dict.fromkeys([*known, *targets.groups.keys]))
            assert self.groups is not None
            groups = self.groups.with_rows_of(targets.groups)
        batch = Targets(self.task, targets.labels.cpu(), groups)
        self.task.add_counts(self.confusion, batch.labels, predicted.cpu(), groups)
        if features is None:
            return
        if self.feature_sums.shape[1] == 0:
            # Apple's GPUs, among others, have no float64.
            dtype = torch.float64 if features.device.type in ("cpu", "cuda") else torch.float32
            shape = math.prod(batch.shape), features.shape[1]
            self.feature_sums = features.new_zeros(shape, dtype=dtype)
        sums = self.feature_sums
        cells = batch.cells.to(sums.device)
        for some, part in zip(cells.split(_CHUNK), features.split(_CHUNK), strict=True):
            sums.index_add_(0, some, part.to(sums))

    def arrange(self, keys: Iterable[GroupKey]) -> None:
        """Put the groups in the order of ``keys``, which has all that were counted, and maybe others."""
        groups = Groups.from_keys(keys)
        check_number(groups.keys, self._samples)
        shape = self.task.counts_shape()
        limits.check_memory(
            32 * groups.size * math.prod(shape),
            f"The counts of {groups.size:,} groups",
            "Merge some groups.",
        )
        size, width = self.task.num_classes, self.feature_sums.shape[1]
        confusion = self.confusion.new_zeros(groups.size, *shape)
        sums = self.feature_sums.new_zeros(groups.size, size, width)
        if self.groups is not None:
            places = groups.with_rows(self.groups.keys).codes
            confusion[places] = self.confusion
            sums[places.to(sums.device)] = self.feature_sums.view(len(places), size, width)
        self.groups = groups
        self.confusion = confusion
        self.feature_sums = sums.flatten(0, 1)
