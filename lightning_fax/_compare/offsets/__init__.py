"""Offsets: one number a class, added to the logits, and chosen for an objective."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fax._compare.offsets.descent import calibrate, descend
from lightning_fax._compare.offsets.floors import keep_classes, meet_floors
from lightning_fax._compare.offsets.moves import Moves
from lightning_fax._compare.offsets.space import SearchSpace
from lightning_fax._data.outputs import Outputs
from lightning_fax._data.targets import dealing_order
from lightning_fax._model.head import Head
from lightning_fax.objectives._base import BoundObjective

_PLENTY = 200  # rows a class, as a harmonic mean, from which offsets need no shrinking


class Tuned(NamedTuple):
    """Offsets, and how much higher their value is on the rows that chose them than on unseen rows."""

    offsets: Tensor
    optimism: float = 0.0


@torch.inference_mode(False)
@torch.no_grad()
def search_offsets(
    objective: BoundObjective, outputs: Outputs, device: torch.device | str = "cpu"
) -> Tensor:
    """Return the K offsets with the least violation on these rows, and then the highest value. Nothing is shrunk.

    They are zeros unless they do better than zeros. With two classes, every threshold is tried, and the first offset
    is 0. With more, a gradient search is followed by moves of one offset at a time. A class with no rows is not moved.
    """
    return _search(SearchSpace.of(objective, outputs, device))


@torch.inference_mode(False)
@torch.no_grad()
def useful_offsets(
    objective: BoundObjective,
    outputs: Outputs,
    recall_before: Tensor,
    *,
    only_floors: bool = False,
    device: torch.device | str = "cpu",
) -> Tuned:
    """Return the offsets that can be trusted on new data.

    These are the smallest that meet the constraints, which may be zeros, unless offsets that are tuned for the
    objective do better on rows that their search did not see. No class is given up for a gain within the noise, nor
    for a margin that cannot be reached.

    Args:
        objective: What the offsets are for.
        outputs: The rows, with their logits.
        recall_before: Each class's recall without these offsets, such as under the untouched model.
        only_floors: Whether to meet the constraints only, and not try tuned offsets.
        device: Where to search. The offsets are returned on the host.
    """
    space = SearchSpace.of(objective, outputs, device)
    if len(space.present_classes) < 2:
        return Tuned(space.zeros)
    tuned = _useful(space, recall_before, only_floors)
    if objective.has_margins and not space.with_facts(in_search=False).meets_floors(tuned.offsets):
        return _useful(space.with_facts(with_margins=False), recall_before, only_floors)
    return tuned


def _useful(space: SearchSpace, recall_before: Tensor, only_floors: bool) -> Tuned:
    if space.size == 2 and not space.meets_floors(space.zeros):
        return Tuned(_search(space))
    tuned = None if only_floors else _tuned_on_halves(space)
    offsets, unseen_value = tuned or (meet_floors(space, space.zeros), None)
    if not space.meets_floors(offsets):
        offsets = max(offsets, _search(space), key=space.rank_key)
    if space.size > 2 and offsets.any():
        offsets = keep_classes(space, offsets, recall_before)
    if unseen_value is None:
        return Tuned(offsets)
    _, value = space.rank_key(offsets)
    return Tuned(offsets, max(0.0, value - unseen_value))


def correct_rounding(
    objective: BoundObjective,
    head: Head,
    measure: Callable[[Head], Outputs],
    recall_before: Tensor,
    pushes: int = 8,
    device: torch.device | str = "cpu",
) -> tuple[Head, Outputs]:
    """Push a head's offsets further where rounding, as in half precision, has undone a constraint that they just met.

    Args:
        objective: What the offsets are for.
        head: The head, with its offsets in its bias.
        measure: Returns the rows with the logits that the model really gives under a head.
        recall_before: As in ``useful_offsets``.
        pushes: How many pushes to measure. Each is twice as large as the one before.
        device: Where to search.

    Returns:
        The best head, which is ``head`` unless a push does better, and what ``measure`` returned for it.
    """

    def rank_key(measured: tuple[Head, Outputs]) -> tuple[float, float]:
        space = SearchSpace.of(objective, measured[1], device)
        return space.rank_key(space.zeros)

    best = head, measure(head)
    nudge, _ = useful_offsets(objective, best[1], recall_before, only_floors=True, device=device)
    if nudge.any():
        for power in range(pushes):
            pushed = head.shifted(2**power * nudge)
            best = max(best, (pushed, measure(pushed)), key=rank_key)
    return best


def _tuned_on_halves(space: SearchSpace) -> tuple[Tensor, float] | None:
    """Tune offsets on each half of the rows, and try them on the other.

    Returns:
        The mean of the two, and their value on the halves that they had not seen. It is None if they gain nothing.
    """
    sizes = space.targets.labels.bincount()[space.present_classes]
    has_plenty = bool(1 / (1 / sizes).mean() >= _PLENTY)
    halves = dealing_order(space.cells, space.targets.units) % 2
    first = space[halves == 0]
    second = space[halves == 1]
    if len(first.present_classes) < 2 or len(second.present_classes) < 2:
        return None
    of_first = _shrunk(first, has_plenty)
    of_second = _shrunk(second, has_plenty)

    # Meet the constraints on the rows that score, with and without tuning. Otherwise the offsets
    # that break them would win.
    crossed = torch.stack([meet_floors(first, of_second), meet_floors(second, of_first)])
    unseen = space.shifted(crossed.to(space.logits)[halves])
    landing = meet_floors(unseen, space.zeros)
    untuned = meet_floors(space, space.zeros)
    # The surrogate of a minimum over many classes is far less noisy than the minimum.
    if unseen.rank_key(landing, by_surrogate=True) <= space.rank_key(untuned, by_surrogate=True):
        return None

    offsets = meet_floors(space, (of_first + of_second) / 2)
    if has_plenty:
        offsets = Moves(space, offsets).run(space.movable_classes)
    _, unseen_value = unseen.rank_key(landing)
    return offsets, unseen_value


def _shrunk(space: SearchSpace, has_plenty: bool) -> Tensor:
    """Start from calibrated offsets. Go halfway to the best for the objective, or all the way with plenty of rows."""
    start = calibrate(space)
    is_binary = space.size == 2
    step = space.zeros if is_binary else descend(space.shifted(start), rough=True)[0]
    if not step.any():
        step = Moves(space, start).run(space.movable_classes) - start
    goes_all_the_way = has_plenty or (is_binary and space.objective.has_requirements)
    offsets = start + (step if goes_all_the_way else step / 2)
    return offsets - offsets[0] if is_binary else offsets


def _search(space: SearchSpace) -> Tensor:
    best = space.zeros
    if len(space.present_classes) < 2:
        return best
    starts = [space.zeros]
    order = space.movable_classes
    if space.size > 2:
        descended, urgency = descend(space)
        order = sorted(order, key=lambda k: -urgency[k])
        if descended.any():
            starts.insert(0, descended)
    for start in starts:
        best = max(best, Moves(space, start).run(order), key=space.rank_key)
        if best.any() and space.meets_floors(best):
            break
    return best
