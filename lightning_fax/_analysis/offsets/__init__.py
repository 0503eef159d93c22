"""Offsets: one number a class, added to the logits, and chosen for an objective."""

import torch
from torch import Tensor

from lightning_fax._analysis.offsets.descent import descend
from lightning_fax._analysis.offsets.moves import Moves
from lightning_fax._analysis.offsets.rows import Rows
from lightning_fax.objectives._base import TOLERANCE, Objective

_FOLDS = 4


def search_offsets(objective: Objective, logits: Tensor, labels: Tensor, groups: Tensor | None = None) -> Tensor:
    """Return the K offsets with the least violation on these rows, and then the highest value.

    They are zeros unless they do better than zeros. With two classes, every threshold is tried, and the first offset
    is 0. With more, a gradient search is followed by moves of one offset at a time. A class with no rows is not moved.

    Args:
        objective: A bound objective.
        logits: N by K.
        labels: N class indices.
        groups: N group indices, or None.
    """
    with torch.inference_mode(False), torch.no_grad():
        return _search(Rows.of(objective, logits, labels, groups))


def useful_offsets(objective: Objective, logits: Tensor, labels: Tensor, groups: Tensor | None = None) -> Tensor:
    """The same, but zeros unless a floor needs the offsets, or they gain on rows that their search did not see."""
    with torch.inference_mode(False), torch.no_grad():
        rows = Rows.of(objective, logits, labels, groups)
        offsets = _search(rows)
        if not offsets.any():
            return offsets
        violation, value = rows.rank_key(rows.predict(0 * offsets))
        if rows.rank_key(rows.predict(offsets))[0] < violation - TOLERANCE:
            return offsets
        # The cross-fitted violation is left aside: for a floor that is just met, it is chance.
        predicted, folds = torch.empty_like(rows.cells), _folds(rows.cells)
        for held_out in (folds == fold for fold in range(min(_FOLDS, len(folds)))):
            predicted[held_out] = rows.some(held_out).predict(_search(rows.some(~held_out)))
        return offsets if rows.rank_key(predicted)[1] > value + TOLERANCE else torch.zeros_like(offsets)


def _search(rows: Rows) -> Tensor:
    zeros = best = torch.zeros(rows.size, dtype=rows.logits.dtype)
    if rows.support().sum(0).count_nonzero() < 2:
        return zeros
    rank_key = rows.rank_key(rows.predict(zeros))
    starts = [(zeros, [1])] if rows.size == 2 else _starts(rows)
    for start, order in starts:
        found = Moves(rows, start).run(order).to(zeros)
        violation, value = reached = rows.rank_key(rows.predict(found))
        if violation < rank_key[0] - TOLERANCE or (violation < rank_key[0] + TOLERANCE and value > rank_key[1] + 1e-12):
            best, rank_key = found, reached
        if best is not zeros and rank_key[0] < TOLERANCE:
            break
    return best


def _starts(rows: Rows) -> list[tuple[Tensor, list[int]]]:
    """Return where to start moving offsets, each with the classes to move, the most promising first."""
    present = rows.support().sum(0) > 0
    start, urgency = descend(rows, present)
    order = [k for k in urgency.argsort(descending=True, stable=True).tolist() if present[k]]
    return [(start, order), (0 * start, order)] if start.any() else [(start, order)]


def _folds(cells: Tensor) -> Tensor:
    """Deal each cell's rows out in turn, in an order that is random but always the same."""
    shuffled = torch.randperm(len(cells), generator=torch.Generator().manual_seed(0))
    return shuffled[cells[shuffled].argsort(stable=True)].argsort() % _FOLDS
