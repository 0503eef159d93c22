"""All that is known of some rows without a model: their labels, groups and units."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_fax._data.groups import Groups
from lightning_fax._data.task import Task
from lightning_fax._util import draws

FOLDS = 4


@dataclass(frozen=True, eq=False)
class Targets:
    """The labels of some rows, with what else decides how they are counted.

    Attributes:
        task: How the labels are read.
        labels: Each row's class, or its flags.
        groups: Each row's group, where the data has groups.
        units: Each row's patient, user or day as an integer, where rows belong together (``keep_together``).
        index: Each row's place in its data set, where it was read from one.
        sketches: Hashes of each row's inputs, where a model has read them.
        unit_digests: A hash of each row's unit. Unlike ``units``, it is the same in every split.
    """

    task: Task
    labels: Tensor
    groups: Groups | None = None
    units: Tensor | None = None
    index: Tensor | None = None
    sketches: Tensor | None = None
    unit_digests: Tensor | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "Targets":
        return Targets(
            self.task,
            self.labels[rows],
            None if self.groups is None else self.groups[rows],
            None if self.units is None else self.units[rows],
            None if self.index is None else self.index[rows],
            None if self.sketches is None else self.sketches[rows],
            None if self.unit_digests is None else self.unit_digests[rows],
        )

    @property
    def shape(self) -> tuple[int, int]:
        """The number of groups that are counted, which is 1 without groups, and the number of classes."""
        return 1 if self.groups is None else self.groups.size, self.task.num_classes

    @property
    def cells(self) -> Tensor:
        """Each row's class within its group, as ``group * K + class``, for one class a sample.

        The training groups that the validation data lacks count as one more group.
        """
        if self.groups is None:
            return self.labels
        codes = self.groups.codes
        return codes.where(codes >= 0, self.groups.size) * self.task.num_classes + self.labels

    @property
    def independent_samples(self) -> int:
        """The number of rows, with those that belong together counted once."""
        return len(self) if self.units is None else len(self.units.unique())

    def without_groups(self) -> "Targets":
        return replace(self, groups=None)

    def class_counts(self) -> Tensor:
        return self.task.class_counts(self.labels)

    def as_runs(self, predicted: Tensor) -> Tensor:
        """Return the predictions with a first dimension for the runs, also where there is only one."""
        return predicted if predicted.ndim > self.labels.ndim else predicted[None]

    def count(self, predicted: Tensor) -> Tensor:
        """Return the counts of a prediction for each row, or the sum over several runs of them."""
        first, *others = self.as_runs(predicted)
        counts = self.task.count(self.labels, first, self.groups)
        for run in others:
            counts += self.task.count(self.labels, run, self.groups)
        return counts

    def folds(self) -> Tensor:
        """Return each row's fold. Classes and groups are spread evenly, and a unit stays together."""
        strata = self.task.strata(self.labels)
        if self.groups is not None:
            strata = strata * self.groups.size + self.groups.codes
        return dealing_order(strata, self.units) % FOLDS


def dealing_order(strata: Tensor, units: Tensor | None = None) -> Tensor:
    """Return each row's turn when rows are dealt out like cards, so that ``turn % n`` gives n stratified folds.

    The order is random within a stratum, but always the same.

    Args:
        strata: Each row's class or cell.
        units: Each row's patient, user or day. The rows of a unit share one turn, which is that of its rarest stratum,
            so that rare classes are spread over the folds.
    """
    if units is None:
        shuffled = torch.randperm(len(strata), generator=draws.generator("folds"))
        return shuffled[strata[shuffled].argsort(stable=True)].argsort()
    _, units = units.unique(return_inverse=True)
    num_strata = int(strata.max()) + 1
    by_rarity = strata.bincount()[strata] * num_strata + strata
    rarest = torch.zeros(int(units.max()) + 1, dtype=torch.long)
    rarest.scatter_reduce_(0, units, by_rarity, "amin", include_self=False)
    return dealing_order(rarest % num_strata)[units]
