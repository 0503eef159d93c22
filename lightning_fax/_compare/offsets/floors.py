"""Meeting constraints with the fewest and smallest offsets, and without giving up other classes."""

import math

import torch
from torch import Tensor

from lightning_fax._compare.offsets.moves import Moves
from lightning_fax._compare.offsets.rows import Rows
from lightning_fax._data.tally import Tally
from lightning_fax.objectives._gradient import gradient_of

_KEPT_RECALLS = (
    0.05,
    0.1,
    0.15,
    0.2,
    0.27,
    0.35,
)  # a class is raised to each in turn, but never above where it was


def meet_floors(rows: Rows, offsets: Tensor) -> Tensor:
    """Move only the classes whose constraints are broken, each no further than it must. That may not be enough."""
    if rows.meets_floors(offsets):
        return offsets
    moves, order = Moves(rows, offsets, smallest=True), list[int]()
    while added := [k for k in _classes_in_violation(rows, offsets) if k not in order]:
        order += added
        if rows.meets_floors(offsets := moves.run(order)):
            break
    return offsets


def noise_of(value: float, labels: Tensor, units: Tensor | None) -> float:
    """Return the standard error of a difference between two rates near one half, such as 0.018 with 1,500 samples."""
    return max(1, abs(value)) / math.sqrt(2 * len(labels if units is None else units.unique()))


def keep_classes(
    rows: Rows, offsets: Tensor, recall_before: Tensor, units: Tensor | None
) -> Tensor:
    """Raise the classes that the offsets give up, step by step, while the constraints hold and the cost is noise."""
    labels, (violation, value) = rows.labels, rows.rank_key(offsets)
    noise = noise_of(value, labels, units)
    sizes, predicted = labels.bincount(minlength=rows.size), rows.predict(offsets)
    for level in _KEPT_RECALLS:
        least = (recall_before.nan_to_num().clamp_max(level) * sizes).round().long()
        (lost,) = (labels[predicted == labels].bincount(minlength=rows.size) < least).nonzero().T
        if len(lost) == 0:
            continue
        raised = offsets.clone()
        for k in lost.tolist():
            logits = rows.logits[labels == k] + offsets
            behind = (logits.amax(1) - logits[:, k]).sort().values
            raised[k] += 1.02 * behind[least[k] - 1].nan_to_num(posinf=0)
        raised = meet_floors(rows, raised)
        new_violation, new_value = rows.rank_key(raised)
        if new_violation < violation or new_value < value - noise:
            break
        offsets, predicted = raised, rows.predict(raised)
    return offsets


def _classes_in_violation(rows: Rows, offsets: Tensor) -> list[int]:
    """Return the classes for which one more correct prediction would change the violation."""
    tally = rows.tally(offsets)
    with torch.enable_grad():
        more = torch.zeros_like(tally.hits, requires_grad=True)
        matrices = None if tally.matrices is None else tally.matrices + more.diag_embed()
        tally = Tally(tally.hits + more, tally.support, tally.predicted + more, matrices)
        gradient = gradient_of(lambda: rows.merit("violation", tally), more)
    return [] if gradient is None else [k for k in rows.present_classes if gradient[:, k].any()]
