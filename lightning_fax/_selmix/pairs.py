"""Drawing pairs of samples by their classes, or by their cells. A cell is one class within one group."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._data.targets import Targets
from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError


class ClassIndex:
    """The indices of some samples, sorted by class or cell so that one of each can be drawn quickly."""

    def __init__(self, labels: Tensor, num_classes: int, indices: Tensor | None = None) -> None:
        order = labels.argsort(stable=True)
        self.counts = labels.bincount(minlength=num_classes)
        self._indices = order if indices is None else indices[order]
        self._starts = self.counts.cumsum(0) - self.counts

    @classmethod
    def of(cls, targets: Targets, indices: Tensor) -> "ClassIndex":
        """Return the rows by cell if they have groups, and else by class. Those of no class or group are left out."""
        known = targets.labels >= 0
        if targets.groups is not None:
            known &= targets.groups.codes >= 0
        return cls(targets.cells[known], math.prod(targets.shape), indices[known])

    def draw(self, classes: Tensor, generator: torch.Generator) -> Tensor:
        """Return a uniform draw from each of ``classes``, and -1 for a class that has no samples."""
        counts = self.counts[classes]
        quantiles = torch.rand(len(classes), generator=generator, dtype=torch.float64)
        places = self._starts[classes] + (quantiles * counts).long()
        return self._indices[places.clamp_max(len(self._indices) - 1)].where(counts > 0, -1)


class Pairs(NamedTuple):
    """The rows of one batch, which alternate between anchor and partner."""

    indices: Tensor
    classes: Tensor
    pooled: Tensor  # marks the indices that point into the unlabeled pool


@dataclass(frozen=True)
class PairPlan:
    """One round's distribution over pairs. Each draw depends only on the seed and on its place in the run."""

    distribution: Tensor
    anchor_edges: Tensor  # the running totals of the rows, from 0 to 1
    pool: ClassIndex | None
    seed: int
    num_classes: int

    @classmethod
    def of(
        cls, distribution: Tensor, pseudo_labels: Tensor | None, seed: int, num_classes: int
    ) -> "PairPlan":
        edges = F.pad(distribution.sum(1).double().cumsum(0), (1, 0))
        pool = None if pseudo_labels is None else ClassIndex(pseudo_labels, num_classes)
        return cls(distribution, edges / edges[-1], pool, seed, num_classes)

    def draw(self, labelled: ClassIndex, rows: int, epoch: int, batch: int, rank: int) -> Pairs:
        """Return one batch. Its anchors are from ``labelled``, and its partners from the pool if there is one."""
        rng = draws.generator(self.seed, epoch, batch, rank, "pairs")
        quantiles = torch.rand(rows // 2, generator=rng, dtype=torch.float64)
        cells = self._pairs_at(quantiles).flatten()
        indices = labelled.draw(cells, rng)
        if indices.min() < 0:
            raise UsageError(
                "A class has left the training set during the run. Keep the same classes in "
                "every epoch."
            )
        classes = cells % self.num_classes
        pooled = torch.zeros(rows, dtype=torch.bool)
        if self.pool is not None:
            # A class that no pool item is predicted as keeps its labelled partner.
            partners = self.pool.draw(classes[1::2], rng)
            pooled[1::2] = partners >= 0
            indices[pooled] = partners[partners >= 0]
        return Pairs(indices, classes, pooled)

    def _pairs_at(self, quantiles: Tensor) -> Tensor:
        """Invert the cumulative distribution, first for the row and then inside it, with no second K by K table."""
        anchors = torch.searchsorted(self.anchor_edges, quantiles, right=True) - 1
        low = self.anchor_edges[anchors]
        high = self.anchor_edges[anchors + 1]
        inside = ((quantiles - low) / (high - low)).clamp_max(1 - torch.finfo(quantiles.dtype).eps)
        running = self.distribution[anchors].double().cumsum(1)
        partners = torch.searchsorted(running / running[:, -1:], inside[:, None], right=True)
        return torch.cat([anchors[:, None], partners], dim=1)
