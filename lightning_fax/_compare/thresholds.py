"""Thresholds for several labels a sample, found for all labels at once from histograms of their logits.

A plain sweep for each label overfits the rare ones. So each label's curve is smoothed, and its best threshold is drawn
towards the one that is best for all labels, the more so the fewer positives it has.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fax._data.multilabel import row_chunks
from lightning_fax._data.tally import Tally
from lightning_fax._util import limits
from lightning_fax.objectives import FBeta, Objective
from lightning_fax.objectives._base import TOLERANCE
from lightning_fax.objectives._multilabel import label_merit, label_violation

_BINS = 512
_SAMPLED = 2**18  # logits that show the range of the bins
_SOFTNESS = 0.25  # the width, in logits, of the sigmoid that softens each decision
_HALF_TRUSTED = (
    15  # the positives with which a label's own threshold counts as much as the common one
)
_SPARE_ROWS = 5.5  # beyond twice its positives, that may get a label which cannot be tuned


class Histogram(NamedTuple):
    """Each label's logits, counted in bins of equal width.

    Attributes:
        counts: Parts of the rows (such as folds) by bins by G by L by (negatives, positives).
        edges: The bins' edges. The outer bins also hold the few logits that lie beyond them.
        thresholds: The edges, but the first lies below all logits and the last above all.
    """

    counts: Tensor
    edges: Tensor
    thresholds: Tensor

    @classmethod
    def of(
        cls,
        logits: Tensor,
        labels: Tensor,
        parts: Tensor | None = None,
        groups: Tensor | None = None,
        num_groups: int = 1,
    ) -> "Histogram":
        """Count the logits whose label is known. ``parts`` and ``groups`` number the rows from 0."""
        parts, groups = (
            torch.zeros(len(labels), dtype=torch.long) if by is None else by
            for by in (parts, groups)
        )
        shape = torch.Size([int(parts.max()) + 1, num_groups, labels.shape[1], 3, _BINS])
        limits.check_memory(
            32 * shape.numel(),
            f"The thresholds of {labels.shape[1]:,} labels",
            "Merge some groups.",
        )
        edges, thresholds = _edges(logits)
        low, width = float(edges[0]), float(edges[1] - edges[0])
        counts, columns = (
            torch.zeros(shape.numel(), dtype=torch.long),
            3 * torch.arange(labels.shape[1]).int() + 1,
        )
        firsts = (3 * labels.shape[1] * (parts * num_groups + groups)).int()[:, None]
        for rows in row_chunks(labels):
            bins = (logits[rows] - low).div_(width).clamp_(0, _BINS - 1).int()
            places = (firsts[rows] + columns).add_(labels[rows]).mul_(_BINS).add_(bins)
            counts += places.flatten().bincount(minlength=len(counts))
        return cls(counts.view(shape)[..., 1:, :].movedim(-1, 1), edges, thresholds)

    def curves(self, parts: list[int]) -> tuple[Tally, Tally]:
        """Return the tallies of some parts at every threshold: as they are, and with each decision softened."""
        counts = self.counts[parts].sum(0).double()
        counts /= counts.sum((0, 1, 3)).max()
        whole, centres = counts.sum(0), (self.edges[:-1] + self.edges[1:]) / 2
        softness = min(
            _SOFTNESS, float(self.edges[-1] - self.edges[0]) / 20
        )  # scores may span far less than logits do
        soft = torch.tensordot(((centres - self.edges[:, None]) / softness).sigmoid(), counts, 1)
        hard = torch.cat([counts.flip(0).cumsum(0).flip(0), torch.zeros_like(counts[:1])])
        tallies = (
            Tally(above[..., 1], whole[..., 1], above.sum(-1), known=whole.sum(-1))
            for above in (hard, soft)
        )
        return next(tallies), next(tallies)


def common_threshold(objective: Objective, histogram: Histogram, parts: list[int]) -> Tensor:
    """Return the one threshold that is best for all labels, once for each label."""
    objective, hard, soft = _bound_curves(objective, histogram, parts)
    best = _best(objective._on_tally("violation", hard), objective._on_tally("__call__", soft))
    return histogram.thresholds[best].expand(hard.size)


def label_thresholds(objective: Objective, histogram: Histogram, parts: list[int]) -> Tensor:
    """Return a threshold for each label. One that cannot meet its requirements comes as near as it can.

    Labels that the objective is not about, or that have no positives, are tuned for their F1 score.
    """
    objective, hard, soft = _bound_curves(objective, histogram, parts)
    positives = histogram.counts[parts][..., 1].sum((0, 1, 2))
    merit, chosen = label_merit(objective, soft)
    counted = torch.zeros_like(positives, dtype=torch.bool)
    counted[chosen] = positives[chosen] > 0
    for_f1 = _shrunk(label_merit(FBeta(), soft)[0], positives, positives > 0)
    observed, violation = label_violation(objective, hard)
    # Nothing else keeps a label that has no positives, or no signal, from being given to nearly all samples.
    given = hard.predicted.sum(1) * objective._classes.known_sample_size
    floods = ((observed.amin(0) > TOLERANCE) | (positives == 0)) & (
        given > 2 * positives + _SPARE_ROWS
    )
    allowed = _is_least(violation.where(_is_least(observed.where(~floods, torch.inf)), torch.inf))
    nearest_allowed = _nearest(allowed)
    places = _at(nearest_allowed, _shrunk(merit, positives, counted).where(counted, for_f1))

    # Recall stays the same from one positive down to the next, so do not give precision away for nothing.
    merit = label_merit(objective, hard)[0]
    places = _at(_nearest(allowed & (merit == _at(merit, places))), for_f1).where(
        _is_monotone(merit), places
    )

    if _violation_at(objective, hard, places[None]) > _at(violation, places).sum() + TOLERANCE:
        # A requirement spans several labels. Move all thresholds together, as far as their own requirements allow.
        moves = torch.arange(-_BINS, _BINS + 1)[:, None]
        candidates = nearest_allowed.gather(
            0, torch.cat([places + moves, for_f1 + moves]).clamp(0, _BINS)
        )
        values = objective._on_tally("__call__", _gathered(soft, candidates))
        places = candidates[_best(_violation_at(objective, hard, candidates), values)]
    return histogram.thresholds[places]


def _edges(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return edges that span the logits but for far outliers, and the thresholds that they stand for."""
    sample = logits[:: 1 + logits.numel() // _SAMPLED].flatten().double()
    low, high = sample.nan_to_num(0, 0, 0).quantile(sample.new_tensor([0.001, 0.999])).tolist()
    least, most, spread = float(logits.min()), float(logits.max()), (high - low) or 1.0
    # The odd margins keep round logits, such as those of a tree, off the edges.
    low, high = (
        max(least, low - spread / 2) - 0.0137 * spread,
        min(most, high + spread) + 0.0291 * spread,
    )
    edges = torch.linspace(low, high, _BINS + 1, dtype=torch.float64)
    ends = [max(min(least, low), -1e4) - spread / 10], [max(most, high) + spread / 10]
    return edges, torch.cat([edges.new_tensor(ends[0]), edges[1:-1], edges.new_tensor(ends[1])])


def _bound_curves(
    objective: Objective, histogram: Histogram, parts: list[int]
) -> tuple[Objective, Tally, Tally]:
    size = int(histogram.counts[parts].sum((0, 1, 2, 4)).max())
    return objective.bind(sample_size=size), *histogram.curves(parts)


def _shrunk(merit: Tensor, positives: Tensor, counted: Tensor) -> Tensor:
    """Return the place of each label's best threshold, drawn towards the best one for all ``counted`` labels."""
    common = merit[:, counted].sum(1).argmax()
    return (
        (common + positives / (positives + _HALF_TRUSTED) * (merit.argmax(0) - common))
        .round()
        .long()
    )


def _nearest(allowed: Tensor) -> Tensor:
    """Return, for each place and label, the nearest place that is allowed. Each label has at least one."""
    places = torch.arange(len(allowed))[:, None].expand_as(allowed)
    below = places.where(allowed, -2 * _BINS).cummax(0).values
    above = places.where(allowed, 3 * _BINS).flip(0).cummin(0).values.flip(0)
    return below.where(places - below < above - places, above)


def _is_least(violations: Tensor) -> Tensor:
    return violations <= violations.amin(0) + TOLERANCE


def _is_monotone(merit: Tensor) -> Tensor:
    return (merit.diff(dim=0) <= 0).all(0)


def _at(table: Tensor, places: Tensor) -> Tensor:
    return table.gather(0, places[None])[0]


def _gathered(curves: Tally, candidates: Tensor) -> Tally:
    """Return the tally of several candidates, each of which has a place for every label."""
    index = candidates[:, None].expand(-1, curves.hits.shape[1], -1)
    return curves._replace(
        hits=curves.hits.gather(0, index), predicted=curves.predicted.gather(0, index)
    )


def _violation_at(objective: Objective, curves: Tally, candidates: Tensor) -> Tensor:
    return objective._on_tally("violation", _gathered(curves, candidates))


def _best(violations: Tensor, values: Tensor) -> Tensor:
    return values.where(_is_least(violations), -torch.inf).argmax()
