"""Finding labels that are probably wrong, with a linear head that never saw the row that it judges."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fax._audit.findings import SuspectLabel
from lightning_fax._audit.label_noise import judge_labels
from lightning_fax._audit.reading import AuditData
from lightning_fax._compare.copies import scaled_distances
from lightning_fax._compare.logistic import Solver, head_of_zeros
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.targets import FOLDS, Targets, dealing_order
from lightning_fax._model.head import Head

_FEWEST_ROWS = 40
_PENALTIES = (300.0, 30.0, 3.0)
_DOUBTFUL = 0.5  # the probabilities of a wrong label from which it is examined, and listed
_LIKELY_WRONG = 0.8
_LEAST_FOUND = 0.15  # of the wrong labels that there seem to be, for any to be listed
_NEIGHBOURS = 10
_CHUNK = 128
_ILLUSTRATED = 18  # the first suspects have examples


class Doubt(NamedTuple):
    """A row whose label is probably wrong. The classes are numbered as ``Classes`` numbers them."""

    row: int
    given: int
    suggested: int
    given_probability: float
    suggested_probability: float
    priority: float  # higher for a likelier mistake


def check_labels(data: AuditData) -> list[SuspectLabel]:
    """Return the samples of all splits whose label is probably wrong, likeliest first."""
    places = [(split, row) for split in data.splits.values() for row in range(len(split.outputs))]
    if len(places) < _FEWEST_ROWS:
        data.notes.append(f"Labels were not checked, because that needs {_FEWEST_ROWS} samples.")
        return []
    if data.no_head:
        data.notes.append(
            f"Labels were checked from the logits alone, which finds fewer. {data.no_head}"
        )
    data.tried.append(
        f"Labels: {len(places):,} samples, each judged by a last layer that was fitted without it. "
        "Only good evidence counts, so few wrong labels are found where the model is weak."
    )

    suspects = []
    for rank, doubt in enumerate(find_wrong_labels(*_all_rows(data))):
        split, row = places[doubt.row]
        suspect = SuspectLabel(
            split=split.name,
            index=split.index[row],
            given=doubt.given,
            suggested=doubt.suggested,
            given_probability=doubt.given_probability,
            suggested_probability=doubt.suggested_probability,
            file=split.file(row),
            example=data.example(split, row) if rank < _ILLUSTRATED else None,
        )
        suspects.append(suspect)
    return suspects


def find_wrong_labels(rows: Outputs, splits: Tensor) -> list[Doubt]:
    """Return the doubts about the labels of rows with features, likeliest first. ``splits`` numbers each row's split.

    Heads are fitted out of fold, and a model of label noise then tells a wrong label from an unsure head. Last, the
    rows' nearest neighbours tell wrong labels from right ones that no linear head can learn.
    """
    search = rows.task.choose(one_class=_doubted_classes, tags=_doubted_tags)
    return sorted(search(rows, splits), key=lambda doubt: -doubt.priority)


def _doubted_classes(rows: Outputs, splits: Tensor) -> list[Doubt]:
    """Judge each row's class, and do so once more with heads that give less weight to the doubtful rows."""
    folds = _Folds(rows, strata=rows.labels)
    penalty, _ = folds.best_penalty(on=[0])
    folds.heads.clear()  # so that every fold starts from zeros
    _, chance_wrong = judge_labels(folds.logits(penalty), rows.labels, splits)
    folds.weights = (1 - chance_wrong).clamp_min(0.01)
    return _doubts(rows, folds.logits(penalty), rows.labels, splits)


def _doubted_tags(rows: Outputs, splits: Tensor) -> list[Doubt]:
    """Judge each label as a task with two classes, on the rows where it is known."""
    folds = _Folds(rows, strata=(rows.labels == 1).sum(1))
    _, logits = folds.best_penalty(on=range(FOLDS))
    doubts = []
    for label, flags in enumerate(rows.labels.T):
        known = (flags >= 0).nonzero()[:, 0]
        if len(known) == 0:
            continue
        classes = rows.task.num_classes + label, label  # for the flags 0 and 1
        two_logits = F.pad(logits[known, label, None], (1, 0))
        labelled = rows if len(known) == len(rows) else rows[known]
        found = _doubts(labelled, two_logits, flags[known].long(), splits[known])
        for row, given, suggested, *figures in found:
            doubts.append(Doubt(int(known[row]), classes[given], classes[suggested], *figures))
    return doubts


