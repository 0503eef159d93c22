"""Thresholds for several labels a sample, found for all labels at once from histograms of their logits.

A plain sweep for each label overfits the rare ones. So each label's curve is smoothed, and its best threshold is drawn
towards the one that is best for all labels, the more so the fewer positives it has. A *place* is an index into the
thresholds that are tried.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_fax._data.flags import row_chunks
from lightning_fax._data.tally import Tally
from lightning_fax._data.targets import Targets
from lightning_fax._util import limits
from lightning_fax.objectives import FBeta
from lightning_fax.objectives._base import BoundObjective
from lightning_fax.objectives._binding import bind
from lightning_fax.objectives._checks import TOLERANCE
from lightning_fax.objectives._multilabel import label_merit, label_violation

_BINS = 512
_SAMPLED = 2**18  # logits that show the range of the bins
_SOFTNESS = 0.25  # the width, in logits, of the sigmoid that softens each decision
_HALF_TRUSTED = 15  # positives with which a label's own threshold counts as much as the common one
_SPARE_ROWS = 5.5  # beyond twice its positives, that may get a label which cannot be tuned


@dataclass(frozen=True)
class Histogram:
    """Each label's logits, counted in bins of equal width.

    Attributes:
        counts: Folds by bins by G by K by (negatives, positives).
        edges: The bins' edges. The outer bins also hold the few logits that lie beyond them.
        thresholds: The edges, but the first lies below all logits and the last above all.
    """

    counts: Tensor
    edges: Tensor
    thresholds: Tensor

    @classmethod
    def of(cls, logits: Tensor, targets: Targets, folds: Tensor) -> "Histogram":
        """Count the logits whose label is known. ``folds`` gives each row's fold, from 0."""
        groups, size = targets.shape
        shape = torch.Size([int(folds.max()) + 1, groups, size, 3, _BINS])
        limits.check_memory(
            32 * shape.numel(), f"The thresholds of {size:,} labels", "Merge some groups."
        )
        edges, thresholds = _edges(logits)
        low = float(edges[0])
        width = float(edges[1] - edges[0])

        # Each label has three histograms, for the flags -1, 0 and 1. The first is dropped below.
        tables = folds if targets.groups is None else folds * groups + targets.groups.codes
        of_row = (3 * size * tables).int()[:, None]
        of_label = 3 * torch.arange(size).int() + 1
        counts = torch.zeros(shape.numel(), dtype=torch.long)
        for rows in row_chunks(logits):
            bins = (logits[rows] - low).div_(width).clamp_(0, _BINS - 1).int()
            entries = (of_row[rows] + of_label).add_(targets.labels[rows]).mul_(_BINS).add_(bins)
            counts += entries.flatten().bincount(minlength=len(counts))
        return cls(counts.view(shape)[..., 1:, :].movedim(-1, 1), edges, thresholds)

    @property
    def centres(self) -> Tensor:
        return (self.edges[:-1] + self.edges[1:]) / 2


