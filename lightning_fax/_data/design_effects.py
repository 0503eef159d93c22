"""How many rows count as one independent sample, where a patient, a user or a day has several.

``units`` gives each row's patient as an integer. The number of rows that count as one is Kish's design effect.
"""

import torch
from torch import Tensor

from lightning_fax._data.groups import Overlap
from lightning_fax._util.rates import ratio
from lightning_fax.objectives._classes import DesignEffects


def largest_effects(
    labels: Tensor,
    units: Tensor,
    groups: Tensor | None,
    shape: tuple[int, int],
    overlap: Overlap | None,
) -> DesignEffects:
    """Return the design effects if each unit's rows were all right or all wrong together.

    These hold for any predictions, so a search cannot gain by making a unit's rows disagree. ``shape`` is G by K.
    """
    if labels.ndim == 2:
        effects = _by_flag(labels == 1, units, groups, shape, overlap)
        return DesignEffects(
            effects[:1], effects[1:], 1.0, float(design_effect(0 * units, units, 1))
        )
    effects = _by_scope(labels, units, groups, shape, overlap)
    whole, in_class = (
        values.unique(return_counts=True)[1] for values in (units, units * shape[1] + labels)
    )
    return DesignEffects(effects[:1], effects[1:], float((whole**2).sum() / (in_class**2).sum()))


def observed_effects(
    labels: Tensor,
    predicted: Tensor,
    units: Tensor,
    groups: Tensor | None,
    shape: tuple[int, int],
    overlap: Overlap | None,
) -> Tensor:
    """Return the design effects of each recall and each precision: 2 by (all rows, then each group) by K."""
    if labels.ndim == 2:
        counted = (labels == 1, (predicted == 1) & (labels >= 0))
        return torch.stack(
            [
                _by_flag(flags, units, groups, shape, overlap, labels == predicted)
                for flags in counted
            ]
        )
    correct = (labels == predicted).double()
    return torch.stack(
        [
            _by_scope(classes, units, groups, shape, overlap, correct)
            for classes in (labels, predicted)
        ]
    )


def design_effect(bins: Tensor, units: Tensor, size: int, correct: Tensor | None = None) -> Tensor:
    """Return the design effect of a rate within each of ``size`` bins. Without ``correct``, it is the largest one."""
    pairs, pair_of_row = (units * size + bins).unique(return_inverse=True)
    rows, bin_of_pair = pair_of_row.bincount().double(), pairs % size

    def total(values: Tensor) -> Tensor:
        return bin_of_pair.bincount(values, size)

    largest = ratio(total(rows**2), total(rows)).clamp_min(1)
    if correct is None:
        return largest
    hits = pair_of_row.bincount(correct)
    rate = ratio(total(hits), total(rows))
    # A few errors cannot show whether errors come together, so add one unit that is all right and one all wrong.
    added = largest * (rate**2 + (1 - rate) ** 2)
    between_units = total((hits - rate[bin_of_pair] * rows) ** 2) + added * largest
    return (
        (between_units / (total(rows) * rate * (1 - rate) + added)).clamp_min(1).minimum(largest)
    )


def _by_flag(
    flags: Tensor,
    units: Tensor,
    groups: Tensor | None,
    shape: tuple[int, int],
    overlap: Overlap | None,
    correct: Tensor | None = None,
) -> Tensor:
    """Return ``_by_scope`` for several labels a sample, where each flag that is set counts as a row of its label."""
    rows, labels = flags.nonzero().T
    outcomes = None if correct is None else correct[rows, labels].double()
    return _by_scope(
        labels, units[rows], None if groups is None else groups[rows], shape, overlap, outcomes
    )


def _by_scope(
    classes: Tensor,
    units: Tensor,
    groups: Tensor | None,
    shape: tuple[int, int],
    overlap: Overlap | None,
    correct: Tensor | None = None,
) -> Tensor:
    """Return each class's design effect over all rows, and then within each of the user's groups."""
    (num_groups, size), pooled = shape, design_effect(classes, units, shape[1], correct)[None]
    if groups is None:
        return pooled
    rows = torch.arange(len(classes))
    if overlap:
        (groups, rows), num_groups = overlap.members[:, groups].nonzero().T, len(overlap.names)
    outcomes = None if correct is None else correct[rows]
    within = design_effect(groups * size + classes[rows], units[rows], num_groups * size, outcomes)
    return torch.cat([pooled, within.view(-1, size)])
