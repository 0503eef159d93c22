"""What most objectives read from a confusion matrix: its diagonal and its margins."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fax._data.groups import Groups
from lightning_fax._util import rates


class Tally(NamedTuple):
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
        """Take K by K or G by K by K shares; or several of the latter, with their common ``support``."""
        cells = confusion[None] if confusion.ndim == 2 else confusion
        return cls(
            cells.diagonal(0, -2, -1),
            cells.sum(-1) if support is None else support,
            cells.sum(-2),
            cells,
        )

    @classmethod
    def of_labels(cls, tables: Tensor) -> "Tally":
        """Take each label's 2 by 2 table (true, predicted): L of them, G by L, or several G by L."""
        tables = tables[None] if tables.ndim == 3 else tables
        return cls(
            tables[..., 1, 1],
            tables[..., 1, :].sum(-1),
            tables[..., 1].sum(-1),
            known=tables.sum((-2, -1)),
        )

    def shares(self, keep_matrices: bool) -> "Tally":
        """Turn counts into shares of all samples. Whole matrices are large, and are kept only on request."""
        total = int(self.pooled().sizes)
        counts = self if keep_matrices else self._replace(matrices=None)
        return counts._mapped(lambda part, _: part.double() / total)

    @property
    def sizes(self) -> Tensor:
        """Each group's samples. With several labels a sample, those of the label that is known most often."""
        return self.support.sum(-1) if self.known is None else self.known.amax(-1)

    @property
    def totals(self) -> Tensor:
        """The samples among which each class is sought."""
        return self.support.sum(-1, keepdim=True) if self.known is None else self.known

    @property
    def label_tables(self) -> Tensor:
        """What ``of_labels`` takes."""
        false_alarms, misses = self.predicted - self.hits, self.support - self.hits
        negatives = self.totals - self.support - false_alarms
        return torch.stack([negatives, false_alarms, misses, self.hits], -1).unflatten(-1, (2, 2))

    @property
    def accuracy(self) -> Tensor:
        """Each group's share of right decisions, of which there is one for each known label of a sample."""
        if self.known is None:
            return self.hits.sum(-1) / self.support.sum(-1)
        return 1 - (self.support + self.predicted - 2 * self.hits).sum(-1) / self.known.sum(-1)

    @property
    def size(self) -> int:
        """K."""
        return self.support.shape[-1]

    @property
    def recall(self) -> Tensor:
        return rates.ratio(self.hits, self.support)

    @property
    def present(self) -> Tensor:
        """G by K: which cells have samples. Reweighting never empties a cell."""
        return self.support[(0,) * (self.support.ndim - 2)] > 0

    def pooled(self) -> "Tally":
        """Return all groups as one."""
        return (
            self
            if self.support.shape[-2] == 1
            else self._mapped(lambda part, dim: part.sum(dim, keepdim=True))
        )

    def by_group(self, groups: Groups | None) -> "Tally":
        """Return the tally of the user's groups, where this one is of their combinations."""
        if groups is None or groups.members is None or self.overlapping:
            return self
        return self._mapped(groups.add_up)._replace(overlapping=True)

    def group(self, index: int) -> "Tally":
        """Return one group as a data set of its own."""
        share = self.sizes[index]
        return self._mapped(lambda part, dim: rates.ratio(part.narrow(dim, index, 1), share))

    def weighted(self, weights: Tensor) -> "Tally":
        """Return the tally in which each sample counts as its class's weight."""
        assert self.matrices is not None, "an objective that weights classes reads the matrices"
        plain, squared, weights = self.matrices, self.squared or self, weights[..., None, :]
        assert squared.matrices is not None
        twice = Tally.of(squared.matrices * weights[..., None] ** 2, squared.support * weights**2)
        weighted = Tally.of(plain * weights[..., None], self.support * weights)
        return weighted._replace(squared=twice, overlapping=self.overlapping)

    def _mapped(self, change: Callable[[Tensor, int], Tensor]) -> "Tally":
        """``change`` gets each part with the dimension of its groups."""
        return Tally(
            change(self.hits, -2),
            change(self.support, -2),
            change(self.predicted, -2),
            None if self.matrices is None else change(self.matrices, -3),
            self.squared and self.squared._mapped(change),
            self.overlapping,
            None if self.known is None else change(self.known, -2),
        )