class _Folds:
    """Fits a head for each fold on the other folds. Each fit starts from that fold's last head."""

    def __init__(self, rows: Outputs, strata: Tensor) -> None:
        self.heads: dict[int, Head] = {}
        self.weights = torch.ones(len(rows))
        self._rows = rows
        self._folds = dealing_order(strata, rows.targets.units) % FOLDS
        self._solver = Solver(head_of_zeros(rows), rows)

    def logits(self, penalty: float, on: Sequence[int] = range(FOLDS)) -> Tensor:
        """Return each row's logits by the head that did not see it. Rows of folds other than ``on`` get zeros."""
        logits = torch.zeros(len(self._rows), self._rows.task.num_classes)
        for fold in on:
            is_held = self._folds == fold
            if is_held.any():
                others = self._rows, self.weights * ~is_held
                self.heads[fold] = self._solver.fit([others], penalty, self.heads.get(fold))
                logits[is_held] = self.heads[fold].logits(self._rows[is_held])
        return logits

    def best_penalty(self, on: Sequence[int]) -> tuple[float, Tensor]:
        """Return the penalty with the least loss on some folds, and its logits."""
        tried = ((penalty, self.logits(penalty, on)) for penalty in _PENALTIES)
        return min(tried, key=lambda trial: self._loss(trial[1]))

    def _loss(self, logits: Tensor) -> float:
        losses = self._rows.task.loss(logits, self._rows.labels)
        return float(losses.sum(dtype=torch.float64))


def _doubts(rows: Outputs, logits: Tensor, labels: Tensor, splits: Tensor) -> list[Doubt]:
    """Return a doubt for each row whose class is likely wrong, given its out-of-fold logits."""
    probabilities, chance_wrong = judge_labels(logits, labels, splits)
    best, suggested = probabilities.max(1)
    given = probabilities.gather(1, labels[:, None])[:, 0]
    # The chance is 1 for many rows, which then go by how little their label is believed.
    priority = chance_wrong.double() - 1e-3 * given.double().log1p()
    # Where most labels of a class seem wrong, the features more likely do not show that class.
    is_shown = (labels.bincount(chance_wrong) < labels.bincount() / 2)[labels]
    doubted = ((chance_wrong > _DOUBTFUL) & (suggested != labels) & is_shown).nonzero()[:, 0]
    if len(doubted) == 0:
        return []
    is_backed = _backed_by_neighbours(doubted, _neighbours(rows, doubted), labels, suggested)
    listed = doubted[(chance_wrong[doubted] > _LIKELY_WRONG) & ~is_backed]
    # So few are the far end of the head's own mistakes: the features cannot tell the classes apart.
    if len(listed) < _LEAST_FOUND * chance_wrong[is_shown].sum():
        return []
    columns = torch.arange(len(labels)), labels, suggested, given, best, priority
    return list(map(Doubt, *(column[listed].tolist() for column in columns)))


def _neighbours(rows: Outputs, chosen: Tensor) -> Tensor:
    """Return the nearest rows to each chosen one, apart from itself and the others of its patient or user."""
    assert rows.features is not None
    units = torch.arange(len(rows)) if rows.targets.units is None else rows.targets.units
    nearest = []
    for chunk in chosen.split(_CHUNK):
        distances = scaled_distances(rows.features[chunk], rows.features)
        distances.masked_fill_(units[chunk, None] == units, math.inf)
        nearest.append(distances.topk(min(_NEIGHBOURS, len(rows)), largest=False).indices)
    return torch.cat(nearest)


def _backed_by_neighbours(
    doubted: Tensor, neighbours: Tensor, labels: Tensor, suggested: Tensor
) -> Tensor:
    """Return a mask of the doubted rows whose neighbours speak for their label.

    Wrong labels are scattered over their class. Where rows with the same given and suggested class lie together far
    more often than that explains, the label follows the features in a way that the head has not learned.
    """
    pairs = suggested * len(labels.bincount()) + labels
    _, pairs, pair_sizes = pairs.unique(return_inverse=True, return_counts=True)
    own_pair = pairs[doubted]
    own_class = suggested[doubted]
    fellows = (pairs[neighbours] == own_pair[:, None]).sum(1)
    classmates = (suggested[neighbours] == own_class[:, None]).sum(1)
    by_chance = classmates * (pair_sizes[own_pair] - 1) / suggested.bincount()[own_class]
    found, expected = (own_pair.bincount(counts)[own_pair] for counts in (fellows, by_chance))
    # Neighbours are mostly mutual, which doubles the variance of their count.
    lie_together = (found > 2 * expected) & (found > expected + 3 * (2 * expected + 1).sqrt())
    return lie_together & (labels[neighbours] == labels[doubted, None]).any(1)


def _all_rows(data: AuditData) -> tuple[Outputs, Tensor]:
    """Return the rows of all splits together, and each row's split. Without a head, the logits serve as features."""
    splits = [split.outputs for split in data.splits.values()]
    features = []
    units = []
    start = 0  # no unit is shared between splits
    for outputs in splits:
        values = outputs.logits if data.no_head else outputs.features
        assert values is not None
        features.append(values.float())
        own = outputs.targets.units
        units.append(start + (torch.arange(len(outputs)) if own is None else own))
        start += len(outputs)
    labels = torch.cat([outputs.labels for outputs in splits])
    targets = Targets(data.classes.task, labels, units=torch.cat(units))
    rows = Outputs.of(targets, features=torch.cat(features).nan_to_num_(neginf=-100))
    return rows, torch.repeat_interleave(torch.tensor([*map(len, splits)]))
