"""Drawing pairs of samples by class, and mixing their features."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fax._util import draws
from lightning_fax._util.checks import UsageError


class ClassIndex:
    """Sample indices, grouped by label."""

    def __init__(self, labels: Tensor, num_classes: int, indices: Tensor | None = None) -> None:
        order = labels.argsort(stable=True)
        self.counts = labels.bincount(minlength=num_classes)
        self._indices = order if indices is None else indices[order]
        self._starts = self.counts.cumsum(0) - self.counts

    def draw(self, classes: Tensor, generator: torch.Generator) -> Tensor:
        """Return a uniform draw from each of ``classes``, and -1 for a class that has no samples."""
        counts = self.counts[classes]
        offsets = (
            torch.rand(len(classes), generator=generator, dtype=torch.float64) * counts
        ).long()
        return self._indices[
            (self._starts[classes] + offsets).clamp_max(len(self._indices) - 1)
        ].where(counts > 0, -1)


def by_cell(
    labels: Tensor,
    groups: Tensor,
    num_classes: int,
    num_groups: int,
    indices: Tensor | None = None,
) -> ClassIndex:
    """Return the samples by cell. Those of group -1 are left out."""
    indices, known = torch.arange(len(labels)) if indices is None else indices, groups >= 0
    return ClassIndex(
        (groups * num_classes + labels)[known], num_groups * num_classes, indices[known]
    )


class Pairs(NamedTuple):
    """The rows of one batch, which alternate anchor, partner."""

    indices: Tensor
    classes: Tensor
    pooled: Tensor  # which indices are into the unlabeled pool


@dataclass(frozen=True)
class PairPlan:
    """One round's distribution over pairs of classes or cells. Every draw is a function of its place in the run."""

    distribution: Tensor
    anchor_edges: Tensor  # K + 1 running totals of the rows, from 0 to 1
    pool: ClassIndex | None
    seed: int
    num_classes: int

    @classmethod
    def of(
        cls, distribution: Tensor, pseudo_labels: Tensor | None, seed: int, num_classes: int = 0
    ) -> "PairPlan":
        num_classes = num_classes or len(distribution)
        edges = torch.nn.functional.pad(distribution.sum(1).cumsum(0), (1, 0))
        pool = None if pseudo_labels is None else ClassIndex(pseudo_labels, num_classes)
        return cls(distribution, edges / edges[-1], pool, seed, num_classes)

    def draw(self, labelled: ClassIndex, rows: int, epoch: int, batch: int, rank: int) -> Pairs:
        rng = draws.generator(self.seed, epoch, batch, rank, "pairs")
        cells = self._pairs_at(
            torch.rand(rows // 2, generator=rng, dtype=self.distribution.dtype)
        ).flatten()
        indices, classes = labelled.draw(cells, rng), cells % self.num_classes
        pooled = torch.zeros(rows, dtype=torch.bool)
        if indices.min() < 0:
            raise UsageError(
                "A class has left the training set during the run. Keep the same classes in every epoch."
            )
        if (
            self.pool is not None
        ):  # a class that nothing in the pool is taken for keeps its labelled partner
            partners = self.pool.draw(classes[1::2], rng)
            pooled[1::2] = partners >= 0
            indices[1::2] = partners.where(partners >= 0, indices[1::2])
        return Pairs(indices, classes, pooled)

    def _pairs_at(self, quantiles: Tensor) -> Tensor:
        """Invert the cumulative distribution, first for the row and then inside it, with no second K by K table."""
        anchors = torch.searchsorted(self.anchor_edges, quantiles, right=True) - 1
        low, high = self.anchor_edges[anchors], self.anchor_edges[anchors + 1]
        inside = ((quantiles - low) / (high - low)).clamp_max(1 - torch.finfo(quantiles.dtype).eps)
        running = self.distribution[anchors].cumsum(1)
        partners = torch.searchsorted(running / running[:, -1:], inside[:, None], right=True)
        return torch.cat([anchors[:, None], partners], dim=1)


def draw_betas(beta_min: float, rows: int, seed: int, epoch: int, batch: int, rank: int) -> Tensor:
    rng = draws.generator(seed, epoch, batch, rank, "beta")
    return torch.empty(rows, dtype=torch.float64).uniform_(beta_min, 1, generator=rng)


def mix_pairs(features: Tensor, betas: Tensor) -> Tensor:
    """Replace both rows of each pair by beta * anchor + (1 - beta) * partner, each row with its own beta."""
    shares = (
        betas.to(features.dtype).to(features.device, non_blocking=features.is_cuda).view(-1, 2, 1)
    )
    return features[1::2, None].lerp(features[::2, None], shares).flatten(0, 1)
