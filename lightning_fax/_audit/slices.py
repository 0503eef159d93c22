"""Finding named subsets of a class on which the model fails more often than chance explains."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_fax._audit.findings import Slice
from lightning_fax._audit.inputs import Attribute
from lightning_fax._util import draws, rates

FALSE_DISCOVERY_RATE = 0.05
_FEWEST = 5  # samples of the class, both inside a slice and outside it
_LEAST_GAP = 0.05  # with much data, a difference can be certain and still too small to act on
_OVERLAP = 0.6  # a slice repeats an earlier one if this share of its mistakes lie in that one
_MOST = 30
_TAIL_TERMS = 600  # over ten standard deviations of a count among 50,000 rows


class FoundSlice(NamedTuple):
    slice: Slice
    attribute: Attribute
    mistakes: Tensor  # its wrongly predicted rows


def find_slices(
    attributes: Sequence[Attribute], labels: Tensor, is_wrong: Tensor, units: Tensor | None
) -> tuple[list[FoundSlice], int]:
    """Return the slices with the largest effect first, and the number that were tested.

    Each attribute is tested within each class by Fisher's exact test, with Benjamini and Hochberg's correction. Rows
    of one patient or user are not independent, so with ``units`` the test counts one row of each unit and class.
    With several labels a sample, ``is_wrong`` has a column for each, and the classes are having and lacking each.
    """
    if not attributes:
        return [], 0
    members = torch.stack([attribute.members for attribute in attributes])
    if labels.ndim == 2:
        by_class, is_wrong = torch.cat([labels.T == 1, labels.T == 0]), is_wrong.T.repeat(2, 1)
        counted = (
            by_class
            if units is None
            else torch.stack([_one_of_each(units, row.long()) for row in by_class])
        )
    else:
        by_class = labels == torch.arange(int(labels.max()) + 1)[:, None]
        counted, is_wrong = (
            by_class if units is None else _one_of_each(units, labels),
            is_wrong.expand_as(by_class),
        )
    tested = _counts(members, by_class & counted, is_wrong)
    which, classes = ((tested[0] >= _FEWEST) & (tested[2] - tested[0] >= _FEWEST)).nonzero().T
    q_values = adjusted(fisher(*tested[:, which, classes]))
    size, wrong, total, all_wrong = _counts(members, by_class, is_wrong)[:, which, classes]
    inside, elsewhere = wrong / size, (all_wrong - wrong) / (total - size)
    certain_gap = (
        rates.wilson(inside, size, 0.95)[:, 0] - rates.wilson(elsewhere, total - size, 0.95)[:, 1]
    )
    (found,) = (
        ((q_values <= FALSE_DISCOVERY_RATE) & (inside - elsewhere >= _LEAST_GAP)).nonzero().T
    )
    slices: list[FoundSlice] = []
    for test in found[certain_gap[found].argsort(descending=True, stable=True)].tolist():
        attribute, label = attributes[which[test]], int(classes[test])
        (mistakes,) = (attribute.members & is_wrong[label] & by_class[label]).nonzero().T
        of_class = (earlier for earlier in slices if earlier.slice.label == label)
        if attribute.is_group or not any(
            _repeats(attribute, mistakes, earlier) for earlier in of_class
        ):
            figures = (float(values[test]) for values in (inside, elsewhere, q_values))
            one = Slice(
                attribute.name, label, int(size[test]), *figures, is_group=attribute.is_group
            )  # type: ignore[misc, arg-type]
            slices.append(FoundSlice(one, attribute, mistakes))
        if len(slices) == _MOST:
            break
    return slices, len(q_values)


def fisher(size: Tensor, wrong: Tensor, total: Tensor, all_wrong: Tensor) -> Tensor:
    """Return the chance of at least ``wrong`` mistakes in ``size`` rows drawn from ``total`` with ``all_wrong``.

    Where ``wrong`` is not above its expectation, 1 is returned in its place.
    """

    def log_choose(n: Tensor, k: Tensor) -> Tensor:
        return (
            (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()
        )  # minus infinity where k > n

    chances = torch.ones_like(size)
    for tests in (wrong * total > size * all_wrong).nonzero()[:, 0].split(2048):
        drawn, least, rows, marked = (
            values[tests, None] for values in (size, wrong, total, all_wrong)
        )
        counts = least + torch.arange(min(_TAIL_TERMS, int(size.max()) + 1) if len(tests) else 0)
        terms = (
            log_choose(marked, counts)
            + log_choose(rows - marked, drawn - counts)
            - log_choose(rows, drawn)
        )
        chances[tests] = terms.exp().sum(1)
    return chances


def adjusted(p_values: Tensor) -> Tensor:
    """Return Benjamini and Hochberg's adjusted p-values."""
    ordered, order = p_values.sort()
    scaled = ordered * len(ordered) / torch.arange(1, len(ordered) + 1)
    return scaled.flip(0).cummin(0).values.flip(0).clamp_max(1)[order.argsort()]


def _counts(members: Tensor, by_class: Tensor, is_wrong: Tensor) -> Tensor:
    """Return, by attribute and class: the rows that have it, their mistakes, all rows, and all mistakes."""
    tables = by_class, by_class & is_wrong
    size, wrong = (
        torch.stack([members[:, rows].count_nonzero(1) for rows in table], 1) for table in tables
    )
    total, all_wrong = (table.count_nonzero(1) for table in tables)
    return torch.stack(torch.broadcast_tensors(size, wrong, total, all_wrong)).double()


def _one_of_each(units: Tensor, labels: Tensor) -> Tensor:
    cells = (units * (int(labels.max()) + 1) + labels).unique(return_inverse=True)[1]
    ranks = torch.randperm(len(cells), generator=draws.generator("slices"))
    return ranks == torch.zeros_like(ranks).scatter_reduce(0, cells, ranks, "amax")[cells]


def _repeats(attribute: Attribute, mistakes: Tensor, earlier: FoundSlice) -> bool:
    """Two ranges of one column tell the same story as soon as they share a mistake."""
    shared = int(torch.isin(mistakes, earlier.mistakes).sum())
    is_same_column = bool(attribute.marked) and attribute.marked == earlier.attribute.marked
    return shared >= (1 if is_same_column else _OVERLAP * len(mistakes))
