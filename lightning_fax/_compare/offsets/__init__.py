"""Offsets: one number a class, added to the logits, and chosen for an objective."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fax._compare.offsets.descent import calibrate, descend
from lightning_fax._compare.offsets.floors import keep_classes, meet_floors
from lightning_fax._compare.offsets.moves import Moves
from lightning_fax._compare.offsets.rows import Rows
from lightning_fax._data.folds import dealing_order
from lightning_fax._data.splits import Split
from lightning_fax.objectives._base import Objective

_PLENTY = 200  # rows a class, as a harmonic mean, from which offsets need no shrinking


class Tuned(NamedTuple):
    """Offsets, and how much higher their value is on the rows that chose them than on unseen rows."""

    offsets: Tensor
    optimism: float = 0.0


@torch.inference_mode(False)
@torch.no_grad()
def search_offsets(
    objective: Objective, logits: Tensor, labels: Tensor, groups: Tensor | None = None
) -> Tensor:
    """Return the K offsets with the least violation on these rows, and then the highest value. Nothing is shrunk.

    They are zeros unless they do better than zeros. With two classes, every threshold is tried, and the first offset
    is 0. With more, a gradient search is followed by moves of one offset at a time. A class with no rows is not moved.

    Args:
        objective: A bound objective.
        logits: N by K.
        labels: N class indices.
        groups: N group indices, or None.
    """
    return _search(Rows.of(objective, logits, labels, groups))


@torch.inference_mode(False)
@torch.no_grad()
def useful_offsets(
    objective: Objective, split: Split, recall_before: Tensor, *, only_floors: bool = False
) -> Tuned:
    """Return the offsets that can be trusted on new data.

    These are the smallest that meet the constraints, which may be zeros, unless offsets that are tuned for the
    objective do better on rows that their search did not see. No class is given up for a gain within the noise.

    Args:
        objective: A bound objective.
        split: The logits, labels, groups and units of the rows.
        recall_before: Each class's recall without these offsets, such as under the untouched model.
        only_floors: Do not try tuned offsets.
    """
    assert split.logits is not None
    rows = Rows.of(objective, split.logits, split.labels, split.groups)
    if len(rows.present_classes) < 2:
        return Tuned(rows.zeros)
    if rows.size == 2 and not rows.meets_floors(rows.zeros):
        return Tuned(_search(rows))
    tuned = (
        None if only_floors else _tuned_on_halves(rows, dealing_order(rows.cells, split.units) % 2)
    )
    offsets = tuned[0] if tuned else meet_floors(rows, rows.zeros)
    if not rows.meets_floors(offsets):
        offsets = max(offsets, _search(rows), key=rows.rank_key)
    if rows.size > 2 and offsets.any():
        offsets = keep_classes(rows, offsets, recall_before, split.units)
    return Tuned(offsets, max(0.0, rows.rank_key(offsets)[1] - tuned[1]) if tuned else 0.0)


def _tuned_on_halves(rows: Rows, halves: Tensor) -> tuple[Tensor, float] | None:
    """Tune offsets on each half of the rows, and try them on the other. If they gain, return their mean and value."""
    plenty = bool(1 / (1 / rows.labels.bincount()[rows.present_classes]).mean() >= _PLENTY)
    parts = [rows.some(halves == half) for half in range(2)]
    if any(len(part.present_classes) < 2 for part in parts):
        return None
    found = [_shrunk(part, plenty) for part in parts]
    # Constraints are met on the rows that score, with and without tuning, or else the one that breaks them would win.
    crossed = torch.stack(
        [meet_floors(part, offsets) for part, offsets in zip(parts, found[::-1], strict=True)]
    )
    unseen = rows.shifted(crossed[halves])
    landing = meet_floors(unseen, rows.zeros)
    # The surrogate of a minimum over many classes is far less noisy than the minimum.
    if unseen.rank_key(landing, "surrogate") <= rows.rank_key(
        meet_floors(rows, rows.zeros), "surrogate"
    ):
        return None
    offsets = meet_floors(rows, (found[0] + found[1]) / 2)
    return Moves(rows, offsets).run(rows.movable_classes) if plenty else offsets, unseen.rank_key(
        landing
    )[1]


def _shrunk(rows: Rows, plenty: bool) -> Tensor:
    """Start from calibrated offsets. Go halfway to the best for the objective, or all the way with plenty of rows."""
    start = calibrate(rows)
    step = rows.zeros if rows.size == 2 else descend(rows.shifted(start), rough=True)[0]
    if not step.any():
        step = Moves(rows, start).run(rows.movable_classes) - start
    offsets = start + (
        step if plenty or (rows.size == 2 and rows.objective._has_floors) else step / 2
    )
    return offsets - offsets[0] if rows.size == 2 else offsets


def _search(rows: Rows) -> Tensor:
    if len(rows.present_classes) < 2:
        return rows.zeros
    best, starts, order = rows.zeros, [rows.zeros], rows.movable_classes
    if rows.size > 2:
        start, urgency = descend(rows)
        starts, order = (
            [start, *starts] if start.any() else starts,
            sorted(order, key=lambda k: -urgency[k]),
        )
    for start in starts:
        best = max(best, Moves(rows, start).run(order), key=rows.rank_key)
        if best.any() and rows.meets_floors(best):
            break
    return best
