"""How many rows count as one independent sample, where a patient, a user or a day has several.

That number is Kish's design effect.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fax._data.targets import Targets
from lightning_fax._util.rates import ratio


class DesignEffects(NamedTuple):
    """The design effects that a confidence bound must allow for.

    Attributes:
        by_class: 1 by K, over all groups.
        by_cell: G by K, within each of the user's groups.
        across_classes: A further factor for values that span classes, where a patient has rows of several.
        negatives: With several labels a sample, the effect among the rows that lack a label.
    """

    by_class: Tensor
    by_cell: Tensor
    across_classes: float = 1.0
    negatives: float = 1.0


def largest_effects(targets: Targets) -> DesignEffects | None:
    """Return the design effects if each unit's rows were all right or all wrong together, or None without units.

    These hold for any predictions, so a search cannot gain by making a unit's rows disagree.
    """
    task, units = targets.task, targets.units
    if units is None:
        return None
    rows, classes = task.occurrences(targets.labels)
    effects = _by_scope(targets, rows, classes)
    whole = units.unique(return_counts=True)[1].square().sum()
    in_class = (units[rows] * task.num_classes + classes).unique(return_counts=True)[1]
    return task.choose(
        one_class=DesignEffects(effects[:1], effects[1:], float(whole / in_class.square().sum())),
        tags=DesignEffects(effects[:1], effects[1:], negatives=int(whole) / len(units)),
    )


def observed_effects(targets: Targets, predicted: Tensor) -> Tensor:
    """Return the design effects of recall, precision and accuracy: 3 by (all rows, then each group) by K.

    Accuracy has one effect for all classes, since a patient's errors go together across them too.
    """
    task = targets.task
    rows, classes = task.occurrences(targets.labels)
    found = task.at(predicted, rows, classes)
    of_recall = _by_scope(targets, rows, classes, found.double())

    rows, classes = task.occurrences(predicted)
    right = task.at(targets.labels, rows, classes)
    known = right >= 0
    of_precision = _by_scope(targets, rows[known], classes[known], right[known].double())

    rows = torch.arange(len(targets))
    all_right = (predicted == targets.labels) | (targets.labels < 0)
    all_right = all_right.reshape(len(rows), -1).all(1)
    of_accuracy = _by_scope(targets, rows, torch.zeros_like(rows), all_right.double())[:, :1]
    return torch.stack([of_recall, of_precision, of_accuracy.expand_as(of_recall)])


def design_effect(bins: Tensor, units: Tensor, size: int, correct: Tensor | None = None) -> Tensor:
    """Return the design effect of a rate within each of ``size`` bins. Without ``correct``, it is the largest one."""
    pairs, pair_of_row = (units * size + bins).unique(return_inverse=True)
    rows = pair_of_row.bincount().double()
    bin_of_pair = pairs % size

    def total(values: Tensor) -> Tensor:
        return bin_of_pair.bincount(values, size)

    largest = ratio(total(rows**2), total(rows)).clamp_min(1)
    if correct is None:
        return largest
    hits = pair_of_row.bincount(correct)
    rate = ratio(total(hits), total(rows))
    # A few errors cannot show whether errors come together. So add one unit that is all right, and
    # one that is all wrong.
    added = largest * (rate**2 + (1 - rate) ** 2)
    between_units = total((hits - rate[bin_of_pair] * rows) ** 2) + added * largest
    between_rows = total(rows) * rate * (1 - rate) + added
    return (between_units / between_rows).clamp_min(1).minimum(largest)


def _by_scope(
    targets: Targets, rows: Tensor, classes: Tensor, correct: Tensor | None = None
) -> Tensor:
    """Return each class's design effect over all rows, and then within each of the user's groups."""
    assert targets.units is not None
    size = targets.task.num_classes
    units = targets.units[rows]
    pooled = design_effect(classes, units, size, correct)[None]
    if targets.groups is None:
        return pooled
    places, groups = targets.groups.memberships(rows)
    within = design_effect(
        groups * size + classes[places],
        units[places],
        len(targets.groups.names) * size,
        None if correct is None else correct[places],
    )
    return torch.cat([pooled, within.view(-1, size)])
