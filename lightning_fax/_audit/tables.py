"""The audit of tables: inputs whose last dimension holds the columns."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_fax._audit.classes import spread_between_classes
from lightning_fax._audit.findings import Example, focus_config
from lightning_fax._audit.inputs import Attribute, Candidate, Inputs, cut_points
from lightning_fax._audit.swaps import Swaps
from lightning_fax._data.fields import Key, Layout

_SCREENED = 150  # columns whose pull is estimated from a few pairs
_SCREENING_PAIRS = 32
_MEASURED = 15  # the strongest of those, whose pull is then measured
_CATEGORIES = 12  # a column with at most this many values gets a slice for each
_SHOWN = 16  # columns in an example


class Table(Inputs):
    """Rows of numbers. A series of rows, of the shape (N, T, columns), is described by its mean row."""

    tried = "each column, with one-hot columns taken together"
    copy_distance = 0.0  # different people's rows may differ in one number only
    can_show = True

    def __init__(
        self, layout: Layout, key: Key | None, width: int, names: Sequence[str] | None = None
    ) -> None:
        super().__init__(layout, key)
        suffix = "" if key is None else f" of {key}"
        self.is_named = bool(names)
        self._names = names or [f"column {column}{suffix}" for column in range(width)]
        # The columns that go together. `candidates` finds the one-hot ones.
        self._groups = [[column] for column in range(width)]

    def accepts(self, batch: Any) -> bool:
        return self.values(batch).shape[-1] == len(self._names)

    def describe(self, batch: Any) -> Tensor:
        values = self.values(batch).float()
        return values.reshape(len(values), -1, values.shape[-1]).mean(1).cpu()

    def attributes(self, descriptions: list[Any], files: Sequence[str]) -> Iterator[Attribute]:
        for name, column in zip(self._names, torch.cat(descriptions).T, strict=True):
            for condition, members in _ranges(column):
                yield Attribute(f"{name} is {condition}", members, marked=(name,))

    def candidates(self, swaps: Swaps, notes: list[str]) -> list[Candidate]:
        if not self.is_named:
            notes.append(
                "The columns are shown by their numbers, from 0, since no column names were "
                "given. Name them with `column_names` (`--column_names` in the command)."
            )
        table = self.describe(swaps.pool).nan_to_num()
        self._groups = one_hot_groups(table)
        if len(self._groups) > _SCREENED:
            notes.append(
                f"Of {len(self._groups):,} columns, the {_SCREENED} most tied to the predictions "
                "were tried."
            )

        centred = table - table.mean(0)
        explained = spread_between_classes(centred, swaps.predicted).sum(0)
        ties = explained / (centred.square().sum(0) + 1e-12)
        most_tied = sorted(self._groups, key=lambda group: -float(ties[group].sum()))
        parts = [self._part(group) for group in most_tied[:_SCREENED]]
        if len(parts) > _MEASURED:
            pairs = swaps.pairs(_SCREENING_PAIRS, "search")
            # The most tied column stays, as it may give the label away without pulling.
            parts[1:] = sorted(parts[1:], key=lambda part: -swaps.pull(part.focus, pairs).value)
        return parts[:_MEASURED]

    def example(self, batch: Any, caption: str, part: Candidate | None = None) -> Example:
        row = self.describe(batch)[0]
        columns = part.argument("columns") if part else None
        groups = [columns] if columns else self._groups[:_SHOWN]
        lines = [self._value_in_words(row, group) for group in groups]
        if part is None and len(self._groups) > _SHOWN:
            lines.append("…")
        return Example(caption, text="\n".join(lines))

    def _value_in_words(self, row: Tensor, group: list[int]) -> str:
        """Return a column with its value. Of named one-hot columns, return only the name of the one that is set."""
        column = group[int(row[group].argmax())]
        if self.is_named and row[column] > row[group].min():
            return self._names[column]
        return f"{self._names[column]} = {_number(row[column])}"

    def _part(self, group: list[int]) -> Candidate:
        config = focus_config("Hide", columns=group, key=self.key)
        usual_pull = max(0.3, 1.5 / len(self._groups))
        name = self._part_name(group)
        return Candidate(
            name, config, usual_pull, summary=lambda batch: self.describe(batch)[:, group]
        )

    def _part_name(self, group: list[int]) -> str:
        names = [self._names[column] for column in group]
        if len(names) == 1:
            return f"the column {names[0]}" if self.is_named else names[0]
        # The stem of "ward_x" and "ward_y" is "ward".
        start = os.path.commonprefix(names)  # noqa: RUF071 (these are not paths)
        stem = re.sub(r"[ _=:.-][^ _=:.-]*$", "", start)
        if self.is_named and stem:
            return f"the one-hot columns of {stem}"
        return f"the one-hot columns from {names[0]} to {names[-1]}"


def one_hot_groups(table: Tensor) -> list[list[int]]:
    """Group neighbouring two-valued columns of which no row has two set. Every other column stands alone."""
    low, high = table.aminmax(dim=0)
    is_set = table > low
    is_two_valued = ((table == low) | (table == high)).all(0)

    runs: list[list[int]] = []
    covered = None  # the rows that have a column of the last run set, while that run may grow
    for column, flags in enumerate(is_set.T):
        if covered is not None and is_two_valued[column] and not (covered & flags).any():
            runs[-1].append(column)
            covered = covered | flags
        else:
            runs.append([column])
            covered = flags if is_two_valued[column] else None

    # Rare flags, such as those of a bag of words, exclude each other by chance. One-hot columns
    # cover most rows.
    groups = []
    for run in runs:
        if is_set[:, run].any(1).float().mean() > 0.25:
            groups.append(run)
        else:
            groups += [[column] for column in run]
    return groups


def _ranges(column: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Yield the values and the ranges of a column that are tried as slices, each with its rows."""
    is_missing = column.isnan()
    if is_missing.any():
        yield "missing", is_missing
    values = column[~is_missing].unique()
    if len(values) <= _CATEGORIES:
        for value in values:
            yield _number(value), column == value
    if len(values) > 3:
        levels = cut_points(column)
        for level in levels:
            yield f"at most {_number(level)}", column <= level
            yield f"above {_number(level)}", column > level
        for low, high in itertools.pairwise(levels):
            between = (column > low) & (column <= high)
            yield f"above {_number(low)} and at most {_number(high)}", between


def _number(value: Tensor) -> str:
    return format(float(value), ",.0f" if abs(value) >= 1000 else ".4g")
