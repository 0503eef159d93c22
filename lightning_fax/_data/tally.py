"""What most objectives read from a confusion matrix: its diagonal and its margins."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_fax._data.groups import Groups
from lightning_fax._util import rates


@dataclass(frozen=True, eq=False)
class Tally:
    """Shares of all samples, G by K, where data without groups is one group.

    Leading dimensions hold several classifiers of the same data, which share their ``support``, or several
    reweightings of the data, which have one each. Scoring one takes K numbers a group and not K by K, which is what
    makes a search over thousands of them cheap.

    Attributes:
        hits: The correct predictions.
        support: The samples of each true class.
        predicted: The predictions of each class.
        matrices: The whole G by K by K matrices, where the objective reads them.
        squared: Where samples are weighted, the tally under the squared weights, which tells how many they count as.
        overlapping: Whether the groups overlap, so that they cannot be pooled.
        known: With several labels a sample, the samples for which each label is known. Otherwise None.
    """

    hits: Tensor
    support: Tensor
    predicted: Tensor
    matrices: Tensor | None = None
    squared: "Tally | None" = None
    overlapping: bool = False
    known: Tensor | None = None

    @classmethod
    def of(cls, confusion: Tensor, support: Tensor | None = None) -> "Tally":
        """Return the tally of a K by K or G by K by K matrix, or of several of the latter with one ``support``."""
        cells = confusion[None] if confusion.ndim == 2 else confusion
        if support is None:
            support = cells.sum(-1)
        return cls(cells.diagonal(0, -2, -1), support, cells.sum(-2), cells)

    @classmethod
    def of_labels(cls, tables: Tensor) -> "Tally":
        """Return the tally of each label's 2 by 2 table (true, predicted): L of them, G by L, or several G by L."""
        tables = tables[None] if tables.ndim == 3 else tables
        return cls(
            hits=tables[..., 1, 1],
            support=tables[..., 1, :].sum(-1),
            predicted=tables[..., 1].sum(-1),
            known=tables.sum((-2, -1)),
        )

    @property
    def size(self) -> int:
        """The number of classes."""
        return self.support.shape[-1]

    @property
    def sizes(self) -> Tensor:
        """Each group's samples. With several labels a sample, those of the label that is known most often."""
        return self.totals.amax(-1)

    @property
    def rows(self) -> int:
        """The samples of all groups together, in a tally of counts."""
        return int(self.totals.sum(0).max())

    @property
    def totals(self) -> Tensor:
        """The samples among which each class is sought. With one class a sample, that is one number a group."""
        return self.support.sum(-1, keepdim=True) if self.known is None else self.known

    @property
    def present(self) -> Tensor:
        """A G by K mask of the cells that have samples. Reweighting never empties a cell."""
        first = (0,) * (self.support.ndim - 2)
        return self.support[first] > 0

    @property
    def occurs(self) -> Tensor:
        """A mask of the cells that have samples or predictions."""
        return self.support + self.predicted > 0

    @property
    def recall(self) -> Tensor:
        return rates.ratio(self.hits, self.support)

    @property
    def precision(self) -> Tensor:
        return rates.ratio(self.hits, self.predicted)

    @property
    def correct(self) -> Tensor:
        """Each group's right decisions. With several labels a sample, as a share of its known labels."""
        if self.known is None:
            return self.hits.sum(-1)
        mistakes = self.support + self.predicted - 2 * self.hits
        return 1 - mistakes.sum(-1) / self.known.sum(-1)

    @property
    def micro_f1(self) -> Tensor:
        """The F1 score of all classes and groups together."""
        whole = (self.support + self.predicted).sum((-2, -1))
        return rates.ratio(2 * self.hits.sum((-2, -1)), whole)

    @property
    def label_tables(self) -> Tensor:
        """Each class's 2 by 2 table, as ``of_labels`` takes them."""
        false_alarms = self.predicted - self.hits
        misses = self.support - self.hits
        negatives = self.totals - self.support - false_alarms
        return torch.stack([negatives, false_alarms, misses, self.hits], -1).unflatten(-1, (2, 2))

    def shares(self, keep_matrices: bool) -> "Tally":
        """Turn counts into shares of all samples. Whole matrices are large, and are kept only on request."""
        counts = self if keep_matrices else replace(self, matrices=None)
        total = self.rows
        return counts.mapped(lambda part, _: part.double() / total)

    def pooled(self) -> "Tally":
        """Return all groups as one."""
        if self.support.shape[-2] == 1:
            return self
        return self.mapped(lambda part, dim: part.sum(dim, keepdim=True))

    def by_group(self, groups: Groups | None) -> "Tally":
        """Return the tally of the user's groups, where this one is of their combinations."""
        if groups is None or groups.members is None or self.overlapping:
            return self
        if self.support.shape[-2] != groups.size:  # one group alone, from a user's matrix
            return self
        return replace(self.mapped(groups.add_up), overlapping=True)

    def group(self, index: int) -> "Tally":
        """Return one group as a data set of its own."""
        share = self.sizes[index]
        return self.mapped(lambda part, dim: rates.ratio(part.narrow(dim, index, 1), share))

    def weighted(self, weights: Tensor) -> "Tally":
        """Return the tally in which each sample counts as its class's weight."""

        def scaled(tally: Tally, factors: Tensor) -> Tally:
            assert tally.matrices is not None, "an objective that weights classes reads these"
            by_cell = factors[..., None, :]
            return Tally.of(tally.matrices * by_cell[..., None], tally.support * by_cell)

        squared = scaled(self.squared or self, weights**2)
        return replace(scaled(self, weights), squared=squared, overlapping=self.overlapping)

    def mapped(self, change: Callable[[Tensor, int], Tensor]) -> "Tally":
        """Return the tally with ``change`` applied to each part. It also gets the dimension of the part's groups."""
        return Tally(
            change(self.hits, -2),
            change(self.support, -2),
            change(self.predicted, -2),
            None if self.matrices is None else change(self.matrices, -3),
            self.squared and self.squared.mapped(change),
            self.overlapping,
            None if self.known is None else change(self.known, -2),
        )


@dataclass(frozen=True, eq=False)
class Entries:
    """Some places in the confusion matrices of all groups. They may repeat, and all other places hold 0.

    Attributes:
        cells: Each entry's true class within its group, as ``group * K + class``.
        predicted: Each entry's predicted class.
        groups: The number of groups.
        size: The number of classes.
    """

    cells: Tensor
    predicted: Tensor
    groups: int
    size: int

    def tally(self, shares: Tensor, matrices: bool) -> Tally:
        """Add up the entries' shares. The whole matrices are built only on request."""
        shape = [self.groups, self.size, self.size] if matrices else [self.groups, self.size]

        def table(places: Tensor, values: Tensor) -> Tensor:
            return values.new_zeros(math.prod(shape)).index_add(0, places, values).view(shape)

        if matrices:
            return Tally.of(table(self.cells * self.size + self.predicted, shares))
        labels = self.cells % self.size
        return Tally(
            hits=table(self.cells, shares * (labels == self.predicted)),
            support=table(self.cells, shares),
            predicted=table(self.cells - labels + self.predicted, shares),
        )
