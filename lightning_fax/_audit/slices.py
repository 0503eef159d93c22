"""Finding named subsets of a class on which the model fails more often than chance explains."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lightning_fax._audit.findings import Slice
from lightning_fax._audit.inputs import Attribute
from lightning_fax._audit.reading import AuditData, AuditedSplit
from lightning_fax._util import draws, rates

_FALSE_DISCOVERY_RATE = 0.05
_FEWEST = 5  # samples of the class, both inside a slice and outside it
_LEAST_GAP = 0.05  # with much data, a difference can be certain and still too small to act on
_OVERLAP = 0.6  # a slice repeats an earlier one if this share of its mistakes lie in that one
_MOST = 30  # apart from groups, which are all listed
_BLOCK = 2**22  # attributes times rows that are counted at a time
_ILLUSTRATED = 3  # the first slices have examples
_EXAMPLES = 4


@dataclass(frozen=True)
class FoundSlice:
    """A slice, with the word or the column that it is about and its wrongly predicted rows."""

    slice: Slice
    marked: tuple[str, ...]
    mistakes: Tensor

    def repeats(self, earlier: "FoundSlice") -> bool:
        """Return whether an earlier slice already tells of these mistakes. A group is always listed."""
        if self.slice.is_group or self.slice.label != earlier.slice.label:
            return False
        shared = int(torch.isin(self.mistakes, earlier.mistakes).sum())
        # Two ranges of one column tell the same story as soon as they share a mistake.
        if self.marked and self.marked == earlier.marked:
            return shared > 0
        return shared >= _OVERLAP * len(self.mistakes)


def check_slices(data: AuditData) -> list[Slice]:
    """Return the failing slices of the validation data, with examples of their mistakes."""
    split = data.splits["validation"]
    outputs = split.outputs
    assert outputs.logits is not None
    predicted = outputs.task.predict(outputs.logits)
    by_class = data.classes.members(outputs.labels)
    is_wrong = by_class & ~data.classes.members(predicted)
    attributes = _attributes(data, split)
    found, tested = find_slices(attributes, by_class, is_wrong, outputs.targets.units)
    data.tried.append(
        f"Slices: {tested:,} subsets of a class, on the validation data's "
        f"{int(is_wrong.count_nonzero()):,} mistakes."
    )

    slices = [one.slice for one in found]
    for rank, one in enumerate(found[:_ILLUSTRATED]):
        examples = []
        for row in one.mistakes[:_EXAMPLES].tolist():
            caption = f"taken for {data.classes.describe(predicted[row])}"
            if example := data.example(split, row, caption):
                examples.append(replace(example, marked=one.marked))
        slices[rank] = replace(one.slice, examples=tuple(examples))
    return slices


def find_slices(
    attributes: Iterable[Attribute], by_class: Tensor, is_wrong: Tensor, units: Tensor | None
) -> tuple[list[FoundSlice], int]:
    """Return the slices with the largest effect first, and the number that were tested.

    Each attribute is tested within each class by Fisher's exact test, with Benjamini and Hochberg's correction.

    Args:
        attributes: The ways to slice the rows.
        by_class: A table of classes by rows: whether the row is of the class.
        is_wrong: A table of the same shape: whether the row is of the class, and was not predicted so.
        units: Each row's patient or user. Their rows are not independent, so a test counts only one of each.
    """
    from scipy import stats

    counted = by_class if units is None else _one_row_of_each_unit(by_class, units)
    packed, tests = _count_tests(attributes, counted, by_class, is_wrong)
    which, classes = tests[:2].long()
    size, wrong, total, all_wrong = tests[2:6]
    # The one-sided test: the chance of at least so many mistakes among rows drawn at random.
    p_values = stats.hypergeom.sf(wrong - 1, total, all_wrong, size)
    q_values = torch.as_tensor(stats.false_discovery_control(p_values))

    # The error rates are those of all rows.
    size, wrong, total, all_wrong = tests[6:]
    inside = wrong / size
    elsewhere = (all_wrong - wrong) / (total - size)
    at_least = rates.wilson(inside, size, 0.95)[:, 0]
    at_most = rates.wilson(elsewhere, total - size, 0.95)[:, 1]
    order = (at_least - at_most).argsort(descending=True, stable=True)
    is_found = (q_values <= _FALSE_DISCOVERY_RATE) & (inside - elsewhere >= _LEAST_GAP)

    slices: list[FoundSlice] = []
    for test in order[is_found[order]].tolist():
        attribute = packed[which[test]]
        if len(slices) >= _MOST and not attribute.is_group:
            continue
        finding = Slice(
            name=attribute.name,
            label=int(classes[test]),
            size=int(size[test]),
            error_rate=float(inside[test]),
            error_rate_elsewhere=float(elsewhere[test]),
            q_value=float(q_values[test]),
            is_group=attribute.is_group,
        )
        members = np.unpackbits(attribute.members.numpy(), count=by_class.shape[1])
        mistakes = (torch.from_numpy(members) & is_wrong[finding.label]).nonzero()[:, 0]
        found = FoundSlice(finding, attribute.marked, mistakes)
        if not any(map(found.repeats, slices)):
            slices.append(found)
    return slices, len(q_values)


def _attributes(data: AuditData, split: AuditedSplit) -> Iterator[Attribute]:
    groups = split.outputs.targets.groups
    if groups is not None:
        for name, members in groups.masks():
            yield Attribute(f"the group {name}", members, is_group=True)
    for field in data.inputs:
        yield from field.attributes(data.descriptions[field], split.files)


def _count_tests(
    attributes: Iterable[Attribute], counted: Tensor, by_class: Tensor, is_wrong: Tensor
) -> tuple[list[Attribute], Tensor]:
    """Return the attributes with their masks packed into bits, and a column for each test that has enough rows.

    A column holds the attribute, the class, the four ``_counts`` of the counted rows, and those of all rows. The masks
    of a wide table's attributes would take several times its memory, so they are counted a block at a time.
    """
    remaining = iter(attributes)
    packed: list[Attribute] = []
    tests = [torch.zeros(10, 0, dtype=torch.float64)]
    while block := list(itertools.islice(remaining, 1 + _BLOCK // by_class.shape[1])):
        members = torch.stack([attribute.members for attribute in block])
        counts = _counts(members, counted, is_wrong)
        of_all = counts if counted is by_class else _counts(members, by_class, is_wrong)
        size, _, total, _ = counts
        which, classes = ((size >= _FEWEST) & (total - size >= _FEWEST)).nonzero().T
        columns = torch.cat([counts, of_all])[:, which, classes]
        tests.append(torch.vstack([len(packed) + which, classes, columns]))
        bits = torch.from_numpy(np.packbits(members.numpy(), axis=1))
        packed += [replace(one, members=row) for one, row in zip(block, bits, strict=True)]
    return packed, torch.cat(tests, 1)


def _counts(members: Tensor, by_class: Tensor, is_wrong: Tensor) -> Tensor:
    """Return, by attribute and class: the rows that have it, their mistakes, all rows, and all mistakes."""
    tables = by_class, by_class & is_wrong
    size, wrong = (
        torch.stack([members[:, rows].count_nonzero(1) for rows in table], 1) for table in tables
    )
    total, all_wrong = (table.count_nonzero(1) for table in tables)
    return torch.stack(torch.broadcast_tensors(size, wrong, total, all_wrong)).double()


def _one_row_of_each_unit(by_class: Tensor, units: Tensor) -> Tensor:
    """Return ``by_class`` with only one row, chosen at random, for each unit within each class."""
    classes, rows = by_class.nonzero().T
    _, cells = (units[rows] * len(by_class) + classes).unique(return_inverse=True)
    ranks = torch.randperm(len(units), generator=draws.generator("slices"))[rows]
    highest = torch.zeros_like(ranks).scatter_reduce(0, cells, ranks, "amax")
    return by_class.index_put((classes, rows), ranks == highest[cells])
