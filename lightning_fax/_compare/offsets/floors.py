"""Meeting constraints with the fewest and smallest offsets, and without giving up other classes."""

import math

import torch
from torch import Tensor

from lightning_fax._compare.offsets.moves import Moves
from lightning_fax._compare.offsets.space import SearchSpace
from lightning_fax._data.tally import Tally
from lightning_fax._data.targets import Targets
from lightning_fax.objectives._gradient import gradient_of

# A class is raised to each of these in turn, but never above where it was.
_KEPT_RECALLS = (0.05, 0.1, 0.15, 0.2, 0.27, 0.35)


def meet_floors(space: SearchSpace, offsets: Tensor) -> Tensor:
    """Move only the classes whose constraints are broken, each no further than it must. That may not be enough."""
    if space.meets_floors(offsets):
        return offsets
    moves = Moves(space, offsets, smallest=True)
    order: list[int] = []
    # Moving one class may break the constraint of another, which then moves too.
    while added := [k for k in _classes_in_violation(space, offsets) if k not in order]:
        order += added
        offsets = moves.run(order)
        if space.meets_floors(offsets):
            break
    return offsets


def noise_of(value: float, targets: Targets) -> float:
    """Return the standard error of a difference between two rates near one half, such as 0.018 with 1,500 samples."""
    return max(1, abs(value)) / math.sqrt(2 * targets.independent_samples)


def keep_classes(space: SearchSpace, offsets: Tensor, recall_before: Tensor) -> Tensor:
    """Raise the classes that the offsets give up, step by step, while the constraints hold and the cost is noise."""
    labels = space.targets.labels
    sizes = labels.bincount(minlength=space.size)
    slack, value = space.rank_key(offsets)
    least_value = value - noise_of(value, space.targets)
    predicted = space.predict(offsets)
    for level in _KEPT_RECALLS:
        least_hits = (recall_before.nan_to_num().clamp_max(level) * sizes).round().long()
        hits = labels[predicted == labels].bincount(minlength=space.size)
        lost = (hits < least_hits).nonzero()[:, 0].tolist()
        if not lost:
            continue
        raised = offsets.clone()
        for k in lost:
            logits = space.logits[labels == k].cpu() + offsets
            behind = (logits.amax(1) - logits[:, k]).sort().values
            raised[k] += 1.02 * behind[least_hits[k] - 1].nan_to_num(posinf=0)
        raised = meet_floors(space, raised)
        new_slack, new_value = space.rank_key(raised)
        if new_slack < slack or new_value < least_value:
            break
        offsets = raised
        predicted = space.predict(offsets)
    return offsets


def _classes_in_violation(space: SearchSpace, offsets: Tensor) -> list[int]:
    """Return the classes for which one more correct prediction would change the violation."""
    now = space.tally(offsets)

    def slack_with(hits: Tensor) -> Tensor:
        matrices = None if now.matrices is None else now.matrices + hits.diag_embed()
        return space.slack(Tally(now.hits + hits, now.support, now.predicted + hits, matrices))

    gradient = gradient_of(slack_with, torch.zeros_like(now.hits))
    return [] if gradient is None else [k for k in space.present_classes if gradient[:, k].any()]