class Curves:
    """What each label gives at every threshold, on the folds that are not held.

    Args:
        objective: What the thresholds are for.
        histogram: The logits of all folds.
        held: The folds to leave out.
    """

    def __init__(
        self, objective: BoundObjective, histogram: Histogram, held: Collection[int]
    ) -> None:
        usable = [fold for fold in range(len(histogram.counts)) if fold not in held]
        counts = histogram.counts[usable].sum(0)
        self._rows = int(counts.sum((0, 1, 3)).max())
        self._positives = counts[..., 1].sum((0, 1))
        self._objective = objective.with_facts(sample_size=self._rows, in_search=True)
        self._thresholds = histogram.thresholds
        shares = counts.double() / self._rows
        whole = shares.sum(0)

        def tally(above: Tensor) -> Tally:
            return Tally(above[..., 1], whole[..., 1], above.sum(-1), known=whole.sum(-1))

        from_the_top = shares.flip(0).cumsum(0).flip(0)
        self._hard = tally(torch.cat([from_the_top, torch.zeros_like(shares[:1])]))
        # Scores may span far less than logits do.
        edges = histogram.edges
        softness = min(_SOFTNESS, float(edges[-1] - edges[0]) / 20)
        decisions = ((histogram.centres - edges[:, None]) / softness).sigmoid()
        self._soft = tally(torch.tensordot(decisions, shares, 1))

    def common_offsets(self) -> Tensor:
        """Return minus the one threshold that is best for all labels, once for each label."""
        place = _best(self._objective.violation(self._hard), self._objective.value(self._soft))
        return -self._thresholds[place].expand(self._hard.size).float()

    def label_offsets(self) -> Tensor:
        """Return minus a threshold for each label. One that cannot meet its requirements comes as near as it can.

        Labels that the objective is not about, or that have no positives, are tuned for their F1 score.
        """
        objective = self._objective
        has_positives = self._positives > 0
        merit, chosen = label_merit(objective, self._soft)
        counted = torch.zeros_like(has_positives)
        counted[chosen] = has_positives[chosen]
        f1, _ = label_merit(bind(FBeta()), self._soft)
        for_f1 = self._shrunk(f1, has_positives)
        wanted = self._shrunk(merit, counted).where(counted, for_f1)

        # Keep a label that has no positives, or no signal, from being given to nearly all samples.
        observed, violation = label_violation(objective, self._hard)
        cannot_be_tuned = (observed.amin(0) > TOLERANCE) | ~has_positives
        given = self._hard.predicted.sum(1) * self._rows
        floods = cannot_be_tuned & (given > 2 * self._positives + _SPARE_ROWS)
        # Of the rest, allow the places nearest to the requirements, and if some of those confirm
        # them, only these.
        comes_nearest = _is_least(observed.where(~floods, torch.inf))
        confirms = comes_nearest & (violation <= TOLERANCE)
        allowed = confirms.where(confirms.any(0), comes_nearest)
        nearest_allowed = _nearest(allowed)
        places = _at(nearest_allowed, wanted)

        # Recall stays the same from one positive down to the next. Within that range, go towards
        # the best F1, so that no precision is given away for nothing.
        merit, _ = label_merit(objective, self._hard)
        as_good = allowed & (merit == _at(merit, places))
        never_rises = (merit.diff(dim=0) <= 0).all(0)
        places = _at(_nearest(as_good), for_f1).where(never_rises, places)

        of_all_labels = objective.violation(_gathered(self._hard, places[None]))
        if of_all_labels > _at(violation, places).sum() + TOLERANCE:
            # A requirement spans several labels. Move all thresholds together, as far as their own
            # requirements allow.
            moves = torch.arange(-_BINS, _BINS + 1)[:, None]
            moved = torch.cat([places + moves, for_f1 + moves]).clamp(0, _BINS)
            candidates = nearest_allowed.gather(0, moved)
            violations = objective.violation(_gathered(self._hard, candidates))
            values = objective.value(_gathered(self._soft, candidates))
            places = candidates[_best(violations, values)]
        return -self._thresholds[places].float()

    def _shrunk(self, merit: Tensor, counted: Tensor) -> Tensor:
        """Return the place of each label's best threshold, drawn towards the best one for all ``counted`` labels."""
        common = merit[:, counted].sum(1).argmax()
        trust = self._positives / (self._positives + _HALF_TRUSTED)
        return (common + trust * (merit.argmax(0) - common)).round().long()


def _edges(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return edges that span the logits but for far outliers, and the thresholds that they stand for."""
    sample = logits[:: 1 + logits.numel() // _SAMPLED].flatten().double()
    low, high = sample.nan_to_num(0, 0, 0).quantile(sample.new_tensor([0.001, 0.999])).tolist()
    spread = (high - low) or 1.0
    least, most = map(float, logits.aminmax())
    # The odd margins keep round logits, such as those of a tree, off the edges.
    low = max(least, low - spread / 2) - 0.0137 * spread
    high = min(most, high + spread) + 0.0291 * spread
    edges = torch.linspace(low, high, _BINS + 1, dtype=torch.float64)
    thresholds = edges.clone()
    thresholds[0] = max(min(least, low), -1e4) - spread / 10
    thresholds[-1] = max(most, high) + spread / 10
    return edges, thresholds


def _nearest(allowed: Tensor) -> Tensor:
    """Return, for each place and label, the nearest place that is allowed. Each label has at least one."""
    places = torch.arange(len(allowed))[:, None].expand_as(allowed)
    below = places.where(allowed, -2 * _BINS).cummax(0).values
    above = places.where(allowed, 3 * _BINS).flip(0).cummin(0).values.flip(0)
    return below.where(places - below < above - places, above)


def _is_least(violations: Tensor) -> Tensor:
    return violations <= violations.amin(0) + TOLERANCE


def _at(table: Tensor, places: Tensor) -> Tensor:
    """Return each label's entry of a table of places by labels."""
    return table.gather(0, places[None])[0]


def _gathered(curves: Tally, candidates: Tensor) -> Tally:
    """Return the tally of several candidates, each of which has a place for every label."""
    index = candidates[:, None].expand(-1, curves.hits.shape[1], -1)
    hits = curves.hits.gather(0, index)
    return replace(curves, hits=hits, predicted=curves.predicted.gather(0, index))


def _best(violations: Tensor, values: Tensor) -> Tensor:
    """Return the index of the highest value among those with the least violation."""
    return values.where(_is_least(violations), -torch.inf).argmax()
