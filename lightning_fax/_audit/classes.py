"""The classes that findings are about. With several labels a sample, having and lacking a label are classes."""

import itertools

import torch
from torch import Tensor

from lightning_fax._data.task import OneClass, Task


class Classes:
    """The classes of a task with one class a sample."""

    def __init__(self, task: Task) -> None:
        self.task = task

    @staticmethod
    def of(task: Task) -> "Classes":
        return task.choose(one_class=Classes, tags=TagClasses)(task)

    @property
    def names(self) -> list[str]:
        numbered = (f"class {index}" for index in range(self.task.num_classes))
        return list(self.task.class_names or numbered)

    def predicted(self, logits: Tensor) -> Tensor:
        """Return, on the host, the one class that each row counts as predicted for."""
        return self.task.predict(logits).cpu()

    def members(self, labels: Tensor) -> Tensor:
        """Return a table of classes by rows: whether the row's label, or its prediction, is of the class."""
        return labels == torch.arange(self.task.num_classes)[:, None]

    def describe(self, label: Tensor) -> str:
        """Return one sample's label or prediction in words."""
        return self.names[label]


class TagClasses(Classes):
    """Of K labels, having label k is class k, lacking it is class K + k, and having none is class 2 K."""

    @property
    def names(self) -> list[str]:
        labels = super().names
        return [*labels, *(f"not {label}" for label in labels), "no label"]

    def predicted(self, logits: Tensor) -> Tensor:
        """Return each row's strongest label, or the last class if it gets no label."""
        strongest = OneClass().predict(logits)
        return strongest.where(logits.amax(1) > 0, 2 * logits.shape[1]).cpu()

    def members(self, labels: Tensor) -> Tensor:
        return torch.cat([labels.T == 1, labels.T == 0])

    def describe(self, label: Tensor) -> str:
        return ", ".join(itertools.compress(self.names, label == 1)) or "no label"


def spread_between_classes(centred: Tensor, classes: Tensor) -> Tensor:
    """Return how much of each value's sum of squares is explained by each class's mean.

    Args:
        centred: A row of any shape for each sample, less the mean row.
        classes: Each sample's class.
    """
    counts = classes.bincount().clamp_min(1)
    sums = centred.new_zeros(len(counts), *centred.shape[1:]).index_add_(0, classes, centred)
    return sums.square() / counts.view(-1, *[1] * (centred.ndim - 1))
